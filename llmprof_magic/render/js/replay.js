// A replay includes this script, so it also works without BokehJS, with a picture for its chart.
import { unpack } from "./unpack.js";

/** @param {Element} parent @param {string} name @param {string} style @param {string} text */
function child(parent, name, style = "", text = "") {
  const made = parent.appendChild(document.createElement(name));
  made.style.cssText = style;
  made.textContent = text;
  return made;
}

/** The frame, with everything after `t_s` greyed out. */
function greyedAfter(frame, t_s) {
  const panels = structuredClone(frame.panels);
  for (const { bands, y_range } of Object.values(panels)) {
    const veil = { start_s: t_s, end_s: frame.end_s, bottom: 0, top: y_range.end };
    const look = { colour: "#808080", alpha: 0.25, name: "still to come", text: "" };
    for (const [key, value] of Object.entries({ ...veil, ...look })) bands.data[key].push(value);
  }
  return { ...frame, panels };
}

/**
 * Put a timeline's picture into `parent`. Returns a function that takes the colour out of what lies
 * after a share of the time axis. The titles have no colour, so they stay whole.
 */
function greyable(parent, picture) {
  const box = child(parent, "div", "position:relative;width:fit-content;max-width:100%");
  box.append(picture);
  const veil = child(box, "div", "position:absolute;inset:0;backdrop-filter:grayscale(1)");
  const { left = 0, right = 1 } = picture.dataset;
  return (share) => {
    veil.style.left = `${100 * (Number(left) + share * (right - left))}%`;
  };
}

/** marimo puts HTML that has a script in a frame. Give that the page's theme and our height. */
function fitMarimosFrame(content) {
  const frame = window.frameElement;
  if (!frame?.getAttribute("onload")?.includes("__resizeIframe")) return;
  const page = frame.ownerDocument.body;
  const fit = () => {
    const dark = page.classList.contains("dark");
    document.body.classList.toggle("dark", dark);
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
    frame.style.height = `${content.offsetHeight + 24}px`;
  };
  new ResizeObserver(fit).observe(content);
  new MutationObserver(fit).observe(page, { attributes: true });
}

export function defineReplay(tag) {
  if (!customElements.get(`${tag}-replay`)) customElements.define(`${tag}-replay`, Replay);
}

/** A slider through one request. It replaces its children, which are a static fallback. */
class Replay extends HTMLElement {
  #built = false;
  #timer;

  async connectedCallback() {
    if (this.#built) return;
    this.#built = true;
    const tag = this.localName.replace(/-replay$/, "");
    const { frame, words, readings, t_s } = await unpack(this.dataset.replay);
    const picture = this.querySelector("img");
    this.replaceChildren(...this.querySelectorAll("style"));
    fitMarimosFrame(this.parentElement);
    this.style.display = "block";
    this.classList.add("mathjax_ignore", "tex2jax_ignore");
    const controls = child(this, "div", "display:flex;gap:0.7em;align-items:center;margin:0.5em 0");
    const play = child(controls, "button", "width:4.5em;font:inherit", "Play");
    const slider = child(controls, "input", "flex:1");
    Object.assign(slider, {
      type: "range",
      min: 1,
      max: words.length,
      value: 1,
      ariaLabel: "Token",
    });
    const strip = child(this, "div");
    const columns = { Token: words.map((_, i) => `${i + 1} of ${words.length}`), ...readings };
    const tiles = Object.entries(columns).map(([title, values]) => {
      const tile = child(strip, "div", "display:inline-block;min-width:7em;margin:0 1em 0.5em 0");
      child(tile, "div", "font-size:0.86em;opacity:0.8", title);
      return [child(tile, "div", "font-size:1.43em;font-weight:600"), values];
    });
    const page = "white-space:pre-wrap;font-size:1.14em;height:6em;overflow:auto;position:relative";
    const text = child(this, "div", page);
    const [before, now] = [
      child(text, "span"),
      child(text, "mark", "background:#e69f0099;color:inherit"),
    ];
    const chart = child(this, tag);
    chart.dataset.llmprof = tag;
    const greyFrom = greyable(chart, picture);

    const show = () => {
      const at = slider.valueAsNumber - 1;
      before.textContent = words.slice(0, at).join("");
      now.textContent = words[at].replaceAll("\n", "↵\n");
      text.scrollTop = now.offsetTop - text.clientHeight / 2;
      for (const [tile, values] of tiles) tile.textContent = values[at];
      greyFrom(t_s[at] / frame.end_s);
      chart.show?.(greyedAfter(frame, t_s[at]));
    };
    const pause = () => {
      clearInterval(this.#timer);
      this.#timer = undefined;
      play.textContent = "Play";
    };
    const advance = () => {
      slider.stepUp();
      show();
      if (slider.value === slider.max || !this.isConnected) pause();
    };
    slider.oninput = () => {
      pause();
      show();
    };
    play.onclick = () => {
      if (this.#timer) return pause();
      if (slider.value === slider.max) slider.value = 1;
      play.textContent = "Pause";
      this.#timer = setInterval(advance, 200);
    };
    show();
    await customElements.whenDefined(tag);
    show();
  }
}
