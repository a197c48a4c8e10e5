"""Finding the column of prompts in a table, under whatever stands above its header."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmprof_magic.data.units import listed
from llmprof_magic.errors import FileError

NOT_BLANK = re.compile(r"\S")
_USUAL_NAMES = ("prompt", "text", "input", "input text", "question", "sentence", "instruction")
_MOST_TITLE_ROWS = 30
_HEAD_LETTERS = 1_000_000


class _Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _matches(names: Sequence[str], column: str | None) -> list[int]:
    wanted = _USUAL_NAMES if column is None else (_plain(column),)
    return [place for place, name in enumerate(names) if _plain(name) in wanted]


def position_of(names: Sequence[str], column: str | None) -> int:
    """Return the position of `column`, or else of a usual name for prompts, in any letter case."""
    found = _matches(names, column)
    if len(found) == 1:
        return found[0]
    if found:
        both = listed([repr(names[place].strip()) for place in found[:6]])
        fix = "rename one" if column else "choose one with --column"
        raise FileError(f"the columns {both} could each be the prompts; {fix}")
    there = listed([repr(name.strip()[:40]) for name in names[:12] if name.strip()]) or "none"
    if column:
        raise FileError(f"there is no column {column!r}; the columns are {there}")
    raise FileError(
        f"no column is named prompt or text (the columns are {there}); choose one with --column, "
        "or for a file of one prompt a line and no header, end its name in .txt"
    )


def has_tabbed_header(text: str) -> bool:
    return any(len(row.names) > 1 and _matches(row.names, None) for row in _first_rows(text, "\t"))


def column_of(text: str, column: str | None) -> Iterator[str]:
    rows = [row for delimiter in ",;\t|" for row in _first_rows(text, delimiter)]
    if not rows:
        return
    # A title has fewer cells than the header, and a wrong delimiter gives fewer than the right one.
    header = max(
        [row for row in rows if _matches(row.names, column)] or rows,
        key=lambda row: (sum(bool(name.strip()) for name in row.names), -row.row),
    )
    place = position_of(header.names, column)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield from _cells(text, header, place)
    finally:
        csv.field_size_limit(limit)


def _reader(text: str, delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline=None)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _first_rows(text: str, delimiter: str) -> Iterator[_Header]:
    with contextlib.suppress(csv.Error):
        rows = enumerate(_reader(text[:_HEAD_LETTERS], delimiter))
        filled = (_Header(delimiter, *row) for row in rows if "".join(row[1]).strip())
        yield from itertools.islice(filled, _MOST_TITLE_ROWS)


def _cells(text: str, header: _Header, place: int) -> Iterator[str]:
    width = len(header.names)
    # In a single column nothing needs a delimiter, so a comma is part of the text.
    delimiter = header.delimiter if width > 1 else "\x1f"
    try:
        rows = list(_reader(text, delimiter, strict=True))
    except csv.Error as error:
        if width > 1 and delimiter != "\t":
            raise FileError(
                f"a quote is not closed, or not doubled inside a text ({error})"
            ) from None
        # Such files are often written with no quoting at all.
        rows = [line.rstrip("\n").split(delimiter) for line in io.StringIO(text, newline=None)]
    for number, row in enumerate(rows[header.row + 1 :], header.row + 2):
        if "".join(row[width:]).strip():
            raise FileError(
                f"row {number} has {len(row)} cells and the header has {width}; "
                f"put quotes around texts that hold {delimiter!r}"
            )
        if place < len(row) and row != header.names:  # Joined files repeat their header.
            yield row[place]
