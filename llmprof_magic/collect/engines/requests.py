"""Recording a request from its output and its counts, when the model itself cannot be hooked."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from llmprof_magic.collect.engines.chunks import Chunk, Usage, read_chunk
from llmprof_magic.collect.engines.pace import pace_of
from llmprof_magic.collect.events.evidence import current_execution
from llmprof_magic.collect.events.recorder import EventRecorder, Place, guard, running
from llmprof_magic.collect.prompts import Prompt
from llmprof_magic.core.clock import Clock, stamper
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

_COUNTING = "Counting chunks"
_SALT = os.urandom(16)
_CHUNKS_TO_CLASSIFY = 32  # After this many, it is clear whether chunks are single tokens.
_pulled: ContextVar[RequestRecorder | None] = ContextVar("llmprof_pulled", default=None)


class failing_with:
    """End the requests if the block raises."""

    def __init__(self, requests: Sequence[RequestRecorder]) -> None:
        self._requests = requests

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for request in self._requests:
                request.fail(error)


class pulling:
    """Ask a stream for an item. If a hook sees a request meanwhile, that is the same request."""

    def __init__(self, request: RequestRecorder) -> None:
        self._request = request

    def __enter__(self) -> None:
        request = self._request
        request.begin()
        request.prompt_tokens = suppress_outer_stream(request.prompt_tokens)
        self._outer = _pulled.get()
        _pulled.set(request)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _pulled.set(self._outer)
        if isinstance(error, StopIteration | StopAsyncIteration):
            self._request.end("ok")
        elif error is not None:
            self._request.fail(error)


def suppress_outer_stream(prompt_tokens: int | None = None) -> int | None:
    """Drop the request of a `stream` around the caller, and return its prompt count if needed."""
    outer = _pulled.get()
    if outer is None or outer.origin != "stream" or not outer.is_open:
        return prompt_tokens
    outer.end(None)
    return outer.prompt_tokens if prompt_tokens is None else prompt_tokens


@dataclass(eq=False)
class _Choice:
    """One of a request's alternative outputs. Each has its own times, and becomes a call."""

    request: RequestRecorder
    model: Model
    ends: list[float] = field(default_factory=list)
    counts: list[int | None] = field(default_factory=list)
    """The running count that came with each chunk."""
    classified: Call | None = None
    """The call as it was last seen, once it had enough chunks to show what kind they are."""
    prompts: Sequence[Prompt] = ()

    @property
    def is_abandoned(self) -> bool:
        return bool(self.request.dropped_at)

    def so_far(self, *, final: bool) -> Call | None:
        left = self.request.status_if_dropped if self.is_abandoned else self.request.status_if_left
        status = self.request.outcome(left if final else "running")
        if self.classified and not final:
            self.classified = self._continued(self.classified, status)
            return self.classified
        call = self.request.call_of(self, status, final=final)
        if call and _CHUNKS_TO_CLASSIFY <= len(call.step_ends_s) <= len(self.ends):
            self.classified = call
        return call

    def _continued(self, call: Call, status: CallStatus) -> Call:
        """Add the new chunks only: going through all again would make a long stream quadratic."""
        ends_s, lengths = FloatArray(call.step_ends_s), IntArray(call.step_lengths)
        for end, count in zip(self.ends[len(ends_s) :], self.counts[len(ends_s) :], strict=False):
            ends_s.append(end - call.start_s)
            lengths.append(max(count or lengths[-1] + 1, lengths[-1]))
        return replace(
            call,
            duration_s=Clock.now() - call.start_s,
            status=status,
            requests=[replace(call.requests[0], output_tokens=lengths[-1])],
            step_ends_s=ends_s,
            step_lengths=lengths,
        )


class RequestRecorder:
    """One request: `begin`, `add` each item of its output, and `end` or `fail`.

    It belongs to the profiles that were running when it began.
    """

    def __init__(
        self, engine: Engine, model: str | Model, origin: Origin, prompt_tokens: int | None = None
    ) -> None:
        self._engine = engine
        self.origin = origin
        self.prompt_tokens = prompt_tokens
        self.streamed = True
        self.retried = False
        self.unread = False
        """Whether the caller got the raw response, and has not made a stream of it."""
        self.prompts = 1
        """How many different prompts its choices answer."""
        self.ended_properly = False
        """Whether the server has said that its stream is over."""
        self.status_if_left: CallStatus = "running"
        """Its status if it is still open when the profile ends."""
        self.status_if_dropped: CallStatus = "closed"
        """Its status if its reader lets go of it before its end."""
        self.counted = True
        """False if its steps are seen, but some may have produced only padding."""
        self.dropped_at: list[float] = []
        """When its reader let go of it. Empty until then."""
        self._model = Model(model) if isinstance(model, str) else model
        self.start: float | None = None
        self._line: int | None = None
        self._first_line: int | None = None
        self._recorders: list[EventRecorder] = []
        self._choices: dict[int, _Choice] = {}
        self._usage = Usage()
        self._prompt_id: int | None = None
        self._only_tokens = True
        self._saw_reasoning = False
        self._from_server = origin in ("loopback", "remote")
        self._ending: CallStatus | None = None
        self._ended_at = self._counted_at = 0.0
        self._ended_choices: set[int] = set()
        self._evidence = current_execution.get()

    def identify(self, prompt: object) -> None:
        """Keep a salted hash, to recognise a repeat of this prompt without storing it."""
        self._prompt_id = hash((_SALT, self._model.name, repr(prompt))) % 2**31

    def begin(self, at: float | None = None) -> None:
        if self.start is None:
            self.start = Clock.now() if at is None else at
            self._place = Place.here()
            self._recorders = running()
            self._first_line = self._current_line()
            self._choice(0)
            if self._evidence:
                self._evidence.has_unsent_request = False

    @property
    def is_open(self) -> bool:
        return any(recorder in self._recorders for recorder in running())

    @property
    def is_queued(self) -> bool:
        return self._ending == "queued"

    def end_with(self, reader: object) -> None:
        """Have the consumer end it once `reader` is freed. That takes no finalizer of ours."""
        self._reader = weakref.ref(reader, stamper(self.dropped_at.append))

    def _current_line(self) -> int | None:
        return self._recorders[0].current_line() if self._recorders else None

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            self._choices[index] = _Choice(self, self._model)
            for recorder in self._recorders:
                recorder.open_call(self._choices[index], self._place)
        return self._choices[index]

    def add(self, item: Any) -> None:
        now = Clock.now()
        if self._recorders:
            with guard(_COUNTING):
                self.add_chunk(read_chunk(item), now)

    def add_token(self) -> None:
        """Add a token that this process has just made."""
        self.add_chunk(Chunk((0,), is_token=True), Clock.now())
        if self.status_if_left == "ok":  # No hook will report its end, or the line.
            self._line = self._current_line()

    def add_usage(self, usage: Usage) -> None:
        self.add_chunk(Chunk(usage=usage), Clock.now())

    def add_chunk(self, chunk: Chunk, at: float) -> None:
        for index in chunk.choices if self.streamed else ():
            choice = self._choice(index)
            choice.counts.append(chunk.usage.output_tokens if len(chunk.choices) == 1 else None)
            choice.ends.append(at)
            self._only_tokens &= chunk.is_token
        self._saw_reasoning |= chunk.is_reasoning
        self._from_server |= chunk.from_server
        self._ended_choices.update(chunk.ended_choices)
        if chunk.ending and self._ending != "error":
            self._ending = chunk.ending
            self._ended_at = at
        if chunk.usage.output_tokens:
            self._counted_at = at
        self._usage = self._usage.updated(chunk.usage)

    def fail(self, error: BaseException) -> None:
        self.end(failure_status(error))

    def outcome(self, status: CallStatus) -> CallStatus:
        """Return its final status, given how its reader left it and what the server said."""
        if self._ending == "error":
            return "error"
        if self.is_queued:
            return "queued"
        said_done = self._ending or self.ended_properly
        if (
            status == "ok"
            and self.streamed
            and self.origin in ("loopback", "remote")
            and not said_done
        ):
            return "error"  # The stream broke off before the server said that it was done.
        all_ended = len(self._choices) == 1 or self._ended_choices >= set(self._choices)
        if status in ("closed", "running") and self._ending and all_ended:
            status = "ok"  # Its reader left at the last chunk.
        return "retried" if status == "ok" and self.retried else status

    def end(self, status: CallStatus | None) -> None:
        """End it, unless it has ended. With None, nothing of it is kept."""
        recorders, self._recorders = self._recorders, []
        for choice in list(self._choices.values()) if recorders else ():
            call = None
            with guard(_COUNTING):
                call = status and self.call_of(choice, self.outcome(status), final=True)
            for recorder in recorders:
                recorder.close_call(choice, call)

    def _total_of(self, choice: _Choice) -> int | None:
        """Return a choice's tokens, if the engine's count is its own and is up to date."""
        total, choices = self._usage.output_tokens, list(self._choices.values())
        if choices[1:]:
            one_each = total == sum(len(each.ends) for each in choices)
            total = len(choice.ends) if one_each else (choice.counts or [None])[-1]
        stale = choice.ends and self._counted_at < choice.ends[-1]
        return None if stale or 2 * (total or 0) < len(choice.ends) else total

    def call_of(self, choice: _Choice, status: CallStatus, *, final: bool) -> Call | None:
        if self.unread:
            for recorder in self._recorders if final else ():
                message = "A response that was read as raw bytes is not counted."
                recorder.note("not_counted", message)
            return None
        start, now = self.start or 0.0, min([Clock.now(), *self.dropped_at])
        ends = list(choice.ends)
        counts = choice.counts[: len(ends)]
        total, usage = self._total_of(choice), self._usage
        hidden = 0 if self._saw_reasoning else usage.reasoning_tokens or 0
        streamed = self.streamed and bool(ends or not total)  # A count may come with no output.
        if not streamed:
            ends, counts = ([self._counted_at], [total]) if total else ([], [])
        elif total and self._ended_at > ends[-1] and total > (counts[-1] or hidden + len(ends)):
            ends.append(self._ended_at)  # The end token has no text.
            counts.append(None)
        count = total or len(ends)
        pace = pace_of(ends, counts, count, hidden, buffered=self._from_server)
        counted_as: CountedAs = "tokens" if total or (ends and self._only_tokens) else "chunks"
        # A stream that its reader has left ends at its last chunk, not when it was freed.
        left = final and ends and status in ("closed", "running", "ok", "retried")
        prompt, pooled = usage.prompt_tokens or self.prompt_tokens, None
        if prompt and self.prompts > 1 and self.streamed:
            prompt, pooled = None, prompt if choice is self._choices[0] else 0
        cached = usage.cached_tokens
        if cached is None and self.origin == "stream" and not self._from_server:
            cached = 0  # The user's count is of the tokens that their generator read.
        if cached is not None:
            cached = min(cached, prompt) if prompt else None
        reasoning = None if len(self._choices) > 1 else usage.reasoning_tokens
        return Call(
            start_s=start,
            duration_s=(ends[-1] if left else now) - start,
            status=status,
            requests=[Request(prompt, count, cached, reasoning_tokens=reasoning)],
            step_ends_s=FloatArray(end - start for end in ends),
            step_lengths=IntArray(pace.step_lengths),
            origin=self.origin,
            engine=self._engine,
            streamed=streamed,
            counted_as=counted_as if (streamed or total) and self.counted else None,
            line=self._line or (self._first_line if self.dropped_at else None),
            first_tokens=pace.first_tokens,
            bundled=pace.bundled,
            pooled_prompt_tokens=pooled,
            prompt_id=self._prompt_id if choice is self._choices[0] else None,
        )
