"""The events of a trace: the host's operators, and the GPU's work with the launch of each."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from llmprof_magic.collect.kineto import document, impossible
from llmprof_magic.collect.kineto.document import Event
from llmprof_magic.collect.kineto.launches import Launches
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted

# What each category of event is. torch 1 wrote "operator", "memcpy" and "memset".
_KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), "operator"),
    **dict.fromkeys(("kernel", "gpu_memcpy", "memcpy", "gpu_memset", "memset"), "work"),
    "user_annotation": "annotation",
}
# Each make of device has its own categories of launch, such as "cuda_runtime" and "xpu_runtime".
_LAUNCH_SUFFIXES = ("runtime", "_driver")
# Without Kineto, torch writes operators under this pid, with no category.
_LEGACY_PROCESS = "CPU functions"
_RECORDING = "Trace"  # The category of an event that lasts from the profiler's start to its stop.
_ROUNDING_US = 0.01  # An operator that only follows another may seem to overlap it by this.


class Launched(NamedTuple):
    """A kernel, copy or memset, when the host launched it, and from inside which operator."""

    event: Event
    launch_us: float
    operator: Event | None

    @property
    def is_kernel(self) -> bool:
        return self.event.cat.lower() == "kernel"


class Events:
    """A parsed trace. Raises `msgspec.DecodeError` if the content is not a trace."""

    def __init__(self, content: bytes) -> None:
        parsed = document.parse(content)
        needed = [event for event in parsed.trace_events if _is_needed(event)]
        recordings = [event for event in parsed.trace_events if event.cat == _RECORDING]
        events = impossible.with_possible_times(needed, recordings)
        by_kind: dict[str | None, list[Event]] = defaultdict(list)
        for event in events:
            by_kind[_kind_of(event)].append(event)

        def of(*kinds: str) -> list[Event]:
            found = (event for kind in kinds for event in by_kind[kind])
            return sorted(found, key=lambda event: (event.ts, -event.end))

        self.annotations = [e for e in of("annotation", "operator") if "::" not in e.name]
        self._by_thread = _outermost(of("operator"))
        self.operators = [event for thread in self._by_thread.values() for event in thread]
        """The outermost operators, such as `aten::linear` and not its `aten::addmm`."""
        launches = Launches(of("launch"), events)
        work = [(event, found) for event in of("work") if (found := launches.of(event))]
        self.unlaunched = len(by_kind["work"]) - len(work)
        """How much of the GPU's work is left out, as the trace does not hold its launch."""
        # Where several ranks may have launched an event, the wrong one would contradict it.
        contradicted = impossible.contradicted(
            {n: (event, found[0]) for n, (event, found) in enumerate(work) if len(found) == 1}
        )
        self.set_aside = len(needed) - len(events) + len(contradicted)
        """How many events are left out, as their times cannot be true."""
        self.ambiguous = 0
        """How much of the GPU's work has no operator, as several processes may have launched it."""
        self.launched = [
            self._launched(*each) for index, each in enumerate(work) if index not in contradicted
        ]
        all_work = sum(_kind_of(event) == "work" for event in needed)
        self.untimed = all_work - self.unlaunched - len(self.launched)
        """How much of what is set aside is the GPU's work."""
        used = {each.event.pid for each in self.launched}
        self.gpus = [device.name for device in parsed.device_properties if device.id in used]

    @property
    def notes(self) -> list[Note]:
        """What was wrong with the trace."""
        notes = []
        if self.set_aside:
            what = counted(self.set_aside, "event")
            message = f"The trace has impossible times for {what}, which the figures omit."
            if self.untimed:
                message += " So the GPU may have been busier than they show."
            notes.append(Note("events_impossible", message))
        if self.ambiguous:
            message = (
                "The trace merges several processes, and does not say which of them launched "
                f"{counted(self.ambiguous, 'GPU event')}. Those go by their kernels' names. "
                "Read each rank's own trace to see their operators."
            )
            notes.append(Note("launch_ambiguous", message))
        return notes

    def _launched(self, work: Event, launches: list[Event]) -> Launched:
        operator, *others = map(self._operator_around, launches)
        if any((other and other.name) != (operator and operator.name) for other in others):
            self.ambiguous += 1
            operator = None
        return Launched(work, launches[0].ts, operator)

    def _operator_around(self, launch: Event) -> Event | None:
        operators = self._by_thread.get((launch.pid, launch.tid), [])
        place = bisect.bisect_right(operators, launch.ts, key=lambda event: event.ts)
        return operators[place - 1] if place and launch.ts <= operators[place - 1].end else None


def _is_needed(event: Event) -> bool:
    """On the host, an event with no duration is a mark. On a GPU, its duration was lost."""
    kind = _kind_of(event)
    return kind == "work" or (kind is not None and event.dur is not None)


def _kind_of(event: Event) -> str | None:
    category = event.cat.lower()
    if not category and event.pid == _LEGACY_PROCESS:
        return "operator"
    return "launch" if category.endswith(_LAUNCH_SUFFIXES) else _KINDS.get(category)


def _outermost(events: Iterable[Event]) -> dict[object, list[Event]]:
    by_thread: dict[object, list[Event]] = defaultdict(list)
    for event in events:
        # An operator has a namespace. The rest, such as a compiled region, only wrap operators.
        if "::" in event.name and not event.name.startswith(("autograd::", "profiler::")):
            kept = by_thread[event.pid, event.tid]
            if not kept or event.ts >= kept[-1].end - _ROUNDING_US:
                kept.append(event)
    return by_thread
