"""Finding a table's header row, which may have titles or comments above it."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmprof_magic.bench.prompts.records import names_prompts
from llmprof_magic.data.units import MIB

FIRST_ROWS = 60  # The header is looked for among this many rows.
_NO_DELIMITER = "\x1f"  # A CSV reader needs a delimiter, and no text holds this one.
# A plausible column name: up to three short words, or nothing.
_NAME = re.compile(r"[^\W\d][\w.:()-]{0,40}( [\w.()-]{1,20}){0,2}|")


class Header(NamedTuple):
    """A candidate for the header: one of a file's first rows, split at one delimiter."""

    cells: list[str]
    end: int
    """The number of the line on which it ends."""
    delimiter: str = ""
    after_blank: bool = False
    below: Sequence[int] = ()
    """The widths of the rows that follow it, with 0 for a blank one."""
    quoted: bool = True
    """Whether this file uses quotes to enclose cells."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def matches_rows_below(self) -> bool:
        widths = [width for width in self.below if width]
        return len(self.cells) == 1 or 2 * sum(width > 1 for width in widths) > len(widths)

    @property
    def has_only_names(self) -> bool:
        return all(_NAME.fullmatch(cell.strip()) for cell in self.cells)

    @property
    def looks_like_header(self) -> bool:
        """Whether it is a row of names with data below. pandas leaves the first name empty."""
        several = self.filled > 1 or (len(self.cells) == 2 and not self.cells[0])
        return several and self.has_only_names and list(self.below[:1]) == [len(self.cells)]


def rows_of(cells: Sequence[list[str]], ends: Sequence[int], delimiter: str = "") -> list[Header]:
    widths = [len(row) if "".join(row).strip() else 0 for row in cells]
    return [
        Header(row, ends[n], delimiter, n > 0 and not widths[n - 1], widths[n + 1 :])
        for n, row in enumerate(cells)
        if widths[n]
    ]


def header_among(rows: Sequence[Header], column: str | None) -> Header | None:
    """Return the first row with a name for the prompts' column that is not a title or data."""
    rows = sorted(rows, key=lambda row: (row.end, -row.filled))
    for row in rows:
        if not names_prompts(row.cells, column):
            continue
        above = [other for other in rows if other.end < row.end]
        if above and not row.matches_rows_below:
            continue
        starts_a_table = row.has_only_names and row.after_blank
        width = len(row.cells)
        # Under another header, this row is data that happens to hold such a word.
        if not starts_a_table and any(
            other.looks_like_header
            and (other.delimiter != row.delimiter or other.filled >= width - 1)
            for other in above
        ):
            continue
        # So is a single word that has several lines above it.
        if row.filled == 1 and not starts_a_table and len({other.end for other in above}) > 1:
            continue
        if row.filled > 1 or not _is_a_title(row, rows, column):
            return row
    return None


def _is_a_title(row: Header, rows: Sequence[Header], column: str | None) -> bool:
    """Whether a single word, such as "Text", is a title just above the real header."""
    next_end = min((other.end for other in rows if other.end > row.end), default=0)
    return any(
        other.end == next_end and other.looks_like_header and names_prompts(other.cells, column)
        for other in rows
    )


def likeliest(rows: Sequence[Header]) -> Header:
    """Return the row that is most likely the header, so that an error can list its names."""
    first = min(
        (row for row in rows if row.looks_like_header), key=lambda row: row.end, default=None
    )
    return first or min(rows, key=lambda row: (row.end, -row.filled))


def delimited_header(head: str, column: str | None, *, required: bool) -> Header | None:
    """Find the header at the start of a text. Unless it is `required`, only tabs delimit."""
    delimiters = ",;\t|" if required else "\t"
    rows = [row for delimiter in delimiters for row in _split(head, delimiter)]
    header = header_among(rows, column)
    if not required and not (header and header.looks_like_header and header.matches_rows_below):
        return None
    if not rows:
        return None
    header = header or likeliest(rows)
    if len(header.cells) == 1:  # With a single column, a comma is part of the text.
        header = header._replace(delimiter=_NO_DELIMITER)
    if header.delimiter in ("\t", _NO_DELIMITER):  # Such files often have no quoting at all.
        try:
            list(_reader(head, header.delimiter, strict=True))
        except csv.Error as error:
            is_truncated = len(head) >= MIB - 1 and "end of data" in str(error)
            return header._replace(quoted=is_truncated)
    return header


def _reader(text: str, delimiter: str, *, strict: bool = False) -> Iterator[tuple[list[str], int]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((row, rows.line_num) for row in rows)


def _split(head: str, delimiter: str) -> list[Header]:
    with contextlib.suppress(csv.Error):
        found = list(itertools.islice(_reader(head, delimiter), FIRST_ROWS))
        return rows_of([cells for cells, _ in found], [end for _, end in found], delimiter)
    return []
