import { install } from "./loader.js";

// The live widget. The kernel may answer nothing while a cell runs, so it pushes whole frames.
export default () => {
  let runtime, frame, heading, card, prewarm, shown;
  const views = new Set();

  // At the end the card replaces this widget, except on a page that was reloaded meanwhile.
  async function finish(model) {
    if (runtime) await install(runtime);
    if (shown) await new Promise((wake) => setTimeout(wake, 500));
    model.send({ closed: ![...views].some(({ el }) => el.isConnected) });
    if (runtime && (shown || prewarm)) customElements.get(runtime.tag).prewarm?.(prewarm?.panels);
  }

  return {
    // Messages can come before any view exists, so they are kept here.
    initialize({ model }) {
      model.on("msg:custom", (message) => {
        runtime = message.runtime ?? runtime;
        frame = message.frame ?? frame;
        heading = message.head ?? heading;
        card = message.card ?? card;
        prewarm = message.prewarm ?? prewarm;
        if (message.done) finish(model);
        else for (const { draw } of views) draw();
      });
    },
    render({ model, el }) {
      const head = document.createElement("div");
      head.innerHTML = model.get("head");
      el.classList.add("llmprof-live");
      el.append(head);
      let chart;
      const draw = async () => {
        if (heading) head.innerHTML = heading;
        if (!runtime || !(frame || card)) return;
        await install(runtime);
        if (card) {
          el.classList.remove("llmprof-live");
          el.innerHTML = card;
          return;
        }
        chart ??= el.appendChild(document.createElement(runtime.tag));
        chart.show(frame);
      };
      const view = { el, draw };
      views.add(view);
      shown = true;
      draw();
      setTimeout(() => runtime || model.send({ closed: false }), 500);
      return () => views.delete(view);
    },
  };
};
