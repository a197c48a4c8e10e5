"""The analysis of one run: its summary, and the same metrics for its spans and phases."""

import bisect
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from llmprof_magic.analysis.load.accounts import Accounts
from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.load.slo import Attainment
from llmprof_magic.analysis.metrics.cards import cards_of, holds_ours
from llmprof_magic.analysis.metrics.gpu import MIN_UTILISATION_INTERVAL_S, GpuReadings, GpuTotals
from llmprof_magic.analysis.metrics.gpu_steps import step_metrics
from llmprof_magic.analysis.metrics.intervals import (
    Columns,
    Interval,
    Intervals,
    covered_s,
    divided,
    phases_of,
    union,
)
from llmprof_magic.analysis.metrics.loading import load_parts
from llmprof_magic.analysis.metrics.peaks import kept_metrics, ram_peaks, torch_peaks
from llmprof_magic.analysis.metrics.series import Series
from llmprof_magic.analysis.metrics.server import server_metrics
from llmprof_magic.analysis.metrics.speech import speech_metrics
from llmprof_magic.analysis.metrics.tokens import TimedRequest, Tokens, total
from llmprof_magic.data.inference import BODY, Call
from llmprof_magic.data.metrics import HARDWARE_KEYS, METRICS, Metrics
from llmprof_magic.data.recording import Recording, Run, Span

REQUEST_KEYS = (
    "run",
    "call",
    "model",
    "status",
    "start_s",
    "prompt_tokens",
    "output_tokens",
    "counted_as",
    "ttft_s",
    "tpot_s",
    "latency_s",
    "method",
    "engine",
    "span",
    "cached_tokens",
    "reasoning_tokens",
    "dispatch_delay_s",
    "execution",
    "repeated_tokens",
    "new_prompt_tokens",
    "gap_s",
    "pid",
)
_NEGLIGIBLE_GAP_S = 0.005  # No GPU sensor can resolve a shorter gap between two intervals.
_AGGREGATE = {"peak": Series.peaks, "mean": Series.means, "increase": Series.increases}


class Analysis:
    """A finished recording with its metrics, each worked out once."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.metrics = METRICS | recording.declared_metrics
        self.hardware_keys = (*HARDWARE_KEYS, *recording.declared_metrics)
        cards = self.cards = cards_of(recording)
        self.gpus = [GpuReadings(recording, gpu, used=gpu in cards.used) for gpu in recording.gpus]
        self.counted_gpus = [each for each in self.gpus if each.gpu in cards.counted]
        """The GPUs that totals cover."""
        self.gpu_totals = GpuTotals(self.counted_gpus)
        self.tokens = (
            LoadedTokens(recording, recording.traffic)
            if recording.traffic
            else Tokens(recording.calls, recording.passes)
        )
        self.attainment = Attainment(self.tokens, recording.slo)
        self.accounts = (
            Accounts(self.tokens, self.attainment)
            if isinstance(self.tokens, LoadedTokens)
            else None
        )
        whole = [Run(0.0, recording.wall_s, recording.counters.cpu_s, recording.kept)]
        self.runs = whole if recording.runs is None else recording.runs
        self._run_ends_s = [run.end_s for run in self.runs]
        self.warmup = Analysis(recording.warmup) if recording.warmup else None
        self.load = Analysis(recording.load) if recording.load else None
        self.phases = phases_of(recording)
        self._series: dict[str, Series] = {}

    def series(self, column: str) -> Series:
        if column not in self._series:
            self._series[column] = Series.of(self.recording, column)
        return self._series[column]

    def _columns(self, intervals: Intervals) -> Columns:
        """Work out every hardware metric in each interval."""
        columns = self.gpu_totals.columns(intervals)
        for channel in self.recording.all_channels:
            for metric in channel.metrics:
                how = metric.aggregation or "peak"
                columns[metric.key] = how, _AGGREGATE[how](self.series(channel.column), intervals)
        cpu_s = intervals.counter("cpu_s")
        if children := self.series("children_cpu_s"):
            theirs_s = children.at(intervals.bounds[1]) - children.at(intervals.bounds[0])
            cpu_s += theirs_s.clip(0) * (1 - intervals.counter("of_child"))
        ram_bytes, ram_increase_bytes = ram_peaks(intervals, self.series("ram_bytes"))
        columns |= {
            "cpu_s": ("increase", cpu_s),
            "cpu_mean_pct": ("mean", 100 * divided(cpu_s, intervals.durations_s)),
            "ram_peak_bytes": ("peak", ram_bytes),
            "ram_increase_bytes": ("peak", ram_increase_bytes),
            "torch_peak_bytes": ("peak", torch_peaks(intervals, self.cards.torch_devices)),
            "cpu_energy_estimate_j": ("increase", cpu_s * self._watts_per_core),
        }
        return {key: columns[key] for key in self.hardware_keys}

    def over_each(self, intervals: Sequence[Interval]) -> list[Metrics]:
        """Return the hardware metrics of each interval."""
        arrays = Intervals(intervals)
        return arrays.each(self._columns(arrays))

    def over(self, intervals: Sequence[Interval]) -> Metrics:
        """Return the hardware metrics of intervals that do not overlap, taken together."""
        arrays = Intervals(intervals)
        return arrays.total(self._columns(arrays))

    @cached_property
    def _over_the_run(self) -> Metrics:
        run = Intervals.of_run(self.recording.wall_s, self.recording.counters)
        return run.total(self._columns(run))

    @cached_property
    def _watts_per_core(self) -> float:
        """The user's estimate for one busy core, or 0 if the CPU's power was measured."""
        watts = self.recording.cpu_watts
        cores = self.recording.cpu_limit_cores
        return watts / cores if watts and cores and not self.series("cpu_energy_j") else 0.0

    @cached_property
    def summary(self) -> Metrics:
        recording = self.recording
        lengths_s = [run.duration_s for run in self.runs]
        load_s = self.load.recording.wall_s if self.load else covered_s(self.phases.get("load", ()))
        of_tokens = self.token_metrics(self.tokens)
        return dict.fromkeys(self.metrics) | {
            "wall_s": recording.wall_s,
            "runs": len(lengths_s),
            "run_wall_s": float(np.median(lengths_s)) if lengths_s else None,
            "overhead_cpu_s": recording.counters.overhead_cpu_s,
            **self._over_the_run,
            **of_tokens,
            **self.gpu_totals.need(),
            **self._above_idle(of_tokens["gpu_energy_per_token_j"]),
            **self.attainment.metrics,
            **(self.accounts.metrics if self.accounts else {}),
            **step_metrics(recording),
            "load_s": load_s or None,
            **load_parts((self.load or self).recording),
            **kept_metrics(recording.kept),
            **speech_metrics(recording.events.get("audio", [])),
            **server_metrics(recording),
        }

    def _above_idle(self, token_j: float | None) -> Metrics:
        """Return the energy above the idle power. `token_j` is the whole energy per token."""
        # After a warm-up the card is never idle, but it may have been before.
        parts = filter(None, [self, self.warmup, self.load])
        if not (idle_w := next(filter(None, (part.gpu_totals.idle_w for part in parts)), None)):
            return {}
        whole_j = self._over_the_run["gpu_energy_j"]
        token_s = covered_s(self.tokens.busy) / (self.tokens.metrics.get("output_tokens") or 1)
        return {
            "gpu_idle_power_w": idle_w,
            "gpu_energy_above_idle_j": whole_j and max(whole_j - idle_w * self.recording.wall_s, 0),
            "gpu_energy_above_idle_per_token_j": token_j and max(token_j - idle_w * token_s, 0),
        }

    def is_brief(self, intervals: Iterable[Interval]) -> bool:
        """Whether the intervals are individually too short to measure a GPU's energy."""
        if not self.gpus:
            return False
        # Join intervals across tiny gaps, unless another candidate ran in those gaps.
        if not self.recording.interleaving:
            intervals = union(Interval(i.start_s, i.end_s + _NEGLIGIBLE_GAP_S) for i in intervals)
        lengths_s = np.array([each.end_s - each.start_s for each in intervals])
        brief_s = lengths_s[lengths_s < self.gpu_totals.shortest_s].sum()
        return bool(brief_s >= 0.25 * lengths_s.sum())

    @cached_property
    def rough_keys(self) -> set[str]:
        """The keys of the summary for which the GPU's sensors are too slow."""
        rough = set()
        if self.is_brief(map(Interval.of, self.runs)):
            rough |= {"gpu_energy_j", "gpu_energy_above_idle_j", "gpu_power_mean_w"}
        if self.is_brief(self.tokens.busy):
            rough |= {"gpu_energy_per_token_j", "gpu_energy_above_idle_per_token_j"}
        if self.recording.wall_s < MIN_UTILISATION_INTERVAL_S:
            rough.add("gpu_util_mean_pct")
        return {key for key in rough if self.summary[key] is not None}

    def token_metrics(self, tokens: Tokens) -> Metrics:
        """Return the metrics of some requests, with the energy and the cost per token."""
        count = tokens.metrics.get("output_tokens")
        spent = {}
        if count and (self.gpus or self.series("cpu_energy_j")) and self.watched_the_engine:
            spent = self.over(tokens.busy)
        per_token: Metrics = {}
        for part in ("gpu", "cpu"):
            joules = spent.get(f"{part}_energy_j")
            per_token[f"{part}_energy_per_token_j"] = joules / count if joules and count else None
        if self.cards.are_idle:
            per_token["gpu_energy_per_token_j"] = None
        price = self.recording.price_per_hour
        rate = tokens.metrics.get("output_tokens_per_s")
        if price is not None and rate and not any(call.in_chunks for call in tokens.calls):
            per_token["cost_per_million_tokens"] = 1e6 * price / 3600 / rate
        return tokens.metrics | per_token

    @cached_property
    def watched_the_engine(self) -> bool:
        """Whether the sampled hardware ran the model. A server on localhost may be a tunnel."""
        recording = self.recording
        origins = {call.origin for call in recording.calls} - {"process"}
        if not origins or "remote" in origins:
            return not origins
        if recording.pids or "loopback" in origins:
            return bool(recording.pids)
        busy = (self._over_the_run["cpu_mean_pct"] or 0) >= 50
        return busy or any(holds_ours(recording, gpu) for gpu in recording.gpus)

    def run_at(self, t_s: float) -> int:
        """Return the number of the run at a time. An unfinished run comes after the last."""
        return bisect.bisect_left(self._run_ends_s, t_s + 1e-9)  # The next starts as one ends.

    @cached_property
    def _spans_of(self) -> dict[int, list[int]]:
        """For each call's id, the indexes of the spans that it began in, outermost first."""
        spans = self.recording.spans
        places = {span.number: place for place, span in enumerate(spans)}
        own = [(place, span) for place, span in enumerate(spans) if not span.pid]

        def spans_of(call: Call) -> list[int]:
            named = [places[number] for number in call.spans or () if number in places]
            if call.spans is not None and not call.pid:
                return named
            # Neither a child's call nor that of an older file names this process's spans.
            return [n for n, span in own if span.start_s <= call.start_s < span.end_s] + named

        return {
            id(call): spans_of(call) for call in (*self.recording.calls, *self.recording.copies)
        }

    @cached_property
    def request_rows(self) -> list[dict[str, Any]]:
        tokens = self.tokens
        numbers = dict(zip(map(id, tokens.calls), tokens.numbers.tolist(), strict=False))
        return [self._request_row(row, numbers.get(id(row.call))) for row in tokens.requests]

    @cached_property
    def copy_rows(self) -> list[dict[str, Any]]:
        """The requests of ranks that computed another rank's answer too."""
        rows = Tokens(self.recording.copies, []).requests
        return [self._request_row(row, None) | {"copy_of": row.call.copy_of} for row in rows]

    @cached_property
    def _gaps_s(self) -> dict[int, float]:
        """By a call's id, the time since the requests before it in its run had all ended."""
        gaps_s, reached_s = {}, -math.inf
        for call in () if self.recording.traffic else self.recording.calls:
            is_later = 0 <= reached_s <= call.start_s
            if is_later and self.run_at(reached_s - 2e-9) == self.run_at(call.start_s):
                gaps_s[id(call)] = call.start_s - reached_s
            reached_s = max(reached_s, call.end_s)
        return gaps_s

    def _request_row(self, row: TimedRequest, number: int | None) -> dict[str, Any]:
        call, request = row[:2]
        spans = self._spans_of.get(id(call))
        return {
            "run": self.run_at(call.start_s),
            "call": number,
            "model": None if call.engine == BODY else self.recording.models[call.model].name,
            "status": row.status,
            "start_s": row.start_s,
            "prompt_tokens": request.prompt_tokens,
            "output_tokens": request.output_tokens if call.counted_as else None,
            "counted_as": call.counted_as,
            "ttft_s": row.ttft_s,
            "tpot_s": row.tpot_s,
            "latency_s": row.latency_s if row.status == "ok" else None,
            "method": call.method,
            "engine": call.engine.name,
            "span": self.recording.spans[spans[-1]].name if spans else None,
            "cached_tokens": request.cached_tokens,
            "reasoning_tokens": request.reasoning_tokens,
            "dispatch_delay_s": row.execution and row.execution.delay_s,
            "execution": row.execution and row.execution.number,
            "repeated_tokens": request.repeated_tokens,
            "new_prompt_tokens": request.new_prompt_tokens,
            "gap_s": self._gaps_s.get(id(call)),
            "pid": self._pid_of(call),
        }

    def _pid_of(self, work: Call | Span) -> int | None:
        own = self.recording.process
        return work.pid or (own.pid if own else None)

    @cached_property
    def phase_rows(self) -> list[dict[str, Any]]:
        rows = [
            {"name": name, "duration_s": covered_s(intervals), **self.over(intervals)}
            | {"energy_rough": self.is_brief(intervals)}
            for name, intervals in self.phases.items()
        ]
        if not self.watched_the_engine:
            unknown = dict.fromkeys(key for key in HARDWARE_KEYS if key.endswith("_j"))
            rows = [row | unknown for row in rows]
        if self.load:
            metrics = {key: self.load.summary.get(key) for key in self.hardware_keys}
            metrics["energy_rough"] = "gpu_energy_j" in self.load.rough_keys
            rows.insert(0, {"name": "load", "duration_s": self.load.recording.wall_s, **metrics})
        return rows

    @cached_property
    def span_rows(self) -> list[dict[str, Any]]:
        spans = self.recording.spans
        shortest_s = self.gpu_totals.shortest_s
        rows = self.over_each([Interval.of(span) for span in spans])
        counts: list[list[int | None]] = [[] for _ in spans]
        for call in (*self.recording.calls, *self.recording.copies):
            for place in self._spans_of[id(call)]:
                if spans[place].pid or not call.copy_of:
                    counts[place] += call.output_counts
        return [
            {"name": span.name, "start_s": span.start_s, "duration_s": span.duration_s, **row}
            | {"requests": len(own), "output_tokens": total(own or [0])}
            | {"energy_rough": span.duration_s < shortest_s, "pid": self._pid_of(span)}
            for span, row, own in zip(spans, rows, counts, strict=True)
        ]
