"""Evidence that the first call paid for a start."""

from __future__ import annotations

import statistics

from llmprof_magic.analysis import sizes
from llmprof_magic.analysis.run import Analysis
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import MIB, show


def cold_start(analysis: Analysis) -> str | None:
    recording = analysis.recording
    if recording.warmup:
        return None
    evidence = _cold_call(recording) or _cold_pass(recording)
    lengths_s = [run.duration_s for run in analysis.runs]
    evidence = evidence or _outlier("The first run took", lengths_s)
    return evidence and f"{evidence}. Try a warm-up call first, or --warmup 1."


def _outlier(what: str, lengths_s: list[float]) -> str | None:
    first_s, *later_s = lengths_s or [0.0]
    if later_s and first_s > 2 * statistics.median(later_s) + 0.05:
        return (
            f"{what} {show('_s', first_s)}, and later ones {show('_s', statistics.median(later_s))}"
        )
    return None


def _cold_call(recording: Recording) -> str | None:
    # A server's prompts may differ in length unseen, and its first answer may have queued.
    calls = [call for call in recording.calls if call.step_ends_s and call.engine.sees_sizes]
    if not calls:
        return None
    first, shape = calls[0], recording.models[calls[0].model].shape
    like = [
        c for c in calls if (c.model, c.rows, c.width) == (first.model, first.rows, first.width)
    ]
    if len(like) > 1:
        return _outlier("The first call's TTFT was", [call.step_ends_s[0] for call in like])
    if any(span.kind == "load" and span.end_s <= first.start_s for span in recording.spans):
        return (
            f"The TTFT of {show('_s', first.step_ends_s[0])} is that of a first call after loading"
        )
    batch, cache, counters = sizes.Batch.of(first), first.cache, first.prefill
    if shape and batch and cache and counters.ram_peak_bytes and counters.ram_start_bytes:
        grown = counters.ram_peak_bytes - counters.ram_start_bytes
        needed = sizes.prefill_bytes(shape, batch) + cache.peak_bytes
        if grown > max(0.6 * shape.read_bytes, 64 * MIB) + 2 * needed:
            return (
                f"The first call brought {show('_bytes', grown)} of weights or libraries into RAM"
            )
    return None


def _cold_pass(recording: Recording) -> str | None:
    for passes in recording.passes[:1]:
        pairs = zip(passes.duration_s, passes.tokens, strict=True)
        return _outlier("The first pass took", [s for s, n in pairs if n == passes.tokens[0]])
    return None
