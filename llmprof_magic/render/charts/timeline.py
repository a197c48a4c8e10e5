"""A run's timeline: which panels and lines it has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from llmprof_magic.analysis.metrics.cards import cards_of
from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.metrics.series import marked_peak, power_estimate
from llmprof_magic.analysis.metrics.throughput import Throughput, input_steps, output_steps
from llmprof_magic.data.channels import SERVER_CACHE, SERVER_REQUESTS
from llmprof_magic.data.recording import Measurements, Recording, Snapshot
from llmprof_magic.data.units import show, unit_suffix
from llmprof_magic.render.charts import bands
from llmprof_magic.render.charts.curves import Curves, marked_if_thinned
from llmprof_magic.render.charts.folding import split, with_folds
from llmprof_magic.render.charts.line_bands import line_bands
from llmprof_magic.render.charts.load import TrafficPanels
from llmprof_magic.render.charts.process_lanes import ProcessLanes, by_process
from llmprof_magic.render.spec import plots as spec
from llmprof_magic.render.spec.plots import DASHES, Axis, Dashes, Line, Plot, PlotGrid, Point

# A limit is drawn only if the data reaches this share of it, since a higher one would flatten
# the curves. The title names it either way.
_LIMIT_SHOWN_FROM = 0.2
_HEADROOM = 1.1
_MAX_TOKEN_SLICES = 400
# The colour and the dashes of the built-in channels. Others get theirs by their order in a panel.
_STYLES = {
    "cpu_power_w": (spec.GREEN, ()),
    "dram_power_w": (spec.PURPLE, DASHES[2]),
    "cpu_pct": (spec.GREEN, ()),
    "server_waiting": (spec.RED, DASHES[1]),
    "children_cpu_pct": (spec.ORANGE, DASHES[1]),
}
_BUILT_IN_PANELS = ("VRAM", "Power", "GPU utilisation", "CPU", "RAM")


def timeline_of(recording: Recording, points: int) -> PlotGrid:
    """Return the timeline of a finished run, with about `points` points in a line at most."""
    return Timeline(points).update(Snapshot(recording), finished=True)


def panel(
    key: str,
    title: str,
    suffix: str,
    lines: Sequence[Line],
    limits: Iterable[float | None] = (),
    peaks: Sequence[Point] = (),
    least: float = 1,
) -> Plot:
    """Return a panel, scaled to the unit that suits its values. `stack` gives it its time axis."""
    highest = max(least, *(float(np.nanmax(line.ys)) for line in lines), *(p.y for p in peaks))
    given = [limit for limit in limits if limit]
    levels = list(dict.fromkeys(given))  # In the order of the legend.
    shown = [limit for limit in levels if highest >= _LIMIT_SHOWN_FROM * limit]
    highest = max([highest, *shown])
    y, size = Axis.fitting(suffix, highest, _HEADROOM)
    if unit := "% of one core" if key == "cpu" else y.title:
        title += f" ({unit})"
    if levels:
        title += "  ·  limit " + " / ".join(show(suffix, limit) for limit in levels[:4])
        title += " each" * (len(levels) == 1 < len(given))
    return Plot(
        title,
        Axis(0, 1),
        Axis(0, y.high),
        key=key,
        unit=y.title,
        lines=[replace(line, ys=line.ys / size) for line in lines],
        limits=[limit / size for limit in shown],
        points=[replace(peak, y=peak.y / size) for peak in peaks],
        legend=len(lines) > 1 or bool(peaks),
    )


def stack(
    panels: Sequence[Plot],
    shaded: Sequence[bands.Band],
    end_s: float,
    children: ProcessLanes | None = None,
) -> PlotGrid:
    """Put panels on one time axis, under the lane of bands."""
    time = Axis(0, end_s, visible=False)
    lane = bands.lane(shaded, time)
    if children:
        children.add_to(lane)
        shaded = shaded if any(band.is_phase for band in shaded) else [*shaded, *children.phases()]
    plots = [lane] if lane.boxes else []
    for each in panels:
        # A panel with many lines is taller. Many panels are shorter, so that they fit on a screen.
        height = 120 if len(each.lines) > 4 else 72 if len(panels) > 3 else 100
        if not each.boxes:
            each = replace(each, height=height, boxes=bands.shading(shaded, each.y.high))
        plots.append(replace(each, x=time))
    for last in plots[-1:]:
        last.x = replace(time, visible=True)
    return marked_if_thinned(PlotGrid([[plot] for plot in plots], timeline=True))


class Timeline:
    """The timeline of a growing run. An update reads only what is new, so its cost is constant."""

    def __init__(self, points: int) -> None:
        self._curves = Curves(points)
        self._bands = bands.Bands(points // 2)
        self._children = ProcessLanes(points // 2)
        slices = min(points, _MAX_TOKEN_SLICES)
        self._generated = Throughput(slices)
        self._read = Throughput(slices)
        self._traffic = TrafficPanels(slices)
        self._seen = dict.fromkeys(["spans", "calls", "copies", "traces", "executions"], 0)
        self._own_work_seen = 0
        self._passes_seen: dict[int, int] = {}
        self._in_chunks = False

    def update(
        self, snapshot: Snapshot, *, finished: bool = False, extra: Sequence[Plot] = ()
    ) -> PlotGrid:
        """Return the plots as of a snapshot. `extra` panels go below the token panel.

        Until the run has finished, the panels that its card will fold are left out.
        """
        grid = self._all_plots(snapshot, finished, extra)
        return grid if finished else split(grid)[0]

    def _all_plots(self, snapshot: Snapshot, finished: bool, extra: Sequence[Plot]) -> PlotGrid:
        self._recording, unfinished = snapshot
        self._end_s = max(self._recording.wall_s, 1e-6)
        self._finished = finished
        cards = cards_of(self._recording)
        # Only torch's own counts are certain enough to leave a card out of the picture.
        self._gpus = cards.counted if cards.torch_devices else self._recording.gpus
        new = self._take_new()
        panels = [*self._token_panel(new, unfinished), *extra, *self._hardware_panels()]
        panels[:0] = self._server_panels()
        if self._recording.traffic:  # Under load all phases overlap, so a waterfall replaces them.
            panels[:0] = self._traffic_panels(new, unfinished)
            return stack(with_folds(panels, self._recording, cards), [], self._end_s)
        new_of, unfinished_of = by_process(new), by_process(unfinished)
        shaded = self._bands.update(new_of[None], unfinished_of[None], self._end_s)
        self._children.update(self._recording, new_of, unfinished_of)
        if not children_did_the_work(self._recording):  # Then our own code only waited.
            shaded = [*shaded, *line_bands(snapshot, shaded)]
        panels = with_folds(panels, self._recording, cards)
        return stack(panels, shaded, self._end_s, self._children)

    def _traffic_panels(self, new: Measurements, unfinished: Measurements) -> Iterator[Plot]:
        self._traffic.add(new, self._end_s)
        yield from self._traffic.waterfall(unfinished)
        if lines := self._traffic.in_flight(unfinished, self._end_s):
            traffic = self._recording.traffic
            cap = traffic.max_in_flight if traffic and traffic.rate else None
            yield panel("in_flight", "Requests in flight", "", lines, [cap])

    def _take_new(self) -> Measurements:
        recording = self._recording
        new = Measurements()
        for name, seen in self._seen.items():
            setattr(new, name, items := getattr(recording, name)[seen:])
            self._seen[name] += len(items)
        new.events["deep"] = recording.events.get("deep", [])[self._own_work_seen :]
        self._own_work_seen += len(new.events["deep"])
        for number, passes in enumerate(recording.passes):
            new.passes.append(passes.part(slice(self._passes_seen.get(number, 0), None)))
            self._passes_seen[number] = len(passes.tokens)
        return new

    def _token_panel(self, new: Measurements, unfinished: Measurements) -> Iterator[Plot]:
        end_s = self._end_s
        running = unfinished.calls
        self._generated.add([output_steps(call) for call in new.calls], end_s)
        self._read.add([input_steps(passes) for passes in new.passes], end_s)
        self._in_chunks |= any(call.in_chunks for call in (*new.calls, *running))
        # A running step's tokens are not known yet, so the curve stops at the last finished step.
        # Under load some call is always waiting, so there it stops at the most recent step of all.
        last_steps_s = [call.start_s + (call.step_ends_s or [0])[-1] for call in running]
        known_s = min(end_s, (max if self._recording.traffic else min)(last_steps_s, default=end_s))
        curve = self._generated.curve(known_s, [output_steps(call) for call in running])
        title, suffix = "Generated tokens", "tokens_per_s"
        if not (self._recording.calls or running):
            title, curve = "Tokens read by forward passes", self._read.curve(end_s, [])
        elif self._in_chunks:
            title, suffix = "Chunks", "_per_s"
        elif any(call.timing != "host" and call.requests[1:] for call in running):
            title += ", finished rows included"
        if curve:
            label = f"mean over {show('_s', 2 * curve[0][0])}"
            yield panel("tokens", title, suffix, [Line(*curve, spec.BLUE, label=label)])

    def _server_panels(self) -> Iterator[Plot]:
        if lines := self._channel_lines(SERVER_REQUESTS):
            yield panel("server_requests", SERVER_REQUESTS, "", lines)
        if lines := self._channel_lines(SERVER_CACHE):
            yield panel("server_cache", SERVER_CACHE, "_pct", lines, least=100)

    def _hardware_panels(self) -> Iterator[Plot]:
        recording = self._recording
        gpus = self._gpus
        lines, peaks = self._vram_lines()
        if lines := lines + self._channel_lines("VRAM"):
            yield panel("vram", "VRAM", "_bytes", lines, [g.vram_total_bytes for g in gpus], peaks)
        on_gpus = self._gpu_lines("power_w", spec.RED)
        on_host = self._channel_lines("Power")
        title = "Power" if on_host else "GPU power"
        load = self._curves.get(recording, "cpu_pct")
        if estimate := load and power_estimate(recording, load):
            thinned = "cpu_pct" in self._curves.thinned
            on_host.append(Line(*estimate, spec.GREEN, DASHES[1], "CPU (estimate)", thinned))
            title = "Power" if on_gpus else "CPU power, an estimate"
        if lines := on_gpus + on_host:
            yield panel("power", title, "_w", lines, [gpu.power_limit_w for gpu in gpus])
        on_gpus = self._gpu_lines("util_pct", spec.PURPLE)
        if lines := on_gpus + self._channel_lines("GPU utilisation"):
            yield panel("util", "GPU utilisation", "_pct", lines, least=100)
        if lines := self._channel_lines("CPU"):
            limit_pct = 100 * (recording.cpu_limit_cores or 0)
            yield panel("cpu", "CPU", "_pct", lines, [limit_pct], least=100)
        if lines := self._channel_lines("RAM"):
            peaks = self._peak("ram", "peak between samples", spec.RED)
            yield panel("ram", "RAM", "_bytes", lines, [recording.ram_limit_bytes], peaks)
        for name, column in {c.panel: c.column for c in recording.channels}.items():
            if name and name not in _BUILT_IN_PANELS and (lines := self._channel_lines(name)):
                yield panel(name, name, unit_suffix(column), lines)

    def _vram_lines(self) -> tuple[list[Line], list[Point]]:
        gpus = self._gpus
        lines = self._gpu_lines("vram_bytes", spec.BLUE, "whole device")
        allocators = []
        if len(gpus) == 1:
            allocators = [torch := f"{gpus[0].prefix}torch"]
            ours = f"{gpus[0].prefix}vram_process_bytes"
            lines += self._line(ours, "our processes", spec.ORANGE, DASHES[1])
            if self._has_cache(torch):
                reserved = f"{torch}_reserved_bytes"
                lines += self._line(f"{torch}_bytes", "torch, in use", spec.GREEN)
                lines += self._line(reserved, "with its cache", spec.PURPLE, DASHES[2])
            else:
                lines += self._line(f"{torch}_bytes", "torch", spec.GREEN, DASHES[2])
        elif lines:
            for i, gpu in enumerate(gpus):
                if self._has_cache(name := f"{gpu.prefix}torch"):
                    label = f"GPU {gpu.index}, in use by torch"
                    lines += self._line(f"{name}_bytes", label, spec.style_of(i)[0], DASHES[2])
        else:  # Only torch's allocator reports any memory.
            allocators = sorted(name for name in self._recording.tracks if name.endswith("_torch"))
            for i, name in enumerate(allocators):
                label = f"torch, {name.removesuffix('_torch')}"
                lines += self._line(f"{name}_bytes", label, *spec.style_of(i))
        peaks = (self._peak(name, "torch's peak", spec.GREEN) for name in allocators)
        return lines, [point for peak in peaks for point in peak]

    def _has_cache(self, allocator: str) -> bool:
        """Return whether torch reserved clearly more memory than it used, on average."""
        used = self._curves.get(self._recording, f"{allocator}_bytes")
        reserved = self._curves.get(self._recording, f"{allocator}_reserved_bytes")
        return bool(used and reserved and np.nanmean(reserved[1]) > 1.1 * np.nanmean(used[1]))

    def _line(self, column: str, label: str, colour: str, dashes: Dashes = ()) -> list[Line]:
        """Return a column's line, or nothing if it has no reading."""
        if curve := self._curves.get(self._recording, column):
            thinned = column in self._curves.thinned
            return [Line(curve[0].clip(0, self._end_s), curve[1], colour, dashes, label, thinned)]
        return []

    def _gpu_lines(self, name: str, colour: str, label: str = "") -> list[Line]:
        gpus = self._gpus
        if len(gpus) == 1:
            return self._line(gpus[0].prefix + name, label or f"GPU {gpus[0].index}", colour)
        lines = []
        for i, gpu in enumerate(gpus):
            lines += self._line(gpu.prefix + name, f"GPU {gpu.index}", *spec.style_of(i))
        return lines

    def _channel_lines(self, title: str) -> list[Line]:
        lines = []
        channels = [channel for channel in self._recording.all_channels if channel.panel == title]
        for i, channel in enumerate(channels):
            style = _STYLES.get(channel.column, spec.style_of(i))
            found = self._line(channel.column, channel.label or channel.column, *style)
            if channel.column.startswith("children_"):
                label = "children and --pid" if self._recording.pids else channel.label
                found = [replace(line, label=label) for line in found if np.nanmax(line.ys)]
            lines += found
        return lines

    def _peak(self, name: str, label: str, colour: str) -> list[Point]:
        """Return the peak that a counter caught between samples, if there is one."""
        peak = marked_peak(self._recording, name) if self._finished else None
        curve = self._curves.get(self._recording, f"{name}_bytes")
        if peak and curve and peak[1] > 1.02 * np.nanmax(curve[1]):
            return [Point(*peak, colour, label)]
        return []
