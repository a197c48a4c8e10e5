"""This process's CPU load and resident memory."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from llmprof_magic.capture import overhead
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
        level, mark = self.context.gauges.read_ram()
        clock, cpu_s = time.perf_counter(), time.process_time() - overhead.total_s()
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
