// Drawing uses a whole core, so it waits: after Run All, the next cell may be a measurement.

function sleep(milliseconds) {
  return new Promise((wake) => setTimeout(wake, milliseconds));
}

/** Whether a cell is running or queued. Only Jupyter's pages show it, by a star in the prompt. */
function isBusy(scope) {
  const prompts = [...scope.querySelectorAll(".jp-InputPrompt")];
  return prompts.some(({ textContent }) => textContent.includes("*"));
}

/** Wait until the notebook is idle, or the reader points at `element` or its card. */
export async function untilIdle(element) {
  const scope = element.closest(".jp-Notebook") ?? document;
  const target = element.closest(".llmprof-card") ?? element;
  let pause = 50;
  while (element.isConnected && !target.matches(":hover") && isBusy(scope)) {
    await sleep(pause);
    pause = 250;
  }
}
