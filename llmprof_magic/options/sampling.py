"""The options that every profile takes."""

import contextlib
import math
import re
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from llmprof_magic.data.load import SLO_KEYS
from llmprof_magic.data.units import listed
from llmprof_magic.errors import OptionError
from llmprof_magic.options.checks import (
    as_float,
    checked_amount,
    checked_count,
    is_integer,
    number_or_name,
    optional,
    split_key_value,
)
from llmprof_magic.options.fields import Options, option
from llmprof_magic.options.iterables import as_list

_MIN_INTERVAL_S = 0.005
_MAX_INTERVAL_S = 60.0
_MAX_CPU_WATTS = 100_000


def _label(label: object) -> str:
    if not isinstance(label, str) or not label.strip():
        raise OptionError(f"The label must be text that is not empty, not {label!r}.")
    return label


def _interval(interval: object) -> float:
    if not _MIN_INTERVAL_S <= as_float(interval) <= _MAX_INTERVAL_S:
        bounds = f"from {_MIN_INTERVAL_S:g} to {_MAX_INTERVAL_S:g} seconds"
        raise OptionError(f"The interval must be {bounds}, not {interval!r}.")
    return as_float(interval)


def _gpus(gpus: object) -> tuple[int, ...]:
    indexes = as_list(gpus)
    for index in indexes:
        if not is_integer(index) or index < 0:
            raise OptionError(f"A GPU is chosen by its index in nvidia-smi, not by {index!r}.")
    return tuple(sorted(set(map(int, indexes))))


def _pids(pids: object) -> tuple[int, ...]:
    found = [] if pids is None else [checked_count("A pid", pid) for pid in as_list(pids)]
    for pid in found:
        if not psutil.pid_exists(pid):
            raise OptionError(f"There is no process {pid} on this machine.")
    return tuple(dict.fromkeys(found))


def _address(url: object) -> str:
    """Check a URL. The message does not quote the address, which may hold a password."""
    with contextlib.suppress(ValueError):
        if isinstance(url, str) and re.fullmatch(r"[!-~]+", url := url.strip()):
            parts = urllib.parse.urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url
    raise OptionError("A server's metrics are at an address like http://localhost:8000/metrics.")


def _watts(watts: object) -> float:
    if not 0 < as_float(watts) <= _MAX_CPU_WATTS:
        raise OptionError(f"The CPU's power at full load must be a number of watts, not {watts!r}.")
    return as_float(watts)


def _tags(tags: object) -> dict[str, Any]:
    """Check a mapping, or the KEY=VALUE words of a flag."""
    if not isinstance(tags, Mapping):
        words = [] if tags is None else as_list(tags)
        tags = dict(split_key_value(word, "A tag is KEY=VALUE", strip=False) for word in words)
    plain: dict[str, Any] = {}
    for key, value in tags.items():
        if not isinstance(key, str) or not key.strip():
            raise OptionError(f"A tag's key must be text that is not empty, not {key!r}.")
        if value is None or isinstance(value, bool):
            plain[key] = value
        elif isinstance(value, str):
            plain[key] = "".join(value)  # A str subclass (torch.__version__) cannot be saved.
        elif math.isfinite(as_float(value)):
            plain[key] = int(value) if is_integer(value) else float(value)
        else:
            raise OptionError(f"The tag {key} must be text or a finite number, not {value!r:.40}.")
    return plain


def _slo(slo: object) -> dict[str, float]:
    """Check a mapping, or the KEY=LIMIT words of a flag."""
    if not isinstance(slo, Mapping):
        words = [part for word in as_list(slo or ()) for part in str(word).split(",")]
        pairs = (split_key_value(word, "A limit is KEY=LIMIT, in seconds") for word in words)
        slo = {key: number_or_name(limit) for key, limit in pairs}
    for key in slo:
        if key not in SLO_KEYS:
            raise OptionError(f"A limit's key is {listed([*SLO_KEYS], 'or')}, not {key!r:.40}.")
    return {key: checked_amount(f"The limit on {key}, in seconds,", slo[key]) for key in slo}


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """What to measure, and how often."""

    label: str | None = option(
        None, optional(_label), "The name in charts and tables.", "--label TEXT"
    )
    interval: float = option(
        0.1,
        _interval,
        "Seconds between samples, from 0.005 to 60. GPUs are read at most every 0.05 s. "
        "Default: 0.1.",
        "--interval S",
        float,
    )
    gpus: tuple[int, ...] | None = option(
        None,
        optional(_gpus),
        "A GPU's index in nvidia-smi; repeatable. Default: all that the process can see.",
        "--gpu --device-index I",
        int,
        many=True,
    )
    pids: tuple[int, ...] = option(
        None,
        _pids,
        "Also watch a process and its children, such as a model server; repeatable.",
        "--pid PID",
        int,
        many=True,
    )
    children: bool = option(
        False,
        bool,
        "Also record the requests, spans and models of Python processes that the run starts.",
        "--children",
    )
    server_metrics: str | None = option(
        None,
        optional(_address),
        "Also read the /metrics of vLLM, SGLang or llama-server: its queue and its KV cache.",
        "--server-metrics URL",
    )
    cpu_watts: float | None = option(
        None,
        optional(_watts),
        "The CPU's power at full load, used to estimate its power where there is no sensor.",
        "--cpu-watts W",
        float,
    )
    price_per_hour: float | None = option(
        None,
        optional(lambda price: checked_amount("The price per hour", price, or_zero=True)),
        "What the machine costs, in any currency. It gives the cost of a million tokens.",
        "--price-per-hour P",
        float,
    )
    tags: Mapping[str, Any] | None = option(
        None,
        _tags,
        "Facts to keep with the result, such as a commit. They are columns of a comparison.",
        "--tag KEY=VALUE",
        many=True,
    )
    slo: Mapping[str, float] | None = option(
        None,
        _slo,
        "A limit in seconds on ttft_s, tpot_s or latency_s, which defines the goodput; repeatable.",
        "--slo KEY=LIMIT",
        many=True,
    )
    keep_text: bool = option(
        True, bool, "Keep no generated tokens and no code. Prompts are never kept.", "--no-text"
    )
    functions: bool = option(
        True,
        bool,
        "Do not record the call tree. This lowers the overhead a little.",
        "--no-functions",
    )
    deep: bool = option(
        False, bool, "Also trace a few steps of each model, by layer and operator.", "--deep"
    )
    reset_peaks: bool = option(
        True,
        bool,
        "Do not reset torch's and the system's peak counters. Peaks may then be too low.",
        "--no-reset-peaks",
    )
