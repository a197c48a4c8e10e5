"""Stretches of time that may overlap, as those of several threads do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from llmprof_magic.recording.counters import Counters, highest
from llmprof_magic.recording.model import Progress

PHASES = ("load", "prefill", "decode")


class Stretch(NamedTuple):
    start_s: float
    end_s: float
    counters: Counters = Counters()


def union(stretches: Iterable[Stretch]) -> list[Stretch]:
    """In order, with those that overlap made one."""
    merged: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.start_s):
        if merged and stretch.start_s < merged[-1].end_s:
            first = merged.pop()
            counters = _overlaid(first.counters, stretch.counters)
            stretch = Stretch(first.start_s, max(first.end_s, stretch.end_s), counters)
        merged.append(stretch)
    return merged


def covered_s(stretches: Iterable[Stretch]) -> float:
    return sum(stretch.end_s - stretch.start_s for stretch in union(stretches))


def _overlaid(first: Counters, second: Counters) -> Counters:
    """CPU time is the whole process's, so that of overlapping windows cannot be added."""
    return Counters(
        ram_start_bytes=first.ram_start_bytes,
        ram_peak_bytes=highest([first.ram_peak_bytes, second.ram_peak_bytes]),
        torch_peak_bytes=highest([first.torch_peak_bytes, second.torch_peak_bytes]),
    )


def phases_of(progress: Progress) -> dict[str, list[Stretch]]:
    """When each phase that occurred was going on, on any thread."""
    found: dict[str, list[Stretch]] = {name: [] for name in PHASES}
    for span in progress.spans:
        if span.kind == "load":
            found["load"].append(Stretch(span.start_s, span.end_s, span.counters))
    for call in progress.calls:
        if not call.streamed or (call.origin != "process" and call.status in ("error", "retried")):
            continue
        end_s = call.start_s + call.duration_s
        decoded = len(call.step_ends_s) > 1 or (call.step_ends_s and call.status != "ok")
        turn_s = call.start_s + call.step_ends_s[0] if decoded else end_s
        found["prefill"].append(Stretch(call.start_s, turn_s, call.prefill))
        if decoded:
            found["decode"].append(Stretch(turn_s, end_s, call.decode))
    return {name: union(stretches) for name, stretches in found.items() if stretches}
