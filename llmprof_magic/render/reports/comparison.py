"""The report of a comparison: which row to pick, a table of the main figures, and charts."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.notes import comparison_notes
from llmprof_magic.analysis.compare.recommendation import headline
from llmprof_magic.analysis.compare.rows import RowAnalysis
from llmprof_magic.analysis.findings import Finding, findings, without_repeats
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.metrics import METRICS, Metric, heading_of
from llmprof_magic.data.units import UNKNOWN, printable, times
from llmprof_magic.render.backends import html
from llmprof_magic.render.charts.comparison import plots_of
from llmprof_magic.render.reports.layers import compared_sections
from llmprof_magic.render.reports.outputs import output_sections
from llmprof_magic.render.reports.run import hardware_of
from llmprof_magic.render.spec.listing import marked_if_rough
from llmprof_magic.render.spec.plots import GREEN, PlotGrid
from llmprof_magic.render.spec.report import BEST, MAX_FINDINGS, Card, Cell, Table, joined

if TYPE_CHECKING:
    import pandas as pd

_AGAINST_A_REFERENCE = ("kl_divergence", "top1_agreement_pct")
_MAX_NAMES = 3
# The card leaves these notes out, since its caption and its section of outputs say the same.
_NOT_ON_THE_CARD = ("process_noise", "outputs_differ")


class ComparisonReport:
    def __init__(self, analysis: ComparisonAnalysis) -> None:
        self._analysis = analysis

    def card(self) -> Card:
        analysis = self._analysis
        data = analysis.data
        best = analysis.decision.best
        outputs = output_sections(analysis.entries)
        notes = comparison_notes(analysis)
        hidden = _NOT_ON_THE_CARD if outputs else _NOT_ON_THE_CARD[:1]
        changed = data.tuning and best and best is not analysis.baseline
        return Card(
            title=printable(data.label, 120),
            kind="comparison",
            subtitle=self._subtitle(),
            headline=headline(analysis),
            table_above=self._ranking(),
            code=(best.row.code or "") if best and changed else "",
            findings=self._findings(),
            notes_above=[
                *self._caption({note.code for note in notes}),
                *(note.message for note in notes if note.code not in hidden),
            ],
            sections=outputs + compared_sections({row.label: row.recording for row in data.rows}),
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

    def _subtitle(self) -> str:
        """Name the models and the hardware, so that a saved card says what it is about."""
        recordings = [entry.recording for entry in self._analysis.measured]
        names = [model.short_name for each in recordings for model in each.models]
        groups: list[list[Any]] = [
            [name for name in names if name != self._analysis.data.label],
            [each.environment.get("cpu") for each in recordings if not each.gpus],
            [hardware_of(each) for each in recordings],
        ]
        parts = []
        for group in groups:
            known = list(dict.fromkeys(map(str, filter(None, group))))
            parts.append(", ".join(known[:_MAX_NAMES]) + ", …" * (len(known) > _MAX_NAMES))
        return printable(joined(*parts), 240)

    def _keys(self) -> list[str]:
        """Return the keys of the table's columns."""
        analysis = self._analysis
        entries = analysis.entries
        qualities = [entry.row.quality for entry in analysis.measured if entry.row.quality]
        quality: list[str] = []
        if not all(each.is_reference for each in qualities):
            quality += _AGAINST_A_REFERENCE
        if len({entry.model for entry in analysis.measured}) > 1 or not quality:
            quality.append("bits_per_byte")
        speed = ["ttft_s"] if qualities else ["ttft_s", "tpot_s"]
        if not analysis.has_tokens:
            speed = ["forward_latency_s", "cpu_s"]
        elif not analysis.all_have("ttft_s"):
            speed.append("latency_s")
        if analysis.all_have("in_flight_peak"):
            speed = ["ttft_p95_s", "latency_s", "latency_p95_s"]
        wanted = [
            analysis.metric,
            "run_wall_s",
            *speed,
            "slo_met_pct",
            "weights_bytes",
            analysis.memory_key,
            "gpu_energy_per_token_j" if analysis.has_tokens else "gpu_energy_j",
            "cost_per_million_tokens",
            *quality,
            "setup_s" if any("variant" in e.row.variables for e in entries) else "load_s",
        ]
        return [k for k in dict.fromkeys(wanted) if any(e.metrics[k] is not None for e in entries)]

    def _ranking(self) -> Table | None:
        """Return the table. The charts refer to its rows by their numbers."""
        analysis = self._analysis
        keys = self._keys()
        stars = {key: analysis.decision.starred(key) for key in keys}
        rows = []
        for number, entry in enumerate(analysis.entries, 1):
            label = Cell(f"{number}  {printable(entry.label, 70)}")
            cells = [self._figure(entry, key)._replace(best=entry in stars[key]) for key in keys]
            rows.append([label, *cells[:1], self._ratio(entry), self._verdict(entry), *cells[1:]])
        titles = [_heading(analysis.metrics[key]) for key in keys]
        # The verdict is beside the figure that it is about, so a narrow page still shows it.
        return Table.of(["", *titles[:1], "Ratio", "Verdict", *titles[1:]], rows)

    def _figure(self, entry: RowAnalysis, key: str) -> Cell:
        if entry.failed and (entry.measured or entry.metrics[key] is None):
            return Cell("")
        if key in _AGAINST_A_REFERENCE and self._analysis.eligibility.references.is_other(entry):
            return Cell(UNKNOWN)
        tokens = self._analysis.break_even_tokens(entry) if key == "setup_s" else None
        text = marked_if_rough(key, entry.metrics[key], key in entry.analysis.rough_keys)
        return Cell(text, detail=f"{tokens:,} tok" if tokens else "")

    def _ratio(self, entry: RowAnalysis) -> Cell:
        value, low, high = self._analysis.ratio(entry) or (None, None, None)
        if value is None or entry is self._analysis.baseline:
            return Cell("")
        return Cell(times(value), detail=f"{times(low)} to {times(high)}" if low and high else "")

    def _verdict(self, entry: RowAnalysis) -> Cell:
        analysis = self._analysis
        status = entry.recording.status
        if not entry.measured:
            return Cell("failed" if status == "error" else status)
        decision = analysis.decision
        verdict = decision.verdict(entry)
        is_picked = entry is decision.best and len(analysis.entries) > 1
        details = joined(
            "run time" * verdict.by_run_time,
            verdict.evidence if verdict.is_from_one_measurement else "",
            by=", ",
        )
        text = verdict.word if status == "ok" else f"{verdict.word}, {status}"
        # It is all text, with no detail, so that a picture of the card has the whole verdict.
        return Cell(f"{text} ({details})" if details else text, colour=GREEN * is_picked)

    def _caption(self, codes: set[str]) -> list[str]:
        analysis = self._analysis
        baseline = analysis.baseline
        if baseline is None or len(analysis.measured) < 2:
            return []
        others = [entry for entry in analysis.measured if entry is not baseline]
        paired = "paired " if all(entry.took_turns_with(baseline) for entry in others) else ""
        widened = ", widened between processes" if "process_noise" in codes else ""
        has_interval = any((ratio := analysis.ratio(entry)) and ratio.low for entry in others)
        interval = f", with its {paired}95% interval{widened}" if has_interval else ""
        is_any_ruled_out = len(analysis.decision.contenders) < len(analysis.measured)
        among = " among the rows that can be picked" if is_any_ruled_out else ""
        caption = (
            f"Ratio: {analysis.metrics[analysis.metric].title} over the baseline's{interval}. "
            f"{BEST} marks the best value{among}, and any that tie with it."
        )
        if "kl_divergence" in (keys := self._keys()):
            caption += (
                " KL divergence and top-1 agreement compare next-token probabilities with those of "
                f"{self._reference()}. A row with a KL divergence above {analysis.data.max_kl:g} "
                "counts as damaged."
            )
        if "setup_s" in keys and any(map(analysis.break_even_tokens, others)):
            caption += " Set-up also shows after how many tokens the speed-up has repaid it."
        return [caption]

    def _reference(self) -> str:
        entries, references = self._analysis.entries, self._analysis.eligibility.references
        sources = {references.source(e) for e in entries if not references.is_other(e)}
        numbers = [number for number, entry in enumerate(entries, 1) if entry in sources]
        return f"row {numbers[0]}" if len(numbers) == 1 else "the model's reference"

    def _findings(self, skipped: Container[str] = ()) -> list[str]:
        """Return each kind of finding once, from the first row that has it."""
        first: dict[str, tuple[str, Finding]] = {}
        for entry in self._analysis.entries:
            for finding in findings(entry.analysis):
                first.setdefault(finding.code, (printable(entry.label, 70), finding))
        shown = [each for code, each in first.items() if code not in skipped][:MAX_FINDINGS]
        shortened = without_repeats(finding for _, finding in shown)
        return [
            f"“{label}”: {finding.message}"
            for (label, _), finding in zip(shown, shortened, strict=True)
        ]


def _heading(metric: Metric) -> str:
    """Return a column's heading. A metric that a user's sensor declared has only its title."""
    return heading_of(metric.key) if metric.key in METRICS else metric.title
