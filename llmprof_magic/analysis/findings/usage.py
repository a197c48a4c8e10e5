"""Findings about how the model is called: caching, gradients, padding and warm-up."""

import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from llmprof_magic.analysis.findings.advice import (
    LITTLE,
    MOST,
    SOME,
    WARM_UP,
    Advice,
    share_in_models,
    share_in_phase,
    share_of_run,
)
from llmprof_magic.analysis.metrics.tokens import prefilled
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.inference import TRANSFORMERS, Call, Passes
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import MIB, counted, show

_CACHE_RENAMED = (5, 27)  # This transformers warns about the older name of the argument.
_SHORT_BATCH_TOKENS = 256
_FEWEST_REPEATED = 32
_LEAST_REPEATED_SHARE = 0.25
_MOSTLY_CACHED_PCT = 50
_VARY_THE_PROMPT = "Try a different prompt in each request, unless your real prompts repeat too."


def no_kv_cache(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    if calls := [c for c in recording.calls if c.cached is False and c.engine == TRANSFORMERS]:
        if (steps := sum(len(call.step_ends_s[1:]) for call in calls)) >= 2:
            decoding_s = sum(c.step_ends_s[-1] - c.step_ends_s[0] for c in calls if c.step_ends_s)
            return Advice(
                f"With no KV cache, {counted(steps, 'decoding step')} each read the whole sequence "
                "again. Try passing `use_cache=True` to generate.",
                MOST * share_of_run(analysis, decoding_s),
            )
    elif (steps := max(map(_growing_steps, recording.passes), default=0)) >= 6:
        return Advice(
            f"{steps} forward passes in a row each read one token more than the last. Try passing "
            "each pass's KV cache to the next, with only the new token as input.",
            MOST * share_in_models(analysis),
        )
    return None


def _growing_steps(passes: Passes) -> int:
    grew = (b - a == passes.rows for a, b in itertools.pairwise(passes.tokens))
    return max((sum(1 for _ in run) for yes, run in itertools.groupby(grew) if yes), default=0)


def repeated_prefill(analysis: Analysis) -> Advice | None:
    """A prompt that comes again whole is a benchmark's, so it does not count."""
    repeated = read = 0
    spent_s = 0.0
    for call in () if analysis.recording.traffic else analysis.recording.calls:
        if call.step_ends_s and any(r.repeated_tokens is not None for r in call.requests):
            own = sum(r.repeated_tokens or 0 for r in call.requests if r.new_prompt_tokens)
            whole = prefilled(call) or 0
            repeated, read = repeated + own, read + whole
            # Even a prefill of one token takes as long as a decoding step.
            steps_s = (end - start for start, end in itertools.pairwise(call.step_ends_s))
            spent_s += max(call.step_ends_s[0] - min(steps_s, default=0), 0) * own / (whole or 1)
    if repeated < max(_FEWEST_REPEATED, _LEAST_REPEATED_SHARE * read):
        return None
    return Advice(
        f"{repeated:,} of {read:,} prompt tokens ({repeated / read:.0%}) had been computed for an "
        f"earlier request, and computing them again took about {show('_s', spent_s)}. "
        + _how_to_keep_the_cache(analysis.recording),
        share_of_run(analysis, spent_s),
    )


def _how_to_keep_the_cache(recording: Recording) -> str:
    calls = [call for call in recording.calls if any(r.repeated_tokens for r in call.requests)]
    if any((call.rows or 1) > 1 or call.method in ("beam", "speculative") for call in calls):
        # Passing the cache on would change the answers, with no error.
        return (
            "transformers can keep its cache only for one sequence at a time, without beams or a "
            "draft model. An engine with a prefix cache, such as vLLM, keeps it for batches too."
        )
    version = re.findall(r"\d+", str(recording.environment.get("transformers")))[:2]
    name = "cache" if tuple(map(int, version)) >= _CACHE_RENAMED else "past_key_values"
    return (
        "Try making one cache with `import transformers; kv_cache = transformers.DynamicCache()`, "
        f"and pass `{name}=kv_cache` to every generate call. If a prompt does not continue the "
        "last answer, first drop the tokens that differ, by passing minus their number to the "
        "cache's `.crop`."
    )


def grad_enabled(analysis: Analysis) -> Advice | None:
    count = sum(passes.with_gradients for passes in analysis.recording.passes)
    if not count:
        return None
    total = analysis.summary["forward_calls"] or count
    return Advice(
        f"{count:,} of {total:,.0f} forward passes kept their activations for gradients, with the "
        "model in eval mode. Try torch's inference mode around the calls, or turn gradients off "
        "with `import torch; torch.set_grad_enabled(False)`. No later code can then train, until "
        "you call that with `True`.",
        SOME * share_in_models(analysis) * count / total,
    )


def padding_waste(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    calls = [c for c in recording.calls if c.width and c.step_lengths and c.method != "beam"]
    requests = [(call, request) for call in calls for request in call.requests]
    prompts = [(c.width or 0, r.prompt_tokens) for c, r in requests if r.prompt_tokens is not None]
    prompts += [
        (p.positions, sum(p.tokens)) for p in recording.passes if min(p.tokens, default=-1) >= 0
    ]
    outputs = [
        (call.step_lengths[-1], request.output_tokens)
        for call, request in requests
        if call.status == "ok"
    ]
    decoding = share_in_phase(analysis, "decode")
    reading = max(share_in_models(analysis) - decoding, 0.0)
    for pairs, what, most_pct, time_share in (
        (prompts, "input", 30, reading),
        (outputs, "output", 50, decoding),
    ):
        positions, real = (sum(pair[side] for pair in pairs) for side in (0, 1))
        if positions - real >= max(most_pct * positions / 100, 8):
            padded = 1 - real / positions
            return Advice(
                f"{padded:.0%} of the {positions:,} {what} positions were padding. Try batching "
                f"texts with {what}s of similar length.",
                padded * time_share,
            )
    return None


def prefix_cached(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    warmup = recording.warmup.calls if recording.warmup else []
    hit_pct = analysis.summary["server_prefix_hit_pct"]
    if hit_pct is None:
        warning = prefix_cache_warning(recording.calls, warmup)
    else:
        warning = _served_by_cache(hit_pct) if hit_pct >= _MOSTLY_CACHED_PCT else None
    return Advice(warning, SOME) if warning else None


def _served_by_cache(share_pct: float) -> str:
    return (
        f"{share_pct:.0f}% of the prompt tokens came from the engine's prefix cache, so TTFT is "
        f"lower than for a new prompt. {_VARY_THE_PROMPT}"
    )


def prefix_cache_warning(calls: Sequence[Call], warmup: Sequence[Call] = ()) -> str | None:
    """Models in this process are left out, since the user gives them a cache on purpose."""
    calls = [call for call in calls if call.has_times and not call.engine.sees_sizes]
    seen = {call.prompt_id for call in warmup}
    repeats = 0
    for call in calls:
        repeats += call.prompt_id is not None and call.prompt_id in seen
        seen.add(call.prompt_id)
    repeated = repeats and repeats >= len(calls) / 2
    reported = [r for call in calls for r in call.requests if r.cached_tokens is not None]
    cached = sum(request.cached_tokens or 0 for request in reported)
    read = sum(request.prompt_tokens or 0 for request in reported)
    if read and cached >= (0.5 if repeated else 0.8) * read:
        return _served_by_cache(100 * cached / read)
    if repeated and not reported:
        return (
            f"{repeats:,} of {counted(len(calls), 'request')} repeated a prompt, which the server "
            f"may have answered from its prefix cache. {_VARY_THE_PROMPT}"
        )
    return None


def cold_start(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    # Compiling has a finding of its own, and tracing slows the first call on purpose.
    if recording.warmup or recording.traces or recording.events.get("compile"):
        return None
    cold = _cold_call(recording) or _cold_pass(recording)
    cold = cold or _outlier("The first run took", [run.duration_s for run in analysis.runs])
    if cold is None:
        return None
    gain = LITTLE if cold.extra_s is None else share_of_run(analysis, cold.extra_s)
    return Advice(f"{cold.evidence}. {WARM_UP}", gain)


class _ColdStart(NamedTuple):
    evidence: str
    extra_s: float | None = None
    """How much longer the first took than later ones, if there were any."""


def _outlier(what: str, lengths_s: list[float]) -> _ColdStart | None:
    first_s, *later_s = lengths_s or [0.0]
    if later_s and first_s > 2 * (usual_s := statistics.median(later_s)) + 0.05:
        evidence = f"{what} {show('_s', first_s)}, and later ones {show('_s', usual_s)}"
        return _ColdStart(evidence, first_s - usual_s)
    return None


def _cold_call(recording: Recording) -> _ColdStart | None:
    # A server's prompts may differ in length without our knowing, and its first may have queued.
    calls = [call for call in recording.calls if call.step_ends_s and call.engine.sees_sizes]
    if not calls:
        return None
    first = calls[0]
    similar = [
        c
        for c in calls
        if (c.pid, c.model, c.rows, c.width) == (first.pid, first.model, first.rows, first.width)
    ]
    if len(similar) > 1:
        return _outlier("The first call's TTFT was", [call.step_ends_s[0] for call in similar])
    if any(span.kind == "load" and span.end_s <= first.start_s for span in recording.spans):
        ttft = show("_s", first.step_ends_s[0])
        return _ColdStart(f"The first call after loading had a TTFT of {ttft}")
    shape = recording.models[first.model].shape
    batch = first.batch
    counters = first.prefill
    if shape and batch and first.cache and counters.ram_peak_bytes and counters.ram_start_bytes:
        grown = counters.ram_peak_bytes - counters.ram_start_bytes
        # After a longer prompt, the activations could be what grew.
        is_short = batch.rows * batch.prompt_tokens <= _SHORT_BATCH_TOKENS
        if is_short and grown > max(0.6 * shape.read_bytes, 64 * MIB) + 2 * first.cache.peak_bytes:
            return _ColdStart(
                f"The first call brought {show('_bytes', grown)} of weights or libraries into RAM"
            )
    return None


def _cold_pass(recording: Recording) -> _ColdStart | None:
    for passes in recording.passes[:1]:
        pairs = zip(passes.duration_s, passes.tokens, strict=True)
        return _outlier("The first pass took", [s for s, n in pairs if n == passes.tokens[0]])
    return None
