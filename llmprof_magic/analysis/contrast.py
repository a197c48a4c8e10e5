"""A comparison's figures: each row against the baseline."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from llmprof_magic.analysis import statistics
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.runs import run_rows
from llmprof_magic.analysis.statistics import Estimate
from llmprof_magic.errors import OptionError
from llmprof_magic.recording.lineup import Lineup, Row
from llmprof_magic.recording.metrics import METRICS, Figures

_LOAD_PEAKS = ("ram_peak_bytes", "vram_peak_bytes", "torch_peak_bytes")
FIGURE_KEYS = (*METRICS, *(f"load_{key}" for key in _LOAD_PEAKS))
RATIO_KEYS = ("ratio", "ratio_low", "ratio_high")
_OWN_KEYS = (*FIGURE_KEYS, *RATIO_KEYS, "verdict", "host", "error")


def checked_metric(metric: object) -> str | None:
    ranked = [key for key, each in METRICS.items() if each.better]
    if metric is None or (isinstance(metric, str) and metric in ranked):
        return metric
    raise OptionError(f"Cannot compare by {metric!r}. The metrics are {', '.join(ranked)}.")


class Entry:
    """One row. Unless it finished a run and did not fail, it has no figures."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.label = row.label
        self.recording = recording = row.recording
        self.analysis = Analysis(recording)
        stopped = recording.status == "interrupted" and bool(recording.runs)
        self.counts = bool(self.analysis.runs) and (recording.status == "ok" or stopped)

    @cached_property
    def figures(self) -> Figures:
        figures: Figures = dict.fromkeys(FIGURE_KEYS)
        if self.counts:
            figures |= self.analysis.summary
        for phase in self.analysis.phase_rows:
            if phase["name"] == "load" and (self.counts or self.recording.load):
                figures |= {f"load_{key}": phase[key] for key in _LOAD_PEAKS}
                figures["load_s"] = phase["duration_s"]
        return figures

    @cached_property
    def _runs(self) -> list[Figures]:
        return run_rows(self.analysis) if self.counts else []

    def values(self, metric: str) -> list[float]:
        """One for each run; or just the total, for a figure that runs do not have."""
        key = "wall_s" if metric == "run_wall_s" else metric
        each = [run.get(key) for run in self._runs]
        if not each or not all(each):
            each = [self.figures[metric] if all(value is None for value in each) else None]
        return [value for value in each if value and value > 0]


class Contrast:
    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.entries = [Entry(row) for row in lineup.rows]
        self.counted = [entry for entry in self.entries if entry.counts]
        self.has_tokens = self.all_have("output_tokens_per_s")
        self.metric = lineup.metric or ("output_tokens_per_s" if self.has_tokens else "run_wall_s")
        self.baseline = next((e for e in self.counted if e.values(self.metric)), None)

    def all_have(self, key: str) -> bool:
        return bool(self.counted) and all(entry.figures[key] for entry in self.counted)

    @property
    def memory_key(self) -> str:
        """The narrowest peak that holds every row's model."""
        models = [m for entry in self.counted for m in entry.recording.models if m.device]
        on_gpus = ("torch_peak_bytes", "vram_process_peak_bytes", "vram_peak_bytes")
        keys = (
            () if any(model.device == "cpu" for model in models) else on_gpus[: 3 if models else 2]
        )
        if not models and all(entry.recording.pids for entry in self.counted):
            keys += ("children_ram_peak_bytes",)
        return next((key for key in keys if self.all_have(key)), "ram_peak_bytes")

    def paired(self, entry: Entry) -> bool:
        rounds = entry.recording.interleaving
        return bool(rounds and self.baseline and rounds == self.baseline.recording.interleaving)

    def ratio(self, entry: Entry) -> Estimate | None:
        values = entry.values(self.metric)
        if not values or self.baseline is None:
            return None
        if entry is self.baseline:
            return Estimate(1.0)
        baseline = self.baseline.values(self.metric)
        return statistics.ratio(values, baseline, paired=self.paired(entry))

    def verdict(self, entry: Entry) -> str:
        if entry is self.baseline:
            return "baseline"
        _, low, high = self.ratio(entry) or Estimate(1.0)
        if low is None or high is None or low <= 1 <= high:
            return "inconclusive"
        return "better" if (low > 1) == (METRICS[self.metric].better == "higher") else "worse"

    def best(self, key: str) -> float | None:
        """The best value of a figure, where rows differ in it."""
        known = {value for entry in self.counted if (value := entry.figures[key]) is not None}
        better = METRICS[key].better if key in METRICS else "lower"
        return (max if better == "higher" else min)(known) if better and len(known) > 1 else None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for entry in self.entries:
            value, low, high = self.ratio(entry) or (None, None, None)
            rows.append(
                {"label": entry.label, "status": entry.recording.status}
                | {self._column(name): entry.row.variables.get(name) for name in self._variables}
                | entry.figures
                | {"ratio": value, "ratio_low": low, "ratio_high": high}
                | {"verdict": self.verdict(entry), "host": entry.recording.environment.get("host")}
                | {"error": entry.recording.error}
            )
        return rows

    @property
    def columns(self) -> list[str]:
        return ["label", "status", *map(self._column, self._variables), *_OWN_KEYS]

    @cached_property
    def _variables(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.lineup.rows for name in row.variables))

    @staticmethod
    def _column(variable: str) -> str:
        return f"swept {variable}" if variable in ("label", "status", *_OWN_KEYS) else variable


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of (cost, gain) pairs, those that no other beats in both, by rising cost."""
    front: list[tuple[float, float]] = []
    for cost, gain in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or gain > front[-1][1]:
            front.append((cost, gain))
    return front
