"""The analysis of a comparison: each row against the baseline."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from llmprof_magic.analysis import statistics
from llmprof_magic.analysis.repeats import run_rows
from llmprof_magic.analysis.run import Analysis
from llmprof_magic.analysis.statistics import Estimate
from llmprof_magic.data.comparison import ComparisonData, Row
from llmprof_magic.data.metrics import Metric, Metrics
from llmprof_magic.errors import OptionError

_LOAD_PEAKS = ("ram_peak_bytes", "vram_peak_bytes", "torch_peak_bytes")
_LOAD_KEYS = tuple(f"load_{key}" for key in _LOAD_PEAKS)
RATIO_KEYS = ("ratio", "ratio_low", "ratio_high")


def checked_metric(metric: object, known: Mapping[str, Metric]) -> str | None:
    ranked = [key for key, each in known.items() if each.better]
    if metric is None or (isinstance(metric, str) and metric in ranked):
        return metric
    raise OptionError(f"Cannot compare by {metric!r}. The metrics are {', '.join(ranked)}.")


class RowAnalysis:
    """One row. It is `measured`, and has metrics, only if it finished a run and did not fail."""

    def __init__(self, row: Row, keys: Sequence[str]) -> None:
        self._keys = keys
        self.row = row
        self.label = row.label
        self.recording = recording = row.recording
        self.analysis = Analysis(recording)
        stopped = recording.status == "interrupted" and bool(recording.runs)
        self.measured = bool(self.analysis.runs) and (recording.status == "ok" or stopped)

    @cached_property
    def metrics(self) -> Metrics:
        metrics: Metrics = dict.fromkeys(self._keys)
        if self.measured:
            metrics |= self.analysis.summary
        for phase in self.analysis.phase_rows:
            if phase["name"] == "load" and (self.measured or self.recording.load):
                metrics |= {f"load_{key}": phase[key] for key in _LOAD_PEAKS}
                metrics["load_s"] = phase["duration_s"]
        return metrics

    @cached_property
    def _runs(self) -> list[Metrics]:
        return run_rows(self.analysis) if self.measured else []

    def values(self, metric: str) -> list[float]:
        """Return a value for each run, or just the total of a metric that runs do not have."""
        key = "wall_s" if metric == "run_wall_s" else metric
        each = [run.get(key) for run in self._runs]
        if not each or not all(each):
            each = [self.metrics[metric] if all(value is None for value in each) else None]
        return [value for value in each if value and value > 0]


class ComparisonAnalysis:
    """The rows of a comparison, with their ratios and verdicts."""

    def __init__(self, data: ComparisonData) -> None:
        self.data = data
        self.metrics = data.metrics
        self.metric_keys = (*self.metrics, *_LOAD_KEYS)
        self._own_keys = (*self.metric_keys, *RATIO_KEYS, "verdict", "host", "error")
        self.entries = [RowAnalysis(row, self.metric_keys) for row in data.rows]
        self.measured = [entry for entry in self.entries if entry.measured]
        self.has_tokens = self.all_have("output_tokens_per_s")
        self.metric = data.metric or ("output_tokens_per_s" if self.has_tokens else "run_wall_s")
        self.baseline = next((e for e in self.measured if e.values(self.metric)), None)

    def all_have(self, key: str) -> bool:
        return bool(self.measured) and all(entry.metrics[key] for entry in self.measured)

    @property
    def memory_key(self) -> str:
        """The narrowest peak that holds every row's model."""
        models = [m for entry in self.measured for m in entry.recording.models if m.device]
        on_gpus = ("torch_peak_bytes", "vram_process_peak_bytes", "vram_peak_bytes")
        keys: tuple[str, ...] = ()
        if all(model.device != "cpu" for model in models):
            # A whole device's VRAM is ours only if a model is known to be on it.
            keys = on_gpus if models else on_gpus[:2]
        if not models and all(entry.recording.pids for entry in self.measured):
            keys += ("children_ram_peak_bytes",)
        return next((key for key in keys if self.all_have(key)), "ram_peak_bytes")

    def paired(self, entry: RowAnalysis) -> bool:
        rounds = entry.recording.interleaving
        return bool(rounds and self.baseline and rounds == self.baseline.recording.interleaving)

    def ratio(self, entry: RowAnalysis) -> Estimate | None:
        values = entry.values(self.metric)
        if not values or self.baseline is None:
            return None
        if entry is self.baseline:
            return Estimate(1.0)
        baseline = self.baseline.values(self.metric)
        return statistics.ratio(values, baseline, paired=self.paired(entry))

    def verdict(self, entry: RowAnalysis) -> str:
        if entry is self.baseline:
            return "baseline"
        _, low, high = self.ratio(entry) or Estimate(1.0)
        if low is None or high is None or low <= 1 <= high:
            return "inconclusive"
        return "better" if (low > 1) == (self.metrics[self.metric].better == "higher") else "worse"

    def best(self, key: str) -> float | None:
        """Return the best value of a metric, where rows differ in it."""
        known = {value for entry in self.measured if (value := entry.metrics[key]) is not None}
        better = self.metrics[key].better if key in self.metrics else "lower"
        return (max if better == "higher" else min)(known) if better and len(known) > 1 else None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for entry in self.entries:
            value, low, high = self.ratio(entry) or (None, None, None)
            rows.append(
                {"label": entry.label, "status": entry.recording.status}
                | {self._column(name): entry.row.variables.get(name) for name in self._variables}
                | entry.metrics
                | {"ratio": value, "ratio_low": low, "ratio_high": high}
                | {"verdict": self.verdict(entry), "host": entry.recording.environment.get("host")}
                | {"error": entry.recording.error}
            )
        return rows

    @property
    def columns(self) -> list[str]:
        return ["label", "status", *map(self._column, self._variables), *self._own_keys]

    @cached_property
    def _variables(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.data.rows for name in row.variables))

    def _column(self, variable: str) -> str:
        return f"swept {variable}" if variable in ("label", "status", *self._own_keys) else variable


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (cost, gain) pairs that no other beats in both, by rising cost."""
    front: list[tuple[float, float]] = []
    for cost, gain in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or gain > front[-1][1]:
            front.append((cost, gain))
    return front
