"""Reading a group of sensors into a recording, whatever they throw."""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from llmprof_magic.capture.sensors.base import Block, Context, Sensor, Unavailable
from llmprof_magic.capture.ticker import Latch
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording.model import Missing
from llmprof_magic.recording.track import Track

CLOSE_TIMEOUT_S = 1.0
# By name, the threads that were left behind. While one still hangs, no cell waits for its sensors.
left_behind: dict[str, threading.Thread] = {}

Batch = list[tuple[Sensor, Block]]


class Sampler:
    """The sensors of one thread. Call the public methods in the order in which they stand."""

    def __init__(self, name: str, sensors: list[Sensor], context: Context) -> None:
        self._name = name
        self._sensors = sensors
        self._context = context
        self._recording = context.recording
        self._interval_s = min(self._interval_of(sensor) for sensor in sensors)
        self._open: dict[Sensor, Callable[[], Any]] = {}
        """Each with its grabber."""
        self._read_at: dict[Sensor, float] = {}
        self._origin = math.nan
        self._begun = Latch()
        self._abandoned = False
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        raise NotImplementedError

    def wait_until_open(self) -> None:
        """Raises `OptionError` if a sensor refused the settings."""

    def prime(self) -> None:
        """The window is about to open."""

    def begin(self, origin: float) -> None:
        self._origin = origin
        self._begun.set()

    def finish(self) -> None:
        """Take the last readings and end the thread. `context.ending` is already set."""
        raise NotImplementedError

    def _join(self) -> None:
        self._begun.set()
        if self._thread:
            self._thread.join(CLOSE_TIMEOUT_S)
            if self._thread.is_alive():
                left_behind[self._name] = self._thread
                self._give_up("stopped answering")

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
                self._open[sensor] = sensor.grabber()

    def _close_sensors(self) -> None:
        while self._open:
            with contextlib.suppress(Exception):
                self._open.popitem()[0].close()

    def _read(self) -> Batch:
        batch: Batch = []
        for sensor, grab in self._open.items():
            rest_s = self._read_at.get(sensor, -math.inf) + sensor.rest_s - time.perf_counter()
            if rest_s > 0:
                time.sleep(rest_s)
            self._read_at[sensor] = time.perf_counter()
            with self._faults_noted(sensor):
                batch += [(sensor, block) for block in sensor.decode([grab()])]
        return batch

    def _store(self, batch: Batch, at_s: float | None = None) -> None:
        origin, tracks = self._origin, self._recording.tracks
        if self._abandoned or math.isnan(origin):
            return
        for sensor, (name, clocks, columns) in batch:
            if name not in tracks:
                interval_s = max(self._interval_of(sensor), sensor.longest_interval_s)
                tracks[name] = Track(interval_s, (), dict.fromkeys(columns, ()))
            t_s = [round(clock - origin, 6) for clock in clocks] if at_s is None else [at_s]
            tracks[name].add(t_s[: bisect.bisect(t_s, self._last_s())], columns)

    def _last_s(self) -> float:
        """Later readings are dropped."""
        return math.inf

    def _describe(self) -> None:
        for sensor in self._open:
            if not self._abandoned:
                with self._faults_noted(sensor):
                    sensor.describe(self._recording)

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
