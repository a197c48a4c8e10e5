"""Findings about memory that is held for no good reason: stale, leaking, doubled or converted."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from llmprof_magic.analysis.findings.advice import FIND_HOLDER, HALF, LITTLE, SOME, Advice
from llmprof_magic.analysis.memory.breakdown import breakdown
from llmprof_magic.analysis.memory.out_of_memory import capacity_bytes, exceeds_capacity
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.holders import Holder
from llmprof_magic.data.recording import Kept, Recording
from llmprof_magic.data.units import GIB, MIB, counted, listed, printable, show

_MAX_NAMED = 3
_LEAKING_RUNS = 100  # A leak is ranked by what it would take in this many runs.
# The least growth that counts in a stretch of runs. The RSS also drifts by itself.
_LEAK_BYTES = {"torch": 256 * 1024, "ram": 4 * MIB}
_PLACES = {"torch": "VRAM", "ram": "RAM"}
_STRETCHES = 3
_DTYPE_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def _worth_naming(recording: Recording) -> list[Holder]:
    limit = capacity_bytes(recording) or recording.ram_limit_bytes or 0
    return [each for each in recording.holders if each.own_bytes >= max(0.01 * limit, MIB)]


def stale_holders(recording: Recording) -> list[Holder]:
    """Return the unused holders to free after running out: no more of the user's than it takes."""
    if exceeds_capacity(recording):
        return []
    holders, short = _worth_naming(recording), _shortfall_bytes(recording) or 1
    chosen = [each for each in holders if not each.variables and not each.statements]
    for holder in holders:
        if holder not in chosen and _freed_bytes(chosen) < short:
            chosen.append(holder)
    return chosen


def _in_words(holders: Sequence[Holder], last: str, *, with_sizes: bool = False) -> str:
    words = [
        (f"`{printable(each.names, 60)}`" if each.source in ("name", "output") else each.names)
        + f" ({show('_bytes', each.own_bytes)})" * with_sizes
        for each in holders[:_MAX_NAMED]
    ]
    more = [f"{len(holders) - _MAX_NAMED} more"] if len(holders) > _MAX_NAMED else []
    return listed([*words, *more], last)


def _freed_bytes(holders: Sequence[Holder]) -> int:
    return sum(min(each.own_bytes, each.frees_bytes or 0) for each in holders)


def _shortfall_bytes(recording: Recording) -> int | None:
    failed = recording.failed_allocation
    if not (failed and failed.asked_bytes):
        return None
    free = failed.free_bytes
    if failed.memory == "RAM" and recording.ram_limit_bytes and recording.kept:
        used = (recording.kept.ram_end_bytes or 0) + (recording.others_ram_bytes or 0)
        free = recording.ram_limit_bytes - used
    return None if free is None or free >= failed.asked_bytes else failed.asked_bytes - free


def _share_of_limit(analysis: Analysis, size_bytes: float, *, in_ram: bool = False) -> float:
    """Unless it is known to be in RAM, the memory is taken to be where the model is."""
    limit_bytes = analysis.recording.ram_limit_bytes if in_ram else breakdown(analysis).limit_bytes
    return min(size_bytes / limit_bytes, 1.0) if limit_bytes else SOME


def _what_to_free(recording: Recording, holders: Sequence[Holder]) -> str:
    chosen = stale_holders(recording)
    which = _in_words(chosen, "and")
    if len(chosen) == len(holders):
        which = "it" if len(chosen) == 1 else "them"
    if (short := _shortfall_bytes(recording)) is None:
        return f"Free {which} first."
    if _freed_bytes(chosen) >= short:
        return f"Freeing {which} would have been enough for the allocation that failed."
    return f"Freeing {which} is not enough: {show('_bytes', short)} was lacking."


def stale_memory(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    if holders := _worth_naming(recording):  # Only a run that ran out of memory has any.
        unused = f"This run did not use {_in_words(holders, 'or', with_sizes=True)}."
        if exceeds_capacity(recording):  # That is not why it failed, so the failure comes first.
            share = _share_of_limit(analysis, _freed_bytes(holders))
            return Advice(f"{unused} Freeing that would leave more room for a smaller job.", share)
        return Advice(f"{unused} {_what_to_free(recording, holders)}", math.inf)
    memory = breakdown(analysis)
    if recording.out_of_memory or memory.weights_bytes is None:
        return None
    for place in memory.by_device.values() or [memory]:
        held = place.held_before_bytes or 0
        share = held / (place.limit_bytes or math.inf)
        if held >= GIB and share >= (0.25 if place.device == "VRAM" else 0.5):
            return Advice(
                f"{show('_bytes', held)} of {place.name or place.device} was in use before this "
                f"run, and is not its model's weights or cache. {FIND_HOLDER}",
                share,
            )
    return None


def memory_leak(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    repeats = [run.kept for run in recording.runs or () if run.kept]
    reruns = [*(each.kept for each in recording.reruns), *filter(None, [recording.kept])]
    for gauge, place in _PLACES.items():
        for runs, growth, what in (
            (repeats, _kept_by_each(repeats, gauge), "repeats"),
            (reruns, _rise_of_each(reruns, gauge), "runs of this cell"),
        ):
            if _keeps_growing(growth, _LEAK_BYTES[gauge]):
                each_bytes = statistics.mean(growth[1:])
                each = show("_bytes", each_bytes)
                share = _share_of_limit(analysis, _LEAKING_RUNS * each_bytes, in_ram=gauge == "ram")
                return Advice(
                    f"{place} grew by about {each} with each of {len(runs):,} {what}, and had not "
                    f"stopped. Something keeps a part of every run, such as a list. {FIND_HOLDER}",
                    min(share, HALF),
                )
    return None


def _kept_by_each(runs: Sequence[Kept], gauge: str) -> list[int]:
    return [getattr(run, f"{gauge}_bytes") or 0 for run in runs]


def _rise_of_each(runs: Sequence[Kept], gauge: str) -> list[int]:
    """What a rerun kept counts only if it was still there after the next: the user may free it."""
    ends = [getattr(run, f"{gauge}_end_bytes") or 0 for run in runs]
    kept = _kept_by_each(runs, gauge)
    return [*kept[:1], *np.minimum(kept[1:], np.diff(ends)).tolist()]


def _keeps_growing(growth: Sequence[int], least: int) -> bool:
    """A cache that warms up grows too, but then slows down or stops."""
    later = growth[1:] if len(growth) > _STRETCHES else growth
    if len(later) < _STRETCHES:
        return False
    parts = np.array_split(later, _STRETCHES)
    rates = [float(part.mean()) for part in parts]
    if min(part.sum() for part in parts) < least or rates[-1] < 0.6 * max(rates[:-1]):
        return False
    last = parts[-1][-max(len(parts[-1]) // 4, 1) :]
    return bool(last.mean() >= 0.5 * rates[-1])


def duplicate_model(analysis: Analysis) -> Advice | None:
    for event in reversed(analysis.recording.events.get("models", [])):
        size_bytes = int(event.details.get("weights_bytes") or 0)
        name, size = printable(event.name, 80), show("_bytes", size_bytes)
        if copies := int(event.details.get("copies_at_the_end") or 0):
            return Advice(
                f"{name} is in memory {copies + 1} times, at {size} each. Try loading it once and "
                f"passing it on. {FIND_HOLDER}",
                _share_of_limit(analysis, copies * size_bytes),
            )
        if copies := int(event.details.get("copies_replaced") or 0):
            return Advice(
                f"{name} ({size}) was loaded again while {counted(copies, 'earlier load')} still "
                "held memory, so both counted in the peak. Try deleting the variable first.",
                _share_of_limit(analysis, copies * size_bytes),
            )
    return None


def converted_on_load(analysis: Analysis) -> Advice | None:
    for event in (analysis.load or analysis).recording.events.get("models", []):
        stored, dtype = (str(event.details.get(key)) for key in ("stored_dtype", "dtype"))
        if stored == dtype or not {stored, dtype} <= _DTYPE_BYTES.keys():
            continue
        size = int(event.details.get("weights_bytes") or 0)
        stored_size = size * _DTYPE_BYTES[stored] // _DTYPE_BYTES[dtype]
        sentence = (
            f"{printable(event.name, 80)} is stored as {stored} ({show('_bytes', stored_size)}) "
            f"and was converted to {dtype} ({show('_bytes', size)}), so loading held some of both."
        )
        if size > stored_size:
            remedy = f'Try loading it with `dtype="auto"`, if this device is fast in {stored}.'
            return Advice(f"{sentence} {remedy}", _share_of_limit(analysis, size - stored_size))
        remedy = "If you load it often, try saving it once with its `.save_pretrained` method."
        return Advice(f"{sentence} {remedy}", LITTLE)
    return None
