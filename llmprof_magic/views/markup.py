"""The pieces of HTML that the live widget, the card and the saved page share.

Styles are inline, since untrusted notebooks drop style sheets. Colours come from the page.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from llmprof_magic.recording.model import Recording
from llmprof_magic.views import headline
from llmprof_magic.views.chart import ORANGE, RED
from llmprof_magic.views.headline import Tile

# An output's forms by MIME type, and their metadata.
Bundle = tuple[dict[str, Any], dict[str, Any]]

_FAINT = "opacity:0.72"
FRAME_STYLE = "max-width:980px;font-family:system-ui,sans-serif;font-size:13px;line-height:1.35"


def text(value: str, longest: int = 400) -> str:
    """Users' text as one line of HTML."""
    return without_maths(escape(headline.printable(value, longest)))


def without_maths(html: str) -> str:
    """MathJax finds no delimiter, nor a pair of them, across elements."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html)


def head(recording: Recording, state: str, tiles: Iterable[Tile]) -> str:
    """The label, how the run stands, the hardware and the headline figures."""
    colour = "" if state == "running" else f"color:{RED};"
    badge = f'<b style="{colour}margin-right:10px">{text(state)}</b> ' if state else ""
    strip = "".join(
        '<div style="display:inline-block;vertical-align:top;margin:0 22px 8px 0">'
        f'<div style="font-size:12px;{_FAINT}">{text(tile.title)}</div>'
        f'<div style="font-size:20px;font-weight:600">{text(tile.value)}</div>'
        f'<div style="font-size:11px;{_FAINT}">{text(tile.detail)}</div></div>'
        for tile in tiles
    )
    return (
        '<div style="margin:4px 0 8px">'
        f'<b style="font-size:15px;margin-right:10px">{text(headline.title(recording))}</b> '
        f'{badge}<span style="{_FAINT}">{text(headline.setting(recording))}</span></div>'
        f"<div>{strip}</div>"
    )


def hints(sentences: Iterable[str]) -> str:
    style = f"margin:4px 0;padding-left:8px;border-left:3px solid {ORANGE}"
    return "".join(
        f'<div class="llmprof-finding" style="{style}">{text(s)}</div>' for s in sentences
    )


def title(words: str) -> str:
    return f'<div style="margin:4px 0"><b style="font-size:15px">{text(words, 200)}</b></div>'


class Strong(str):
    """A table's cell that is bold."""


def lines(sentences: Iterable[str]) -> str:
    style = f"font-size:12px;margin:2px 0;{_FAINT}"
    return "".join(f'<div style="{style}">{text(sentence, 600)}</div>' for sentence in sentences)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are words, and the others numbers."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="padding:2px 10px;text-align:{"left" if i < left else "right"}">'
                f"{f'<b>{text(cell)}</b>' if isinstance(cell, Strong) else text(cell)}</{tag}>"
                for i, cell in enumerate(cells)
            )
        )

    return (
        '<table style="margin:8px 0;font-size:12px;border-collapse:collapse">'
        f"<thead>{row('th', header)}</thead>"
        f"<tbody>{''.join(row('td', cells) for cells in rows)}</tbody></table>"
    )
