"""The widget that carries BokehJS and the live frames to the page."""

from __future__ import annotations

import functools
import importlib
import time
from typing import Any

import anywidget
import traitlets

from llmprof_magic.views.assets import asset
from llmprof_magic.views.frames import blank_frame
from llmprof_magic.views.runtime import runtime

# Closing a widget drops the messages that its page has not yet read. So each waits to be told,
# or, where no page listens, for the next one to take over.
_lingering: list[LiveWidget] = []
_PAGE_READY_S = 2.0


class LiveWidget(anywidget.AnyWidget):
    """All data goes as messages: state would be saved in the notebook."""

    _esm = asset("loader.js") + asset("widget.js")
    head = traitlets.Unicode().tag(sync=True)

    def __init__(self, head: str) -> None:
        super().__init__(head=head)
        self._card: str | None = None
        self.on_msg(self._answer)
        # With every run, since the kernel cannot tell whether the page has been reloaded.
        self.send({"runtime": runtime()})

    def draw(self, head: str, frame: dict[str, Any]) -> None:
        self.send({"head": head, "frame": frame})

    def _answer(self, _: object, message: dict[str, Any], *__: object) -> None:
        """A page that was reloaded has missed the runtime, and will miss the card."""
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
def prepare_page() -> None:
    """Before a kernel's first live chart, so that building it takes no core from the run.

    The kernel cannot hear when the page is ready, so it waits about as long as that takes.
    """
    carrier = LiveWidget("")
    carrier.send({"rehearsal": blank_frame()})
    carrier.finish()
    ready_at = time.monotonic() + _PAGE_READY_S
    importlib.import_module("llmprof_magic.views.card")  # It is needed at the end in any case.
    time.sleep(max(ready_at - time.monotonic(), 0))
