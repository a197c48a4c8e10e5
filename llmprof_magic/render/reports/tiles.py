"""The headline figures of a run's card."""

import itertools
import math
from collections.abc import Mapping

from llmprof_magic.analysis.metrics.children import children_did_the_work
from llmprof_magic.analysis.metrics.gpu import GpuTotals
from llmprof_magic.analysis.metrics.intervals import covered_s
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.load import SLO_KEYS
from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.units import counted, printable, request_rate, show
from llmprof_magic.render.charts.folding import is_about_gpus
from llmprof_magic.render.charts.load import slo_tiles, tail_tiles
from llmprof_magic.render.spec.listing import marked_if_rough
from llmprof_magic.render.spec.report import Table, Tile
from llmprof_magic.render.spec.totals import summed_title

_MAX_IN_A_ROW = 6
_LETTERS_IN_A_ROW = 135  # What JupyterLab has room for at 1280 px, with its side bar open.
_NEARLY_ALL = 0.9
_ESTIMATE = "cpu_energy_estimate_per_token_j"
# The headline figures in order, each with the template of the detail below it.
_TOKEN_TILES = {
    "real_time_factor": "{audio_s} of audio",
    "ttft_s": "{prompt_tokens} prompt tokens",
    "output_tokens_per_s": "{output_tokens} tokens out",
    "tpot_s": "p95 gap {itl_p95_s}",
    "input_tokens_per_s": "",
    "forward_latency_s": "median of {timed_passes}",
}
_TILES = _TOKEN_TILES | {
    "gpu_busy_pct": "{kernels_per_step} kernels",
    "gpu_energy_per_token_j": "",
    "cpu_energy_per_token_j": "",
    _ESTIMATE: "",
    "cost_per_million_tokens": "",
    "latency_s": "{request_rate}",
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
    "children_ram_peak_bytes": "shared pages once",
    "server_prefix_hit_pct": "",
}
_ON_SEVERAL_GPUS = {
    "vram_peak_bytes": "fullest card {vram_peak_pct}",
    "gpu_power_peak_w": "highest card {gpu_power_peak_pct} of limit",
}


def tiles_of(analysis: Analysis) -> tuple[list[Tile], list[Tile]]:
    """Return the row of tiles at the top of a card, and the other tiles."""
    summary = analysis.summary | {_ESTIMATE: _estimate_per_token_j(analysis)}
    recording = analysis.recording
    shown = {key: show(key, value) for key, value in summary.items() if value is not None}
    rough = analysis.rough_keys | ({_ESTIMATE, "cpu_energy_estimate_j"} & shown.keys())
    shown |= {key: f"≈ {shown[key]}" for key in rough}
    if rate := summary["requests_per_s"]:
        shown["request_rate"] = request_rate(rate)
    tokens = analysis.tokens
    shown["timed_passes"] = f"{len(tokens.pass_durations_s):,}"
    details = _TILES | dict.fromkeys(recording.declared_metrics, "")
    if len(analysis.counted_gpus) > 1:
        details |= _ON_SEVERAL_GPUS
        del details["gpu_util_mean_pct"]  # The table of cards has each one's.
    if "gpu_energy_above_idle_j" in shown:
        details["gpu_energy_j"] = "{gpu_energy_above_idle_j} above idle"
        details["gpu_energy_per_token_j"] = "{gpu_energy_above_idle_per_token_j} above idle"
    if (summary["requests"] or 0) > 1:
        timed = sum(row.ttft_s is not None for row in tokens.untraced)
        details["ttft_s"] = f"median of {counted(timed, 'request')}"
    elif "ttft_s" in shown:
        del details["latency_s"]
    # A loop's passes are shown as steps, and the table of models has those of several.
    if not tokens.bare_passes or len(recording.models_run()) > 1:
        del details["forward_latency_s"], details["input_tokens_per_s"]
    if (summary["runs"] or 0) < 2:
        del details["run_wall_s"]
    ram = "ram_peak_bytes"
    if "children_ram_peak_bytes" in shown and children_did_the_work(recording):
        del details[ram]  # The table of processes has it.
        ram = "children_ram_peak_bytes"
    elif recording.pids and (summary["children_ram_peak_bytes"] or 0) > (summary[ram] or 0):
        ram = "children_ram_peak_bytes"  # A watched server matters more than its client.
    keys = [key for key in details if key in shown]
    titles = {key: title_of(key) for key in keys}
    titles |= {key: metric.title for key, metric in recording.declared_metrics.items()}
    if (summary["vram_cached_bytes"] or 0) > 0.05 * (summary["vram_need_bytes"] or 0):
        titles["vram_peak_bytes"] = title_of("vram_need_bytes")
        shown["vram_peak_bytes"] = shown["vram_need_bytes"]
        share = "fullest {vram_need_pct}" if analysis.counted_gpus[1:] else "{vram_need_pct}"
        details["vram_peak_bytes"] = share + ", +{vram_cached_bytes} cached"
    if recording.pids:
        titles["children_ram_peak_bytes"] = "Peak RAM of --pid"
    if any(call.in_chunks for call in recording.calls):
        titles["tpot_s"] = "Per chunk"
        details["output_tokens_per_s"] = "{output_tokens} chunks out"
        if "output_tokens_per_s" in shown:
            shown["output_tokens_per_s"] = show("_per_s", summary["output_tokens_per_s"])
    titles = {key: summed_title(analysis, key, title) for key, title in titles.items()}
    tiles = {key: Tile(titles[key], shown[key], _filled(details[key], shown)) for key in keys}
    tiles |= slo_tiles(analysis)
    if recording.traffic:
        tiles |= tail_tiles(analysis)
        if "requests_per_s" in shown and not recording.slo:
            most = f"up to {shown['in_flight_peak']} in flight"
            tiles["requests_per_s"] = Tile(
                title_of("requests_per_s"), shown["requests_per_s"], most
            )
        del tiles["wall_s"]
    first = {key: tiles[key] for key in _most_wanted(analysis, ram) if key in tiles}
    row = one_row(list(first.values())[:_MAX_IN_A_ROW])
    return row, [tile for tile in (first | tiles).values() if tile not in row]


def _most_wanted(analysis: Analysis, ram: str) -> list[str]:
    """Return the keys of the figures that a reader needs first: speed, memory, and then cost."""
    recording, summary = analysis.recording, analysis.summary
    on_gpu = is_about_gpus(recording, analysis.cards)
    memory = "vram_peak_bytes" if on_gpu and summary["vram_peak_bytes"] else ram
    time = "run_wall_s" if len(analysis.runs) > 1 else "wall_s"
    cpu_energy = ["cpu_energy_j", "cpu_energy_estimate_j"]
    hardware = ["gpu_power_peak_w", "gpu_energy_j", "cpu_s", ram] if on_gpu else ["cpu_s"]
    if recording.out_of_memory:
        return [memory, "torch_peak_bytes", ram, time]
    if recording.traffic:
        rates = ["slo_met_pct", "goodput_per_s", "requests_per_s", "output_tokens_per_s"]
        return [*SLO_KEYS, *rates, memory]
    if not any(summary[key] for key in _TOKEN_TILES):
        return ["slo_met_pct", time, memory, *hardware, *cpu_energy]
    per_token = ["gpu_energy_per_token_j"] if on_gpu else ["cpu_energy_per_token_j", _ESTIMATE]
    costs = ["cost_per_million_tokens", *per_token]
    return ["slo_met_pct", *_TOKEN_TILES, memory, *costs, time, "gpu_busy_pct", *hardware]


def one_row(tiles: list[Tile]) -> list[Tile]:
    """Return as many of the first tiles as fit on one row."""
    ends = itertools.accumulate(tile.letters for tile in tiles)
    return [tile for tile, end in zip(tiles, ends, strict=False) if end <= _LETTERS_IN_A_ROW]


def estimate_note(analysis: Analysis) -> list[str]:
    """Say what an estimate of the CPU's energy rests on, and how to set that."""
    if analysis.summary["cpu_energy_estimate_j"] is None:
        return []
    return [
        f"CPU energy is an estimate: {analysis.recording.cpu_watts:g} W at full load, times the "
        "share of the cores that was busy. Set the watts with `--cpu-watts`. The processor's "
        "data sheet gives them as its TDP; if you have only some of its cores, take that share."
    ]


def _estimate_per_token_j(analysis: Analysis) -> float | None:
    """Like a measured figure, it covers the time in which a request was running."""
    count, whole_j = (analysis.summary[key] for key in ("output_tokens", "cpu_energy_estimate_j"))
    if not (count and whole_j and analysis.watched_the_engine):
        return None
    busy_s = covered_s(analysis.tokens.busy)
    phases = [row for row in analysis.phase_rows if row["name"] in ("prefill", "decode")]
    known = [row for row in phases if row["cpu_energy_estimate_j"] is not None]
    if not analysis.recording.traffic and math.isclose(
        sum(row["duration_s"] for row in known), busy_s, rel_tol=1 - _NEARLY_ALL
    ):
        return float(sum(row["cpu_energy_estimate_j"] for row in known) / count)
    # Requests that overlap have no CPU time of their own, but they may fill the whole run.
    return whole_j / count if busy_s >= _NEARLY_ALL * analysis.recording.wall_s else None


def cards_table(analysis: Analysis) -> Table | None:
    """Return a row for each card with its own limits, if the totals cover several."""
    if len(analysis.counted_gpus) < 2 or not analysis.cards.used:
        return None

    def of_limit(suffix: str, value: float | None, limit: float | None) -> str:
        return show(suffix, value) + (f" of {show(suffix, limit)}" if value and limit else "")

    def figure(key: str, value: float | None) -> str:
        return marked_if_rough(key, value, key in analysis.rough_keys)

    body = []
    for each in analysis.counted_gpus:
        row, need = each.row(), GpuTotals([each]).need()
        body.append(
            [
                printable(each.gpu.title, 80),
                of_limit("_bytes", need.get("vram_need_bytes"), row["vram_total_bytes"]),
                of_limit("_w", row["power_peak_w"], row["power_limit_w"]),
                figure("gpu_energy_j", row["energy_j"]),
                figure("gpu_util_mean_pct", row["util_mean_pct"]),
            ]
        )
    keys = ("vram_need_bytes", "gpu_power_peak_w", "gpu_energy_j", "gpu_util_mean_pct")
    return Table.of(["Card", *map(title_of, keys)], body)


def _filled(template: str, shown: Mapping[str, str]) -> str:
    try:
        return template.format_map(shown)
    except KeyError:
        return ""
