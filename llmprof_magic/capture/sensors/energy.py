"""Turning counters of energy into readings of power."""

from __future__ import annotations

from collections.abc import Mapping

_SHORTEST_BASE_S = 0.02  # Over less, a counter's steps would show as spikes.


class Meter:
    """Takes running totals in joules, by the prefix of their columns."""

    def __init__(self) -> None:
        self._earlier: dict[str, tuple[float, float]] = {}

    def watts(self, clock: float, totals_j: Mapping[str, float | None]) -> dict[str, float | None]:
        values: dict[str, float | None] = {}
        for name, joules in totals_j.items():
            values[f"{name}_power_w"] = None
            if joules is not None:
                then, before_j = self._earlier.setdefault(name, (clock, joules))
                if clock - then >= _SHORTEST_BASE_S:
                    values[f"{name}_power_w"] = round(max(joules - before_j, 0) / (clock - then), 3)
                    self._earlier[name] = (clock, joules)
        return values
