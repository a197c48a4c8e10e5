"""Metrics for each run of a benchmark. The run is the unit of all statistics."""

import bisect
import statistics
from collections.abc import Iterator

from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.metrics.peaks import kept_metrics
from llmprof_magic.analysis.metrics.tokens import Tokens
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.inference import Call, Counters, Passes
from llmprof_magic.data.metrics import TOKEN_KEYS, Metrics
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted, show

_HARDWARE_KEYS = ("cpu_s", "gpu_energy_j", "gpu_power_mean_w", "cpu_energy_j")
RUN_KEYS = ("start_s", "wall_s", *TOKEN_KEYS, *_HARDWARE_KEYS, *kept_metrics(None))
_UNSTEADY_PCT = 15  # Runs get a note if their interquartile range is more of their median.


def run_rows(analysis: Analysis) -> list[Metrics]:
    recording = analysis.recording
    runs = analysis.runs
    calls: list[list[Call]] = [[] for _ in range(len(runs) + 1)]  # One more for an unfinished run.
    passes: list[list[Passes]] = [[] for _ in calls]
    loads: list[list[Interval]] = [[] for _ in calls]
    for call in recording.calls:
        calls[analysis.run_at(call.start_s)].append(call)
    for span in recording.spans:
        if span.kind == "load":
            loads[analysis.run_at(span.start_s)].append(Interval.of(span))
    for each in recording.passes:
        for number, part in _split(analysis, each):
            passes[number].append(part)
    rows = []
    hardware = analysis.over_each([Interval(r.start_s, r.end_s, Counters(r.cpu_s)) for r in runs])
    for number, run in enumerate(runs):
        row: Metrics = dict.fromkeys(RUN_KEYS)
        row |= {key: hardware[number][key] for key in _HARDWARE_KEYS}
        if recording.traffic:
            row |= {key: analysis.summary[key] for key in TOKEN_KEYS}
        elif calls[number] or passes[number]:
            metrics = analysis.token_metrics(Tokens(calls[number], passes[number]))
            row |= {key: metrics.get(key) for key in TOKEN_KEYS}
        row["load_s"] = covered_s(loads[number]) or None
        rows.append(
            row | kept_metrics(run.kept) | {"start_s": run.start_s, "wall_s": run.duration_s}
        )
    return rows


def _split(analysis: Analysis, passes: Passes) -> Iterator[tuple[int, Passes]]:
    """Yield each run's number, with the passes that began in it."""
    runs = analysis.runs
    first = 0
    while first < len(passes.start_s):
        number = analysis.run_at(passes.start_s[first])
        end_s = runs[number].end_s if number < len(runs) else float("inf")
        rows = slice(first, bisect.bisect_left(passes.start_s, end_s - 1e-9, first + 1))
        yield number, passes.part(rows)
        first = rows.stop


def run_caveats(analysis: Analysis) -> Iterator[Note]:
    if analysis.warmup and analysis.warmup.runs:
        yield Note("cold_run", _cold_run(analysis, analysis.warmup))
    lengths_s = [run.duration_s for run in analysis.runs]
    if len(lengths_s) >= 4 and min(lengths_s) > 0:
        low, middle, high = statistics.quantiles(lengths_s, n=4, method="inclusive")
        if (spread_pct := 100 * (high - low) / middle) > _UNSTEADY_PCT:
            yield Note(
                "unsteady_runs",
                f"The runs are unsteady: the middle half spans {spread_pct:.0f}% of the median. "
                "Add warm-ups or repeats, and stop other work on this machine.",
            )


def _cold_run(analysis: Analysis, warmup: Analysis) -> str:
    cold = run_rows(warmup)[0]
    key, name = ("ttft_s", "TTFT ") if cold["ttft_s"] else ("run_wall_s", "")
    cold_s = cold["ttft_s"] or cold["wall_s"]
    warm_s = analysis.summary[key]
    times = f", {cold_s / warm_s:.1f} times the warm median" if cold_s and warm_s else ""
    return (
        f"Cold run: {name}{show(key, cold_s)}{times}. "
        f"The figures leave out {counted(len(warmup.runs), 'warm-up')}."
    )
