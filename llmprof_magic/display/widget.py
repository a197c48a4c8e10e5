"""The widget through which the kernel sends the page the runtime and a run's updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from llmprof_magic.display.page import Page, current_page, in_colab
from llmprof_magic.render import js
from llmprof_magic.render.backends.runtime import ELEMENT_TAG, runtime

# Closing a widget drops the messages that its page has not read yet. So a finished widget stays
# open until the page answers or, if no page listens, until enough later widgets have finished.
_lingering: list[Link] = []
_MAX_LINGERING = 8
_resident: Link | None = None


class Link(anywidget.AnyWidget):
    """The kernel's side of js/widget.js. One that is never displayed is called a carrier.

    Data is sent as messages where possible, since a widget's state may be saved in the notebook.
    """

    # The collector may free a closed widget during the user's next cell, and Python would discard
    # an interrupt inside `Widget.__del__`. So that is replaced by a built-in that does nothing,
    # and there is no Layout, which is a widget too.
    __del__ = tuple
    layout = None

    _esm = js.linked("widget.js")
    tag = traitlets.Unicode(ELEMENT_TAG).tag(sync=True)
    run = traitlets.Unicode().tag(sync=True)
    html = traitlets.Unicode().tag(sync=True)
    """What a displayed widget shows. It is state, as messages before rendering may be lost."""
    packed = traitlets.Unicode().tag(sync=True)
    """The runtime, for an iframe that has no other way to get it."""
    polling = traitlets.Bool().tag(sync=True)
    resident = traitlets.Bool().tag(sync=True)
    """Whether it stays open only to install the runtime in a page that is reloaded."""

    def __init__(self, on_poll: Callable[[], None] = lambda: None, **state: Any) -> None:
        super().__init__(**state)
        self._on_poll = on_poll
        self._card = ""
        self.on_msg(self._answer)

    def deliver_runtime(self, page: Page) -> None:
        page.was_sent_runtime = True
        # A page that has only restored our resident has not yet shown that it is Jupyter's.
        self.send({"runtime": runtime() | {"keep": page.is_jupyter or self.resident}})

    def _answer(self, _: object, message: dict[str, Any], *__: object) -> None:
        page = current_page()
        if message.get("poll"):
            self._on_poll()
        elif message.get("missing"):
            page.shares_runtime = False
            self.deliver_runtime(page)
        elif message.get("wants_card") and self._card:  # The page was reloaded during the run.
            self.send({"card": self._card})
        elif message.get("installed"):
            self.close()
            if not self.html:
                page.shares_runtime = True
                _keep_a_resident()

    def finish(self, card: str = "", **last: Any) -> None:
        """Tell the page that no more updates will come. The widget closes when the page answers."""
        self._card = card
        self.packed = ""
        _lingering.append(self)
        for earlier in _lingering[: -_MAX_LINGERING if current_page().exists else -1]:
            earlier.close()
        self.send({"done": True, **last})

    def close(self) -> None:
        if self in _lingering:
            _lingering.remove(self)
        super().close()


def _keep_a_resident() -> None:
    """A page that is reloaded restores the kernel's open widgets, so one of ours stays open."""
    global _resident
    if _resident is None or _resident.comm is None:  # The user may have closed all widgets.
        _resident = Link(resident=True)


def carrier(page: Page, run: str = "") -> Link:
    """Return a new carrier. It sends the runtime first, if the page has never been sent it."""
    link = Link(run=run)
    if not page.was_sent_runtime:
        link.deliver_runtime(page)
    return link


def send_runtime() -> None:
    """Send the page the runtime, unless it has it, so that plain HTML charts become interactive."""
    page = current_page()
    if page.exists and not page.shares_runtime and not in_colab():
        carrier(page).finish()
