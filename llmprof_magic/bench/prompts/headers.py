"""Finding a table's header, under whatever stands above it. A row of data is never taken."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llmprof_magic.bench.prompts.records import names_prompts

FIRST_ROWS = 60
_NAME = re.compile(r"[^\W\d][\w.:()-]{0,40}( [\w.()-]{1,20}){0,2}|")


class Header(NamedTuple):
    """One of a file's first rows, as it reads under one delimiter."""

    cells: list[str]
    end: int
    """The number of lines up to its end."""
    delimiter: str = ""
    after_blank: bool = False
    below: Sequence[int] = ()
    """The widths of the rows that follow it, with 0 for a blank one."""
    quoted: bool = True
    """Whether quotes have a meaning in this file."""

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def fits_the_rest(self) -> bool:
        widths = [width for width in self.below if width]
        return len(self.cells) == 1 or 2 * sum(width > 1 for width in widths) > len(widths)

    @property
    def is_names(self) -> bool:
        return all(_NAME.fullmatch(cell.strip()) for cell in self.cells)

    @property
    def heads_a_table(self) -> bool:
        """Whether it looks like a header, whatever its names are. pandas leaves the first empty."""
        several = self.filled > 1 or (len(self.cells) == 2 and not self.cells[0])
        return several and self.is_names and list(self.below[:1]) == [len(self.cells)]


def rows_of(cells: Sequence[list[str]], ends: Sequence[int], delimiter: str = "") -> list[Header]:
    widths = [len(row) if "".join(row).strip() else 0 for row in cells]
    return [
        Header(row, ends[n], delimiter, n > 0 and not widths[n - 1], widths[n + 1 :])
        for n, row in enumerate(cells)
        if widths[n]
    ]


def header_among(rows: Sequence[Header], column: str | None) -> Header | None:
    """Return the first row that names the prompts, unless it is a title or data."""
    rows = sorted(rows, key=lambda row: (row.end, -row.filled))
    for row in rows:
        if not names_prompts(row.cells, column):
            continue
        above = [other for other in rows if other.end < row.end]
        if above and not row.fits_the_rest:
            continue
        starts_anew = row.is_names and row.after_blank
        wide = len(row.cells)
        if not starts_anew and any(
            other.heads_a_table and (other.delimiter != row.delimiter or other.filled >= wide - 1)
            for other in above
        ):
            continue
        if row.filled == 1 and not starts_anew and len({other.end for other in above}) > 1:
            continue
        if row.filled > 1 or not _is_a_title(row, rows, column):
            return row
    return None


def _is_a_title(row: Header, rows: Sequence[Header], column: str | None) -> bool:
    """Whether a lone word, such as Text, only stands above the real header."""
    next_end = min((other.end for other in rows if other.end > row.end), default=0)
    return any(
        other.end == next_end and other.heads_a_table and names_prompts(other.cells, column)
        for other in rows
    )


def likeliest(rows: Sequence[Header]) -> Header:
    """Return the row whose names an error should list."""
    first = min((row for row in rows if row.heads_a_table), key=lambda row: row.end, default=None)
    return first or min(rows, key=lambda row: (row.end, -row.filled))


def delimited_header(head: str, column: str | None, *, required: bool) -> Header | None:
    """Return the header in a text's beginning. Unless one is `required`, it must have tabs."""
    delimiters = ",;\t|" if required else "\t"
    rows = [row for delimiter in delimiters for row in _split(head, delimiter)]
    header = header_among(rows, column)
    if not required and not (header and header.heads_a_table and header.fits_the_rest):
        return None
    if not rows:
        return None
    header = header or likeliest(rows)
    if len(header.cells) == 1:  # Nothing needs a delimiter, so a comma is part of the text.
        header = header._replace(delimiter="\x1f")
    if header.delimiter in "\t\x1f":  # Such files are often written with no quoting at all.
        try:
            list(_reader(head, header.delimiter, strict=True))
        except csv.Error as error:
            cut_short = len(head) >= 2**20 - 1 and "end of data" in str(error)
            return header._replace(quoted=cut_short)
    return header


@contextlib.contextmanager
def long_cells_allowed() -> Iterator[None]:
    limit = csv.field_size_limit(2**28)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _reader(text: str, delimiter: str, *, strict: bool = False) -> Iterator[tuple[list[str], int]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    with long_cells_allowed():
        yield from ((row, rows.line_num) for row in rows)


def _split(head: str, delimiter: str) -> list[Header]:
    with contextlib.suppress(csv.Error):
        found = list(itertools.islice(_reader(head, delimiter), FIRST_ROWS))
        return rows_of([cells for cells, _ in found], [end for _, end in found], delimiter)
    return []
