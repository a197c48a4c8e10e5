"""The sampler for sensors that cannot block."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from llmprof_magic.capture.samplers.base import Batch, Sampler
from llmprof_magic.capture.sensors.base import Context, Sensor
from llmprof_magic.capture.ticker import start_thread, tick_until

_FIRST_CHORES_S, CHORES_S = 0.2, 0.5
_LARGEST_BATCH = 100


class HostSampler(Sampler):
    """Samples on a thread, but reads the window's two edges on the caller's.

    That puts the first and last samples exactly on the edges.
    """

    def __init__(self, name: str, sensors: list[Sensor], context: Context) -> None:
        super().__init__(name, sensors, context)
        self.chores: list[Callable[[], bool]] = []
        """Called about twice a second, each until it returns True. They must not block."""
        self._tick_s = self._interval_s / math.ceil(self._interval_s / CHORES_S)
        self._chores_every = int(CHORES_S / self._tick_s + 1e-6)
        self._ticks, self._chores_at = 0, round(_FIRST_CHORES_S / self._tick_s)
        self._due: list[tuple[int, Callable[[], Any], deque[Any], Sensor]] = []
        self._decoding = threading.Lock()
        self._first: Batch = []

    def open(self) -> None:
        self._open_sensors()
        for sensor in self._open:
            self._schedule(sensor)
        self._thread = start_thread(self._name, self._sample)

    def _schedule(self, sensor: Sensor) -> None:
        def woke() -> bool:
            try:
                if sensor.asleep():
                    return False
            except Exception as error:
                self._note_fault(sensor, error)
            every = round(self._interval_of(sensor) / self._tick_s)
            self._due.append((every, self._open[sensor], deque(), sensor))
            return True

        if not woke():
            self.chores.append(woke)

    def prime(self) -> None:
        self._first = self._read()

    def begin(self, origin: float) -> None:
        self._origin = origin
        self._store(self._first, at_s=0.0)
        self._begun.set()

    def finish(self) -> None:
        self._join()
        self.chores = []
        try:
            if not self._abandoned:
                self.catch_up()
                self._store(self._read(), at_s=self._recording.wall_s)
            self._describe()
        finally:
            self._close_sensors()

    def _sample(self) -> None:
        self._begun.wait()
        tick_until(self._context.ending, self._tick_s, self._tick)

    def _tick(self) -> float:
        ticks = self._ticks = self._ticks + 1
        for every, grab, grabbed, sensor in self._due:
            if not ticks % every:
                try:
                    grabbed.append(grab())
                except Exception as error:
                    self._note_fault(sensor, error)
        if ticks >= self._chores_at:
            self._chores_at = ticks + self._chores_every
            self.chores = [chore for chore in self.chores if not chore()]
            if self._due and len(self._due[0][2]) >= _LARGEST_BATCH:
                self.catch_up()
        return self._tick_s

    def catch_up(self) -> None:
        """Decode what has been grabbed, into the recording. Any thread may call it."""
        with self._decoding:
            for _, _, grabbed, sensor in self._due:
                if rows := [grabbed.popleft() for _ in range(len(grabbed))]:
                    try:
                        self._store([(sensor, block) for block in sensor.decode(rows)])
                    except Exception as error:
                        self._note_fault(sensor, error)

    def _last_s(self) -> float:
        """At the window's end, the last reading is about to be put."""
        return self._recording.wall_s if self._context.ending.is_set() else math.inf
