"""The figures of each child process, which the sensor of all the children keeps."""

import contextlib
import heapq
from collections.abc import Collection
from dataclasses import dataclass, replace

import psutil

from llmprof_magic.collect.system.identity import identify
from llmprof_magic.collect.system.processes import CPU_TICK_S, ram_of
from llmprof_magic.data.processes import Process

MAX_PROCESSES = 256
_SPEED_UP = 1.25  # How much harder than before a process may have worked in its last moments.


@dataclass
class _Row:
    is_new: bool
    identity: Process | None = None
    cpu_s: float = 0.0
    cores: float = 0.0
    """How many cores it kept busy before its latest reading."""
    ram_peak_bytes: int = 0
    first_mark: int | None = None
    """The high-water mark of its RSS when it was first seen, or 0 if it began during the run."""


class ProcessTable:
    def __init__(self) -> None:
        self._rows: dict[psutil.Process, _Row] = {}

    def add(self, process: psutil.Process, *, is_new: bool) -> None:
        """Any thread may call this. The other methods are for the sensor's own thread."""
        self._rows.setdefault(process, _Row(is_new))

    def add_time(self, process: psutil.Process, cpu_s: float, elapsed_s: float) -> None:
        row = self._rows.setdefault(process, _Row(is_new=True))
        row.cores = max(cpu_s, 0.0) / elapsed_s if elapsed_s else 0.0
        if row.cores > 0 and not row.cpu_s:  # A new process may have run for only part of the time.
            row.cores = max(row.cores, 1.0)
        row.cpu_s += cpu_s

    def share_out(self, cpu_s: float, ended: Collection[psutil.Process], elapsed_s: float) -> None:
        """Give the time that no reading saw to those that have just ended, by their last loads."""
        rows = [self._rows[process] for process in ended if process in self._rows]
        cores = sum(row.cores for row in rows)
        if cores and cpu_s > 0:
            for row in rows:
                most_s = _SPEED_UP * row.cores * elapsed_s + CPU_TICK_S
                row.cpu_s += min(cpu_s * row.cores / cores, most_s)
        if len(self._rows) > 2 * MAX_PROCESSES:  # Forget the idlest of those that have ended.
            kept = self._busiest()
            for process in [each for each in list(self._rows) if each not in kept]:
                if not process.is_running():
                    del self._rows[process]

    def look_at(self, process: psutil.Process, *, only_if_new: bool) -> None:
        """Read what it is, which changes when it calls `exec`, and the peak of its RSS."""
        row = self._rows.get(process)
        if row is None or (only_if_new and row.identity):
            return
        with contextlib.suppress(psutil.Error, OSError):
            identity = identify(process)
            level, mark = ram_of(process)
            if not (level and process.cmdline()):  # It is exiting, or its figures are hidden.
                row.identity = row.identity or identity
                return
            if row.identity and row.identity.program == f"fork of {identity.program}":
                identity = row.identity  # Its parent has gone.
            elif row.identity and row.identity.program != identity.program:
                row.ram_peak_bytes = 0
            if row.first_mark is None:  # The mark of an older process counts once it has moved.
                row.first_mark = 0 if row.is_new else mark
            peak = max(level, mark if mark != row.first_mark else 0)
            row.identity, row.ram_peak_bytes = identity, max(row.ram_peak_bytes, peak)

    def _busiest(self) -> set[psutil.Process]:
        return set(
            heapq.nlargest(MAX_PROCESSES, list(self._rows), lambda key: self._rows[key].cpu_s)
        )

    def processes(self) -> list[Process]:
        kept = self._busiest()
        return [
            replace(
                row.identity,
                is_new=row.is_new,
                cpu_s=round(row.cpu_s, 6),
                ram_peak_bytes=row.ram_peak_bytes or None,
            )
            for process, row in list(self._rows.items())
            if row.identity and process in kept
        ]
