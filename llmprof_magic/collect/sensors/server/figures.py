"""Picking our columns from a page of Prometheus metrics, by the names that each server uses."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from llmprof_magic.collect.sensors.server.endpoint import Failure

Row = dict[str, float | None]

_LEVELS = {
    "server_running": (
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
        "llamacpp:requests_processing",
    ),
    "server_waiting": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "llamacpp:requests_deferred",
    ),
    "server_kv_cache_pct": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "llamacpp:kv_cache_usage_ratio",
    ),
}
_TOTALS = {
    "server_cached_tokens": (
        "vllm:prefix_cache_hits_total",
        "vllm:gpu_prefix_cache_hits_total",
        "sglang:cached_tokens_total",
        "llamacpp:prompt_tokens_cached_total",
    ),
    "server_prompt_tokens": (
        "vllm:prefix_cache_queries_total",
        "vllm:gpu_prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
        "llamacpp:prompt_tokens_total",
    ),
    "server_preempted": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
}
_NAMES = [name for names in (_LEVELS | _TOTALS).values() for name in names]
# Most of a page is histograms, and parsing those would hold the GIL for many milliseconds. Some
# releases write an underscore for the colon.
_OUR_LINES = re.compile(f"\n((?:{'|'.join(_NAMES).replace(':', '[:_]')})[{{ \t][^\r\n]*)".encode())
_MAX_PARSED_BYTES = 2**17


class Figures:
    """Turns each page into a row. A total counts from the first page, through restarts too."""

    def __init__(self) -> None:
        self._latest: Row | None = None
        self._totals: dict[str, float] = {}

    def rows_of(self, page: bytes) -> list[Row]:
        """Return one row. If a counter has just appeared, a row with its zero comes before."""
        values = _values_in(page)
        row = {column: _first_of(names, values) for column, names in (_LEVELS | _TOTALS).items()}
        if "llamacpp:prompt_tokens_total" in values:  # It leaves out those that were cached.
            read, cached = row["server_prompt_tokens"], row["server_cached_tokens"]
            row["server_prompt_tokens"] = (read or 0) + (cached or 0)
        latest = self._latest or row
        appeared = []
        for column in _TOTALS:
            if (value := row[column]) is not None:
                if column not in self._totals and self._latest:
                    appeared.append(column)
                before = latest[column] or 0
                gain = value - before if value >= before else value
                self._totals[column] = self._totals.get(column, 0.0) + gain
        self._latest = latest | {key: value for key, value in row.items() if value is not None}
        row |= self._totals
        return [row | dict.fromkeys(appeared, 0.0), row] if appeared else [row]


def _values_in(page: bytes) -> dict[str, list[float]]:
    lines = b"\n".join(_OUR_LINES.findall(b"\n" + page))
    if len(lines) > _MAX_PARSED_BYTES:
        raise Failure("its answer has too many series", is_lasting=True)
    values = defaultdict(list)
    try:
        for family in text_string_to_metric_families(lines.decode(errors="replace") + "\n"):
            for sample in family.samples:
                if 0 <= sample.value < math.inf:
                    values[re.sub("[:_]", ":", sample.name, count=1)].append(float(sample.value))
    except (ValueError, LookupError, OverflowError):
        raise Failure("its answer is not in the text format of Prometheus") from None
    if not values:
        raise Failure("its answer has none of the metrics of vLLM, SGLang or llama-server")
    return values


def _first_of(names: tuple[str, ...], values: dict[str, list[float]]) -> float | None:
    """A server with several engines has a series for each. Of their caches, take the fullest."""
    for name in (name for name in names if name in values):
        is_share = name in _LEVELS["server_kv_cache_pct"]
        return round(100 * max(values[name]), 2) if is_share else sum(values[name])
    return None
