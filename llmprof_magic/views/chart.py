"""What a chart shows, apart from how it is drawn. Bokeh and matplotlib both draw this."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from llmprof_magic.recording.track import Floats

# Okabe and Ito's palette for colour-blind readers. Grey replaces its black, and olive its
# yellow, so that each shows on white and on black.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#1a85c7",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
GREY = "#808080"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, "#a39a1f", GREY)
PHASE_COLOURS = {"load": PURPLE, "prefill": ORANGE, "decode": SKY, "forward": GREEN}

# Colour is never the only cue: lines in one panel also differ in dashes, given in pixels.
Dashes = tuple[int, ...]
DASHES: tuple[Dashes, ...] = (
    (),
    (6, 3),
    (2, 2),
    (8, 3, 2, 3),
    (12, 3),
    (2, 5),
    (4, 6),
    (9, 2, 2, 2, 2, 2),
)
LIMIT_DASHES = (3, 3)


@dataclass
class Line:
    label: str
    t_s: Floats
    values: Floats
    colour: str
    dashes: Dashes = ()
    is_limit: bool = False

    def lone_points(self) -> tuple[Floats, Floats]:
        """Readings between two gaps, which a line would not show."""
        known = np.pad(np.isfinite(self.values), 1)
        lone = known[1:-1] & ~known[:-2] & ~known[2:]
        return self.t_s[lone], self.values[lone]


@dataclass
class Panel:
    key: str
    title: str
    unit: str
    top: float
    lines: list[Line]
    peaks: list[Line] = field(default_factory=list)
    """Single points: peaks that a counter caught between samples."""


@dataclass
class Band:
    """A span or a phase, or a run of like-named ones too close together to tell apart."""

    name: str
    start_s: float
    end_s: float
    colour: str
    is_phase: bool = False
    row: int = 0
    text: str = ""
    """As much of the name as fits."""


@dataclass
class Chart:
    end_s: float
    panels: list[Panel]
    bands: list[Band]

    def height_px(self, panel: Panel) -> int:
        """Lower when there are many panels, so that all fit on a screen; taller for many lines."""
        crowded = sum(not line.is_limit for line in panel.lines) > 4
        return 120 if crowded else 72 if len(self.panels) > 3 else 100

    @cached_property
    def phases(self) -> dict[str, str]:
        """The colour of each phase that is shaded. A key names them, as a prefill is often thin."""
        present = {band.name for band in self.bands if band.is_phase}
        return {name: colour for name, colour in PHASE_COLOURS.items() if name in present}

    def shade(self, band: Band) -> float:
        """How strongly a band tints the panels. Spans give way to phases, or both turn muddy."""
        return 0.11 if band.is_phase or not self.phases else 0.03

    @property
    def band_rows(self) -> int:
        return max((band.row + 1 for band in self.bands), default=0)
