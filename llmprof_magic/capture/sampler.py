"""Reading a group of sensors on one thread, whatever they throw."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from llmprof_magic.capture.sensors.base import Context, Reading, Sensor, Unavailable
from llmprof_magic.capture.ticker import start_thread, tick_until
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording.model import Missing
from llmprof_magic.recording.track import Track

# NVML may need seconds to start where the GPUs are asleep. After this, the cell goes ahead of it.
OPEN_TIMEOUT_S = 2.0
CLOSE_TIMEOUT_S = 1.0
# By name, the threads that were left behind. While one still hangs, no cell waits for its sensors.
_hung: dict[str, threading.Thread] = {}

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
                self._store(self._read(self._open), at_s=self._recording.wall_s)
            self._each(lambda sensor: sensor.describe(self._recording))
        finally:
            self._close_sensors()

    def _join(self) -> None:
        self._begun.set()
        if self._thread:
            self._thread.join(CLOSE_TIMEOUT_S)
            if self._thread.is_alive():
                _hung[self._name] = self._thread
                self._give_up("stopped answering")

    def _sample(self) -> None:
        self._begun.wait()
        tick_until(self._context.ending, self._interval_s, self._tick)

    def _tick(self) -> float:
        now = time.perf_counter()
        batch = self._read([sensor for sensor in self._open if self._is_due(sensor, now)])
        if not self._context.ending.is_set():
            self._store(batch)
        return self._interval_s

    def _is_due(self, sensor: Sensor, now: float) -> bool:
        interval_s = self._interval_of(sensor)
        waited_s = now - self._read_at.get(sensor, -math.inf)
        return interval_s <= self._interval_s or waited_s >= interval_s - self._interval_s / 2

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
        for sensor, (name, clock, values) in batch:
            if name not in tracks:
                tracks[name] = Track(self._interval_of(sensor), (), dict.fromkeys(values, ()))
            tracks[name].append(round(clock - self._origin, 6) if at_s is None else at_s, values)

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


class DetachedSampler(Sampler):
    """Does everything on its own thread, so that a slow or hung sensor cannot hold the cell."""

    def open(self) -> None:
        self._opened = threading.Event()
        self._refusal: OptionError | None = None
        if self._name in _hung and _hung[self._name].is_alive():
            self._give_up("has not answered since an earlier run")
        else:
            self._thread = start_thread(self._name, self._run)

    def wait_until_open(self) -> None:
        if not self._abandoned and not self._opened.wait(OPEN_TIMEOUT_S):
            self._recording.note(f"The {self._sensors[0].title} sensor was slow to start.")
        if self._refusal:
            raise OptionError(str(self._refusal))

    def prime(self) -> None:
        """Its first readings were taken as it opened."""

    def begin(self, origin: float) -> None:
        self._origin = origin
        self._begun.set()

    def finish(self) -> None:
        if not self._abandoned:
            self._join()

    def _run(self) -> None:
        try:
            self._open_sensors()
            self._first = self._read(self._open)
            self._each(lambda sensor: sensor.describe(self._recording))
            self._opened.set()
            if self._open and not self._abandoned:
                self._begun.wait()
                self._store(self._first)
                self._sample()
                self._store(self._read(self._open))
                self._each(lambda sensor: sensor.describe(self._recording))
        except OptionError as error:
            self._refusal = error
            if self._begun.is_set():  # Too late to refuse the cell.
                self._mark_missing(self._sensors[0], Missing(str(error).rstrip(".")))
        finally:
            self._close_sensors()
            self._opened.set()
