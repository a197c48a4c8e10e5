"""One child's journal, translated to the parent's clock and numbering."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmprof_magic.collect.system.processes import is_alive
from llmprof_magic.data.inference import Call, Counters, Passes
from llmprof_magic.data.journal_reader import GrowingFile, JournalReader, Part
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.processes import Process
from llmprof_magic.data.recording import Event, Recording, Span
from llmprof_magic.data.track import FloatArray

_SPANS_OF_A_PROCESS = 10**9  # Each process numbers its spans from 0.
_FOLLOWING = "following"


class Following(NamedTuple):
    """What a child says about being followed. The parent reads it, and no result keeps it.

    A journal holds only recordings, so it travels as one entry of the child's `environment`.
    """

    origin: float
    """When the child's window opened, on `Clock.now`, which all processes of a machine share."""
    cost_s: float
    """The time that the child has spent on starting the profiler, and on waiting for writes."""
    may_lag: bool
    """Whether work may end before the next write, and so be lost if the child is killed."""

    def add_to(self, recording: Recording) -> Recording:
        return replace(recording, environment=recording.environment | {_FOLLOWING: self._asdict()})

    @classmethod
    def of(cls, recording: Recording) -> "Following":
        return cls(**recording.environment[_FOLLOWING])


class ChildJournal:
    def __init__(self, path: Path, number: int) -> None:
        self.number = number
        self._file = GrowingFile(path)
        self._reader = JournalReader()
        self._starts_taken: list[float] = []
        self._numbers_taken: list[int | None] = []

    def read_on(self) -> Part | None:
        if not self.has_ended:
            self._reader.read_on(self._file)
        return self._reader.parts.get(0)

    def take_finished(self) -> tuple[list[Call], list[Span]]:
        """Return the calls and the spans that have finished since this was last called."""
        part = self._reader.parts[0]
        calls = part.recording.calls[len(self._starts_taken) : part.finished["calls"]]
        spans = part.recording.spans[len(self._numbers_taken) : part.finished["spans"]]
        if self.has_ended and (calls or spans):  # Its last line has them all, in a new order.
            starts, numbers = set(self._starts_taken), set(self._numbers_taken)
            calls = [call for call in part.recording.calls if call.start_s not in starts]
            spans = [span for span in part.recording.spans if span.number not in numbers]
        self._starts_taken += [call.start_s for call in calls]
        self._numbers_taken += [span.number for span in spans]
        return calls, spans

    @property
    def has_ended(self) -> bool:
        """Whether the child finished it. One that is killed does not."""
        return bool(self._reader.endings)


class Report:
    """What a child has reported so far. `index_of` gives a model's number in the parent."""

    def __init__(
        self, journal: ChildJournal, part: Part, origin: float, index_of: Callable[[Model], int]
    ) -> None:
        self.journal = journal
        self.job: tuple[int | None, int] | None = None
        """Its parent, and how many earlier children of that parent had its rank."""
        self.recording = part.recording
        self.finished = part.finished
        self.process: Process = self.recording.processes[0]
        self.following = Following.of(self.recording)
        self.start_s = self.following.origin - origin
        self._models = [index_of(model) for model in self.recording.models]

    @property
    def has_died(self) -> bool:
        """Whether it was killed, or crashed, before it could finish its journal."""
        return not (self.journal.has_ended or is_alive(self.process.pid))

    def _number(self, number: int) -> int:
        return self.journal.number * _SPANS_OF_A_PROCESS + number

    def call(self, call: Call) -> Call:
        return replace(
            call,
            pid=self.process.pid,
            start_s=call.start_s + self.start_s,
            model=self._models[call.model],
            spans=[self._number(number) for number in call.spans or ()],
            prefill=_of_child(call.prefill),
            decode=_of_child(call.decode),
        )

    def span(self, span: Span) -> Span:
        return replace(
            span,
            pid=self.process.pid,
            start_s=span.start_s + self.start_s,
            number=self._number(span.number or 0),
            counters=_of_child(span.counters),
        )

    def passes(self, passes: Passes) -> Passes:
        starts_s = FloatArray(round(t_s + self.start_s, 7) for t_s in passes.start_s)
        model = self._models[passes.model]
        return replace(passes, pid=self.process.pid, start_s=starts_s, model=model)

    def event(self, event: Event) -> Event:
        details = event.details | {"pid": self.process.pid}
        return replace(event, start_s=event.start_s + self.start_s, details=details)


def _of_child(counters: Counters) -> Counters:
    return replace(counters, of_child=True)
