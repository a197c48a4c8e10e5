"""Common causes of a slow or tight run, each with its evidence and one thing to try."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.findings import code, cold, machine

MOST_SHOWN = 3


class Finding(NamedTuple):
    code: str
    message: str


def findings(analysis: Analysis) -> list[Finding]:
    """The gravest first."""
    return [Finding(name, message) for name, rule in _RULES.items() if (message := rule(analysis))]


_RULES: dict[str, Callable[[Analysis], str | None]] = {
    "near_memory_limit": machine.near_memory_limit,
    "cpu_with_idle_gpu": machine.cpu_with_idle_gpu,
    "offloaded": machine.offloaded,
    "no_kv_cache": code.no_kv_cache,
    "thread_oversubscription": machine.thread_oversubscription,
    "gpu_shared": machine.gpu_shared,
    "throttled": machine.throttled,
    "grad_enabled": code.grad_enabled,
    "padding_waste": code.padding_waste,
    "cold_start": cold.cold_start,
}
