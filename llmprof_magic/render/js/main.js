import { Chart, Sheet } from "./chart.js";
import { runtime } from "./panel.js";
import { defineReplay } from "./replay.js";

/** @param {string} tag @param {typeof runtime} loaded */
export function defineElements(tag, loaded) {
  Object.assign(runtime, loaded);
  customElements.define(tag, Chart);
  customElements.define(`${tag}-sheet`, Sheet);
  defineReplay(tag);
}
