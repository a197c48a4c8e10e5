"""The chart as a still picture. It uses no pyplot, so the user's figures are not touched."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.views import headline
from llmprof_magic.views.chart import GREY, Chart, Panel
from llmprof_magic.views.text import sentences

# Sizes are in CSS pixels, and a point is made equal to one.
WIDTH = 760
_LEFT, _RIGHT = 48, 16
_TILES_ACROSS = 5
_ROW = 20
# About as legible on black as on white, for a picture that cannot know the page's theme.
NEUTRAL_INK = "#7a7a7a"


class CardPictures(NamedTuple):
    whole: bytes
    """With the headline figures, for front ends that show only an image."""
    chart: bytes
    """The panels alone, to go under the card's own figures."""
    height: int


def file_picture(analysis: Analysis, chart: Chart, suffix: str) -> bytes:
    """A PNG or SVG on white, with the figures and notes."""
    with own_style():
        sheet = _Sheet(analysis, chart, ink="#222222", notes=True)
        content = io.BytesIO()
        sheet.figure.savefig(content, format=suffix, dpi=144, facecolor="white")
    return content.getvalue()


def card_pictures(analysis: Analysis, chart: Chart, scale: float) -> CardPictures:
    """Small transparent PNGs, both cut from one drawing."""
    with own_style():
        sheet = _Sheet(analysis, chart, ink=NEUTRAL_INK, notes=False)
        image = few_colours(sheet.figure, scale)
    panels = image.crop((0, round(sheet.chart_top * scale), image.width, image.height))
    return CardPictures(png(image), png(panels), sheet.height)


def few_colours(figure: Figure, scale: float) -> Image.Image:
    """Transparent, and a third of the size of a full-colour picture."""
    figure.set(dpi=72 * scale, facecolor="none")
    canvas: Any = FigureCanvasAgg(figure)
    pixels, size = canvas.print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).quantize(48, Image.Quantize.FASTOCTREE)


def png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, format="png")
    return content.getvalue()


@contextmanager
def own_style() -> Iterator[None]:
    style: Any = {
        k: v for k, v in mpl.rcParamsDefault.items() if k not in ("backend", "interactive")
    }
    # Users' text stays text: a label with two dollar signs is no formula.
    style |= {"text.parse_math": False, "font.size": 11, "svg.hashsalt": "llmprof"}
    with mpl.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


class _Sheet:
    """Lays the parts out from the top down, at fixed sizes: a layout engine is much slower."""

    def __init__(self, analysis: Analysis, chart: Chart, *, ink: str, notes: bool) -> None:
        self.figure = Figure()
        self._ink = ink
        self._y = 8
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []
        self._boxes: list[tuple[Axes, float, float]] = []
        self._heading(analysis)
        self.chart_top = self._y
        if chart.bands:
            self._span_lane(chart)
        for panel in chart.panels:
            self._panel(chart, panel)
        self._text(WIDTH / 2, 22, "seconds", ha="center")
        self._y += 38
        for number, cells in enumerate(headline.phase_table(analysis) if notes else []):
            weight = "normal" if number else "bold"
            self._text(_LEFT, 0, cells[0], weight=weight)
            for column, cell in enumerate(cells[1:], 1):
                self._text(_LEFT + 20 + 105 * column, 0, cell, ha="right", weight=weight)
            self._y += 18
        for note in sentences(analysis) if notes else []:
            for line in textwrap.wrap(headline.printable(note, 400), 130):
                self._text(_LEFT, 2, line, size=10)
                self._y += 15
        self.height = self._y + 4
        self._place()

    def _text(self, x: float, below: float, text: str, **style: Any) -> None:
        self._texts.append((x, self._y + below, text, style))

    def _place(self) -> None:
        height = self.height
        self.figure.set_size_inches(WIDTH / 72, height / 72)
        for x, y, text, style in self._texts:
            self.figure.text(x / WIDTH, 1 - y / height, text, va="top", color=self._ink, **style)
        for axes, top, tall in self._boxes:
            across = (WIDTH - _LEFT - _RIGHT) / WIDTH
            axes.set_position((_LEFT / WIDTH, 1 - (top + tall) / height, across, tall / height))

    def _heading(self, analysis: Analysis) -> None:
        recording = analysis.recording
        title = " · ".join(filter(None, [headline.title(recording), headline.outcome(recording)]))
        self._text(_LEFT, 0, headline.printable(title, 70), size=15, weight="bold")
        self._text(_LEFT, 20, headline.printable(headline.setting(recording), 110))
        self._y += 44
        tiles = headline.tiles(analysis)
        for first in range(0, len(tiles), _TILES_ACROSS):
            for column, tile in enumerate(tiles[first : first + _TILES_ACROSS]):
                x = _LEFT + column * (WIDTH - _LEFT - _RIGHT) / _TILES_ACROSS
                self._text(x, 0, tile.title)
                self._text(x, 15, tile.value, size=18, weight="bold")
                self._text(x, 36, tile.detail, size=10)
            self._y += 58

    def _axes(self, chart: Chart, tall: int) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1), facecolor="none", xlim=(0, chart.end_s))
        self._boxes.append((axes, self._y, tall))
        self._y += tall
        return axes

    def _span_lane(self, chart: Chart) -> None:
        self._y += 20 if chart.phases else 2
        axes = self._axes(chart, _ROW * chart.band_rows)
        if chart.phases:
            key = [Patch(fc=c, alpha=0.6, label=name) for name, c in chart.phases.items()]
            self._legend(axes, handles=key, handlelength=1)
        axes.set(ylim=(chart.band_rows, 0))
        axes.set_axis_off()
        for row in range(chart.band_rows):
            _shade(axes, chart, (row + 0.05, 0.9), row)
        for band in chart.bands:
            if band.text:
                text = " " + headline.printable(band.text, 80)
                axes.text(band.start_s, band.row + 0.55, text, va="center", color=self._ink)

    def _panel(self, chart: Chart, panel: Panel) -> None:
        named = [line for line in panel.lines if not line.is_limit]
        legend_rows = 0 if len(named) + len(panel.peaks) < 2 else 1 + (len(named) - 1) // 8
        self._text(_LEFT, 10, panel.title, size=12, weight="bold")
        self._y += 27 + 16 * legend_rows
        axes = self._axes(chart, chart.height_px(panel))
        axes.set(ylim=(0, panel.top))
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.tick_params(length=0, labelcolor=self._ink, labelbottom=panel is chart.panels[-1])
        axes.grid(color=GREY, alpha=0.18, snap=True)
        for spine in axes.spines.values():
            spine.set(color=GREY, alpha=0.35)
        _shade(axes, chart, (0, panel.top))
        for line in panel.lines:
            width = 1.0 if line.is_limit else 1.8
            dashes = (0, [length / width for length in line.dashes]) if line.dashes else "-"
            label = None if line.is_limit else line.label
            axes.plot(line.t_s, line.values, c=line.colour, lw=width, ls=dashes, label=label)
            if len((lone := line.lone_points())[0]):
                axes.plot(*lone, "o", c=line.colour, ms=4, clip_on=False)
        for peak in panel.peaks:
            axes.plot(peak.t_s, peak.values, "d", c=peak.colour, label=peak.label, clip_on=False)
        if legend_rows:
            self._legend(axes)

    def _legend(self, axes: Axes, **options: Any) -> None:
        axes.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1.04),
            ncols=8,
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1.2,
            handletextpad=0.4,
            labelcolor=self._ink,
            **options,
        )


def _shade(axes: Axes, chart: Chart, extent: tuple[float, float], row: int | None = None) -> None:
    if bands := [band for band in chart.bands if row in (None, band.row)]:
        stretches = [(band.start_s, band.end_s - band.start_s) for band in bands]
        colours = [to_rgba(b.colour, chart.shade(b) if row is None else 0.45) for b in bands]
        axes.broken_barh(stretches, extent, facecolors=colours, linewidth=0)
