/** @param {string} packed Gzipped text, in base64. */
async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

/**
 * Define the chart element, once a page. BokehJS attaches itself to `this`, so a private object
 * keeps it away from the user's own window.Bokeh.
 * @param {{tag: string, packed: string}} runtime
 */
function install({ tag, packed }) {
  const installed = (globalThis[Symbol.for("llmprof-magic")] ??= {});
  return (installed[tag] ??= unpack(packed).then((code) =>
    new Function("tag", "unpack", code).call({}, tag, unpack),
  ));
}
