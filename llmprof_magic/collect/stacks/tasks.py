"""Following asyncio: a task's stack continues that of the coroutine which waits for it."""

import contextlib
import gc
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from llmprof_magic.core.frames import Stack, is_in, location_of
from llmprof_magic.core.weak import WeakMap

_RUNS_A_LOOP = ("run_forever", "run_until_complete")
_MAX_NESTING = 32  # Of tasks that wait for tasks. They could also wait for each other.
_MAX_FUTURES_BETWEEN = 3
_FEW_TASKS = 16  # More would take too long to search on a thread of the user's.
_MAX_TASKS = 64  # Of more tasks than this, an evenly spread part stands for all.
# A task that is in one of these waits for another task to act.
_WAITS = (
    ("get", "asyncio/queues.py"),
    ("put", "asyncio/queues.py"),
    ("wait", "asyncio/locks.py"),
    ("acquire", "asyncio/locks.py"),
    ("__aexit__", "anyio/_backends/_asyncio.py"),
)
_name_of = operator.attrgetter("f_code.co_name")


class Suspended(NamedTuple):
    stack: Stack
    waits_for_thread: bool


def inside_loop(stack: Stack) -> Stack | None:
    """Return the part of a stack that its innermost event loop called, or None if it has none."""
    for place in reversed(range(len(stack))):
        code = stack[place][0]
        if code.co_name in _RUNS_A_LOOP and "asyncio" in code.co_filename:
            return stack[place + 1 :]
    return None


def loop_among(frames: list[FrameType]) -> Any:
    """Return the event loop that a thread with these frames runs, if any."""
    if asyncio := sys.modules.get("asyncio.events"):
        is_candidate = map(_RUNS_A_LOOP.__contains__, map(_name_of, frames))
        for frame in reversed([*itertools.compress(frames, is_candidate)]):
            if "asyncio" in frame.f_code.co_filename:
                loop = frame.f_locals.get("self")
                if isinstance(loop, asyncio.AbstractEventLoop):
                    return loop
    return None


def _suspended_frames(awaited: Any) -> Iterator[FrameType]:
    while awaited is not None:
        if inspect.iscoroutine(awaited):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif inspect.isasyncgen(awaited):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif inspect.isgenerator(awaited):
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        elif type(awaited).__name__ in ("async_generator_asend", "coroutine_wrapper"):
            frame, awaited = None, next(iter(gc.get_referents(awaited)), None)
        else:
            return
        if frame:
            yield frame


def _stack_of(task: Any) -> Stack:
    return list(map(location_of, _suspended_frames(task.get_coro())))


def _callbacks_of(future: Any) -> list[Any]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _futures_behind(callback: Any) -> list[Any]:
    """Return the futures that a callback of `await`, `gather`, `wait` or a task group may wake."""
    asyncio = sys.modules["asyncio"]
    if inspect.isfunction(callback):
        found = gc.get_referents(*callback.__closure__ or ())
    elif type(callback).__name__ == "partial":
        found = callback.args
    elif inspect.ismethod(callback) or inspect.isbuiltin(callback):
        found = [callback.__self__]
        if type(callback.__self__).__name__ == "TaskGroup":
            found = [getattr(callback.__self__, "_parent_task", None)]
    else:
        found = []
    return [each for each in found if issubclass(type(each), asyncio.Future)]


def _waiter_of(future: Any, levels: int = _MAX_FUTURES_BETWEEN) -> Any:
    """Return the task that waits for a future, if it can be told."""
    for callback in _callbacks_of(future) if levels else ():
        for woken in _futures_behind(callback):
            waiter = woken if hasattr(woken, "get_coro") else _waiter_of(woken, levels - 1)
            if waiter is not None and waiter is not future:
                return waiter
    return None


def _waits_for_thread(task: Any) -> bool:
    """`run_in_executor` and `to_thread` chain the future that is awaited to that of a pool."""
    callbacks = _callbacks_of(getattr(task, "_fut_waiter", None))
    return any(
        inspect.isfunction(each) and each.__name__ == "_call_check_cancel" for each in callbacks
    )


def _is_main(task: Any) -> bool:
    """Return whether it is the task that `asyncio.run` or `run_until_complete` was given."""
    callbacks = filter(inspect.isfunction, _callbacks_of(task))
    return any(each.__name__ == "_run_until_complete_cb" for each in callbacks)


class Tasks:
    """The tasks of one run. Make it in the task that runs the profiled code, if there is one."""

    def __init__(self) -> None:
        self._earlier: WeakMap[bool] = WeakMap()
        self._own_ref: Any = None
        self._main_refs: WeakMap[list[weakref.ref[Any]]] = WeakMap()
        with contextlib.suppress(KeyError, AttributeError, RuntimeError, TypeError):  # No task.
            self._own_ref = weakref.ref(sys.modules["asyncio"].current_task())

    @property
    def _own(self) -> Any:
        task = self._own_ref and self._own_ref()
        return None if task is None or task.done() else task

    def ignore_existing(self) -> None:
        """Leave out the tasks that are running already, unless the profiled code awaits them."""
        if own := self._own:
            for task in sys.modules["asyncio"].all_tasks(own.get_loop()):
                self._earlier[task] = True

    def _own_on(self, loop: Any) -> Any:
        own = self._own
        return own if own and own.get_loop() is loop else None

    def _outermost_on(self, loop: Any, *, afresh: bool = False) -> Any:
        """Return the profiled code's own task, or else the one that it had this loop run."""
        if own := self._own_on(loop):
            return own
        refs = self._main_refs.get(loop)
        if afresh or refs is None or any(not (task := ref()) or task.done() for ref in refs):
            tasks = filter(_is_main, sys.modules["asyncio"].all_tasks(loop))
            refs = self._main_refs[loop] = list(map(weakref.ref, tasks))
        return refs[0]() if refs else None

    def _lineage(self, task: Any, own: Any) -> list[Any]:
        """Return a task and those that wait for it, outermost first. Empty if it is not ours."""
        tasks = [task]
        while tasks[0] is not own and len(tasks) < _MAX_NESTING:
            if (waiter := _waiter_of(tasks[0])) is None:
                break
            tasks.insert(0, waiter)
        return tasks if tasks[0] is own or not self._earlier.get(tasks[0]) else []

    def running(self, loop: Any, frames: list[FrameType], stack: Stack) -> Stack | None:
        """Return a thread's stack with the running task's waiters. None if none of ours runs."""
        task, own = sys.modules["asyncio"].current_task(loop), self._outermost_on(loop)
        if task is None or task is own:
            return None if task is None else stack
        first = getattr(task.get_coro(), "cr_frame", None)
        if first not in frames or not (lineage := self._lineage(task, own)):
            return None
        waiters = lineage[:-1] if own is None or lineage[0] is own else [own, *lineage[:-1]]
        place = frames.index(first)
        between = [each for waiter in waiters for each in _stack_of(waiter)]
        return [*stack[:place], *between, *stack[place:]]

    def waiting_stack(self, loop: Any) -> Stack:
        """Return the stack of the one task that awaits a thread, or else of the profiled code."""
        if len(sys.modules["asyncio"].all_tasks(loop)) <= _FEW_TASKS:
            stacks = [each.stack for each in self.suspended(loop) if each.waits_for_thread]
            if len(stacks) == 1:
                return stacks[0]
        return _stack_of(own) if (own := self._own_on(loop)) else []

    def suspended(self, loop: Any) -> list[Suspended]:
        """Return the innermost of the tasks that the profiled code is waiting for."""
        own = self._outermost_on(loop, afresh=True)
        tasks = list(sys.modules["asyncio"].all_tasks(loop))
        tasks = tasks[:: 1 + len(tasks) // _MAX_TASKS]
        if own:
            tasks.insert(0, own)
        lineages = {id(task): found for task in tasks if (found := self._lineage(task, own))}
        waiters = {id(waiter) for lineage in lineages.values() for waiter in lineage[:-1]}
        ranked: dict[tuple[bool, bool], list[Suspended]] = {}
        for lineage in (each for key, each in lineages.items() if key not in waiters):
            is_detached = bool(own) and lineage[0] is not own
            chain = [own, *lineage] if is_detached else lineage
            stack = [at for task in chain for at in _stack_of(task)]
            is_blocked = not stack or is_in(stack[-1], *_WAITS)
            leaf = Suspended(stack, _waits_for_thread(lineage[-1]))
            ranked.setdefault((is_blocked, is_detached), []).append(leaf)
        # A task that nobody awaits counts only while those that are awaited wait for a task.
        return ranked[min(ranked)] if ranked else []
