"""The roofline, with a run's phases under it."""

from __future__ import annotations

from collections.abc import Sequence

from llmprof_magic.analysis.roofline import Placed
from llmprof_magic.recording.anatomy import Calibration
from llmprof_magic.recording.units import show
from llmprof_magic.views import markup
from llmprof_magic.views.chart import GREY, PHASE_COLOURS
from llmprof_magic.views.sketch import Line, Point, Sheet, Sketch, Text


def sheet_of(roof: Calibration, phases: Sequence[Placed]) -> Sheet:
    top, slope = roof.flops_per_s / 1e9, roof.bytes_per_s / 1e9
    ridge = top / slope
    xs = [ridge, *(phase.flops_per_byte for phase in phases)]
    left, right = min(xs) / 4, max(xs) * 5
    ys = [top, left * slope, *(phase.flops_per_s / 1e9 for phase in phases)]
    sketch = Sketch(
        f"Roofline of {roof.device} in {roof.dtype}",
        "operations per byte read",
        (left, right),
        (min(ys) / 1.5, max(ys) * 2.2),
        "GFLOP/s",
        height=240,
        logarithmic=True,
    )
    sketch.lines.append(Line([left, ridge, right], [left * slope, top, top], GREY))
    middle = (left * ridge**3) ** 0.25
    sketch.texts += [
        Text(middle, 1.15 * middle * slope, f"memory: {slope:,.1f} GB/s", "left"),
        Text(right, 1.3 * top, f"compute: {top:,.0f} GFLOP/s", "left"),
    ]
    for phase in phases:
        x, y = phase.flops_per_byte, phase.flops_per_s / 1e9
        colour, nearest_pct = PHASE_COLOURS[phase.name], max(phase.mbu_pct, phase.mfu_pct)
        sketch.lines.append(Line([x, x], [y, min(top, x * slope)], colour, (2, 2)))
        sketch.points.append(
            Point(x, y, colour, f"{phase.name}: {y:,.1f} GFLOP/s at {x:.3g} a byte")
        )
        sketch.texts.append(Text(x, y / 1.12, f"{phase.name}: {nearest_pct:.0f}% of its roof"))
    return [[sketch]]


def table_of(phases: Sequence[Placed]) -> list[list[str]]:
    rows = [
        [
            phase.name,
            phase.bound,
            show("_s", phase.duration_s),
            *(show("_pct", share) for share in (phase.mbu_pct, phase.mfu_pct)),
            *(show("tokens_per_s", rate) for rate in (phase.tokens_per_s, phase.best_tokens_per_s)),
        ]
        for phase in phases
    ]
    header = ["Phase", "Bound by", "Time", "Bandwidth (MBU)", "Compute (MFU)", "Pace", "Best here"]
    return [header, *rows] if rows else []


def html_of(verdict: str, phases: Sequence[Placed], notes: Sequence[str], chart: str) -> str:
    table = table_of(phases)
    return (
        f'<div class="llmprof-explanation" style="{markup.FRAME_STYLE}">'
        f'<div style="font-size:15px;margin:4px 0">{markup.text(verdict)}</div>'
        + (markup.table(table[0], table[1:], left=2) if table else "")
        + f"{chart}{markup.lines(notes)}</div>"
    )
