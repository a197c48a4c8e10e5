"""How far a benchmark has come. Nothing here runs while a run is being timed."""

from __future__ import annotations

import math
import shutil
import sys
import time
import uuid
from typing import NamedTuple

from llmprof_magic.analysis.contrast import Contrast
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.recording.model import Recording
from llmprof_magic.views import markup
from llmprof_magic.views.chart import BLUE
from llmprof_magic.views.headline import printable
from llmprof_magic.views.output import NotebookOutput, TextOutput, notebook_shell, output_here

# The kernel cannot hear when the page has drawn a frame, so it waits about as long as that takes.
FIRST_PAINT_S = 1.0
_PAINT_S = 0.3
_LOG_EVERY_S = 5.0


class Update(NamedTuple):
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
        return (
            f'<div class="llmprof-progress" style="{markup.FRAME_STYLE}">{markup.text(str(self))}'
            '<div style="height:4px;margin:4px 0;background:#8883">'
            f'<div style="height:4px;width:{self.share:.0%};background:{BLUE}"></div></div></div>'
        )


class Progress:
    """Shows no progress; with `output`, the card at the end."""

    draws = False

    def __init__(self, output: TextOutput | None = None) -> None:
        self._output = output

    def say(self, update: Update) -> None:
        """Quick enough to call between two runs."""

    def draw(self, recording: Recording) -> None:
        """Bring the chart up to date, and wait until the page should have drawn it."""

    def close(self, result: Analysis | Contrast | None) -> None:
        if self._output and result:
            self._output.close(result)
        elif self._output:
            self._output.abandon()


class TerminalProgress(Progress):
    """One line that is written over, on a terminal. A log gets a line now and then."""

    _width = 0
    _logged_at = -math.inf

    def say(self, update: Update) -> None:
        if sys.stderr.isatty():
            self._overwrite(str(update)[: shutil.get_terminal_size().columns - 1])
        elif update.left_s is not None and time.monotonic() - self._logged_at > _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            print(update, file=sys.stderr, flush=True)

    def _overwrite(self, line: str) -> None:
        print(f"\r{'':<{self._width}}\r{line}", end="", file=sys.stderr, flush=True)
        self._width = len(line)

    def close(self, result: Analysis | Contrast | None) -> None:
        if self._width:
            self._overwrite("")
        super().close(result)


class _LineProgress(Progress):
    """A bar in the notebook, which goes away at the end."""

    _display: dict[str, str] | None = None

    def say(self, update: Update) -> None:
        self._publish({"text/html": update.html(), "text/plain": str(update)})

    def _publish(self, data: dict[str, str]) -> None:
        again, self._display = self._display, self._display or {"display_id": uuid.uuid4().hex}
        notebook_shell().display_pub.publish(data, transient=self._display, update=bool(again))

    def close(self, result: Analysis | Contrast | None) -> None:
        if self._display:
            self._publish({"text/plain": ""})
        super().close(result)


class _ChartProgress(Progress):
    draws = True

    def __init__(self, output: NotebookOutput) -> None:
        super().__init__(output)
        self._chart = output
        self._paint_s = FIRST_PAINT_S
        output.show_widget("", "Benchmarking…")

    def say(self, update: Update) -> None:
        self._chart.say(update.html())

    def draw(self, recording: Recording) -> None:
        self._chart.catch_up(recording)
        time.sleep(self._paint_s)
        self._paint_s = _PAINT_S


def progress_here(wanted: bool, *, live: bool = False, card: bool = False) -> Progress:
    output = output_here(live=live) if card else None
    if isinstance(output, NotebookOutput) and live:
        return _ChartProgress(output)
    if wanted and notebook_shell():
        return _LineProgress(output)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return (TerminalProgress if wanted and on_terminal else Progress)(output)
