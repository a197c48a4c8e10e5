// The script of an output in Colab, whose frame has no library until the reader points at a chart.
import { install, isInstalled } from "./loader.js";

const FETCHING = Symbol.for("llmprof-magic.fetching");

async function fetchRuntime() {
  const channel = await globalThis.google.colab.kernel.comms.open("llmprof-magic");
  for await (const { data } of channel.messages) return install(data);
}

document.addEventListener("pointerover", ({ target }) => {
  const tag = target.closest?.("[data-llmprof]")?.dataset.llmprof;
  if (!tag || isInstalled(tag) || !globalThis.google?.colab) return;
  // With no kernel the picture stays, and the next time it is pointed at is another try.
  globalThis[FETCHING] ??= fetchRuntime().catch(() => delete globalThis[FETCHING]);
});
