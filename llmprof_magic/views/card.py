"""The card that a finished run leaves in a notebook."""

from __future__ import annotations

import base64
import json

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.memory import breakdown
from llmprof_magic.analysis.notes import caveats, missing_lines
from llmprof_magic.views import headline, markup, memory
from llmprof_magic.views.chart import Chart
from llmprof_magic.views.frames import frame_of
from llmprof_magic.views.markup import Bundle
from llmprof_magic.views.panels import chart_of, thinned
from llmprof_magic.views.picture import WIDTH, card_pictures
from llmprof_magic.views.runtime import ELEMENT_TAG, pack
from llmprof_magic.views.text import text_of

# A cell may add 150 kB to a saved notebook; the rest is for the widget's state.
MOST_BYTES = 135_000
# Points in a line and the picture's scale, tried in turn until the card fits.
_QUALITIES = ((600, 1.5), (300, 1.25), (150, 1.0), (50, 0.75), (16, 0.5))
_MOST_PACKED = 12_000
_MOST_NOTES = 12


def bundle_of(analysis: Analysis) -> Bundle:
    """The card in every form, and its metadata. No form needs a kernel or a script."""
    text = text_of(analysis)
    finest = chart_of(analysis.recording, _QUALITIES[0][0])
    for points, scale in _QUALITIES:
        chart = thinned(finest, points)
        # Drawing is the slow part, and lines that pack badly make a large picture too.
        if len(_packed(chart)) > _MOST_PACKED and points != _QUALITIES[-1][0]:
            continue
        pictures = card_pictures(analysis, chart, scale)
        data = {
            "text/html": html_of(analysis, chart, pictures.chart),
            "image/png": base64.b64encode(pictures.whole).decode(),
            "text/plain": text,
        }
        if len(json.dumps(data)) <= MOST_BYTES:
            break
    return data, {"image/png": {"width": WIDTH, "height": pictures.height}}


def _packed(chart: Chart) -> str:
    return pack(json.dumps(frame_of(chart), separators=(",", ":")))


def html_of(analysis: Analysis, chart: Chart, picture: bytes) -> str:
    recording = analysis.recording
    notes = caveats(analysis)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more are in the result's notes."]
    phases = headline.phase_table(analysis)
    titles = ", ".join(panel.title.partition(" (")[0] for panel in chart.panels)
    return (
        f'<div class="llmprof-card" style="{markup.FRAME_STYLE}">'
        + markup.head(recording, headline.outcome(recording), headline.tiles(analysis))
        + markup.hints(headline.hints(analysis))
        + (memory.html_of(breakdown(analysis)) if recording.out_of_memory else "")
        + markup.lines(missing_lines(recording))
        + f'<{ELEMENT_TAG} data-frame="{_packed(chart)}">'
        + f'<img alt="{titles} over time" width="{WIDTH}" style="max-width:100%" '
        + f'src="data:image/png;base64,{base64.b64encode(picture).decode()}"></{ELEMENT_TAG}>'
        + (markup.table(phases[0], phases[1:]) if phases else "")
        + markup.lines(notes)
        + "</div>"
    )
