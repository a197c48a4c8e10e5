"""Readings that share their times, kept as columns."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Track:
    """An append-only table of floats. NaN is a failed reading.

    One thread may append while others read: a row counts only once its time is in.
    """

    def __init__(
        self, interval_s: float, t_s: Iterable[float], columns: Mapping[str, Iterable[float]]
    ) -> None:
        self.interval_s = interval_s
        self._t_s = array("d", t_s)
        self._columns = {name: array("d", values) for name, values in columns.items()}

    def __len__(self) -> int:
        return len(self._t_s)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def append(self, t_s: float, values: Mapping[str, float | None]) -> None:
        for name, column in self._columns.items():
            value = values.get(name)
            column.append(math.nan if value is None else value)
        self._t_s.append(t_s)

    def times(self, start: int = 0) -> Floats:
        # Slicing copies. A view would make the array refuse the sampler's next append.
        return np.frombuffer(self._t_s[start:], dtype=np.float64)

    def series(self, name: str, start: int = 0) -> tuple[Floats, Floats]:
        """Times and values of one column, from row `start` on."""
        t_s = self.times(start)
        values = self._columns[name][start : start + len(t_s)]
        return t_s, np.frombuffer(values, dtype=np.float64)

    def part(self, rows: slice) -> Track:
        columns = {name: column[rows] for name, column in self._columns.items()}
        return Track(self.interval_s, self._t_s[rows], columns)

    def extend(self, later: Track) -> None:
        columns = [later._columns[name] for name in self._columns]
        for ours, theirs in zip(self._columns.values(), columns, strict=True):
            ours.extend(theirs)
        self._t_s.extend(later._t_s)
