// A timeline's frame on one plain canvas. Bokeh takes many times as long to draw the same frame, so
// this stands in for it while the browser may be taking its time from the model.
import { tickLabel } from "./axis.js";

// In pixels, at the base font size. They give the panels the places that Bokeh gives them.
const LEFT = 48;
const RIGHT = 24;
const TITLE = 18;
const LEGEND = 16;
const TOP = 5;
const BOTTOM = 7;
const TIME_AXIS = 43;
const GREY = "#808080";

/** About `count` round values from 0 to `end`. */
function ticks(end, count) {
  const power = 10 ** Math.floor(Math.log10(end / count));
  const distance = (step) => Math.abs(end / step - count);
  const [step] = [1, 2, 5, 10]
    .map((each) => each * power)
    .sort((a, b) => distance(a) - distance(b));
  return Array.from({ length: Math.floor(end / step + 1e-9) + 1 }, (_, i) => i * step);
}

/** The columns of a mark, as one object for each row. */
function rows({ data }) {
  const columns = Object.entries(data);
  return columns[0][1].map((_, i) => Object.fromEntries(columns.map(([k, v]) => [k, v[i]])));
}

function spaceAbove({ title, legend }) {
  return Math.max(TOP, (title.visible ? TITLE : 0) + (legend.visible ? LEGEND : 0));
}

function spaceBelow({ x_axis }) {
  return x_axis.visible ? TIME_AXIS : BOTTOM;
}

function heightOf(panel) {
  return spaceAbove(panel) + panel.figure.frame_height + spaceBelow(panel);
}

export class Sketch {
  canvas = document.createElement("canvas");
  #pen = this.canvas.getContext("2d");
  #ink;

  /** @param {{width: number, colour: string, scale: number}} look Of the chart's element. */
  draw({ end_s, panels }, { width, colour, scale }) {
    const { canvas } = this;
    const height = Object.values(panels).reduce((sum, panel) => sum + heightOf(panel), 0);
    const zoom = scale * devicePixelRatio;
    const size = [Math.round(width * devicePixelRatio), Math.round(height * zoom)];
    if (canvas.width !== size[0] || canvas.height !== size[1]) {
      [canvas.width, canvas.height] = size;
      canvas.style.cssText = `display:block;width:100%;height:${height * scale}px`;
    }
    const titles = Object.values(panels).map(({ title }) => title.text);
    Object.assign(canvas, { role: "img", ariaLabel: titles.filter(Boolean).join("; ") });
    this.#ink = colour;
    this.#pen.reset();
    this.#pen.scale(zoom, zoom);
    this.#pen.lineJoin = "round";
    this.#pen.textBaseline = "middle";
    for (const panel of Object.values(panels)) {
      this.#panel(panel, end_s, width / scale - RIGHT);
      this.#pen.translate(0, heightOf(panel));
    }
  }

  #panel(panel, end_s, right) {
    const top = spaceAbove(panel);
    const bottom = top + panel.figure.frame_height;
    const { start, end } = panel.y_range;
    const place = {
      top,
      bottom,
      right,
      x: (seconds) => LEFT + ((right - LEFT) * seconds) / end_s,
      y: (value) => bottom - ((bottom - top) * (value - start)) / (end - start),
    };
    if (panel.title.visible) this.#text(panel.title.text, LEFT, TITLE / 2 - 1, "left", "bold 13px");
    if (panel.legend.visible) this.#legend(panel, top - LEGEND / 2);
    this.#bands(panel, place);
    this.#axes(panel, end_s, place);
    this.#readings(panel, place);
  }

  #bands({ bands, title }, { x, y }) {
    const each = rows(bands);
    for (const { start_s, end_s, bottom, top, colour, alpha } of each) {
      this.#box(x(start_s), y(top), x(end_s), y(bottom), colour, alpha);
    }
    if (title.visible) return; // Only the lane, which has no title, names its bands.
    for (const { start_s, bottom, text } of each) {
      if (text) this.#text(text, x(start_s) + 4, y(bottom + 0.42));
    }
  }

  #axes({ x_axis, y_axis, x_grid, y_range, figure }, end_s, { top, bottom, right, x, y }) {
    const grid = { colour: GREY, alpha: 0.18 };
    const times = ticks(end_s, 8);
    for (const time of times) {
      if (x_grid.visible) this.#line([x(time), x(time)], [top, bottom], grid);
      if (x_axis.visible) this.#text(tickLabel(time, times), x(time), bottom + 13, "center");
    }
    if (x_axis.visible) this.#text(x_axis.axis_label, (LEFT + right) / 2, bottom + 33, "center");
    for (const value of y_axis.visible ? ticks(y_range.end, 3) : []) {
      this.#line([LEFT, right], [y(value), y(value)], grid);
      this.#text(`${Number(value.toPrecision(10))}`, LEFT - 5, y(value), "right");
    }
    const outline = { colour: GREY, alpha: figure.outline_line_alpha };
    this.#line([LEFT, right, right, LEFT, LEFT], [top, top, bottom, bottom, top], outline);
  }

  #readings({ limits, lines, dots }, { right, x, y }) {
    for (const { value } of rows(limits)) {
      this.#line([LEFT, right], [y(value), y(value)], { colour: GREY, dashes: [4, 3] });
    }
    for (const { t_s, value, colour, dashes } of rows(lines)) {
      const ys = value.map((reading) => (reading === null ? null : y(reading)));
      this.#line(t_s.map(x), ys, { colour, dashes, width: 2 });
    }
    for (const { t_s, value, colour } of rows(dots)) {
      this.#box(x(t_s) - 2, y(value) - 2, x(t_s) + 2, y(value) + 2, colour, 1);
    }
  }

  #legend({ lines, key }, middle) {
    let left = LEFT;
    for (const { label, colour, dashes } of [...rows(lines), ...rows(key)]) {
      if (dashes) this.#line([left, left + 20], [middle, middle], { colour, dashes, width: 2 });
      else this.#box(left + 7, middle - 3, left + 13, middle + 3, colour, 0.6);
      this.#text(label, left + 23, middle);
      left += 29 + this.#pen.measureText(label).width;
    }
  }

  #box(left, top, right, bottom, colour, alpha) {
    Object.assign(this.#pen, { fillStyle: colour, globalAlpha: alpha });
    this.#pen.fillRect(left, top, right - left, bottom - top);
  }

  /** A null in `ys` is a gap. */
  #line(xs, ys, { colour, alpha = 1, dashes = [], width = 1 }) {
    const pen = this.#pen;
    Object.assign(pen, { strokeStyle: colour, globalAlpha: alpha, lineWidth: width });
    pen.setLineDash(dashes);
    pen.beginPath();
    ys.forEach((y, i) => {
      if (y === null) return;
      if (i === 0 || ys[i - 1] === null) pen.moveTo(xs[i], y);
      else pen.lineTo(xs[i], y);
    });
    pen.stroke();
  }

  #text(text, x, y, textAlign = "left", size = "12px") {
    const font = `${size} system-ui, sans-serif`;
    Object.assign(this.#pen, { fillStyle: this.#ink, globalAlpha: 1, textAlign, font });
    this.#pen.fillText(text, x, y);
  }
}
