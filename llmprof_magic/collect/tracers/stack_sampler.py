"""The thread that samples stacks, as often as the shares of lines and functions need it."""

import math
import random
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from llmprof_magic.collect.collector import Context
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.stacks import switching
from llmprof_magic.collect.stacks.pace import Pace
from llmprof_magic.collect.stacks.tally import Shares, Tally
from llmprof_magic.collect.stacks.threads import Glimpse, Moment, Threads, View, runs_a_model
from llmprof_magic.collect.system.processes import core_wait_s
from llmprof_magic.collect.timers import NEVER
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.frames import Stack
from llmprof_magic.core.threads import start_thread

if sys.platform == "linux":
    import resource

_FIRST_SAMPLE_S = 0.002
_JITTER = 0.3  # Each wait is longer or shorter by up to this share, at random.
_GIL_HELD_S = 0.01  # A sample that is this late was kept out by one long operation.
_LATE_S = 0.001  # A glimpse that comes this long after its time is late.
# Late glimpses are noted if there are more than this many, and more than this share of all.
_FEWEST_LATE = 20
_MOST_LATE_SHARE = 0.1
_LONGEST_REST_S = 0.4  # Even while nothing can have changed, a sample is taken this often.
_JOIN_TIMEOUT_S = 2.0

_random = random.Random()  # Not the shared generator, which the user may have seeded.
_open: list[object] = []  # The samplers of all the profiles that are open.


def _times_blocked() -> int:
    """Return how often this thread has gone to sleep, or 0 if the system does not tell."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


class _Woken(NamedTuple):
    glimpse: Glimpse
    due: float
    at: float
    waited_for_gil: bool | None
    gil_was_held: bool


class Sample(NamedTuple):
    due: float
    """When it was taken, or would have been if a long operation had not held the GIL."""
    at: float
    view: View
    moment: Moment
    shares: Shares
    """What glimpses saw since the sample before, if there were any."""


class StackSampler:
    """Calls `on_sample` on its own thread."""

    def __init__(
        self,
        context: Context,
        on_sample: Callable[[Sample], None],
        note: Callable[[str, str], None],
    ) -> None:
        self._context = context
        self._on_sample = on_sample
        self._note = note
        self._threads = Threads(context.tree, context.native_thread)
        self._thread: threading.Thread | None = None
        self.is_wanted = False
        """While it is false, the thread takes no samples."""
        self.since = -math.inf
        """Glimpses from before this time are dropped."""
        self._tally = Tally(self._threads)
        self._pace = Pace()
        self.model_call: tuple[int, float] | None = None
        """The thread and the start of the latest call of a model, until a call ends."""
        self._held: tuple[float, Stack, float] | None = None
        """The `holder`, and when it was seen."""
        self._due = math.inf
        self._glimpses = self._late_glimpses = 0
        self.was_often_late = False
        """Whether it often waited for a core. Its samples then favour code that sleeps."""
        self._sampled_call: object = None
        self._sampled_at = -math.inf

    @property
    def holder(self) -> tuple[float, Stack] | None:
        """The start and the stack of an operation that held the GIL, until it is in a sample.

        One that was seen before the latest marker belongs to the statement before.
        """
        held = self._held
        return held[:2] if held and held[2] >= self.since else None

    def open(self) -> None:
        self._threads.ignore_existing()
        switching.remember(is_only_profile=not _open)
        self._context.changes.append_to(_open, self)
        self._context.changes.append_to(overhead.on_waking, self._look_for_holder)
        self._context.changes.push(switching.shorten)

    def want(self) -> None:
        """Have it sample from now on. Any thread may call this."""
        self.is_wanted = True
        if self._thread is None:
            self._context.timers.add(_FIRST_SAMPLE_S, self.start)

    def start(self) -> float:
        """Start its thread now, from one of ours. It rests until it is wanted."""
        if self._thread is None:
            self._thread = start_thread("stacks", self._run)
        return NEVER

    def join(self) -> None:
        if self._thread:
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self) -> None:
        with faults.guard("Sampling stacks", self._note):
            switching.be_punctual()
            self._sample_until_the_end()
            # Late glimpses may have waited only for the GIL, which is no fault of the machine's.
            if (late := self._late_glimpses) > max(_FEWEST_LATE, _MOST_LATE_SHARE * self._glimpses):
                self.was_often_late = core_wait_s() > late * _LATE_S
        overhead.charge_thread()

    def _sample_until_the_end(self) -> None:
        began = previous = Clock.now()
        wait_s, gap_s = _FIRST_SAMPLE_S, math.inf
        switching.shorten(switching.COARSE_S)
        while True:
            cpu_s, was_open = Clock.thread_cpu(), self._context.started.is_set()
            woken = self._wait(wait_s, gap_s)
            self._due = math.inf
            if not woken and self._context.stopping.is_set():
                return
            if woken:
                self._sample(woken, previous)
                self._held = None
                if not woken.gil_was_held and gap_s > wait_s:
                    self._pace.learn_cost(Clock.thread_cpu() - cpu_s)
            elif self._context.started.is_set():
                self._pace.rest(wait_s)
            previous = woken.at if woken else Clock.now()
            if not was_open:  # Its start may include a garbage collection from before the window.
                overhead.leave_thread_uncharged()
            overhead.charge_thread()
            if self._context.started.is_set():
                wait_s, gap_s = self._pace.next_waits(previous - began)

    def _wait(self, wait_s: float, gap_s: float) -> _Woken | None:
        """Wait for the next sample, with a glimpse every `gap_s`. Return None if none is needed."""
        end = Clock.now() + wait_s
        while True:
            # At random times, so that no loop can keep in step with the samples.
            step_s = min(wait_s, gap_s) * _random.uniform(1 - _JITTER, 1 + _JITTER)
            blocked, due = _times_blocked(), Clock.now() + step_s
            self._due, self._held = due, None
            if self._context.stopping.wait(step_s) or not self.is_wanted:
                return None
            if gap_s >= wait_s and self._is_as_before(due):
                return None
            glimpse = self._threads.glimpse()  # First, before it moves on.
            now, blocked = Clock.now(), _times_blocked() - blocked
            # Waking is one sleep. Each turn of waiting for the GIL is another.
            waited = blocked > 1 if blocked else None
            was_held = now - due > _GIL_HELD_S and (blocked > 3 or not blocked)
            if was_held:
                if holder := self.holder:
                    glimpse = glimpse._replace(stack=holder[1])
                else:
                    self._held = (due, glimpse.stack, now)
            elif gap_s < wait_s:
                self._tally.add(now, glimpse, waited)
                self._glimpses += 1
                self._late_glimpses += now - due > _LATE_S
            if gap_s >= wait_s or was_held or now >= end:
                return _Woken(glimpse, due, now, waited, was_held)

    def _look_for_holder(self) -> None:
        if self.is_wanted and not self.holder and (now := Clock.now()) - self._due > _GIL_HELD_S:
            self._held = (self._due, self._threads.glimpse().stack, now)

    def _is_as_before(self, now: float) -> bool:
        """Return whether it is still the same call of a model, or no thread has run at all."""
        is_recent = self._sampled_at > max(now - _LONGEST_REST_S, self.since)
        if not (is_recent and self._pace.is_steady):
            return False
        if self._pace.is_in_model and (call := self.model_call):
            is_awaited = call[0] == self._context.tree.thread or self._threads.is_asleep()
            is_same_call = is_awaited and call is self._sampled_call
            return is_same_call and runs_a_model(call[0])
        return self._threads.are_all_asleep()

    def _sample(self, woken: _Woken, previous: float) -> None:
        self._sampled_call, self._sampled_at = self.model_call, woken.at
        is_quick = self._pace.changes_quickly
        moment = Moment(woken.at - previous, woken.waited_for_gil, woken.gil_was_held, is_quick)
        view = self._threads.look(woken.glimpse, moment)
        due = woken.due if woken.gil_was_held else woken.at
        shares, glimpses, changes = self._tally.take(self.since)
        self._on_sample(Sample(due, woken.at, view, moment, shares))
        self._pace.learn(view, moment, glimpses, changes)
        # Threads of the user's that share the GIL would switch too often.
        switching.shorten(None if view.busy_threads > 1 else self._pace.switch_interval_s)
