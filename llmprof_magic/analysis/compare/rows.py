"""One row of a comparison, and how it differs from another."""

import itertools
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

from llmprof_magic.analysis.compare import noise, statistics
from llmprof_magic.analysis.compare.statistics import Estimate
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.repeats import RUN_KEYS, run_rows
from llmprof_magic.data.comparison import Row
from llmprof_magic.data.metrics import Metric, Metrics

_LOAD_PEAKS = ("ram_peak_bytes", "vram_peak_bytes", "torch_peak_bytes")
LOAD_KEYS = tuple(f"load_{key}" for key in _LOAD_PEAKS)
QUALITY_KEYS = ("kl_divergence", "top1_agreement_pct", "bits_per_byte")
PER_RUN_KEYS = (*RUN_KEYS, "run_wall_s")
# Totals, which grow with the number of runs.
TOTAL_KEYS = ("wall_s", "cpu_s", "gpu_energy_j", "cpu_energy_j", "cpu_energy_estimate_j")
# Counts, which come out the same every time.
EXACT_KEYS = ("weights_bytes", "kernels_per_step")
# Where there is no interval, a difference must be larger than this, whatever its share.
_SMALLEST_DIFFERENCE: dict[str, float] = {
    **dict.fromkeys(("wall_s", "run_wall_s", "cpu_s"), noise.SINGLE_RUN_S),
    **dict.fromkeys(("ram_peak_bytes", "children_ram_peak_bytes"), noise.PEAK_BYTES),
    **dict.fromkeys(("ram_increase_bytes", "ram_kept_bytes"), noise.PEAK_BYTES),
}

# What shows that one row is better than another. A single reading is one figure for all the runs.
Evidence = Literal["interval", "exact", "single run", "single reading"]


class RowAnalysis:
    """One row. It has metrics only if it is `measured`: it finished a run and did not fail."""

    def __init__(self, row: Row, known: Mapping[str, Metric]) -> None:
        self._known = known
        self._values: dict[str, list[float]] = {}
        self.row = row
        self.label = row.label
        self.recording = recording = row.recording
        self.analysis = Analysis(recording)
        # An interrupted load has figures once a request has been answered, or has failed.
        accounts = self.analysis.accounts
        has_outcome = accounts.metrics["failed_pct"] is not None if accounts else recording.runs
        stopped = recording.status == "interrupted" and bool(has_outcome)
        self.measured = bool(self.analysis.runs) and (recording.status == "ok" or stopped)

    @cached_property
    def metrics(self) -> Metrics:
        """The figures that the table, the charts, the stars and the ratios all show."""
        metrics: Metrics = dict.fromkeys([*self._known, *LOAD_KEYS])
        if self.measured:
            metrics |= self.analysis.summary
            metrics |= {key: getattr(self.row.quality, key, None) for key in QUALITY_KEYS}
            metrics["weights_bytes"] = sum(self.recording.weights.values()) or None
            metrics["setup_s"] = self.row.setup_s
        for phase in self.analysis.phase_rows:
            if phase["name"] == "load" and (self.measured or self.recording.load):
                metrics |= {f"load_{key}": phase[key] for key in _LOAD_PEAKS}
                metrics["load_s"] = phase["duration_s"]
        return metrics

    @property
    def model(self) -> str | None:
        return self.recording.environment.get("model")

    @property
    def has_finite_output(self) -> bool:
        """Whether nothing shows that its probabilities, or the scores made of them, are NaN."""
        if not (quality := self.row.quality):
            return True
        figures = (quality.kl_divergence, quality.bits_per_byte)
        return quality.finite and all(math.isfinite(figure or 0) for figure in figures)

    @property
    def scored_text(self) -> str | None:
        """Identifies the text that its bits per byte are of, if that is known."""
        return self.row.quality.text if self.row.quality else None

    @cached_property
    def failed_share(self) -> float:
        """The share of its requests that failed, of those that failed or were answered."""
        if self.recording.traffic:  # A load keeps its own accounts.
            return (self.metrics["failed_pct"] or 0) / 100 if self.metrics["requests_per_s"] else 1
        answered = failed = 0
        for request in self.analysis.tokens.requests:
            # A client's retries and its answer are one call. A local model's retry is a new call.
            if request.status == "retried":
                answered += request.call.is_served
            elif request.status in ("ok", "closed"):
                answered += 1
            elif request.status not in ("interrupted", "running"):
                failed += 1
        return failed / max(answered + failed, 1)

    @property
    def failed(self) -> bool:
        """Whether it has no figures, or only those of requests that all failed."""
        return not self.measured or self.failed_share == 1

    def has(self, metric: str) -> bool:
        """Whether it can be judged by a figure. A zero counts, except in a time or a rate."""
        figure = self.metrics[metric]
        if self.failed or figure is None or not math.isfinite(figure):
            return False
        return metric not in PER_RUN_KEYS or metric.endswith("_bytes") or bool(self.values(metric))

    @cached_property
    def _runs(self) -> list[Metrics]:
        return run_rows(self.analysis) if self.measured else []

    def values(self, metric: str) -> list[float]:
        """Return each run's value, or a single value if the metric is not measured per run."""
        if metric not in self._values:
            key = "wall_s" if metric == "run_wall_s" else metric
            each = [run.get(key) for run in self._runs]
            if not each or not all(each):
                each = [self.metrics[metric] if all(value is None for value in each) else None]
            known = self.measured and self.metrics[metric]
            self._values[metric] = [float(value) for value in each if known and value and value > 0]
        return self._values[metric]

    def _by_process(self, metric: str) -> list[float]:
        """Return a value for each process, if there are enough to show how they differ."""
        counts = self.row.runs_by_process
        values = self.values(metric)
        if len(counts) < noise.MIN_SAMPLES or sum(counts) != len(values):
            return []
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [statistics.geometric_mean(values[first:end]).value for first, end in edges]

    def estimate(self, metric: str) -> Estimate | None:
        """Return the row's figure, with the interval of its runs or of its processes."""
        if not (values := self._by_process(metric) or self.values(metric)):
            return None
        scale = len(self._runs) if metric in TOTAL_KEYS else 1
        mean = statistics.geometric_mean([scale * value for value in values])
        return mean.around(self.metrics[metric] or 0)

    def took_turns_with(self, other: "RowAnalysis") -> bool:
        rounds = self.recording.interleaving
        return bool(rounds) and rounds == other.recording.interleaving

    def has_same(self, fact: str, other: "RowAnalysis") -> bool:
        """Whether both ran with the same "host", or in the same "process"."""
        return self.recording.environment.get(fact) == other.recording.environment.get(fact)

    def differs_in_runs(self, other: "RowAnalysis", metric: str) -> bool:
        """Whether the metric is a total, and the rows sum it over different numbers of runs."""
        return metric in TOTAL_KEYS and len(self._runs) != len(other._runs)

    def process_noise(self, other: "RowAnalysis", metric: str) -> float:
        """Return the share of noise between processes that the rows' own spread does not show."""
        is_measured = self._by_process(metric) and other._by_process(metric)
        if is_measured or self.has_same("process", other):
            return 0.0
        return noise.BETWEEN_PROCESSES if metric in PER_RUN_KEYS else 0.0

    def ratio_to(self, other: "RowAnalysis", metric: str) -> Estimate | None:
        """Return this row's figure divided by another's, with its 95% interval."""
        ours, theirs = self.values(metric), other.values(metric)
        if not ours or not theirs or self.failed or other.failed:
            return None
        value = (self.metrics[metric] or 0) / (other.metrics[metric] or 1)
        if other is self or self.differs_in_runs(other, metric):
            return Estimate(value)
        paired = self.took_turns_with(other)
        if self._by_process(metric) and other._by_process(metric):
            ours, theirs = self._by_process(metric), other._by_process(metric)
        elif self.row.runs_by_process or other.row.runs_by_process:
            paired = False  # Their processes took turns, but their runs did not.
        interval = statistics.ratio(ours, theirs, paired=paired)
        return interval.around(value, self.process_noise(other, metric))

    def gain_over(self, other: "RowAnalysis", metric: str) -> Estimate | None:
        """Return how many times better this row is, whether higher or lower is better."""
        higher = self._known[metric].better == "higher"
        return self.ratio_to(other, metric) if higher else other.ratio_to(self, metric)

    def lead_over(self, other: "RowAnalysis", metric: str) -> Evidence | None:
        """Return what shows that this row is the better of the two, or None if nothing does."""
        if not (self.has(metric) and other.has(metric)) or self.differs_in_runs(other, metric):
            return None
        higher = self._known[metric].better == "higher"
        difference = (self.metrics[metric] or 0) - (other.metrics[metric] or 0)
        if (difference if higher else -difference) <= 0:
            return None
        if metric in EXACT_KEYS:
            return "exact"
        gain = self.gain_over(other, metric)
        if gain and gain.low is not None:
            return "interval" if gain.low > 1 else None
        if abs(difference) <= _SMALLEST_DIFFERENCE.get(metric, 0):
            return None
        if gain:
            # Where one row has several runs, the other's single run must lie beyond them all.
            larger, smaller = (self, other) if higher else (other, self)
            margin = 1 + noise.WITHOUT_INTERVAL + self.process_noise(other, metric)
            if min(larger.values(metric)) <= margin * max(smaller.values(metric)):
                return None
        return "single run" if 1 in (len(self._runs), len(other._runs)) else "single reading"

    def beats(self, other: "RowAnalysis", metric: str) -> bool:
        return self.lead_over(other, metric) is not None

    def work(self) -> dict[str, float]:
        """Return the output tokens, requests, prompt tokens and forward passes of a run."""
        keys = ("output_tokens", "requests", "prompt_tokens", "forward_calls")
        return {key: (self.metrics[key] or 0) / (self.metrics["runs"] or 1) for key in keys}
