"""Common causes of a slow run or of memory pressure, each with evidence and one thing to try."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from llmprof_magic.analysis.findings import elsewhere, load, machine, memory, usage, waiting
from llmprof_magic.analysis.findings.advice import Advice
from llmprof_magic.analysis.functions.steps import minor_generation
from llmprof_magic.analysis.memory.out_of_memory import HOW_TO_RELEASE
from llmprof_magic.analysis.run.analysis import Analysis

_BETWEEN_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z`])")


class Finding(NamedTuple):
    code: str
    message: str


def findings(analysis: Analysis) -> list[Finding]:
    """Return the findings of a run. The one whose remedy could gain the most comes first."""
    found = [(code, advice) for code, rule in _RULES.items() if (advice := rule(analysis))]
    found.sort(key=lambda pair: -pair[1].gain)
    caution = minor_generation(analysis)
    return [
        Finding(code, f"{caution} {message}" if caution and code in _ABOUT_DECODING else message)
        for code, (message, _) in found
    ]


def for_card(analysis: Analysis, most: int) -> list[Finding]:
    """Return the first findings. A run's card has the code that frees memory on its own line."""
    return without_repeats(findings(analysis)[:most], shown=[HOW_TO_RELEASE])


def without_repeats(found: Iterable[Finding], shown: Iterable[str] = ()) -> list[Finding]:
    """Return findings to show together, each without the sentences that were shown before it."""
    said = set(shown)
    shortened = []
    for code, message in found:
        sentences = _BETWEEN_SENTENCES.split(message)
        shortened.append(Finding(code, " ".join(each for each in sentences if each not in said)))
        said.update(sentences)
    return shortened


_ABOUT_DECODING = ("no_kv_cache", "launch_bound")
# Findings of equal gain keep this order.
_RULES: dict[str, Callable[[Analysis], Advice | None]] = {
    "stale_memory": memory.stale_memory,
    "near_memory_limit": machine.near_memory_limit,
    "memory_leak": memory.memory_leak,
    "duplicate_model": memory.duplicate_model,
    "overloaded": load.overloaded,
    "kv_cache_full": elsewhere.kv_cache_full,
    "server_queueing": elsewhere.server_queueing,
    "cpu_with_idle_gpu": machine.cpu_with_idle_gpu,
    "offloaded": machine.offloaded,
    "compiling": waiting.compiling,
    "no_kv_cache": usage.no_kv_cache,
    "repeated_prefill": usage.repeated_prefill,
    "thread_oversubscription": machine.thread_oversubscription,
    "cpu_contention": waiting.cpu_contention,
    "uneven_ranks": elsewhere.uneven_ranks,
    "gpu_shared": machine.gpu_shared,
    "throttled": machine.throttled,
    "launch_bound": waiting.launch_bound,
    "gc_pause": waiting.gc_pause,
    "grad_enabled": usage.grad_enabled,
    "padding_waste": usage.padding_waste,
    "prefix_cached": usage.prefix_cached,
    "converted_on_load": memory.converted_on_load,
    "cold_start": usage.cold_start,
}
