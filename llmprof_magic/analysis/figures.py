"""The summary of a run, and the same figures for each of its spans and phases."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from llmprof_magic.analysis.gpu import CardReadings, Totals
from llmprof_magic.analysis.series import Series
from llmprof_magic.analysis.stretches import Stretch, covered_s, phases_of
from llmprof_magic.analysis.tokens import Tokens
from llmprof_magic.recording.counters import Counters
from llmprof_magic.recording.metrics import METRICS, Figures
from llmprof_magic.recording.model import Recording, Run

SPAN_KEYS = (
    "cpu_s",
    "cpu_mean_pct",
    "ram_peak_bytes",
    "ram_increase_bytes",
    "children_ram_peak_bytes",
    "vram_peak_bytes",
    "vram_peak_pct",
    "vram_process_peak_bytes",
    "torch_peak_bytes",
    "gpu_util_mean_pct",
    "gpu_power_mean_w",
    "gpu_power_peak_w",
    "gpu_power_peak_pct",
    "gpu_energy_j",
    "cpu_energy_j",
    "cpu_energy_estimate_j",
)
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
)
_MOST_TAKEN_SINGLY = 500


class Analysis:
    """A finished recording with its figures, each worked out once."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.cards = [CardReadings(recording, gpu) for gpu in recording.gpus]
        self.gpu = Totals(self.cards)
        self.tokens = Tokens(recording.calls, recording.passes)
        whole = [Run(0.0, recording.wall_s, recording.counters.cpu_s)]
        self.runs = whole if recording.runs is None else recording.runs
        self._run_ends_s = [run.end_s for run in self.runs]
        self.warmup = Analysis(recording.warmup) if recording.warmup else None
        self.load = Analysis(recording.load) if recording.load else None
        self._phases = phases_of(recording.whole())
        self._children_cpu = Series.of(recording, "children_cpu_s")
        self._cpu_energy = Series.of(recording, "cpu_energy_j")
        self._ram = Series.of(recording, "ram_bytes")
        self._children_ram = Series.of(recording, "children_ram_bytes")

    @cached_property
    def summary(self) -> Figures:
        recording, lengths_s = self.recording, [run.duration_s for run in self.runs]
        load_s = (
            self.load.recording.wall_s if self.load else covered_s(self._phases.get("load", ()))
        )
        return dict.fromkeys(METRICS) | {
            "wall_s": recording.wall_s,
            "runs": len(lengths_s),
            "run_wall_s": float(np.median(lengths_s)) if lengths_s else None,
            "overhead_cpu_s": recording.counters.overhead_cpu_s,
            **self.window(0.0, recording.wall_s, recording.counters, edges=True),
            **self.token_figures(self.tokens),
            "load_s": load_s or None,
        }

    def token_figures(self, tokens: Tokens) -> Figures:
        count = tokens.figures.get("output_tokens")
        measured = self.cards or self._cpu_energy
        spent = self.over(tokens.busy) if count and measured and self.made_here else {}
        return tokens.figures | {
            f"{part}_energy_per_token_j": joules / count if joules and count else None
            for part in ("gpu", "cpu")
            for joules in [spent.get(f"{part}_energy_j")]
        }

    @cached_property
    def made_here(self) -> bool:
        """Whether the watched hardware made the tokens. Even localhost may be a tunnel."""
        recording = self.recording
        origins = {call.origin for call in recording.calls} - {"process"}
        if not origins or "remote" in origins:
            return not origins
        if recording.pids or "loopback" in origins:
            return bool(recording.pids)
        cpu_pct = self.window(0.0, recording.wall_s, recording.counters, edges=True)["cpu_mean_pct"]
        return any(card.used for card in self.cards) or (cpu_pct or 0) >= 50

    @cached_property
    def estimate_w(self) -> float | None:
        """The user's watts for one busy core, unless the CPU's power was measured."""
        watts, cores = self.recording.cpu_watts, self.recording.cpu_limit_cores
        return watts / cores if watts and cores and not self._cpu_energy else None

    def run_at(self, t_s: float) -> int:
        """The number of the run that was going on; one past the last for a run cut short."""
        return bisect.bisect_left(self._run_ends_s, t_s)

    @cached_property
    def request_rows(self) -> list[dict[str, Any]]:
        tokens, models = self.tokens, self.recording.models
        numbers = dict(zip(map(id, tokens.calls), tokens.numbers.tolist(), strict=False))
        return [
            {
                "run": self.run_at(call.start_s),
                "call": numbers[id(call)],
                "model": models[call.model].name,
                "status": call.status,
                "start_s": call.start_s,
                "prompt_tokens": request.prompt_tokens,
                "output_tokens": request.output_tokens if call.counted_as else None,
                "counted_as": call.counted_as,
                "ttft_s": ttft_s,
                "tpot_s": tpot_s,
                "latency_s": latency_s if call.status == "ok" else None,
                "method": call.method,
            }
            for call, request, ttft_s, tpot_s, latency_s in tokens.requests
        ]

    @cached_property
    def phase_rows(self) -> list[dict[str, Any]]:
        rows = [
            {"name": name, "duration_s": covered_s(stretches), **self.over(stretches)}
            for name, stretches in self._phases.items()
        ]
        if not self.made_here:
            unknown = dict.fromkeys(key for key in SPAN_KEYS if "energy" in key)
            rows = [row | unknown for row in rows]
        if self.load:
            figures = {key: self.load.summary[key] for key in SPAN_KEYS}
            rows.insert(0, {"name": "load", "duration_s": self.load.recording.wall_s, **figures})
        return rows

    @cached_property
    def span_rows(self) -> list[dict[str, Any]]:
        rows = []
        for span in self.recording.spans:
            figures = self.window(span.start_s, span.end_s, span.counters)
            head = {"name": span.name, "start_s": span.start_s, "duration_s": span.duration_s}
            rows.append(head | {key: figures.get(key) for key in SPAN_KEYS})
        return rows

    def over(self, stretches: Sequence[Stretch]) -> Figures:
        """Hardware figures for stretches that do not overlap, taken together."""
        if len(stretches) > _MOST_TAKEN_SINGLY:
            return self._over_many(stretches)
        windows = [self.window(*stretch) for stretch in stretches]
        lengths_s = [stretch.end_s - stretch.start_s for stretch in stretches]
        figures: Figures = dict.fromkeys(SPAN_KEYS)
        for key in SPAN_KEYS:
            known = [value for window in windows if (value := window.get(key)) is not None]
            if "peak" in key or "increase" in key:
                figures[key] = max(known, default=None)
            elif len(known) == len(windows) and any(lengths_s):
                mean = float(np.average(known, weights=lengths_s))
                figures[key] = mean if "mean" in key else math.fsum(known)
        return figures

    def _over_many(self, stretches: Sequence[Stretch]) -> Figures:
        starts_s, ends_s = np.array([stretch[:2] for stretch in stretches]).T
        edges, counters = (starts_s, ends_s), [stretch.counters for stretch in stretches]
        times_s, cpu_s = [each.cpu_s for each in counters], None
        if None not in times_s:
            cpu_s = math.fsum(filter(None, times_s)) + (self._children_cpu.gain_over(*edges) or 0)
        ram = [(c.ram_peak_bytes, c.ram_start_bytes or 0) for c in counters if c.ram_peak_bytes]
        sampled = round(self._ram.peak_over(*edges) or 0)
        return self.gpu.figures_over(*edges) | {
            "cpu_s": cpu_s,
            "cpu_mean_pct": cpu_s and 100 * cpu_s / float((ends_s - starts_s).sum()),
            "ram_peak_bytes": max(sampled, *(peak for peak, _ in ram)) if ram else None,
            "ram_increase_bytes": max((peak - start for peak, start in ram), default=None),
            "children_ram_peak_bytes": self._children_ram.peak_over(*edges) or None,
            "torch_peak_bytes": max(each.torch_peak_bytes or 0 for each in counters) or None,
            "cpu_energy_j": self._cpu_energy.gain_over(*edges) or None,
            "cpu_energy_estimate_j": cpu_s * self.estimate_w if cpu_s and self.estimate_w else None,
        }

    def window(
        self, start_s: float, end_s: float, counters: Counters, *, edges: bool = False
    ) -> Figures:
        """Hardware figures for a stretch. With `edges` it is the whole run."""
        bounds = (-math.inf, math.inf) if edges else (start_s, end_s)
        cpu_s = counters.cpu_s
        if cpu_s is not None and self._children_cpu:
            cpu_s += max(self._children_cpu.at(bounds[1]) - self._children_cpu.at(bounds[0]), 0)
        peak, start = counters.ram_peak_bytes, counters.ram_start_bytes
        if peak is not None:  # An older, higher mark hides a window's peak; its samples may not.
            peak = max(peak, round(self._ram.peak(*bounds) or 0))
        children = self._children_ram.peak(*bounds)
        duration_s = end_s - start_s
        return {
            "cpu_s": cpu_s,
            "cpu_mean_pct": None if cpu_s is None or not duration_s else 100 * cpu_s / duration_s,
            "ram_peak_bytes": peak,
            "ram_increase_bytes": None if peak is None or start is None else peak - start,
            "children_ram_peak_bytes": round(children) if children else None,
            "torch_peak_bytes": counters.torch_peak_bytes,
            "cpu_energy_j": self._cpu_energy.rise(start_s, end_s) or None,
            "cpu_energy_estimate_j": cpu_s * self.estimate_w if cpu_s and self.estimate_w else None,
            **self.gpu.figures(start_s, end_s, edges=edges),
        }
