"""The look that all Bokeh figures share."""

from __future__ import annotations

from typing import Any

from llmprof_magic.views.chart import GREY

FONT = "system-ui, sans-serif"
INK = "#6f6f6f"


def text_style(prefix: str, size_px: int) -> dict[str, Any]:
    return {
        f"{prefix}text_font": FONT,
        f"{prefix}text_font_size": f"{size_px}px",
        f"{prefix}text_color": INK,
    }


PLOT_STYLE: dict[str, Any] = {
    "sizing_mode": "stretch_width",
    "min_border_right": 16,
    "toolbar_location": None,
    "background_fill_color": None,
    "border_fill_color": None,
    "outline_line_color": GREY,
    "outline_line_alpha": 0.35,
}
AXIS_STYLE: dict[str, Any] = {
    "axis_line_color": None,
    "major_tick_line_color": None,
    "minor_tick_line_color": None,
    "major_tick_out": 0,
    "axis_label_text_font_style": "normal",
    "axis_label_standoff": 4,
    **text_style("major_label_", 12),
    **text_style("axis_label_", 12),
}
GRID_STYLE: dict[str, Any] = {"grid_line_color": GREY, "grid_line_alpha": 0.18}
