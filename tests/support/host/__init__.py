"""A stand-in for Colab's page, in Chromium, against a real kernel with Colab's pinned releases.

Each output has a sandboxed frame of its own, which is rendered late. A widget is built from the
state that it was opened with, and all its messages until then are lost. So is whatever the kernel
sends while it is idle. The frames force a background, and a text colour that is illegible on it.
"""

import json
import os
import queue
import sys
import time
from pathlib import Path

from support.kernel import Kernel
from support.tools import clean_environment, lacking

_HERE = Path(__file__).parent
# What anywidget and the profiler use of Colab's own package.
_AS_COLAB = """import sys, types
sys.modules["google.colab.output"] = output = types.ModuleType("google.colab.output")
output.enable_custom_widget_manager = lambda: None
output._widgets = types.SimpleNamespace(_installed_url="manager.js")"""


def _pinned_kernel(folder):
    pinned = Path(sys.prefix) / "colab-kernel"
    if not pinned.is_dir():
        lacking("This test needs the old IPython that `python3 dev.py test` installs.")
    path = os.pathsep.join([str(pinned), clean_environment(folder)["PYTHONPATH"]])
    return Kernel(folder, {"PYTHONPATH": path})


class Host:
    """With `announced`, the kernel can tell that it is Colab's."""

    def __init__(self, page, folder, *, announced=True):
        self.page, self.kernel = page, _pinned_kernel(folder)
        self.received = []
        self._busy_with, self._finished = None, set()
        page.goto("about:blank")
        frame_script = (_HERE / "frame.js").read_text(encoding="utf-8")
        page.evaluate("(script) => { globalThis.frameScript = script }", frame_script)
        page.add_script_tag(path=_HERE / "page.js")
        if announced:
            self.run(_AS_COLAB)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kernel.__exit__()

    def start(self, code):
        """Start a cell, in place of the one before, and return the request's id."""
        self.page.evaluate("host.clear()")
        return self.kernel.client.execute(code, allow_stdin=True)

    def finish(self, request):
        self.until(lambda: request in self._finished)
        assert [m["content"] for m in self.received if m["msg_type"] == "error"] == []

    def run(self, code):
        self.finish(self.start(code))

    def until(self, condition):
        """Pass messages between the kernel and the page until something is true."""
        deadline = time.monotonic() + 120
        while True:
            self._exchange()
            if value := condition():
                return value
            assert time.monotonic() < deadline

    def find(self, selector):
        """Wait for something to be visible in any frame."""

        def visible():
            found = (
                self.page.frame_locator("iframe").nth(number).locator(selector).first
                for number in range(self.page.locator("iframe").count())
            )
            return next((each for each in found if each.is_visible()), None)

        return self.until(visible)

    def bytes_received(self):
        return sum(len(json.dumps(message["content"])) for message in self.received)

    def _exchange(self):
        client, passed = self.kernel.client, []
        try:
            while True:
                message = client.get_iopub_msg(timeout=0.05)
                self.received.append(message)
                request = message["parent_header"].get("msg_id")
                state = message["content"].get("execution_state")
                if state == "busy":
                    self._busy_with = request
                elif state == "idle":
                    self._busy_with = None
                    self._finished.add(request)
                elif self._busy_with:
                    passed.append([message["msg_type"], message["content"]])
        except queue.Empty:
            pass
        for kind, content in self.page.evaluate("(passed) => host.exchange(passed)", passed):
            client.shell_channel.send(client.session.msg(kind, content))
