"""The only way in to matplotlib and Bokeh, which are slow to import and so are imported here."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.core.undo import Changes
from llmprof_magic.render.spec.plots import PlotGrid
from llmprof_magic.render.spec.report import Card, Report

if TYPE_CHECKING:
    from bokeh.models import Column

    from llmprof_magic.render.backends.matplotlib import CardPictures

P = ParamSpec("P")
T = TypeVar("T")


def _isolated(draw: Callable[P, T]) -> Callable[P, T]:
    """Run a drawing function on a thread of ours, and free its garbage there too.

    A figure is a reference cycle with weakref callbacks. If the collector freed it during the
    user's next cell, Python would discard any interrupt that arrived in such a callback.
    """

    def draw_and_collect(*args: P.args, **kwargs: P.kwargs) -> T:
        changes = Changes()
        if gc.isenabled():
            changes.push(gc.enable)
        gc.disable()  # New objects then stay in the youngest generation, which is quick to collect.
        try:
            return draw(*args, **kwargs)
        finally:
            with contextlib.suppress(KeyError, AttributeError):
                # matplotlib would keep its font files open, once for each thread that has drawn.
                sys.modules["matplotlib.font_manager"]._get_font.cache_clear()
            gc.collect(0)
            changes.undo()

    @functools.wraps(draw)
    def isolated(*args: P.args, **kwargs: P.kwargs) -> T:
        return uninterrupted(lambda: draw_and_collect(*args, **kwargs))

    return isolated


@_isolated
def card_pictures(
    card: Card | None, grid: PlotGrid, scale: float, folded: PlotGrid | None = None
) -> CardPictures:
    from llmprof_magic.render.backends import matplotlib

    return matplotlib.card_pictures(card, grid, scale, folded)


@_isolated
def picture_file(report: Report, image_format: str) -> bytes:
    from llmprof_magic.render.backends import matplotlib

    return matplotlib.picture_file(report, image_format)


@_isolated
def bokeh_layout(grid: PlotGrid) -> Column:
    from llmprof_magic.render.backends import bokeh

    return bokeh.layout_of(grid)


@_isolated
def bokeh_document(grid: PlotGrid) -> dict[str, Any]:
    from llmprof_magic.render.backends import bokeh

    return bokeh.document_of(grid)
