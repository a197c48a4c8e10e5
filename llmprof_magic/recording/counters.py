"""Figures that are read at a window's edges, and so hold between samples."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

# A GPU's energy counter steps about every 100 ms, which is too coarse for a shorter window.
SHORTEST_COUNTED_S = 1.0


@dataclass
class Counters:
    """What counters and high-water marks say about one window. None was not measured."""

    cpu_s: float | None = None
    overhead_cpu_s: float | None = None
    ram_start_bytes: int | None = None
    ram_peak_bytes: int | None = None
    torch_peak_bytes: int | None = None


def highest(peaks: Iterable[int | None]) -> int | None:
    """Of those that were measured."""
    return max((peak for peak in peaks if peak is not None), default=None)
