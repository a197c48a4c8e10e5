"""Windows: intervals measured at their edges, by CPU clocks and by memory's high-water marks.

The marks also hold between samples, but belong to the whole process. Every reading therefore goes
to every open `Peaks`, and nothing is lost when a nested profile resets them.
"""

from __future__ import annotations

import io
import os
import re
import time
import weakref
from collections.abc import Callable

from llmprof_magic import faults
from llmprof_magic.collect import overhead, procfs, torch_cuda
from llmprof_magic.collect.processes import this_process
from llmprof_magic.data.inference import Counters

# By a gauge's name, its level and its high-water mark in bytes.
Levels = dict[str, tuple[int, int]]
RAM = "ram"
_CLEAR_REFS = "proc/self/clear_refs"
_MARK_AND_LEVEL = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB")

_open: weakref.WeakValueDictionary[int, Peaks] = weakref.WeakValueDictionary()


class Peaks:
    """The highest level of each gauge from now on."""

    def __init__(self, levels: Levels) -> None:
        self.start = {name: level for name, (level, _) in levels.items()}
        self.highest = dict(self.start)
        self._marks = {name: mark for name, (_, mark) in levels.items()}
        # An older, higher mark hides what happens below it.
        self.hidden = {name for name, (level, mark) in levels.items() if mark > level}
        self._hidden_bytes = {name: mark - level for name, (level, mark) in levels.items()}
        _open[id(self)] = self

    @property
    def hidden_bytes(self) -> int:
        """How far a gauge may rise without its mark showing it."""
        return max((self._hidden_bytes[name] for name in list(self.hidden)), default=0)

    def observe(self, name: str, level: int, mark: int) -> None:
        # A mark that has moved, up or by a reset, was reached while we watched.
        if mark != self._marks.get(name, 0):
            self._marks[name] = mark
            self.hidden.discard(name)
            level = max(level, mark)
        if level > self.highest.get(name, -1):
            self.highest[name] = level

    def counters(self, cpu_s: float, overhead_s: float) -> Counters:
        """Return the peaks so far, with the interval's CPU time and the profiler's part of that."""

        def in_torch(levels: dict[str, int]) -> list[int]:
            return [level for name, level in dict(levels).items() if name != RAM]

        peaks = in_torch(self.highest)
        return Counters(
            cpu_s=cpu_s - overhead_s,
            overhead_cpu_s=overhead_s,
            ram_start_bytes=self.start.get(RAM),
            ram_peak_bytes=self.highest.get(RAM),
            torch_peak_bytes=sum(peaks) if peaks else None,
            torch_start_bytes=sum(in_torch(self.start)) if peaks else None,
        )

    def close(self) -> None:
        _open.pop(id(self), None)


def _watchers() -> list[Peaks]:
    """List the open `Peaks` before a reading, so that none sees a level from before it opened."""
    return [peaks for ref in _open.valuerefs() if (peaks := ref()) is not None]


def parse_ram(status: bytes) -> tuple[int, int]:
    """Return the RSS and its high-water mark from the text of /proc/self/status."""
    ((mark, level),) = _MARK_AND_LEVEL.findall(status)
    return 1024 * int(level), 1024 * int(mark)


def can_reset_ram_mark() -> bool:
    return os.access(procfs.ROOT / _CLEAR_REFS, os.W_OK)


class Gauges:
    """Reads this process's RAM and torch's allocators, each as (level, high-water mark)."""

    def __init__(self, note: Callable[[str, str], None]) -> None:
        self._note = note
        self.status: procfs.KernelFile | None = None
        self.cuda_devices: list[int] = []
        """The devices on which torch had held memory at the last reading."""

    def open(self) -> None:
        self.status = procfs.KernelFile.find("proc/self/status", holding=b"VmHWM:")

    def read_ram(self) -> tuple[int, int]:
        watchers = _watchers()
        if self.status:
            level, mark = parse_ram(self.status.read())
        else:
            level = mark = this_process().memory_info().rss
        for peaks in watchers:
            peaks.observe(RAM, level, mark)
        return level, mark

    def read_torch(self) -> dict[int, torch_cuda.Allocator]:
        watchers = _watchers()
        allocators = torch_cuda.allocators()
        self.cuda_devices = list(allocators)
        for index, allocator in allocators.items():
            for peaks in watchers:
                peaks.observe(f"cuda{index}", allocator.allocated_bytes, allocator.peak_bytes)
        return allocators

    def read_all(self) -> Levels:
        """Read every gauge, and tell the open windows."""
        levels = {}
        with faults.guard("Reading the peak of RAM", self._note):
            levels[RAM] = self.read_ram()
        with faults.guard("Reading torch's peak", self._note):
            for index, allocator in self.read_torch().items():
                levels[f"cuda{index}"] = (allocator.allocated_bytes, allocator.peak_bytes)
        return levels

    def reset(self) -> bool:
        """Bring the marks down to the present levels. False if the system keeps the RAM mark."""
        if _watchers():
            self.read_all()
        with faults.guard("Resetting torch's peak", self._note):
            torch_cuda.reset_peaks()
        if not self.status:
            return False
        try:
            with io.FileIO(procfs.ROOT / _CLEAR_REFS, "w") as file:
                file.write(b"5")
        except OSError:
            return False
        return True

    def close(self) -> None:
        status, self.status = self.status, None  # A call on another thread may outlast the run.
        if status:
            status.close()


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
        return duration_s, self.peaks.counters(*spent)

    def _spent_s(self) -> tuple[float, float]:
        cpu_s = time.process_time() - self._cpu_s
        return cpu_s, min(overhead.total_s() - self._overhead_s, cpu_s)
