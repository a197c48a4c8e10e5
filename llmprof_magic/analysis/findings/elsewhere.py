"""Findings about other processes: a server's queue and cache, and the ranks of a job."""

from collections import defaultdict

import numpy as np

from llmprof_magic.analysis.findings.advice import HALF, LOWER_THE_LOAD, Advice, share_of_run
from llmprof_magic.analysis.metrics.children import children_of
from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.metrics.tokens import intervals_of
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.processes import Process
from llmprof_magic.data.units import counted, show

_FULL_CACHE_PCT = 95
_QUEUED_SHARE = 0.2  # Of the time in which the server had any request.
_FEWEST_QUEUED_READINGS = 2
_UNEVEN_RATIO = 1.5
_UNEVEN_S = 0.5


def _queued_share(analysis: Analysis) -> float:
    """Return the share of the server's busy time in which some request waited."""
    waiting, running = (analysis.series(f"server_{name}") for name in ("waiting", "running"))
    queued = waiting.values > 0
    if queued.sum() < _FEWEST_QUEUED_READINGS:
        return 0.0
    at_work = running.at(waiting.t_s) if running else np.zeros(len(queued))
    weights_s = np.gradient(waiting.t_s).clip(1e-9)  # A busy server answers less often.
    return float(weights_s[queued].sum() / weights_s[queued | (at_work > 0)].sum())


def server_queueing(analysis: Analysis) -> Advice | None:
    if (share := _queued_share(analysis)) < _QUEUED_SHARE:
        return None
    waiting, running = (analysis.series(f"server_{name}") for name in ("waiting", "running"))
    most = f"up to {waiting.values.max():,.0f} waited"
    if running:
        most += f" while {np.median(running.at(waiting.t_s[waiting.values > 0])):,.0f} ran"
    remedy = (
        f"{LOWER_THE_LOAD} The server may also be able to run more at once: see `--parallel` in "
        "llama-server, `--max-num-seqs` in vLLM, or `--max-running-requests` in SGLang."
    )
    return Advice(
        f"Requests queued in the server for {share:.0%} of the time that it was "
        f"busy: {most}. That wait is part of the time to the first token. "
        + ("Its KV cache had no room for more." if kv_cache_full(analysis) else remedy),
        HALF * share,
    )


def kv_cache_full(analysis: Analysis) -> Advice | None:
    """A full cache is a cause only if some request had to wait for it, or was set back."""
    use = analysis.series("server_kv_cache_pct")
    waiting = analysis.series("server_waiting")
    preemptions = analysis.summary["server_preemptions"]
    full_s = use.t_s[use.values >= _FULL_CACHE_PCT]
    if not (preemptions or (waiting and waiting.at(full_s).any())):
        return None
    peak = use.peak()
    evidence = f" (up to {peak:.0f}% in our readings)" if peak else ""
    effect = "requests had to wait for room"
    if preemptions:
        effect = f"it set a request back {counted(preemptions, 'time')}, to compute it again"
    return Advice(
        f"The server's KV cache was full{evidence}, so {effect}. Try fewer or shorter requests at "
        "once, or a larger cache: `--gpu-memory-utilization` in vLLM, `--mem-fraction-static` in "
        "SGLang, or `--kv-cache-dtype` for 8 bits in either.",
        HALF,  # It is the cause of any queue, so it ranks no lower than that.
    )


def uneven_ranks(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    in_models: dict[int | None, list[Interval]] = defaultdict(list)
    for call in (*recording.calls, *recording.copies):
        in_models[call.pid].append(Interval.of(call))
    for passes in recording.passes:
        in_models[passes.pid] += intervals_of([passes])
    jobs: dict[int | None, list[Process]] = defaultdict(list)
    for child in children_of(recording):
        if child.rank is not None:
            jobs[child.parent].append(child)
    for ranks in jobs.values():
        what, seconds = "of CPU time", {each.name: each.cpu_s or 0.0 for each in ranks}
        if all(each.followed for each in ranks) and any(in_models[each.pid] for each in ranks):
            what, seconds = "in its model", {r.name: covered_s(in_models[r.pid]) for r in ranks}
        if len(seconds) < len(ranks):  # One process has started several jobs.
            continue
        idlest, busiest = (pick(seconds, key=seconds.__getitem__) for pick in (min, max))
        least_s, most_s = seconds[idlest], seconds[busiest]
        if most_s >= max(_UNEVEN_RATIO * least_s, least_s + _UNEVEN_S):
            return Advice(
                f"The ranks worked unevenly: {busiest} spent {show('_s', most_s)} {what}, and "
                f"{idlest} only {show('_s', least_s)}. The job lasts as long as its slowest rank. "
                "Try dividing the work by its length in tokens.",
                share_of_run(analysis, most_s - sum(seconds.values()) / len(seconds)),
            )
    return None
