"""The program of the helper process. `helper.py` starts it, and says what it is for.

Orders arrive on standard input, and standard output is the file that both processes map.
"""

import contextlib
import functools
import math
import mmap
import os
import pickle
import sys
from collections.abc import Iterator
from typing import IO

import psutil

from llmprof_magic.collect.collector import Context
from llmprof_magic.collect.gauges.queue_clock import QueueClock
from llmprof_magic.collect.gauges.window import Gauges
from llmprof_magic.collect.prepare import prepare_collectors
from llmprof_magic.collect.sensors.base import Sensor
from llmprof_magic.collect.sensors.helper import (
    BEAT,
    JITTER,
    NUMBER,
    ORIGIN,
    PID,
    SHARED_BYTES,
    SLOT_LENGTH,
    Order,
)
from llmprof_magic.collect.stacks.tree import CallTree
from llmprof_magic.collect.system.alarms import Alarm
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import start_thread
from llmprof_magic.data import journal, late_samples
from llmprof_magic.data.late_samples import LATE_INTERVALS, LateSample
from llmprof_magic.workers.child import die_with

# A rate needs two readings, so the first one is not stored. The second comes this many intervals
# later, which is soon enough that the gap since the sampler's last row stays under three intervals.
_PRIMING_INTERVALS = 0.4
_LONGEST_ALARM_WAIT_S = 3.0  # The alarm of a run's end is missed if the next run sets it at once.
_LONGEST_SLEEP_S = 1.0  # So that a thread ends soon after its run, whatever the interval.
_PARENT_CHECK_S = 5.0  # Only a fork made by C code keeps the input open after the parent's death.


def main(parent_pid: int) -> None:
    shared = memoryview(mmap.mmap(sys.stdout.fileno(), SHARED_BYTES)).cast("d")
    parent = psutil.Process(parent_pid)
    shared[PID] = os.getpid()
    start_thread("watchdog", lambda: die_with(parent_pid, check_s=_PARENT_CHECK_S))
    try:
        while True:
            if order := pickle.load(sys.stdin.buffer):
                cover = _Cover(order, shared[order.slot : order.slot + SLOT_LENGTH], parent.pid)
                start_thread("cover", cover.run)
    finally:
        os._exit(0)  # Every sample has been written as it was taken.


class _Cover:
    """Watches one sampler until its run ends."""

    def __init__(self, order: Order, slot: "memoryview[float]", pid: int) -> None:
        self._order = order
        self._slot = slot
        self._pid = pid
        self._files = contextlib.ExitStack()

    @property
    def _is_wanted(self) -> bool:
        return self._slot[NUMBER] == self._order.number

    def _on_time_for_s(self) -> float:
        if math.isnan(self._slot[ORIGIN]):  # The window has not opened yet.
            return self._order.interval_s
        return self._slot[BEAT] + (LATE_INTERVALS + JITTER) * self._order.interval_s - Clock.now()

    def run(self) -> None:
        if self._order.outline.gpus:
            prepare_collectors()
        alarm = None if self._order.alarm is None else Alarm(self._order.alarm)
        # If it cannot write, the run has a gap, and a note on that.
        with contextlib.suppress(OSError), self._files:
            while self._is_wanted:
                if (wait_s := self._on_time_for_s()) <= 0:
                    self._sample_while_late()
                elif alarm and not math.isnan(self._slot[ORIGIN]):
                    alarm.wait(_LONGEST_ALARM_WAIT_S)
                else:
                    Clock.sleep(min(wait_s, _LONGEST_SLEEP_S))
        if not self._is_wanted:
            self._order.path.unlink(missing_ok=True)

    def _sample_while_late(self) -> None:
        order, beat = self._order, self._slot[BEAT]
        gauges = Gauges(lambda *_: None)
        parts = (order.options, order.limits, gauges, QueueClock(gauges), None, CallTree(None))
        context = Context(*parts, pid=self._pid)
        sensors = [sensor for kind in order.sensors if (sensor := _opened(kind, context))]
        due = Clock.now()
        if with_rates := [sensor for sensor in sensors if sensor.rates]:
            list(self._read(with_rates))
            due += _PRIMING_INTERVALS * order.interval_s
        read_at = dict.fromkeys(sensors, -math.inf)
        try:
            while self._is_wanted and self._slot[BEAT] == beat:
                if (wait_s := due - Clock.now()) > 0:
                    Clock.sleep(min(wait_s, _LONGEST_SLEEP_S))
                    continue
                ready = [each for each in sensors if due - read_at[each] > 0.9 * each.interval_s]
                read_at |= dict.fromkeys(ready, due)
                for sample in list(self._read(ready)):
                    self._file.write(late_samples.sample_line(order.position, sample))
                due = max(due + order.interval_s, Clock.now())
        finally:
            for sensor in sensors:
                sensor.close()
            context.changes.undo()

    def _read(self, sensors: list[Sensor]) -> Iterator[LateSample]:
        origin = self._slot[ORIGIN]
        for sensor in sensors:
            with contextlib.suppress(Exception):  # The profiled process may just have died.
                for track, clock, values in sensor.decode(sensor.sample()):
                    # A running total counts from when its sensor opened, so ours would not fit.
                    if sensor.rates:
                        kind_of = self._order.outline.kind_of
                        values = {k: v for k, v in values.items() if kind_of(k) != "total"}
                    yield LateSample(track, sensor.interval_s, round(clock - origin, 6), values)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = self._files.enter_context(journal.create(self._order.path))
        file.write(late_samples.outline_line(self._order.position, self._order.outline))
        return file


def _opened(kind: type[Sensor], context: Context) -> Sensor | None:
    try:
        sensor = kind(context)
        sensor.open()
    except Exception:
        return None
    return sensor
