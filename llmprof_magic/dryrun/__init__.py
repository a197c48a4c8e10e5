"""Dry runs: a model's real code on tensors that have no data, to learn its memory and its work.

This module asks for them. All the others import torch, and run only in the worker process.
"""

import functools
import importlib.util
import math
import os
from typing import Any

import psutil

from llmprof_magic.core import headroom
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.dry_runs import (
    MAX_TOKENS,
    Batch,
    CpuTimes,
    Description,
    DryRun,
    Outcome,
    Setup,
)
from llmprof_magic.errors import LLMProfError
from llmprof_magic.workers.resident import Residence, Resident

_ANSWER = "llmprof_magic.dryrun.worker:answer"
_STAY_S = 300  # How long an idle worker waits for the next request.
_WORKER_BYTES = 2**30  # The free RAM that starting a worker needs.
_MAX_BATCH_TOKENS = 2**19  # A larger batch is run in part, and its figures are scaled up.
_SEARCH_S = 20  # The longest search for the largest batch and prompt.
_RUN_TIMEOUT_S = 60
_START_TIMEOUT_S = 120  # Added for a new worker, which must import torch first.
# The worker starts no CUDA, and transformers fetches no kernels from the hub.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "USE_HUB_KERNELS": "0", "TORCHDYNAMO_DISABLE": "1"}


def _hub_settings() -> object:
    """Return the variables that a worker reads only once, so that a change restarts it."""
    return {k: v for k, v in os.environ.items() if k.startswith("HF_") or "proxy" in k.lower()}


residence = Residence(_STAY_S, _hub_settings)


def has_room() -> bool:
    """Return whether a dry run that the user did not ask for can start without harm."""
    is_free = psutil.virtual_memory().available > _WORKER_BYTES
    return headroom.has_room() and (residence.is_warm or is_free)


def _ask(task: str, *arguments: object) -> Any:
    for library in ("torch", "transformers"):
        if not importlib.util.find_spec(library):
            raise LLMProfError(f"a dry run needs {library}: `pip install torch transformers`")
    worker = Resident(residence, os.environ | _ENVIRONMENT)
    timeout_s = _RUN_TIMEOUT_S + (0 if residence.is_warm else _START_TIMEOUT_S)
    worker.time_out_in(timeout_s)
    answers: list[Any] = []
    failure = worker.run(_ANSWER, (task, arguments), answers.append)
    if failure and failure.kind == "timed out":
        raise LLMProfError(f"its dry run did not finish in {timeout_s} s")
    if failure:
        raise LLMProfError(failure.cause.rstrip("."))
    return answers[0]


def download_config(name: str) -> str:
    """Return the path of the config.json of a model on the hub."""
    return str(_ask("download", name))


@functools.lru_cache(maxsize=32)
def describe(config: str) -> Description:
    description: Description = _ask("describe", config)
    return description


@functools.lru_cache(maxsize=512)
def _run(setup: Setup, batch: Batch) -> Outcome:
    outcome: Outcome = _ask("run", setup, batch)
    return outcome


def dry_run(setup: Setup, batch: Batch) -> Outcome:
    """Return the memory and the work of a call, or raise `LLMProfError` with the cause."""
    if max(batch.prompt_tokens, batch.new_tokens) > MAX_TOKENS:
        raise LLMProfError(f"a dry run takes at most {MAX_TOKENS:,} prompt tokens or new tokens")
    # Token ids and masks are real, so their size is limited.
    most = max(_MAX_BATCH_TOKENS // (batch.prompt_tokens + batch.new_tokens), 2)
    if batch.rows <= most:
        return _run(setup, batch)
    return _run(setup, batch._replace(rows=most)).scaled(batch.rows / most)


def for_a_search() -> DryRun:
    """Return a `dry_run` that raises `LLMProfError` from `_SEARCH_S` after its first call."""
    deadline = math.inf

    def run(setup: Setup, batch: Batch) -> Outcome:
        nonlocal deadline
        if Clock.monotonic() > deadline:
            raise LLMProfError(f"its dry runs took over {_SEARCH_S} s")
        outcome = dry_run(setup, batch)
        deadline = min(deadline, Clock.monotonic() + _SEARCH_S)
        return outcome

    return run


def time_on_cpu(outcomes: list[Outcome], threads: int | None) -> list[CpuTimes]:
    times: list[CpuTimes] = _ask("time", outcomes, threads)
    return times
