"""Samplers for sensors that can be slow, or hang."""

from __future__ import annotations

import time

from llmprof_magic.capture.samplers.base import Sampler, left_behind
from llmprof_magic.capture.sensors.base import Context, Sensor
from llmprof_magic.capture.ticker import Latch, start_thread, tick_until
from llmprof_magic.errors import OptionError
from llmprof_magic.recording.model import Missing

# NVML may need seconds to start where the GPUs are asleep. After this, the cell goes ahead of it.
OPEN_TIMEOUT_S = 2.0


class DetachedSampler(Sampler):
    """Does everything on its own thread, so that a slow or hung sensor cannot hold the cell."""

    def __init__(self, name: str, sensors: list[Sensor], context: Context) -> None:
        super().__init__(name, sensors, context)
        self._opened = Latch()
        self._refusal: OptionError | None = None

    def open(self) -> None:
        if self._name in left_behind and left_behind[self._name].is_alive():
            self._give_up("has not answered since an earlier run")
        else:
            self._start()

    def _start(self) -> None:
        self._thread = start_thread(self._name, self._run)

    def wait_until_open(self) -> None:
        if self._thread and not self._opened.wait(OPEN_TIMEOUT_S):
            self._recording.note(f"The {self._sensors[0].title} sensor was slow to start.")
        if self._refusal:
            raise OptionError(str(self._refusal))

    def finish(self) -> None:
        if not self._abandoned:
            self._join()

    def _tick(self) -> float:
        batch = self._read()
        if not self._context.ending.is_set():
            self._store(batch)
        return max(self._interval_s, min(sensor.idle_interval_s for sensor in self._open))

    def _run(self) -> None:
        try:
            if not self._open:
                self._open_sensors()
            first = self._read()
            self._describe()
            self._opened.set()
            if self._open and not self._abandoned:
                self._begun.wait()
                self._store(first)
                tick_until(self._context.ending, self._interval_s, self._tick)
                self._store(self._read())
                self._describe()
        except OptionError as error:
            self._refusal = error
            if self._begun.is_set():  # Too late to refuse the cell.
                self._mark_missing(self._sensors[0], Missing(str(error).rstrip(".")))
        finally:
            self._close_sensors()
            self._opened.set()


class DormantSampler(DetachedSampler):
    """Starts its thread only once a sensor has something to see, which in most runs is never."""

    def _start(self) -> None:
        self._asleep_at: list[float] = []
        self._open_sensors()
        self.look()

    def look(self) -> bool:
        """True once there is no more need to."""
        if self._thread or not self._open:
            return True
        try:
            for sensor in self._open:
                if not sensor.asleep():
                    self._store_sleep()
                    super()._start()
                    return True
            self._asleep_at.append(time.perf_counter())
        except Exception as error:
            self._note_fault(self._sensors[0], error)
        return False

    def _store_sleep(self) -> None:
        clocks, self._asleep_at = self._asleep_at, []
        if clocks:
            self._store([(one, block) for one in self._open for block in one.slept(clocks)])

    def finish(self) -> None:
        self.look()
        if self._thread or self._abandoned:
            super().finish()
        else:
            self._store_sleep()
            self._describe()
            self._close_sensors()
