"""Notes on why a comparison's rows may not be comparable."""

from collections.abc import Iterator, Sequence

from llmprof_magic.analysis.compare import noise
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.rows import EXACT_KEYS, PER_RUN_KEYS, TOTAL_KEYS, RowAnalysis
from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.notes.run import caveats
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import listed

_HARDWARE = {
    "host": "host",
    "cpu": "CPU",
    "cpu_limit_cores": "cores",
    "gpus": "GPUs",
    "device": "device",
    "torch_threads": "torch's threads",
}
_MAX_NAMED = 4
# Notes of single rows that do not matter to a comparison, or that it words differently.
_NOT_REPEATED = ("cold_run", "counted_in_chunks", "traced", "drawn_while_busy", "energy_rough")
# A search's notes on how much of a gain may be chance. None of an exact figure is.
_ON_CHANCE = ("confirmed", "unconfirmed")


def comparison_notes(analysis: ComparisonAnalysis) -> list[Note]:
    rows = analysis.measured
    is_exact = analysis.metric in EXACT_KEYS
    saved = [n for n in analysis.data.coded_notes if not (is_exact and n.code in _ON_CHANCE)]
    opening = [*saved, *_failures(analysis), *_hardware(rows)]
    if loads := analysis.loads:  # Its rows differ in their work on purpose.
        return [*opening, *loads.notes(), *_own_notes(analysis)]
    differences = [*_counts(rows), *_texts(rows), *_quality(analysis), *_statistics(analysis)]
    return [*opening, *differences, *_own_notes(analysis)]


def _few_of(words: Sequence[str]) -> str:
    """List the first few, and count the rest."""
    rest = [f"{len(words) - _MAX_NAMED} more"] if len(words) > _MAX_NAMED else []
    return listed([*(f"“{w}”" if "," in w else w for w in words[:_MAX_NAMED]), *rest])


def _failures(analysis: ComparisonAnalysis) -> Iterator[Note]:
    by_cause: dict[str, list[str]] = {}
    for entry in analysis.entries:
        if not entry.measured:
            cause = entry.recording.error or entry.recording.status
            by_cause.setdefault(cause, []).append(entry.label)
    for cause, labels in by_cause.items():
        yield Note("rows_failed", f"No figures for {_few_of(labels)}: {cause.rstrip('.')}.")
    unanswered = [entry.label for entry in analysis.entries if entry.measured and entry.failed]
    if analysis.loads and analysis.entries[0].measured:
        return  # The loads say what became of their requests.
    if unanswered:
        yield Note("rows_failed", f"Every request of {_few_of(unanswered)} failed.")
    if analysis.baseline and analysis.baseline is not analysis.entries[0]:
        message = f"The baseline is {analysis.baseline.label}, the first row with a figure."
        yield Note("baseline_moved", message)


def _hardware(rows: Sequence[RowAnalysis]) -> Iterator[Note]:
    parts = []
    for key, name in _HARDWARE.items():
        if key == "torch_threads" and any("variant" in entry.row.variables for entry in rows):
            continue  # A variant sets them on purpose.
        found = [entry.recording.environment.get(key) for entry in rows]
        texts = [" + ".join(map(str, v)) or "none" if isinstance(v, list) else v for v in found]
        if len(values := list(dict.fromkeys(str(v) for v in texts if v is not None))) > 1:
            parts.append(f"{name} ({_few_of(values)})")
    if parts:
        yield Note("hardware_differs", f"Rows differ in hardware: {'; '.join(parts)}.")


def _counts(rows: Sequence[RowAnalysis]) -> Iterator[Note]:
    parts = []
    for key, per, name in (
        ("prompt_tokens", "requests", "prompt tokens per request"),
        ("output_tokens", "requests", "output tokens per request"),
        ("requests", "runs", "requests per run"),
        ("forward_calls", "runs", "forward passes per run"),
    ):
        means = [
            count / among
            for entry in rows
            if (count := entry.metrics[key]) and (among := entry.metrics[per])
        ]
        if means and max(means) > 1.001 * min(means):
            parts.append(f"{round(min(means), 1):,.12g} to {round(max(means), 1):,.12g} {name}")
    if any(c.in_chunks for e in rows for c in e.recording.calls):
        yield Note(
            "counted_in_chunks", "Some rows count chunks, which may hold more than one token."
        )
    if parts:
        yield Note("counts_differ", f"Rows differ in token counts: {listed(parts)}.")


def _texts(rows: Sequence[RowAnalysis]) -> Iterator[Note]:
    """Compare the rows' first runs, up to the length of the shortest output."""
    outputs = {
        entry.label: [
            tuple(request.token_ids)
            for call in entry.recording.calls
            if entry.analysis.run_at(call.start_s) == 0
            for request in call.requests
            if request.token_ids
        ]
        for entry in rows
    }
    length = min((len(ids) for each in outputs.values() for ids in each), default=0)
    starts = {label: {ids[:length] for ids in each} for label, each in outputs.items() if each}
    if starts:
        (first, theirs), *others = starts.items()
        # A larger batch may hold more prompts, and so more texts.
        if odd := [label for label, own in others if not (own <= theirs or theirs <= own)]:
            yield Note(
                "outputs_differ",
                f"Rows differ in generated tokens: {_few_of(odd)} did not write what "
                f"{_few_of([first])} did.",
            )


def _quality(analysis: ComparisonAnalysis) -> Iterator[Note]:
    by_cause: dict[str, list[str]] = {}
    for entry in analysis.measured:
        if (quality := entry.row.quality) and quality.failure:
            by_cause.setdefault(quality.failure, []).append(entry.label)
    for cause, labels in by_cause.items():
        yield Note("no_quality", f"Quality figures are missing for {_few_of(labels)}: {cause}")
    eligibility = analysis.eligibility
    if odd := [e.label for e in analysis.measured if eligibility.references.is_other(e)]:
        yield Note(
            "references_differ",
            f"The quality of {_few_of(odd)} was measured against another reference than that of "
            "the model's other rows, so it cannot be compared. Score all the rows in one call of "
            "compare_models.",
        )
    if odd := [e.label for e in analysis.measured if eligibility.objection(e) == "other text"]:
        yield Note(
            "texts_differ",
            f"The bits per byte of {_few_of(odd)} are not known to be of the same text as the "
            "others, so they cannot be compared. Score all the rows in one call of compare_models.",
        )


def _own_notes(analysis: ComparisonAnalysis) -> Iterator[Note]:
    """Yield each kind of note that the rows have once, with the text of the first such row."""
    by_kind: dict[tuple[str, str], dict[str, str]] = {}
    rows = [entry for entry in analysis.entries if entry.measured]
    for entry in rows:
        for code, message in caveats(entry.analysis):
            if code not in _NOT_REPEATED and message not in analysis.data.notes:
                # These two codes cover unrelated notes.
                kind = code, message if code in ("other", "fault") else ""
                by_kind.setdefault(kind, {}).setdefault(entry.label, message)
    for (code, _), messages in by_kind.items():
        (first, message), *others = messages.items()
        if len(set(messages.values())) > 1:
            yield Note(code, f"{first}: {message} Likewise {_few_of([k for k, _ in others])}.")
        elif len(messages) == len(rows):
            yield Note(code, message)
        else:
            yield Note(code, f"{_few_of(list(messages))}: {message}")


def _intervals(analysis: ComparisonAnalysis) -> Iterator[Note]:
    """Say why the ratios have no interval, or why theirs are wide."""
    metric = analysis.metric
    rows = analysis.measured
    single = [entry for entry in rows if len(entry.values(metric)) == 1]
    if metric not in PER_RUN_KEYS:
        title = analysis.metrics[metric].title
        yield Note("no_ratio_low", f"{title} is one figure for all runs, so it has no interval.")
    elif metric in TOTAL_KEYS and len({entry.metrics["runs"] for entry in rows}) > 1:
        message = f"{metric} has no interval: it is a total, and the numbers of runs differ."
        yield Note("no_ratio_low", message)
    elif single:
        remedy = "Use `--repeat 5` or more (`repeat=5` in a call)."
        if any(entry.recording.traffic for entry in single):  # A load cannot be repeated.
            remedy = "A longer `--duration` makes a load's figures steadier."
        which = "" if len(single) == len(rows) else f" ({_few_of([e.label for e in single])})"
        message = f"A single run{which} has no interval, so a difference may be chance. {remedy}"
        yield Note("single_run", message)
    elif (first := analysis.baseline) and any(e.process_noise(first, metric) for e in rows[1:]):
        yield Note(
            "process_noise",
            f"Intervals are widened by {noise.BETWEEN_PROCESSES:.0%}, since identical processes "
            "can differ by that much. To measure the difference instead, pass `processes=3` to "
            "`llmprof_magic.compare_models`.",
        )


def _statistics(analysis: ComparisonAnalysis) -> Iterator[Note]:
    metric = analysis.metric
    rows = analysis.measured
    if lacking := [entry.label for entry in rows if not entry.has(metric)]:
        yield Note("metric_missing", f"{_few_of(lacking)} did not measure {metric} in every run.")
    if len(rows) < 2:
        return
    if metric not in EXACT_KEYS:
        yield from _intervals(analysis)
    # A model's batch sizes run from the smallest up, so no peak includes an earlier one.
    here = [
        e.recording for e in rows if not (e.recording.load or children_did_the_work(e.recording))
    ]
    processes = [recording.environment.get("process") for recording in here]
    if any(process and processes.count(process) > 1 for process in processes):
        yield Note(
            "shared_process",
            "Rows ran in one process, so each one's memory includes what the others left there.",
        )
