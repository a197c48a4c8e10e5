"""The energy of whole CPU sockets and their memory, from Linux's RAPL counters."""

from collections.abc import Iterator
from pathlib import Path

from llmprof_magic.collect.sensors.base import (
    PowerMeter,
    Reading,
    Sensor,
    Unavailable,
    is_apple_silicon,
)
from llmprof_magic.collect.system import procfs
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.undo import Changes

_FOLDER = "sys/class/powercap"
_SAME_COUNTER_UJ = 5_000_000  # What a socket may use between two reads.
_PERMISSION = (
    f"Run `sudo chmod a+r /{_FOLDER}/intel-rapl:*/energy_uj`, which lasts until the next boot. "
    "Every user can then read the power, which can leak what others compute."
)


class _Counter:
    def __init__(self, zone: Path, changes: Changes) -> None:
        self._range_uj = int(procfs.read_text(zone / "max_energy_range_uj").strip() or 0)
        self._file = procfs.KernelFile(zone / "energy_uj", changes)
        self._last_uj: int | None = None
        self._total_uj = 0

    def joules(self) -> float:
        """Return the energy since the first call. The counter itself wraps within minutes."""
        now_uj = int(self._file.read())
        step_uj = 0 if self._last_uj is None else now_uj - self._last_uj
        self._total_uj += step_uj if step_uj >= 0 else max(step_uj + self._range_uj, 0)
        self._last_uj = now_uj
        return self._total_uj / 1e6


def _distinct_zones() -> list[Path]:
    """Leave out a die that shows the counter of another die of its socket, as AMD's do."""
    zones = sorted((procfs.ROOT / _FOLDER).glob("intel-rapl:*"))
    seen_uj: dict[str, list[int]] = {}
    mirrors = set()
    for zone in zones:
        socket, is_die, _ = procfs.read_text(zone / "name").partition("-die-")
        if is_die:
            now_uj, others = int((zone / "energy_uj").read_bytes()), seen_uj.setdefault(socket, [])
            if any(abs(now_uj - other) < _SAME_COUNTER_UJ for other in others):
                mirrors.add(zone.name.split(":")[1])
            others.append(now_uj)
    return [zone for zone in zones if zone.name.split(":")[1] not in mirrors]


class RaplSensor(Sensor):
    title = "RAPL"
    quantities = ("cpu_power",)
    min_interval_s = 0.05
    rates = ("cpu_power_w", "dram_power_w")

    @staticmethod
    def applies() -> bool:
        return not is_apple_silicon()

    def in_helper(self) -> type[Sensor]:
        return type(self)

    def open(self) -> None:
        self._meter = PowerMeter()
        self._counters: list[tuple[str, _Counter]] = []
        try:
            # Not psys or intel-rapl-mmio, nor a package's cores: they overlap the packages.
            for zone in _distinct_zones() if procfs.exists(_FOLDER) else ():
                name = procfs.read_text(zone / "name").strip()
                if name.startswith("package") or name == "dram":
                    counter = _Counter(zone, self.context.changes)
                    self._counters.append(("dram" if name == "dram" else "cpu", counter))
                    counter.joules()
        except (OSError, ValueError) as error:
            if isinstance(error, PermissionError):
                raise Unavailable("only root may read the RAPL counters", _PERMISSION) from None
            raise Unavailable("the RAPL counters cannot be read") from None
        if not any(kind == "cpu" for kind, _ in self._counters):
            raise Unavailable(
                "this machine has no RAPL counters",
                "They need Linux on an Intel or AMD processor, outside a virtual machine.",
            )

    def read(self) -> Iterator[Reading]:
        totals_j: dict[str, float] = {}
        for kind, counter in self._counters:
            totals_j[kind] = totals_j.get(kind, 0.0) + counter.joules()
        clock = Clock.now()
        watts = self._meter.watts(clock, totals_j)
        yield Reading("cpu_power", clock, {"cpu_energy_j": sum(totals_j.values()), **watts})
