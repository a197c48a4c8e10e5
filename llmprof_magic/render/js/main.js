import { Chart, Sheet } from "./chart.js";
import { runtime } from "./panel.js";
import { defineReplay } from "./replay.js";

/** @param {typeof runtime} loaded */
export function defineElements(loaded) {
  Object.assign(runtime, loaded);
  customElements.define(loaded.tag, Chart);
  customElements.define(`${loaded.tag}-sheet`, Sheet);
  defineReplay(loaded.tag);
}
