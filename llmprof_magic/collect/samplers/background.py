"""The sampler of sensors that can be slow or hang, such as a GPU's driver or a server."""

import sys
import threading
from collections.abc import Callable

from llmprof_magic.collect import consumer
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.samplers.base import Sampler
from llmprof_magic.collect.sensors.base import Reading, Sensor
from llmprof_magic.collect.timers import NEVER
from llmprof_magic.core import faults
from llmprof_magic.core.threads import Flag, start_thread
from llmprof_magic.data.recording import Measurements, Missing
from llmprof_magic.errors import OptionError

# NVML may need seconds to start where the GPUs are asleep. After this, the cell goes ahead of it.
OPEN_TIMEOUT_S = 2.0
CLOSE_TIMEOUT_S = 1.0
_ANY_END_S = sys.float_info.max  # For a sensor whose readings count after the window's end too.
# Threads that stopped answering, by name. While one still hangs, no cell waits for its sensors.
hung_threads: dict[str, threading.Thread] = {}


class BackgroundSampler(Sampler):
    """Reads its sensors on a thread of its own, which is given up if it hangs.

    That thread is not started while every sensor says that it `is_quick`. Until then, the
    session's thread reads them.
    """

    _thread: threading.Thread | None = None
    _is_on_thread = False

    def open(self) -> None:
        self._first: list[tuple[Sensor, list[Reading]]] = []
        if self._name in hung_threads and hung_threads[self._name].is_alive():
            self._abandon("has not answered since an earlier run")
        elif self._is_quick():
            self._open_sensors()
            for sensor in self._open:
                self._take_sample(sensor)
            if self._open:
                self.context.timers.add(self._wait_s(), self._tick_while_quick)
        else:
            self._open_on_thread()

    def _is_quick(self) -> bool:
        return all(sensor.is_quick() for sensor in self._sensors)

    def _open_on_thread(self) -> None:
        opened = Flag()
        refusals: list[OptionError] = []

        def run() -> None:
            try:
                self._open_sensors()
                self._first = self._read_all()
                self._describe_sensors()
                overhead.charge_thread()  # Now, or it would be subtracted from the run.
                opened.set()
                self._sample(self._wait_s())
            except OptionError as error:
                refusals.append(error)
                # If the cell has gone ahead, it is too late to refuse it.
                self._mark_missing(self._sensors[0], Missing(str(error).rstrip(".")))
            finally:
                opened.set()

        self._start_thread(run)
        patience_s = self._sensors[0].patience_s
        if not opened.wait(patience_s or OPEN_TIMEOUT_S) and not patience_s:
            self.data.note("sensor_slow", f"The {self._sensors[0].title} sensor was slow to start.")
        if refusals:
            raise refusals.pop()

    def _start_thread(self, run: Callable[[], None]) -> None:
        def guarded() -> None:
            with faults.guard(self.title, self.data.note):
                run()
            self._close_sensors()

        self._is_on_thread = True
        self._thread = start_thread(self._name, guarded)

    def _sample(self, first_s: float) -> None:
        if self._open and not self._abandoned:
            overhead.run_periodically(self.context.stopping, first_s, self._tick)
            self._tick()
            self._describe_sensors()

    def _tick_while_quick(self) -> float:
        if self._is_quick():
            for sensor in self._open:
                self._take_sample(sensor)
            return self._wait_s()
        with consumer.up_to_date():
            self.catch_up(_ANY_END_S)
            self._describe_sensors()
        with faults.guard(self.title, self.data.note):
            self._start_thread(lambda: self._sample(0))
        return NEVER

    def _wait_s(self) -> float:
        return min((sensor.next_read_in_s() for sensor in self._open), default=NEVER)

    def _tick(self) -> float:
        if watch := self._watch:
            watch.beat()
        if self.context.started.is_set():  # Until then, readings have no time in the run.
            first, self._first = self._first, []
            for sensor, readings in [*first, *self._read_all()]:
                self._store(sensor, readings)
        return self._wait_s()

    def stop(self, end_s: float) -> Measurements:
        if self._open and not self._is_on_thread and self._tick_while_quick() != NEVER:
            self.catch_up(_ANY_END_S)
            self._describe_sensors()
        self._join()
        return self._gathered()

    def close(self) -> None:
        self._join()
        self._end_watch()
        if not self._is_on_thread:
            self._close_sensors()

    def _join(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            if patience_s := self._sensors[0].patience_s:
                thread.join(patience_s)
                for sensor in self._sensors:
                    sensor.interrupt()
            thread.join(CLOSE_TIMEOUT_S)
            if thread.is_alive():
                hung_threads[self._name] = thread
                self._abandon("stopped answering")

    def _abandon(self, what_happened: str) -> None:
        """Give up on a hung thread, which then stores nothing more."""
        self._abandoned = True
        for sensor in self._sensors:
            reason = f"the {sensor.title} sensor {what_happened}"
            if sensor in self._open:
                self.data.note("sensor_hung", f"Readings end early: {reason}.")
            else:
                self._mark_missing(sensor, Missing(reason))
