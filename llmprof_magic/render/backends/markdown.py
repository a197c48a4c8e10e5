"""A card as Markdown, for a pull request or a job's summary."""

import re

from llmprof_magic.data.units import printable
from llmprof_magic.render.spec.listing import Listing
from llmprof_magic.render.spec.memory import MemoryChart
from llmprof_magic.render.spec.report import Report, Section, Table, Tile, joined, with_code

# What must be escaped: markup, maths, mentions, an underscore at the edge of a word, and anything
# that would become a link or a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]<>|~$&#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]|(?<=^\d)[.)](?= )"
)


def markdown_of(report: Report) -> bytes:
    card = report.card()
    blocks = [
        "## " + _escaped(joined(card.title, card.state)),
        _escaped(card.subtitle),
        _tiles(card.tiles),
        _prose(card.headline),
        _table(card.table_above),
        card.code and _fenced(card.code, "python"),
        _bullets([*card.findings, *_in_words(card.memory), *card.notes_above]),
        _table(card.table_below),
        *_sections(card.sections, "###"),
        _bullets(card.notes_below),
    ]
    for fold in card.folds:
        blocks += [
            f"### {_escaped(fold.title)}",
            _tiles(fold.tiles),
            _bullets([*fold.findings, *_in_words(fold.memory)]),
            _listing(fold.listing),
            _table(fold.table),
            *_sections(fold.sections, "####"),
            _bullets(fold.notes),
        ]
    return (joined(*blocks, by="\n\n") + "\n").encode(errors="replace")


def _tiles(tiles: list[Tile]) -> str:
    return _table(Table.of(["Figure", "Value", ""], tiles))


def _in_words(memory: MemoryChart | None) -> list[str]:
    return memory.sentences() if memory else []


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {_prose(sentence)}" for sentence in sentences)


def _listing(listing: Listing | None) -> str:
    if listing is None:
        return ""
    rows = (
        [str(row.line), row.text, *row.figures]
        if row.line
        else ["", f"{'·' * (row.indent // 3)} {row.text}", *row.figures]
        for row in listing.lines
    )
    return _table(Table.of([listing.first_title, "", *listing.titles], rows, words=2))


def _sections(sections: list[Section], level: str) -> list[str]:
    blocks = []
    for section in sections:
        blocks += [f"{level} {_escaped(section.title)}", _prose(section.verdict)]
        blocks += [*map(_table, section.tables), _prose(section.note)]
    return blocks


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text, 600).strip())


def _prose(sentence: str) -> str:
    """Escape a sentence, but for its code. That has no backtick, and so cannot end early."""
    return "".join(
        f"`{piece}`" if is_code else _SPECIAL.sub(r"\\\g<0>", piece)
        for piece, is_code in with_code(sentence)
    )


def _fenced(text: str, language: str) -> str:
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}{language}\n{text}\n{fence}"


def _table(table: Table | None) -> str:
    if table is None:
        return ""
    header, *body = ([_escaped(str(cell)) for cell in row] for row in table.rows)
    rule = ["---" if column < table.words else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
