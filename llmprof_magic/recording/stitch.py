"""Laying recordings end to end, so that the pauses between a benchmark's runs drop out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmprof_magic.recording.counters import SHORTEST_COUNTED_S, Counters, highest
from llmprof_magic.recording.inference import Reals
from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.track import Floats, Track

_TOTALS = ("_energy_j", "children_cpu_s")


def with_warmups(measured: Sequence[Recording], warm: Sequence[Recording]) -> Recording:
    """A benchmark's blocks as one recording. One of the two kinds may be missing."""
    if measured:
        return replace(stitch(measured), warmup=stitch(warm) if warm else None)
    recording = replace(stitch(warm), runs=[])
    recording.note("No run was measured: these figures are the warm-up's.")
    return recording


def stitch(parts: Sequence[Recording]) -> Recording:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return replace(first, notes=list(first.notes))
    offsets_s = list(itertools.accumulate((part.wall_s for part in parts), initial=0.0))
    models = list(dict.fromkeys(model for part in parts for model in part.models))
    whole = replace(
        last,
        label=first.label,
        started_at=first.started_at,
        wall_s=offsets_s[-1],
        counters=_counters([part.counters for part in parts]),
        tracks={
            name: _track(name, parts, offsets_s)
            for name in dict.fromkeys(name for part in parts for name in part.tracks)
        },
        models=models,
        weights=max((part.weights for part in parts), key=lambda each: sum(each.values())),
        gpus=list({gpu.index: gpu for part in parts for gpu in part.gpus}.values()),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        environment=last.environment | {k: v for k, v in first.environment.items() if v},
        spans=[],
        calls=[],
        passes=[],
    )
    whole.runs = []
    for part, by_s in zip(parts, offsets_s, strict=False):
        number = [models.index(model) for model in part.models]
        whole.runs += [replace(run, start_s=run.start_s + by_s) for run in part.runs or ()]
        whole.spans += [replace(span, start_s=span.start_s + by_s) for span in part.spans]
        whole.calls += [
            replace(call, start_s=call.start_s + by_s, model=number[call.model])
            for call in part.calls
        ]
        whole.passes += [
            replace(each, start_s=Reals(t + by_s for t in each.start_s), model=number[each.model])
            for each in part.passes
        ]
    return whole


def _counters(parts: Sequence[Counters]) -> Counters:
    def added(values: list[float | None]) -> float | None:
        return None if None in values else sum(filter(None, values), 0.0)

    return Counters(
        cpu_s=added([part.cpu_s for part in parts]),
        overhead_cpu_s=added([part.overhead_cpu_s for part in parts]),
        ram_start_bytes=parts[0].ram_start_bytes,
        ram_peak_bytes=highest(part.ram_peak_bytes for part in parts),
        torch_peak_bytes=highest(part.torch_peak_bytes for part in parts),
    )


def _track(name: str, parts: Sequence[Recording], offsets_s: Sequence[float]) -> Track:
    pieces = [
        (part.tracks[name], part.wall_s, by_s)
        for part, by_s in zip(parts, offsets_s, strict=False)
        if name in part.tracks
    ]
    # Readings from just outside a part go onto its edges, clear of its neighbour's.
    times = [track.times().clip(0, wall_s * (1 - 1e-6)) + by_s for track, wall_s, by_s in pieces]
    brief_s = sum(wall_s for _, wall_s, _ in pieces if wall_s < SHORTEST_COUNTED_S)
    columns = {}
    for column in dict.fromkeys(column for track, _, _ in pieces for column in track.names):
        if (
            column.startswith("gpu")
            and column.endswith("_energy_j")
            and brief_s > 0.1 * offsets_s[-1]
        ):
            continue  # The counter is too coarse for such parts, so power is integrated.
        values, total = [], 0.0
        for track, wall_s, _ in pieces:
            piece = _column(track, column, wall_s)
            if column.endswith(_TOTALS) and np.isfinite(piece).any():
                piece = piece + total
                total = float(np.nanmax(piece))
            values.append(piece)
        columns[column] = np.concatenate(values)
    return Track(pieces[0][0].interval_s, np.concatenate(times), columns)


def _column(track: Track, column: str, wall_s: float) -> Floats:
    if column not in track.names or not len(track):
        return np.full(len(track), np.nan)
    t_s, values = track.series(column)
    read = np.isfinite(values)
    if column.endswith(_TOTALS) and read.any():
        # A running total counts only what it gained inside the part.
        inside = np.interp(np.append(0, t_s.clip(0, wall_s)), t_s[read], values[read])
        return np.where(read, inside[1:] - inside[0], np.nan)
    if column.endswith("_mark_bytes") and t_s[0] <= 0:
        return np.where(values == values[0], 0, values)  # That mark is from before the part.
    return values
