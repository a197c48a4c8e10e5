// The script of display/widget.py. The kernel may answer nothing while a cell runs.
import { LiveRun } from "./live.js";
import { install, isInstalled } from "./loader.js";

/** Use sessionStorage, where the runtime survives a reload. It may be full or forbidden. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}

function connect(model, state) {
  const tag = model.get("tag");
  const run = model.get("run") ? LiveRun.of(model.get("run"), tag) : undefined;

  function receiveRuntime(runtime) {
    if (runtime.keep) stored((store) => store.setItem(tag, runtime.packed));
    install(runtime);
  }

  /** Install the runtime from the widget's state or from storage, or else ask the kernel. */
  function needRuntime() {
    if (isInstalled(tag)) return;
    const packed = model.get("packed") || stored((store) => store.getItem(tag));
    if (packed) install({ tag, packed });
    else if (!state.asked) model.send({ missing: true });
    state.asked = true;
  }

  // The card replaces the live output, except on a page that was reloaded meanwhile.
  async function finish({ run_goes_on }) {
    state.done = true;
    if (run_goes_on) return model.send({ installed: isInstalled(tag) });
    run?.end();
    needRuntime();
    if (run) await new Promise((wake) => setTimeout(wake, 500));
    const left = run?.elements.some((element) => element.isConnected) ?? false;
    model.send({ wants_card: left, installed: isInstalled(tag) });
  }

  function replaceWith(card) {
    for (const element of run.elements) {
      element.className = "";
      element.innerHTML = card;
    }
  }

  model.on("msg:custom", ({ runtime, card, done, ...update }) => {
    if (runtime) receiveRuntime(runtime);
    if (card) replaceWith(card);
    if (done) finish(update);
    if (update.frame) needRuntime();
    if (update.head || update.frame) run.show(update);
  });
  // Jupyter's widget manager sends this when the kernel dies or restarts.
  model.on("comm_live_update", () => state.done || run?.showLost("stopped"));
  if (model.get("resident")) needRuntime();
  return { run, needRuntime };
}

export default () => {
  let link;
  return {
    // Messages can come before any view exists, and a carrier never has one.
    initialize({ model }) {
      link = connect(model, {});
    },
    render({ model, el }) {
      const { run, needRuntime } = link;
      needRuntime();
      if (!run) {
        const timer = setInterval(() => model.get("polling") && model.send({ poll: true }), 1000);
        return () => clearInterval(timer);
      }
      el.innerHTML = model.get("html");
      const view = el.querySelector(".llmprof-live");
      run.views.add(view);
      run.show({});
      return () => run.views.delete(view);
    },
  };
};
