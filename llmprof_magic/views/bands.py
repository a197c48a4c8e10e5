"""Laying spans out as labelled bars."""

from __future__ import annotations

from collections.abc import Sequence

from llmprof_magic.recording.model import Span
from llmprof_magic.views.chart import PALETTE, Band

_MOST_ROWS = 3
_LONGEST_NAME = 60
_LETTERS_ACROSS = 75  # Of the time axis, in a chart 600 px wide.


def lay_out(spans: Sequence[Span], end_s: float, most: int) -> list[Band]:
    """At most `most` bands. A band that overlaps an earlier one goes on a lower row."""
    ordered = sorted(spans, key=lambda span: (span.start_s, -span.duration_s))
    bands = _merge(ordered, end_s / most if len(ordered) > most else -float("inf"))
    if len(bands) > most:
        bands = sorted(bands, key=lambda band: band.start_s - band.end_s)[:most]
    bands.sort(key=lambda band: (band.start_s, -band.end_s))
    free_from = [-float("inf")] * _MOST_ROWS
    for band in bands:
        free = [row for row, t_s in enumerate(free_from) if t_s <= band.start_s + 1e-6]
        band.row = free[0] if free else _MOST_ROWS - 1
        free_from[band.row] = max(band.end_s, free_from[band.row])
        room = int(_LETTERS_ACROSS * min((band.end_s - band.start_s) / end_s, 1))
        if free and len(band.name) <= room:
            band.text = band.name
        elif free and room >= 4:
            band.text = band.name[: room - 1] + "…"
    return bands


def _merge(spans: Sequence[Span], closer_than_s: float) -> list[Band]:
    bands: list[Band] = []
    latest: dict[str, Band] = {}
    for span in spans:
        end_s = span.start_s + span.duration_s
        before = latest.get(span.name)
        if before and span.start_s - before.end_s < closer_than_s:
            before.end_s = max(before.end_s, end_s)
            continue
        colour = before.colour if before else PALETTE[len(latest) % len(PALETTE)]
        name = " ".join(span.name[:_LONGEST_NAME].split())
        latest[span.name] = Band(name, span.start_s, end_s, colour)
        bands.append(latest[span.name])
    return bands
