"""The plot specification: what a chart shows. Bokeh and matplotlib both draw it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from llmprof_magic.data.track import Floats
from llmprof_magic.data.units import scale_for

# Okabe and Ito's palette for colour-blind readers. Grey replaces its black, and olive its
# yellow, so that every colour is visible on both white and black.
BLUE = "#1a85c7"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
OLIVE = "#a39a1f"
GREY = "#808080"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, OLIVE, GREY)
HIGHLIGHT = "#f0c80040"  # For the line of code under the pointer, and its parts of the timeline.
PHASE_COLOURS = {"load": PURPLE, "prefill": ORANGE, "decode": SKY, "forward": GREEN}

# Colour is never the only cue: a plot's lines also have different dash patterns, in pixels.
Dashes = tuple[int, ...]
DASHES = ((), (6, 3), (2, 2), (8, 3, 2, 3), (12, 3), (2, 5), (4, 6), (9, 2, 2, 2, 2, 2))
LIMIT_DASHES = (3, 3)

# A picture's width, and a timeline's margins in it, in CSS pixels.
PICTURE_WIDTH = 760
PICTURE_LEFT = 56
PICTURE_RIGHT = 20
# Inverts a picture for a dark page, and keeps its hues.
NEGATIVE_CSS = "filter:invert(1) hue-rotate(180deg);mix-blend-mode:lighten"


def style_of(number: int) -> tuple[str, Dashes]:
    """Return the colour and the dashes of a plot's nth line. The first 64 pairs all differ."""
    return PALETTE[number % len(PALETTE)], DASHES[(number + number // len(PALETTE)) % len(DASHES)]


@dataclass
class Line:
    """A curve, with NaN in its gaps. A label names it in the legend and under the pointer."""

    xs: Floats
    ys: Floats
    colour: str
    dashes: Dashes = ()
    label: str = ""
    thinned: bool = False
    """Whether it was downsampled. The chart then says so, for readers who zoom in."""

    def lone_points(self) -> list[Point]:
        """Return the readings with a gap on both sides, which a line alone would not show."""
        known = np.pad(np.isfinite(self.ys), 1)
        lone = known[1:-1] & ~known[:-2] & ~known[2:]
        return [Point(x, y, self.colour) for x, y in zip(self.xs[lone], self.ys[lone], strict=True)]


@dataclass
class Point:
    x: float
    y: float
    colour: str
    label: str = ""


@dataclass
class Box:
    """A bar, or the shading of an interval."""

    left: float
    right: float
    bottom: float
    top: float
    colour: str
    alpha: float
    label: str = ""
    text: str = ""
    """What is written inside it."""


@dataclass
class Text:
    """A label beside a point. Inside the axes, neither library parses it as a formula."""

    x: float
    y: float
    text: str
    side: Literal["left", "right"] = "right"


@dataclass
class Axis:
    low: float
    high: float
    title: str = ""
    visible: bool = True
    logarithmic: bool = False

    @classmethod
    def fitting(cls, key: str, highest: float, headroom: float = 1.15) -> tuple[Axis, float]:
        """Return an axis from zero, titled with the unit that suits `key`, and that unit's size."""
        size, unit = scale_for(key, highest)
        return cls(0, headroom * highest / size, unit.strip()), size


@dataclass
class Plot:
    """One pair of axes. A plot with no title has no frame or grid either."""

    title: str
    x: Axis
    y: Axis
    height: int = 150
    """The height inside the axes, in pixels."""
    key: str = ""
    """A name that stays the same from one redraw to the next."""
    unit: str = ""
    lines: list[Line] = field(default_factory=list)
    limits: list[float] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    legend: bool = False
    swatches: dict[str, str] = field(default_factory=dict)
    """Extra legend entries, as colours by label."""
    is_folded: bool = False
    """Whether a card shows it only on demand, and the live chart not at all."""


@dataclass
class PlotGrid:
    """Rows of plots. The plots in a row share its width equally."""

    rows: list[list[Plot]]
    timeline: bool = False
    """Whether it is one column of plots with a shared, zoomable time axis."""
    caption: str = ""

    @property
    def plots(self) -> list[Plot]:
        return [plot for row in self.rows for plot in row]

    @property
    def end_s(self) -> float:
        return max((plot.x.high for plot in self.plots), default=1)


def in_pairs(plots: list[Plot]) -> list[list[Plot]]:
    return [plots[first : first + 2] for first in range(0, len(plots), 2)]


def tick_counts(*, timeline: bool) -> tuple[int, int]:
    """Return about how many ticks the x axis and the y axis have."""
    return (8, 3) if timeline else (6, 4)
