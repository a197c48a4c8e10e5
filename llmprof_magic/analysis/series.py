"""Arithmetic on readings taken at uneven times."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.track import Floats

# A mean is unknown once this share of its window has no reading near it.
_MOST_UNSEEN = 0.25


def gap_s(interval_s: float) -> float:
    """Readings further apart than this have a gap between them, not just jitter."""
    return 2 * interval_s + 0.15


def nearest(t_s: Floats, to_s: Floats) -> NDArray[np.intp]:
    """For each time in `to_s`, the position of the closest one in `t_s`."""
    return np.searchsorted((t_s[1:] + t_s[:-1]) / 2, to_s)


class Series:
    """A column's successful readings. Windows cost a search, so thousands of spans are cheap."""

    def __init__(self, t_s: Floats, values: Floats, interval_s: float) -> None:
        self.t_s = t_s
        self.values = values
        self.interval_s = interval_s
        steps_s = np.diff(t_s)
        bridged = steps_s <= max(1.0, gap_s(interval_s))
        self._seen_s = _running_total(steps_s * bridged)
        self._area = _running_total(steps_s * (values[1:] + values[:-1]) / 2)

    @classmethod
    def of(cls, recording: Recording, column: str) -> Series:
        track = recording.track_of(column)
        return cls(*recording.readings(column), track.interval_s if track else 0.0)

    @classmethod
    def total(cls, parts: Sequence[Series]) -> Series:
        """The sum at each instant. Cards are read in turn, so each is interpolated."""
        parts = [part for part in parts if part]
        if len(parts) == 1:
            return parts[0]
        t_s = np.unique(np.concatenate([np.empty(0), *(part.t_s for part in parts)]))
        values = np.zeros(len(t_s))
        for part in parts:
            # Well outside its own readings a part is absent, as a process that has ended is.
            near_s = gap_s(part.interval_s)
            present = (t_s >= part.t_s[0] - near_s) & (t_s <= part.t_s[-1] + near_s)
            values += np.interp(t_s, part.t_s, part.values) * present
        return cls(t_s, values, max((part.interval_s for part in parts), default=0.0))

    def __bool__(self) -> bool:
        return len(self.t_s) > 0

    def within(self, start_s: float, end_s: float) -> Floats:
        first, last = self.t_s.searchsorted(start_s), self.t_s.searchsorted(end_s, "right")
        return self.values[first:last]

    def peak(self, start_s: float = -np.inf, end_s: float = np.inf) -> float | None:
        values = self.within(start_s, end_s)
        return float(values.max()) if len(values) else None

    def peak_over(self, starts_s: Floats, ends_s: Floats) -> float | None:
        """The highest reading inside any of these stretches, which are in order and apart."""
        firsts, lasts = self.t_s.searchsorted(starts_s), self.t_s.searchsorted(ends_s, "right")
        edges = np.column_stack([firsts, lasts])[firsts < lasts].ravel()
        highs = np.maximum.reduceat(np.append(self.values, 0), edges)[::2]
        return float(highs.max()) if len(highs) else None

    def gain_over(self, starts_s: Floats, ends_s: Floats, *, area: bool = False) -> float | None:
        """A counter's advance in the stretches, or the area under a curve; None with wide gaps."""
        if not self:
            return None

        def gain(totals: Floats) -> float:
            return float(
                (np.interp(ends_s, self.t_s, totals) - np.interp(starts_s, self.t_s, totals)).sum()
            )

        if gain(self._seen_s) < (1 - _MOST_UNSEEN) * (ends_s - starts_s).sum():
            return None
        return gain(self._area if area else self.values)

    def at(self, t_s: float) -> float:
        return self._between(self.values, t_s)

    def mean(self, start_s: float, end_s: float) -> float | None:
        """The mean over time, or None where too little of the window was seen."""
        if not self:
            return None
        duration_s = end_s - start_s
        if duration_s <= 0:
            return self.at(start_s)
        seen_s = self._between(self._seen_s, end_s) - self._between(self._seen_s, start_s)
        # One failed read at an edge is no reason to give up on a short window.
        slack_s = 0.2 if len(self.within(start_s - 0.2, end_s + 0.2)) else 0.0
        if duration_s - seen_s > max(_MOST_UNSEEN * duration_s, slack_s):
            return None
        if duration_s > 1.0 and not len(self.within(start_s + 1e-3, end_s - 1e-3)):
            return None  # The edges alone say nothing of what happened between them.
        return (self._area_to(end_s) - self._area_to(start_s)) / duration_s

    def rise(self, start_s: float, end_s: float) -> float | None:
        """How far a counter advanced, or None if it was not read near both edges."""
        if not self:
            return None
        first_s, last_s = max(start_s, self.t_s[0]), min(end_s, self.t_s[-1])
        distance_s = max(np.abs(self.t_s[self._around(t)] - t).min() for t in (start_s, end_s))
        if last_s <= first_s or distance_s > max(0.25, 0.1 * (end_s - start_s)):
            return None
        return float((self.at(last_s) - self.at(first_s)) * (end_s - start_s) / (last_s - first_s))

    def _around(self, t_s: float) -> slice:
        row = int(self.t_s.searchsorted(t_s))
        return slice(max(row - 1, 0), row + 1)

    def _between(self, values: Floats, t_s: float) -> float:
        around = self._around(t_s)
        return float(np.interp(t_s, self.t_s[around], values[around]))

    def _area_to(self, t_s: float) -> float:
        row = max(int(self.t_s.searchsorted(t_s, "right")) - 1, 0)
        return float(
            self._area[row] + (t_s - self.t_s[row]) * (self.values[row] + self.at(t_s)) / 2
        )


def _running_total(steps: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(steps)])


def marked_peak(recording: Recording, name: str) -> tuple[float, float] | None:
    """When `name`_bytes was highest and how high, counting its high-water mark."""
    track = recording.track_of(f"{name}_mark_bytes")
    if track is None or f"{name}_bytes" not in track.names or not len(track):
        return None
    t_s, levels = track.series(f"{name}_bytes")
    marks = track.series(f"{name}_mark_bytes")[1][: len(t_s)]
    # A mark that was already there when the window opened belongs to the time before.
    moved = np.diff(marks, prepend=marks[0] if t_s[0] <= 0 else 0) != 0
    highs = np.nan_to_num(np.fmax(levels, np.where(moved, marks, 0)))
    row = int(highs.argmax())
    return float(t_s[row]), float(highs[row])


def power_estimate(
    recording: Recording, load: tuple[Floats, Floats] | None = None
) -> tuple[Floats, Floats] | None:
    """Our share of the cores, times the user's figure for full load. `load` is our CPU curve."""
    watts, cores, track = (
        recording.cpu_watts,
        recording.cpu_limit_cores,
        recording.track_of("cpu_pct"),
    )
    if not (watts and cores and track and "cpu_power" in recording.missing):
        return None
    t_s, load_pct = load or track.series("cpu_pct")
    if len((children := recording.readings("children_cpu_pct"))[0]):
        load_pct = load_pct + np.interp(t_s, *children)
    return t_s, load_pct / 100 * watts / cores


def stalls(recording: Recording) -> list[tuple[float, float]]:
    """The stretches in which the host's sampler could not run."""
    track = recording.tracks.get("host")
    if track is None:
        return []
    t_s = track.times()
    rows = np.flatnonzero(np.diff(t_s) > gap_s(track.interval_s))
    return [(float(t_s[row]), float(t_s[row + 1])) for row in rows]
