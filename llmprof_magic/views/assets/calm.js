// Drawing takes a core, and after Run All the next cell may be a measurement.

/** Whether a cell is running or queued. Only Jupyter's own pages show it, by a star in the prompt. */
function isBusy(scope) {
  return [...scope.querySelectorAll(".jp-InputPrompt")].some(({ textContent }) => textContent.includes("*"));
}

/** Wait until the notebook is not busy, or the reader points at `element`. */
async function calm(element) {
  const scope = element.closest(".jp-Notebook") ?? document;
  for (let pause = 50; element.isConnected && !element.matches(":hover") && isBusy(scope); pause = 250) {
    await new Promise((wake) => setTimeout(wake, pause));
  }
}
