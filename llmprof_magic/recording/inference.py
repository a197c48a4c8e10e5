"""What the models did. These fields are part of the saved format, as those in `model` are."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Literal, cast

from llmprof_magic.recording.anatomy import Cache, Shape
from llmprof_magic.recording.counters import Counters

CallStatus = Literal["ok", "error", "interrupted", "running", "closed", "retried"]
# A call of transformers, an iterable from anywhere, or a server on this or another machine.
Origin = Literal["process", "stream", "loopback", "remote"]
CountedAs = Literal["tokens", "chunks"]
Method = Literal["greedy", "sampled", "beam", "speculative"]
# With "launch", the host's clock timed a device that works behind it.
Timing = Literal["host", "events", "launch"]
UNCOUNTED = -1

if TYPE_CHECKING:
    _FloatArray = array[float]
    _IntArray = array[int]
else:
    _FloatArray = _IntArray = array


class Reals(_FloatArray):
    """A column of floats, at 8 bytes each."""

    def __new__(cls, values: Iterable[float] = ()) -> Reals:
        return cast(Reals, super().__new__(cls, "d", values))


class Wholes(_IntArray):
    """A column of integers, at 4 bytes each."""

    def __new__(cls, values: Iterable[int] = ()) -> Wholes:
        return cast(Wholes, super().__new__(cls, "i", values))


@dataclass(frozen=True)
class Model:
    name: str
    """Its id on the hub or its folder, else the name of its class."""
    dtype: str | None = None
    device: str | None = None
    shape: Shape | None = None

    @property
    def short_name(self) -> str:
        """A hub id as it is, and of a path only the last folder."""
        if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name):
            return self.name
        return PureWindowsPath(self.name).name or self.name  # It splits at either slash.


@dataclass
class Request:
    """One returned sequence. Counts leave out padding."""

    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt that a given cache already held."""
    token_ids: Wholes | None = None


@dataclass
class Call:
    """One generation, of one or more sequences. Its first step is the prefill."""

    start_s: float
    duration_s: float
    status: CallStatus
    requests: list[Request]
    step_ends_s: Reals = field(default_factory=Reals)
    """Since the call began."""
    step_lengths: Wholes = field(default_factory=Wholes)
    """The tokens that an unfinished sequence has gained by the end of each step."""
    method: Method | None = None
    timing: Timing = "host"
    prefill: Counters = field(default_factory=Counters)
    decode: Counters = field(default_factory=Counters)
    model: int = 0
    """A position in the recording's models."""
    rows: int | None = None
    """Of the batch that the model ran, with every beam and returned sequence."""
    rows_per_prompt: int = 1
    width: int | None = None
    """Of the padded prompts."""
    cached: bool | None = None
    """Whether it was set to use a cache."""
    cache: Cache | None = None
    origin: Origin = "process"
    streamed: bool = True
    """If not, its one step is the whole answer."""
    counted_as: CountedAs | None = "tokens"
    """None where its output was not counted at all."""

    @property
    def in_chunks(self) -> bool:
        return self.counted_as == "chunks" and bool(self.step_ends_s)

    def check(self) -> None:
        ends_s, lengths = [0, *self.step_ends_s, self.duration_s], [0, *self.step_lengths]
        if ends_s != sorted(ends_s) or lengths != sorted(lengths):
            raise ValueError("a call's steps are out of order")
        if len(self.step_ends_s) != len(self.step_lengths):
            raise ValueError("a call's steps have unequal columns")
        for request in self.requests:
            ids = request.token_ids
            if not 0 <= request.output_tokens <= lengths[-1] or (
                ids is not None and len(ids) != request.output_tokens
            ):
                raise ValueError("a request's tokens do not match its steps")
            if not 0 <= request.cached_tokens <= (request.prompt_tokens or 0) < 2**31:
                raise ValueError("a request's prompt count is impossible")


@dataclass
class Passes:
    """One model's forward passes outside `generate`, on one thread, as columns."""

    model: int
    timing: Timing
    start_s: Reals = field(default_factory=Reals)
    duration_s: Reals = field(default_factory=Reals)
    tokens: Wholes = field(default_factory=Wholes)
    """`UNCOUNTED` where the input is not tokens."""
    positions: int = 0
    """All their tokens and padding."""
    rows: int | None = None
    """Of the last batch."""
    with_gradients: int = 0
    """How many kept a graph although the model was in eval mode."""
    cache: Cache | None = None
    """The largest that they returned."""

    def part(self, rows: slice) -> Passes:
        """A copy of these rows. The tallies stay those of the whole."""
        start_s, duration_s = Reals(self.start_s[rows]), Reals(self.duration_s[rows])
        return replace(
            self, start_s=start_s, duration_s=duration_s, tokens=Wholes(self.tokens[rows])
        )

    def check(self) -> None:
        if not len(self.start_s) == len(self.duration_s) == len(self.tokens):
            raise ValueError("forward passes have unequal columns")
        if min(self.duration_s, default=0) < 0:
            raise ValueError("a duration is negative")
