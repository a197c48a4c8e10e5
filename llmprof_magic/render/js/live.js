/** A run in progress, drawn into each of its placeholders (templates/live.html). */
export class LiveRun {
  /** @type {Map<string, LiveRun>} One run's updates may come from a series of widgets. */
  static #runs = new Map();

  static of(id, tag) {
    if (!LiveRun.#runs.has(id)) LiveRun.#runs.set(id, new LiveRun(id, tag));
    return LiveRun.#runs.get(id);
  }

  /** @type {Set<Element>} The elements inside widgets, which a search of the page may miss. */
  views = new Set();
  #latest = {};
  #updatedAt = Date.now();
  #drawn = new WeakMap();
  #timer;

  constructor(id, tag) {
    Object.assign(this, { id, tag });
  }

  get elements() {
    const found = document.getElementsByClassName(`llmprof-run-${this.id}`);
    return [...new Set([...this.views, ...found])];
  }

  /** @param {{head?: string, frame?: object, sketch?: boolean, patience_s?: number}} update */
  show(update) {
    Object.assign(this.#latest, update);
    this.#updatedAt = Date.now();
    this.#draw();
  }

  #draw() {
    clearTimeout(this.#timer);
    const { head, frame, patience_s = 12 } = this.#latest;
    const { elements } = this;
    for (const element of elements) {
      element.querySelector(".llmprof-hint").style.display = "none";
      if (head && this.#drawn.get(element) !== head) {
        this.#drawn.set(element, head);
        element.querySelector(".llmprof-head").innerHTML = head;
      }
      if (!frame) continue;
      const chart =
        element.querySelector(this.tag) ?? element.appendChild(document.createElement(this.tag));
      customElements.whenDefined(this.tag).then(() => chart.show(this.#latest.frame, this.#latest));
    }
    // The output may be rendered after its first update has arrived.
    if (Date.now() - this.#updatedAt > 1000 * patience_s) this.showLost("no updates");
    else this.#timer = setTimeout(() => this.#draw(), elements.length ? 1000 : 100);
  }

  /** Replace "running" with `state`, and show how to recover the run. */
  showLost(state) {
    clearTimeout(this.#timer);
    for (const element of this.elements) {
      this.#drawn.delete(element);
      const word = element.querySelector(".llmprof-state");
      if (word) word.textContent = state;
      element.querySelector(".llmprof-hint").style.cssText = "animation:none";
    }
  }

  end() {
    clearTimeout(this.#timer);
    LiveRun.#runs.delete(this.id);
  }
}
