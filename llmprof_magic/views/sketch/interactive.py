"""Sketches in Bokeh."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import bokeh
from bokeh import models
from bokeh.core.properties import field
from bokeh.embed import json_item
from bokeh.models.annotations import Title

from llmprof_magic.views.bokeh_style import FONT, INK, add_axis, new_plot, text_style
from llmprof_magic.views.runtime import SHEET_TAG, pack
from llmprof_magic.views.sketch import Sheet, Sketch


def layout_of(sheet: Sheet) -> models.Column:
    rows: list[Any] = [
        models.Row(children=[_figure(sketch) for sketch in row], sizing_mode="stretch_width")
        for row in sheet
    ]
    return models.Column(children=rows, sizing_mode="stretch_width")


def element_of(sheet: Sheet, picture: str = "") -> str:
    """HTML that shows `picture` until the page can draw the sheet with this Bokeh release."""
    document = pack(json.dumps(json_item(layout_of(sheet), theme=None)["doc"]))
    attributes = f'data-bokeh="{bokeh.__version__}" data-document="{document}"'
    return f"<{SHEET_TAG} {attributes}>{picture}</{SHEET_TAG}>"


def _figure(sketch: Sketch) -> Any:
    scale = models.LogScale if sketch.logarithmic else models.LinearScale
    figure = new_plot(
        x_range=models.Range1d(start=sketch.x_range[0], end=sketch.x_range[1]),
        y_range=models.Range1d(start=sketch.y_range[0], end=sketch.y_range[1]),
        x_scale=scale(),
        y_scale=scale(),
        title=Title(text=sketch.title, standoff=4, **text_style("", 13)),
        width=250,
        frame_height=sketch.height,
    )
    for dimension, (side, title) in enumerate(
        (("below", sketch.x_title), ("left", sketch.y_title))
    ):
        if title is not None:
            _add_axis(figure, sketch, dimension, side, title)
    tipped = _add_marks(figure, sketch)
    figure.add_tools(
        models.HoverTool(renderers=tipped, tooltips='<div style="color:#222">@tip</div>')
    )
    return figure


def _add_axis(figure: Any, sketch: Sketch, dimension: int, side: str, title: str) -> None:
    kind: Any = models.LogAxis if sketch.logarithmic else models.LinearAxis
    axis = kind(axis_label=title)
    axis.ticker.desired_num_ticks = 4 if dimension else 6
    add_axis(figure, axis, side)


def _add_marks(figure: Any, sketch: Sketch) -> list[Any]:
    """Returns the renderers that have something to say under the pointer."""
    tipped = []

    def add(marks: Sequence[Any], glyph: Any) -> None:
        for with_tips in (False, True):
            if rows := [asdict(m) for m in marks if bool(getattr(m, "tip", "")) == with_tips]:
                columns = {key: [row[key] for row in rows] for key in rows[0]}
                renderer = figure.add_glyph(models.ColumnDataSource(data=columns), glyph.clone())
                tipped.extend([renderer] * with_tips)

    edges: dict[str, Any] = {edge: edge for edge in ("left", "right", "bottom", "top")}
    add(sketch.boxes, models.Quad(fill_color="colour", line_color=None, **edges))
    curve = models.MultiLine(xs="xs", ys="ys", line_color="colour", line_width=2)
    curve.update(line_dash=field("dashes"), line_join="round")
    add(sketch.lines, curve)
    add(sketch.points, models.Scatter(x="x", y="y", size=11, fill_color="colour", line_color=None))
    for side, align, offset in (("right", "left", 8), ("left", "right", -8)):
        words = models.Text(x="x", y="y", text="text", x_offset=offset, text_color=INK)
        words.update(text_align=align, text_baseline="middle", text_font_size="12px")
        words.update(text_font={"value": FONT})
        add([text for text in sketch.texts if text.side == side], words)
    return tipped
