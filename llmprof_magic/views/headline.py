"""The few figures that lead a card, a picture or the text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.findings import MOST_SHOWN, findings
from llmprof_magic.analysis.tokens import timed
from llmprof_magic.recording.counters import SHORTEST_COUNTED_S
from llmprof_magic.recording.metrics import METRICS
from llmprof_magic.recording.model import Progress, Recording
from llmprof_magic.recording.units import counted, show

_LONGEST_LABEL = 120

_MEMORY = ["vram_peak_bytes", "ram_peak_bytes"]
# The headline figures in order, each with the wording of the smaller one under it.
_FIGURES = {
    "ttft_s": "{prompt_tokens} prompt tokens",
    "output_tokens_per_s": "{output_tokens} tokens out",
    "tpot_s": "p95 gap {itl_p95_s}",
    "forward_latency_s": "median of {forward_calls}",
    "gpu_energy_per_token_j": "",
    "cpu_energy_per_token_j": "",
    "latency_s": "{requests_per_s} finished",
    "run_wall_s": "median of {runs} runs",
    "wall_s": "",
    "vram_peak_bytes": "{vram_peak_pct} of capacity",
    "torch_peak_bytes": "",
    "gpu_power_peak_w": "{gpu_power_peak_pct} of limit",
    "gpu_energy_j": "mean {gpu_power_mean_w}",
    "gpu_util_mean_pct": "",
    "cpu_energy_j": "whole sockets",
    "cpu_energy_estimate_j": "",
    "cpu_s": "{cpu_mean_pct} of one core",
    "ram_peak_bytes": "+{ram_increase_bytes} in this run",
    "children_ram_peak_bytes": "",
}
_ON_SEVERAL_CARDS = {
    "vram_peak_bytes": "fullest card {vram_peak_pct}",
    "gpu_power_peak_w": "top card {gpu_power_peak_pct} of limit",
}
_PHASE_COLUMNS = {
    "duration_s": "Time",
    "gpu_energy_j": "GPU energy",
    "cpu_energy_j": "CPU energy",
    "cpu_energy_estimate_j": "CPU estimate",
    "vram_peak_bytes": "Peak VRAM",
    "torch_peak_bytes": "Peak in torch",
    "ram_peak_bytes": "Peak RAM",
}


class Tile(NamedTuple):
    title: str
    value: str
    detail: str = ""


def tiles(analysis: Analysis) -> list[Tile]:
    """The measured headline figures of a finished run."""
    summary = analysis.summary
    shown = {key: show(key, value) for key, value in summary.items() if value is not None}
    details = _FIGURES | (_ON_SEVERAL_CARDS if len(analysis.gpu.cards) > 1 else {})
    if (summary["requests"] or 0) > 1:
        details["ttft_s"] = "median of {requests} requests"
    elif "ttft_s" in shown:
        del details["latency_s"]
    if (summary["runs"] or 0) < 2:
        del details["run_wall_s"]
    keys = [key for key in details if key in shown]
    if lead := [key for key in keys if key in list(_FIGURES)[:4]]:
        on_gpu = any(model.device != "cpu" for model in analysis.recording.models)
        memory = [key for key in _MEMORY[0 if on_gpu else 1 :] if key in shown]
        keys = list(dict.fromkeys([*lead, *memory[:1], *keys]))
    titles = {key: METRICS[key].title for key in keys}
    if analysis.recording.pids:
        titles["children_ram_peak_bytes"] = "Peak RAM of --pid"
    if any(call.in_chunks for call in analysis.recording.calls):
        titles["tpot_s"], details["output_tokens_per_s"] = "Per chunk", "{output_tokens} chunks out"
        shown = {key: text.replace(" tok/s", "/s") for key, text in shown.items()}
    return [Tile(titles[key], shown[key], _filled(details[key], shown)) for key in keys]


def _filled(wording: str, shown: Mapping[str, str]) -> str:
    try:
        return wording.format_map(shown)
    except KeyError:
        return ""


def phase_table(analysis: Analysis) -> list[list[str]]:
    """A header and a row per phase, or nothing."""
    rows = analysis.phase_rows
    keys = [key for key in _PHASE_COLUMNS if any(row[key] is not None for row in rows)]

    def cell(row: Mapping[str, Any], key: str) -> str:
        rough = key.endswith("_j") and row[key] and row["duration_s"] < SHORTEST_COUNTED_S
        return ("≈ " if rough else "") + show(key, row[key])

    body = [[row["name"], *(cell(row, key) for key in keys)] for row in rows]
    return [["Phase", *(_PHASE_COLUMNS[key] for key in keys)], *body] if body else []


def live_tiles(recording: Recording, progress: Progress) -> Iterator[Tile]:
    """The latest readings of a run in progress."""
    yield Tile("Elapsed", f"{progress.elapsed_s:.1f} s")
    if stepped := [call for call in progress.calls[-50:] if call.step_ends_s]:
        call = max(stepped, key=lambda call: call.start_s)
        longest = timed(call, max(call.requests, key=lambda request: request.output_tokens))
        for key, value in (("ttft_s", longest.ttft_s), ("tpot_s", longest.tpot_s)):
            if value is not None:
                yield Tile(METRICS[key].title, show(key, value))
    prefixes = [gpu.prefix for gpu in recording.gpus]
    for title, name, owners in (
        ("VRAM", "vram_bytes", prefixes),
        ("GPU power", "power_w", prefixes),
        ("GPU use", "util_pct", prefixes),
        ("CPU power", "cpu_power_w", [""]),
        ("CPU", "cpu_pct", [""]),
        ("RAM", "ram_bytes", [""]),
    ):
        values = [v for owner in owners if (v := latest(recording, owner + name)) is not None]
        if values:
            total = sum(values) / (len(values) if name == "util_pct" else 1)
            yield Tile(title, show(name, total))


def latest(recording: Recording, column: str) -> float | None:
    track = recording.track_of(column)
    values = track.series(column, max(len(track) - 3, 0))[1].tolist() if track else []
    return next((value for value in reversed(values) if math.isfinite(value)), None)


def title(recording: Recording) -> str:
    return printable(recording.label, _LONGEST_LABEL)


def outcome(recording: Recording) -> str:
    """Empty for a run that ended well."""
    if recording.out_of_memory:
        return "out of memory"
    if recording.status == "error" and recording.error:
        return printable(f"stopped by {recording.error}", _LONGEST_LABEL)
    return "" if recording.status == "ok" else recording.status


def setting(recording: Recording) -> str:
    """The model and the hardware."""
    names = [gpu.name for gpu in recording.gpus]
    parts = [
        f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" if names.count(name) > 1 else name
        for name in dict.fromkeys(names)
    ]
    if cores := recording.cpu_limit_cores:
        parts.append(counted(cores, "CPU core"))
    ran = [recording.models[work.model] for work in (recording.calls or recording.passes)[:1]]
    model = [
        ", ".join(
            filter(None, [m.short_name * (m.short_name != recording.label), m.dtype, m.device])
        )
        for m in ran or recording.models[-1:]
    ]
    return printable(" · ".join(filter(None, [*model, ", ".join(parts)])), 2 * _LONGEST_LABEL)


def printable(text: str, longest: int) -> str:
    """One line with no control characters, which a terminal would obey and XML refuses."""
    if len(text) > longest:
        text = text[: longest - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in text)


def hints(analysis: Analysis) -> list[str]:
    """The findings that a card has room for."""
    return [finding.message for finding in findings(analysis)[:MOST_SHOWN]]
