"""Timing a dry run's operators on this machine's CPU, for which there is no data sheet."""

import functools
import itertools
import math
import mmap
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from llmprof_magic.data.dry_runs import Batch, CpuTimes, Operator, Outcome, Setup
from llmprof_magic.data.units import MIB
from llmprof_magic.dryrun.generation import dry_run

_MAX_POOL_BYTES = 256 * MIB  # More than a processor's caches hold.
# Of a larger matrix product, only a part of this size is timed.
_MAX_MATRIX_BYTES = 32 * MIB
_MAX_FLOPS = 2 * 10**9
_MAX_ROWS = 512
_COPIED_BYTES = MIB // 2  # The tensor whose copies give the time of moving a byte.
_COPIES = 20
_SQUARE = (256, 256, 512, False)  # The product that gives the time of one arithmetic operation.
_STEPS = 6  # The decoding steps that give the time of launching an operator.
_ROUNDS = 15
# After this many rounds, the timing ends as soon as it has taken `_ENOUGH_S`.
_FEWEST_ROUNDS = 3
_ENOUGH_S = 1.5


class _Trial(NamedTuple):
    work: Callable[[], object]
    factor: float
    """What turns its time into the figure that is wanted."""


class _Weights:
    """Matrices are taken from a pool in turn, so they come from RAM if the model's would."""

    def __init__(self, weights_bytes: int, offset_bytes: int = 0) -> None:
        self._offset_bytes = offset_bytes
        self._pool_bytes = min(weights_bytes, _MAX_POOL_BYTES)
        self._pools: dict[Any, Any] = {}
        self._start = 0

    def _matrix(self, dtype: Any, size: int) -> Any:
        if len(self._pools.get(dtype, ())) < size:
            length = max(self._pool_bytes // dtype.itemsize, size)
            memory = mmap.mmap(
                -1, self._offset_bytes + length * dtype.itemsize, access=mmap.ACCESS_COPY
            )
            pool = torch.frombuffer(memory, dtype=dtype, offset=self._offset_bytes)
            self._pools[dtype] = pool.fill_(0.01)
        pool = self._pools[dtype]
        start = self._start if self._start + size <= len(pool) else 0
        self._start = start + size
        return pool.narrow(0, start, size)

    def product(self, name: str, rows: int, inner: int, columns: int, by_rows: bool) -> _Trial:
        """Return a part of a product, which is scaled up."""
        dtype, some_rows = getattr(torch, name), min(rows, _MAX_ROWS)
        most = min(_MAX_MATRIX_BYTES // dtype.itemsize, _MAX_FLOPS // (2 * some_rows)) // inner
        some_columns = min(columns, max(most // 64 * 64, 64))
        left = torch.full((some_rows, inner), 0.5, dtype=dtype)
        # A small product is timed several times over, since the first wakes torch's threads.
        repeats = min(max(most // some_columns // 2, 1), 8)

        def multiply() -> None:
            for _ in range(repeats):
                right = self._matrix(dtype, inner * some_columns)
                left @ (right.view(inner, -1) if by_rows else right.view(-1, inner).T)

        return _Trial(multiply, rows * columns / (some_rows * some_columns * repeats))


@functools.cache
def _launching() -> _Trial:
    """Return the time of an operator in a real model that has almost nothing to compute."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=8)
    work = dry_run(Setup(config.to_json_string()), Batch(1, 1, 2)).last_step
    with torch.random.fork_rng(devices=[]):
        model = transformers.LlamaForCausalLM(config).eval()
    ids, lengths = torch.tensor([[3]]), {"min_new_tokens": _STEPS, "max_new_tokens": _STEPS}
    return _Trial(lambda: model.generate(ids, **lengths), 1 / _STEPS / sum(work.values()))


def _copying() -> _Trial:
    values = torch.ones(_COPIED_BYTES // 4)
    moved_bytes = 2 * _COPIES * _COPIED_BYTES  # Each byte is read and then written.
    return _Trial(lambda: [(values * 2).shape for _ in range(_COPIES)], 1 / moved_bytes)


def _medians(trials: dict[Any, _Trial]) -> dict[Any, float]:
    """The trials take turns, so that a slow moment of the machine falls on them all."""
    times_s: dict[Any, list[float]] = {key: [] for key in trials}
    began = time.perf_counter()
    for number in range(_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() - began > _ENOUGH_S:
            break
        for key, trial in trials.items():
            start = time.perf_counter()
            trial.work()
            times_s[key].append((time.perf_counter() - start) * trial.factor)
    return {key: statistics.median(each) for key, each in times_s.items()}


def time_operators(outcomes: list[Outcome], threads: int | None) -> list[CpuTimes]:
    """Return, for each dry run, the time that each of its operators takes on this CPU."""
    operators = [{*each.prefill, *each.first_step, *each.last_step} for each in outcomes]
    trials: dict[Any, _Trial] = {"launch": _launching(), "byte": _copying()}
    pool = functools.cache(_Weights)
    pools = [pool(min(each.weights_bytes, _MAX_POOL_BYTES), each.offset_bytes) for each in outcomes]
    for weights, own in zip(pools, operators, strict=True):
        for each in own:
            if each.product:
                trials[weights, each] = weights.product(each.dtype, *each.product)
    for dtype in {each.dtype for each in itertools.chain(*operators) if each.flops}:
        square = _Weights(0).product(dtype, *_SQUARE)
        trials[dtype] = square._replace(factor=square.factor / (2 * math.prod(_SQUARE[:3])))
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        found = _medians(trials)
    finally:
        torch.set_num_threads(before)

    def timed(weights: _Weights, operator: Operator) -> tuple[float, bool]:
        """Return an operator's time, and whether arithmetic is what limits it."""
        moving_s = operator.moved_bytes * found["byte"]
        computing_s = operator.flops * found.get(operator.dtype, 0)
        seconds = found.get((weights, operator), max(moving_s, computing_s))
        return seconds, computing_s > max(moving_s, seconds / 2)

    return [
        CpuTimes(found["launch"], {each: timed(weights, each) for each in own})
        for weights, own in zip(pools, operators, strict=True)
    ]
