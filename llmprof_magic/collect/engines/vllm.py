"""Hooks into vLLM's `LLM`. They read only what it returns, and change none of its settings."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import suppress_outer_stream
from llmprof_magic.collect.events.recorder import Place, guard, note_all, running
from llmprof_magic.collect.prompts import Prompt
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.data.inference import Call, CallStatus, Engine, Request
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.track import FloatArray, IntArray
from llmprof_magic.errors import failure_status

_ENGINE = Engine("vllm")
_COUNTING = "Counting the tokens of vLLM"
_NO_TIMES = (
    "vLLM gave no times, so each request's latency is that of its whole batch. For TTFT and TPOT, "
    "make the engine with `disable_log_stats=False`."
)
_QUEUED_EARLIER = "Requests that were given to vLLM before the profile began are not counted."
_CLOCK_ERROR_S = 0.001  # Two clocks are never read at quite the same moment.


def _install(module: ModuleType, patches: Patches) -> None:
    patches.push(_inside.clear)
    patches.push(_enqueued.clear)
    patches.require(module.LLM, "generate", functools.partial(_returning, _Batch.generated))
    for owner in module.LLM.__mro__:  # Newer releases define some methods in mixins.
        patches.wrap(owner, "chat", functools.partial(_returning, _Batch.generated))
        patches.wrap(owner, "beam_search", functools.partial(_returning, _Batch.beams))
        patches.wrap(owner, "wait_for_completion", functools.partial(_returning, _Batch.awaited))
        patches.wrap(owner, "enqueue", _enqueuing)
        patches.wrap(owner, "enqueue_chat", _enqueuing)


HOOKS: Hooks = [("vllm.entrypoints.llm", _install)]


class _Times(NamedTuple):
    arrival_s: float
    """Since the batch began."""
    ttft_s: float
    latency_s: float


class _Batch:
    """The requests of one engine, from the first submission until their results are returned."""

    is_abandoned = False
    prompts: Sequence[Prompt] = ()

    def __init__(self, engine: Any) -> None:
        self.model = Model(str(getattr(getattr(engine, "model_config", None), "model", "vLLM")))
        self.recorders = running()
        self.enqueued_count = 0
        self._place = Place.here()
        self._start = Clock.now()
        self._unix_start = Clock.unix()

    def open(self) -> None:
        for recorder in self.recorders:
            recorder.open_call(self, self._place)

    def close(self, calls: Sequence[Call]) -> None:
        for recorder in self.recorders:
            recorder.close_call(self, None)
            for call in calls:
                recorder.open_call(self, self._place)
                recorder.close_call(self, call)

    def so_far(self, *, final: bool, status: CallStatus = "running") -> Call:
        return Call(
            self._start,
            Clock.now() - self._start,
            status,
            [Request(cached_tokens=None)],
            streamed=False,
            counted_as=None,
            engine=_ENGINE,
        )

    def awaited(self, results: Sequence[Any]) -> Iterator[Call]:
        """The results come in the order of submission, so those of this batch are the last."""
        if earlier := max(len(results) - self.enqueued_count, 0):
            note_all("not_counted", _QUEUED_EARLIER)
        return self.generated(results[earlier:])

    def generated(self, results: Sequence[Any]) -> Iterator[Call]:
        whole_s = Clock.now() - self._start
        core_offset_s = _core_offset_s([each.metrics for each in results if _has_times(each)])
        for result in results:
            times = self._times_of(result.metrics, core_offset_s) if _has_times(result) else None
            if times and times.arrival_s < -_CLOCK_ERROR_S:
                note_all("not_counted", _QUEUED_EARLIER)
                continue
            if times is None and len(result.outputs) == 1:
                note_all("no_ttft_s", _NO_TIMES)
            prompt = len(result.prompt_token_ids or ()) or None
            cached = getattr(result, "num_cached_tokens", None) if prompt else None
            cached = cached and min(cached, prompt or 0)
            for output in result.outputs:
                ids = IntArray(output.token_ids)
                call = self._call_of(Request(prompt, len(ids), cached, ids), whole_s, times)
                has_failed = output.finish_reason in ("abort", "error")
                yield replace(call, status="error") if has_failed else call

    def beams(self, results: Sequence[Any]) -> Iterator[Call]:
        whole_s = Clock.now() - self._start
        for result in results:
            for beam in result.sequences:
                # Its tokens include the prompt, but only the new ones have log probabilities.
                prompt = len(beam.tokens) - len(beam.logprobs)
                ids = IntArray(beam.tokens[prompt:])
                call = self._call_of(Request(prompt, len(ids), None, ids), whole_s, None)
                yield replace(call, method="beam")

    def _times_of(self, metrics: Any, core_offset_s: float) -> _Times:
        ttft_s = max(metrics.first_token_ts + core_offset_s - metrics.arrival_time, 0)
        decoding_s = max(metrics.last_token_ts - metrics.first_token_ts, 0)
        return _Times(metrics.arrival_time - self._unix_start, ttft_s, ttft_s + decoding_s)

    def _call_of(self, request: Request, whole_s: float, times: _Times | None) -> Call:
        count = request.output_tokens
        ends_s = {count: times.latency_s, 1: times.ttft_s} if times else {count: whole_s}
        lengths = sorted(ends_s) if count else []
        return Call(
            self._start + (min(max(times.arrival_s, 0), whole_s) if times else 0),
            times.latency_s if times else whole_s,
            "ok",
            [request],
            FloatArray(ends_s[length] for length in lengths),
            IntArray(lengths),
            streamed=bool(times),
            engine=_ENGINE,
            bundled=True,
        )


def _has_times(result: Any) -> bool:
    """With several outputs, the times would be those of whichever ended last."""
    return len(result.outputs) == 1 and bool(getattr(result.metrics, "first_token_latency", None))


def _core_offset_s(metrics: Sequence[Any]) -> float:
    """Return what to add to a time of vLLM's core, to put it on the Unix clock of the arrivals.

    The core generates while the front end is still submitting prompts. So `first_token_latency`,
    which ends when the front end reads the token, gives only an upper bound. The lower bound is
    that no request is queued before it arrives.
    """
    read = (each.arrival_time + each.first_token_latency - each.first_token_ts for each in metrics)
    most_s = float(min(read, default=0))
    queued = (each for each in metrics if getattr(each, "queued_ts", None))
    least_s = max((each.arrival_time - each.queued_ts for each in queued), default=most_s)
    own_s = Clock.unix() - Clock.monotonic()  # This is exact if the core shares our clock.
    return own_s if least_s <= own_s <= most_s + _CLOCK_ERROR_S else least_s


# Both hold the ids of engines.
_inside: set[int] = set()
_enqueued: dict[int, _Batch] = {}


def _batch_of(engine: Any) -> _Batch:
    """Take the batch that `enqueue` began in the profiles that are running, or begin one."""
    if batch := _enqueued.pop(id(engine), None):
        if batch.recorders == running():
            return batch
        batch.close([])
    batch = _Batch(engine)
    batch.open()
    return batch


def _enqueuing(original: Function) -> Function:
    def enqueue(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if id(self) in _inside:
            return original(self, *args, **kwargs)
        batch = _enqueued[id(self)] = _batch_of(self)
        try:
            ids = original(self, *args, **kwargs)
        except BaseException as error:
            if not batch.enqueued_count:
                _enqueued.pop(id(self), None)
                batch.close([batch.so_far(final=True, status=failure_status(error))])
            raise
        with guard(_COUNTING):
            batch.enqueued_count += len(ids)
        return ids

    return enqueue


def _returning(calls_of: Callable[[_Batch, Any], Iterator[Call]], original: Function) -> Function:
    """Wrap a method that runs the engine until it can return the results."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if id(self) in _inside:  # In some releases, `chat` and `beam_search` call `generate`.
            return original(self, *args, **kwargs)
        suppress_outer_stream()
        batch = _batch_of(self)
        calls: list[Call] = []
        try:
            _inside.add(id(self))
            results = original(self, *args, **kwargs)
            with guard(_COUNTING):
                calls = list(calls_of(batch, results))
            return results
        except BaseException as error:
            calls = [batch.so_far(final=True, status=failure_status(error))]
            raise
        finally:
            _inside.discard(id(self))
            batch.close(calls)

    return run
