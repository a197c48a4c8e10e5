"""Findings about what the model waited for: the compiler, a core, the collector or Python."""

import numpy as np

from llmprof_magic.analysis.findings.advice import (
    WARM_UP,
    Advice,
    share_in_phase,
    share_of_run,
    with_tune_hint,
)
from llmprof_magic.analysis.metrics.gpu_steps import LAUNCH_BOUND_BELOW_PCT, LAUNCH_REMEDY
from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.units import counted, show

_SEE_TOP = "Run `top` in a terminal to see which processes they are."


def compiling(analysis: Analysis) -> Advice | None:
    events = analysis.recording.events.get("compile", [])
    wall_s = analysis.recording.wall_s
    spent_s = covered_s(map(Interval.of, events))
    if not spent_s or spent_s < 0.02 * wall_s:
        return None
    evidence = f"torch.compile took {show('_s', spent_s)} of {show('_s', wall_s)}"
    if again := [event for event in events if event.details.get("recompile")]:
        again_s = covered_s(map(Interval.of, again))
        return Advice(
            f"{evidence}, of which {counted(len(again), 'recompile')} took {show('_s', again_s)}. "
            "Try inputs of one shape, or compiling with `dynamic=True`. To see why it recompiles, "
            "run `import torch; torch._logging.set_logs(recompiles=True)` first.",
            share_of_run(analysis, again_s),
        )
    return Advice(f"{evidence}, with no recompiles. {WARM_UP}", share_of_run(analysis, spent_s))


def cpu_contention(analysis: Analysis) -> Advice | None:
    recording = analysis.recording
    ours_pct = analysis.summary["cpu_mean_pct"]
    waits_s = analysis.series("core_wait_s").values
    load = analysis.series("system_cpu_pct")
    if not len(waits_s) or not load or ours_pct is None:
        return None
    # Each reading is the mean since the one before, so this also holds across a gap in them.
    load_pct = np.average(load.values, weights=np.diff(load.t_s, prepend=0).clip(1e-9))
    waited_s = waits_s[-1] - waits_s[0]
    others = load_pct / 100 * recording.environment.get("cpu_cores", 0) - ours_pct / 100
    if waited_s < max(0.3 * recording.wall_s, 0.4) or load_pct < 85 or others < 0.4:
        return None
    return Advice(
        f"This run got {ours_pct:.0f}% of a core, and waited {show('_s', waited_s)} for one, while "
        f"other processes kept {others:.1f} cores busy. {_SEE_TOP}",
        waited_s / (waited_s + recording.wall_s * ours_pct / 100),  # Both add up all threads.
    )


def contention_first(analysis: Analysis, verdict: str) -> str:
    """Return a verdict on a model's speed, led by the other processes that slowed it, if any."""
    if not (contention := cpu_contention(analysis)):
        return verdict
    evidence = contention.message.removesuffix(_SEE_TOP).rstrip()  # The finding gives that advice.
    return (
        f"Other processes took the CPU. {evidence} Repeat the run without them before you trust "
        f"what follows. {verdict}"
    )


def gc_pause(analysis: Analysis) -> Advice | None:
    """Pauses while loading or compiling do not count, as those always make a lot of garbage."""
    recording = analysis.recording
    busy = analysis.tokens.busy
    excused = [*map(Interval.of, recording.events.get("compile", []))]
    excused += analysis.phases.get("load", [])
    pauses = [
        p for p in map(Interval.of, recording.events.get("gc", [])) if not _starts_in(p, excused)
    ]
    for counted_pauses, whole_s, share, what in (
        ([p for p in pauses if _starts_in(p, busy)], covered_s(busy), 0.1, "generation"),
        (pauses, recording.wall_s, 0.25, "run"),
    ):
        if (paused_s := covered_s(counted_pauses)) >= max(share * whole_s, 0.1):
            return Advice(
                f"Python's garbage collector stopped the {what} for {show('_s', paused_s)} of "
                f"{show('_s', whole_s)}, in {counted(len(counted_pauses), 'pause')}. Try "
                "`import gc; gc.collect(); gc.freeze()` once the model is loaded. Before you "
                "delete that model, run `import gc; gc.unfreeze()`, or it may never be freed.",
                share_of_run(analysis, paused_s),
            )
    return None


def _starts_in(pause: Interval, intervals: list[Interval]) -> bool:
    return any(each.start_s <= pause.start_s < each.end_s for each in intervals)


def launch_bound(analysis: Analysis) -> Advice | None:
    summary = analysis.summary
    if (busy_pct := summary["gpu_busy_pct"]) is not None:
        evidence = f"each step, which launches {summary['kernels_per_step']:,} kernels one by one"
    else:
        busy_pct = _use_while_decoding_pct(analysis)
        evidence = "the decoding time, by the driver's rough estimate (`--deep` measures it)"
    if busy_pct is None or busy_pct >= LAUNCH_BOUND_BELOW_PCT:
        return None
    message = f"The GPU waited for Python for {100 - busy_pct:.0f}% of {evidence}. {LAUNCH_REMEDY}"
    gain = (1 - busy_pct / 100) * share_in_phase(analysis, "decode")
    return Advice(with_tune_hint(analysis.recording, message), gain)


def _use_while_decoding_pct(analysis: Analysis) -> float | None:
    """Return the GPU's utilisation, if a long decode ran on one GPU and kept the CPU busy."""
    recording = analysis.recording
    devices = {recording.models[call.model].device or "" for call in recording.calls}
    if len(analysis.counted_gpus) != 1 or len(devices) != 1 or recording.events.get("compile"):
        return None
    (device,) = devices
    for row in analysis.phase_rows if device.startswith("cuda") and "," not in device else ():
        if row["name"] == "decode" and row["duration_s"] >= 2 and (row["cpu_mean_pct"] or 0) >= 80:
            # Utilisation lags and at first shows the idle time before the call, so check its end.
            ends_s = [each.end_s for each in analysis.tokens.busy if each.end_s - each.start_s >= 2]
            tails = [Interval(end_s - 0.25, end_s) for end_s in ends_s]
            known = [row["gpu_util_mean_pct"], tails and analysis.over(tails)["gpu_util_mean_pct"]]
            return max((use_pct for use_pct in known if isinstance(use_pct, float)), default=None)
    return None
