"""This process's CPU load and resident memory."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from llmprof_magic.capture import overhead
from llmprof_magic.capture.peaks import ram_in
from llmprof_magic.capture.sensors.base import Reading, Sensor

# The kernel adds other threads' time once a scheduler tick, so a shorter base would be noise.
_CPU_BASE_S = 0.04
_SHORTEST_BASE_S = 0.004


class ProcessSensor(Sensor):
    title = "process"
    quantities = ("cpu", "ram")

    def open(self) -> None:
        self._earlier: deque[tuple[float, float]] = deque()

    def read(self) -> Iterator[Reading]:
        return self.decode(self._grab(self.context.gauges.read_ram()))

    def grab(self) -> Any:
        gauges = self.context.gauges
        return self._grab(gauges.raw_ram() or gauges.read_ram())

    @staticmethod
    def _grab(ram: bytes | tuple[int, int]) -> Any:
        return ram, time.perf_counter(), time.process_time() - overhead.total_s()

    def decode(self, grabbed: Any) -> Iterator[Reading]:
        ram, clock, cpu_s = grabbed
        level, mark = ram_in(ram) if isinstance(ram, bytes) else ram
        values = {"cpu_pct": self._load(clock, cpu_s), "ram_bytes": level, "ram_mark_bytes": mark}
        yield Reading("host", clock, values)

    def _load(self, clock: float, cpu_s: float) -> float | None:
        earlier = self._earlier
        earlier.append((clock, cpu_s))
        while len(earlier) > 2 and clock - earlier[1][0] >= _CPU_BASE_S:
            earlier.popleft()
        elapsed_s = clock - earlier[0][0]
        if elapsed_s < _SHORTEST_BASE_S:
            return None
        return round(max(100 * (cpu_s - earlier[0][1]) / elapsed_s, 0.0), 1)
