// The stand-in's page, which gives each output a frame and passes its messages on.
const RENDER_DELAY_MS = 700;
const WIDGET = "application/vnd.jupyter.widget-view+json";
const opened = {};
const outbox = [];

function render(box, data) {
  clearTimeout(box.timer);
  box.replaceChildren();
  if (!(WIDGET in data || "text/html" in data)) return;
  box.timer = setTimeout(() => {
    const frame = document.createElement("iframe");
    const colours = WIDGET in data ? "background:#fff;color:#ddd" : "background:#222;color:#000";
    frame.sandbox = "allow-scripts";
    frame.style.cssText = "width:100%;height:900px;border:0";
    frame.srcdoc = `<body style="font-size:14px;${colours}"><script>${globalThis.frameScript}</script>`;
    frame.onload = () => {
      const output = { html: data["text/html"], widget: data[WIDGET]?.model_id, opened };
      frame.contentWindow.postMessage(["render", output], "*");
    };
    box.append(frame);
  }, RENDER_DELAY_MS);
}

function receive(kind, content) {
  const id = content.transient?.display_id;
  if (kind === "clear_output") globalThis.host.clear();
  else if (kind === "comm_open") opened[content.comm_id] = content.data.state;
  else if (kind === "display_data" || kind === "execute_result") {
    const box = document.body.appendChild(document.createElement("div"));
    box.id = id;
    render(box, content.data);
  } else if (kind === "update_display_data") {
    const box = document.getElementById(id);
    if (box) render(box, content.data);
  } else if (kind === "comm_msg") {
    for (const frame of document.querySelectorAll("iframe")) {
      frame.contentWindow.postMessage([kind, content], "*");
    }
  }
}

addEventListener("message", ({ data }) => outbox.push(data));
globalThis.host = {
  clear: () => document.body.replaceChildren(),
  exchange(messages) {
    for (const message of messages) receive(...message);
    return outbox.splice(0);
  },
};
