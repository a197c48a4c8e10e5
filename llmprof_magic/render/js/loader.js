/** Decode what `pack` in runtime.py made. */
export async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

async function load({ tag, packed }) {
  const { library, template, main } = await unpack(packed);
  // BokehJS attaches itself to `this`, so a private object keeps it from the user's window.Bokeh.
  const root = {};
  new Function(library).call(root);
  (await import(main)).defineElements({ Bokeh: root.Bokeh, tag, template });
  return root.Bokeh;
}

/**
 * Define our elements, once a page.
 * @param {{tag: string, packed: string}} runtime
 */
export function install(runtime) {
  const key = Symbol.for("llmprof-magic");
  globalThis[key] ??= {};
  globalThis[key][runtime.tag] ??= load(runtime);
  return globalThis[key][runtime.tag];
}
