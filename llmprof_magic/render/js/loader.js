import { unpack } from "./unpack.js";

const KEY = Symbol.for("llmprof-magic");

async function load({ tag, packed }) {
  const { library, template, main } = await unpack(packed);
  // BokehJS attaches itself to `this`, so a private object leaves window.Bokeh untouched.
  const root = {};
  const bokeh = () => {
    // Starting it takes longer than all of a cell's sketches, so that waits until it is needed.
    if (!root.Bokeh) new Function(library).call(root);
    return root.Bokeh;
  };
  (await import(main)).defineElements(tag, { bokeh, template });
  return root;
}

/**
 * Define our elements, once for each page.
 * @param {{tag: string, packed: string}} runtime
 */
export function install(runtime) {
  globalThis[KEY] ??= {};
  globalThis[KEY][runtime.tag] ??= load(runtime);
  return globalThis[KEY][runtime.tag];
}

export function isInstalled(tag) {
  return Boolean(globalThis[KEY]?.[tag]);
}
