"""The report of a load test: the capacity, a line for each load, and latency against throughput."""

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from llmprof_magic.analysis.compare.capacities import Capacities
from llmprof_magic.analysis.compare.capacity import TARGET_PCT, LoadCurve, LoadPoint
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.notes import comparison_notes
from llmprof_magic.analysis.load.accounts import OUTCOMES
from llmprof_magic.analysis.metrics.tokens import tail_key
from llmprof_magic.data.metrics import heading_of, title_of
from llmprof_magic.data.units import printable, show
from llmprof_magic.render.reports.comparison import ComparisonReport
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import Axis, Box, Line, Plot, PlotGrid, Point, Text
from llmprof_magic.render.spec.report import Card, Cell, Table

_RATE = "requests_per_s"
_PER_TOKEN = ("gpu_energy_per_token_j", "cpu_energy_per_token_j", "cost_per_million_tokens")
_LINE_PX = 15
_LETTERS_ACROSS = 42  # How many fit in a plot that shares its row with another.


class CapacityReport(ComparisonReport):
    def __init__(self, analysis: ComparisonAnalysis, loads: Capacities) -> None:
        super().__init__(analysis)
        self._loads = loads
        self._slo = loads.leader.slo

    def card(self) -> Card:
        notes = comparison_notes(self._analysis)
        loads = self._loads.points
        # A load test overloads its server on purpose, and a note may already cover its cache.
        skipped = {"overloaded"} | ({"prefix_cached"} & {note.code for note in notes})
        seconds = sorted(point.tokens.traffic.duration_s for point in loads)
        lengths = " to ".join(dict.fromkeys(show("_s", each) for each in (seconds[0], seconds[-1])))
        caption = (
            f"Each load ran for {lengths}, with at most {loads[0].tokens.traffic.max_in_flight:,} "
            "in flight. Times run from the scheduled start, and are medians unless marked p95."
        )
        if self._loads.capacity:
            whose = "each one's" if len(self._loads.curves) > 1 else "the"
            caption += f" ★ is {whose} highest load at which {TARGET_PCT}% met the limits."
        headline = self._loads.sentence()
        return Card(
            title=printable(self._analysis.data.label, 120),
            kind="comparison",
            subtitle=self._subtitle(),
            headline=headline,
            table_above=self._table_of_loads(),
            findings=self._findings(skipped),
            notes_above=[caption],
            notes_below=[note.message for note in notes if note.message not in headline],
        )

    def _known(self, key: str) -> bool:
        return any(point[key] for point in self._loads.points)

    @property
    def _figures(self) -> list[str]:
        """The keys of the latencies to show. Those with a limit come first."""
        keys = dict.fromkeys([*self._slo, "latency_s", "ttft_s"])
        return [key for key in keys if self._known(key)][: max(len(self._slo), 2)]

    def _table_of_loads(self) -> Table | None:
        keys = [_RATE, "output_tokens_per_s"]
        for key in self._figures:
            keys += [key, tail_key(key, 95)]
        keys += ["failed_pct", *_PER_TOKEN, "goodput_per_s"]
        keys = [key for key in keys if self._known(key)]
        judged = [heading_of("slo_met_pct")] if self._slo else []
        rows = [
            [self._label(name, point), _accounts(point), *(self._attainment(point) for _ in judged)]
            + [_figure(point, key) for key in keys]
            for name, curve in self._loads.curves.items()
            for point in curve.points
        ]
        return Table.of(["Load", "Served", *judged, *map(heading_of, keys)], rows)

    def _label(self, group: str, point: LoadPoint) -> Cell:
        has_failed = point.entry.measured and point.entry.failed
        detail = "failed" if has_failed else "not delivered" * bool(point.difference)
        if (status := point.entry.recording.status) != "ok":
            detail = status
        load = point.tokens.traffic
        amount = f"{load.rate:g}/s" if load.rate else str(load)
        is_named = len(self._loads.curves) > 1
        return Cell(f"{printable(group, 60)}, {amount}" if is_named else amount, detail=detail)

    def _attainment(self, point: LoadPoint) -> Cell:
        low, high = point["slo_met_low_pct"], point["slo_met_high_pct"]
        detail = "" if low is None or high is None else f"{low:.0f} to {high:.0f}"
        return Cell(point.met, best=self._loads.is_a_capacity(point), detail=detail)

    def plots(self, points: int) -> PlotGrid:
        if not self._known(_RATE):
            return PlotGrid([])
        latencies = [self._latency_plot(key) for key in self._figures]
        return PlotGrid(spec.in_pairs(latencies) + spec.in_pairs([*self._per_token_plots()]))

    def _throughput_axis(self) -> Axis:
        most = max(point[_RATE] or 0 for point in self._loads.points)
        return Axis(0, 1.15 * most, "finished requests per second")

    def _colours(self, alone: str) -> list[tuple[str, LoadCurve, str]]:
        """Return each curve with its name and its colour. A single one needs no name."""
        if len(self._loads.curves) == 1:
            return [("", self._loads.leader, alone)]
        named = zip(self._loads.curves.items(), itertools.cycle(spec.PALETTE[:-1]))
        return [(printable(name, 40), curve, colour) for (name, curve), colour in named]

    def _add_curves(self, plot: Plot, key: str, size: float, alone: str) -> None:
        for name, curve, colour in self._colours(alone):
            dots = [
                Point(rate, value / size, colour, f"{point.tokens.traffic}: {show(key, value)}")
                for point in curve.points
                if (rate := point[_RATE]) and (value := point[key])
            ]
            if dots:
                xs, ys = np.array([(dot.x, dot.y) for dot in dots]).T
                dashes = spec.DASHES[1] if colour == spec.GREY else ()
                plot.lines.append(Line(xs, ys, colour, dashes))
            shown = [dot for dot in dots if dot.y <= plot.y.high]
            plot.points += shown
            if name and shown:  # A legend would list every dot too.
                last = shown[-1]
                side: Literal["left", "right"] = "left" if last.x > plot.x.high / 3 else "right"
                _add_name(plot, Text(last.x, last.y + 0.07 * plot.y.high, name, side))

    def _latency_plot(self, key: str) -> Plot:
        curves = self._loads.curves.values()
        limit = self._slo.get(key)
        x = self._throughput_axis()
        tail = tail_key(key, 95)
        values = [v for p in self._loads.points for v in (p[key], p[tail], limit) if v]
        # An overloaded row would flatten the others, so its line runs off the top.
        marked = [p for curve in curves for p in (curve.highest_passed, curve.knee) if p]
        usual = [v for point in marked for v in (point[key], point[tail], limit) if v]
        y, size = Axis.fitting(key, min(max(values), 3 * max(usual or values)))
        if len(curves) > 1:
            has_tails = all(point[tail] for point in self._loads.points if point[key])
            plot = Plot(f"{heading_of(key)}: {'p95' if has_tails else 'p50'}", x, y, 190)
            self._add_curves(plot, tail if has_tails else key, size, spec.BLUE)
        else:
            shown = "p95, and p50 dashed" if self._known(tail) else "p50"
            plot = Plot(f"{heading_of(key)}: {shown}", x, y, 190)
            self._add_curves(plot, key, size, spec.GREY)
            self._add_curves(plot, tail, size, spec.BLUE)
        if limit:
            plot.boxes.append(Box(0, x.high, limit / size, y.high, spec.RED, 0.1))
            plot.texts.append(Text(0, limit / size + 0.06 * y.high, "limit"))
        for name, curve, colour in self._colours(spec.GREEN):
            _mark(plot, curve.highest_passed, "" if name else "capacity", colour, 0.94)
            _mark(plot, None if name else curve.knee, "knee", spec.GREY, 0.83)
        return plot

    def _per_token_plots(self) -> Iterator[Plot]:
        for key in filter(self._known, _PER_TOKEN):
            y, size = Axis.fitting(key, max(point[key] or 0 for point in self._loads.points))
            plot = Plot(title_of(key), self._throughput_axis(), y, 130)
            self._add_curves(plot, key, size, spec.GREEN)
            yield plot


def _accounts(point: LoadPoint) -> Cell:
    accounts = point.entry.analysis.accounts
    assert accounts
    served = f"{accounts.counts['served']:,} of {accounts.due:,}"
    return Cell(served, detail=accounts.in_words(OUTCOMES[1:]))


def _figure(point: LoadPoint, key: str) -> Cell:
    text = show(key, point[key])
    in_chunks = any(call.in_chunks for call in point.entry.recording.calls)
    return Cell(text.replace("tok/s", "chunks/s") if in_chunks else text)


def _add_name(plot: Plot, name: Text) -> None:
    """Write a curve's name on the nearest line that no other name takes, above it if possible."""

    def edges(text: Text) -> tuple[float, float]:
        wide = plot.x.high * (len(text.text) + 1) / _LETTERS_ACROSS
        return (text.x - wide, text.x) if text.side == "left" else (text.x, text.x + wide)

    left, right = edges(name)
    taken = [text.y for text in plot.texts if edges(text)[0] < right and left < edges(text)[1]]
    line = plot.y.high * _LINE_PX / plot.height
    places = np.arange(line / 2, plot.y.high - line / 4, line / 4)
    free = [float(y) for y in places if all(abs(y - other) >= line for other in taken)]
    name.y = min(free, key=lambda y: (y < name.y - line / 4, abs(y - name.y)), default=name.y)
    plot.texts.append(name)


def _mark(plot: Plot, point: LoadPoint | None, name: str, colour: str, height: float) -> None:
    """Draw a vertical line at a load's throughput, with its name at a share of the height."""
    if point and (at := point[_RATE]):
        ends = np.array([plot.y.low, plot.y.high])
        plot.lines.append(Line(np.full(2, at), ends, colour, spec.LIMIT_DASHES))
        if name:
            side: Literal["left", "right"] = "left" if at > plot.x.high / 3 else "right"
            plot.texts.append(Text(at, height * plot.y.high, name, side))
