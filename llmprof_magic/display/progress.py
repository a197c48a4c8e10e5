"""A benchmark's progress. Only a load test is drawn while it is being timed."""

import math
import shutil
import sys
import uuid
from collections.abc import Callable
from typing import NamedTuple

from llmprof_magic.analysis.metrics.series import Series
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.data.recording import Recording, Snapshot
from llmprof_magic.data.units import printable
from llmprof_magic.display.output import (
    BUSY_BELOW_IDLE_CORES,
    FIRST_REDRAW_S,
    LIVE_POINTS,
    NotebookOutput,
    Output,
    current_output,
    idle_cores,
)
from llmprof_magic.display.page import notebook_shell
from llmprof_magic.render.backends import html
from llmprof_magic.render.charts.folding import split
from llmprof_magic.render.charts.timeline import timeline_of
from llmprof_magic.render.spec.report import Report

_DRAW_EVERY_S = 1.0
_LOG_EVERY_S = 5.0
# No update is sent during a timed run, so the page waits this long before it says that it has
# lost the kernel.
_PATIENCE_S = 120


class Update(NamedTuple):
    """What a benchmark is doing, the share that is done, and the time that is left."""

    text: str
    share: float
    left_s: float | None = None

    def __str__(self) -> str:
        if self.left_s is None:
            return printable(self.text, 200)
        seconds = math.ceil(self.left_s)
        left = f"{seconds} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        return f"{printable(self.text, 200)} · about {left} left"

    def html(self) -> str:
        return str(html.render("progress", message=str(self), share=self.share))


class Progress:
    """A display of progress. This base class shows only the final card, if it has an `output`.

    Make and close it on a thread of ours. Any thread may call its other methods.
    """

    draws = False

    def __init__(self, output: Output | None = None) -> None:
        self._output = output

    def update(self, update: Update) -> None:
        """Show the progress. This is quick enough to call between two runs."""

    def draw(self, recording: Recording) -> None:
        """Bring the chart up to date, if the page can draw it without slowing the next runs."""

    def follow(self, snapshot: Callable[[], Snapshot], update: Update) -> float:
        """Show a run in progress, and return the seconds until the next call is due."""
        self.update(update)
        return FIRST_REDRAW_S

    def close(self, report: Report | None) -> None:
        if self._output and report:
            self._output.close(report)
        elif self._output:
            self._output.abandon()


class TerminalProgress(Progress):
    """One line that is overwritten on a terminal. A log gets a new line every few seconds."""

    _width = 0
    _logged_at = -math.inf

    def update(self, update: Update) -> None:
        if sys.stderr.isatty():
            self._overwrite(str(update)[: shutil.get_terminal_size().columns - 1])
        elif update.left_s is not None and Clock.monotonic() - self._logged_at > _LOG_EVERY_S:
            self._logged_at = Clock.monotonic()
            print(update, file=sys.stderr, flush=True)

    def _overwrite(self, line: str) -> None:
        print(f"\r{'':<{self._width}}\r{line}", end="", file=sys.stderr, flush=True)
        self._width = len(line)

    def close(self, report: Report | None) -> None:
        if self._width:
            self._overwrite("")
        super().close(report)


class _LineProgress(Progress):
    """A progress bar in the notebook, which is removed at the end."""

    _display: dict[str, str] | None = None

    def update(self, update: Update) -> None:
        self._publish({"text/html": update.html(), "text/plain": str(update)})

    def _publish(self, data: dict[str, str]) -> None:
        shown = self._display is not None
        self._display = self._display or {"display_id": uuid.uuid4().hex}
        notebook_shell().display_pub.publish(data, transient=self._display, update=shown)

    def close(self, report: Report | None) -> None:
        if self._display:
            self._publish({"text/plain": ""})
        super().close(report)


class _ChartProgress(Progress):
    """A progress bar above a live chart."""

    draws = True
    _followed: Callable[[], Snapshot] | None = None

    def __init__(self, output: NotebookOutput) -> None:
        super().__init__(output)
        self._chart = output
        self._next_draw_at = Clock.monotonic() + _DRAW_EVERY_S
        output.show_view("a benchmark", patience_s=_PATIENCE_S)

    def update(self, update: Update) -> None:
        uninterrupted(lambda: self._chart.send(head=update.html()))  # It may make a new widget.

    def follow(self, snapshot: Callable[[], Snapshot], update: Update) -> float:
        if snapshot != self._followed:
            self._followed = snapshot
            self._chart.start_over()
        return self._chart.redraw(snapshot())

    def draw(self, recording: Recording) -> None:
        if Clock.monotonic() < self._next_draw_at:
            return
        load_pct = Series.of(recording, "system_cpu_pct").mean(recording.wall_s)
        if (idle := idle_cores(recording, load_pct)) >= BUSY_BELOW_IDLE_CORES:
            leading, _ = split(timeline_of(recording, LIVE_POINTS))
            uninterrupted(lambda: self._chart.send_chart(leading, idle))
            self._next_draw_at = Clock.monotonic() + _DRAW_EVERY_S


def current_progress(wanted: bool, *, live: bool = False, card: bool = False) -> Progress:
    """Return the display of progress that suits this process: a notebook's or a terminal's."""
    output = current_output(live=live) if card else None
    if isinstance(output, NotebookOutput) and live:
        return _ChartProgress(output)
    if wanted and notebook_shell():
        return _LineProgress(output)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return (TerminalProgress if wanted and on_terminal else Progress)(output)
