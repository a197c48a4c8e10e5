"""The report of a comparison: the columns that people read first, its notes and its charts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.compare import ComparisonAnalysis, RowAnalysis
from llmprof_magic.analysis.compare_notes import comparison_notes
from llmprof_magic.analysis.findings import findings
from llmprof_magic.analysis.run import Analysis
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.units import printable, show
from llmprof_magic.render import html
from llmprof_magic.render.comparison_plots import plots_of
from llmprof_magic.render.layers import compared_sections
from llmprof_magic.render.report import BEST, MAX_FINDINGS, Card, Cell, Table
from llmprof_magic.render.spec import PlotGrid

if TYPE_CHECKING:
    import pandas as pd

_SHORT_TITLES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "gpu_energy_per_token_j": "Per token",
    "load_s": "Load",
    "load_ram_peak_bytes": "Load RAM",
}


class ComparisonReport:
    def __init__(self, analysis: ComparisonAnalysis) -> None:
        self._analysis = analysis

    def card(self) -> Card:
        notes = [note.message for note in comparison_notes(self._analysis)]
        return Card(
            title=printable(self._analysis.data.label, 120),
            kind="comparison",
            table_above=self._ranking(),
            findings=self._findings(),
            notes_above=[self._caption(), *notes],
            sections=compared_sections(
                {row.label: row.recording for row in self._analysis.data.rows}
            ),
        )

    def plots(self, points: int) -> PlotGrid:
        return plots_of(self._analysis, points)

    def sections(self) -> dict[str, Markup]:
        return {"All figures": html.records(self._analysis.rows)}

    def table(self) -> pd.DataFrame:
        return tables.comparison(self._analysis).reset_index()

    def runs(self) -> dict[str, Analysis]:
        return {entry.label: entry.analysis for entry in self._analysis.entries}

    def saved(self) -> tuple[ComparisonData, str, Any]:
        return self._analysis.data, "table", self._analysis.rows

    def _keys(self) -> list[str]:
        analysis = self._analysis
        speed = ["ttft_s", "tpot_s"] if analysis.has_tokens else ["forward_latency_s", "cpu_s"]
        if analysis.has_tokens and not analysis.all_have("ttft_s"):
            speed.append("latency_s")
        energy = "gpu_energy_per_token_j" if analysis.has_tokens else "gpu_energy_j"
        wanted = [
            analysis.metric,
            *speed,
            analysis.memory_key,
            energy,
            "load_s",
            "load_ram_peak_bytes",
        ]
        entries = analysis.entries
        return [k for k in dict.fromkeys(wanted) if any(e.metrics[k] is not None for e in entries)]

    def _ranking(self) -> Table | None:
        """Return a line per row. Its number names a row in the charts."""
        analysis, keys = self._analysis, self._keys()
        # Totals grow with the number of runs, so they have a best only where those are equal.
        alike = len({entry.metrics["runs"] for entry in analysis.measured}) == 1
        totals = ("wall_s", "cpu_s", "gpu_energy_j")
        best = {key: analysis.best(key) if alike or key not in totals else None for key in keys}
        rows = []
        for number, entry in enumerate(analysis.entries, 1):
            cells = [Cell(f"{number}  {printable(entry.label, 70)}")]
            for key in keys:
                value = entry.metrics[key]
                is_best = entry.measured and value is not None and value == best[key]
                cells.append(Cell(show(key, value), is_best))
            rows.append([*cells, self._ratio(entry), self._verdict(entry)])
        titles = [_SHORT_TITLES.get(key) or analysis.metrics[key].title for key in keys]
        return Table.of(["", *titles, "Ratio", "Verdict"], rows)

    def _ratio(self, entry: RowAnalysis) -> Cell:
        def times(ratio: float) -> str:
            return f"{ratio:.2f}" if 0.1 <= ratio < 10 else f"{ratio:.3g}"

        value, low, high = self._analysis.ratio(entry) or (None, None, None)
        if value is None or entry is self._analysis.baseline:
            return Cell("")
        return Cell(times(value), detail=f"{times(low)} to {times(high)}" if low and high else "")

    def _verdict(self, entry: RowAnalysis) -> Cell:
        status = entry.recording.status
        if not entry.measured:
            return Cell("failed" if status == "error" else status)
        return Cell(self._analysis.verdict(entry) + ("" if status == "ok" else f", {status}"))

    def _caption(self) -> str:
        analysis = self._analysis
        paired = any(analysis.paired(e) for e in analysis.measured if e is not analysis.baseline)
        return (
            f"Ratio: {analysis.metrics[analysis.metric].title} over the baseline's, with its "
            f"{'paired ' if paired else ''}95% interval. {BEST} marks the best value."
        )

    def _findings(self) -> list[str]:
        """Return each kind of finding once, from the first row that has it."""
        found: dict[str, str] = {}
        for entry in self._analysis.entries:
            for code, message in findings(entry.analysis):
                found.setdefault(code, f"{printable(entry.label, 70)}: {message}")
        return list(found.values())[:MAX_FINDINGS]
