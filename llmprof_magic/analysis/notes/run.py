"""Notes on how far a run's metrics can be trusted, and on why some are unknown."""

from collections import Counter
from collections.abc import Iterator

from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.memory.breakdown import memory_unknowns
from llmprof_magic.analysis.metrics.series import stalls
from llmprof_magic.analysis.metrics.tokens import FEWEST
from llmprof_magic.analysis.notes.hardware import gpu_caveats, hardware_unknowns, roughness
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.processes import process_caveats
from llmprof_magic.analysis.run.repeats import run_caveats
from llmprof_magic.data.channels import QUANTITIES
from llmprof_magic.data.inference import OPENAI
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import counted, listed, show

HOW_TO_ESTIMATE_POWER = "For an estimate, give the processor's watts at full load to `--cpu-watts`"
_UNFINISHED = {
    "error": "failed",
    "interrupted": "interrupted",
    "running": "still running at the end",
    "closed": "closed early",
    "retried": "retried",
    "queued": "only queued by the server",
}


def all_notes(analysis: Analysis) -> list[Note]:
    return [
        *missing_sensors(analysis.recording),
        *caveats(analysis),
        *hardware_unknowns(analysis),
        *_token_unknowns(analysis),
        *_detail_unknowns(analysis),
        *_server_unknowns(analysis),
        *memory_unknowns(analysis),
    ]


def missing_sensors(recording: Recording) -> list[Note]:
    """Return one note for each reason why a panel of the chart is missing."""
    by_reason: dict[str, list[str]] = {}
    for quantity, title in QUANTITIES.items():
        if missing := recording.missing.get(quantity):
            reason = missing.reason
            if quantity == "cpu_power" and recording.cpu_watts:
                title = "CPU power sensor"
                reason += ", so the dashed line is an estimate"
            elif quantity == "cpu_power":
                reason += f". {HOW_TO_ESTIMATE_POWER}"
            by_reason.setdefault(reason, []).append(title)
    return [
        Note("sensor_missing", f"No {listed(titles, 'or')}: {reason}.")
        for reason, titles in by_reason.items()
    ]


def caveats(analysis: Analysis) -> list[Note]:
    """Return what a reader of the card must know about the figures on it."""
    return [
        *analysis.recording.coded_notes,
        *run_caveats(analysis),
        *(analysis.accounts.caveats() if analysis.accounts else ()),
        *(analysis.tokens.caveats() if isinstance(analysis.tokens, LoadedTokens) else ()),
        *analysis.attainment.caveats(),
        *_unseen_engines(analysis.recording),
        *process_caveats(analysis.recording),
        *_token_caveats(analysis),
        *_output_caveats(analysis),
        *_trace_caveats(analysis),
        *_stall_caveat(analysis.recording),
        *gpu_caveats(analysis),
        *roughness(analysis),
    ]


def _unseen_engines(recording: Recording) -> Iterator[Note]:
    if recording.calls:
        return
    if names := recording.environment.get("unhooked_engines"):
        cause = f"the profiler has no hooks for {listed(names.split(', '), 'or')}"
    elif recording.pids:
        cause = "a server's tokens are seen only through the openai, anthropic and ollama clients"
    else:
        return
    yield Note(
        "engine_unseen",
        f"No generated tokens were seen: {cause}. For token figures, wrap the iterator that "
        "yields the text in `llmprof_magic.stream`, and loop over that. To time a call, put it "
        'inside `with llmprof_magic.span("call"):`.',
    )


def _token_caveats(analysis: Analysis) -> Iterator[Note]:
    tokens = analysis.tokens
    models = analysis.recording.models
    # A load's accounts have notes of their own, on all but the requests that were cut short.
    rows = (
        r for r in tokens.requests if not r.execution or r.outcome in ("interrupted", "running")
    )
    if cut := Counter(row.status for row in rows if row.status != "ok"):
        what = listed([f"{counted(n, 'request')} {_UNFINISHED[end]}" for end, n in cut.items()])
        rest = "left out of TTFT, TPOT and latency" if tokens.finished else "there is no latency"
        yield Note("requests_unfinished", f"{what}: tokens so far are counted, but {rest}.")
    names = [*dict.fromkeys(models[n].short_name for n in sorted({c.model for c in tokens.calls}))]
    if len(names) > 1:
        message = f"Token figures combine {listed(names)}. The result's `.models` has each one's."
        yield Note("models_pooled", message)
    if any(call.timing == "launch" for call in tokens.calls):
        message = "Steps on this device are timed by the host, and may be early by up to one step."
        yield Note("timed_by_host", message)
    if any(passes.timing == "launch" for passes in tokens.passes):
        message = "Forward passes on this device have no latency: only their launch could be timed."
        yield Note("timed_by_host", message)


def _output_caveats(analysis: Analysis) -> Iterator[Note]:
    """Yield the notes on engines whose output is seen, but not their decoding steps."""
    calls = [call for call in analysis.recording.calls if not call.engine.sees_steps]
    if any(call.in_chunks for call in calls):
        message = "Output is counted in chunks, which may hold more than one token."
        if any(call.engine == OPENAI for call in calls):
            message += ' For exact counts, pass `stream_options={"include_usage": True}`.'
        yield Note("counted_in_chunks", message)
    if any(call.counted_as is None and call.status == "ok" for call in analysis.recording.calls):
        message = "Output tokens are unknown: an answer had no count, or its padding is not marked."
        yield Note("no_output_tokens", message)
    if any(not call.streamed for call in calls):
        yield Note("not_streamed", "An answer that is not streamed has no TTFT or TPOT.")
    if any(call.streamed and call.first_tokens is None for call in calls):
        yield Note(
            "pace_unknown",
            "An answer has no TPOT or ITL: its tokens arrived many at a time, or some were hidden.",
        )
    if any(call.origin == "remote" for call in calls):
        yield Note(
            "remote_server",
            "The server is another machine: the hardware figures are not the cost of its tokens.",
        )
    elif not analysis.watched_the_engine:
        yield Note(
            "engine_unwatched",
            "The engine's process was not watched, so there is no energy per token. "
            "To watch a local server, give its process id to `--pid`.",
        )


def _trace_caveats(analysis: Analysis) -> Iterator[Note]:
    recording = analysis.recording
    sentences = []
    if steps := sum(call.traced_steps for call in recording.calls):
        all_traced = all(call.traced_steps for call in recording.calls)
        sentences.append(
            f"`--deep` slowed {counted(steps, 'step')}: TPOT and ITL leave them out, but "
            f"{'TTFT, latency and throughput include' if all_traced else 'throughput includes'} "
            "them."
        )
    if traced := sum(passes.traced for passes in recording.passes):
        all_traced = traced == analysis.summary["forward_calls"]
        sentences.append(
            f"`--deep` slowed {traced} of the forward passes, which their median "
            f"{'includes' if all_traced else 'leaves out'}."
        )
    if sentences:
        yield Note("traced", " ".join([*sentences, "The trace itself takes some RAM."]))
    if compiled := {t.model for t in recording.traces for step in t.steps if not step.modules}:
        message = f"Layers are unknown for the compiled steps of {listed(sorted(compiled))}."
        yield Note("no_layers", message)


def _server_unknowns(analysis: Analysis) -> Iterator[Note]:
    if "server" not in analysis.recording.tracks:
        message = "The server's own figures need `--server-metrics`, and an answer from it."
        yield from [Note("no_server_metrics", message)] if analysis.recording.process else []
        return
    if analysis.summary["server_prefix_hit_pct"] is None:
        message = "The server read no prompt in this time, or does not count its cached tokens."
        yield Note("no_server_prefix_hit_pct", message)
    if analysis.summary["server_preemptions"] is None:
        yield Note("no_server_preemptions", "The server gave no count of its preemptions.")


def _detail_unknowns(analysis: Analysis) -> Iterator[Note]:
    if filled := analysis.recording.events.get("stall"):
        yield Note(
            "sampled_by_helper",
            f"For {show('_s', sum(each.duration_s for each in filled))}, a call held the GIL or "
            "the machine was too busy. A helper process read RAM, CPU and the GPUs meanwhile; "
            "torch's allocator and child processes have no readings then.",
        )
    if not analysis.recording.visits:
        message = "Lines are timed only in a cell or under llmprof run, and not with `--threads`."
        yield Note("no_lines", message)
    if not analysis.recording.functions:
        message = (
            "There is no call tree with `--no-functions`, under load, or with `%llmprof_auto`."
        )
        yield Note("no_functions", message)
    elif all(stay.counters.cpu_s is None for stay in analysis.recording.stays if stay.duration_s):
        message = "A function's waiting time needs a sample of it, and Linux's clocks for threads."
        yield Note("no_waiting_s", message)
    if analysis.summary["input_tokens_per_s"] is None:
        message = "Input tokens a second need forward passes over text, outside a generation."
        yield Note("no_input_tokens_per_s", message)
    if analysis.summary["audio_s"] is None:
        message = "The length of the audio is known only after Whisper has transcribed all of it."
        yield Note("no_audio_s", message)
    if analysis.summary["gpu_busy_pct"] is None:
        message = "The GPU's busy share needs `--deep`, and five or more steps of generate on CUDA."
        yield Note("no_gpu_busy_pct", message)


def _stall_caveat(recording: Recording) -> Iterator[Note]:
    if gaps := stalls(recording):
        start_s, end_s = max(gaps, key=lambda gap: gap[1] - gap[0])
        others = f" (the longest of {len(gaps)} gaps)" if len(gaps) > 1 else ""
        yield Note(
            "sampling_stalled",
            f"No samples from {start_s:.2f} to {end_s:.2f} s{others}: a call held the GIL, or the "
            "machine was too busy. The total CPU time still includes that interval.",
        )


def _token_unknowns(analysis: Analysis) -> Iterator[Note]:
    summary = analysis.summary
    if summary["load_s"] is None:
        yield Note("no_load_s", "No model was loaded with from_pretrained.")
    if summary["requests"] is None:
        yield Note(
            "no_requests", "No transformers inference, other engine, client or stream was seen."
        )
    elif not analysis.tokens.calls:
        yield Note("no_output_tokens", "No text was generated, so there are no token figures.")
    else:
        if summary["prompt_tokens"] is None and summary["output_tokens"]:
            message = "Prompt tokens are unknown: an input was not text, or no count was given."
            yield Note("no_prompt_tokens", message)
        if summary["tpot_s"] is None:
            yield Note(
                "no_tpot_s",
                "TPOT and ITL need a request with at least two tokens, or five with `--deep`.",
            )
        if any(row.request.cached_tokens is None for row in analysis.tokens.requests):
            message = "The prefill rate is unknown: an engine did not report its cached tokens."
            yield Note("no_cached_tokens", message)
        if any(call.bundled for call in analysis.tokens.calls):
            yield Note("no_itl_p50_s", "ITL is unknown where tokens arrived many at a time.")
        if summary["latency_p95_s"] is None:
            message = f"A 95th percentile needs {FEWEST[95]} finished requests."
            yield Note("no_latency_p95_s", message)
        elif summary["latency_p99_s"] is None:
            message = f"A 99th percentile needs {FEWEST[99]} finished requests."
            yield Note("no_latency_p99_s", message)
        if not analysis.recording.slo:
            yield Note("no_goodput_per_s", "Goodput needs latency limits. Set them with `--slo`.")
    if summary["requests"] and summary["cost_per_million_tokens"] is None:
        message = "A cost needs `--price-per-hour`, and output that is counted in tokens."
        yield Note("no_cost_per_million_tokens", message)
