"""Figures for each card, and totals over the cards that the run used."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from llmprof_magic.analysis.series import Series, marked_peak
from llmprof_magic.recording.counters import SHORTEST_COUNTED_S
from llmprof_magic.recording.metrics import THROTTLE_BITS, Figures
from llmprof_magic.recording.model import Gpu, Recording
from llmprof_magic.recording.track import Floats


class Energy(NamedTuple):
    counted_j: float | None
    integrated_j: float | None

    @property
    def joules(self) -> float | None:
        return self.integrated_j if self.counted_j is None else self.counted_j

    @property
    def method(self) -> str | None:
        if self.joules is None:
            return None
        return "integrated" if self.counted_j is None else "counter"


class CardReadings:
    def __init__(self, recording: Recording, gpu: Gpu) -> None:
        self.gpu = gpu
        self._recording = recording
        self.vram = self._series("vram_bytes")
        self.ours = self._series("vram_process_bytes")
        self.power = self._series("power_w")
        self.util = self._series("util_pct")
        self._counter = self._series("energy_j")
        self._counter_restarted = bool(np.any(np.diff(self._counter.values) < 0))
        self.used = bool(self.ours) or bool(self._series("torch_bytes"))

    def _series(self, name: str) -> Series:
        return Series.of(self._recording, self.gpu.prefix + name)

    def energy(self, start_s: float, end_s: float) -> Energy:
        counted_j = None
        if end_s - start_s >= SHORTEST_COUNTED_S and not self._counter_restarted:
            counted_j = self._counter.rise(start_s, end_s) or None
        mean_w = self.power.mean(start_s, end_s)
        return Energy(counted_j, None if mean_w is None else mean_w * (end_s - start_s))

    def throttling(self) -> tuple[float | None, list[str]]:
        """The share of readings in which clocks were held down, and why."""
        bits = self._series("throttle_bits").values.clip(0, 2**53).astype(np.int64)
        reasons = [reason for reason, mask in THROTTLE_BITS.items() if np.any(bits & mask)]
        held = (bits & sum(THROTTLE_BITS.values())) != 0
        return (100 * float(held.mean()) if len(bits) else None), reasons

    def row(self) -> dict[str, Any]:
        gpu, wall_s = self.gpu, self._recording.wall_s
        figures = Totals([self]).figures(0.0, wall_s, edges=True)
        torch_peak = marked_peak(self._recording, gpu.prefix + "torch")
        throttled_pct, reasons = self.throttling()
        return {
            "index": gpu.index,
            "name": gpu.name,
            "uuid": gpu.uuid,
            "used": self.used or None,
            "vram_total_bytes": gpu.vram_total_bytes,
            "power_limit_w": gpu.power_limit_w,
            **{key.removeprefix("gpu_"): value for key, value in figures.items()},
            "energy_method": self.energy(0.0, wall_s).method,
            "power_reading": gpu.power_reading,
            "torch_peak_bytes": torch_peak and torch_peak[1],
            "temperature_peak_c": self._series("temperature_c").peak(),
            "sm_clock_mean_mhz": self._series("sm_clock_mhz").mean(0.0, wall_s),
            "throttled_pct": throttled_pct,
            "throttle_reasons": None if throttled_pct is None else ", ".join(reasons),
        }


class Totals:
    """Over the cards that our processes used, where that is known, else over all."""

    def __init__(self, cards: list[CardReadings]) -> None:
        self.cards = [card for card in cards if card.used] or cards
        self._vram = Series.total([card.vram for card in self.cards])
        self._ours = Series.total([card.ours for card in self.cards])
        self._power = Series.total([card.power for card in self.cards])

    def energy_j(self, start_s: float, end_s: float) -> float | None:
        """None unless every card's share is known: a partial sum would be a wrong number."""
        parts = [card.energy(start_s, end_s).joules for card in self.cards]
        return None if not parts or None in parts else sum(_known(parts))

    def figures(self, start_s: float, end_s: float, *, edges: bool = False) -> Figures:
        """With `edges`, peaks include the readings just before and after the window."""
        window = (-math.inf, math.inf) if edges else (start_s, end_s)
        cards = self.cards
        energy_j = self.energy_j(start_s, end_s)
        utils = _known(card.util.mean(start_s, end_s) for card in cards)
        return {
            "vram_peak_bytes": _whole(self._vram.peak(*window)),
            "vram_peak_pct": _highest_share(
                (card.vram.peak(*window), card.gpu.vram_total_bytes) for card in cards
            ),
            "vram_process_peak_bytes": _whole(self._ours.peak(*window)),
            "gpu_util_mean_pct": sum(utils) / len(utils) if utils else None,
            "gpu_power_mean_w": energy_j / (end_s - start_s) if energy_j else None,
            "gpu_power_peak_w": self._power.peak(*window),
            "gpu_power_peak_pct": _highest_share(
                (card.power.peak(*window), card.gpu.power_limit_w) for card in cards
            ),
            "gpu_energy_j": energy_j,
        }

    def figures_over(self, starts_s: Floats, ends_s: Floats) -> Figures:
        """For many stretches at once. Their energy is integrated from power."""
        edges, cards, total_s = (starts_s, ends_s), self.cards, float((ends_s - starts_s).sum())
        parts = [card.power.gain_over(*edges, area=True) for card in cards]
        energy_j = None if not parts or None in parts else sum(_known(parts))
        utils = _known(card.util.gain_over(*edges, area=True) for card in cards)
        return {
            "vram_peak_bytes": _whole(self._vram.peak_over(*edges)),
            "vram_peak_pct": _highest_share(
                (card.vram.peak_over(*edges), card.gpu.vram_total_bytes) for card in cards
            ),
            "vram_process_peak_bytes": _whole(self._ours.peak_over(*edges)),
            "gpu_util_mean_pct": sum(utils) / len(utils) / total_s if utils else None,
            "gpu_power_mean_w": energy_j and energy_j / total_s,
            "gpu_power_peak_w": self._power.peak_over(*edges),
            "gpu_power_peak_pct": _highest_share(
                (card.power.peak_over(*edges), card.gpu.power_limit_w) for card in cards
            ),
            "gpu_energy_j": energy_j,
        }


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _highest_share(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    shares = [100 * peak / limit for peak, limit in pairs if peak is not None and limit]
    return max(shares, default=None)
