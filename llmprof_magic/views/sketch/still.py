"""Sketches as a still picture, at the sizes of `picture`: a point is a CSS pixel."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmprof_magic.views import picture
from llmprof_magic.views.chart import GREY
from llmprof_magic.views.headline import printable
from llmprof_magic.views.picture import WIDTH
from llmprof_magic.views.sketch import Sheet, Sketch

_ABOVE, _BELOW, _LEFT, _RIGHT = 26, 42, 56, 16
_LINE = 17


class Words(NamedTuple):
    """What a file needs around the sheet to stand by itself."""

    title: str
    table: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()


def small_png(sheet: Sheet, scale: float) -> tuple[bytes, int]:
    """A transparent picture for a card, and its height."""
    with picture.own_style():
        figure, height = _figure(sheet, picture.NEUTRAL_INK, None)
        return picture.png(picture.few_colours(figure, scale)), height


def file_picture(sheet: Sheet, words: Words, suffix: str) -> bytes:
    with picture.own_style():
        content = io.BytesIO()
        figure, _ = _figure(sheet, "#222222", words)
        figure.savefig(content, format=suffix, dpi=144, facecolor="white")
    return content.getvalue()


def _figure(sheet: Sheet, ink: str, words: Words | None) -> tuple[Figure, int]:
    notes = [
        line
        for note in (words.notes if words else ())
        for line in textwrap.wrap(printable(note, 400), 135)
    ]
    y = 36 + _LINE * len(words.table) if words else 0
    heights = [_ABOVE + max(sketch.height for sketch in row) + _BELOW for row in sheet]
    height = y + sum(heights) + _LINE * len(notes) + 4
    figure = Figure(figsize=(WIDTH / 72, height / 72))

    def write(x: float, top: float, text: str, **style: Any) -> None:
        figure.text(x / WIDTH, 1 - top / height, text, va="top", color=ink, **style)

    if words:
        write(_RIGHT, 8, printable(words.title, 80), size=15, weight="bold")
        for line, (label, *cells) in enumerate(words.table):
            style: dict[str, Any] = {"size": 9.5, "weight": "normal" if line else "bold"}
            write(_RIGHT, 34 + _LINE * line, printable(label, 30), **style)
            for column, cell in enumerate(cells, 1):
                x = 180 + column * (WIDTH - _RIGHT - 180) / len(cells)
                write(x, 34 + _LINE * line, cell, ha="right", **style)
    for row, tall in zip(sheet, heights, strict=True):
        for column, sketch in enumerate(row):
            margin = _RIGHT if sketch.y_title is None else _LEFT
            left, wide = column * WIDTH / len(row) + margin, WIDTH / len(row) - margin - _RIGHT
            write(left, y + 8, sketch.title, size=12, weight="bold")
            bottom = 1 - (y + _ABOVE + sketch.height) / height
            place = (left / WIDTH, bottom, wide / WIDTH, sketch.height / height)
            _draw(figure.add_axes(place, facecolor="none"), sketch, ink)
        y += tall
    for line, note in enumerate(notes):
        write(_RIGHT, y + _LINE * line, note, size=10)
    return figure, height


def _draw(axes: Axes, sketch: Sketch, ink: str) -> None:
    for axis, ticks in ((axes.xaxis, 6), (axes.yaxis, 4)):
        if sketch.logarithmic:
            axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter(lambda value, _: f"{value:,g}")
        else:
            axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10]))
    axes.set(xlim=sketch.x_range, ylim=sketch.y_range, axisbelow=True)
    axes.minorticks_off()
    axes.set_xlabel(sketch.x_title, color=ink)
    axes.set_ylabel(sketch.y_title or "", color=ink)
    axes.yaxis.set_visible(sketch.y_title is not None)
    axes.tick_params(length=0, labelcolor=ink)
    axes.grid(color=GREY, alpha=0.18, snap=True)
    for spine in axes.spines.values():
        spine.set(color=GREY, alpha=0.35)
    for box in sketch.boxes:
        axes.fill_between([box.left, box.right], box.bottom, box.top, color=box.colour, lw=0)
    for line in sketch.lines:
        dashes = (0, [length / 1.8 for length in line.dashes]) if line.dashes else "-"
        axes.plot(line.xs, line.ys, c=line.colour, lw=1.8, ls=dashes)
    for point in sketch.points:
        axes.plot(point.x, point.y, "o", c=point.colour, ms=10, mew=0)
    for text in sketch.texts:
        offset, align = (8, "left") if text.side == "right" else (-8, "right")
        style: dict[str, Any] = {"textcoords": "offset points", "ha": align, "va": "center"}
        axes.annotate(text.text, (text.x, text.y), (offset, 0), color=ink, **style)
