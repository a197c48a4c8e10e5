"""Readings that share their times, kept as columns."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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

    def add(self, t_s: Sequence[float], columns: Mapping[str, Sequence[float]]) -> None:
        """A row for each time. Values beyond those are left out, and a missing column is NaN."""
        count = len(t_s)
        for name, column in self._columns.items():
            column.extend(columns[name][:count] if name in columns else [math.nan] * count)
        self._t_s.extend(t_s)

    def times(self, start: int = 0) -> Floats:
        # Slicing copies. A view would make the array refuse the sampler's next append.
        return np.frombuffer(self._t_s[start:], dtype=np.float64)

    def series(self, name: str, start: int = 0) -> tuple[Floats, Floats]:
        """Times and values of one column, from row `start` on."""
        t_s = self.times(start)
        values = self._columns[name][start : start + len(t_s)]
        return t_s, np.frombuffer(values, dtype=np.float64)

    def plain(self, rows: slice) -> dict[str, Any]:
        """These rows as lists, under the names of the saved format."""
        columns = {name: column[rows].tolist() for name, column in self._columns.items()}
        return {"interval_s": self.interval_s, "t_s": self._t_s[rows].tolist(), "columns": columns}

    def extend(self, later: Track) -> None:
        self.add(later._t_s, later._columns)
