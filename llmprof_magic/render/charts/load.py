"""What a run under load adds to its card: percentiles, requests in flight, and a waterfall."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from llmprof_magic.analysis.load.slo import limits_in_words
from llmprof_magic.analysis.metrics.throughput import Steps, Throughput
from llmprof_magic.analysis.metrics.tokens import FEWEST, tail_key
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.inference import Call
from llmprof_magic.data.load import SLO_KEYS, Execution, Traffic
from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.recording import Measurements
from llmprof_magic.data.units import request_rate, show
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import Axis, Box, Line, Plot
from llmprof_magic.render.spec.report import Tile

_MAX_ROWS = 40
_COLOURS = {
    "waiting": spec.GREY,
    "prefill": spec.PHASE_COLOURS["prefill"],
    "queue and prefill": spec.PHASE_COLOURS["prefill"],
    "decode": spec.PHASE_COLOURS["decode"],
    "other work": spec.GREEN,
    "failed": spec.PURPLE,
}


def traffic_in_words(traffic: Traffic) -> str:
    cap = f", at most {traffic.max_in_flight:,} in flight" if traffic.rate else ""
    return f"{traffic} for {show('_s', traffic.duration_s)}{cap}"


def tail_tiles(analysis: Analysis) -> dict[str, Tile]:
    """Return a tile for each latency, by its key: the p95, with the p50 and the p99 below."""
    tiles = {}
    for key in SLO_KEYS:
        values = {share: analysis.summary[tail_key(key, share)] for share in FEWEST}
        if known := {share: show(key, value) for share, value in values.items() if value}:
            lead = 95 if 95 in known else 50
            others = [f"p{share} {text}" for share, text in known.items() if share != lead]
            detail = " · ".join(others) or "median; no p95"
            tiles[key] = Tile(title_of(tail_key(key, lead)), known[lead], detail)
    return tiles


def slo_tiles(analysis: Analysis) -> dict[str, Tile]:
    summary = analysis.summary
    if (share := summary["slo_met_pct"]) is None:
        return {}
    interval = f"95% interval {summary['slo_met_low_pct']:.0f} to {summary['slo_met_high_pct']:.0f}"
    goodput = show("goodput_per_s", summary["goodput_per_s"])
    figures = {
        "slo_met_pct": (f"{math.floor(10 * share) / 10:g}%", interval),
        "goodput_per_s": (goodput, f"of {request_rate(summary['requests_per_s'] or 0)}"),
    }
    return {key: Tile(title_of(key), *texts) for key, texts in figures.items()}


def limits_of(analysis: Analysis) -> list[str]:
    """Return a line on the limits, if there are any."""
    slo = analysis.recording.slo
    return [f"The limits are {limits_in_words(slo)}."] if slo else []


class TrafficPanels:
    """The panels of a growing load. An update reads only what is new."""

    def __init__(self, slices: int) -> None:
        self._sent = Throughput(slices)
        self._held = Throughput(slices)
        self._stride = 1  # The waterfall shows every nth request.
        self._shown: dict[int, Execution] = {}
        self._calls: dict[int, list[Call]] = {}

    def add(self, new: Measurements, end_s: float) -> None:
        self._sent.add([_intervals(new.executions, sent=True)], end_s)
        self._held.add([_intervals(new.executions, sent=False)], end_s)
        self._shown |= {each.number: each for each in new.executions if self._shows(each.number)}
        for call in new.calls:
            if call.execution is not None and self._shows(call.execution):
                self._calls.setdefault(call.execution, []).append(call)

    def _shows(self, number: int) -> bool:
        return number % self._stride == 0

    def in_flight(self, unfinished: Measurements, end_s: float) -> list[Line]:
        """Return the mean numbers of requests in flight, and of those due but not yet sent."""
        lines = []
        for sent, slices in ((True, self._sent), (False, self._held)):
            curve = slices.curve(end_s, [_intervals(unfinished.executions, sent=sent)])
            if curve and sent:
                lines.append(Line(*curve, spec.RED, label="in flight"))
            elif curve and curve[1].max() >= 2:
                lines.append(Line(*curve, spec.GREY, (2, 2), "due, but not sent"))
        return lines

    def waterfall(self, unfinished: Measurements) -> Iterator[Plot]:
        executions = [*self._shown.values(), *unfinished.executions]
        while len(executions := [e for e in executions if self._shows(e.number)]) > _MAX_ROWS:
            self._stride *= 2
        self._shown = {n: each for n, each in self._shown.items() if self._shows(n)}
        self._calls = {n: each for n, each in self._calls.items() if self._shows(n)}
        if not executions:
            return
        title = "Requests" + (f" (one in {self._stride:,})" if self._stride > 1 else "")
        rows = Axis(0, max(len(executions), 12), visible=False)
        plot = Plot(title, Axis(0, 1), rows, 130, key="waterfall", legend=True)
        for row, each in enumerate(sorted(executions, key=lambda each: each.number)):
            running = [call for call in unfinished.calls if call.execution == each.number]
            top = rows.high - row
            for name, start_s, end_s in _stages(each, self._calls.get(each.number, []) + running):
                label = f"request {each.number}, {name}: {show('_s', end_s - start_s)}"
                plot.boxes.append(Box(start_s, end_s, top - 0.9, top, _COLOURS[name], 0.85, label))
                plot.swatches[name] = _COLOURS[name]
        plot.swatches = {name: _COLOURS[name] for name in _COLOURS if name in plot.swatches}
        yield plot


def _intervals(executions: Sequence[Execution], *, sent: bool) -> Steps:
    """Return each execution's interval after it was sent or, unless `sent`, before.

    Its weight is its length, so the rate in a slice of time is the mean number of executions.
    """
    edges = [
        (e.start_s, e.end_s if e.delay_s is None else e.start_s + e.delay_s, e.end_s)
        for e in executions
    ]
    due_s, sent_s, end_s = np.array(edges).reshape(-1, 3).T
    first_s, last_s = (sent_s, end_s) if sent else (due_s, sent_s)
    return first_s, last_s, (last_s - first_s).clip(0)


def _stages(execution: Execution, calls: Sequence[Call]) -> Iterator[tuple[str, float, float]]:
    """Yield an execution's consecutive stages. Where calls overlap, the earlier one is shown."""
    ends = [("waiting", execution.start_s + (execution.delay_s or 0))]
    if execution.delay_s is None:
        ends = [("waiting", execution.end_s)]
    for call in sorted(calls, key=lambda call: call.start_s):
        first = "prefill" if call.origin == "process" else "queue and prefill"
        if call.streamed:
            ends += [("other work", call.start_s)]
            ends += [(first, call.start_s + (call.step_ends_s or [call.duration_s])[0])]
            ends += [("decode", call.end_s)]
    ends.append(("other work", execution.end_s))
    if execution.status not in ("ok", "running", "interrupted"):
        ends = [ends[0], ("failed", execution.end_s)]
    edges_s = itertools.accumulate((s for _, s in ends), max, initial=execution.start_s)
    for (name, _), (start_s, end_s) in zip(ends, itertools.pairwise(edges_s), strict=True):
        if end_s - start_s > 0.01 * execution.duration_s:
            yield name, start_s, end_s
