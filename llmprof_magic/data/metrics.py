"""The table of metrics. The summary, the card, the text and the exports all read it.

A figure has one name, which is given here. `title_of` returns it.
"""

import re
from dataclasses import dataclass
from typing import Literal

# Values by the key of their metric. None means not measured.
Metrics = dict[str, float | None]
Aggregation = Literal["peak", "mean", "increase"]


@dataclass(frozen=True)
class Metric:
    """A summary figure. Its unit is the suffix of its key."""

    key: str
    title: str
    better: Literal["lower", "higher"] | None = None
    aggregation: Aggregation | None = None
    """How its channel's readings are combined over an interval. None for a derived metric."""


METRICS = {
    metric.key: metric
    for metric in (
        Metric("wall_s", "Wall time", "lower"),
        Metric("cpu_s", "CPU time", "lower"),
        Metric("cpu_mean_pct", "Mean CPU"),
        Metric("runs", "Runs"),
        Metric("run_wall_s", "Time per run", "lower"),
        Metric("ram_peak_bytes", "Peak RAM", "lower"),
        Metric("ram_increase_bytes", "RAM increase", "lower"),
        Metric("children_ram_peak_bytes", "Children's peak RAM", "lower", "peak"),
        Metric("vram_peak_bytes", "Peak VRAM", "lower"),
        Metric("vram_peak_pct", "Peak VRAM, of capacity", "lower"),
        Metric("vram_process_peak_bytes", "Peak VRAM, our processes", "lower"),
        Metric("torch_peak_bytes", "Peak in torch", "lower"),
        Metric("gpu_util_mean_pct", "Mean GPU utilisation"),
        Metric("gpu_power_mean_w", "Mean GPU power", "lower"),
        Metric("gpu_power_peak_w", "Peak GPU power", "lower"),
        Metric("gpu_power_peak_pct", "Peak GPU power, of limit", "lower"),
        Metric("gpu_energy_j", "GPU energy", "lower"),
        Metric("cpu_energy_j", "CPU energy", "lower", "increase"),
        Metric("cpu_energy_estimate_j", "CPU energy (estimate)", "lower"),
        Metric("requests", "Requests"),
        Metric("prompt_tokens", "Prompt tokens"),
        Metric("output_tokens", "Output tokens"),
        Metric("forward_calls", "Forward passes"),
        Metric("ttft_s", "First token (TTFT)", "lower"),
        Metric("tpot_s", "Per token (TPOT)", "lower"),
        Metric("latency_s", "Latency", "lower"),
        Metric("ttft_p95_s", "TTFT, p95", "lower"),
        Metric("latency_p95_s", "Latency, p95", "lower"),
        Metric("forward_latency_s", "Forward pass", "lower"),
        Metric("prefill_tokens_per_s", "Prefill throughput", "higher"),
        Metric("load_s", "Loading", "lower"),
        Metric("itl_p50_s", "Step gap (ITL), median", "lower"),
        Metric("itl_p95_s", "Step gap (ITL), p95", "lower"),
        Metric("output_tokens_per_s", "Throughput", "higher"),
        Metric("requests_per_s", "Request rate", "higher"),
        Metric("gpu_energy_per_token_j", "GPU energy per token", "lower"),
        Metric("cpu_energy_per_token_j", "CPU energy per token", "lower"),
        Metric("cost_per_million_tokens", "Cost per million tokens", "lower"),
        Metric("overhead_cpu_s", "Profiler's own CPU time", "lower"),
        Metric("gpu_busy_pct", "GPU busy in a step", "higher"),
        Metric("kernels_per_step", "Kernels per step", "lower"),
        Metric("vram_need_bytes", "VRAM in use", "lower"),
        Metric("vram_need_pct", "VRAM in use, of capacity", "lower"),
        Metric("vram_cached_bytes", "VRAM only cached"),
        Metric("gpu_idle_power_w", "Idle GPU power"),
        Metric("gpu_energy_above_idle_j", "GPU energy above idle", "lower"),
        Metric("gpu_energy_above_idle_per_token_j", "GPU energy above idle, per token", "lower"),
        Metric("tpot_p95_s", "TPOT, p95", "lower"),
        Metric("ttft_p99_s", "TTFT, p99", "lower"),
        Metric("tpot_p99_s", "TPOT, p99", "lower"),
        Metric("latency_p99_s", "Latency, p99", "lower"),
        Metric("slo_met_pct", "Within the limits", "higher"),
        Metric("slo_met_low_pct", "Within the limits, at least"),
        Metric("slo_met_high_pct", "Within the limits, at most"),
        Metric("goodput_per_s", "Goodput", "higher"),
        Metric("failed_pct", "Failed", "lower"),
        Metric("in_flight_peak", "Most in flight"),
        Metric("dispatch_delay_p99_s", "Dispatch delay, p99"),
        Metric("ram_kept_bytes", "RAM kept", "lower"),
        Metric("torch_kept_bytes", "VRAM kept", "lower"),
        Metric("load_imports_s", "Loading: imports", "lower"),
        Metric("load_download_s", "Loading: download", "lower"),
        Metric("load_reading_s", "Loading: reading", "lower"),
        Metric("load_moving_s", "Loading: moving", "lower"),
        Metric("input_tokens_per_s", "Input throughput", "higher"),
        Metric("audio_s", "Audio"),
        Metric("real_time_factor", "Real-time factor", "lower"),
        Metric("server_prefix_hit_pct", "Server's prefix hits"),
        Metric("server_preemptions", "Server's preemptions", "lower"),
        Metric("requests_served", "Requests served"),
        Metric("requests_late", "Requests answered late"),
        Metric("requests_failed", "Requests that failed"),
        Metric("requests_never_sent", "Requests never sent"),
        Metric("requests_unfinished", "Requests unfinished"),
    )
}

# The metrics that a comparison's rows have in addition to those of a summary.
ROW_METRICS = {
    metric.key: metric
    for metric in (
        Metric("weights_bytes", "Weights", "lower"),
        Metric("kl_divergence", "KL divergence"),
        Metric("top1_agreement_pct", "Top-1 agreement"),
        Metric("bits_per_byte", "Bits per byte"),
        Metric("setup_s", "Set-up"),
    )
}

# The titles of figures and facts that only tables have.
_COLUMN_TITLES = {
    # Intervals, lines and functions.
    "start_s": "Start",
    "started_at": "Started",
    "duration_s": "Time",
    "self_s": "Own time",
    "waiting_s": "Waiting",
    "share_pct": "Share",
    "exact": "Exactly timed",
    "energy_rough": "Energy is rough",
    "torch_increase_bytes": "Increase in torch",
    "cpu_energy_estimate_per_token_j": "CPU energy per token (estimate)",
    # Requests.
    "new_prompt_tokens": "New prompt tokens",
    "repeated_tokens": "Tokens computed again",
    "cached_tokens": "Cached tokens",
    "reasoning_tokens": "Reasoning tokens",
    "counted_as": "Counted as",
    "dispatch_delay_s": "Dispatch delay",
    "gap_s": "Time before",
    "copy_of": "Copy of",
    "pid": "PID",
    # One GPU.
    "index": "GPU",
    "uuid": "UUID",
    "vram_total_bytes": "VRAM capacity",
    "power_limit_w": "Power limit",
    "energy_method": "Source of the energy",
    "power_reading": "Kind of power reading",
    "temperature_peak_c": "Peak temperature",
    "sm_clock_mean_mhz": "Mean SM clock",
    "throttled_pct": "Throttled",
    "throttle_reasons": "Reasons for throttling",
    "shortest_for_energy_s": "Shortest interval for energy",
    # Layers and operators.
    "host_s": "Time on the host",
    "slowest_s": "Time of the slowest",
    "bytes_per_s": "Bandwidth",
    "flops_per_s": "Arithmetic rate",
    "roof_pct": "Share of the roofline",
    "activations_bytes": "Activations",
    # Comparisons and the history.
    "ratio_low": "Ratio, at least",
    "ratio_high": "Ratio, at most",
    "break_even_tokens": "Tokens to break even",
    "quality_reference": "Reference for quality",
    "energy_j": "Energy",
    "ram_end_bytes": "RAM afterwards",
    "torch_end_bytes": "In torch afterwards",
    # What holds memory.
    "size_bytes": "Reaches",
    "frees_bytes": "Frees",
    "how": "Code that frees it",
    # The environment.
    "cpu": "Processor",
    "cpu_cores": "CPU cores",
    "cpu_limit_cores": "Usable CPU cores",
    "ram_total_bytes": "RAM installed",
    "ram_limit_bytes": "RAM limit",
    "gpus": "GPUs",
    "nvidia_driver": "NVIDIA driver",
    "llmprof_magic": "llmprof-magic",
    "vllm": "vLLM",
    "torch_threads": "Threads of torch",
    "unhooked_engines": "Engines without hooks",
}


def title_of(key: str) -> str:
    """Return the name of a figure or a column. A key that the user chose is its own name."""
    if metric := METRICS.get(key) or ROW_METRICS.get(key):
        return metric.title
    return _COLUMN_TITLES.get(key) or (key.capitalize() if key.isalpha() else key)


def heading_of(key: str) -> str:
    """Return a title for a narrow column: the abbreviation, if the name ends in one."""
    return re.sub(r".*\(([A-Z]+)\)$", r"\1", title_of(key))


_KEYS = list(METRICS)
TOKEN_KEYS = (*_KEYS[_KEYS.index("requests") : _KEYS.index("overhead_cpu_s")], "input_tokens_per_s")
# The metrics that a span or a phase has too.
HARDWARE_KEYS = (
    "cpu_s",
    "cpu_mean_pct",
    *_KEYS[_KEYS.index("ram_peak_bytes") : _KEYS.index("requests")],
)
