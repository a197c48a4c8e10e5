"""The summary of a run, and the same figures for each of its spans."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from llmprof_magic.analysis.gpu import CardReadings, Figures, Totals
from llmprof_magic.analysis.series import Series
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.model import Counters, Recording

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


class Analysis:
    """A finished recording with its figures, each worked out once."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.cards = [CardReadings(recording, gpu) for gpu in recording.gpus]
        self.gpu = Totals(self.cards)
        self._children_cpu = Series.of(recording, "children_cpu_s")
        self._children_ram = Series.of(recording, "children_ram_bytes")

    @cached_property
    def summary(self) -> Figures:
        recording = self.recording
        return dict.fromkeys(METRICS) | {
            "wall_s": recording.wall_s,
            "runs": 1,
            "run_wall_s": recording.wall_s,
            "overhead_cpu_s": recording.counters.overhead_cpu_s,
            **self.window(0.0, recording.wall_s, recording.counters, edges=True),
        }

    @cached_property
    def span_rows(self) -> list[dict[str, Any]]:
        rows = []
        for span in self.recording.spans:
            figures = self.window(span.start_s, span.start_s + span.duration_s, span.counters)
            head = {"name": span.name, "start_s": span.start_s, "duration_s": span.duration_s}
            rows.append(head | {key: figures.get(key) for key in SPAN_KEYS})
        return rows

    def window(
        self, start_s: float, end_s: float, counters: Counters, *, edges: bool = False
    ) -> Figures:
        """Hardware figures for a stretch. With `edges` it is the whole run."""
        bounds = (-math.inf, math.inf) if edges else (start_s, end_s)
        cpu_s = counters.cpu_s
        if cpu_s is not None and self._children_cpu:
            cpu_s += max(self._children_cpu.at(bounds[1]) - self._children_cpu.at(bounds[0]), 0)
        peak, start = counters.ram_peak_bytes, counters.ram_start_bytes
        children = self._children_ram.peak(*bounds)
        duration_s = end_s - start_s
        return {
            "cpu_s": cpu_s,
            "cpu_mean_pct": None if cpu_s is None or not duration_s else 100 * cpu_s / duration_s,
            "ram_peak_bytes": peak,
            "ram_increase_bytes": None if peak is None or start is None else peak - start,
            "children_ram_peak_bytes": round(children) if children else None,
            "torch_peak_bytes": counters.torch_peak_bytes,
            **self.gpu.figures(start_s, end_s, edges=edges),
        }
