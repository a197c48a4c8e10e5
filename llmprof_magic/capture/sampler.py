"""Reading a group of sensors on one thread, whatever they throw."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from llmprof_magic.capture.sensors.base import Context, Reading, Sensor, Unavailable
from llmprof_magic.capture.ticker import start_thread, tick_until
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording.model import Missing
from llmprof_magic.recording.track import Track

CLOSE_TIMEOUT_S = 1.0
_LARGEST_BATCH = 34
# By name, the threads that were left behind. While one still hangs, no cell waits for its sensors.
left_behind: dict[str, threading.Thread] = {}

Batch = list[tuple[Sensor, Reading]]


class Sampler:
    """Samples on a thread, but reads the window's two edges on the caller's.

    That puts the first and last samples exactly on the edges. It suits sensors that cannot block.
    """

    def __init__(self, name: str, sensors: list[Sensor], context: Context) -> None:
        self._name = name
        self._sensors = sensors
        self._context = context
        self._recording = context.recording
        self._interval_s = min(self._interval_of(sensor) for sensor in sensors)
        self._open: list[Sensor] = []
        self._read_at: dict[Sensor, float] = {}
        self._first: Batch = []
        self._ticks = 0
        self._grabbed: deque[tuple[Sensor, Any]] = deque()
        self._decoding = threading.Lock()
        self._origin = math.nan
        self._begun = threading.Event()
        self._abandoned = False
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        self._open_sensors()
        self._thread = start_thread(self._name, self._sample)

    def wait_until_open(self) -> None:
        """Raises `OptionError` if a sensor refused the settings."""

    def prime(self) -> None:
        """Take the first readings; the window is about to open."""
        self._first = self._read(self._open)

    def begin(self, origin: float) -> None:
        self._origin = origin
        self._store(self._first, at_s=0.0)
        self._begun.set()

    def finish(self) -> None:
        """Take the last readings and end the thread. `context.ending` is already set."""
        self._join()
        try:
            if not self._abandoned:
                self.catch_up()
                self._store(self._read(self._open), at_s=self._recording.wall_s)
            self._each(lambda sensor: sensor.describe(self._recording))
        finally:
            self._close_sensors()

    def _join(self) -> None:
        self._begun.set()
        if self._thread:
            self._thread.join(CLOSE_TIMEOUT_S)
            if self._thread.is_alive():
                left_behind[self._name] = self._thread
                self._give_up("stopped answering")

    def _sample(self) -> None:
        self._begun.wait()
        self._due = [(s, round(self._interval_of(s) / self._interval_s)) for s in self._open]
        tick_until(self._context.ending, self._interval_s, self._tick)

    def _tick(self) -> float:
        self._ticks += 1
        for sensor, every in self._due:
            if not self._ticks % every:
                try:
                    if grabbed := sensor.grab():
                        self._grabbed.append((sensor, grabbed))
                except Exception as error:
                    self._note_fault(sensor, error)
        if len(self._grabbed) >= _LARGEST_BATCH:
            self.catch_up()
        return self._interval_s

    def catch_up(self) -> None:
        """Decode what has been grabbed, into the recording. Any thread may call it."""
        with self._decoding:
            while self._grabbed:
                sensor, grabbed = self._grabbed.popleft()
                with self._faults_noted(sensor):
                    self._store([(sensor, reading) for reading in sensor.decode(grabbed)])

    def _interval_of(self, sensor: Sensor) -> float:
        return max(self._context.settings.interval_s, sensor.min_interval_s)

    def _open_sensors(self) -> None:
        for sensor in self._sensors:
            try:
                sensor.open()
            except OptionError:
                raise
            except Unavailable as error:
                self._mark_missing(sensor, error.missing)
            except Exception as error:
                self._mark_missing(
                    sensor, Missing(f"the {sensor.title} sensor failed ({describe(error)})")
                )
            else:
                self._open.append(sensor)

    def _close_sensors(self) -> None:
        while self._open:
            with contextlib.suppress(Exception):
                self._open.pop().close()

    def _read(self, sensors: list[Sensor]) -> Batch:
        batch: Batch = []
        for sensor in sensors:
            rest_s = self._read_at.get(sensor, -math.inf) + sensor.rest_s - time.perf_counter()
            if rest_s > 0:
                time.sleep(rest_s)
            self._read_at[sensor] = time.perf_counter()
            with self._faults_noted(sensor):
                batch.extend((sensor, reading) for reading in sensor.read())
        return batch

    def _store(self, batch: Batch, at_s: float | None = None) -> None:
        if self._abandoned or math.isnan(self._origin):
            return
        tracks = self._recording.tracks
        for sensor, (name, clock, values, interval_s) in batch:
            if name not in tracks:
                interval_s = max(self._interval_of(sensor), interval_s)
                tracks[name] = Track(interval_s, (), dict.fromkeys(values, ()))
            t_s = round(clock - self._origin, 6) if at_s is None else at_s
            if not self._is_late(t_s):
                tracks[name].append(t_s, values)

    def _is_late(self, t_s: float) -> bool:
        """Past the window's end, where the last reading is about to be put."""
        return self._context.ending.is_set() and t_s > self._recording.wall_s

    def _each(self, action: Callable[[Sensor], None]) -> None:
        for sensor in self._open:
            if not self._abandoned:
                with self._faults_noted(sensor):
                    action(sensor)

    @contextlib.contextmanager
    def _faults_noted(self, sensor: Sensor) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note_fault(sensor, error)

    def _note_fault(self, sensor: Sensor, error: Exception) -> None:
        start = f"The {sensor.title} sensor failed"
        if not self._abandoned and not any(n.startswith(start) for n in self._recording.notes):
            self._recording.note(f"{start}, so it has gaps ({describe(error)}).")

    def _mark_missing(self, sensor: Sensor, missing: Missing) -> None:
        if self._abandoned:
            return
        self._recording.missing.update(dict.fromkeys(sensor.quantities, missing))
        if not sensor.quantities:
            self._recording.note(f"Some figures are missing: {missing.reason}.")

    def _give_up(self, what: str) -> None:
        """Leave a hung thread behind. It can no longer touch the recording."""
        for sensor in self._sensors:
            reason = f"the {sensor.title} sensor {what}"
            if sensor not in self._open:
                self._mark_missing(sensor, Missing(reason))
            else:
                self._recording.note(f"Readings end early: {reason}.")
        self._abandoned = True
