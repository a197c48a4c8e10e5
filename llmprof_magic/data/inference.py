"""What the models did: calls, requests and forward passes. Part of the saved format."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from llmprof_magic.data.dry_runs import Batch, Setting
from llmprof_magic.data.model_info import Cache
from llmprof_magic.data.track import FloatArray, IntArray

CallStatus = Literal["ok", "error", "interrupted", "running", "closed", "retried", "queued"]
# Where a model ran: in this process, somewhere unknown, or in a server here or on another machine.
Origin = Literal["process", "stream", "loopback", "remote"]
CountedAs = Literal["tokens", "chunks"]
Method = Literal["greedy", "sampled", "beam", "speculative"]
# With "launch", the host timed the launch of asynchronous work on a device, and not its end.
Timing = Literal["host", "events", "launch"]
UNCOUNTED = -1
STEADY_BYTES = 4 * 2**20  # Two readings of memory that are this close count as the same level.


@dataclass
class Counters:
    """CPU time and memory peaks, read at an interval's edges. None means not measured."""

    cpu_s: float | None = None
    overhead_cpu_s: float | None = None
    ram_start_bytes: int | None = None
    ram_peak_bytes: int | None = None
    torch_peak_bytes: int | None = None
    torch_start_bytes: int | None = None
    torch_by_device: dict[str, tuple[int, int]] | None = None
    """The start and the peak on each device. Older files have only the two totals."""
    ram_unseen_bytes: int = 0
    """How far above `ram_peak_bytes` the true peak may be, where an earlier one hid it."""
    torch_unseen_bytes: int = 0
    of_child: bool = False
    """Whether a child process read them of itself, so that this process's samples do not apply."""

    def in_torch(self, devices: Collection[str]) -> tuple[int | None, int | None]:
        """Return the start and the peak of torch's memory on these devices; with none, on all."""
        if not (devices and self.torch_by_device):
            return self.torch_start_bytes, self.torch_peak_bytes
        own = [self.torch_by_device.get(device, (0, 0)) for device in devices]
        return sum(start for start, _ in own), sum(peak for _, peak in own)

    def with_peaks_of(self, later: Counters) -> Counters:
        """Return these counters, with the higher of each peak."""
        parts = (self, later)
        by_device = dict(self.torch_by_device or {})
        for device, (start, peak) in (later.torch_by_device or {}).items():
            first_start, first_peak = by_device.get(device, (start, 0))
            by_device[device] = first_start, max(first_peak, peak)
        return replace(
            self,
            ram_peak_bytes=highest([self.ram_peak_bytes, later.ram_peak_bytes]),
            torch_peak_bytes=highest([self.torch_peak_bytes, later.torch_peak_bytes]),
            torch_by_device=by_device or None,
            ram_unseen_bytes=_unseen(parts, "ram"),
            torch_unseen_bytes=_unseen(parts, "torch"),
        )


def _unseen(parts: Iterable[Counters], gauge: str) -> int:
    pairs = [
        (getattr(part, f"{gauge}_peak_bytes") or 0, getattr(part, f"{gauge}_unseen_bytes"))
        for part in parts
    ]
    return int(max(peak + unseen for peak, unseen in pairs) - max(peak for peak, _ in pairs))


def highest(peaks: Iterable[int | None]) -> int | None:
    """Return the highest of the peaks that were measured."""
    return max((peak for peak in peaks if peak is not None), default=None)


@dataclass(frozen=True)
class Engine:
    """A library that serves requests, and what its hooks can tell."""

    name: str
    sees_steps: bool = False
    """Whether each decoding step is timed as it runs. Otherwise only the output is, on arrival."""
    sees_sizes: bool = False
    """Whether the batch's shape, the weights and the KV cache are measured."""


TRANSFORMERS = Engine("transformers", sees_steps=True, sees_sizes=True)
LOOP = Engine("hand-written loop", sees_steps=True, sees_sizes=True)
OPENAI = Engine("openai")
STREAM = Engine("stream")
BODY = Engine("body")
"""The placeholder for an execution under load that called no engine with hooks."""
_UNNAMED = Engine("")


@dataclass
class Request:
    """One returned sequence. Counts leave out padding."""

    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = 0
    """The prompt tokens that a cache already held. None where the engine does not say."""
    token_ids: IntArray | None = None
    reasoning_tokens: int | None = None
    repeated_tokens: int | None = None
    """The leading prompt tokens that an earlier request had read or written, and no cache held."""

    @property
    def new_prompt_tokens(self) -> int | None:
        if self.prompt_tokens is None or self.repeated_tokens is None:
            return None
        return self.prompt_tokens - (self.cached_tokens or 0) - self.repeated_tokens


@dataclass
class Call:
    """One generation, of one or more sequences. Its first step is the prefill."""

    start_s: float
    duration_s: float
    status: CallStatus
    requests: list[Request]
    step_ends_s: FloatArray = field(default_factory=FloatArray)
    """When each step ended, in seconds since the call began."""
    step_lengths: IntArray = field(default_factory=IntArray)
    """The output length, after each step, of a sequence that has not ended."""
    method: Method | None = None
    timing: Timing = "host"
    prefill: Counters = field(default_factory=Counters)
    decode: Counters = field(default_factory=Counters)
    model: int = 0
    """An index into the recording's models."""
    rows: int | None = None
    """The size of the batch that the model ran, with every beam and returned sequence."""
    rows_per_prompt: int = 1
    width: int | None = None
    """The length of the padded prompts."""
    cached: bool | None = None
    """Whether it was set to use a cache."""
    cache: Cache | None = None
    origin: Origin = "process"
    streamed: bool = True
    """Whether the output came piece by piece. If not, its one step is the whole answer."""
    counted_as: CountedAs | None = "tokens"
    """The unit of the output counts. None if the output was not counted."""
    engine: Engine = _UNNAMED
    line: int | None = None
    """The statement that was running when it ended."""
    traced_steps: int = 0
    """How many of its first steps were traced, which slows them."""
    first_tokens: int | None = 1
    """How many tokens the first output held. If None, TPOT is unknown."""
    bundled: bool = False
    """Whether tokens arrived many at a time, so that the gaps are not decoding steps."""
    pooled_prompt_tokens: int | None = None
    """Its share of a count that a server gave only for several prompts together."""
    prompt_id: int | None = None
    """A salted hash, which only tells whether two calls of one process had the same prompt."""
    spans: list[int] | None = None
    """The numbers of the spans that it began in, outermost first. Older files have None."""
    prefill_chunk: int | None = None
    """How many tokens of a row the prefill read at a time, if not all."""
    all_logits: bool = False
    """Whether the prefill scored every position, and not just the last."""
    keeps: list[str] = field(default_factory=list)
    """What it returned for every step besides the tokens, such as "scores"."""
    most_new_tokens: int | None = None
    """The limit on new tokens, as in `max_new_tokens`."""
    execution: int | None = None
    """Under load, the number of the execution that made it."""
    function: int | None = None
    """The node of the call tree that began it."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """The other arguments of `generate` that a dry run needs, where they are not the default."""
    pid: int | None = None
    """The child process that made it. None for the profiled process itself."""
    answer_id: int | None = None
    """A salted hash of its prompts and answers. Only a child's journal has it."""
    copy_of: int | None = None
    """The pid of the rank whose answer this rank computed too."""

    def __post_init__(self) -> None:
        if not self.engine.name:  # Older files have only the origin, which implies the engine.
            self.engine = {"process": TRANSFORMERS, "stream": STREAM}.get(self.origin, OPENAI)

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    @property
    def batch_size(self) -> int:
        """The number of prompts, however many beams or returned sequences each has."""
        return (self.rows or 1) // self.rows_per_prompt

    @property
    def batch(self) -> Batch | None:
        """The batch that the model ran, with every beam."""
        if not (self.rows and self.width and self.step_lengths):
            return None
        return Batch(self.rows, self.width, self.step_lengths[-1])

    @property
    def is_served(self) -> bool:
        return self.origin in ("loopback", "remote")

    @property
    def has_times(self) -> bool:
        """Whether its times measure the model, and not an error or a wait before a retry."""
        return self.status != "retried" and (self.status != "error" or self.engine.sees_steps)

    @property
    def in_chunks(self) -> bool:
        return self.counted_as == "chunks" and bool(self.step_ends_s)

    @property
    def output_counts(self) -> list[int | None]:
        """The output tokens of each request, or None where they were not counted."""
        return [request.output_tokens if self.counted_as else None for request in self.requests]

    def check(self) -> None:
        ends_s = [0, *self.step_ends_s, self.duration_s]
        lengths = [0, *self.step_lengths]
        if ends_s != sorted(ends_s) or lengths != sorted(lengths):
            raise ValueError("a call's steps are out of order")
        if len(self.step_ends_s) != len(self.step_lengths):
            raise ValueError("a call's steps have unequal columns")
        if not 0 <= self.traced_steps <= len(self.step_ends_s):
            raise ValueError("a call has more traced steps than steps")
        for request in self.requests:
            ids = request.token_ids
            if not 0 <= request.output_tokens <= lengths[-1] or (
                ids is not None and len(ids) != request.output_tokens
            ):
                raise ValueError("a request's tokens do not match its steps")
            if not 0 <= (request.cached_tokens or 0) <= (request.prompt_tokens or 0) < 2**31:
                raise ValueError("a request's prompt count is impossible")
            if min(request.repeated_tokens or 0, request.new_prompt_tokens or 0) < 0:
                raise ValueError("a request's count of repeated tokens is impossible")


@dataclass
class Passes:
    """One model's forward passes outside `generate`, on one thread, as columns."""

    model: int
    timing: Timing
    start_s: FloatArray = field(default_factory=FloatArray)
    duration_s: FloatArray = field(default_factory=FloatArray)
    tokens: IntArray = field(default_factory=IntArray)
    """The tokens that each pass read, or `UNCOUNTED` where the input is not tokens."""
    positions: int = 0
    """The tokens and padding of all passes."""
    rows: int | None = None
    """The size of the last batch."""
    with_gradients: int = 0
    """How many passes kept an autograd graph although the model was in eval mode."""
    cache: Cache | None = None
    """The largest cache that a pass returned."""
    traced_until_s: float | None = None
    """The passes that began before this time were traced, which slows them."""
    pid: int | None = None
    """The child process that ran them. None for the profiled process itself."""

    @property
    def traced(self) -> int:
        """How many of the first passes were traced."""
        until_s = self.traced_until_s
        return 0 if until_s is None else bisect.bisect_left(self.start_s, until_s)

    def part(self, rows: slice) -> Passes:
        """Return a copy of some rows. Totals such as `positions` are not recomputed."""
        start_s, duration_s = FloatArray(self.start_s[rows]), FloatArray(self.duration_s[rows])
        return replace(
            self, start_s=start_s, duration_s=duration_s, tokens=IntArray(self.tokens[rows])
        )

    def check(self) -> None:
        if not len(self.start_s) == len(self.duration_s) == len(self.tokens):
            raise ValueError("forward passes have unequal columns")
        if min(self.duration_s, default=0) < 0:
            raise ValueError("a duration is negative")


# The modules of engines and clients that have no hooks. A note names any that is imported.
UNHOOKED_ENGINES = (
    "exllamav2",
    "google.genai",
    "gpt4all",
    "mlx_lm",
    "sglang",
    "tensorrt_llm",
)
