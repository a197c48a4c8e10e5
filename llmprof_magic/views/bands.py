"""Laying spans and phases out as labelled bars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy

from llmprof_magic.analysis.stretches import phases_of
from llmprof_magic.recording.model import Progress
from llmprof_magic.views.chart import PALETTE, PHASE_COLOURS, Band

_MOST_ROWS = 3
_LONGEST_NAME = 60
_LETTERS_ACROSS = 75  # Of the time axis, in a chart 600 px wide.


class Bands:
    """Keeps at most `most`. Past that, like bands that lie close together become one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._bands: list[Band] = []

    def add(self, finished: Progress) -> None:
        self._bands = self._with(finished)

    def _with(self, progress: Progress) -> list[Band]:
        end_s, most = progress.elapsed_s, self._most
        bands = sorted(
            [*map(copy, self._bands), *_spans(progress), *_phases(progress)], key=_outer_first
        )
        bands = _merge(bands, end_s / 1000, 0.0, 0.0)
        if len(bands) > most:
            bands = _merge(bands, *[end_s / most] * 3)
            bands = sorted(
                sorted(bands, key=lambda b: b.start_s - b.end_s)[:most], key=_outer_first
            )
        return bands

    def laid_out(self, still_open: Progress) -> list[Band]:
        bands = self._with(still_open)
        taken = {band.colour for band in bands if band.is_phase}
        free, colours = [colour for colour in PALETTE if colour not in taken], dict[str, str]()
        for band in bands:
            if not band.is_phase:
                band.colour = colours.setdefault(band.name, free[len(colours) % len(free)])
        return _in_rows(bands, still_open.elapsed_s)


def _in_rows(bands: list[Band], end_s: float) -> list[Band]:
    """A band that overlaps an earlier one goes on a lower row."""
    free_from = [-float("inf")] * _MOST_ROWS
    for band in bands:
        free = [row for row, t_s in enumerate(free_from) if t_s <= band.start_s + 1e-6]
        band.row = free[0] if free else _MOST_ROWS - 1
        free_from[band.row] = max(band.end_s, free_from[band.row])
        room = int(_LETTERS_ACROSS * min((band.end_s - band.start_s) / end_s, 1))
        if free and len(band.name) <= room:
            band.text = band.name
        elif free and room >= 4 and not band.is_phase:
            band.text = band.name[: room - 1] + "…"
    return bands


def _outer_first(band: Band) -> tuple[float, float]:
    return band.start_s, -band.end_s


def _spans(progress: Progress) -> Iterator[Band]:
    for span in progress.spans:
        if span.kind == "user":
            yield Band(" ".join(span.name[:_LONGEST_NAME].split()), span.start_s, span.end_s, "")


def _phases(progress: Progress) -> Iterator[Band]:
    stretches = {name: [s[:2] for s in each] for name, each in phases_of(progress).items()}
    stretches["forward"] = [
        (start_s, start_s + duration_s)
        for passes in progress.passes
        for start_s, duration_s in zip(passes.start_s, passes.duration_s, strict=True)
    ]
    for name, edges in stretches.items():
        yield from (Band(name, *pair, PHASE_COLOURS[name], is_phase=True) for pair in edges)


def _merge(bands: Sequence[Band], forward_s: float, phase_s: float, span_s: float) -> list[Band]:
    """Joins like bands whose gap is under that for their kind. Spans need one above 0."""
    merged: list[Band] = []
    latest: dict[tuple[str, bool], Band] = {}
    for band in bands:
        before = latest.get((band.name, band.is_phase))
        near_s = (forward_s if band.name == "forward" else phase_s) if band.is_phase else span_s
        if before and (near_s or band.is_phase) and band.start_s - before.end_s < near_s:
            before.end_s = max(before.end_s, band.end_s)
        else:
            latest[band.name, band.is_phase] = band
            merged.append(band)
    return merged
