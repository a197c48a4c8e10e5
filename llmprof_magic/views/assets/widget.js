// Follows loader.js. The kernel answers nothing while a cell runs, so it pushes whole frames.
export default () => {
  let runtime, frame, heading;
  const views = new Set();
  return {
    // Messages can come before any view exists, so they are kept here.
    initialize({ model }) {
      model.on("msg:custom", (message) => {
        if (message.runtime) runtime = message.runtime;
        frame = message.frame ?? frame;
        heading = message.head ?? heading;
        if (message.done) install(runtime).finally(() => model.send({ closed: true }));
        else views.forEach((draw) => draw());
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
        if (!frame) return;
        await install(runtime);
        chart ??= el.appendChild(document.createElement(runtime.tag));
        chart.show(frame);
      };
      views.add(draw);
      draw();
      return () => views.delete(draw);
    },
  };
};
