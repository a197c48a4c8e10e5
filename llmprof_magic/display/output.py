"""Where a run is shown: a live chart that becomes a card in a notebook, and text elsewhere."""

from __future__ import annotations

import sys
import uuid
from typing import TYPE_CHECKING, Any

from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.render import html
from llmprof_magic.render.frames import frame_of
from llmprof_magic.render.report import Report
from llmprof_magic.render.run_report import latest, live_card
from llmprof_magic.render.text import text_of
from llmprof_magic.render.timeline import Timeline, timeline_of

if TYPE_CHECKING:
    from llmprof_magic.display.widget import LiveWidget

# The browser is the profiler's largest cost, so redraws are rationed: none for a short cell,
# and fewer when the cores that the browser may share are busy.
FIRST_REDRAW_S = 0.4
_REDRAW_S = 0.25
_BUSY_FIRST_S, _BUSY_REDRAW_S = 2.0, (3.0, 5.0)
_LIVE_POINTS = 500
_DRAWN_WHILE_BUSY = Note(
    "drawn_while_busy",
    "The chart was drawn while every core was busy, so a browser on this machine may have caused "
    "dips; --no-live avoids that.",
)


class Output:
    """An output that prints the figures when the run ends."""

    live = False

    def __init__(self) -> None:
        self.notes: list[Note] = []
        """What the run's result should say about how it was shown."""

    def open(self, snapshot: Snapshot) -> None:
        """Show that a live run has begun."""

    def redraw(self, snapshot: Snapshot) -> float:
        """Show a live run so far, and return the seconds until the next redraw."""
        raise NotImplementedError

    def close(self, report: Report) -> None:
        print(text_of(report.card()))

    def abandon(self) -> None:
        """Remove what was shown, since the run did not start after all."""


class NotebookOutput(Output):
    def __init__(self, shell: Any, *, live: bool) -> None:
        # Importing takes about a second. Here it is outside the measured window.
        from llmprof_magic.display import widget

        super().__init__()
        widget.runtime()
        self._widget: LiveWidget | None = None
        self._publisher = shell.display_pub
        self._display = {"display_id": uuid.uuid4().hex}
        self._timeline = Timeline(_LIVE_POINTS)
        self._cleared = False
        self.live = live
        # A notebook that nbclient runs takes no input, and has no page.
        self._has_page = getattr(shell, "parent_header", {}).get("content", {}).get("allow_stdin")
        if live and self._has_page:
            widget.prewarm_page()

    def open(self, snapshot: Snapshot) -> None:
        card = live_card(snapshot)
        self.show_widget(html.render("live", card=card), f"Profiling {card.title}…")

    def show_widget(self, head: str, plain_text: str) -> None:
        self._widget = _new_widget(head)
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        data = {"application/vnd.jupyter.widget-view+json": view, "text/plain": plain_text}
        self._publisher.publish(data, transient=self._display)
        self._publisher.register_hook(self._watch_for_clearing)

    def show_head(self, head: str) -> None:
        """Replace what stands above the chart, and leave the chart alone."""
        self._send({"head": str(head)})

    def show_chart(self, recording: Recording) -> None:
        self._send({"frame": frame_of(timeline_of(recording, _LIVE_POINTS))})

    def _send(self, message: dict[str, Any]) -> None:
        if self._widget:
            self._widget.send(message)

    def _watch_for_clearing(self, message: dict[str, Any]) -> dict[str, Any]:
        self._cleared |= message["msg_type"] == "clear_output"
        return message

    def redraw(self, snapshot: Snapshot) -> float:
        recording, head = snapshot.recording, str(html.render("live", card=live_card(snapshot)))
        load_pct = latest(recording, "system_cpu_pct") or 0.0
        idle_cores = (recording.cpu_limit_cores or 1) * (1 - load_pct / 100)
        if idle_cores < 0.5 and recording.wall_s < _BUSY_FIRST_S - _REDRAW_S:
            self.show_head(head)
            return _BUSY_FIRST_S - recording.wall_s
        self._send({"head": head, "frame": frame_of(self._timeline.update(snapshot))})
        if idle_cores >= 0.5:
            return _REDRAW_S if idle_cores >= 1.5 else 2 * _REDRAW_S
        if self._has_page:
            self.notes = [_DRAWN_WHILE_BUSY]
        # Late in a run, a second changes the picture little.
        return min(max(recording.wall_s / 2, _BUSY_REDRAW_S[0]), _BUSY_REDRAW_S[1])

    def close(self, report: Report) -> None:
        data, metadata = {"text/plain": ""}, dict[str, Any]()
        try:
            data["text/plain"] = text_of(report.card())
            data, metadata = _card_bundle(report)
        finally:  # Whatever happens, no widget is left in the notebook.
            self._replace_widget(data, metadata)

    def abandon(self) -> None:
        if self._widget:
            self._replace_widget({"text/plain": ""}, {})

    def _replace_widget(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        publisher = self._publisher
        publisher.unregister_hook(self._watch_for_clearing)
        if self._widget and not self._cleared:
            publisher.publish(data, metadata, transient=self._display, update=True)
        else:
            if self._widget:  # The cell cleared its output, or perhaps only an Output widget's.
                publisher.publish({"text/plain": ""}, transient=self._display, update=True)
            publisher.publish(data, metadata)
        (self._widget or _new_widget("")).finish(data.get("text/html", ""))


def _new_widget(head: str) -> LiveWidget:
    from llmprof_magic.display.widget import LiveWidget

    return LiveWidget(str(head))


def _card_bundle(report: Report) -> tuple[dict[str, Any], dict[str, Any]]:
    from llmprof_magic.display.card import bundle_of

    return bundle_of(report)


def notebook_shell() -> Any:
    """Return the IPython shell if its outputs go to a notebook, else None."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    # Only a kernel's publisher has hooks. A terminal's has none, nor has that of %%capture.
    return shell if shell and hasattr(shell.display_pub, "register_hook") else None


def current_output(*, live: bool) -> Output:
    shell = notebook_shell()
    return NotebookOutput(shell, live=live) if shell else Output()


def send_runtime() -> None:
    """Send the page the code that makes charts interactive, by a widget that is never displayed."""
    if notebook_shell():
        _new_widget("").finish()


def mime_bundle(report: Report) -> Any:
    """Return the card of a result that is a cell's value."""
    if notebook_shell() is None:
        return {"text/plain": text_of(report.card())}
    send_runtime()
    return _card_bundle(report)
