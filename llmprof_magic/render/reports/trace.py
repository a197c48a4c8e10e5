"""The report of a trace file from torch.profiler."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.deep.layers import operator_rows
from llmprof_magic.analysis.findings import Finding
from llmprof_magic.analysis.metrics.gpu_steps import LAUNCH_BOUND_BELOW_PCT, LAUNCH_REMEDY
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.metrics import Metrics, title_of
from llmprof_magic.data.traces import TraceTotals
from llmprof_magic.data.units import printable, show
from llmprof_magic.errors import FileError
from llmprof_magic.render.backends import html
from llmprof_magic.render.reports.layers import category_table
from llmprof_magic.render.spec.plots import PlotGrid
from llmprof_magic.render.spec.report import Card, Section, Table, Tile

if TYPE_CHECKING:
    import pandas as pd

_MAX_OPERATORS = 8
_COLUMNS = ("category", "calls", "duration_s", "share_pct")


class TraceReport:
    def __init__(self, totals: TraceTotals) -> None:
        self._totals = totals
        self._rows = operator_rows(totals.operators, "trace", None)
        busy_s = totals.gpu_busy_s
        span_s = totals.span_s
        self.summary: Metrics = {
            "wall_s": span_s,
            "gpu_busy_s": busy_s,
            "gpu_busy_pct": 100 * busy_s / span_s if busy_s is not None and span_s else None,
            "kernels": totals.kernels,
        }

    def findings(self) -> list[Finding]:
        busy_pct = self.summary["gpu_busy_pct"]
        # Work whose times were lost leaves gaps in which the GPU did not wait.
        timed = sum(operator.calls for operator in self._totals.operators)
        timed_share = timed / max(timed + self._totals.untimed_work, 1)
        if busy_pct is None or busy_pct >= LAUNCH_BOUND_BELOW_PCT * timed_share:
            return []
        message = (
            f"The GPU waited for the host {100 - busy_pct:.0f}% of the time, some of which is the "
            f"cost of tracing. {LAUNCH_REMEDY}"
        )
        return [Finding("launch_bound", message)]

    def card(self) -> Card:
        totals = self._totals
        shown = {key: show(key, value) for key, value in self.summary.items()}
        tiles = [Tile(title_of("wall_s"), shown["wall_s"], "first to last operator")]
        if totals.kernels is not None:
            tiles.append(Tile("GPU busy", shown["gpu_busy_pct"], shown["gpu_busy_s"]))
            tiles.append(Tile("Kernels", shown["kernels"]))
        body = [
            [printable(row["name"], 48), *(html.cell_text(key, row[key]) for key in _COLUMNS)]
            for row in self._rows[:_MAX_OPERATORS]
        ]
        longest = Table.of(["Longest", *map(title_of, _COLUMNS)], body, words=2)
        found = filter(None, [category_table({"Time": self._rows}), longest])
        where = "on the host" if totals.kernels is None else "on the GPU"
        return Card(
            title=printable(totals.label, 120),
            kind="trace",
            subtitle=printable(totals.hardware, 120),
            tiles=tiles,
            findings=[finding.message for finding in self.findings()],
            sections=[Section(f"Time {where}", "", [], list(found))],
            notes_below=totals.notes,
        )

    def plots(self, points: int) -> PlotGrid:
        return PlotGrid([])

    def sections(self) -> dict[str, Markup]:
        return {"Operators": html.records(self._rows, words=3)}

    def table(self) -> pd.DataFrame:
        return tables.operators(self._rows)

    def runs(self) -> dict[str, Analysis]:
        raise FileError("A torch.profiler trace has no requests, and Perfetto opens the original.")

    def saved(self) -> tuple[TraceTotals, str, Any]:
        return self._totals, "summary", self.summary
