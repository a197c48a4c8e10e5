"""A comparison's charts. A row has one colour, and its number, in all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from llmprof_magic.analysis import pace, statistics
from llmprof_magic.analysis.contrast import Contrast, Entry, pareto_front
from llmprof_magic.analysis.series import Series
from llmprof_magic.analysis.stretches import Stretch, covered_s
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.units import counted, scale_for, show
from llmprof_magic.views.chart import DASHES, GREY, LIMIT_DASHES, PALETTE
from llmprof_magic.views.curves import Curve, Curves, thin
from llmprof_magic.views.headline import printable
from llmprof_magic.views.sketch import Box, Line, Point, Sheet, Sketch, Text

MOST_DRAWN = 16
_WHISKER = "#777777"


class _Drawn(NamedTuple):
    number: int
    entry: Entry

    @property
    def colour(self) -> str:
        return PALETTE[(self.number - 1) % len(PALETTE)]

    @property
    def name(self) -> str:
        return f"{self.number}  {printable(self.entry.label, 80)}"


def sheet_of(contrast: Contrast, points: int) -> Sheet:
    rows = [_Drawn(n, e) for n, e in enumerate(contrast.entries, 1) if e.counts][:MOST_DRAWN]
    if not rows:
        return []
    lines = list(filter(None, _timelines(rows, points)))
    sheet = [
        list(filter(None, [_bars(contrast.metric, rows)])),
        list(filter(None, _fronts(contrast, rows))),
        *(lines[first : first + 2] for first in range(0, len(lines), 2)),
    ]
    return [row for row in sheet if row]


def _unit(key: str, highest: float) -> tuple[float, str]:
    size, symbol = scale_for(key, highest) or (1, "")
    return size, symbol.strip()


def _bars(metric: str, rows: Sequence[_Drawn]) -> Sketch | None:
    runs = [(row, values) for row in rows if (values := row.entry.values(metric))]
    if not runs:
        return None
    levels = [statistics.level(values) for _, values in runs]
    longest = max(level.value for level in levels)
    size, unit = _unit(metric, longest)
    # Two runs give an enormous interval, which must not flatten the bars.
    end = 1.05 * min(max(level.high or level.value for level in levels), 2 * longest) / size
    better = METRICS[metric].better
    title = f"{METRICS[metric].title}, with 95% intervals ({better} is better)"
    sketch = Sketch(title, unit, (0, end), (-len(runs), 0), None, height=36 * len(runs))
    for place, ((row, values), (value, low, high)) in enumerate(zip(runs, levels, strict=True)):
        tip = f"{row.name}: {show(metric, value)} over {counted(len(values), 'run')}"
        y = -place - 0.72
        if low and high:
            tip += f", {show(metric, low)} to {show(metric, high)}"
            xs = [low / size] * 3 + [high / size] * 3
            sketch.lines.append(Line(xs, [y - 0.13, y + 0.13, y, y, y + 0.13, y - 0.13], _WHISKER))
        sketch.boxes.append(Box(0, value / size, y - 0.2, y + 0.2, f"{row.colour}99", tip))
        sketch.texts.append(Text(0, y + 0.44, row.name))
    return sketch


def _fronts(contrast: Contrast, rows: Sequence[_Drawn]) -> list[Sketch | None]:
    if len(rows) < 2:
        return []
    memory = contrast.memory_key
    if contrast.has_tokens:
        gains, unit = [row.entry.figures["output_tokens_per_s"] for row in rows], "tok/s"
        costs = ["latency_s", memory]
    elif contrast.all_have("forward_latency_s"):
        gains, unit = [_reading_rate(row.entry) for row in rows], "tokens read per second"
        costs = ["forward_latency_s", memory]
    else:
        lengths_s = [row.entry.figures["run_wall_s"] for row in rows]
        gains, unit, costs = [s and 1 / s for s in lengths_s], "runs per second", [memory]
    return [_front(rows, gains, unit, cost) for cost in costs]


def _reading_rate(entry: Entry) -> float | None:
    steps = [pace.read_by(passes) for passes in entry.recording.passes]
    busy_s = covered_s(
        Stretch(*edges) for starts, ends, _ in steps for edges in zip(starts, ends, strict=True)
    )
    return float(sum(tokens.sum() for _, _, tokens in steps)) / busy_s if busy_s else None


def _front(
    rows: Sequence[_Drawn], gains: Sequence[float | None], gain_unit: str, key: str
) -> Sketch | None:
    known = [
        (row, cost, gain)
        for row, gain in zip(rows, gains, strict=True)
        if gain and (cost := row.entry.figures[key])
    ]
    if len(known) < 2:
        return None
    dearest, highest = (max(point[part] for point in [k[1:] for k in known]) for part in (0, 1))
    size, unit = _unit(key, dearest)
    title = f"Throughput against {'memory' if key.endswith('bytes') else 'latency'}"
    x_title = f"{METRICS[key].title} ({unit})  ·  dashed: Pareto front"
    sketch = Sketch(title, x_title, (0, 1.12 * dearest / size), (0, 1.15 * highest), gain_unit)
    front = pareto_front([(cost / size, gain) for _, cost, gain in known])
    # Steps, since nothing between two rows was measured.
    xs = [*np.repeat([cost for cost, _ in front], 2).tolist(), sketch.x_range[1]]
    ys = [0.0, *np.repeat([gain for _, gain in front], 2).tolist()]
    sketch.lines.append(Line(xs, ys, GREY, LIMIT_DASHES))
    for row, cost, gain in known:
        tip = f"{row.name}: {gain:,.3g} {gain_unit}, {show(key, cost)}"
        sketch.points.append(Point(cost / size, gain, row.colour, tip))
        sketch.texts.append(Text(cost / size, gain, str(row.number), "left"))
    _merge_crowded(sketch)
    return sketch


def _merge_crowded(sketch: Sketch) -> None:
    """Numbers that would be drawn over each other become one list."""
    kept: list[Text] = []
    for text in sketch.texts:
        for other in kept:
            across = abs(other.x - text.x) / sketch.x_range[1]
            if across < 0.05 and abs(other.y - text.y) / sketch.y_range[1] < 0.08:
                other.text = f"{other.text},{text.text}"
                other.x = (min if text.side == "left" else max)(other.x, text.x)
                break
        else:
            kept.append(text)
    sketch.texts = kept


def _timelines(rows: Sequence[_Drawn], points: int) -> list[Sketch | None]:
    def tokens(entry: Entry) -> Curve | None:
        steps = [pace.generated(call) for call in entry.recording.calls]
        ends_s = np.concatenate([[0], *(ends for _, ends, _ in steps)])
        gains, order = np.concatenate([[0], *(new for _, _, new in steps)]), ends_s.argsort()
        return thin(ends_s[order], gains[order].cumsum(), points) if gains.any() else None

    def host(column: str) -> Callable[[Entry], Curve | None]:
        return lambda entry: Curves(entry.recording, points).get(column)

    def gpus(name: str) -> Callable[[Entry], Curve | None]:
        def curve(entry: Entry) -> Curve | None:
            columns = [card.gpu.prefix + name for card in entry.analysis.gpu.cards]
            total = Series.total([Series.of(entry.recording, column) for column in columns])
            return thin(total.t_s, total.values, points) if total else None

        return curve

    return [
        _overlay(rows, "Tokens generated", "", tokens),
        _overlay(rows, "RAM", "_bytes", host("ram_bytes")),
        _overlay(rows, "VRAM", "_bytes", gpus("vram_bytes")),
        _overlay(rows, "GPU power", "_w", gpus("power_w")),
        _overlay(rows, "CPU", "_pct", host("cpu_pct")),
    ]


def _overlay(
    rows: Sequence[_Drawn], title: str, suffix: str, curve_of: Callable[[Entry], Curve | None]
) -> Sketch | None:
    curves = [(row, curve) for row in rows if (curve := curve_of(row.entry))]
    if not curves:
        return None
    highest = max(1.0, *(float(np.nanmax(values)) for _, (_, values) in curves))
    size, unit = _unit(suffix, highest)
    end_s = max(1e-6, *(row.entry.recording.wall_s for row in rows))
    heading = f"{title} ({unit})" if unit else title
    sketch = Sketch(heading, "seconds", (0, 1.1 * end_s), (0, 1.1 * highest / size), height=120)
    for row, (t_s, values) in curves:
        t_s, values = t_s.clip(0, end_s), values / size
        dashes = DASHES[(row.number - 1) % len(DASHES)]
        sketch.lines.append(
            Line(t_s.round(6).tolist(), values.round(3).tolist(), row.colour, dashes, row.name)
        )
        last = np.flatnonzero(np.isfinite(values))[-1]
        sketch.texts.append(Text(float(t_s[last]), float(values[last]), str(row.number)))
    _merge_crowded(sketch)
    return sketch
