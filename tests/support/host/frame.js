// One output's frame: HTML with its scripts, a small widget manager, and Colab's kernel.comms.
const listeners = new Map();

function send(kind, content) {
  parent.postMessage([kind, content], "*");
}

function modelOf(comm_id, state) {
  const events = new EventTarget();
  const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));
  listeners.set(comm_id, ({ method, content, state: changes }) => {
    if (method === "custom") emit("msg:custom", content);
    if (method !== "update") return;
    Object.assign(state, changes);
    for (const name of Object.keys(changes)) emit(`change:${name}`);
  });
  return {
    get: (name) => state[name],
    on: (name, act) => events.addEventListener(name, ({ detail }) => act(detail)),
    send: (content) => send("comm_msg", { comm_id, data: { method: "custom", content } }),
  };
}

async function renderWidget(id, opened, within) {
  const state = opened[id];
  const tag = state._model_name === "ButtonModel" ? "button" : "div";
  const el = within.appendChild(document.createElement(tag));
  if (state._model_name === "AnyModel") {
    const address = `data:text/javascript,${encodeURIComponent(state._esm)}`;
    const widget = (await import(address)).default();
    const model = modelOf(id, state);
    widget.initialize({ model });
    return widget.render({ model, el });
  }
  const model = modelOf(id, state);
  const bind = (name, property) => {
    el[property] = model.get(name);
    model.on(`change:${name}`, () => Object.assign(el, { [property]: model.get(name) }));
  };
  if (state._model_name === "HTMLModel") bind("value", "innerHTML");
  if (tag === "button") {
    bind("description", "textContent");
    bind("disabled", "disabled");
    el.onclick = () => model.send({ event: "click" });
  }
  for (const child of state.children ?? []) {
    await renderWidget(child.replace("IPY_MODEL_", ""), opened, el);
  }
}

function open(target_name) {
  const comm_id = String(Math.random());
  const messages = new ReadableStream({
    start: (stream) => listeners.set(comm_id, (data) => stream.enqueue({ data })),
  });
  send("comm_open", { comm_id, target_name, data: {} });
  return Promise.resolve({ messages });
}

globalThis.google = { colab: { kernel: { comms: { open } } } };
addEventListener("message", ({ data: [kind, content] }) => {
  if (kind === "comm_msg") listeners.get(content.comm_id)?.(content.data);
  else if (content.widget) renderWidget(content.widget, content.opened, document.body);
  else document.body.append(document.createRange().createContextualFragment(content.html));
});
