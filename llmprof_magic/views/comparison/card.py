"""A comparison's card, page and picture."""

from __future__ import annotations

from llmprof_magic.analysis.contrast import Contrast
from llmprof_magic.analysis.differences import comparison_notes
from llmprof_magic.views import markup, page
from llmprof_magic.views.comparison import table
from llmprof_magic.views.comparison.charts import MOST_DRAWN, sheet_of
from llmprof_magic.views.markup import Bundle
from llmprof_magic.views.sketch import still
from llmprof_magic.views.sketch.card import bundle_with, sheet_html

_MOST_LISTED = 32
_MOST_NOTES = 12


def bundle_of(contrast: Contrast) -> Bundle:
    text = "\n".join(table.text_of(contrast).splitlines()[: _MOST_LISTED + _MOST_NOTES])
    return bundle_with(
        lambda points: sheet_of(contrast, points), lambda chart: html_of(contrast, chart), text
    )


def html_of(contrast: Contrast, chart: str, most: int = _MOST_LISTED) -> str:
    header, *rows = table.cells_of(contrast)
    return (
        f'<div class="llmprof-card llmprof-comparison" style="{markup.FRAME_STYLE}">'
        + markup.title(contrast.lineup.label)
        + markup.table(
            [cell.text for cell in header],
            (
                [markup.Strong(cell) if cell.best else cell.text for cell in row]
                for row in rows[:most]
            ),
        )
        + markup.hints(table.hints(contrast))
        + markup.lines(_notes(contrast, most))
        + f"{chart}</div>"
    )


def _notes(contrast: Contrast, most: int) -> list[str]:
    notes = [table.caption(contrast), *comparison_notes(contrast)[:_MOST_NOTES]]
    if len(contrast.entries) > most:
        notes.append(f"The first {most} of {len(contrast.entries)} rows; .table has them all.")
    if len(contrast.counted) > MOST_DRAWN:
        notes.append(f"The charts show the first {MOST_DRAWN} rows.")
    return notes


def page_of(contrast: Contrast) -> str:
    card = html_of(contrast, sheet_html(sheet_of(contrast, 2000), 2), len(contrast.entries))
    return page.document(contrast.lineup.label, card, {"All figures": page.records(contrast.rows)})


def file_picture(contrast: Contrast, suffix: str) -> bytes:
    header, *rows = table.cells_of(contrast)
    # The intervals would not fit across the picture, and the bars show them.
    cells = [
        [str(label), *(str(cell).partition(" (")[0] for cell in rest)]
        for label, *rest in (header, *rows[:_MOST_LISTED])
    ]
    notes = [f"{table.BEST} marks the best value.", *_notes(contrast, _MOST_LISTED)[1:]]
    words = still.Words(contrast.lineup.label, cells, notes)
    return still.file_picture(sheet_of(contrast, 1000), words, suffix)
