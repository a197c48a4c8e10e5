"""Laying spans and phases out as labelled bars."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llmprof_magic.analysis.stretches import phases_of
from llmprof_magic.recording.model import Progress
from llmprof_magic.views.chart import PALETTE, PHASE_COLOURS, Band

_MOST_ROWS = 3
_LONGEST_NAME = 60
_LETTERS_ACROSS = 75  # Of the time axis, in a chart 600 px wide.


def lay_out(progress: Progress, most: int) -> list[Band]:
    """At most `most` bands. A band that overlaps an earlier one goes on a lower row."""
    end_s = max(progress.elapsed_s, 1e-6)
    phases = list(_phases(progress, end_s))
    taken = {band.colour for band in phases}
    bands = [*_spans(progress, [colour for colour in PALETTE if colour not in taken]), *phases]
    bands.sort(key=_outer_first)
    if len(bands) > most:
        bands = _merge(bands, end_s / most)
        bands = sorted(sorted(bands, key=lambda b: b.start_s - b.end_s)[:most], key=_outer_first)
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


def _spans(progress: Progress, palette: Sequence[str]) -> Iterator[Band]:
    colours: dict[str, str] = {}
    for span in sorted(progress.spans, key=lambda span: span.start_s):
        if span.kind == "user":
            colour = colours.setdefault(span.name, palette[len(colours) % len(palette)])
            name = " ".join(span.name[:_LONGEST_NAME].split())
            yield Band(name, span.start_s, span.end_s, colour)


def _phases(progress: Progress, end_s: float) -> Iterator[Band]:
    for name, stretches in phases_of(progress).items():
        for stretch in stretches:
            yield Band(name, stretch.start_s, stretch.end_s, PHASE_COLOURS[name], is_phase=True)
    forward = [
        Band("forward", start_s, start_s + duration_s, PHASE_COLOURS["forward"], is_phase=True)
        for passes in progress.passes
        for start_s, duration_s in zip(passes.start_s, passes.duration_s, strict=True)
    ]
    yield from _merge(sorted(forward, key=_outer_first), end_s / 1000)


def _merge(bands: Sequence[Band], closer_than_s: float) -> list[Band]:
    merged: list[Band] = []
    latest: dict[tuple[str, str], Band] = {}
    for band in bands:
        before = latest.get((band.name, band.colour))
        if before and band.start_s - before.end_s < closer_than_s:
            before.end_s = max(before.end_s, band.end_s)
        else:
            latest[band.name, band.colour] = band
            merged.append(band)
    return merged
