// Follows BokehJS in one script, which is given `tag`, `unpack` and the panel `template`.
//
// The element draws the frames it is shown, or the one in its data-frame attribute; until then it
// shows its children, a picture. Untrusted notebooks drop unknown elements but keep their children.
const Bokeh = this.Bokeh;

/** @param {unknown} value JSON, in which null is a gap. */
function withNaN(value) {
  return Array.isArray(value) ? value.map(withNaN) : (value ?? NaN);
}

/** One Bokeh document, and where it is drawn. */
class Drawing {
  box = document.createElement("div");

  constructor(json) {
    this.doc = Bokeh.require("document").Document.from_json(json);
  }

  async render() {
    this.views ??= await Bokeh.embed.add_document_standalone(this.doc, this.box);
  }

  /** @param {string} ink The page's text colour. */
  tint(ink) {
    if (ink === this.ink) return;
    this.ink = ink;
    for (const model of this.doc.all_models) {
      for (const name of Object.keys(model.properties)) {
        if (name.endsWith("text_color")) model.setv({ [name]: ink });
      }
    }
  }

  dispose() {
    this.views?.clear();
    this.doc.clear();
    Bokeh.documents.splice(Bokeh.documents.indexOf(this.doc) >>> 0, 1);
    this.box.remove();
  }
}

class Panel extends Drawing {
  parts = new Map([...this.doc.all_models].map((model) => [model.name, model]));
  range = this.parts.get("x_range");
  applied = new Map();

  constructor() {
    super(structuredClone(template.doc));
  }

  apply(patch) {
    for (const [name, properties] of Object.entries(patch)) {
      const text = JSON.stringify(properties);
      if (this.applied.get(name) === text) continue;
      this.applied.set(name, text);
      const columns = Object.entries(properties.data ?? {}).map(([key, v]) => [key, withNaN(v)]);
      this.parts.get(name).setv(properties.data ? { data: Object.fromEntries(columns) } : properties);
    }
  }
}

class Chart extends HTMLElement {
  /** @type {Map<string, Panel>} */
  panels = new Map();
  #frame;
  #drawn;
  #end;
  #visible = false;
  #busy = false;
  #sight = new IntersectionObserver((entries) => {
    this.#visible = entries.at(-1).isIntersecting;
    this.#draw();
  });
  #theme = new MutationObserver(() => this.#retint());
  #retint = () => setTimeout(() => this.#tint(), 300);
  #scheme = matchMedia("(prefers-color-scheme: dark)");

  connectedCallback() {
    this.style.display = "block";
    this.#sight.observe(this);
    this.#theme.observe(document.body, { attributes: true });
    this.#scheme.addEventListener("change", this.#retint);
  }

  disconnectedCallback() {
    this.#sight.disconnect();
    this.#theme.disconnect();
    this.#scheme.removeEventListener("change", this.#retint);
    this.#visible = false;
    if (!this.#busy) this.#dispose();
  }

  get packed() {
    return this.dataset.frame;
  }

  show(frame) {
    this.#frame = frame;
    this.#draw();
  }

  /** Draw the newest frame. Those that came while it was busy or out of sight are skipped. */
  async #draw() {
    if (this.#busy) return;
    this.#busy = true;
    try {
      if (this.#visible && this.packed) {
        this.#frame ??= JSON.parse(await unpack(this.packed));
      }
      while (this.#visible && this.#frame !== this.#drawn) {
        this.apply((this.#drawn = this.#frame));
        this.#tint();
        await Promise.all([...this.panels.values()].map((panel) => panel.render()));
        this.#showPicture(false);
        await new Promise(requestAnimationFrame);
      }
    } finally {
      this.#busy = false;
      if (!this.isConnected) this.#dispose();
    }
  }

  apply({ end_s, panels }) {
    const keys = Object.keys(panels);
    for (const [key, panel] of this.panels) {
      if (key in panels) continue;
      panel.dispose();
      this.panels.delete(key);
    }
    // The axis follows the run, unless the reader has zoomed in.
    const [shown] = [...this.panels.values()].map((panel) => panel.range);
    const zoomed = shown && (shown.start > 0 || shown.end < this.#end);
    const view = zoomed ? { start: shown.start, end: shown.end } : { start: 0, end: end_s };
    this.#end = end_s;
    for (const key of keys) {
      if (!this.panels.has(key)) this.#add(key, keys);
    }
    for (const [key, panel] of this.panels) {
      panel.apply(panels[key]);
      panel.range.setv({ bounds: [0, end_s] });
    }
    this.#zoom(view);
  }

  #add(key, order) {
    const panel = new Panel();
    const below = order.slice(order.indexOf(key)).find((other) => this.panels.has(other));
    this.insertBefore(panel.box, this.panels.get(below)?.box ?? null);
    panel.box.dataset.panel = key;
    panel.range.change.connect(() => this.#zoom(panel.range));
    this.panels.set(key, panel);
  }

  #zoom({ start, end }) {
    for (const { range } of this.panels.values()) {
      if (range.start !== start || range.end !== end) range.setv({ start, end });
    }
  }

  #tint() {
    const ink = getComputedStyle(this).color;
    if (ink) this.panels.forEach((panel) => panel.tint(ink));
  }

  #showPicture(shown) {
    const picture = this.querySelector("img");
    if (picture) picture.style.display = shown ? "" : "none";
  }

  #dispose() {
    this.panels.forEach((panel) => panel.dispose());
    this.panels.clear();
    this.#drawn = undefined;
    this.#showPicture(true);
  }
}

customElements.define(tag, Chart);
