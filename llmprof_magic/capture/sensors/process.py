"""This process's CPU load and resident memory."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from llmprof_magic.capture import overhead
from llmprof_magic.capture.peaks import ram_in
from llmprof_magic.capture.sensors.base import Block, Sensor, row_of

# The kernel adds other threads' time once a scheduler tick, so a shorter base would be noise.
_CPU_BASE_S = 0.04
_SHORTEST_BASE_S = 0.004


class ProcessSensor(Sensor):
    title = "process"
    quantities = ("cpu", "ram")

    def open(self) -> None:
        self._earlier: deque[tuple[float, float]] = deque()

    def grabber(self) -> Callable[[], Any]:
        gauges = self.context.gauges
        ram = gauges.ram_probe() or gauges.read_ram
        return row_of(ram, time.perf_counter, time.process_time, overhead.total_s)

    def decode(self, grabbed: list[Any]) -> Iterator[Block]:
        rams, clocks, cpus_s, ours_s = zip(*grabbed, strict=True)
        levels, marks = zip(
            *(map(ram_in, rams) if isinstance(rams[0], bytes) else rams), strict=True
        )
        loads = list(map(self._load, clocks, cpus_s, ours_s))
        yield Block(
            "host", clocks, {"cpu_pct": loads, "ram_bytes": levels, "ram_mark_bytes": marks}
        )

    def _load(self, clock: float, cpu_s: float, overhead_s: float) -> float:
        earlier, cpu_s = self._earlier, cpu_s - overhead_s
        earlier.append((clock, cpu_s))
        while len(earlier) > 2 and clock - earlier[1][0] >= _CPU_BASE_S:
            earlier.popleft()
        elapsed_s = clock - earlier[0][0]
        if elapsed_s < _SHORTEST_BASE_S:
            return math.nan
        return max(round(1000 * (cpu_s - earlier[0][1]) / elapsed_s), 0) / 10
