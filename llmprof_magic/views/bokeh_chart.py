"""The one Bokeh figure that every panel is made from: live, on the card and in `plot()`."""

from __future__ import annotations

import functools
import math
from typing import Any

from bokeh import events, models
from bokeh.core.properties import field
from bokeh.embed import json_item
from bokeh.models.annotations import Legend, LegendItem, Title
from bokeh.transform import transform

from llmprof_magic.views.assets import asset
from llmprof_magic.views.bokeh_style import FONT, INK, add_axis, new_plot, text_style
from llmprof_magic.views.chart import GREY, LIMIT_DASHES, Chart
from llmprof_magic.views.frames import frame_of


def layout_of(chart: Chart) -> models.Column:
    """The chart as Bokeh objects, for the user to show or change."""
    frame = frame_of(chart)
    x_range = models.Range1d(start=0, end=frame["end_s"], bounds=(0, frame["end_s"]))
    figures: list[Any] = []
    for key, patch in frame["panels"].items():
        figure = _figure(x_range)
        for name, properties in patch.items():
            (part,) = figure.select({"name": name})
            part.update(**_with_nan(properties))
        figure.name = key
        figures.append(figure)
    return models.Column(children=figures, sizing_mode="stretch_width")


@functools.cache
def template() -> dict[str, Any]:
    """An empty panel, serialised once. The browser embeds a copy for each panel."""
    return dict(json_item(_figure(models.Range1d(start=0, end=1, name="x_range")), theme=None))


def _with_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nan(item) for item in value]
    return math.nan if value is None else value


def _source(name: str, columns: str) -> models.ColumnDataSource:
    return models.ColumnDataSource(data={column: [] for column in columns.split()}, name=name)


def _figure(x_range: models.Range1d) -> Any:
    figure = new_plot(
        name="figure",
        x_range=x_range,
        y_range=models.Range1d(start=0, end=1, name="y_range"),
        title=Title(name="title", text="", standoff=3, **text_style("", 13)),
        frame_height=80,
        min_border_left=48,
        min_border_top=2,
        min_border_bottom=7,
    )
    _add_axes(figure)
    _add_glyphs(figure)
    zoom = models.BoxZoomTool(dimensions="width")
    figure.add_tools(zoom)
    figure.toolbar.active_drag = zoom
    reset = "range.setv({start: 0, end: range.bounds[1]})"
    figure.js_on_event(events.DoubleTap, models.CustomJS(args={"range": x_range}, code=reset))
    return figure


def _add_axes(figure: Any) -> None:
    for letter, side, ticks in (("x", "below", 8), ("y", "left", 3)):
        ticker = models.BasicTicker(desired_num_ticks=ticks, num_minor_ticks=0)
        axis = models.LinearAxis(name=f"{letter}_axis", ticker=ticker)
        add_axis(figure, axis, side, f"{letter}_grid")


def _add_glyphs(figure: Any) -> None:
    bands = _source("bands", "start_s end_s bottom top colour alpha name text")
    lines = _source("lines", "t_s value label colour dashes unit")
    peaks = _source("peaks", "t_s value colour label")
    shading = models.Quad(left="start_s", right="end_s", bottom="bottom", top="top")
    shading.update(fill_color="colour", fill_alpha="alpha", line_color=None)
    figure.add_glyph(bands, shading)
    middle = models.CustomJSTransform(v_func="return xs.map((x) => x + 0.42)")
    names = models.Text(x="start_s", y=transform("bottom", middle), text="text", x_offset=4)
    names.update(text_baseline="middle", text_font={"value": FONT})
    names.update(text_font_size="12px", text_color=INK)
    figure.add_glyph(bands, names)
    limit = models.HSpan(y="value", line_color=GREY, line_dash=list(LIMIT_DASHES))
    figure.add_glyph(_source("limits", "value"), limit)
    curve = models.MultiLine(xs="t_s", ys="value", line_color="colour", line_width=2)
    curve.update(line_dash=field("dashes"), line_join="round")
    curves = figure.add_glyph(lines, curve)
    point: dict[str, Any] = {"x": "t_s", "y": "value", "fill_color": "colour", "line_color": None}
    figure.add_glyph(_source("dots", "t_s value colour"), models.Scatter(size=5, **point))
    marks = figure.add_glyph(peaks, models.Scatter(size=11, marker="diamond", **point))
    swatch = models.Scatter(size=14, marker="square", fill_alpha=0.6, **point)
    swatch.update(y=0)
    key = figure.add_glyph(_source("key", "t_s label colour"), swatch)

    legend = Legend(
        name="legend",
        items=[LegendItem(label=field("label"), renderers=[r]) for r in (curves, marks, key)],
        orientation="horizontal",
        location="top_left",
        background_fill_color=None,
        border_line_color=None,
        margin=0,
        spacing=6,
        label_standoff=3,
        glyph_width=20,
        glyph_height=14,
        label_height=14,
        **text_style("label_", 12),
    )
    legend.update(padding=0)
    figure.add_layout(legend, "above")
    _add_hover(figure, {"lines": lines, "peaks": peaks, "bands": bands})


def _add_hover(figure: Any, sources: dict[str, Any]) -> None:
    """One tooltip for the instant under the pointer, with every line's value and the spans."""
    everywhere = models.ColumnDataSource(data={"left": [0], "right": [1e9]})
    target = models.VStrip(x0="left", x1="right", fill_alpha=0, line_color=None)
    hover = models.HoverTool(
        renderers=[figure.add_glyph(everywhere, target)],
        tooltips='<div style="white-space: pre; color: #222">@left{custom}</div>',
        formatters={"@left": models.CustomJSHover(args=sources, code=asset("hover.js"))},
        point_policy="follow_mouse",
    )
    cursor = models.CrosshairTool(dimensions="height", line_color=GREY)
    figure.add_tools(hover, cursor)
