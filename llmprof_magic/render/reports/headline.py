"""The leading sentence of a run's card, while it runs and afterwards."""

import itertools
from collections.abc import Sequence

from llmprof_magic.analysis.findings import Finding
from llmprof_magic.analysis.functions.steps import largest_steps
from llmprof_magic.analysis.functions.tree import Functions
from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.lines import line_rows
from llmprof_magic.data.recording import Snapshot
from llmprof_magic.data.units import counted, listed, printable, show
from llmprof_magic.render.charts.load import traffic_in_words
from llmprof_magic.render.reports.processes import who_worked

# These findings matter more than which step or process took the time.
_URGENT = (
    "stale_memory",
    "near_memory_limit",
    "memory_leak",
    "overloaded",
    "kv_cache_full",
    "cpu_with_idle_gpu",
    "offloaded",
)
_PHASES = {
    "load": "loading the model",
    "prefill": "reading prompts (prefill)",
    "decode": "writing tokens (decode)",
}
_WAITING = "waiting for the first token"
_NOTABLE_SHARE = 0.05
_NEARLY_ALL = 0.85
_IDLE_BELOW_PCT = 5


def headline_of(analysis: Analysis, functions: Functions, found: Sequence[Finding]) -> str:
    """Return the one thing to know about a run. It may be the message of the first finding."""
    recording = analysis.recording
    advice = found[0].message if found else ""
    if found and (recording.out_of_memory or found[0].code in _URGENT):
        return advice
    steps = largest_steps(analysis, functions)
    if steps and _is_only_the_models_work(analysis):
        steps = _about_the_model(analysis)  # Its phases say more than the names of its functions.
    return (
        who_worked(recording)
        or steps
        or advice
        or load_in_words(analysis)
        or _about_the_model(analysis)
        or _about_the_code(analysis)
    )


def load_in_words(analysis: Analysis) -> str:
    traffic, accounts = analysis.recording.traffic, analysis.accounts
    if not (traffic and accounts):
        return ""
    outcomes = f" ({accounts.in_words()})" if accounts.due else ""
    return (
        f"{traffic_in_words(traffic)}: {counted(accounts.due, 'request')} due{outcomes}, "
        "each timed from its scheduled start."
    )


def _is_only_the_models_work(analysis: Analysis) -> bool:
    known_s = _in_any_s(*_phases(analysis).values(), _tracing(analysis))
    return known_s > _NEARLY_ALL * analysis.recording.wall_s


def _phases(analysis: Analysis) -> dict[str, Sequence[Interval]]:
    """Return each phase's intervals, by its description. A benchmark loads outside its runs."""
    names = _PHASES
    if any(call.origin != "process" for call in analysis.recording.calls):
        names = names | {"prefill": _WAITING}  # That includes a server's queue, and the network.
    phases: dict[str, Sequence[Interval]] = {
        names[name]: intervals
        for name, intervals in analysis.phases.items()
        if not (name == "load" and analysis.load)
    }
    if not phases.keys() - {_PHASES["load"]} and covered_s(analysis.tokens.busy):
        phases["running the model"] = analysis.tokens.busy
    return phases


def _tracing(analysis: Analysis) -> list[Interval]:
    """Return when the profiler was starting or reading a trace, which is not the user's code."""
    return [Interval.of(event) for event in analysis.recording.events.get("deep", ())]


def _in_any_s(*groups: Sequence[Interval]) -> float:
    return covered_s(itertools.chain(*groups))


def _about_the_model(analysis: Analysis) -> str:
    """Say how the time divides among the phases."""
    wall_s, phases = analysis.recording.wall_s, _phases(analysis)
    if not phases or not wall_s:
        return ""
    parts = {name: covered_s(intervals) for name, intervals in phases.items()}
    busy_s = _in_any_s(*phases.values())
    # Threads or processes may have been in different phases at once.
    if sum(parts.values()) - busy_s > 0.01 * wall_s:
        times = [f"{name} for {show('_s', each_s)}" for name, each_s in parts.items()]
        return f"Work overlapped in these {show('_s', wall_s)}: {listed(times)}."
    known_s = _in_any_s(*phases.values(), _tracing(analysis))
    rests = {"tracing with `--deep`": known_s - busy_s, "other code": wall_s - known_s}
    parts |= {name: each_s for name, each_s in rests.items() if each_s > _NOTABLE_SHARE * wall_s}
    (first, first_s), *others = sorted(parts.items(), key=lambda part: -part[1])
    rest = [f"{show('_pct', 100 * each_s / wall_s)} to {name}" for name, each_s in others]
    most = f"{show('_pct', min(100 * first_s / wall_s, 100))} of the time went to {first}"
    return f"{listed([most, *rest])}."


def _about_the_code(analysis: Analysis) -> str:
    summary = analysis.summary
    sentences = []
    lines = line_rows(analysis) if analysis.recording.visits else []
    spans = [row for row in analysis.recording.spans if row.kind == "user" and not row.pid]
    if len(lines) > 1:
        row = max(lines, key=lambda row: row["duration_s"])
        time = f"{show('_s', row['duration_s'])} ({row['share_pct'] or 0:.0f}%)"
        sentences.append(f"Line {row['line']} took the most time: {time}.")
    elif spans:
        span = max(spans, key=lambda span: span.duration_s)
        time = show("_s", span.duration_s)
        sentences.append(f"The longest span, “{printable(span.name, 60)}”, took {time}.")
    runs = len(analysis.runs)
    subject = f"The {runs:,} runs" if runs > 1 else "The run"
    verb = "took at least" if analysis.recording.status == "crashed" else "took"
    took = f"{subject} {verb} {show('_s', summary['wall_s'])}"
    if (cpu_pct := summary["cpu_mean_pct"]) is not None:
        busy = f"and kept {cpu_pct / 100:.2f} CPU cores busy on average"
        took += f", {busy if cpu_pct >= _IDLE_BELOW_PCT else 'with the CPU almost idle'}"
    return " ".join([*sentences, f"{took}."])


def live_headline(snapshot: Snapshot) -> str:
    """Say what a run is doing now."""
    recording, unfinished = snapshot
    if recording.traffic:
        ended = counted(len(recording.executions), "request")
        return f"Sending {traffic_in_words(recording.traffic)}. So far, {ended} ended."
    doing = "Running"
    if unfinished.calls:
        is_decoding = any(call.step_ends_s for call in unfinished.calls)
        doing = (_PHASES["decode"] if is_decoding else _WAITING).capitalize()
    elif any(span.kind == "load" for span in unfinished.spans):
        doing = _PHASES["load"].capitalize()
    places = [f"line {visit.line}" for visit in unfinished.visits[-1:]]
    spans = [span for span in unfinished.spans if span.kind == "user"]
    places += [f"the span “{printable(span.name, 60)}”" for span in spans[-1:]]
    where = "".join(f", in {place}" for place in places)
    return f"{doing}{where}. The tiles show the latest readings."
