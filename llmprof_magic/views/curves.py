"""Thinning readings to what a chart can show, while keeping every peak and gap."""

from __future__ import annotations

import math

import numpy as np

from llmprof_magic.analysis.series import gap_s
from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.track import Floats

Curve = tuple[Floats, Floats]


def thin(t_s: Floats, values: Floats, points: int) -> Curve:
    """Keep the ends, and the lowest, highest and first missing value of each slice of time.

    Slices are powers of two wide, so thinning again after more readings arrive loses nothing
    that thinning them all at once would keep.
    """
    if len(t_s) <= points:
        return t_s, values
    width_s = 2.0 ** math.ceil(math.log2(max(t_s[-1] - t_s[0], 1e-6) * 2 / points))
    slices = np.floor(t_s / width_s)
    starts = np.flatnonzero(np.diff(slices, prepend=-np.inf))
    slice_of = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(t_s)))
    keep = np.zeros(len(t_s), dtype=bool)
    keep[[0, -1]] = True
    for wanted in (
        values == np.fmin.reduceat(values, starts)[slice_of],
        values == np.fmax.reduceat(values, starts)[slice_of],
        np.isnan(values),
    ):
        rows = np.flatnonzero(wanted)
        keep[rows[np.diff(slice_of[rows], prepend=-1) > 0]] = True
    return t_s[keep], values[keep]


class Curves:
    """Thinned columns of a recording that may still be growing.

    Each call reads only the rows that are new, so a redraw costs the same late in a run as early.
    """

    def __init__(self, recording: Recording, points: int) -> None:
        self._recording = recording
        self._points = points
        self._curves: dict[str, Curve] = {}
        self._rows_read: dict[str, int] = {}

    def get(self, column: str) -> Curve | None:
        """The column with NaN in its gaps, or None if it has no reading at all."""
        track = self._recording.track_of(column)
        if track is None:
            return None
        t_s, values = self._curves.get(column, (np.empty(0), np.empty(0)))
        start = self._rows_read.get(column, 0)
        new_t_s, new_values = track.series(column, start)
        if len(new_t_s):
            self._rows_read[column] = start + len(new_t_s)
            steps_s = np.diff(new_t_s, prepend=t_s[-1] if len(t_s) else new_t_s[0])
            # Slow sensors set their own pace: for them only the host's stalls are gaps.
            late = np.flatnonzero(steps_s > gap_s(track.interval_s))
            if len(late) and track is not self._recording.tracks.get("host"):
                late = late[self._stalled(new_t_s[late] - steps_s[late], new_t_s[late], column)]
            new_t_s = np.insert(new_t_s, late, new_t_s[late] - steps_s[late] / 2)
            new_values = np.insert(new_values, late, np.nan)
            t_s, values = self._curves[column] = thin(
                np.concatenate([t_s, new_t_s]), np.concatenate([values, new_values]), self._points
            )
        return (t_s, values) if np.isfinite(values).any() else None

    def _stalled(self, starts_s: Floats, ends_s: Floats, column: str) -> list[bool]:
        host = self.get("ram_bytes")
        gaps_s = np.empty(0) if host is None else host[0][np.isnan(host[1])]
        stalled = gaps_s.searchsorted(ends_s) > gaps_s.searchsorted(starts_s)
        hung = (ends_s - starts_s > 2.0) & (not column.startswith("children"))
        return list(stalled | hung)
