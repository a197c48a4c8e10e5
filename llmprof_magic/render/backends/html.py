"""HTML, from the Jinja templates in templates/. Whatever is not `Markup` is escaped.

Styles are inline, since untrusted notebooks drop style sheets. Text colours come from the page.
"""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from markupsafe import Markup, escape

from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.units import FRACTIONAL_KEYS, UNKNOWN, printable, show, unit_suffix
from llmprof_magic.render import js
from llmprof_magic.render.backends import drawing, runtime
from llmprof_magic.render.charts.folding import fold_title, split
from llmprof_magic.render.charts.frames import frame_of
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import PlotGrid
from llmprof_magic.render.spec.report import Card, Report, Table, with_code

_PAGE_POINTS = 5000
_MAX_PAGE_ROWS = 500
_LONGEST_UNBROKEN = 30


def _without_maths(text: str) -> Markup:
    """Escape text, and wrap each $ and backslash in an element, so MathJax sees no formula."""
    return Markup(re.sub(r"[$\\]", r"<span>\g<0></span>", str(escape(text))))


def _code(text: str) -> Markup:
    style = "font-size:0.93em;padding:0 0.25em;background-color:#8882;color:inherit"
    if len(text) <= _LONGEST_UNBROKEN:  # A flag would otherwise break at its hyphens.
        style += ";white-space:nowrap"
    return Markup('<code style="{}">{}</code>').format(style, _without_maths(text))


def _prose(sentence: str) -> Markup:
    """Escape a sentence of ours, and show what it has between backticks as code."""
    pieces = with_code(str(sentence))
    return Markup().join((_code if is_code else _without_maths)(text) for text, is_code in pieces)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("llmprof_magic.render"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {"show": show, "spec": spec, "tag": runtime.ELEMENT_TAG}
_TEMPLATES.filters |= {
    "text": lambda text, longest=600: _without_maths(printable(str(text), longest)),
    "prose": _prose,
    "without_maths": _without_maths,
    "printable": printable,
    "base64": lambda content: base64.b64encode(content).decode(),
    "pack": runtime.pack,
}


def compile_templates(*names: str) -> None:
    for name in names:
        _TEMPLATES.get_template(f"{name}.html")


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(f"{template}.html").render(values))


def chart(grid: PlotGrid, picture: bytes | None) -> Markup:
    """Return an element that shows `picture` until the page can draw the chart."""
    if not grid.rows:
        return Markup()
    if grid.timeline:
        return render("chart", grid=grid, picture=picture, frame=frame_of(grid))
    return render("chart", grid=grid, picture=picture, document=drawing.bokeh_document(grid))


def card(content: Card, grid: PlotGrid, pictures: Sequence[bytes | None] = (None, None)) -> Markup:
    """Return a card with its chart. The pictures are of the leading plots and the folded ones."""
    leading, folded = split(grid)
    more = {"more_chart": chart(folded, pictures[1]), "more_title": fold_title(folded)}
    values = more if folded.rows else {}
    return render("card", card=content, chart=chart(leading, pictures[0]), **values)


def script(name: str) -> Markup:
    """Return an element that runs one of our modules."""
    return Markup(f'<script type="module">{js.linked(name)}</script>')


def chart_with_picture(grid: PlotGrid, scale: float) -> Markup:
    return chart(grid, drawing.card_pictures(None, grid, scale).chart)


def page(title: str, body: Markup, sections: Mapping[str, Markup]) -> bytes:
    """Return one HTML file that works offline."""
    values = {"title": title, "body": body, "sections": sections, "runtime": runtime.runtime()}
    return render("page", script=script("page.js"), **values).encode()


def report_page(report: Report) -> bytes:
    content = report.card()
    drawn = chart_with_picture(report.plots(_PAGE_POINTS), 2)
    body = render("card", card=content, chart=drawn, unfolded=True)
    return page(content.title, body, report.sections())


def records(rows: Sequence[Mapping[str, Any]], words: int = 1) -> Markup:
    """Return rows as a table, without the columns that have no value."""
    keys = [key for key in (rows[0] if rows else ()) if any(row[key] is not None for row in rows)]
    cells = ([cell_text(key, row[key]) for key in keys] for row in rows[:_MAX_PAGE_ROWS])
    notes = []
    if len(rows) > _MAX_PAGE_ROWS:
        notes.append(f"The first {_MAX_PAGE_ROWS} of {len(rows):,} rows.")
    table = Table.of([title_of(key) for key in keys], cells, words)
    return render("table", content=table, notes=notes) if table else Markup()


def cell_text(key: str, value: Any) -> str:
    if isinstance(value, int | float) and (unit_suffix(key) or key in FRACTIONAL_KEYS):
        return show(key, value)
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return UNKNOWN if value is None else str(value)
