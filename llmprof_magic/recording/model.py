"""The recording: everything measured in a run, before any figure is derived from it.

These fields are the saved format. Changing one needs a new version in `storage`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from llmprof_magic.recording.anatomy import Calibration
from llmprof_magic.recording.counters import Counters
from llmprof_magic.recording.inference import Call, Model, Passes
from llmprof_magic.recording.track import Floats, Track

Status = Literal["ok", "error", "interrupted", "crashed"]
SpanKind = Literal["user", "load"]


@dataclass
class Span:
    """A named stretch of the timeline."""

    name: str
    start_s: float
    duration_s: float
    counters: Counters = field(default_factory=Counters)
    kind: SpanKind = "user"

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


@dataclass(slots=True)
class Run:
    """One finished repeat of a benchmark."""

    start_s: float
    duration_s: float
    cpu_s: float | None = None

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


class Progress(NamedTuple):
    """What the user's code has done by some moment of a run, unfinished work included."""

    elapsed_s: float
    spans: list[Span]
    calls: list[Call]
    passes: list[Passes]
    open_spans: int = 0
    """That many at the end of the list have not finished."""
    open_calls: int = 0
    counters: Counters | None = None
    environment: dict[str, Any] | None = None


@dataclass
class Gpu:
    """A watched card. Its readings are the columns that start with `prefix`."""

    index: int
    name: str
    uuid: str
    vram_total_bytes: int | None = None
    power_limit_w: float | None = None
    power_reading: Literal["instant", "averaged"] | None = None

    @property
    def prefix(self) -> str:
        return f"gpu{self.index}_"


@dataclass
class Missing:
    """Why a quantity has no readings, and how to get them."""

    reason: str
    remedy: str = ""


@dataclass
class Recording:
    """One run. Times are seconds since the measured window opened."""

    label: str
    started_at: str
    status: Status
    wall_s: float
    error: str | None = None
    counters: Counters = field(default_factory=Counters)
    tracks: dict[str, Track] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    passes: list[Passes] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    ram_limit_bytes: int | None = None
    cpu_limit_cores: float | None = None
    missing: dict[str, Missing] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    runs: list[Run] | None = None
    """None where the whole window is the one run."""
    warmup: Recording | None = None
    load: Recording | None = None
    """Of the model, where that was measured apart."""
    interleaving: str | None = None
    """Recordings that share this took turns: their runs pair up in order."""
    weights: dict[str, int] = field(default_factory=dict)
    """Bytes by device, of the heaviest set of models that were alive at once."""
    others_ram_bytes: int | None = None
    """What other processes held of the RAM limit, at the end."""
    out_of_memory: bool = False
    pids: list[int] = field(default_factory=list)
    cpu_watts: float | None = None
    """The user's figure for full load."""
    calibration: Calibration | None = None

    def check(self) -> None:
        """Raise `ValueError` if the parts contradict each other, as in an edited file."""
        stretches: list[Span | Run] = [*self.spans, *(self.runs or ())]
        if self.wall_s < 0 or any(stretch.duration_s < 0 for stretch in stretches):
            raise ValueError("a duration is negative")
        if (roof := self.calibration) and min(roof.bytes_per_s, roof.flops_per_s) <= 0:
            raise ValueError("a calibration is not positive")
        for aside in filter(None, [self.warmup, self.load]):
            if aside.warmup or aside.load:
                raise ValueError("a warm-up or load has one of its own")
            aside.check()
        works: list[Call | Passes] = [*self.calls, *self.passes]
        for work in works:
            work.check()
            if not 0 <= work.model < len(self.models):
                raise ValueError("a call names a model that is not listed")

    def whole(self) -> Progress:
        return Progress(self.wall_s, self.spans, self.calls, self.passes)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def track_of(self, column: str) -> Track | None:
        return next((t for t in list(self.tracks.values()) if column in t.names), None)

    def readings(self, column: str) -> tuple[Floats, Floats]:
        """Times and values of a column's successful readings; empty if there are none."""
        track = self.track_of(column)
        if track is None:
            return np.empty(0), np.empty(0)
        t_s, values = track.series(column)
        read = np.isfinite(values)
        return t_s[read], values[read]
