"""A chart as values for the named parts of one Bokeh figure, a set for each panel.

`bokeh_chart` applies them in Python, and assets/chart.js in the browser.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from llmprof_magic.recording.track import Floats
from llmprof_magic.views.chart import GREY, Band, Chart, Line, Panel

# Raise this when a frame that is already saved in a notebook would be drawn wrongly.
FRAME_VERSION = 1

# By the name of a part, its properties.
Patch = dict[str, dict[str, Any]]

_ROW_PX = 20
_TIME_LABEL = "seconds  ·  drag to zoom, double-click to reset"


def frame_of(chart: Chart) -> dict[str, Any]:
    """Plain JSON data, with None in the gaps."""
    patches = {"spans": _span_lane(chart)} if chart.bands else {}
    for panel in chart.panels:
        patches[panel.key] = _panel(chart, panel)
    for number, patch in enumerate(patches.values(), 1):
        last = number == len(patches)
        patch["x_axis"] = {"visible": last, "axis_label": _TIME_LABEL}
    return {"end_s": chart.end_s, "panels": patches}


def blank_frame() -> dict[str, Any]:
    """The panels of a generation on a CPU, with flat lines, for a page to build out of sight."""
    flat = Line("", np.array([0.0, 1.0]), np.zeros(2), GREY)
    panels = [Panel(key, key, "", 1, [flat]) for key in ("tokens", "cpu", "ram")]
    return frame_of(Chart(1, panels, [Band("decode", 0, 1, GREY, is_phase=True, text="decode")]))


def _span_lane(chart: Chart) -> Patch:
    rows, phases = chart.band_rows, chart.phases
    return {
        "figure": {"frame_height": _ROW_PX * rows, "outline_line_alpha": 0},
        "title": {"visible": False},
        "legend": {"visible": bool(phases)},
        "key": _data(t_s=[None] * len(phases), label=[*phases], colour=[*phases.values()]),
        "y_axis": {"visible": False},
        "y_grid": {"visible": False},
        "x_grid": {"visible": False},
        "y_range": {"end": rows},
        "bands": _bands(
            chart,
            bottom=[rows - band.row - 0.95 for band in chart.bands],
            top=[rows - band.row - 0.05 for band in chart.bands],
            alpha=[0.45] * len(chart.bands),
            text=[band.text for band in chart.bands],
        ),
    }


def _panel(chart: Chart, panel: Panel) -> Patch:
    lines = [line for line in panel.lines if not line.is_limit]
    limits = [line for line in panel.lines if line.is_limit]
    dots = [(t, v, line.colour) for line in lines for t, v in zip(*line.lone_points(), strict=True)]
    count = len(chart.bands)

    def times(t_s: Sequence[float] | Floats) -> list[float | None]:
        return _rounded(t_s, chart.end_s, 5)

    def levels(values: Sequence[float] | Floats) -> list[float | None]:
        return _rounded(values, panel.top, 4)

    return {
        "figure": {"frame_height": chart.height_px(panel)},
        "title": {"text": panel.title},
        "legend": {"visible": len(lines) > 1 or bool(panel.peaks)},
        "y_range": {"end": panel.top},
        "lines": _data(
            t_s=[times(line.t_s) for line in lines],
            value=[levels(line.values) for line in lines],
            label=[line.label for line in lines],
            colour=[line.colour for line in lines],
            dashes=[list(line.dashes) for line in lines],
            unit=[panel.unit] * len(lines),
        ),
        "limits": _data(value=levels([limit.values[0] for limit in limits])),
        "dots": _data(
            t_s=times([dot[0] for dot in dots]),
            value=levels([dot[1] for dot in dots]),
            colour=[dot[2] for dot in dots],
        ),
        "peaks": _data(
            t_s=times([peak.t_s[0] for peak in panel.peaks]),
            value=levels([peak.values[0] for peak in panel.peaks]),
            colour=[peak.colour for peak in panel.peaks],
            label=[peak.label for peak in panel.peaks],
        ),
        "bands": _bands(
            chart,
            bottom=[0] * count,
            top=[panel.top] * count,
            alpha=[chart.shade(band) for band in chart.bands],
            text=[""] * count,
        ),
    }


def _bands(chart: Chart, **columns: list[Any]) -> dict[str, Any]:
    bands = chart.bands
    return _data(
        start_s=_rounded([band.start_s for band in bands], chart.end_s, 5),
        end_s=_rounded([band.end_s for band in bands], chart.end_s, 5),
        colour=[band.colour for band in bands],
        name=[band.name for band in bands],
        **columns,
    )


def _data(**columns: list[Any]) -> dict[str, Any]:
    return {"data": columns}


def _rounded(values: Sequence[float] | Floats, scale: float, digits: int) -> list[float | None]:
    """To `digits` significant digits of `scale`, which is finer than a pixel."""
    decimals = digits - math.floor(math.log10(scale))
    return [None if value != value else round(float(value), decimals) for value in values]
