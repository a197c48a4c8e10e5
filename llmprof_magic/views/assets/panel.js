// Follows BokehJS and calm.js in one script, which is given `tag`, `unpack` and the panel `template`.
const Bokeh = this.Bokeh;

/** @param {unknown} value JSON, in which null is a gap. */
function withNaN(value) {
  return Array.isArray(value) ? value.map(withNaN) : (value ?? NaN);
}

/** Bokeh lays out in one animation frame, and paints in the next. */
async function settled() {
  for (let i = 0; i < 2; i++) await new Promise(requestAnimationFrame);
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

  /** Its chart has no more use for it. */
  release() {
    this.views?.clear();
    this.doc.clear();
    Bokeh.documents.splice(Bokeh.documents.indexOf(this.doc) >>> 0, 1);
    this.box.remove();
  }
}

/** Building a panel costs several redraws, so a few are kept for the next chart. */
class Panel extends Drawing {
  /** @type {Panel[]} */
  static #spare = [];
  static #building = false;
  /** By key, the patches that were drawn last. The next run will probably need their like. */
  static latest = {};

  static #spareFor(key) {
    return Panel.#spare.filter((panel) => panel.key === key);
  }

  static take(key) {
    const [found] = Panel.#spareFor(key);
    Panel.#spare = Panel.#spare.filter((panel) => panel !== found);
    return found ?? new Panel(key);
  }

  /** Build panels out of sight: these at once, or else the latest when the page is calm. */
  static async prepare(patches) {
    if (!patches) {
      await calm(document.head);
      await new Promise((wake) => setTimeout(wake, 500)); // The cards take theirs first.
    }
    if (Panel.#building) return;
    Panel.#building = true;
    const bench = document.body.appendChild(document.createElement("div"));
    bench.style.cssText = "position:fixed;top:0;width:800px;visibility:hidden";
    try {
      for (const [key, patch] of Object.entries(patches ?? Panel.latest)) {
        if (document.querySelector(".llmprof-live") || (!patches && isBusy(document))) break;
        if (Panel.#spareFor(key).length) continue;
        const panel = new Panel(key);
        panel.apply(patch);
        bench.append(panel.box);
        await panel.render();
        await settled();
        panel.release();
      }
    } finally {
      bench.remove();
      Panel.#building = false;
    }
  }

  parts = new Map([...this.doc.all_models].map((model) => [model.name, model]));
  range = this.parts.get("x_range");
  applied = new Map();
  /** @type {((range: {start: number, end: number}) => void) | undefined} */
  onzoom;

  constructor(key) {
    super(structuredClone(template.doc));
    this.key = this.box.dataset.panel = key;
    this.range.change.connect(() => this.onzoom?.(this.range));
  }

  /** Back in the page, it would be painted at each step of finding its size. */
  async render() {
    const figure = this.parts.get("figure");
    if (figure.hold_render) {
      await settled();
      figure.hold_render = false;
    }
    await super.render();
  }

  release() {
    this.onzoom = undefined;
    this.parts.get("figure").hold_render = true;
    if (Panel.#spareFor(this.key).length >= 2) return super.release();
    this.box.remove();
    Panel.#spare.push(this);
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
