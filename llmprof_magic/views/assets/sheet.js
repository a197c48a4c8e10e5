// Follows chart.js. This element draws a whole Bokeh document, which only its own release can read.
class Sheet extends Chart {
  get packed() {
    return this.dataset.bokeh === Bokeh.version ? this.dataset.document : undefined;
  }

  apply(json) {
    const drawing = new Drawing(structuredClone(json));
    this.append(drawing.box);
    this.panels.set("sheet", drawing);
  }
}

customElements.define(`${tag}-sheet`, Sheet);
