"""A card whose chart is a sheet of sketches."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from html import escape

from llmprof_magic.views.card import MOST_BYTES
from llmprof_magic.views.markup import Bundle
from llmprof_magic.views.picture import WIDTH
from llmprof_magic.views.sketch import Sheet
from llmprof_magic.views.sketch.interactive import element_of
from llmprof_magic.views.sketch.still import small_png

# Points in a line and the picture's scale, tried in turn until the card fits.
_QUALITIES = ((150, 1.25), (60, 1.0), (20, 0.7))


def sheet_html(sheet: Sheet, scale: float) -> str:
    if not sheet:
        return ""
    source = base64.b64encode(small_png(sheet, scale)[0]).decode()
    titles = escape(", ".join(sketch.title for row in sheet for sketch in row))
    picture = (
        f'<img alt="{titles}" width="{WIDTH}" style="max-width:100%" '
        f'src="data:image/png;base64,{source}">'
    )
    return element_of(sheet, picture)


def bundle_with(
    sheet_of: Callable[[int], Sheet], html_of: Callable[[str], str], text: str
) -> Bundle:
    """`sheet_of` takes the most points in a line, and `html_of` the chart to put in the card."""
    for points, scale in _QUALITIES:
        data = {"text/html": html_of(sheet_html(sheet_of(points), scale)), "text/plain": text}
        if len(json.dumps(data)) <= MOST_BYTES:
            break
    return data, {}
