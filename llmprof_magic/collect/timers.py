"""The periodic work of a session's thread, such as sampling."""

import math
import operator
import queue
from collections.abc import Callable
from dataclasses import dataclass

from llmprof_magic.collect import consumer
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import Flag

NEVER = math.inf
_BEFORE_START_S = 0.002  # For a task that is due before the window has opened.
_BATCH = 500  # Records are cheaper in batches. Whoever reads the state applies the rest first.
_SLACK_S = 0.001  # Tasks that are due this close together share one wake-up.
AFTER_FAULT_S = 2.0  # How long a periodic task waits after it has failed.
_NO_MEMORY_S = 0.01  # The pause before trying again after a MemoryError.
_IDLE_S = 3600.0  # The period of a task that does nothing, so that some task is always next.
_DUE = operator.attrgetter("due")


@dataclass(eq=False)
class _Timer:
    due: float
    task: Callable[[], float]


class Timers:
    """Tasks that take turns on one thread. Each returns its next delay in seconds, or `NEVER`."""

    def __init__(self) -> None:
        self._mail: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.end = self._mail.put
        """Makes `run` return the given value. It is written in C, so a weakref may call it."""

    def add(self, first_s: float, task: Callable[[], float]) -> None:
        """Add a task, from any thread."""
        self._mail.put(_Timer(Clock.monotonic() + first_s, task))

    def run(self, started: Flag, note: Callable[[str, str], None]) -> object:
        """Run the tasks from when `started` is set, and keep the hooks' records from piling up."""
        timers = [_Timer(Clock.monotonic() + _IDLE_S, lambda: _IDLE_S)]
        while True:
            try:
                return self._run(timers, started, note)
            except MemoryError:  # The cell has taken it all. The run must still get its result.
                Clock.sleep(_NO_MEMORY_S)

    def _run(self, timers: list[_Timer], started: Flag, note: Callable[[str, str], None]) -> object:
        has_started = False
        while True:
            timer = min(timers, key=_DUE)
            wait_s = timer.due - Clock.monotonic()
            try:
                message = self._mail.get(timeout=wait_s if wait_s > _SLACK_S else 0)
            except queue.Empty:
                if not has_started:
                    has_started = started.is_set()
                    overhead.leave_thread_uncharged()
                try:
                    overhead.announce_waking()
                    delay_s = timer.task() if has_started else _BEFORE_START_S
                    consumer.drain(_BATCH)
                except Exception as error:
                    delay_s = AFTER_FAULT_S
                    note("fault", faults.report("Sampling", error))
                timer.due = overhead.next_due(timer.due, delay_s)
                if delay_s == NEVER:
                    timers.remove(timer)
                if has_started:
                    overhead.charge_thread()
            else:
                if not isinstance(message, _Timer):
                    return message
                timers.append(message)
