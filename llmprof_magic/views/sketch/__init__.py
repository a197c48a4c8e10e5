"""Small finished charts, such as bars and scatter plots. Bokeh and matplotlib both draw these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from llmprof_magic.views.chart import Dashes


@dataclass
class Line:
    xs: Sequence[float]
    ys: Sequence[float]
    colour: str
    dashes: Dashes = ()
    tip: str = ""


@dataclass
class Point:
    x: float
    y: float
    colour: str
    tip: str = ""


@dataclass
class Box:
    left: float
    right: float
    bottom: float
    top: float
    colour: str
    tip: str = ""


@dataclass
class Text:
    """Drawn inside the axes, where no library reads users' text as a formula."""

    x: float
    y: float
    text: str
    side: Literal["left", "right"] = "right"
    """Of its point."""


@dataclass
class Sketch:
    title: str
    x_title: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    y_title: str | None = ""
    """None hides the axis."""
    height: int = 150
    logarithmic: bool = False
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)


# Rows of sketches, which share their row's width.
Sheet = list[list[Sketch]]
