"""Where a run is shown: a live chart that becomes a card in a notebook, and text elsewhere."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from typing import Any

from llmprof_magic.analysis.contrast import Contrast
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.notes import missing_lines
from llmprof_magic.recording.model import Progress, Recording
from llmprof_magic.views import headline, markup
from llmprof_magic.views.comparison import table
from llmprof_magic.views.frames import frame_of
from llmprof_magic.views.markup import Bundle
from llmprof_magic.views.panels import ChartMaker, chart_of
from llmprof_magic.views.text import text_of

# The browser is the profiler's largest cost, so redraws are rationed: none for a short cell,
# and fewer when the cores that the browser may share are busy.
FIRST_REDRAW_S = 0.4
_REDRAW_S = 0.25
_BUSY_FIRST_S, _BUSY_REDRAW_S = 2.0, (3.0, 5.0)
_LIVE_POINTS = 500


class TextOutput:
    """Prints the figures when the run ends."""

    live = False

    def open(self, recording: Recording) -> None:
        """Show that the run has begun."""

    def redraw(self, progress: Progress) -> float:
        """Show the run so far. Returns the seconds until the next redraw."""
        raise NotImplementedError

    def close(self, result: Analysis | Contrast) -> None:
        print(_text(result))

    def abandon(self) -> None:
        """The run did not start after all."""


class NotebookOutput(TextOutput):
    def __init__(self, shell: Any, *, live: bool) -> None:
        # Importing takes about a second. Here it is outside the measured window.
        from llmprof_magic.views import runtime, widget

        runtime.runtime()
        self._new_widget: Callable[[str], widget.LiveWidget] = widget.LiveWidget
        self._widget: widget.LiveWidget | None = None
        self._publisher = shell.display_pub
        self._display = {"display_id": uuid.uuid4().hex}
        self._cleared = False
        self.live = live
        # A notebook that nbclient runs takes no input, and has no page.
        self._has_page = getattr(shell, "parent_header", {}).get("content", {}).get("allow_stdin")
        if live and self._has_page:
            widget.prepare_page()

    def open(self, recording: Recording) -> None:
        self._recording = recording
        if not self.live:
            return
        self._maker = ChartMaker(recording, _LIVE_POINTS)
        self.show_widget(self._head(recording.whole()), f"Profiling {headline.title(recording)}…")

    def show_widget(self, head: str, instead: str) -> None:
        self._widget = self._new_widget(head)
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        data = {"application/vnd.jupyter.widget-view+json": view, "text/plain": instead}
        self._publisher.publish(data, transient=self._display)
        self._publisher.register_hook(self._watch_for_clearing)

    def say(self, head: str) -> None:
        """Replace what stands above the chart, and leave the chart alone."""
        if self._widget:
            self._widget.send({"head": head})

    def catch_up(self, recording: Recording) -> None:
        if self._widget:
            self._widget.send({"frame": frame_of(chart_of(recording, _LIVE_POINTS))})

    def _watch_for_clearing(self, message: dict[str, Any]) -> dict[str, Any]:
        self._cleared |= message["msg_type"] == "clear_output"
        return message

    def _head(self, progress: Progress) -> str:
        recording = self._recording
        head = markup.head(recording, "running", headline.live_tiles(recording, progress))
        missing = markup.lines(missing_lines(recording))
        return f'<div style="{markup.FRAME_STYLE}">{head}{missing}</div>'

    def redraw(self, progress: Progress) -> float:
        load_pct = headline.latest(self._recording, "system_cpu_pct") or 0.0
        idle_cores = (self._recording.cpu_limit_cores or 1) * (1 - load_pct / 100)
        if idle_cores < 0.5 and progress.elapsed_s < _BUSY_FIRST_S - _REDRAW_S:
            self.say(self._head(progress))
            return _BUSY_FIRST_S - progress.elapsed_s
        if self._widget:
            self._widget.draw(self._head(progress), frame_of(self._maker.make(progress)))
        if idle_cores >= 0.5:
            return _REDRAW_S if idle_cores >= 1.5 else 2 * _REDRAW_S
        if self._has_page:
            self._recording.note(
                "The chart was drawn while every core was busy, so a browser on this machine may "
                "have caused dips; --no-live avoids that."
            )
        # Late in a run, a second changes the picture little.
        return min(max(progress.elapsed_s / 2, _BUSY_REDRAW_S[0]), _BUSY_REDRAW_S[1])

    def close(self, result: Analysis | Contrast) -> None:
        bundle: Bundle = ({"text/plain": _text(result)}, {})
        try:
            bundle = _card(result)
        finally:  # Whatever happens, no widget is left in the notebook.
            self._replace_widget(*bundle)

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
        (self._widget or self._new_widget("")).finish(data.get("text/html", ""))


def notebook_shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    # Only a kernel's publisher has hooks. A terminal's has none, nor has that of %%capture.
    return shell if shell and hasattr(shell.display_pub, "register_hook") else None


def output_here(*, live: bool) -> TextOutput:
    shell = notebook_shell()
    return NotebookOutput(shell, live=live) if shell else TextOutput()


def _text(result: Analysis | Contrast) -> str:
    return text_of(result) if isinstance(result, Analysis) else table.text_of(result)


def _card(result: Analysis | Contrast) -> Bundle:
    from llmprof_magic.views import card
    from llmprof_magic.views.comparison import card as comparison_card

    if isinstance(result, Analysis):
        return card.bundle_of(result)
    return comparison_card.bundle_of(result)


def bring_runtime() -> None:
    """A widget that is never displayed brings the code that makes charts interactive."""
    from llmprof_magic.views.widget import LiveWidget

    if notebook_shell():
        LiveWidget("").finish()


def shown_value(result: Analysis | Contrast) -> Any:
    """The card of a result that is a cell's value, as a MIME bundle."""
    if notebook_shell() is None:
        return {"text/plain": _text(result)}
    bring_runtime()
    return _card(result)
