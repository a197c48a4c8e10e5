"""The widget that carries BokehJS and the live frames to the page."""

from __future__ import annotations

import functools
import importlib
import time
from typing import Any

import anywidget
import numpy as np
import traitlets

from llmprof_magic.render import js
from llmprof_magic.render.bands import Band
from llmprof_magic.render.frames import frame_of
from llmprof_magic.render.runtime import runtime as runtime
from llmprof_magic.render.spec import GREY, Line
from llmprof_magic.render.timeline import panel, stack

# Closing a widget drops the messages that its page has not yet read. So each waits to be told,
# or, where no page listens, for the next one to take over.
_lingering: list[LiveWidget] = []
_PAGE_READY_S = 2.0


class LiveWidget(anywidget.AnyWidget):
    """The live chart. All data goes as messages, since state would be saved in the notebook."""

    _esm = js.linked("widget.js")
    head = traitlets.Unicode().tag(sync=True)

    def __init__(self, head: str) -> None:
        super().__init__(head=head)
        self._card: str | None = None
        self.on_msg(self._answer)
        # With every run, since the kernel cannot tell whether the page has been reloaded.
        self.send({"runtime": runtime()})

    def _answer(self, _: object, message: dict[str, Any], *__: object) -> None:
        """Answer the page. One that was reloaded has missed the runtime, and will miss the card."""
        if message.get("closed"):
            self.dispose()
        elif self._card is None:
            self.send({"runtime": runtime()})
        else:
            self.send({"runtime": runtime(), "card": self._card})
            if self in _lingering:  # It is now the output, and must stay.
                _lingering.remove(self)

    def finish(self, card: str = "") -> None:
        self._card = card
        for earlier in list(_lingering):
            earlier.dispose()
        _lingering.append(self)
        self.send({"done": True})

    def dispose(self) -> None:
        if self in _lingering:
            _lingering.remove(self)
        self.layout.close()
        self.close()


@functools.cache
def prewarm_page() -> None:
    """Have the page build a kernel's first live chart, so that it takes no core from the run.

    The kernel cannot hear when the page is ready, so it waits about as long as that takes.
    """
    carrier = LiveWidget("")
    flat = Line(np.array([0.0, 1.0]), np.zeros(2), GREY, label="flat")
    panels = [panel(key, key, "", [flat]) for key in ("tokens", "cpu", "ram")]
    carrier.send({"prewarm": frame_of(stack(panels, [Band("decode", 0, 1, GREY, True)], 1))})
    carrier.finish()
    ready_at = time.monotonic() + _PAGE_READY_S
    importlib.import_module("llmprof_magic.display.card")  # It is needed at the end in any case.
    time.sleep(max(ready_at - time.monotonic(), 0))
