import { untilIdle } from "./idle.js";
import { lightLines } from "./light.js";
import { Drawing, Panel, runtime } from "./panel.js";
import { Sketch } from "./sketch.js";
import { unpack } from "./unpack.js";
import { dragToZoom } from "./zoom.js";

// The sizes in backends/bokeh.py are for this font size, and are scaled to the page's.
const BASE_FONT_PX = 14;

/**
 * A timeline. It draws the frames passed to `show`, or the one in its data-frame attribute. Until
 * then it shows the picture inside it.
 */
export class Chart extends HTMLElement {
  /** @type {Map<string, Panel>} */
  panels = new Map();
  /** The frame that is on the screen. */
  drawn;
  #frame;
  /** @type {Sketch | undefined} */
  #sketch;
  #mayBeSketched = false;
  #isPointedAt = false;
  /** The stretch of time that the reader has zoomed in on. */
  #view;
  #visible = false;
  #busy = false;
  #connection;
  #visibility = new IntersectionObserver((entries) => {
    this.#visible = entries.at(-1).isIntersecting;
    this.#draw();
  });
  #theme = new MutationObserver(() => this.#restyleSoon());
  #restyleSoon = () => setTimeout(() => this.#restyle(), 300);
  #scheme = matchMedia("(prefers-color-scheme: dark)");
  /** No event reports a change of font size, so we watch the size of an element one em wide. */
  #em = document.createElement("div");
  #size = new ResizeObserver(() => this.#restyle());

  constructor() {
    super();
    this.#em.style.width = "1em";
    dragToZoom(this, {
      panelOf: (target) => [...this.panels.values()].find(({ box }) => box.contains(target)),
      zoom: (view) => this.#zoomCard(view),
      reset: () => this.#zoomCard(undefined),
    });
    this.addEventListener("pointermove", () => {
      this.#isPointedAt = true;
      if (this.#sketch) this.#draw();
    });
    this.addEventListener("pointerleave", ({ buttons }) => {
      this.#isPointedAt = buttons > 0; // A drag may go past the edge.
    });
  }

  connectedCallback() {
    Object.assign(this.style, { display: "block", position: "relative" });
    this.prepend(this.#em);
    for (const element of [this.#em, this]) this.#size.observe(element);
    this.#visibility.observe(this);
    for (const root of [document.documentElement, document.body]) {
      this.#theme.observe(root, { attributes: true });
    }
    this.#connection = new AbortController();
    const { signal } = this.#connection;
    this.#scheme.addEventListener("change", this.#restyleSoon, { signal });
    lightLines(this, (seconds) => [...this.panels.values()].at(-1)?.xAt?.(seconds), signal);
  }

  disconnectedCallback() {
    for (const observer of [this.#size, this.#visibility, this.#theme]) observer.disconnect();
    this.#connection.abort();
    this.#visible = false;
    if (!this.#busy) this.#dispose();
  }

  get packed() {
    return this.dataset.frame;
  }

  /** With `sketch`, Bokeh draws the frame only while the chart is pointed at or zoomed. */
  show(frame, { sketch = false } = {}) {
    this.#frame = frame;
    this.#mayBeSketched = sketch;
    this.#draw();
  }

  get #wantsSketch() {
    return this.#mayBeSketched && !this.#isPointedAt && !this.#view;
  }

  get #isOutOfDate() {
    return this.#frame !== this.drawn || this.#wantsSketch !== Boolean(this.#sketch);
  }

  /** Draw the newest frame. Frames that arrived while it was busy or off screen are skipped. */
  async #draw() {
    if (this.#busy) return;
    this.#busy = true;
    try {
      if (this.#visible && !this.drawn && !this.closest(".llmprof-live")) await untilIdle(this);
      if (this.#visible && this.packed) this.#frame ??= await unpack(this.packed);
      while (this.#visible && this.#isOutOfDate) {
        this.drawn = this.#frame;
        if (this.#wantsSketch) this.#drawSketch();
        else await this.#drawWithBokeh();
      }
    } finally {
      this.#busy = false;
      if (!this.isConnected) this.#dispose();
    }
  }

  #drawSketch() {
    this.#releasePanels();
    this.#sketch ??= new Sketch();
    if (!this.#sketch.canvas.isConnected) this.append(this.#sketch.canvas);
    this.#restyle();
  }

  async #drawWithBokeh() {
    this.apply(this.drawn);
    this.#restyle();
    await Promise.all([...this.panels.values()].map((panel) => panel.render()));
    this.#removeSketch();
    this.#showPicture(false);
    await new Promise(requestAnimationFrame);
    this.dispatchEvent(new Event("drawn"));
  }

  apply({ end_s, panels }) {
    const keys = Object.keys(panels);
    for (const [key, panel] of this.panels) {
      if (key in panels) continue;
      panel.release();
      this.panels.delete(key);
    }
    for (const key of keys) {
      if (!this.panels.has(key)) this.#add(key, keys);
    }
    for (const [key, panel] of this.panels) {
      panel.apply(panels[key]);
      panel.range.setv({ bounds: [0, end_s] });
    }
    // A benchmark's next run may be shorter than the view of the one before.
    this.#zoom(this.#view?.end <= end_s ? this.#view : undefined);
  }

  #add(key, order) {
    const panel = new Panel(key);
    const below = order.slice(order.indexOf(key)).find((other) => this.panels.has(other));
    this.insertBefore(panel.box, this.panels.get(below)?.box ?? null);
    this.panels.set(key, panel);
  }

  /** A card's folded panels are a chart of their own, on the same time axis. */
  #zoomCard(view) {
    const charts = this.closest(".llmprof-card")?.querySelectorAll(this.localName) ?? [this];
    for (const chart of charts) chart.#zoom(view);
  }

  /** With no view, the axis shows the whole run, and follows it as it grows. */
  #zoom(view) {
    this.#view = view;
    const { start, end } = view ?? { start: 0, end: this.drawn?.end_s };
    for (const { range } of this.panels.values()) {
      if (range && (range.start !== start || range.end !== end)) range.setv({ start, end });
    }
  }

  #restyle() {
    const { color, fontSize } = getComputedStyle(this);
    if (!color) return;
    const scale = Number.parseFloat(fontSize) / BASE_FONT_PX;
    this.#sketch?.draw(this.drawn, { width: this.clientWidth, colour: color, scale });
    if (!this.panels.size) return;
    for (const panel of this.panels.values()) panel.restyle(color, scale);
    // Bokeh puts its tooltips in the page's body, where they inherit nothing from here.
    const { style } = document.documentElement;
    if (style.getPropertyValue("--llmprof-font") !== fontSize) {
      style.setProperty("--llmprof-font", fontSize);
    }
  }

  #showPicture(shown) {
    const picture = this.querySelector("img");
    if (picture) picture.style.display = shown ? "" : "none";
  }

  #removeSketch() {
    this.#sketch?.canvas.remove();
    this.#sketch = undefined;
  }

  #releasePanels() {
    for (const panel of this.panels.values()) panel.release();
    this.panels.clear();
  }

  #dispose() {
    this.#releasePanels();
    this.#removeSketch();
    this.drawn = undefined;
    this.#showPicture(true);
  }
}

/** Any other grid of plots: a whole Bokeh document, which only the same BokehJS can read. */
export class Sheet extends Chart {
  get packed() {
    return this.dataset.bokeh === runtime.bokeh().version ? this.dataset.document : undefined;
  }

  apply(json) {
    const drawing = new Drawing(structuredClone(json));
    this.append(drawing.box);
    this.panels.set("sheet", drawing);
  }
}
