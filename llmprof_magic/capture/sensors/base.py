"""What a sampler needs from a sensor."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llmprof_magic.capture.limits import Limits
from llmprof_magic.capture.peaks import Gauges
from llmprof_magic.capture.settings import Settings
from llmprof_magic.recording.model import Missing, Recording


class Reading(NamedTuple):
    track: str
    clock: float
    """`time.perf_counter()` when the values were read."""
    values: Mapping[str, float | None]
    interval_s: float = 0.0
    """Where this track is read less often than its sensor."""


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
    ending: threading.Event
    """Set once the window has closed: the next read is the last."""


class Sensor:
    """One source of readings. Any exception from it becomes a note."""

    title: ClassVar[str]
    thread: ClassVar[str] = "host"
    """Sensors that name the same thread share it. One that can be slow takes its own."""
    quantities: ClassVar[tuple[str, ...]] = ()
    """The keys of `QUANTITIES` that go missing with this sensor."""
    min_interval_s: ClassVar[float] = 0.0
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

    def read(self) -> Iterator[Reading]:
        """Take one reading per track. A track's columns are those of its first reading."""
        raise NotImplementedError

    def grab(self) -> Any:
        """What a sample must do on time. A model leaves the caches cold, so each line is dear.

        A sensor may take only raw bytes here, and leave the rest to `decode`, run in batches.
        """
        return list(self.read())

    def decode(self, grabbed: Any) -> Iterable[Reading]:
        readings: list[Reading] = grabbed
        return readings

    def describe(self, recording: Recording) -> None:
        """Write devices and notes into the recording: after the first read, and the last."""

    def close(self) -> None:
        """Release what `open` took."""
