"""Peak memory from high-water marks, which also hold between samples.

The marks belong to the whole process. Every reading therefore goes to every open `Peaks`, and
nothing is lost when a nested profile resets them.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import weakref
from collections.abc import Callable

from llmprof_magic.capture import procfs, torch_cuda
from llmprof_magic.capture.family import this_process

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
        _open[id(self)] = self

    def observe(self, name: str, level: int, mark: int) -> None:
        # A mark that has moved, up or by a reset, was reached while we watched.
        if mark != self._marks.get(name, 0):
            self._marks[name] = mark
            self.hidden.discard(name)
            level = max(level, mark)
        if level > self.highest.get(name, -1):
            self.highest[name] = level

    def close(self) -> None:
        _open.pop(id(self), None)


def _watchers() -> list[Peaks]:
    """Taken before a reading, so that no window is shown a level from before it opened."""
    return [peaks for ref in _open.valuerefs() if (peaks := ref()) is not None]


def ram_in(status: bytes) -> tuple[int, int]:
    ((mark, level),) = _MARK_AND_LEVEL.findall(status)
    return 1024 * int(level), 1024 * int(mark)


class Gauges:
    """Reads this process's RAM and torch's allocators, each as (level, high-water mark)."""

    def __init__(self) -> None:
        self._status: procfs.KernelFile | None = None

    def open(self) -> None:
        self._status = procfs.KernelFile.find("proc/self/status", holding=b"VmHWM:")

    @property
    def has_ram_mark(self) -> bool:
        return self._status is not None

    @property
    def can_reset_ram_mark(self) -> bool:
        return self.has_ram_mark and os.access(procfs.ROOT / _CLEAR_REFS, os.W_OK)

    def ram_probe(self) -> Callable[[], bytes] | None:
        """For `ram_in`, later. No window is told: the analysis adds samples to their peaks."""
        return self._status.probe(b"VmRSS:") if self._status else None

    def read_ram(self) -> tuple[int, int]:
        watchers = _watchers()
        if self._status:
            level, mark = ram_in(self._status.read())
        else:
            level = mark = this_process().memory_info().rss
        for peaks in watchers:
            peaks.observe(RAM, level, mark)
        return level, mark

    def read_torch(self) -> dict[int, torch_cuda.Allocator]:
        watchers = _watchers()
        allocators = torch_cuda.allocators()
        for index, allocator in allocators.items():
            for peaks in watchers:
                peaks.observe(f"cuda{index}", allocator.allocated_bytes, allocator.peak_bytes)
        return allocators

    def read_all(self) -> Levels:
        """Whatever can be read. The sensors read the same gauges, and report their faults."""
        levels = {}
        with contextlib.suppress(Exception):
            levels[RAM] = self.read_ram()
        with contextlib.suppress(Exception):
            for index, allocator in self.read_torch().items():
                levels[f"cuda{index}"] = (allocator.allocated_bytes, allocator.peak_bytes)
        return levels

    def reset(self) -> bool:
        """Bring the marks down to the present levels. False if the system keeps the RAM mark."""
        if _watchers():
            self.read_all()
        with contextlib.suppress(Exception):
            torch_cuda.reset_peaks()
        if not self._status:
            return False
        try:
            with io.FileIO(procfs.ROOT / _CLEAR_REFS, "w") as file:
                file.write(b"5")
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._status:
            self._status.close()
