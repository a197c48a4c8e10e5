"""The report of a notebook's runs, and the single line that stands under an automatic one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.findings import findings
from llmprof_magic.analysis.history import (
    HISTORY_KEYS,
    energy_j,
    history_rows,
    slowdown,
    slowdown_in_words,
)
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.metrics import heading_of, title_of
from llmprof_magic.data.recording import Kept, Recording
from llmprof_magic.data.units import MIB, counted, printable, show
from llmprof_magic.errors import FileError
from llmprof_magic.render.backends import html
from llmprof_magic.render.reports.run import line_that_frees
from llmprof_magic.render.spec.plots import (
    BLUE,
    GREEN,
    ORANGE,
    RED,
    Axis,
    Box,
    Plot,
    PlotGrid,
    in_pairs,
)
from llmprof_magic.render.spec.report import Card, Table, joined

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 12
_MAX_BARS = 300
_MAX_SLOWER = 3
_PANELS = {"torch_end_bytes": GREEN, "ram_end_bytes": BLUE, "wall_s": ORANGE, "energy_j": RED}
_COLUMNS = ("wall_s", "energy_j", "output_tokens", "ram_kept_bytes", "torch_kept_bytes")
_OF_MEMORY = ("stale_memory", "memory_leak", "duplicate_model")


class HistoryReport:
    def __init__(self, analyses: Sequence[Analysis]) -> None:
        self._rows = list(history_rows(analyses))

    def card(self) -> Card:
        rows = self._rows
        keys = [key for key in _COLUMNS if any(_figure(key, row[key]) for row in rows)]
        body = [
            [str(number), _name(row), *(_figure(key, row[key]) for key in keys)]
            for number, row in list(enumerate(rows))[-_MAX_ROWS:]
        ]
        slower = [
            f"Run {number}, “{printable(row['label'], 60)}”, took {show('_s', row['wall_s'])}: "
            f"{slowdown_in_words(row['slowdown'])}."
            for number, row in enumerate(rows)
            if row["slowdown"]
        ]
        notes = []
        if not rows:
            notes.append("Nothing has been profiled yet. `%llmprof_auto on` profiles every cell.")
        elif len(rows) > _MAX_ROWS:
            notes.append(f"The last {_MAX_ROWS} of {len(rows):,} runs; `.table` has them all.")
        kernels = max((row["kernel"] for row in rows), default=1)
        return Card(
            title="History",
            kind="history",
            subtitle=counted(len(rows), "run") + f" in {kernels} kernels" * (kernels > 1),
            findings=slower[-_MAX_SLOWER:],
            table_below=Table.of(["Run", "", *map(heading_of, keys)], body, words=2),
            notes_below=notes,
        )

    def plots(self, points: int) -> PlotGrid:
        shown = list(enumerate(self._rows))[-min(points, _MAX_BARS) :]
        plots = []
        for key, colour in _PANELS.items():
            if known := [(number, row) for number, row in shown if row[key]]:
                y, size = Axis.fitting(key, max(row[key] for _, row in known))
                bars = [
                    Box(n - 0.4, n + 0.4, 0, row[key] / size, colour, 0.85, _bar_label(row, key))
                    for n, row in known
                ]
                x = Axis(shown[0][0] - 0.6, max(shown[-1][0], shown[0][0] + 5) + 0.6, "run")
                title = f"{title_of(key)} ({y.title})"
                plots.append(Plot(title, x, Axis(0, y.high), 110, boxes=bars))
        return PlotGrid(in_pairs(plots))

    def sections(self) -> dict[str, Markup]:
        return {"Runs": html.records(self._rows, words=3)}

    def table(self) -> pd.DataFrame:
        table = tables.of_rows(self._rows, list(HISTORY_KEYS))
        return table.astype({"slowdown": np.float64, "output_tokens": np.float64}).rename_axis(
            "run"
        )

    def runs(self) -> NoReturn:
        raise FileError("Save each result of a history by itself.")

    saved = runs


def _name(row: Mapping[str, Any]) -> str:
    return printable(row["label"], 48) + ("" if row["status"] == "ok" else f" ({row['status']})")


def _bar_label(row: Mapping[str, Any], key: str) -> str:
    return f"{_name(row)}: {show(key, row[key])}"


def _figure(key: str, value: float | None) -> str:
    """Return a figure, or nothing if it is unknown or too small to matter."""
    if not value or not key.endswith("_bytes"):
        return show(key, value) if value else ""
    return ("+" if value > 0 else "") + show(key, value) if abs(value) >= MIB else ""


def one_line(recording: Recording) -> str:
    """Return the few figures that stand under a cell which was profiled automatically."""
    kept = recording.kept or Kept()
    parts = [show("_s", recording.wall_s)]
    for name, size in (("RAM", kept.ram_bytes), ("VRAM", kept.torch_bytes)):
        if change := _figure("_bytes", size):
            parts.append(f"{name} {change}")
    if ratio := slowdown(recording):
        parts.append(slowdown_in_words(ratio))
    # Analysing takes longer than most cells do, so only those with something to show get it.
    if recording.tracks or recording.calls or recording.out_of_memory or parts[1:]:
        parts += _from_the_analysis(Analysis(recording))
    return joined(*parts)


def _from_the_analysis(analysis: Analysis) -> Iterator[str]:
    summary, recording = analysis.summary, analysis.recording
    if (tokens := summary["output_tokens"]) and (rate := summary["output_tokens_per_s"]):
        yield f"{counted(tokens, 'token')} at {show('tokens_per_s', rate)}"
    if (joules := energy_j(analysis)) and "gpu_energy_j" not in analysis.rough_keys:
        yield show("_j", joules)
    found = (each.message for each in findings(analysis) if each.code in _OF_MEMORY)
    yield next(found, "")
    if code := line_that_frees(recording):
        yield f"To free memory: {code}"
