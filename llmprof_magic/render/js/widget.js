// The script of display/widget.py. The kernel may answer nothing while a cell runs.
import { LiveRun } from "./live.js";
import { install, isInstalled } from "./loader.js";

/** The tab's store, in which the runtime outlasts a reload. A frame or a full one may refuse. */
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

  function take(runtime) {
    if (runtime.keep) stored((store) => store.setItem(tag, runtime.packed));
    install(runtime);
  }

  /** Find the runtime here, or else ask for it. */
  function need() {
    if (isInstalled(tag)) return;
    const packed = model.get("packed") || stored((store) => store.getItem(tag));
    if (packed) install({ tag, packed });
    else if (!state.asked) model.send({ missing: true });
    state.asked = true;
  }

  // The card replaces the live output, except on a page that was reloaded meanwhile.
  async function finish({ prewarm, run_goes_on }) {
    state.done = true;
    if (run_goes_on) return model.send({ installed: isInstalled(tag) });
    run?.end();
    need();
    if (run) await new Promise((wake) => setTimeout(wake, 500));
    const left = run?.elements.some((element) => element.isConnected) ?? false;
    model.send({ wants_card: left, installed: isInstalled(tag) });
    if (run || prewarm) (await customElements.whenDefined(tag)).prewarm(prewarm?.panels);
  }

  function replaceWith(card) {
    for (const element of run.elements) {
      element.className = "";
      element.innerHTML = card;
    }
  }

  model.on("msg:custom", ({ runtime, card, done, ...news }) => {
    if (runtime) take(runtime);
    if (card) replaceWith(card);
    if (done) finish(news);
    if (news.frame) need();
    if (news.head || news.frame) run.show(news);
  });
  // Jupyter's widget manager says this when the kernel dies or restarts.
  model.on("comm_live_update", () => state.done || run?.lose("stopped"));
  return { run, need };
}

export default () => {
  let link;
  return {
    // Messages can come before any view exists, and a carrier never has one.
    initialize({ model }) {
      link = connect(model, {});
    },
    render({ model, el }) {
      const { run, need } = link;
      need();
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
