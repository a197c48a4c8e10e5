"""Which plots a card shows at once, and which it folds away."""

import re
from collections.abc import Sequence
from dataclasses import replace

from llmprof_magic.analysis.metrics.cards import Cards
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import listed
from llmprof_magic.render.charts.curves import marked_if_thinned
from llmprof_magic.render.spec.plots import Plot, PlotGrid

# These may be folded. Any other panel is there because the user asked for its readings.
_FOLDABLE = ("waterfall", "in_flight", "tokens", "vram", "power", "util", "cpu", "ram")
_FEWEST_PANELS = 3
# The leading panels share this height, so that they fit under the tiles in a 720 px window.
_SHARED_PX = 186
_LOWEST_PX = 44
_TALLEST_PX = 84


def is_about_gpus(recording: Recording, cards: Cards) -> bool:
    """Return whether a GPU's readings come first on a run's card."""
    failed = recording.failed_allocation
    if cards.are_idle or (failed and failed.memory == "RAM"):
        return False
    return bool(cards.counted or cards.torch_devices)


def with_folds(panels: Sequence[Plot], recording: Recording, cards: Cards) -> list[Plot]:
    """Return the panels, with all but those that a reader needs first marked as folded."""
    present = {panel.key for panel in panels}
    if is_about_gpus(recording, cards):
        shown = {"in_flight", "vram", "power", "cpu"}
        if "vram" not in present or not (cards.used or cards.torch_devices):
            shown.add("ram")
    elif recording.traffic:
        shown = {"waterfall", "in_flight", "cpu"}
    else:
        shown = {"tokens", "cpu", "ram"}
        if recording.cpu_watts or recording.track_of("cpu_power_w") or not recording.gpus:
            shown.add("power")
    if len(shown & present) < _FEWEST_PANELS:
        shown.add("tokens")
    return [replace(p, is_folded=p.key in _FOLDABLE and p.key not in shown) for p in panels]


def split(grid: PlotGrid) -> tuple[PlotGrid, PlotGrid]:
    """Return the leading plots and the folded ones."""
    if grid.timeline and grid.rows:
        return _split_timeline(grid)
    leading = [row for row in grid.rows if not row[0].is_folded]
    return replace(grid, rows=leading), PlotGrid([row for row in grid.rows if row[0].is_folded])


def _split_timeline(grid: PlotGrid) -> tuple[PlotGrid, PlotGrid]:
    """Each part has the time axis at its foot."""
    time = replace(grid.plots[-1].x, title="")

    def part(plots: list[Plot], caption: str = "") -> PlotGrid:
        axes = [replace(time, visible=False)] * (len(plots) - 1) + [time]
        rows = [[replace(plot, x=x)] for plot, x in zip(plots, axes, strict=False)]
        return marked_if_thinned(PlotGrid(rows, timeline=True, caption=caption))

    leading = [plot for plot in grid.plots if not plot.is_folded]
    count = sum(bool(plot.title) for plot in leading)  # The lane of bands has no title.
    height = min(max(_SHARED_PX // max(count, 1), _LOWEST_PX), _TALLEST_PX)
    leading = [replace(plot, height=_height_of(plot, height)) for plot in leading]
    return part(leading, grid.caption), part([plot for plot in grid.plots if plot.is_folded])


def _height_of(plot: Plot, usual: int) -> int:
    """A lane and a waterfall keep their heights, since each of their rows needs room."""
    return usual if plot.lines else plot.height


def fold_title(folded: PlotGrid) -> str:
    """Name the folded panels, without their units and limits."""
    names = [re.split(r" \(|  ·|,", plot.title)[0] for plot in folded.plots]
    names = [name if name[:2].isupper() else name[0].lower() + name[1:] for name in names]
    return f"More charts: {listed(names)}"
