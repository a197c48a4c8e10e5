"""The report: what every renderer needs of a result, whichever kind it is."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.storage import Result
from llmprof_magic.data.units import printable
from llmprof_magic.render.spec.icicle import Block
from llmprof_magic.render.spec.listing import Listing
from llmprof_magic.render.spec.memory import MemoryChart
from llmprof_magic.render.spec.plots import GREEN, PlotGrid

if TYPE_CHECKING:
    import pandas as pd
    from markupsafe import Markup

BEST = "★"
MAX_FINDINGS = 3
# In letters. The longest advice, after running out of memory, has about 1,000.
LONGEST_PARAGRAPH = 1200
_MAX_ROWS = 32
_MAX_NOTES = 12
# A user's label is in curly quotes, and its backticks are only letters.
_CODE = re.compile(r"“[^”]*”|(?<![^\s(])`(?P<code>[^`\s][^`]*)`(?![\w`])")


def joined(*parts: str | None, by: str = " · ") -> str:
    """Join the parts that are not empty."""
    return by.join(filter(None, parts))


def with_code(sentence: str) -> Iterator[tuple[str, bool]]:
    """Yield a sentence in pieces, each with whether backticks marked it as code."""
    sentence, reached = printable(sentence, LONGEST_PARAGRAPH).strip(), 0
    for match in _CODE.finditer(sentence):
        if code := match["code"]:
            yield sentence[reached : match.start()], False
            yield code, True
            reached = match.end()
    yield sentence[reached:], False


class Tile(NamedTuple):
    """A headline figure, with a smaller one under it."""

    title: str
    value: str
    detail: str = ""

    @property
    def letters(self) -> float:
        """Its width with its margin, in letters of its title. The value's are larger."""
        return max(len(self.title), len(self.detail), 2.1 * len(self.value)) + 3


class Verdict(NamedTuple):
    """An answer in large, coloured words, with its reason under it."""

    words: str
    colour: str
    reason: str = ""


class Cell(NamedTuple):
    text: str
    best: bool = False
    detail: str = ""
    """Extra text in brackets, which pictures leave out."""
    marked: str = ""
    """Highlighted text that follows `text`."""
    is_code: bool = False
    """Whether it is code, which one click selects."""
    colour: str = ""

    @property
    def brief(self) -> str:
        text = f"{self.text}▸{self.marked}" if self.marked else self.text
        return f"{BEST} {text}" if self.best else text

    def __str__(self) -> str:
        return f"{self.brief} ({self.detail})" if self.detail else self.brief


class Table(NamedTuple):
    """A header and rows. The first `words` columns hold words, and the others numbers."""

    rows: list[list[Cell]]
    words: int = 1

    @classmethod
    def of(
        cls, header: Sequence[str | Cell], body: Iterable[Sequence[str | Cell]], words: int = 1
    ) -> Table | None:
        """Return a table, or None if there are no rows under the header."""
        rows = [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in (header, *body)]
        return cls(rows, words) if len(rows) > 1 else None


class Section(NamedTuple):
    """A part of a card with a heading of its own."""

    title: str
    verdict: str
    icicles: list[Block]
    tables: list[Table]
    note: str = ""


@dataclass
class Fold:
    """A part of a card that a click on its title opens or closes."""

    title: str
    is_open: bool = False
    tiles: list[Tile] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    memory: MemoryChart | None = None
    listing: Listing | None = None
    table: Table | None = None
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return self == Fold(self.title, self.is_open)


@dataclass
class Card:
    """The words and figures around a result's chart, in the order in which they are shown."""

    title: str
    kind: str = "profile"
    state: str = ""
    """How the run ended, unless it ended well."""
    subtitle: str = ""
    verdict: Verdict | None = None
    headline: str = ""
    """What to conclude, in a sentence or two."""
    headline_colour: str = GREEN
    tiles: list[Tile] = field(default_factory=list)
    table_above: Table | None = None
    findings: list[str] = field(default_factory=list)
    code: str = ""
    """Python for the reader to paste."""
    memory: MemoryChart | None = None
    notes_above: list[str] = field(default_factory=list)
    chart_in_words: list[str] = field(default_factory=list)
    """Lines that stand in for the chart in plain text."""
    table_below: Table | None = None
    sections: list[Section] = field(default_factory=list)
    notes_below: list[str] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)

    def shortened(self) -> Card:
        """Return a copy with no more rows and notes than a notebook or a picture has room for."""
        table = self.table_above
        above = _first_notes(self.notes_above)
        if table and (count := len(table.rows) - 1) > _MAX_ROWS:
            table = table._replace(rows=table.rows[: _MAX_ROWS + 1])
            shown = f"The first {_MAX_ROWS} of {count} rows"
            above.append(f"{shown}; the result's `.table` has them all.")
        below = _first_notes(self.notes_below)
        folds = [replace(fold, notes=_first_notes(fold.notes)) for fold in self.folds]
        return replace(self, table_above=table, notes_above=above, notes_below=below, folds=folds)


def _first_notes(notes: list[str]) -> list[str]:
    rest = len(notes) - _MAX_NOTES
    return notes[:_MAX_NOTES] + [f"{rest} more notes are in the result's `.notes`."] * (rest > 0)


class Report(Protocol):
    """A result, ready to be shown. A new kind of result implements this to get every format."""

    def card(self) -> Card: ...

    def plots(self, points: int) -> PlotGrid:
        """Return the chart, with about `points` points in a line at most."""

    def sections(self) -> dict[str, Markup]:
        """Return the HTML that follows the card in a saved page, by its heading."""

    def table(self) -> pd.DataFrame:
        """Return the table that a CSV file holds."""

    def runs(self) -> dict[str, Analysis]:
        """Return the analysis of each run or benchmark in it, by its label."""

    def saved(self) -> tuple[Result, str, Any]:
        """Return what a JSON file holds: the data, and the key and value of derived figures."""
