"""Causes in how the model is called."""

from __future__ import annotations

import itertools

from llmprof_magic.analysis.run import Analysis
from llmprof_magic.data.inference import Passes
from llmprof_magic.data.units import counted


def no_kv_cache(analysis: Analysis) -> str | None:
    recording = analysis.recording
    if calls := [call for call in recording.calls if call.cached is False]:
        if (steps := sum(len(call.step_ends_s[1:]) for call in calls)) >= 2:
            return (
                f"With no KV cache, {counted(steps, 'decoding step')} each read the whole sequence "
                "again. Try use_cache=True."
            )
    elif (steps := max(map(_growing_steps, recording.passes), default=0)) >= 6:
        return (
            f"{steps} forward passes in a row each read one token more than the last. Try handing "
            "each pass's cache to the next, with only the new token."
        )
    return None


def _growing_steps(passes: Passes) -> int:
    grew = (b - a == passes.rows for a, b in itertools.pairwise(passes.tokens))
    return max((sum(1 for _ in run) for yes, run in itertools.groupby(grew) if yes), default=0)


def grad_enabled(analysis: Analysis) -> str | None:
    count = sum(passes.with_gradients for passes in analysis.recording.passes)
    if not count:
        return None
    return (
        f"{count:,} of {analysis.summary['forward_calls']:,.0f} forward passes kept their "
        "activations for gradients, with the model in eval mode. Try torch.inference_mode()."
    )


def padding_waste(analysis: Analysis) -> str | None:
    recording = analysis.recording
    calls = [c for c in recording.calls if c.width and c.step_lengths and c.method != "beam"]
    requests = [(call, request) for call in calls for request in call.requests]
    prompts = [(call.width or 0, request.prompt_tokens or 0) for call, request in requests]
    prompts += [
        (p.positions, sum(p.tokens)) for p in recording.passes if min(p.tokens, default=-1) >= 0
    ]
    outputs = [(call.step_lengths[-1], request.output_tokens) for call, request in requests]
    for pairs, what, most_pct in ((prompts, "input", 30), (outputs, "output", 50)):
        positions, real = (sum(pair[side] for pair in pairs) for side in (0, 1))
        if positions - real >= max(most_pct * positions / 100, 8):
            return (
                f"{100 - 100 * real / positions:.0f}% of the {positions:,} {what} positions were "
                f"padding. Try batching texts with {what}s of a like length."
            )
    return None
