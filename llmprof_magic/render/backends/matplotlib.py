"""Drawing a card and its plots with matplotlib. It avoids pyplot, whose state is the user's."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from llmprof_magic.data.units import printable
from llmprof_magic.render.backends.fonts import add_missing_glyphs
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.icicle import Block
from llmprof_magic.render.spec.listing import Listing
from llmprof_magic.render.spec.plots import BLUE, GREY, LIMIT_DASHES, SKY, Dashes, Plot, PlotGrid
from llmprof_magic.render.spec.report import (
    Card,
    Fold,
    Report,
    Section,
    Table,
    Tile,
    joined,
    with_code,
)

# Sizes are in CSS pixels. The figure is scaled so that one point is one such pixel.
_WIDTH = spec.PICTURE_WIDTH
_LEFT = spec.PICTURE_LEFT
_RIGHT = spec.PICTURE_RIGHT
_TILE_LETTER = 5.6  # The width of a letter of a tile's title.
_LEGEND_COLUMNS = 8
_TEXT_COLOUR = "#222222"
_FILE_POINTS = 3000

_Rect = tuple[float, float, float, float]


class CardPictures(NamedTuple):
    whole: bytes
    """The picture with the headline figures, for front ends that show only an image."""
    chart: bytes
    """The plots alone, to go under the card's own figures."""
    folded: bytes | None
    """The plots that the card folds away."""
    height: int


def picture_file(report: Report, image_format: str) -> bytes:
    """Return a PNG or an SVG on white, with the tables and notes."""
    card = report.card().shortened()
    grid = report.plots(_FILE_POINTS)
    with _own_style():
        layout = _Layout()
        layout.add_head(card)
        layout.add_notes([*card.findings, *(card.memory.sentences() if card.memory else [])])
        layout.add_notes(card.notes_above)
        layout.add_plots(grid)
        layout.add_table(card.table_below)
        for section in card.sections:
            layout.add_section(section)
        layout.add_notes([*card.notes_below, grid.caption])
        for fold in card.folds:
            layout.add_fold(fold)
        content = io.BytesIO()
        layout.finish().savefig(content, format=image_format, dpi=144, facecolor="white")
    return content.getvalue()


def card_pictures(
    card: Card | None, grid: PlotGrid, scale: float, folded: PlotGrid | None
) -> CardPictures:
    """Return small PNGs, which are cropped from one drawing."""
    with _own_style():
        layout = _Layout()
        if card:
            layout.add_head(card)
        chart_top = layout.y
        layout.add_plots(grid)
        folded_top = layout.y + 4
        if folded:
            layout.add_plots(folded)
        folded_end = layout.y = layout.y + 4
        layout.y += 4
        for fold in card.folds if card else ():
            layout.add_tiles(fold.tiles)
        figure = layout.finish()
        figure.set(dpi=72 * scale, facecolor="white")
        canvas: Any = FigureCanvasAgg(figure)
        pixels, size = canvas.print_to_buffer()
    # A small palette makes the PNG much smaller.
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image = image.quantize(48, Image.Quantize.FASTOCTREE)

    def cropped(top: int, end: int) -> bytes:
        edges = (min(round(y * scale), image.height) for y in (top, end))
        return _png(image.crop((0, next(edges), image.width, next(edges))))

    below = cropped(folded_top, folded_end) if folded_end > folded_top else None
    return CardPictures(_png(image), cropped(chart_top, folded_top), below, layout.y)


def _plain(sentence: str) -> str:
    """Return a sentence without the backticks around its code."""
    return "".join(piece for piece, _ in with_code(sentence))


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, format="png")
    return content.getvalue()


@contextmanager
def _own_style() -> Iterator[None]:
    style: Any = dict(mpl.rcParamsDefault.items())
    del style["backend"], style["interactive"]
    # A user's label with two dollar signs must not be parsed as a formula.
    style |= {"text.parse_math": False, "font.size": 13.5, "svg.hashsalt": "llmprof"}
    for setting in ("text.color", "axes.labelcolor", "xtick.color", "ytick.color"):
        style[setting] = _TEXT_COLOUR
    with mpl.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


class _Layout:
    """Places a card's parts from the top down. matplotlib's layout engines are much slower."""

    def __init__(self) -> None:
        self._figure = Figure()
        self.y = 8
        self._texts: list[tuple[float, float, str, dict[str, Any]]] = []
        self._boxes: list[tuple[_Rect, str]] = []
        self._axes: list[tuple[Axes, _Rect]] = []

    def _write(self, x: float, below: float, text: str, **style: Any) -> None:
        self._texts.append((x, self.y + below, text, style))

    def finish(self) -> Figure:
        """Size the figure, now that its height is known, and put everything in its place."""
        height = self.y = self.y + 4
        self._figure.set_size_inches(_WIDTH / 72, height / 72)
        for x, y, text, style in self._texts:
            self._figure.text(x / _WIDTH, 1 - y / height, text, va="top", **style)

        def placed(left: float, top: float, wide: float, tall: float) -> _Rect:
            return left / _WIDTH, 1 - (top + tall) / height, wide / _WIDTH, tall / height

        for rect, colour in self._boxes:
            x, y, *size = placed(*rect)
            self._figure.add_artist(Rectangle((x, y), *size, facecolor=colour, zorder=0))
        for axes, rect in self._axes:
            axes.set_position(placed(*rect))
        add_missing_glyphs(self._figure)
        return self._figure

    def add_head(self, card: Card) -> None:
        title = printable(joined(card.title, card.state), 75)
        self._write(_RIGHT, 0, title, size=15, weight="bold")
        self._write(_RIGHT, 20, printable(card.subtitle, 115), size=11)
        self.y += 44 if card.subtitle else 26
        self.add_tiles(card.tiles)
        for line in textwrap.wrap(_plain(card.headline), 112):
            self._write(_RIGHT, 0, line, size=11.5)
            self.y += 17
        self.y += 8 if card.headline else 0
        self.add_table(card.table_above)

    def add_tiles(self, tiles: list[Tile]) -> None:
        x: float = _RIGHT
        for tile in tiles:
            wide = _TILE_LETTER * min(tile.letters, 43)
            if x + wide > _WIDTH + _RIGHT:  # The last one needs no margin.
                x, self.y = _RIGHT, self.y + 58
            self._write(x, 0, printable(tile.title, 40), size=10.5)
            self._write(x, 15, tile.value, size=17, weight="bold")
            self._write(x, 36, tile.detail, size=10)
            x += wide
        self.y += 58 if tiles else 0

    def add_fold(self, fold: Fold) -> None:
        self._write(_RIGHT, 10, printable(fold.title, 90), size=12, weight="bold")
        self.y += 30
        self.add_tiles(fold.tiles)
        self.add_notes([*fold.findings, *(fold.memory.sentences() if fold.memory else [])])
        self.add_listing(fold.listing)
        self.add_table(fold.table)
        for section in fold.sections:
            self.add_section(section)
        self.add_notes(fold.notes)

    def add_table(self, table: Table | None) -> None:
        if table is None:
            return
        left = 180 * table.words
        # Each column of numbers gets room for its longest text, as far as the width allows.
        columns = list(zip(*table.rows, strict=True))[table.words :]
        letters = [max(len(cell.brief) for cell in column) + 2 for column in columns]
        per_letter = min((_WIDTH - _RIGHT - left) / (sum(letters) or 1), 9)
        for number, row in enumerate(table.rows):
            style: dict[str, Any] = {"size": 9.5, "weight": "normal" if number else "bold"}
            label = " ".join(cell.brief for cell in row[: table.words])
            self._write(_RIGHT, 0, printable(label, 30 * table.words if letters else 140), **style)
            style["size"] = min(9.5, 1.7 * per_letter)
            for end, cell in zip(itertools.accumulate(letters), row[table.words :], strict=True):
                self._write(left + end * per_letter, 0, cell.brief, ha="right", **style)
            self.y += 17

    def add_listing(self, listing: Listing | None) -> None:
        if listing is None:
            return
        left = _WIDTH - _RIGHT - 66 * len(listing.titles)
        headings = [textwrap.wrap(title, 10) for title in listing.titles]
        self.y += 12 * (max(map(len, headings)) - 1)
        for column, lines in enumerate(headings, 1):
            for up, line in enumerate(reversed(lines)):
                self._write(left + 66 * column, -12 * up, line, ha="right", size=9.5, weight="bold")
        for row in listing.lines:
            self.y += 16
            text = printable(
                f"{row.line or '':>3}  {' ' * row.indent}{row.text}", int(left - 110) // 6
            )
            self._write(_RIGHT, 0, text, size=9.5, family="monospace")
            colour = BLUE if row.line else SKY
            self._boxes.append(((left - 80, self.y, 0.8 * row.share_pct, 10), colour))
            for column, figure in enumerate(row.figures, 1):
                self._write(left + 66 * column, 0, figure, ha="right", size=9.5)
        self.y += 18
        self.add_notes([listing.caption])

    def add_section(self, section: Section) -> None:
        self._write(_RIGHT, 10, printable(section.title, 90), size=12, weight="bold")
        self.y += 28
        self.add_notes([section.verdict])
        wide = (_WIDTH - _RIGHT) / max(len(section.icicles), 1)
        depths = [
            self._add_block(icicle, _RIGHT + column * wide, wide - _RIGHT, 0)
            for column, icicle in enumerate(section.icicles)
        ]
        self.y += 18 * max(depths, default=0)
        for table in section.tables:
            self.y += 10
            self.add_table(table)

    def _add_block(self, block: Block, left: float, wide: float, depth: int) -> int:
        """Draw a block of an icicle with those below it, and return the number of rows."""
        self._boxes.append(((left, self.y + 4 + 18 * depth, wide - 0.5, 17), f"{block.colour}70"))
        if wide > 30:
            self._write(left + 3, 8 + 18 * depth, printable(block.name, int(wide / 6)), size=9.5)
        rows = depth + 1
        for child in block.children:
            own = wide * child.duration_s / block.duration_s
            rows = max(rows, self._add_block(child, left, own, depth + 1))
            left += own
        return rows

    def add_notes(self, notes: list[str]) -> None:
        for note in notes:
            for line in textwrap.wrap(_plain(note), 135):
                self._write(_RIGHT, 2, line, size=10)
                self.y += 15

    def add_plots(self, grid: PlotGrid) -> None:
        for row in grid.rows:
            above = max((29 if p.title else 2) + 20 * _legend_rows(p) for p in row)
            for column, plot in enumerate(row):
                margin = _LEFT if plot.y.visible or grid.timeline else _RIGHT
                left = column * _WIDTH / len(row) + margin
                wide = _WIDTH / len(row) - margin - _RIGHT
                self._write(left, 10, printable(plot.title, 100), weight="bold")
                axes = self._figure.add_axes((0, 0, 1, 1), facecolor="none")
                self._axes.append((axes, (left, self.y + above, wide, plot.height)))
                _draw_axes(axes, plot, timeline=grid.timeline)
                _draw_marks(axes, plot, marker="d" if grid.timeline else "o")
            self.y += above + max(plot.height + _axis_height(plot) for plot in row)


def _axis_height(plot: Plot) -> int:
    return (46 if plot.x.title else 26) if plot.x.visible else 0


def _legend_rows(plot: Plot) -> int:
    labels = [*(line.label for line in plot.lines), *(point.label for point in plot.points)]
    entries = sum(map(bool, labels)) + len(plot.swatches)
    return math.ceil(entries / _LEGEND_COLUMNS) if plot.legend else 0


def _draw_axes(axes: Axes, plot: Plot, *, timeline: bool) -> None:
    ticks = spec.tick_counts(timeline=timeline)
    if timeline:
        per_s, unit = (1000, "ms") if plot.x.high < 1 else (1, "s")
        axes.xaxis.set_major_formatter(lambda value, _: f"{per_s * value:g} {unit}")
    axes.set(**{f"{name}scale": "log" for name in "xy" if getattr(plot, name).logarithmic})
    for axis, own, count in zip((axes.xaxis, axes.yaxis), (plot.x, plot.y), ticks, strict=True):
        if own.logarithmic:
            axis.set_major_formatter(lambda value, _: f"{value:,g}")
        else:
            axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 5, 10]))
    axes.set(xlim=(plot.x.low, plot.x.high), ylim=(plot.y.low, plot.y.high), axisbelow=True)
    if not plot.title:
        axes.set_axis_off()
        return
    axes.minorticks_off()
    axes.set_xlabel(plot.x.title if plot.x.visible else "")
    axes.set_ylabel(plot.y.title)
    axes.yaxis.set_visible(plot.y.visible)
    axes.tick_params(length=0, labelbottom=plot.x.visible)
    axes.tick_params(axis="x", pad=7)  # Clear of the lowest label on the left.
    axes.grid(color=GREY, alpha=0.18, snap=True)
    for spine in axes.spines.values():
        spine.set(color=GREY, alpha=0.35)


def _line_style(dashes: Dashes, width: float) -> dict[str, Any]:
    return {"lw": width, "ls": (0, [length / width for length in dashes]) if dashes else "-"}


def _draw_marks(axes: Axes, plot: Plot, *, marker: str) -> None:
    def write(text: str, x: float, y: float, offset: int) -> None:
        style: dict[str, Any] = {"va": "center", "ha": "left" if offset > 0 else "right"}
        axes.annotate(text, (x, y), (offset, 0), textcoords="offset points", **style)

    corners = [
        [(box.left, box.bottom), (box.left, box.top), (box.right, box.top), (box.right, box.bottom)]
        for box in plot.boxes
    ]
    colours = [to_rgba(box.colour, box.alpha) for box in plot.boxes]
    axes.add_collection(PolyCollection(corners, facecolors=colours, linewidth=0), autolim=False)
    for box in plot.boxes:
        if box.text:
            write(printable(box.text, 80), box.left, (box.bottom + box.top) / 2, 4)
    for limit in plot.limits:
        axes.axhline(limit, c=GREY, **_line_style(LIMIT_DASHES, 1.0))
    handles: list[Any] = [Patch(fc=c, alpha=0.6, label=name) for name, c in plot.swatches.items()]
    for line in plot.lines:
        style: dict[str, Any] = _line_style(line.dashes, 1.8) | {"label": printable(line.label, 40)}
        drawn = axes.plot(line.xs, line.ys, c=line.colour, **style)
        handles += drawn if line.label else []
        if dots := line.lone_points():
            xs, ys = [dot.x for dot in dots], [dot.y for dot in dots]
            axes.plot(xs, ys, "o", c=line.colour, ms=4, clip_on=False)
    for point in plot.points:
        style = {"c": point.colour, "ms": 9, "mew": 0, "label": point.label, "clip_on": False}
        drawn = axes.plot(point.x, point.y, marker, **style)
        handles += drawn if point.label else []
    for text in plot.texts:
        write(text.text, text.x, text.y, 8 if text.side == "right" else -8)
    if plot.legend and handles:
        axes.legend(
            handles=handles,
            loc="lower left",
            bbox_to_anchor=(0, 1.04),
            ncols=_LEGEND_COLUMNS,
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            columnspacing=0.7,
            handlelength=1 if plot.swatches else 1.6,
            handletextpad=0.4,
        )
