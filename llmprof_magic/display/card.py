"""A result's card in a notebook: HTML, a picture and text, of which the front end picks one."""

import base64
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from llmprof_magic.core.headroom import has_room
from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.display.page import in_colab
from llmprof_magic.display.prepare import prepare
from llmprof_magic.render.backends import drawing, html
from llmprof_magic.render.backends.runtime import pack
from llmprof_magic.render.charts.curves import coarser
from llmprof_magic.render.charts.folding import split
from llmprof_magic.render.charts.frames import patch_of
from llmprof_magic.render.spec.plots import PICTURE_WIDTH, PlotGrid
from llmprof_magic.render.spec.report import Card, Report
from llmprof_magic.render.text import text_of

# An output's data by MIME type, and its metadata.
Bundle = tuple[dict[str, Any], dict[str, Any]]

# A cell may add 150 kB to a saved notebook. Scripts and the widget's state take the other 20 kB.
MAX_BYTES = 130_000
# The points per line and the picture's scale. They are tried in this order until the card fits.
_QUALITIES = ((2400, 1.5), (600, 1.5), (400, 1.25), (400, 1), (150, 1), (50, 0.75), (16, 0.5))
# The share of those bytes that words and tables may take before folded functions are left out.
_WORDS_SHARE = 0.25
# A chart whose data is larger than this would also make too large a picture, so it is not drawn.
_MAX_PACKED_BYTES = 18_200


def _packed_bytes(grid: PlotGrid) -> int:
    return len(pack([patch_of(plot, timeline=grid.timeline) for plot in grid.plots]))


def _within(card: Card, most_bytes: float) -> Card:
    """Leave out a listing's shortest folded functions, so that they do not thin the chart."""
    for fold in card.folds:
        while (listing := fold.listing) and len(html.card(card, PlotGrid([]))) > most_bytes:
            shares_pct = [row.share_pct for row in listing.rows if row.is_folded]
            if not shares_pct:
                break
            # A caller's share is at least its callee's, so no row loses its caller.
            least_pct = statistics.median(shares_pct)
            rows = [row for row in listing.rows if not row.is_folded or row.share_pct > least_pct]
            fold.listing = listing._replace(rows=rows)
    return card


def bundle_of(report: Report, max_bytes: int = MAX_BYTES, *, as_picture: bool = True) -> Bundle:
    """Return the card as HTML, as a picture and as text. None needs a kernel or a script."""
    card = _within(report.card().shortened(), _WORDS_SHARE * max_bytes)
    data = {"text/plain": text_of(card)}
    metadata = {}
    if not has_room():  # matplotlib and BLAS may abort or hang if an allocation fails.
        return data | {"text/html": str(html.card(card, report.plots(150)))}, {}
    finest = report.plots(_QUALITIES[0][0])
    tried = None
    for points, scale in _QUALITIES:
        grid = coarser(finest, points)
        size = _packed_bytes(grid)
        is_too_large = size > _MAX_PACKED_BYTES and points != _QUALITIES[-1][0]
        if is_too_large or (size, scale) == tried:  # A short run has no points to drop.
            continue
        tried = size, scale
        leading, folded = split(grid)
        pictures = drawing.card_pictures(card if as_picture else None, leading, scale, folded)
        data["text/html"] = str(html.card(card, grid, (pictures.chart, pictures.folded)))
        if as_picture:
            data["image/png"] = base64.b64encode(pictures.whole).decode()
            metadata = {"image/png": {"width": PICTURE_WIDTH, "height": pictures.height}}
        if len(json.dumps(data)) <= max_bytes:
            break
    return data, metadata


def html_of_cards(reports: Sequence[Report]) -> str:
    """Return several cards, which together are no larger than the limit for one."""
    each = MAX_BYTES // len(reports)
    return "<hr>".join(bundle_of(r, each, as_picture=False)[0]["text/html"] for r in reports)


def with_script(bundle: Bundle) -> Bundle:
    """In Colab, add the script that fetches the runtime into the output's own frame."""
    data, metadata = bundle
    if in_colab() and "text/html" in data:
        data["text/html"] += str(html.script("colab.js"))
    return data, metadata


def for_notebook(make_bundle: Callable[[], Bundle]) -> Bundle:
    """Return a bundle, and send the page what it needs to make the bundle's charts interactive."""

    def make() -> Bundle:
        prepare()
        from llmprof_magic.display.widget import send_runtime

        send_runtime()
        return with_script(make_bundle())

    return uninterrupted(make)
