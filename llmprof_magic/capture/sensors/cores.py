"""The load on each core that this process may use."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from llmprof_magic.capture.procfs import KernelFile
from llmprof_magic.capture.sensors.base import Block, Sensor, row_of

# Core times advance in ticks of 10 ms; under a few ticks a share says nothing.
_SHORTEST_BASE_S = 0.04

# Busy and idle time, by a core's name in /proc/stat.
_Times = dict[bytes, tuple[float, float]]


class CoresSensor(Sensor):
    title = "system"
    min_interval_s = 0.2

    def open(self) -> None:
        self._stat = KernelFile.find("proc/stat", holding=b"cpu0")
        self._names = {b"cpu%d" % core: f"core{core}_pct" for core in self.context.limits.cores}
        self._earlier: tuple[float, _Times] = (0.0, {})

    def grabber(self) -> Callable[[], Any]:
        return row_of(
            self._stat.probe(b"cpu") if self._stat else _times_by_psutil, time.perf_counter
        )

    def decode(self, grabbed: list[Any]) -> Iterator[Block]:
        rows = []
        for raw, clock in grabbed:
            times = _times_in(raw) if self._stat else raw
            (since, earlier), self._earlier = self._earlier, (clock, times)
            rows.append(self._shares(earlier if clock - since >= _SHORTEST_BASE_S else {}, times))
        names = ["system_cpu_pct", *self._names.values()]
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        yield Block("system", [clock for _, clock in grabbed], columns)

    def _shares(self, earlier: _Times, times: _Times) -> list[float]:
        """The mean, and then each core's."""
        shares, total, known = [math.nan], 0, 0
        for core in self._names:
            share = math.nan
            if core in earlier and core in times:
                busy = max(times[core][0] - earlier[core][0], 0)
                if whole := busy + max(times[core][1] - earlier[core][1], 0):
                    tenths = round(1000 * busy / whole)
                    share, total, known = tenths / 10, total + tenths, known + 1
            shares.append(share)
        if known:
            shares[0] = round(total / known) / 10
        return shares

    def close(self) -> None:
        if self._stat:
            self._stat.close()


def _times_in(stat: bytes) -> _Times:
    times: _Times = {}
    for line in stat[: stat.index(b"\n", stat.rfind(b"\ncpu") + 1)].split(b"\n")[1:]:
        name, *fields = line.split()
        ticks = list(map(int, fields[:8]))  # Guest time is part of user time.
        idle = ticks[3] + ticks[4]
        times[name] = (sum(ticks) - idle, idle)
    return times


def _times_by_psutil() -> _Times:
    cores = enumerate(psutil.cpu_times(percpu=True))
    return {b"cpu%d" % i: (t.user + t.system + getattr(t, "nice", 0), t.idle) for i, t in cores}
