"""The window: an interval of time, measured by counters at its two edges."""

from __future__ import annotations

import time

from llmprof_magic.collect import overhead
from llmprof_magic.collect.peaks import RAM, Gauges, Levels, Peaks
from llmprof_magic.data.inference import Counters


class Window:
    """An interval that opens when it is made. Its clocks leave out the cost of the gauges."""

    def __init__(self, gauges: Gauges, levels: Levels | None = None) -> None:
        self._gauges = gauges
        with overhead.charged():
            self.peaks = Peaks(gauges.read_all() if levels is None else levels)
        self._overhead_s = overhead.total_s()
        self.start = time.perf_counter()
        self._cpu_s = time.process_time()

    def split(self) -> tuple[Counters, Window]:
        """Close this window and open the next, on one reading of the gauges."""
        return self.close()[1], Window(self._gauges, self._last)

    def close(self) -> tuple[float, Counters]:
        """Return the window's length in seconds, and its counters."""
        measured = self.so_far()
        self.peaks.close()
        return measured

    def so_far(self) -> tuple[float, Counters]:
        """Return the same, and leave the window open."""
        spent = self._spent_s()
        duration_s = time.perf_counter() - self.start
        with overhead.charged():
            self._last = self._gauges.read_all()
        return duration_s, self._counters(*spent)

    def _spent_s(self) -> tuple[float, float]:
        cpu_s = time.process_time() - self._cpu_s
        return cpu_s, min(overhead.total_s() - self._overhead_s, cpu_s)

    def _counters(self, cpu_s: float, overhead_s: float) -> Counters:
        highest = dict(self.peaks.highest)
        ram_peak_bytes = highest.pop(RAM, None)
        return Counters(
            cpu_s=cpu_s - overhead_s,
            overhead_cpu_s=overhead_s,
            ram_start_bytes=self.peaks.start.get(RAM),
            ram_peak_bytes=ram_peak_bytes,
            torch_peak_bytes=sum(highest.values()) if highest else None,
        )
