"""Sentences about the token figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.tokens import FEWEST_FOR_TAILS
from llmprof_magic.recording.counters import SHORTEST_COUNTED_S
from llmprof_magic.recording.units import counted, listed

_ENDINGS = {
    "error": "failed",
    "interrupted": "interrupted",
    "running": "still running at the end",
    "closed": "closed early",
    "retried": "retried",
}


def token_caveats(analysis: Analysis) -> Iterator[str]:
    tokens, models = analysis.tokens, analysis.recording.models
    if cut := Counter(row.call.status for row in tokens.requests if row.call.status != "ok"):
        endings = listed([f"{counted(n, 'request')} {_ENDINGS[end]}" for end, n in cut.items()])
        rest = "left out of TTFT, TPOT and latency" if tokens.finished else "there is no latency"
        yield f"{endings}: tokens so far are counted, but {rest}."
    names = list(
        dict.fromkeys(models[n].short_name for n in sorted({c.model for c in tokens.calls}))
    )
    if len(names) > 1:
        yield f"Token figures pool {listed(names)}; the table of requests tells them apart."
    if any(call.timing == "launch" for call in tokens.calls):
        yield "Steps on this device are timed by the host, and may be early by up to one step."
    if any(passes.timing == "launch" for passes in tokens.passes):
        yield "Forward passes on this device have no latency: only their launch could be timed."


def server_caveats(analysis: Analysis) -> Iterator[str]:
    calls = [call for call in analysis.recording.calls if call.origin != "process"]
    if any(call.in_chunks for call in calls):
        asking = any(call.origin != "stream" for call in calls)
        hint = ' stream_options={"include_usage": True} asks a server for its counts.' * asking
        yield f"Output is counted in chunks, which may hold more than one token.{hint}"
    if any(call.counted_as is None and call.status == "ok" for call in calls):
        yield "Output tokens are unknown: an answer came with no usage figures."
    if any(not call.streamed for call in calls):
        yield "A call that is not streamed has no TTFT or TPOT."
    if any(call.origin == "remote" for call in calls):
        yield "The server is another machine: the hardware figures are not the cost of its tokens."
    elif calls and not analysis.made_here:
        yield "The engine was not watched, so its tokens have no energy. --pid adds a local server."


def token_unknowns(analysis: Analysis) -> Iterator[str]:
    summary, tokens = analysis.summary, analysis.tokens
    if summary["load_s"] is None:
        yield "No model was loaded with from_pretrained."
    if summary["requests"] is None:
        yield "No transformers inference, openai call or stream was seen."
    elif not tokens.calls:
        yield "Forward passes outside generate are steps; they have no requests or output tokens."
    else:
        if summary["prompt_tokens"] is None and summary["output_tokens"]:
            yield "Prompt tokens are unknown: an input was not text, or no count was given."
        if summary["tpot_s"] is None:
            yield "TPOT and ITL need a request with at least two tokens."
        if summary["latency_p95_s"] is None:
            yield f"The tails of TTFT and latency need {FEWEST_FOR_TAILS} finished requests."
    if any(r["gpu_energy_j"] and r["duration_s"] < SHORTEST_COUNTED_S for r in analysis.phase_rows):
        yield "The energy of a phase shorter than a second is rough."
