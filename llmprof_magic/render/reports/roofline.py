"""A roofline as a plot, a table and HTML."""

import numpy as np
from markupsafe import Markup

from llmprof_magic.analysis.deep.roofline import Roofline
from llmprof_magic.data.units import show
from llmprof_magic.render.backends import html
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import Axis, Line, Plot, PlotGrid, Point, Text
from llmprof_magic.render.spec.report import Table

_LABEL_SHIFT_PIXELS = 9


def plots_of(roofline: Roofline) -> PlotGrid:
    roof, phases, _ = roofline
    top = roof.flops_per_s / 1e9
    slope = roof.bytes_per_s / 1e9
    ridge = top / slope
    xs = [ridge, *(phase.flops_per_byte for phase in phases)]
    left, right = min(xs) / 4, max(xs) * 5
    ys = [top, left * slope, *(phase.flops_per_s / 1e9 for phase in phases)]
    plot = Plot(
        f"Roofline of {roof.device} in {roof.dtype}",
        Axis(left, right, "operations per byte read", logarithmic=True),
        Axis(min(ys) / 2, max(ys) * 2.2, "GFLOP/s", logarithmic=True),
        height=240,
    )
    corners = np.array([left, ridge, right]), np.array([left * slope, top, top])
    plot.lines.append(Line(*corners, spec.GREY))
    middle = (left * ridge**3) ** 0.25
    plot.texts += [
        Text(middle, 1.15 * middle * slope, f"memory: {slope:,.1f} GB/s", "left"),
        Text(right, 1.3 * top, f"compute: {top:,.0f} GFLOP/s", "left"),
    ]
    # The higher point's label goes above it and the other's below, so that they never overlap.
    highest = max(phases, key=lambda phase: phase.flops_per_s)
    shift = (plot.y.high / plot.y.low) ** (_LABEL_SHIFT_PIXELS / plot.height)
    for phase in phases:
        x, y = phase.flops_per_byte, phase.flops_per_s / 1e9
        colour = spec.PHASE_COLOURS[phase.name]
        nearest_pct = max(phase.mbu_pct, phase.mfu_pct)
        plot.lines.append(Line(np.full(2, x), np.array([y, min(top, x * slope)]), colour, (2, 2)))
        tip = f"{phase.name}: {y:,.1f} GFLOP/s at {x:.3g} operations per byte"
        plot.points.append(Point(x, y, colour, tip))
        label_y = y * shift if phase is highest else y / shift
        plot.texts.append(Text(x, label_y, f"{phase.name}: {nearest_pct:.0f}% of its roof"))
    return PlotGrid([[plot]])


def table_of(roofline: Roofline) -> Table | None:
    header = ["Phase", "Bound by", "Time", "Bandwidth (MBU)", "Compute (MFU)"]
    header += ["Throughput", "Throughput at the roof"]
    rows = [
        [
            phase.name,
            phase.bound,
            show("_s", phase.duration_s),
            *(show("_pct", share) for share in (phase.mbu_pct, phase.mfu_pct)),
            *(show("tokens_per_s", rate) for rate in (phase.tokens_per_s, phase.best_tokens_per_s)),
        ]
        for phase in roofline.points
    ]
    return Table.of(header, rows, words=2)


def html_of(
    roofline: Roofline, scale: float, verdict: str = "", layers: Table | None = None
) -> Markup:
    chart = html.chart_with_picture(plots_of(roofline), scale)
    values = {"table": table_of(roofline), "layers": layers, "notes": roofline.notes}
    return html.render("explanation", chart=chart, verdict=verdict or roofline.verdict, **values)


def html_of_verdict(verdict: str) -> Markup:
    """Return the explanation of a run to which no roofline applies."""
    return html.render("explanation", verdict=verdict, table=None, chart="", layers=None, notes=())
