"""Chooses the panels and lines for a recording."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from llmprof_magic.analysis.series import marked_peak, power_estimate
from llmprof_magic.recording.model import Progress, Recording
from llmprof_magic.recording.units import scale_for, show
from llmprof_magic.views import chart
from llmprof_magic.views.activity import Digest
from llmprof_magic.views.chart import Chart, Line, Panel
from llmprof_magic.views.curves import Curves, thin

# A limit far above the data would flatten it. Such a limit is named in the title only.
_LIMIT_SHOWN_FROM = 0.2
_HEADROOM = 1.1


def chart_of(recording: Recording, points: int) -> Chart:
    """The chart of a finished run, with about `points` points in a line at most."""
    return ChartMaker(recording, points).make(recording.whole(), finished=True)


def thinned(drawn: Chart, points: int) -> Chart:
    """A coarser copy, without reading the recording again."""

    def coarser(line: Line) -> Line:
        t_s, values = thin(line.t_s, line.values, points)
        return replace(line, t_s=t_s, values=values)

    panels = [replace(panel, lines=[*map(coarser, panel.lines)]) for panel in drawn.panels]
    longest = sorted(drawn.bands, key=lambda band: band.start_s - band.end_s)[: points // 2]
    return Chart(drawn.end_s, panels, sorted(longest, key=lambda band: band.start_s))


class ChartMaker:
    def __init__(self, recording: Recording, points: int) -> None:
        self._recording = recording
        self._digest = Digest(points)
        self._curves = Curves(recording, points)

    def make(self, progress: Progress, *, finished: bool = False) -> Chart:
        self._end_s = max(progress.elapsed_s, 1e-6)
        self._finished = finished
        self._digest.add(progress)
        panels = [panel for panel in (self._tokens(progress), *self._panels()) if panel]
        return Chart(self._end_s, panels, self._digest.bands())

    def _tokens(self, progress: Progress) -> Panel | None:
        title, suffix = "Generated tokens", "tokens_per_s"
        running = progress.calls[len(progress.calls) - progress.open_calls :]
        if not progress.calls:
            title = "Tokens read by forward passes"
        elif self._digest.in_chunks:
            title, suffix = "Chunks", "_per_s"
        elif any(call.timing != "host" and call.requests[1:] for call in running):
            title += ", finished rows included"
        curve = self._digest.generated() if progress.calls else self._digest.read()
        line = Line("tokens", *curve, chart.BLUE) if curve else None
        return self._panel("tokens", title, suffix, [line], [])

    def _panels(self) -> Iterator[Panel | None]:
        recording, gpus = self._recording, self._recording.gpus
        vram = self._per_gpu("vram_bytes", chart.BLUE, "whole device")
        torch_names = sorted(name for name in list(recording.tracks) if name.endswith("_torch"))
        if len(gpus) == 1:
            ours = self._line(
                gpus[0].prefix + "vram_process_bytes", "our processes", chart.ORANGE, 1
            )
            torch_names = [name for name in torch_names if name == gpus[0].prefix + "torch"]
            vram += [
                ours,
                *(self._line(f"{n}_bytes", "torch", chart.GREEN, 2) for n in torch_names),
            ]
        elif not any(vram):
            vram = [
                self._line(f"{name}_bytes", f"torch, {name.split('_')[0]}", chart.PALETTE[i % 8], i)
                for i, name in enumerate(torch_names)
            ]
        else:
            torch_names = []
        peaks = [self._peak(name, "torch's peak", chart.GREEN) for name in torch_names]
        capacities = [gpu.vram_total_bytes for gpu in gpus]
        yield self._panel("vram", "VRAM", "_bytes", vram, capacities, peaks)
        power = self._per_gpu("power_w", chart.RED)
        host = self._host_power()
        title = "Power" if any(host) else "GPU power"
        if not any(power) and host[-1]:
            title = "CPU power, an estimate"
        yield self._panel("power", title, "_w", power + host, [gpu.power_limit_w for gpu in gpus])
        util = self._per_gpu("util_pct", chart.PURPLE)
        yield self._panel("util", "GPU utilisation", "_pct", util, [], least=100)

        cpu = self._with_children("cpu_pct", chart.GREEN)
        cores = recording.cpu_limit_cores
        yield self._panel("cpu", "CPU", "_pct", cpu, [cores and 100 * cores], least=100)
        ram = self._with_children("ram_bytes", chart.BLUE)
        ram.append(self._line("mps_driver_bytes", "MPS (may overlap)", chart.GREEN, 2))
        peaks = [self._peak("ram", "peak between samples", chart.RED)]
        yield self._panel("ram", "RAM", "_bytes", ram, [recording.ram_limit_bytes], peaks)

    def _host_power(self) -> list[Line | None]:
        load = self._curves.get("cpu_pct")
        estimate = load and power_estimate(self._recording, load)
        return [
            self._line("cpu_power_w", "CPU", chart.GREEN),
            self._line("dram_power_w", "DRAM", chart.PURPLE, 2),
            Line("CPU (estimate)", *estimate, chart.GREEN, chart.DASHES[1]) if estimate else None,
        ]

    def _line(self, column: str, label: str, colour: str, dashes: int = 0) -> Line | None:
        curve = self._curves.get(column)
        if curve is None:
            return None
        return Line(
            label, curve[0].clip(0, self._end_s), curve[1], colour, chart.DASHES[dashes % 8]
        )

    def _per_gpu(self, name: str, colour: str, label: str = "") -> list[Line | None]:
        gpus = self._recording.gpus
        if len(gpus) == 1:
            return [self._line(gpus[0].prefix + name, label or f"GPU {gpus[0].index}", colour)]
        return [
            self._line(gpu.prefix + name, f"GPU {gpu.index}", chart.PALETTE[i % 8], i + i // 8)
            for i, gpu in enumerate(gpus)
        ]

    def _with_children(self, column: str, colour: str) -> list[Line | None]:
        label = "children and --pid" if self._recording.pids else "children"
        children = self._line(f"children_{column}", label, chart.ORANGE, 1)
        if children and not np.nanmax(children.values):
            children = None
        return [self._line(column, "this process", colour), children]

    def _peak(self, name: str, label: str, colour: str) -> Line | None:
        peak = marked_peak(self._recording, name) if self._finished else None
        curve = self._curves.get(f"{name}_bytes")
        if peak is None or curve is None or peak[1] <= 1.02 * np.nanmax(curve[1]):
            return None
        return Line(label, np.array(peak[:1]), np.array(peak[1:]), colour)

    def _panel(
        self,
        key: str,
        title: str,
        suffix: str,
        lines: Iterable[Line | None],
        limits: Iterable[float | None],
        peaks: Iterable[Line | None] = (),
        least: float = 1,
    ) -> Panel | None:
        drawn, marks = [line for line in lines if line], [peak for peak in peaks if peak]
        if not drawn:
            return None
        highest = max(least, *(float(np.nanmax(line.values)) for line in drawn + marks))
        levels = sorted({limit for limit in limits if limit})
        shown = [limit for limit in levels if highest >= _LIMIT_SHOWN_FROM * limit]
        highest = max([highest, *shown])
        ends = np.array([0, self._end_s])
        drawn += [
            Line("limit", ends, np.full(2, limit, float), chart.GREY, chart.LIMIT_DASHES, True)
            for limit in shown
        ]
        size, symbol = scale_for(suffix, highest) or (1, "")
        unit = symbol.strip()
        heading = f"{title} ({'% of one core' if key == 'cpu' else unit})"
        if levels:
            heading += "  ·  limit " + " / ".join(show(suffix, limit) for limit in levels[:4])

        def scaled(line: Line) -> Line:
            return replace(line, values=line.values / size)

        top = _HEADROOM * highest / size
        return Panel(key, heading, unit, top, [*map(scaled, drawn)], [*map(scaled, marks)])
