"""Load on each core that this process may use, and RAM in use by everything around it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any

import psutil

from llmprof_magic.capture.procfs import KernelFile, number_after
from llmprof_magic.capture.sensors.base import Reading, Sensor
from llmprof_magic.recording.model import Recording

# Core times advance in ticks of 10 ms; under a few ticks a share says nothing.
_SHORTEST_BASE_S = 0.04
_RAM_EVERY_S = 1.0  # Once for each batch of samples: it takes the kernel long to add up.


class SystemSensor(Sensor):
    title = "system"
    min_interval_s = 0.1

    def open(self) -> None:
        self._stat = KernelFile.find("proc/stat", holding=b"cpu0")
        self._meminfo = KernelFile.find("proc/meminfo", holding=b"MemAvailable:")
        self._usage = self._cache = None
        if cgroup := self.context.limits.ram_cgroup:
            self._usage = KernelFile.find(cgroup / "memory.current") or KernelFile.find(
                cgroup / "memory.usage_in_bytes"
            )
            self._cache = KernelFile.find(cgroup / "memory.stat", holding=b"inactive_file")
        self._earlier: tuple[float, dict[int, tuple[float, float]]] = (0.0, {})

    def read(self) -> Iterator[Reading]:
        self._ram_read_at = -math.inf
        return self.decode(self.grab())

    def grab(self) -> Any:
        return self._stat.read() if self._stat else psutil.cpu_times(
            percpu=True
        ), time.perf_counter()

    def decode(self, grabbed: Any) -> Iterator[Reading]:
        times, clock = self._core_times(grabbed[0]), grabbed[1]
        (earlier_clock, earlier), self._earlier = self._earlier, (clock, times)
        cores: dict[str, float | None] = {}
        for core in self.context.limits.cores:
            share = None
            if core in earlier and core in times and clock - earlier_clock >= _SHORTEST_BASE_S:
                busy, idle = (
                    max(a - b, 0) for a, b in zip(times[core], earlier[core], strict=True)
                )
                share = round(100 * busy / (busy + idle), 1) if busy + idle else None
            cores[f"core{core}_pct"] = share
        known = [share for share in cores.values() if share is not None]
        total = {"system_cpu_pct": round(sum(known) / len(known), 1) if known else None}
        yield Reading("system", clock, total | cores)
        if (now := time.perf_counter()) - self._ram_read_at >= _RAM_EVERY_S / 2:
            self._ram_read_at = now
            yield Reading("system_ram", now, {"system_ram_bytes": self._ram_in_use()}, _RAM_EVERY_S)

    def _core_times(self, grabbed: Any) -> dict[int, tuple[float, float]]:
        """Busy and idle time by core."""
        if not self._stat:
            cores = enumerate(grabbed)
            return {i: (t.user + t.system + getattr(t, "nice", 0), t.idle) for i, t in cores}
        times: dict[int, tuple[float, float]] = {}
        for line in grabbed.splitlines()[1:]:
            if not line.startswith(b"cpu"):
                break
            name, *fields = line.split()
            ticks = [int(field) for field in fields[:8]]  # Guest time is part of user time.
            idle = sum(ticks[3:5])
            times[int(name[3:])] = (sum(ticks) - idle, idle)
        return times

    def _ram_in_use(self) -> int:
        if self._usage and self._cache:
            # Leave out file pages that the kernel would drop first, as `docker stats` does.
            text = self._cache.read()
            name = b"total_inactive_file" if b"total_inactive_file" in text else b"inactive_file"
            return max(int(self._usage.read()) - number_after(text, name), 0)
        if self._meminfo:
            text = self._meminfo.read()
            return (number_after(text, b"MemTotal:") - number_after(text, b"MemAvailable:")) * 1024
        memory = psutil.virtual_memory()
        return memory.total - memory.available

    def describe(self, recording: Recording) -> None:
        """Mapped files are in our RSS, but not in what the system counts as in use."""
        used = self._ram_in_use()
        if self._usage and self._cache:
            fields = dict(line.split() for line in self._cache.read().splitlines())
            used = int(fields.get(b"anon") or fields.get(b"total_rss") or used)
        ours = psutil.Process().memory_info()
        recording.others_ram_bytes = max(used - ours.rss + getattr(ours, "shared", 0), 0)

    def close(self) -> None:
        for file in (self._stat, self._meminfo, self._usage, self._cache):
            if file:
                file.close()
