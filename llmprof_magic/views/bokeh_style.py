"""The look that all Bokeh figures share."""

from __future__ import annotations

from typing import Any

from bokeh import models

from llmprof_magic.views.chart import GREY

FONT = "system-ui, sans-serif"
INK = "#6f6f6f"


def text_style(prefix: str, size_px: int) -> dict[str, Any]:
    return {
        f"{prefix}text_font": FONT,
        f"{prefix}text_font_size": f"{size_px}px",
        f"{prefix}text_color": INK,
    }


def new_plot(**properties: Any) -> Any:
    return models.Plot(
        sizing_mode="stretch_width",
        min_border_right=16,
        toolbar_location=None,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=GREY,
        outline_line_alpha=0.35,
        **properties,
    )


def add_axis(figure: Any, axis: Any, side: str, grid_name: str | None = None) -> None:
    """Style the axis, and add it with a grid on its ticks."""
    axis.update(
        axis_line_color=None,
        major_tick_line_color=None,
        minor_tick_line_color=None,
        major_tick_out=0,
        axis_label_text_font_style="normal",
        axis_label_standoff=4,
        **text_style("major_label_", 12),
        **text_style("axis_label_", 12),
    )
    figure.add_layout(axis, side)
    grid = models.Grid(name=grid_name, dimension=0 if side == "below" else 1, ticker=axis.ticker)
    grid.update(grid_line_color=GREY, grid_line_alpha=0.18)
    figure.add_layout(grid)
