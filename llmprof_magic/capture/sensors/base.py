"""What a sampler needs from a sensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llmprof_magic.capture.limits import Limits
from llmprof_magic.capture.peaks import Gauges
from llmprof_magic.capture.settings import Settings
from llmprof_magic.capture.ticker import Latch
from llmprof_magic.recording.model import Missing, Recording

# By the quantity, the column that every make of GPU gives it.
GPU_COLUMNS = {"vram": "vram_bytes", "power": "power_w", "util": "util_pct"}


class Reading(NamedTuple):
    track: str
    clock: float
    """`time.perf_counter()` when the values were read."""
    values: Mapping[str, float | None]


class Block(NamedTuple):
    """Successive readings of one track, as columns. NaN is a failed reading."""

    track: str
    clocks: Sequence[float]
    columns: Mapping[str, Sequence[float]]


def row_of(*probes: Callable[[], Any]) -> Callable[[], tuple[Any, ...]]:
    """A function that calls each probe. With built-in probes, it runs no line of Python."""
    never = object()
    return zip(*(iter(probe, never) for probe in probes), strict=False).__next__


class Unavailable(Exception):
    """Raised by `Sensor.open` when there is nothing to read on this machine."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.missing = Missing(reason, remedy)


@dataclass(frozen=True)
class Context:
    settings: Settings
    limits: Limits
    gauges: Gauges
    recording: Recording
    ending: Latch
    """Set once the window has closed: the next read is the last."""


class Sensor:
    """One source of readings. Any exception from it becomes a note."""

    title: ClassVar[str]
    thread = "host"
    """Sensors that name the same thread share it. One that can be slow takes its own."""
    quantities: ClassVar[tuple[str, ...]] = ()
    """The keys of `QUANTITIES` that go missing with this sensor."""
    min_interval_s: ClassVar[float] = 0.0
    longest_interval_s: ClassVar[float] = 0.0
    """Where it is at times read less often than that."""
    sleeps: ClassVar[bool] = False
    """Whether its own thread can wait until it is no longer `asleep`."""
    rest_s: ClassVar[float] = 0.0
    """The pause that the source needs between two reads, even at the window's edge."""
    idle_interval_s = 0.0
    """Set while there is nothing to see, so that a thread of its own may sleep longer."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @staticmethod
    def applies() -> bool:
        """False where it is not even worth a note."""
        return True

    def open(self) -> None:
        """Get ready, outside the measured window."""

    def asleep(self) -> bool:
        """True until there is something to see. Meanwhile this is asked in place of a sample."""
        return False

    def slept(self, clocks: Sequence[float]) -> Iterable[Block]:
        """What it would have read at moments when it was asleep."""
        return ()

    def read(self) -> Iterator[Reading]:
        """Take one reading per track. A track's columns are those of its first reading."""
        raise NotImplementedError

    def grabber(self) -> Callable[[], Any]:
        """What a sample must do on time. A model leaves the caches cold, so each line is dear.

        In place of `read`, a sensor may take only raw bytes here, and leave the rest to `decode`.
        """
        return lambda: list(self.read())

    def decode(self, grabbed: list[Any]) -> Iterator[Block]:
        """A batch of what the grabber returned, in order."""
        for readings in grabbed:
            for track, clock, values in readings:
                columns = {k: [math.nan if value is None else value] for k, value in values.items()}
                yield Block(track, [clock], columns)

    def describe(self, recording: Recording) -> None:
        """Write devices and notes into the recording: after the first read, and the last."""

    def close(self) -> None:
        """Release what `open` took."""
