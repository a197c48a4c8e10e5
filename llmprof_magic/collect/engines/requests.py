"""Recording a request to an engine whose inside we cannot see: only its chunks and its counts."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llmprof_magic.collect.engines.chunks import read_chunk
from llmprof_magic.collect.recorder import EventRecorder, guard, running
from llmprof_magic.data.inference import (
    Call,
    CallStatus,
    CountedAs,
    Engine,
    Origin,
    Request,
)
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.track import FloatArray, IntArray
from llmprof_magic.errors import failure_status

_pulled: ContextVar[RequestRecorder | None] = ContextVar("llmprof_pulled", default=None)


@contextlib.contextmanager
def pulling(request: RequestRecorder) -> Iterator[None]:
    """Mark a stream as being asked for an item. A hook that records it has the same request."""
    __tracebackhide__ = True
    request.begin()
    request.prompt_tokens = suppress_outer_stream(request.prompt_tokens)
    token = _pulled.set(request)
    try:
        yield
    finally:
        _pulled.reset(token)


def suppress_outer_stream(prompt_tokens: int | None = None) -> int | None:
    """Drop the request of a `stream` around the caller, and return its prompt count if needed."""
    outer = _pulled.get()
    if outer is None or outer.origin != "stream":
        return prompt_tokens
    outer.drop()
    return outer.prompt_tokens if prompt_tokens is None else prompt_tokens


@dataclass(eq=False)
class _Choice:
    """One choice of a request. Each has times of its own, and so is a call."""

    request: RequestRecorder
    model: Model
    ends: list[float]

    def so_far(self, *, final: bool) -> Call | None:
        return self.request.call_of(self, "running", final=final)


class RequestRecorder:
    """One request: `begin`, `add` each item of its output, and `end` or `fail`.

    It belongs to the profiles that were running when it began.
    """

    def __init__(
        self, engine: Engine, model: str, origin: Origin, prompt_tokens: int | None = None
    ) -> None:
        self._engine = engine
        self.origin = origin
        self.prompt_tokens = prompt_tokens
        self.streamed = True
        self.retried = False
        self.unread = False
        """Whether its body was handed over raw, and no stream has been made of it."""
        self._model = Model(model)
        self._start: float | None = None
        self._recorders: list[EventRecorder] = []
        self._choices: dict[int, _Choice] = {}
        self._output_tokens: int | None = None
        self._cached_tokens = 0
        self._only_tokens = True
        self._finished_at: float | None = None

    def begin(self) -> None:
        if self._start is None:
            self._start, self._recorders = time.perf_counter(), running()
            self._choice(0)

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            self._choices[index] = _Choice(self, self._model, [])
            for recorder in self._recorders:
                recorder.open_call(self._choices[index])
        return self._choices[index]

    def add(self, item: Any) -> None:
        now = time.perf_counter()
        if not self._recorders:
            return
        with guard("Counting chunks"):
            chunk = read_chunk(item)
            for index in chunk.choices if self.streamed else ():
                self._choice(index).ends.append(now)
                self._only_tokens &= chunk.is_token
            if chunk.finishes:
                self._finished_at = now
            if chunk.output_tokens:  # Some servers send zeros until the end.
                self._output_tokens = chunk.output_tokens
                self._cached_tokens = chunk.cached_tokens or 0
            self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens

    def fail(self, error: BaseException) -> None:
        self.end(failure_status(error))

    def drop(self) -> None:
        self.end(None)

    def end(self, status: CallStatus | None) -> None:
        recorders, self._recorders = self._recorders, []
        # A server's stream that just stops has broken off; one left after its last word has not.
        served = self.origin in ("loopback", "remote")
        if status == "ok" and self.streamed and served and not self._finished_at:
            status = "error"
        elif status == "closed" and self._finished_at and len(self._choices) == 1:
            status = "ok"
        status = "retried" if status == "ok" and self.retried else status
        for choice in list(self._choices.values()) if recorders else ():
            call = None
            with guard("Counting chunks"):
                call = status and self.call_of(choice, status, final=True)
            for recorder in recorders:
                recorder.close_call(choice, call)

    def call_of(self, choice: _Choice, status: CallStatus, *, final: bool) -> Call | None:
        start, now, ends = self._start or 0.0, time.perf_counter(), list(choice.ends)
        if self.unread:
            for recorder in self._recorders if final else ():
                message = "A response that was read as raw bytes is not counted."
                recorder.data.note("not_counted", message)
            return None
        total = self._output_tokens if len(self._choices) == 1 else None
        if not self.streamed:
            ends = [now] if total else []
        elif total and total > len(ends) > 0 and (self._finished_at or 0) > ends[-1]:
            ends.append(self._finished_at or now)  # The end token has no text.
        count = (total or len(ends)) if ends else 0
        counted_as: CountedAs = "tokens" if total or (ends and self._only_tokens) else "chunks"
        # A stream that its reader has left took until its last chunk, not until it was collected.
        left = final and ends and status in ("closed", "running", "ok", "retried")
        cached = min(self._cached_tokens, self.prompt_tokens or 0)
        return Call(
            start_s=start,
            duration_s=(ends[-1] if left else now) - start,
            status=status,
            requests=[Request(self.prompt_tokens, count, cached)],
            step_ends_s=FloatArray(end - start for end in ends),
            # The count is spread over the chunks, since a server does not say what each one held.
            step_lengths=IntArray(max(n * count // len(ends), 1) for n in range(1, len(ends) + 1)),
            origin=self.origin,
            engine=self._engine,
            streamed=self.streamed,
            counted_as=counted_as if self.streamed or total else None,
        )
