"""Whether the rows of a comparison are worse than its baseline."""

from collections.abc import Sequence
from typing import NamedTuple

from llmprof_magic.analysis.compare import noise
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.notes import comparison_notes
from llmprof_magic.analysis.compare.rows import EXACT_KEYS, RowAnalysis
from llmprof_magic.data.units import printable, show

_MISMATCHES = ("hardware_differs", "counts_differ", "references_differ")


class Outcome(NamedTuple):
    """Messages about regressions, and about what makes the check less certain."""

    regressions: list[str]
    doubts: list[str]


def check(analysis: ComparisonAnalysis, tolerance_pct: float, keys: Sequence[str]) -> Outcome:
    """Compare every row with the first. With no `keys`, use the metric, run time and memory."""
    outcome = Outcome([], [n.message for n in comparison_notes(analysis) if n.code in _MISMATCHES])
    baseline, *others = analysis.entries
    for entry in analysis.entries:
        name = printable(entry.label, 70)
        if not entry.measured:
            cause = entry.recording.error or entry.recording.status
            outcome.regressions.append(f"{name} has no figures ({cause.rstrip('.')}).")
        elif entry.failed or (
            entry is not baseline and analysis.eligibility.objection(entry) == "often failed"
        ):
            outcome.regressions.append(f"{name}: {entry.failed_share:.0%} of its requests failed.")
        elif not entry.has_finite_output:
            outcome.regressions.append(f"{name} is damaged (its probabilities are NaN).")
        elif analysis.is_damaged(entry):
            kl = show("kl_divergence", entry.metrics["kl_divergence"])
            outcome.regressions.append(f"{name} is damaged (a KL divergence of {kl}).")
        elif analysis.eligibility.objection(entry) == "unscored":
            outcome.doubts.append(f"The quality of {name} could not be measured.")
    usual = (analysis.metric, "run_wall_s", analysis.memory_key, "weights_bytes")
    compared = [entry for entry in others if not (entry.failed or baseline.failed)]
    for entry in compared:
        for key in dict.fromkeys(keys or usual):
            if all(each.has(key) and each.values(key) for each in (entry, baseline)):
                _check_figure(entry, baseline, key, tolerance_pct / 100, outcome)
            elif keys or key == analysis.metric:
                name = printable(entry.label, 70)
                outcome.doubts.append(f"{key} is not known for both {name} and the baseline.")
    few = [e for e in (baseline, *compared) if len(e.analysis.runs) < noise.MIN_SAMPLES]
    if compared and few and not set(keys or usual) <= set(EXACT_KEYS):
        fewest = min(len(entry.analysis.runs) for entry in few)
        # A load is one run, and cannot be repeated.
        remedy = "" if any(e.recording.traffic for e in few) else " Use `repeat=5` or more."
        outcome.doubts.append(
            f"There are too few runs to tell a small change from noise (one row has {fewest})."
            + remedy
        )
    return outcome


def _check_figure(
    entry: RowAnalysis, baseline: RowAnalysis, key: str, tolerance: float, outcome: Outcome
) -> None:
    ratio, loss = entry.ratio_to(baseline, key), baseline.gain_over(entry, key)
    assert ratio
    assert loss
    if entry.differs_in_runs(baseline, key):
        outcome.doubts.append(f"{key} is a total, and the rows differ in their number of runs.")
        return
    change = abs(ratio.value - 1)
    if loss.value <= 1 or change <= tolerance:
        return
    is_peak = key.endswith(("peak_bytes", "need_bytes"))
    if is_peak and not _really_grew(entry, baseline, key, tolerance):
        return
    ours, theirs = (show(key, each.metrics[key]) for each in (entry, baseline))
    finding = f"{printable(entry.label, 70)}: {key} is {change:.0%} worse ({theirs} to {ours})"
    if (loss.low or 0) > 1 or _few_runs_agree(entry, baseline, key, tolerance):
        outcome.regressions.append(f"{finding}.")
    elif loss.value < 1 + 2 * entry.process_noise(baseline, key):
        outcome.doubts.append(f"{finding}, but two processes may differ by about that much.")
    else:
        outcome.doubts.append(f"{finding}, but the runs are too few or too noisy to tell.")


def _few_runs_agree(entry: RowAnalysis, baseline: RowAnalysis, key: str, tolerance: float) -> bool:
    """Whether there are too few runs for an interval, but every one exceeds the tolerance."""
    low, high = sorted((each.values(key) for each in (entry, baseline)), key=min)
    margin = 1 + tolerance + entry.process_noise(baseline, key)
    return min(len(low), len(high)) < noise.MIN_SAMPLES and min(high) > margin * max(low)


def _really_grew(entry: RowAnalysis, baseline: RowAnalysis, key: str, tolerance: float) -> bool:
    peak = baseline.metrics[key] or 0
    grown = (entry.metrics[key] or 0) - peak
    if key == "ram_peak_bytes" and entry.has_same("process", baseline):
        # Memory that the process allocated between the two rows does not count as growth.
        ours, theirs = ((e.recording.warmup or e.recording).counters for e in (entry, baseline))
        grown -= max((ours.ram_start_bytes or 0) - (theirs.ram_start_bytes or 0), 0)
    return grown > max(tolerance * peak, noise.PEAK_BYTES)
