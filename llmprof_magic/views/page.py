"""A run as one HTML file that works offline."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from llmprof_magic.analysis import roofline
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.memory import breakdown
from llmprof_magic.analysis.runs import run_rows
from llmprof_magic.errors import LLMProfError
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.units import UNKNOWN, scale_for, show
from llmprof_magic.views import headline, markup, memory
from llmprof_magic.views import roofline as roofline_view
from llmprof_magic.views.assets import asset
from llmprof_magic.views.card import html_of
from llmprof_magic.views.panels import chart_of
from llmprof_magic.views.picture import card_pictures
from llmprof_magic.views.replay import Replay
from llmprof_magic.views.runtime import runtime
from llmprof_magic.views.sketch.card import sheet_html

_POINTS = 5000
_MOST_ROWS = 500
_STYLE = """
:root { color-scheme: light dark; }
body { max-width: 980px; margin: 24px auto; padding: 0 16px; font-family: system-ui, sans-serif; }
h2 { font-size: 15px; margin: 24px 0 0; }
section { overflow-x: auto; }
tbody tr:nth-child(odd) { background: #8881; }
"""


def page_of(analysis: Analysis) -> str:
    recording = analysis.recording
    chart = chart_of(recording, _POINTS)
    figures = [
        (METRICS[key].title, key, show(key, value))
        for key, value in analysis.summary.items()
        if value is not None
    ]
    environment = {"started_at": recording.started_at} | recording.environment
    facts = [(key, _cell(key, value)) for key, value in environment.items() if value]
    sections = {
        "Token by token": Replay(analysis).html() if analysis.summary["output_tokens"] else "",
        "Memory": "" if recording.out_of_memory else memory.html_of(breakdown(analysis)),
        "Roofline": _roofline(analysis),
        "Summary": markup.table(("figure", "key", "value"), figures, left=2),
        "GPUs": records([card.row() for card in analysis.cards]),
        "Runs": records(run_rows(analysis)) if recording.runs else "",
        "Requests": records(analysis.request_rows),
        "Spans": records(analysis.span_rows),
        "Environment": markup.table(("key", "value"), facts, left=2),
    }
    card = html_of(analysis, chart, card_pictures(analysis, chart, 2).chart)
    return document(recording.label, card, sections)


def document(title: str, card: str, sections: Mapping[str, str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(headline.printable(title, 120))}</title>"
        f"<style>{_STYLE}</style></head><body>"
        + card
        + "".join(f"<section><h2>{k}</h2>{html}</section>" for k, html in sections.items() if html)
        + f'<script type="module">{asset("loader.js")}install({json.dumps(runtime())});</script>'
        + "</body></html>\n"
    )


def _roofline(analysis: Analysis) -> str:
    """Only where `explain` has been called: saving never measures anything."""
    if roof := analysis.recording.calibration:
        with contextlib.suppress(LLMProfError):
            subject = roofline.subject_of(analysis)
            placed = roofline.place(subject, roof)
            verdict = roofline.verdict_on(max(placed, key=lambda phase: phase.duration_s))
            chart = sheet_html(roofline_view.sheet_of(roof, placed), 2)
            return roofline_view.html_of(verdict, placed, roofline.notes_on(subject, placed), chart)
    return ""


def records(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    cells = ([_cell(key, row[key]) for key in keys] for row in rows[:_MOST_ROWS])
    rest = [f"The first {_MOST_ROWS} of {len(rows):,} rows."] if len(rows) > _MOST_ROWS else []
    return markup.table(keys, cells) + markup.lines(rest)


def _cell(key: str, value: Any) -> str:
    if isinstance(value, int | float) and scale_for(key, value):
        return show(key, value)
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return UNKNOWN if value is None else str(value)
