"""A comparison's charts. A row has the same colour and number in all of them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis, pareto_front
from llmprof_magic.analysis.compare.rows import EXACT_KEYS, RowAnalysis
from llmprof_magic.analysis.compare.statistics import Estimate
from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.metrics.intervals import Interval, covered_s
from llmprof_magic.analysis.metrics.throughput import input_steps, output_steps
from llmprof_magic.data.metrics import Metric, title_of
from llmprof_magic.data.units import counted, printable, scale_for, show
from llmprof_magic.render.charts.curves import Curve, Curves, downsample
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import Axis, Box, Line, Plot, PlotGrid, Point, Text

_MAX_ROWS = 16
_MIN_KL = 1e-4  # Smaller values are rounding error, and a logarithmic axis has no zero.


class _Row(NamedTuple):
    number: int
    entry: RowAnalysis
    objection: str | None
    """Why the decision rules it out."""
    is_picked: bool

    @property
    def colour(self) -> str:
        return spec.style_of(self.number - 1)[0]

    @property
    def name(self) -> str:
        remark = "picked" if self.is_picked else self.objection
        return f"{self.number}  {printable(self.entry.label, 80)}" + f" ({remark})" * bool(remark)


def plots_of(analysis: ComparisonAnalysis, points: int) -> PlotGrid:
    best = analysis.decision.best if len(analysis.entries) > 1 else None
    rows = [
        _Row(number, entry, analysis.decision.objection(entry), entry is best)
        for number, entry in enumerate(analysis.entries, 1)
        if not entry.failed
    ]
    caption = f"The charts show the first {_MAX_ROWS} rows." if len(rows) > _MAX_ROWS else ""
    if picked := [row for row in rows[_MAX_ROWS:] if row.is_picked]:
        caption = f"The charts show the first {_MAX_ROWS - 1} rows, and the one that is picked."
    rows = rows[: _MAX_ROWS - len(picked)] + picked
    fronts = list(_fronts(analysis, rows))
    grid = [list(_bars(analysis.metrics[analysis.metric], rows))]
    if quality := list(_quality(analysis, rows)):
        # To choose between models, quality matters more than curves over time.
        grid += spec.in_pairs([*quality, *fronts[-1:]])
    else:
        grid += [fronts, *spec.in_pairs(list(_overlays(rows, points)))]
    return PlotGrid([plots for plots in grid if plots], caption=caption)


def _bars(metric: Metric, rows: Sequence[_Row]) -> Iterator[Plot]:
    key = metric.key
    runs = [
        (row, row.entry.estimate(key) or Estimate(row.entry.metrics[key] or 0))
        for row in rows
        if row.entry.has(key)
    ]
    means = [estimate for _, estimate in runs]
    if (longest := max((mean.value for mean in means), default=0)) <= 0:
        return
    size, unit = scale_for(key, longest)
    # Two runs give an enormous interval, which must not squash the bars.
    end = 1.05 * min(max(mean.high or mean.value for mean in means), 2 * longest) / size
    basis = ", with 95% intervals" if any(mean.low for mean in means) else ""
    if key not in EXACT_KEYS and all(len(row.entry.analysis.runs) == 1 for row, _ in runs):
        basis = ", from a single run"
    title = f"{metric.title}{basis} ({metric.better} is better)"
    rows_axis = Axis(-len(runs), 0, visible=False)
    plot = Plot(title, Axis(0, end, unit.strip()), rows_axis, 36 * len(runs))
    for place, (row, (value, low, high)) in enumerate(runs):
        tip = f"{row.name}: {show(key, value)} over {counted(len(row.entry.analysis.runs), 'run')}"
        y = -place - 0.72
        if low and high:
            tip += f", {show(key, low)} to {show(key, high)}"
            whisker_ys = y + 0.13 * np.array([-1, 1, 0, 0, 1, -1])
            plot.lines.append(Line(np.repeat([low, high], 3) / size, whisker_ys, "#777777"))
        alpha = 0.2 if row.objection else 0.6
        plot.boxes.append(Box(0, max(value, 0) / size, y - 0.2, y + 0.2, row.colour, alpha, tip))
        plot.texts.append(Text(0, y + 0.44, row.name))
    yield plot


def _fronts(analysis: ComparisonAnalysis, rows: Sequence[_Row]) -> Iterator[Plot]:
    """Yield the Pareto fronts of throughput against latency, and against memory."""
    if analysis.has_tokens:
        gains = [row.entry.metrics["output_tokens_per_s"] for row in rows]
        unit, costs = "tok/s", ["latency_s"]
    elif analysis.all_have("forward_latency_s"):
        gains = [_reading_rate(row.entry) for row in rows]
        unit, costs = "tokens read per second", ["forward_latency_s"]
    else:
        gains = [(wall_s := row.entry.metrics["run_wall_s"]) and 1 / wall_s for row in rows]
        unit, costs = "runs per second", []
    for key in (*costs, analysis.memory_key):
        known = [
            (row, cost, gain)
            for row, gain in zip(rows, gains, strict=True)
            if gain and (cost := row.entry.metrics[key])
        ]
        if len(known) > 1:
            yield _front(known, key, unit)


def _quality(analysis: ComparisonAnalysis, rows: Sequence[_Row]) -> Iterator[Plot]:
    """Yield speed against quality: of variants by KL divergence, and of models by bits per byte."""
    groups = [
        known
        for known in _scored_alike(rows, "kl_divergence", analysis.eligibility.references.key)
        if any((quality := row.entry.row.quality) and not quality.is_reference for row, *_ in known)
    ]
    for known in groups:
        plot = _kl_plot(known, analysis.data.max_kl)
        if len(groups) > 1 and (model := known[0][0].entry.model):
            plot.title = f"Quality of {printable(model.rpartition('/')[2], 40)}"
        yield plot
    for known in _scored_alike(rows, "bits_per_byte", lambda entry: entry.scored_text):
        if len({row.entry.model for row, *_ in known}) > 1:
            yield _front(known, "bits_per_byte")


def _scored_alike(
    rows: Sequence[_Row], key: str, basis: Callable[[RowAnalysis], Hashable]
) -> list[list[tuple[_Row, float, float]]]:
    """Return the rows with their scores and speeds, in groups whose scores can be compared."""
    groups: dict[Hashable, list[tuple[_Row, float, float]]] = {}
    for row in rows:
        loss, speed = row.entry.metrics[key], row.entry.metrics["output_tokens_per_s"]
        if loss is not None and speed and row.entry.has_finite_output:
            groups.setdefault(basis(row.entry), []).append((row, loss, speed))
    return [group for group in groups.values() if len(group) > 1]


def _kl_plot(known: Sequence[tuple[_Row, float, float]], max_kl: float) -> Plot:
    bound = max(max_kl, 2 * _MIN_KL)
    fastest = max(speed for *_, speed in known)
    worst = max(bound, *(kl for _, kl, _ in known))
    x = Axis(_MIN_KL / 3, 5 * worst, "KL divergence  ·  shaded: damaged", logarithmic=True)
    plot = Plot("Throughput against quality", x, Axis(0, 1.15 * fastest, "tok/s"))
    plot.boxes.append(Box(bound, x.high, 0, plot.y.high, spec.RED, 0.12))
    for row, kl, speed in known:
        tip = f"{row.name}: {speed:,.3g} tok/s, KL {show('kl_divergence', kl)}"
        plot.points.append(Point(max(kl, _MIN_KL), speed, row.colour, tip))
        _add_number(plot, Text(max(kl, _MIN_KL), speed, str(row.number)))
    return plot


def _reading_rate(entry: RowAnalysis) -> float | None:
    steps = [input_steps(passes) for passes in entry.recording.passes]
    busy_s = covered_s(
        Interval(*edges) for starts, ends, _ in steps for edges in zip(starts, ends, strict=True)
    )
    return float(sum(tokens.sum() for _, _, tokens in steps)) / busy_s if busy_s else None


def _front(known: Sequence[tuple[_Row, float, float]], key: str, gain_unit: str = "tok/s") -> Plot:
    x, size = Axis.fitting(key, max(cost for _, cost, _ in known), headroom=1.12)
    y = Axis(0, 1.15 * max(gain for _, _, gain in known), gain_unit)
    against = "memory" if key.endswith("bytes") else "latency" if x.title else "bits per byte"
    name = title_of(key)
    x.title = f"{name} ({x.title or 'less is better'})  ·  dashed: Pareto front"
    plot = Plot(f"Throughput against {against}", x, y)
    # A model that predicts worse is a trade-off, which is what a front shows.
    sound = [each for each in known if each[0].objection in (None, "lower quality")]
    if front := pareto_front([(cost / size, gain) for _, cost, gain in sound]):
        # Draw it as steps, since nothing between two rows was measured.
        xs, ys = np.repeat(front, 2, axis=0).T
        xs, ys = np.append(xs, x.high), np.append(0, ys)
        plot.lines.append(Line(xs, ys, spec.GREY, spec.LIMIT_DASHES))
    for row, cost, gain in known:
        tip = f"{row.name}: {gain:,.3g} {gain_unit}, {show(key, cost)}"
        plot.points.append(Point(cost / size, gain, row.colour, tip))
        _add_number(plot, Text(cost / size, gain, str(row.number), "left"))
    return plot


def _add_number(plot: Plot, text: Text) -> None:
    """Label a point. Numbers that would be drawn over each other become one list."""
    for other in plot.texts:
        beside = abs(other.x - text.x) < 0.05 * plot.x.high
        if plot.x.logarithmic:
            beside = 0.5 < other.x / text.x < 2
        if beside and abs(other.y - text.y) < 0.08 * plot.y.high:
            other.text = f"{other.text},{text.text}"
            other.x = (min if text.side == "left" else max)(other.x, text.x)
            return
    plot.texts.append(text)


def _curves(entry: RowAnalysis, points: int) -> dict[tuple[str, str], Curve | None]:
    """Return a row's curves over time, by their title and a key whose suffix is their unit."""
    recording = entry.recording
    totals = entry.analysis.gpu_totals
    curves = Curves(points)
    steps = [output_steps(call) for call in recording.calls]
    ends_s = np.concatenate([[0], *(ends for _, ends, _ in steps)])
    gains = np.concatenate([[0], *(new for _, _, new in steps)])
    order = ends_s.argsort()
    tokens = downsample(ends_s[order], gains[order].cumsum(), points) if gains.any() else None
    vram, power = (
        downsample(each.t_s, each.values, points) if each else None
        for each in (totals.in_use, totals.power)
    )
    declared = [channel for channel in recording.channels if channel.panel]
    whose = " of --pid" if recording.pids else " of children" * children_did_the_work(recording)
    prefix = "children_" if whose else ""
    return {
        (title_of("output_tokens"), ""): tokens,
        (f"RAM{whose}", "_bytes"): curves.get(recording, f"{prefix}ram_bytes"),
        (title_of("vram_need_bytes"), "_bytes"): vram,
        ("GPU power", "_w"): power,
        (f"CPU{whose}", "cpu_pct"): curves.get(recording, f"{prefix}cpu_pct"),
    } | {(f"{c.panel}: {c.label}", c.column): curves.get(recording, c.column) for c in declared}


def _overlays(rows: Sequence[_Row], points: int) -> Iterator[Plot]:
    """Yield a folded plot over time for each quantity, with a line for each row."""
    by_row = [(row, _curves(row.entry, points)) for row in rows]
    end_s = max([1e-6, *(row.entry.recording.wall_s for row in rows)])
    for title, key in dict.fromkeys(kind for _, curves in by_row for kind in curves):
        drawn = [(row, curve) for row, curves in by_row if (curve := curves.get((title, key)))]
        if not drawn:
            continue
        highest = max(1.0, *(float(np.nanmax(values)) for _, (_, values) in drawn))
        size, unit = scale_for(key, highest)
        unit += " of one core" * key.endswith("cpu_pct")
        heading = f"{title} ({unit.strip()})" if unit else title
        plot = Plot(heading, Axis(0, 1.1 * end_s, "seconds"), Axis(0, 1.1 * highest / size), 120)
        plot.is_folded = True
        for row, (t_s, values) in drawn:
            colour, dashes = spec.style_of(row.number - 1)
            line = Line(t_s.clip(0, end_s), values / size, colour, dashes, row.name)
            plot.lines.append(line)
            last = np.flatnonzero(np.isfinite(values))[-1]
            _add_number(plot, Text(float(line.xs[last]), float(line.ys[last]), str(row.number)))
        yield plot
