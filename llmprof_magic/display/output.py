"""Where a run is shown: a live chart that becomes a card in a notebook, and text elsewhere."""

from __future__ import annotations

import math
import uuid
from typing import TYPE_CHECKING, Any

from llmprof_magic.core.clock import Clock
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.display.card import bundle_of, with_script
from llmprof_magic.display.clearing import Clearing
from llmprof_magic.display.page import current_page, in_colab, notebook_shell
from llmprof_magic.display.prepare import prepare
from llmprof_magic.render.backends import html
from llmprof_magic.render.charts.frames import frame_of
from llmprof_magic.render.charts.timeline import Timeline
from llmprof_magic.render.reports.run import latest, live_card
from llmprof_magic.render.spec.plots import PlotGrid
from llmprof_magic.render.spec.report import Report
from llmprof_magic.render.text import text_of

if TYPE_CHECKING:
    from llmprof_magic.display.live import LiveView

FIRST_REDRAW_S = 0.5  # A shorter cell gets no live chart.
LIVE_POINTS = 500
# A browser on this machine competes with the model. With fewer idle cores than this, the page gets
# to draw only a cheap sketch of the chart, and does so for a while longer in case the load returns.
_BOKEH_FROM_IDLE_CORES = 1.5
_SKETCH_FOR_S = 5.0
_REDRAW_S = 0.25
_SKETCH_REDRAW_S = 1.0
# With fewer idle cores than this, even a sketch holds up the model.
BUSY_BELOW_IDLE_CORES = 0.5
_BUSY_MIN_REDRAW_S = 2.0
_MAX_REDRAW_S = 5.0
# Our own part of a redraw holds the GIL. This is the share of the time that it should take, and
# the share that it may take when the chart would otherwise seem to have stopped.
_USUAL_DRAWING_SHARE = 0.01
_MAX_DRAWING_SHARE = 0.05


class Output:
    """An output that prints the figures when the run ends.

    Call its methods on a thread of ours: an interrupt could leave a widget half made.
    """

    live = False

    def open(self, snapshot: Snapshot) -> None:
        """Show that a live run has begun."""

    def redraw(self, snapshot: Snapshot) -> float:
        """Show a live run so far, and return the seconds until the next redraw."""
        raise NotImplementedError

    def close(self, report: Report) -> None:
        print(text_of(report.card()))

    def abandon(self) -> None:
        """Remove what was shown, because the run did not start."""


class NotebookOutput(Output):
    def __init__(self, shell: Any, *, live: bool) -> None:
        prepare()  # Usually `%load_ext` has already done this.
        self.live = live
        self._page = current_page()
        self._view: LiveView | None = None
        self._publisher = shell.display_pub
        self._display = {"display_id": uuid.uuid4().hex}
        self._timeline = Timeline(LIVE_POINTS)
        self._clearing = Clearing()
        self._sketch_until = -math.inf
        self._last_cost_s = 0.0

    def open(self, snapshot: Snapshot) -> None:
        card = live_card(snapshot)
        self.show_view(card.title, head=str(html.render("head", card=card)))

    def show_view(self, title: str, **update: Any) -> None:
        from llmprof_magic.display.live import LiveView

        view = self._view = LiveView(self._page, title)
        self._publisher.publish(view.data, view.metadata, transient=self._display)
        self._clearing.watch(self._publisher)
        view.send(**update)

    def start_over(self) -> None:
        """Forget the chart so far, because the next redraws show another run."""
        self._timeline = Timeline(LIVE_POINTS)

    def send(self, **update: Any) -> None:
        """Replace the `head` above the chart, the chart's `frame`, or both."""
        if self._view:
            self._view.send(**update)

    def send_chart(self, grid: PlotGrid, idle: float, **update: Any) -> None:
        """Replace the chart. How the page draws it depends on the number of `idle` cores."""
        if idle < _BOKEH_FROM_IDLE_CORES:
            self._sketch_until = Clock.monotonic() + _SKETCH_FOR_S
        self.send(frame=frame_of(grid), sketch=Clock.monotonic() < self._sketch_until, **update)

    def redraw(self, snapshot: Snapshot) -> float:
        start_s = Clock.thread_cpu()
        wait_s = self._redraw(snapshot)
        cost_s = Clock.thread_cpu() - start_s
        usual_s = min(cost_s, self._last_cost_s)  # The first redraw, for one, is unusually slow.
        self._last_cost_s = cost_s
        wait_s = max(wait_s, usual_s / _USUAL_DRAWING_SHARE)
        return max(min(wait_s, _MAX_REDRAW_S), cost_s / _MAX_DRAWING_SHARE)

    def _redraw(self, snapshot: Snapshot) -> float:
        recording = snapshot.recording
        idle = idle_cores(recording, latest(recording, "system_cpu_pct"))
        head = str(html.render("head", card=live_card(snapshot)))
        self.send_chart(self._timeline.update(snapshot), idle, head=head)
        if idle < BUSY_BELOW_IDLE_CORES:
            # The longer the run, the less one more second changes the chart.
            return max(recording.wall_s, _BUSY_MIN_REDRAW_S)
        return _SKETCH_REDRAW_S if idle < _BOKEH_FROM_IDLE_CORES else _REDRAW_S

    def close(self, report: Report) -> None:
        data = {"text/plain": ""}
        metadata: dict[str, Any] = {}
        try:
            data["text/plain"] = text_of(report.card())
            data, metadata = with_script(bundle_of(report))
        finally:  # Even if drawing fails, the output must stop saying "running".
            self._replace_view(data, metadata)

    def abandon(self) -> None:
        if self._view:
            self._replace_view({"text/plain": ""}, {})

    def _replace_view(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._clearing.stop()
        publisher = self._publisher
        view = self._view
        if view and not self._clearing.has_happened:
            publisher.publish(data, metadata, transient=self._display, update=True)
        else:
            if view:  # The cell cleared its output, or perhaps only an Output widget's.
                publisher.publish({"text/plain": ""}, transient=self._display, update=True)
            publisher.publish(data, metadata)
        if view:
            view.finish(data.get("text/html", ""))
        else:
            from llmprof_magic.display.widget import send_runtime

            send_runtime()


def idle_cores(recording: Recording, load_pct: float | None) -> float:
    """Return how many cores the browser can use without taking any from the run."""
    if in_colab():
        return math.inf
    return (recording.cpu_limit_cores or 1) * (1 - (load_pct or 0) / 100)


def current_output(*, live: bool) -> Output:
    shell = notebook_shell()
    return NotebookOutput(shell, live=live) if shell else Output()
