"""A card as plain text, for terminals and for front ends that show no HTML."""

from llmprof_magic.data.units import printable
from llmprof_magic.render.spec.listing import Listing
from llmprof_magic.render.spec.memory import MemoryChart
from llmprof_magic.render.spec.report import (
    LONGEST_PARAGRAPH,
    Card,
    Fold,
    Section,
    Table,
    Tile,
    joined,
)

_LONGEST_UNTITLED = 600


def text_of(card: Card) -> str:
    lines = [f"{card.verdict.words}. {card.verdict.reason}".rstrip()] if card.verdict else []
    lines += [*_tile_lines(card.tiles), *filter(None, [card.headline])]
    lines += [*table_lines(card.table_above), *card.findings, *_memory_lines(card.memory)]
    lines += [*card.notes_above, *card.chart_in_words, *table_lines(card.table_below)]
    lines += [*_section_lines(card.sections), *card.notes_below]
    for fold in card.folds:  # Plain text cannot be unfolded by a click, so it has everything.
        own = _fold_lines(fold)
        if own == fold.notes and len(brief := " ".join(own)) < _LONGEST_UNTITLED:
            lines.append(brief)  # Whole sentences need no title.
        else:
            lines += [f"{fold.title}:", *(f"  {line}" for line in own)]
    heading = joined(card.title, card.state, card.subtitle, by=" | ")
    lines = [heading, *(f"  {line}" for line in lines)]
    lines = [printable(line, LONGEST_PARAGRAPH) for line in lines]
    if card.code:  # The code is neither indented nor cut short, so that it can be pasted.
        lines += ["", *(printable(line, 10**6) for line in card.code.split("\n"))]
    return "\n".join(lines)


def _fold_lines(fold: Fold) -> list[str]:
    return [
        *_tile_lines(fold.tiles),
        *fold.findings,
        *_memory_lines(fold.memory),
        *_listing_lines(fold.listing),
        *table_lines(fold.table),
        *_section_lines(fold.sections),
        *fold.notes,
    ]


def _tile_lines(tiles: list[Tile]) -> list[str]:
    width = max((len(tile.title) for tile in tiles), default=0)
    widest = max([9, *(len(tile.value) for tile in tiles)])
    return [f"{t.title:<{width}}  {t.value:>{widest}}  {t.detail}".rstrip() for t in tiles]


def _memory_lines(memory: MemoryChart | None) -> list[str]:
    return memory.sentences() if memory else []


def _listing_lines(listing: Listing | None) -> list[str]:
    if listing is None:
        return []
    rows = (
        [f"{row.line or '':>3}", printable(" " * row.indent + row.text, 48), *row.figures]
        for row in listing.lines
    )
    table = Table.of([listing.first_title, "", *listing.titles], rows, words=2)
    return [*table_lines(table), *filter(None, [listing.caption])]


def _section_lines(sections: list[Section]) -> list[str]:
    lines = []
    for section in sections:
        lines.append(joined(section.title, section.verdict, by=": "))
        lines += [line for table in section.tables for line in table_lines(table)]
    return lines


def table_lines(table: Table | None) -> list[str]:
    if table is None:
        return []
    columns = [[str(cell) for cell in column] for column in zip(*table.rows, strict=True)]
    for number, column in enumerate(columns):
        pad = str.ljust if number < table.words or table.rows[0][number].is_code else str.rjust
        width = max(map(len, column))
        column[:] = [pad(text, width) for text in column]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
