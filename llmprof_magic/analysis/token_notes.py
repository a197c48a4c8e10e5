"""Sentences about the token figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.tokens import FEWEST_FOR_TAILS
from llmprof_magic.recording.counters import SHORTEST_COUNTED_S
from llmprof_magic.recording.units import counted, listed

_ENDINGS = {"error": "failed", "interrupted": "interrupted", "running": "still running at the end"}


def token_caveats(analysis: Analysis) -> Iterator[str]:
    tokens, models = analysis.tokens, analysis.recording.models
    if cut := Counter(row.call.status for row in tokens.requests if row.call.status != "ok"):
        endings = listed([f"{counted(n, 'request')} {_ENDINGS[end]}" for end, n in cut.items()])
        rest = "left out of TTFT, TPOT and latency" if tokens.finished else "there is no latency"
        yield f"{endings}: tokens so far are counted, but {rest}."
    names = list(dict.fromkeys(models[call.model].short_name for call in tokens.calls))
    if len(names) > 1:
        yield f"Token figures pool {listed(names)}; the table of requests tells them apart."
    if any(call.timing == "launch" for call in tokens.calls):
        yield "Steps on this device are timed by the host, and may be early by up to one step."
    if any(passes.timing == "launch" for passes in tokens.passes):
        yield "Forward passes on this device have no latency: only their launch could be timed."


def token_unknowns(analysis: Analysis) -> Iterator[str]:
    summary, tokens = analysis.summary, analysis.tokens
    if summary["load_s"] is None:
        yield "No model was loaded with from_pretrained."
    if summary["requests"] is None:
        yield "No transformers inference was seen, so there are no token figures."
    elif not tokens.calls:
        yield "Forward passes outside generate are steps; they have no requests or output tokens."
    else:
        if summary["prompt_tokens"] is None and summary["output_tokens"]:
            yield "Prompt tokens are unknown: a model's input was not text."
        if summary["tpot_s"] is None:
            yield "TPOT and ITL need a request with at least two tokens."
        if summary["latency_p95_s"] is None:
            yield f"The tails of TTFT and latency need {FEWEST_FOR_TAILS} finished requests."
    if any(r["gpu_energy_j"] and r["duration_s"] < SHORTEST_COUNTED_S for r in analysis.phase_rows):
        yield "The energy of a phase shorter than a second is rough."
