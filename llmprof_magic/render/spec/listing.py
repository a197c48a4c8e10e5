"""The profiled code and the functions that it called, with a bar beside each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llmprof_magic.analysis.functions.tree import Functions
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.lines import line_rows
from llmprof_magic.data.channels import MIN_COUNTER_INTERVAL_S
from llmprof_magic.data.functions import Stay
from llmprof_magic.data.lines import SourceLine, Visit
from llmprof_magic.data.metrics import heading_of
from llmprof_magic.data.units import MIB, counted, show
from llmprof_magic.render.spec.functions import chosen_functions, nested
from llmprof_magic.render.spec.totals import summed_title

_MAX_ROWS = 20
_NO_LINE = 0
_INDENT = 3  # Of a function under its caller, in letters.
_CHART_PIXELS = 800
_MAX_STRETCHES = 40  # For each line, to keep the card small.
_MIN_SHARE_PCT = 0.5  # A line that took less of the time shows no share and no energy.
_KEYS = (
    "ram_increase_bytes",
    "torch_increase_bytes",
    "gpu_energy_j",
    "cpu_energy_j",
    "output_tokens",
)


class ListedLine(NamedTuple):
    line: int | None
    """None for a function, which the nearest line above it called."""
    indent: int
    text: str
    share_pct: float
    figures: list[str]
    stretches: list[tuple[float, float]]
    """When it ran, as starts and ends in seconds."""
    defined_at: str = ""
    is_folded: bool = False
    """Whether it is shown only after a click."""


class Listing(NamedTuple):
    titles: list[str]
    rows: list[ListedLine]
    caption: str

    @property
    def lines(self) -> list[ListedLine]:
        """The rows that are always shown."""
        return [row for row in self.rows if not row.is_folded]

    @property
    def first_title(self) -> str:
        return "Line" if any(row.line for row in self.rows) else ""


def listing_of(analysis: Analysis, functions: Functions) -> Listing | None:
    """Return the card's listing, unless it would have only one row."""
    recording = analysis.recording
    rows = {row["line"]: row for row in line_rows(analysis)} if recording.visits else {}
    source = {each.line: each for each in recording.source}
    for line, row in rows.items():
        source.setdefault(line, SourceLine(line, 0, row["source"] or f"line {line}"))
    shown = sorted(source)
    remarks = []
    if len(shown) > _MAX_ROWS:
        longest = sorted(rows, key=lambda line: -rows[line]["duration_s"])[:_MAX_ROWS]
        shown = sorted([n for n in longest if (rows[n]["share_pct"] or 0) >= 0.1] or longest)
        longest_of = f"The {len(shown)} longest of {len(rows):,} lines"
        remarks.append(f"{longest_of}; the result's `.lines` has them all.")
    if rows:
        by_line = functions.by_line()
        callees = {line: by_line.get(line, []) for line in shown if line in rows}
    else:  # A `with` block has no lines.
        callees = {_NO_LINE: [callee for root in functions.roots for callee in root.callees]}
    lines_s = {line: row["duration_s"] for line, row in rows.items()}
    few, more = chosen_functions(callees, lines_s | {_NO_LINE: recording.wall_s})
    if len(rows) < 2 and not few:
        return None
    if few or any(not rows[line]["exact"] for line in shown if line in rows):
        remarks.append("≈ marks a time that is estimated from samples.")
    if len(analysis.runs) > 1:
        remarks.append(f"Times and tokens are sums over {counted(len(analysis.runs), 'run')}.")
    every_row = [*rows.values(), *(branch.row for branch in few)]
    keys = [key for key in _KEYS if any(_figure(row, key) for row in every_row)]
    pixel_s = recording.wall_s / _CHART_PIXELS
    visits = defaultdict(list)
    for visit in recording.visits:
        visits[visit.line].append(visit)

    def function_rows(line: int, indent: int) -> Iterator[ListedLine]:
        for branch, level in nested(callees.get(line, ()), few, more, level=int(line != _NO_LINE)):
            function = branch.function
            yield ListedLine(
                None,
                indent + _INDENT * level,
                function.short_name,
                branch.row["share_pct"] or 0,
                [*_figures(branch.row, keys)],
                _stretches([recording.stays[place] for place in branch.stays], pixel_s),
                f"{function.file}, line {function.line}",
                is_folded=branch not in few,
            )

    listed = [*function_rows(_NO_LINE, 0)]
    for line in shown if rows else ():
        row, code = rows.get(line, {}), source[line]
        figures = [*_figures(row, keys)] if row else [""] * (2 + len(keys))
        share_pct, own = row.get("share_pct") or 0, _stretches(visits[line], pixel_s)
        listed.append(ListedLine(line, code.indent, code.text, share_pct, figures, own))
        listed += function_rows(line, code.indent)
    titles = [summed_title(analysis, key, heading_of(key)) for key in keys]
    return Listing(["Time", "Share", *titles], listed, " ".join(remarks))


def marked_if_rough(key: str, value: float | None, rough: bool) -> str:
    return ("≈ " if rough else "") + show(key, value)


def energy_is_rough(row: Mapping[str, Any]) -> bool:
    """Return whether a line, span or phase was too short for the energy counters."""
    return bool(row["energy_rough"] or row["duration_s"] < MIN_COUNTER_INTERVAL_S)


def _figures(row: dict[str, Any], keys: Sequence[str]) -> Iterator[str]:
    negligible = (row["share_pct"] or 0) < _MIN_SHARE_PCT
    yield marked_if_rough("_s", row["duration_s"], not row.get("exact"))
    yield "" if negligible else f"{row['share_pct']:.0f}%"
    yield from (_figure(row, key) for key in keys)


def _figure(row: dict[str, Any], key: str) -> str:
    """Return a cell's text, or nothing for a figure that is too small to matter."""
    value = row[key]
    if key.endswith("_bytes"):
        return f"+{show(key, value)}" if value and value >= MIB else ""
    if key.endswith("_j") and value:
        if (row["share_pct"] or 0) < _MIN_SHARE_PCT:
            return ""
        return marked_if_rough(key, value, energy_is_rough(row) or not row.get("exact"))
    return show(key, value) if value else ""


def _stretches(items: Sequence[Visit | Stay], pixel_s: float) -> list[tuple[float, float]]:
    """Return when some code ran. Nearby stretches are merged until they are few enough."""
    own = [(item.start_s, item.end_s) for item in items if item.duration_s]
    gap_s = pixel_s / 2 or 1.0
    while len(own := _merged(own, gap_s)) > _MAX_STRETCHES:
        gap_s *= 2
    return [(round(start, 4), round(end, 4)) for start, end in own]


def _merged(stretches: list[tuple[float, float]], gap_s: float) -> list[tuple[float, float]]:
    merged = stretches[:1]
    for start, end in stretches[1:]:
        if start - merged[-1][1] < gap_s:
            start, _ = merged.pop()
        merged.append((start, end))
    return merged
