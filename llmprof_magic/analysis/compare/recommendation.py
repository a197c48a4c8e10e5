"""The sentences that say which row a comparison's decision picks, and why."""

from llmprof_magic.analysis.compare import noise
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.eligibility import TOLERATED_FAILURES
from llmprof_magic.analysis.compare.rows import EXACT_KEYS, TOTAL_KEYS, Evidence, RowAnalysis
from llmprof_magic.data.metrics import METRICS, heading_of
from llmprof_magic.data.units import printable, show, times

_WORK = {
    "output_tokens": "output tokens",
    "requests": "requests",
    "prompt_tokens": "prompt tokens",
    "forward_calls": "forward passes",
}
# Figures that any row can improve by doing less.
_GROW_WITH_WORK = ("run_wall_s", "latency_s", *TOTAL_KEYS)


def headline(analysis: ComparisonAnalysis) -> str:
    if loads := analysis.loads:
        return loads.sentence()
    if not analysis.measured:
        return "No row succeeded, so there is nothing to pick."
    if analysis.baseline is None:
        return f"No row measured {analysis.metric}."
    best = analysis.decision.best
    if best is None:
        return f"No row can be picked. {_why_not_first(analysis)}"
    if len(analysis.entries) == 1 and not analysis.data.tuning:
        return ""
    sentences = [
        _why_keep(analysis, best) if best is analysis.baseline else _why_pick(analysis, best),
        _why_not_first(analysis),
        _unproven_lead(analysis, best),
        _failure_warning(best),
        _slowdown_warning(analysis, best),
        _work_warning(analysis, best),
        _control_warning(analysis),
        _quality_warning(analysis, best),
    ]
    return " ".join(filter(None, sentences))


def _name(entry: RowAnalysis) -> str:
    return f"“{printable(entry.label, 70)}”"


def _figure(analysis: ComparisonAnalysis, entry: RowAnalysis) -> str:
    return show(analysis.metric, entry.metrics[analysis.metric])


def _opening(analysis: ComparisonAnalysis, best: RowAnalysis, evidence: Evidence | None) -> str:
    """Return the picked row's figure. A lead that was measured only once is called that first."""
    title = analysis.metrics[analysis.metric].title
    if analysis.metric in METRICS:  # “Its TPOT” reads better than “its per token (TPOT)”.
        title = heading_of(analysis.metric)
    title = title if title[1:2].isupper() else title[0].lower() + title[1:]
    verb = "take" if analysis.metric == "weights_bytes" else "is"
    figure = f"{title} {verb} {_figure(analysis, best)}"
    if evidence not in ("single run", "single reading"):
        return f"its {figure}"
    lead = "was faster" if analysis.metric.endswith("_s") else "did better"
    return f"it {lead} in a {evidence}. Its {figure}"


def _why_keep(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    decision = analysis.decision
    figure = _opening(analysis, best, None)
    if analysis.data.tuning:
        measurably = "" if analysis.metric in EXACT_KEYS else " measurably"
        return f"Nothing helped{measurably}, so keep {_name(best)}: {figure}."
    ranked = analysis.ranked(analysis.eligible, analysis.metric)
    others = [decision.verdict(entry) for entry in ranked if entry is not best]
    if not others:
        return f"Keep {_name(best)}: {figure}."
    rest = "no other row" if len(ranked) == len(analysis.measured) else "no other eligible row"
    if any(verdict.word != "worse" for verdict in others):
        shown = "" if analysis.metric in EXACT_KEYS else "shown to be "
        return f"Keep {_name(best)}: {figure}, and {rest} is {shown}better."
    if once := next((verdict for verdict in others if verdict.is_from_one_measurement), None):
        return f"Keep {_name(best)}: {_opening(analysis, best, once.evidence)}."
    return f"Keep {_name(best)}: {figure}, and {rest} does as well."


def _why_pick(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    baseline, decision = analysis.baseline, analysis.decision
    assert baseline
    verdict = decision.verdict(best)
    rival = next((entry for entry in decision.contenders if entry not in (best, baseline)), None)
    lead = best.lead_over(rival, analysis.metric) if rival else None
    opening = _opening(analysis, best, verdict.evidence or lead)
    sentence = f"Pick {_name(best)}: {opening}, {_against_baseline(analysis, best, baseline)}"
    quality = best.row.quality
    if quality and not quality.is_reference:
        agreement = show("_pct", quality.top1_agreement_pct)
        sentence += f", and it keeps the model's quality (top-1 agreement {agreement})"
    if (tokens := analysis.break_even_tokens(best)) and tokens >= 100:
        extra = show("_s", (best.row.setup_s or 0) - (baseline.row.setup_s or 0))
        sentence += f". Its extra set-up ({extra}) is repaid after {tokens:,} tokens"
    if rival and not lead and analysis.metric in EXACT_KEYS:
        sentence += f". {_name(rival)} ties with it"
    elif rival and not (lead or analysis.data.tuning or _unproven_lead(analysis, best)):
        sentence += f". {_name(rival)} is not measurably worse"
    return f"{sentence}."


def _against_baseline(
    analysis: ComparisonAnalysis, best: RowAnalysis, baseline: RowAnalysis
) -> str:
    key = analysis.metric
    if (ratio := analysis.ratio(best)) is None:  # One of the two figures is zero.
        return f"against the baseline's {_figure(analysis, baseline)}"
    change = (best.metrics[key] or 0) - (baseline.metrics[key] or 0)
    if change and times(ratio.value) == times(1):  # The rounded ratio would hide the difference.
        share = f"{100 * abs(ratio.value - 1):.1g}%"
        amount = show(key, abs(change)) if key in EXACT_KEYS else share
        return f"{amount} {'more' if change > 0 else 'less'} than the baseline's"
    return f"{times(ratio.value)} times the baseline's"


def _why_not_first(analysis: ComparisonAnalysis) -> str:
    """Say why the row with the best figure cannot be picked, and likewise the baseline."""
    first = analysis.ranked(analysis.measured, analysis.metric)[0]
    baseline, best = analysis.baseline, analysis.decision.best
    assert baseline
    sentences = []
    if fault := _fault(analysis, first):
        sentences.append(f"{_name(first)} reaches {_figure(analysis, first)}, but {fault}.")
    is_overtaken = bool(sentences and best and best.beats(baseline, analysis.metric))
    if baseline is not first and not is_overtaken and (fault := _fault(analysis, baseline)):
        sentences.append(f"The baseline reaches {_figure(analysis, baseline)}, but {fault}.")
    return " ".join(sentences)


def _unproven_lead(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    """Name a row whose figure is well ahead of the picked one's, although that proves nothing."""
    first = analysis.decision.contenders[0]
    gain = first.gain_over(best, analysis.metric)
    if first is best or not gain or gain.value <= 1 + noise.WITHOUT_INTERVAL:
        return ""
    doubt = "that may be chance"
    if first.differs_in_runs(best, analysis.metric):
        doubt = "that is its total over a different number of runs"
    elif gain.low is not None:
        doubt = "the runs are too few or too noisy to rely on that"
    return f"{_name(first)} reaches {_figure(analysis, first)}, but {doubt}."


def _fault(analysis: ComparisonAnalysis, entry: RowAnalysis) -> str:
    predicts_best = analysis.eligibility.predicts_best
    match analysis.decision.objection(entry):
        case "damaged" if not entry.has_finite_output:
            return "is damaged: its probabilities are NaN"
        case "damaged":
            kl = show("kl_divergence", entry.metrics["kl_divergence"])
            return f"is damaged: its KL divergence is {kl}, above max_kl={analysis.data.max_kl:g}"
        case "often failed":
            return f"{entry.failed_share:.0%} of its requests failed"
        case "too large":
            memory = show(analysis.memory_key, entry.metrics[analysis.memory_key])
            return f"is over the memory limit, at {memory}"
        case "lower quality" if predicts_best:
            pair = (entry, predicts_best)
            ours, least = (show("bits_per_byte", each.metrics["bits_per_byte"]) for each in pair)
            return f"predicts text worse: {ours} bits per byte, against {least}"
        case "unscored":
            return "its quality could not be measured"
        case "other reference":
            return "its quality was measured against another reference"
        case "other text":
            return "its quality was measured on another text"
        case "unconfirmed":
            return "the search did not confirm that"
    return ""


def _failure_warning(best: RowAnalysis) -> str:
    """Say that the picked row failed often too. That rules a row out only if another fails less."""
    if best.failed_share <= TOLERATED_FAILURES:
        return ""
    return f"{best.failed_share:.0%} of the requests of {_name(best)} failed."


def _slowdown_warning(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    """Name a row whose runs became longer in a way that the metric does not show."""
    baseline = analysis.baseline
    assert baseline
    # The run time has a say in the verdicts only under the default metric.
    for entry in [best] if analysis.data.metric else [best, *analysis.eligible]:
        is_hidden = entry.has(analysis.metric) and not baseline.beats(entry, analysis.metric)
        if is_hidden and (slowdown := analysis.decision.slowdown(entry)):
            return f"A run of {_name(entry)} takes {times(slowdown)} times as long."
    return ""


def _work_warning(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    """Say that the picked row did less than the baseline, or than the next best if it is that."""
    others = [e for e in (analysis.baseline, *analysis.decision.contenders) if e and e is not best]
    if not others or analysis.metric not in _GROW_WITH_WORK:
        return ""
    ours, theirs = best.work(), others[0].work()
    for key, noun in _WORK.items():
        if (1 + noise.WITHOUT_INTERVAL) * ours[key] < theirs[key]:
            few, many = (f"{round(work[key], 1):,.12g}" for work in (ours, theirs))
            return (
                f"{_name(best)} also did less work than {_name(others[0])}: {few} {noun} in a "
                f"run, against {many}."
            )
    return ""


def _control_warning(analysis: ComparisonAnalysis) -> str:
    """Name two rows with the same settings that differ, since that shows how noisy the rest are."""
    firsts: dict[tuple[str, object], RowAnalysis] = {}
    for entry in analysis.ranked(analysis.measured, analysis.metric):
        if key := entry.row.twin_key:
            first = firsts.setdefault((key, entry.recording.environment.get("host")), entry)
            gain = first.gain_over(entry, analysis.metric)
            if gain and first.beats(entry, analysis.metric):
                return (
                    f"{_name(first)} and {_name(entry)} have the same settings and still differ "
                    f"by {gain.value - 1:.0%}, so a difference of that size can be noise."
                )
    return ""


def _quality_warning(analysis: ComparisonAnalysis, best: RowAnalysis) -> str:
    baseline = analysis.baseline
    if baseline is None or not best.recording.calls:
        return ""
    if best.row.quality:
        rivals = analysis.decision.contenders if best is baseline else [baseline]
        rival = next((entry for entry in rivals if entry.model != best.model), None)
        if rival and not (best.has("bits_per_byte") and rival.has("bits_per_byte")):
            return (
                f"{_name(best)} and {_name(rival)} are different models with no score in common, "
                "so their quality may differ."
            )
        return ""
    changed = best.recording.models != baseline.recording.models
    if not changed and best.metrics["weights_bytes"] == baseline.metrics["weights_bytes"]:
        return ""
    return (
        "The model differs, and its quality was not checked. To check it, pass `quality=True` to "
        "`llmprof_magic.compare_models`."
    )
