"""Metrics for each GPU, and totals over several."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from llmprof_magic.analysis.intervals import Columns, Intervals, plain
from llmprof_magic.analysis.series import Series, marked_peak
from llmprof_magic.data.channels import MIN_COUNTER_INTERVAL_S, THROTTLE_BITS
from llmprof_magic.data.recording import Gpu, Recording
from llmprof_magic.data.track import Floats


class Energy(NamedTuple):
    """A GPU's energy over a whole run, by its counter and by its power readings."""

    counted_j: float | None
    integrated_j: float | None

    @property
    def method(self) -> str | None:
        if self.counted_j is not None:
            return "counter"
        return None if self.integrated_j is None else "integrated"


class GpuReadings:
    """The series of one GPU."""

    def __init__(self, recording: Recording, gpu: Gpu) -> None:
        self.gpu = gpu
        self._recording = recording
        self.vram = self._series("vram_bytes")
        self.process_vram = self._series("vram_process_bytes")
        self.power = self._series("power_w")
        self.util = self._series("util_pct")
        self._counter = self._series("energy_j")
        self._counter_restarted = bool(np.any(np.diff(self._counter.values) < 0))
        self.used = bool(self.process_vram) or bool(self._series("torch_bytes"))

    def _series(self, name: str) -> Series:
        return Series.of(self._recording, self.gpu.prefix + name)

    def _both_energies_j(self, intervals: Intervals) -> tuple[Floats, Floats]:
        counted_j = self._counter.increases(intervals)
        usable = (intervals.durations_s >= MIN_COUNTER_INTERVAL_S) & (counted_j > 0)
        counted_j = np.where(usable & (not self._counter_restarted), counted_j, np.nan)
        return counted_j, self.power.means(intervals) * intervals.durations_s

    def energies_j(self, intervals: Intervals) -> Floats:
        """Return each interval's energy: by the counter where that is usable, else from power."""
        counted_j, integrated_j = self._both_energies_j(intervals)
        return np.where(np.isnan(counted_j), integrated_j, counted_j)

    @functools.cached_property
    def energy(self) -> Energy:
        both_j = self._both_energies_j(Intervals.of_run(self._recording.wall_s))
        return Energy(*(plain("", float(joules[0])) for joules in both_j))

    def throttling(self) -> tuple[float | None, list[str]]:
        """Return the share of readings in which clocks were held down, and why."""
        bits = self._series("throttle_bits").values.clip(0, 2**53).astype(np.int64)
        reasons = [reason for reason, mask in THROTTLE_BITS.items() if np.any(bits & mask)]
        held = (bits & sum(THROTTLE_BITS.values())) != 0
        return (100 * float(held.mean()) if len(bits) else None), reasons

    def row(self) -> dict[str, Any]:
        """Return this GPU's row of `Profile.gpus`."""
        gpu, wall_s = self.gpu, self._recording.wall_s
        run = Intervals.of_run(wall_s)
        metrics = run.total(GpuTotals([self]).columns(run))
        torch_peak = marked_peak(self._recording, gpu.prefix + "torch")
        throttled_pct, reasons = self.throttling()
        return {
            "index": gpu.index,
            "name": gpu.name,
            "uuid": gpu.uuid,
            "used": self.used or None,
            "vram_total_bytes": gpu.vram_total_bytes,
            "power_limit_w": gpu.power_limit_w,
            **{key.removeprefix("gpu_"): value for key, value in metrics.items()},
            "energy_method": self.energy.method,
            "power_reading": gpu.power_reading,
            "torch_peak_bytes": torch_peak and torch_peak[1],
            "temperature_peak_c": self._series("temperature_c").peak(),
            "sm_clock_mean_mhz": self._series("sm_clock_mhz").mean(wall_s),
            "throttled_pct": throttled_pct,
            "throttle_reasons": None if throttled_pct is None else ", ".join(reasons),
        }


class GpuTotals:
    """Sums over several GPUs."""

    def __init__(self, gpus: Sequence[GpuReadings]) -> None:
        self._gpus = gpus
        self.vram = Series.total([gpu.vram for gpu in gpus])
        self.power = Series.total([gpu.power for gpu in gpus])
        self._process_vram = Series.total([gpu.process_vram for gpu in gpus])

    def energies_j(self, intervals: Intervals) -> Floats:
        """Return NaN unless every GPU's share is known: a partial sum would be a wrong number."""
        parts = [gpu.energies_j(intervals) for gpu in self._gpus]
        return np.asarray(np.sum(parts, axis=0)) if parts else intervals.unknown()

    def columns(self, intervals: Intervals) -> Columns:
        def highest_pct(pairs: Iterable[tuple[Series, float | None]]) -> Floats:
            shares = (100 * series.peaks(intervals) / limit for series, limit in pairs if limit)
            return functools.reduce(np.fmax, shares, intervals.unknown())

        gpus, energies_j = self._gpus, self.energies_j(intervals)
        utils = np.array([intervals.unknown(), *(gpu.util.means(intervals) for gpu in gpus)])
        known, util_pct = np.isfinite(utils).sum(axis=0), intervals.unknown()
        np.divide(np.nansum(utils, axis=0), known, out=util_pct, where=known > 0)
        return {
            "vram_peak_bytes": ("peak", self.vram.peaks(intervals)),
            "vram_peak_pct": ("peak", highest_pct((g.vram, g.gpu.vram_total_bytes) for g in gpus)),
            "vram_process_peak_bytes": ("peak", self._process_vram.peaks(intervals)),
            "gpu_util_mean_pct": ("mean", util_pct),
            "gpu_power_mean_w": ("mean", intervals.per_second(energies_j)),
            "gpu_power_peak_w": ("peak", self.power.peaks(intervals)),
            "gpu_power_peak_pct": (
                "peak",
                highest_pct((g.power, g.gpu.power_limit_w) for g in gpus),
            ),
            "gpu_energy_j": ("increase", energies_j),
        }
