"""The token curve and the bands of a run, at a cost that does not grow with its length."""

from __future__ import annotations

from llmprof_magic.analysis import pace
from llmprof_magic.recording.inference import Passes
from llmprof_magic.recording.model import Progress
from llmprof_magic.views.bands import Bands
from llmprof_magic.views.chart import Band
from llmprof_magic.views.curves import Curve

_MOST_SLICES = 400


class Digest:
    """Each `add` reads only what has finished since the last, and what is still open."""

    def __init__(self, points: int) -> None:
        self._generated = pace.Pace(min(points, _MOST_SLICES))
        self._read = pace.Pace(min(points, _MOST_SLICES))
        self._bands = Bands(points // 2)
        self._calls = self._spans = 0
        self._passes: dict[int, int] = {}
        self.in_chunks = False

    def add(self, progress: Progress) -> None:
        end_s = max(progress.elapsed_s, 1e-6)
        calls = len(progress.calls) - progress.open_calls
        spans = len(progress.spans) - progress.open_spans
        passes = [self._new_passes(*numbered) for numbered in enumerate(progress.passes)]
        new = Progress(
            end_s, progress.spans[self._spans : spans], progress.calls[self._calls : calls], passes
        )
        self._open = Progress(end_s, progress.spans[spans:], progress.calls[calls:], [])
        self._calls, self._spans = calls, spans
        self._generated.add([pace.generated(call) for call in new.calls], end_s)
        self._read.add([pace.read_by(each) for each in passes], end_s)
        self._bands.add(new)
        self.in_chunks |= any(call.in_chunks for call in (*new.calls, *self._open.calls))

    def _new_passes(self, number: int, passes: Passes) -> Passes:
        rows = slice(self._passes.get(number, 0), None)
        self._passes[number] = len(passes.tokens)
        return passes.part(rows)

    def generated(self) -> Curve | None:
        running = self._open.calls
        # The tokens of a step that is under way are not known yet.
        known_s = [call.start_s + (call.step_ends_s or [0])[-1] for call in running]
        steps = [pace.generated(call) for call in running]
        return self._generated.curve(min([self._open.elapsed_s, *known_s]), steps)

    def read(self) -> Curve | None:
        return self._read.curve(self._open.elapsed_s, [])

    def bands(self) -> list[Band]:
        return self._bands.laid_out(self._open)
