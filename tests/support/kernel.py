"""A real IPython kernel, and what a front end would show for each cell."""

import ast
import contextlib
import queue
import re
import time
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from support.tools import clean_environment

WIDGET = "application/vnd.jupyter.widget-view+json"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_SILENCE_S = 120
_POLL_S = 0.5  # How soon a kernel's death is noticed.


@dataclass
class Cell:
    status: str = ""
    payload: list = field(default_factory=list)
    messages: list = field(default_factory=list)

    def of(self, kind):
        return [m["content"] for m in self.messages if m["msg_type"] == kind]

    def stream(self, name="stdout"):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def values(self):
        return [content["data"]["text/plain"] for content in self.of("execute_result")]

    @property
    def tracebacks(self):
        return [_COLOURS.sub("", "\n".join(content["traceback"])) for content in self.of("error")]

    @property
    def displays(self):
        """The MIME bundles that stay on the page, after updates and clearing."""
        shown = {}
        for number, message in enumerate(self.messages):
            content, kind = message["content"], message["msg_type"]
            key = content.get("transient", {}).get("display_id", number)
            if kind == "clear_output":
                shown.clear()
            elif kind == "display_data" or (kind == "update_display_data" and key in shown):
                shown[key] = content["data"]
        return list(shown.values())

    @property
    def cards(self):
        return [data for data in self.displays if "llmprof-card" in data.get("text/html", "")]

    @property
    def frames(self):
        sent = [content["data"].get("content", {}) for content in self.of("comm_msg")]
        return [message["frame"] for message in sent if "frame" in message]


class Kernel:
    def __init__(self, folder, environment=None):
        self.folder = folder
        self.manager, self.client = start_new_kernel(
            cwd=folder, env=clean_environment(folder) | (environment or {})
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, *, interrupt_on=None, interrupt=None):
        """With `interrupt_on`, interrupt the cell shortly after it prints that text.

        `interrupt` is a function that does so, in place of the usual one.
        """
        request = self.client.execute(code, stop_on_error=False, allow_stdin=False)
        cell = Cell()
        while True:
            message = self._next_answer(self.client.get_iopub_msg, request)
            if message["content"].get("execution_state") == "idle":
                break
            cell.messages.append(message)
            if interrupt_on and interrupt_on in cell.stream():
                interrupt_on = None
                (interrupt or self._interrupt_soon)()
        reply = self._next_answer(self.client.get_shell_msg, request)["content"]
        cell.status, cell.payload = reply["status"], reply.get("payload", [])
        return cell

    def _next_answer(self, receive, request):
        while (message := self._next_message(receive))["parent_header"].get("msg_id") != request:
            pass
        return message

    def _next_message(self, receive):
        for _ in range(round(_LONGEST_SILENCE_S / _POLL_S)):
            with contextlib.suppress(queue.Empty):
                return receive(timeout=_POLL_S)
            if not self.manager.is_alive():
                raise RuntimeError("The kernel has died.")
        raise TimeoutError(f"The kernel has sent nothing for {_LONGEST_SILENCE_S} s.")

    def _interrupt_soon(self):
        time.sleep(0.3)
        self.manager.interrupt_kernel()

    def ok(self, code):
        cell = self.run(code)
        assert cell.status == "ok", cell.tracebacks or cell.stream("stderr")
        return cell

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stream())
