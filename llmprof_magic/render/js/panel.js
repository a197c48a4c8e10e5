/** A function that returns BokehJS, and an empty panel, once the loader has them. */
export const runtime = { bokeh: undefined, template: undefined };

/** @param {unknown} value JSON, in which null is a gap. */
function withNaN(value) {
  return Array.isArray(value) ? value.map(withNaN) : (value ?? NaN);
}

const SIZES =
  /text_font_size$|^(frame_height|min_border_(left|top)|(glyph|label)_height|glyph_width)$/;

/** One Bokeh document, and where it is drawn. */
export class Drawing {
  box = document.createElement("div");

  constructor(json) {
    this.doc = runtime.bokeh().require("document").Document.from_json(json);
    const all = [...this.doc.all_models].flatMap((model) =>
      Object.keys(model.properties).map((name) => ({ model, name })),
    );
    this.colours = all.filter(({ name }) => name.endsWith("text_color"));
    this.sizes = all.filter(({ name }) => SIZES.test(name));
  }

  async render() {
    this.views ??= await runtime.bokeh().embed.add_document_standalone(this.doc, this.box);
  }

  /** Match the colour and the size of the page's text. */
  restyle(colour, scale) {
    if (colour !== this.colour) {
      for (const { model, name } of this.colours) model.setv({ [name]: colour });
    }
    this.colour = colour;
    for (const size of this.sizes) {
      const value = size.model[size.name];
      const now = Number.parseFloat(value?.value ?? value);
      if (now !== size.scaled) size.base = now; // A patch has set it.
      size.scaled = Math.round(size.base * scale);
      if (Number.isNaN(now) || size.scaled === now) continue;
      size.model.setv({
        [size.name]: typeof value === "number" ? size.scaled : `${size.scaled}px`,
      });
    }
  }

  /** Free it when its chart no longer needs it. */
  release() {
    this.views?.clear();
    this.doc.clear();
    const { documents } = runtime.bokeh();
    if (documents.includes(this.doc)) documents.splice(documents.indexOf(this.doc), 1);
    this.box.remove();
  }
}

/** A panel of a timeline. */
export class Panel extends Drawing {
  parts = new Map([...this.doc.all_models].map((model) => [model.name, model]));
  range = this.parts.get("x_range");
  applied = new Map();

  constructor(key) {
    super({ version: runtime.bokeh().version, roots: structuredClone(runtime.template) });
    this.box.dataset.panel = key;
  }

  restyle(colour, scale) {
    super.restyle(colour, scale);
    // JupyterLab hides the page while it changes theme, and Bokeh may keep the size it had then.
    const view = this.views?.get(this.parts.get("figure"));
    if (view?.bbox.width === 0) view.request_repaint();
  }

  /** The time under a point of the window, or at the nearer end of the axis. */
  timeAt(clientX) {
    const { el, frame } = this.views.get(this.parts.get("figure"));
    const seconds = frame.x_scale.invert(clientX - el.getBoundingClientRect().left);
    return Math.min(Math.max(seconds, this.range.start), this.range.end);
  }

  /** How far from the left edge a time is, or else the nearer end of the axis. */
  xAt(seconds) {
    const scale = this.views?.get(this.parts.get("figure")).frame.x_scale;
    return scale?.compute(Math.min(Math.max(seconds, this.range.start), this.range.end));
  }

  release() {
    const figure = this.parts.get("figure");
    // A tooltip is in the page's body, and would stay there if the pointer is on the panel now.
    for (const tool of this.views?.get(figure).tool_views.values() ?? []) tool._move_exit?.();
    super.release();
  }

  apply(patch) {
    for (const [name, properties] of Object.entries(patch)) {
      const text = JSON.stringify(properties);
      if (this.applied.get(name) === text) continue;
      this.applied.set(name, text);
      const columns = Object.entries(properties.data ?? {}).map(([key, v]) => [key, withNaN(v)]);
      this.parts
        .get(name)
        .setv(properties.data ? { data: Object.fromEntries(columns) } : properties);
    }
  }
}
