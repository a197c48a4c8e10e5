"""Finding the code that a run is waiting for: its own thread's, or that of the threads it uses."""

import functools
import sys
import threading
import time
from typing import NamedTuple

from llmprof_magic.collect.stacks import roles, waits
from llmprof_magic.collect.stacks.tasks import Suspended, loop_among
from llmprof_magic.collect.stacks.tree import CallTree
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.frames import (
    Location,
    Stack,
    frames_of,
    is_at_start,
    stack_of,
)
from llmprof_magic.data.functions import Path, common_path, outline

HAS_THREAD_CLOCKS = sys.platform == "linux"
_THREAD_CPU_CLOCK = 6  # Linux names the CPU clock of a thread by this and the complement of its id.
_IDLE_BELOW = 0.1  # A thread that spent less of an interval on a CPU was idle.
_MAX_HELPERS = 32  # Of more threads than this, an evenly spread part stands for all.


class Activity(NamedTuple):
    """One of the things that the run is waiting for. They share its time equally."""

    path: Path
    working: float | None
    """How much of the time it is on a CPU, from 0 to 1. None where that is unknown."""


class Instruction(NamedTuple):
    identity: tuple[int, int]
    users: Location | None
    """Where the innermost of the user's functions was then."""


class View(NamedTuple):
    """What all the run's threads were doing at a moment."""

    activities: list[Activity]
    instruction: Instruction
    """The one at which the first activity was."""
    waiters: dict[int, Path]
    """For each thread that works for the run, the path that waits for it."""
    busy_threads: int
    is_alone: bool
    """Whether all threads that have been busy are among the activities."""
    has_changed: bool
    """Whether other code is running than at the last look. A library's insides do not count."""
    is_plain: bool
    """Whether the run's own stack told all of this, with no other thread or task."""

    @property
    def is_in_model(self) -> bool:
        return {each.path[-1].kind for each in self.activities} == {"model"}

    @property
    def is_in_callback(self) -> bool:
        """Whether a model has called the user's code, such as a logits processor or a hook."""
        paths = (each.path for each in self.activities if each.path[-1].kind != "model")
        return any(function.kind == "model" for path in paths for function in path)


class Moment(NamedTuple):
    """What the sampler knows about a sample."""

    interval_s: float
    """Since the run was last known to be where the sample before saw it."""
    waited_for_gil: bool | None
    gil_was_held: bool
    """Whether one long operation kept the sampler out, and has only just ended."""
    changes_quickly: bool


class Glimpse(NamedTuple):
    """A copy of one thread's stack."""

    ident: int
    stack: Stack
    is_running: bool | None
    """Whether it is on a CPU without the GIL. None where the system does not tell."""


class _Thread(NamedTuple):
    ident: int
    stacks: list[Suspended]
    """The one that it runs, or those of the tasks that its event loop is waiting for."""
    working: float | None
    """Over the interval since the last sample."""
    working_now: float | None
    cpu_share: float
    is_blocked: bool
    is_daemon: bool = False


def cpu_s_of(native_id: int) -> float | None:
    """Return a thread's CPU time, or None if it has ended or the system does not tell."""
    if not HAS_THREAD_CLOCKS:
        return None
    try:
        # pthread_getcpuclockid would give the same id, but crashes if the thread has ended.
        return time.clock_gettime(~native_id << 3 | _THREAD_CPU_CLOCK)
    except OSError:
        return None


def _glimpse(native_id: int, ident: int) -> Glimpse:
    stack = stack_of(ident)
    first_s, second_s = cpu_s_of(native_id), cpu_s_of(native_id)
    return Glimpse(ident, stack, None if first_s is None else first_s != second_s)


def runs_a_model(ident: int) -> bool:
    """Return whether a thread is in a model's own code, and not in a callback of the user's."""
    return all(roles.is_part_of_a_model(code) for code, _ in stack_of(ident, innermost=1))


def holder_among(stack: Stack) -> Stack:
    """Return the stack that held the GIL, without a function that was entered only afterwards."""
    return stack[:-1] if stack[1:] and is_at_start(stack[-1]) else stack


def _most_likely_awaited(own: _Thread, helpers: list[_Thread]) -> list[_Thread]:
    """Leave out a monitor or a heartbeat, if other threads are more likely to be waited for."""
    likely = [each for each in helpers if waits.is_in_a_pool(each.stacks[0].stack)]
    if not (likely and waits.waits_for_a_pool(own.stacks[0].stack)):
        others = (each for each in helpers if each not in likely)
        likely += [each for each in others if not each.is_daemon or each.cpu_share >= _IDLE_BELOW]
    return likely or helpers


def _is_users(thread: threading.Thread) -> bool:
    return thread.name == "llmprof-worker" or not thread.name.startswith("llmprof-")


class Threads:
    """The run's own thread, the threads that it starts, and the pools that it may give work to."""

    def __init__(self, tree: CallTree, native_id: int) -> None:
        self._tree = tree
        self._native_id = native_id
        self._cpu_s: dict[int, float | None] = {}
        self._ignored = {native_id}
        self._have_worked: set[int] = set()
        self._outlines: set[Path] | None = None
        self._cpu_read_at = Clock.now()

    def ignore_existing(self) -> None:
        """Leave out the kernel's threads, and those that were already at work of their own."""
        self._tree.tasks.ignore_existing()
        for thread in filter(_is_users, threading.enumerate()):
            native_id = thread.native_id or 0
            is_kernels = type(thread).__module__.startswith(("ipykernel", "IPython", "_pydev"))
            is_kernels |= thread.name.startswith(("IOPub", "Control", "Shell channel"))
            is_ignored = is_kernels or native_id in self._ignored
            stack = [] if is_ignored else stack_of(thread.ident or 0)
            if not waits.takes_work(stack):
                self._ignored.add(native_id)
            self._cpu_s[native_id] = cpu_s_of(native_id)

    def glimpse(self) -> Glimpse:
        """Copy the stack of the run's own thread. This takes far less than a whole look."""
        return _glimpse(self._native_id, self._tree.thread)

    def is_asleep(self) -> bool:
        """Return whether the run's own thread has not been on a CPU since the last look."""
        return HAS_THREAD_CLOCKS and cpu_s_of(self._native_id) == self._cpu_s.get(self._native_id)

    def are_all_asleep(self) -> bool:
        """Return whether none of the run's threads has been on a CPU since the last look."""
        for native_id, cpu_s in self._cpu_s.items():
            if cpu_s is None or cpu_s_of(native_id) != cpu_s:
                return False
        self._cpu_read_at = Clock.now()
        return True

    def plain_path(self, stack: Stack) -> Path:
        """Return the path of a glimpse, or nothing if it takes a whole look to know it."""
        is_plain = stack and not (waits.is_blocked(stack) or self._tree.needs_tasks(stack))
        return self._tree.path_of(stack) if is_plain else ()

    def look(self, glimpse: Glimpse, moment: Moment) -> View:
        """Return what all the threads are doing, given a fresh glimpse of the run's own."""
        others = {
            thread.native_id: thread
            for thread in threading.enumerate()
            if thread.native_id not in self._ignored and _is_users(thread)
            if thread.native_id and thread.ident
        }
        before = self._cpu_s
        self._cpu_s = {each: cpu_s_of(each) for each in (self._native_id, *others)}
        earlier, self._cpu_read_at = self._cpu_read_at, Clock.now()
        shares = {
            each: ((now or 0.0) - (before.get(each) or 0.0)) / (self._cpu_read_at - earlier or 1.0)
            for each, now in self._cpu_s.items()
        }
        busy = {each for each, share in shares.items() if share >= _IDLE_BELOW}
        self._have_worked = {n for n in others if n in self._have_worked or shares[n] > 0}

        own = self._read(glimpse, shares[self._native_id], moment)
        helpers = []
        if own.is_blocked or (own.working == 0 and waits.may_wait_for_a_thread(glimpse.stack[-1])):
            # If it may be waiting for something else, only new work can be what it waits for.
            awake = [
                each
                for each in others
                if each in busy
                or (own.is_blocked and each in self._have_worked)
                or (own.is_blocked and not HAS_THREAD_CLOCKS)
            ]
            awake = awake[:: 1 + len(awake) // _MAX_HELPERS]
            for number in awake:
                helper = self._read(
                    _glimpse(number, others[number].ident or 0), shares[number], moment
                )
                helpers.append(helper._replace(is_daemon=others[number].daemon))
        activities, waiters = self._activities(own, helpers)
        seen, self._outlines = self._outlines, {outline(each.path) for each in activities}
        has_changed = seen is not None and seen != self._outlines
        if has_changed or moment.changes_quickly:
            # The interval was several functions', so only this instant says what these do.
            own, *helpers = (each._replace(working=each.working_now) for each in (own, *helpers))
            activities, waiters = self._activities(own, helpers)
        first = next((each for each in helpers if each.ident in waiters), own)
        stack = next((stack for stack, _ in first.stacks if stack), [])
        code, offset = stack[-1] if stack else (None, 0)
        is_alone = all(others[each].ident in waiters for each in busy - {self._native_id})
        is_plain = not (waiters or own.is_blocked) and own.stacks[0].stack is glimpse.stack
        at = Instruction((id(code), offset), self._tree.innermost_of_user(stack))
        return View(activities, at, waiters, len(busy), is_alone, has_changed, is_plain)

    def _read(self, glimpse: Glimpse, share: float, moment: Moment) -> _Thread:
        (ident, stack, is_running), loop = glimpse, None
        if self._tree.needs_tasks(stack):
            frames, stack = frames_of(ident)
            loop = loop_among(frames)
        if not stack:
            return _Thread(ident, [], None, None, 0.0, True)
        if moment.gil_was_held:
            stack = holder_among(stack)
        is_blocked = waits.is_blocked(stack)
        stacks = [Suspended(stack, waits_for_thread=True)]
        if loop:
            if running := self._tree.tasks.running(loop, frames, stack):
                stacks, stack = [Suspended(running, waits_for_thread=True)], running
            elif tasks := self._tree.tasks.suspended(loop):
                stacks = [each._replace(stack=stack + each.stack) for each in tasks]
                is_blocked = is_blocked and ident == self._tree.thread
        if is_running is None or is_blocked:
            working = now = None if is_running is None else 0.0
        else:
            working = now = 0.0 if share < _IDLE_BELOW / 5 else min(share, 1.0)
            if moment.waited_for_gil is not None and not moment.gil_was_held:
                now = float(is_running or (moment.waited_for_gil and share > 0))
        return _Thread(ident, stacks, working, now, share, is_blocked)

    def _activities(
        self, own: _Thread, helpers: list[_Thread]
    ) -> tuple[list[Activity], dict[int, Path]]:
        paths = [(self._tree.path_of(stack), for_thread) for stack, for_thread in own.stacks]
        waiting = [path for path, for_thread in paths if path and for_thread]
        alone = [Activity(path, own.working) for path, _ in paths if path]
        if not (waiting and helpers):
            return alone, {}
        waiter = functools.reduce(common_path, waiting)
        working, blocked = self._with_work(helpers)
        working = _most_likely_awaited(own, working)
        if not working:
            working, blocked = (blocked if own.is_blocked else []), []
        # A helper that waits in its turn, as with a pool in a pool, is between the two.
        between = {self._tree.extended(waiter, each.stacks[0].stack) for each in blocked}
        waiter = between.pop() if len(between) == 1 else waiter
        if not (working and waiter):
            return alone, {}
        activities = [
            Activity(path, own.working) for path, for_thread in paths if path and not for_thread
        ]
        for each in working:
            for stack, _ in each.stacks:
                activities.append(Activity(self._tree.extended(waiter, stack), each.working))
        return activities, {each.ident: waiter for each in working}

    def _with_work(self, helpers: list[_Thread]) -> tuple[list[_Thread], list[_Thread]]:
        """Return the helpers that are at work, and those that are blocked in the user's code."""
        working, quiet, blocked = [], [], []
        for each in helpers:
            path = [f for stack, _ in each.stacks[:1] for f in self._tree.extended((), stack)]
            is_users = any(function.kind == "user" for function in path)
            if each.is_blocked:
                if is_users:
                    blocked.append(each)
            elif is_users or (path and each.cpu_share >= _IDLE_BELOW):
                working.append(each)
            elif path:  # A library waits for the network, or its own background thread sleeps.
                quiet.append(each)
        return working or quiet, blocked
