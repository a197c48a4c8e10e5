"""The profiler's threads, and how the user's thread hands work to them.

Python raises KeyboardInterrupt only on the user's thread, between any two of its bytecodes. So work
that must not be left half done runs on a thread of ours, and the user's thread only waits for it.
"""

import _thread
import contextlib
import contextvars
import functools
import importlib
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from llmprof_magic.core import headroom

T = TypeVar("T")

_THREAD_BYTES = 16 * 2**20  # Address space for a thread's stack and its first allocations.
# A thread has died if it has not begun after this many waits. Each wait ends with our taking the
# GIL, so one long call that holds the GIL cannot use them all up.
_START_WAITS = 30
_START_WAIT_S = 0.1

# Freeing a Thread runs a weakref callback, in which Python would discard an interrupt. Keeping the
# latest ones here means that a later thread of ours frees them, and not the user's thread.
_recent_threads: deque[threading.Thread] = deque(maxlen=32)


class Flag:
    """Like a `threading.Event` that is set once, but an interrupt cannot leave it locked."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        with contextlib.suppress(RuntimeError):  # The gate is open already.
            self._gate.release()

    def wait(self, seconds: float = -1) -> bool:
        """Wait until it is set, by default without a limit, and return whether it is."""
        if not self._is_set and self._gate.acquire(timeout=seconds):
            self.set()  # Open the gate again for the next thread that waits.
        return self._is_set


def _close_kernel_socket() -> None:
    """Close the socket that ipykernel opens for each thread that writes output, if there is one."""
    with contextlib.suppress(AttributeError):
        sys.stdout.pub_thread._local.event_pipe.close()  # type: ignore[union-attr]


def _require_room() -> None:
    """A thread that starts with no memory left may die unseen, or abort the whole process."""
    if not headroom.has_room(_THREAD_BYTES):
        raise RuntimeError("there is no memory for a new thread")


class _Started(threading.Event):
    """What `Thread.start` waits on. Python's own waits for ever if the thread dies as it begins."""

    def wait(self, timeout: float | None = None) -> bool:
        for _ in range(_START_WAITS):
            if super().wait(_START_WAIT_S):
                return True
        raise RuntimeError("a new thread died as it started")


def _block_signals() -> None:
    """Leave the signals that are sent to the process to its other threads."""
    if hasattr(signal, "pthread_sigmask"):
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


def _new_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        _recent_threads.append(threading.current_thread())
        try:
            target()
        finally:
            _close_kernel_socket()

    # A daemon, so that a hung driver call cannot keep the interpreter from exiting.
    thread = threading.Thread(target=run, name=f"llmprof-{name}", daemon=True)
    vars(thread)["_started"] = _Started()
    return thread


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread from one of ours. The user's thread starts a `Task` instead.

    Raises `RuntimeError` if no thread can be made.
    """
    _require_room()
    thread = _new_thread(name, functools.partial(contextvars.copy_context().run, target))
    thread.start()
    return thread


class Task:
    """A function that runs once on a thread of its own, with the caller's context variables.

    If an interrupt stops `start` or `finish` at any point, it is safe to call them again.
    """

    def __init__(self, name: str, function: Callable[[], object], *, hidden: bool = False) -> None:
        """A `hidden` task gets no signals, and `threading` does not list its thread.

        That is for a followed child, whose own code may join every thread or wait for a signal.
        """
        self._is_hidden = hidden
        context = contextvars.copy_context()
        self._functions = [lambda: context.run(function)]
        self._threads = [_new_thread(name, self._run)]
        self._launching = threading.Lock()
        self._running = threading.Lock()
        self._errors: list[BaseException] = []
        self._done = Flag()

    def start(self) -> None:
        """Start it, unless it has started. Raises `RuntimeError` if no thread can be made."""
        if not self._launching.locked():
            _require_room()
            # Thread.start waits on an Event, whose lock an interrupt could leave held.
            _thread.start_new_thread(self._launch, ())

    def _launch(self) -> None:
        if self._launching.acquire(blocking=False):
            if self._is_hidden:
                _block_signals()
                self._run()
                return
            try:
                self._threads[0].start()
            except (RuntimeError, MemoryError):
                self._run()

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return  # Its thread was given up for dead, and has begun after all.
        try:
            self._functions.pop()()
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._done.set()

    def finish(self) -> None:
        """Start it if need be, wait for its end, and raise what it raised."""
        __tracebackhide__ = True
        try:
            self.start()
        except (RuntimeError, MemoryError):  # Memory is too short for a thread.
            if self._launching.acquire(blocking=False):
                self._run()
        if threading.current_thread() in self._threads:
            return  # The collector has run a finalizer of the user's on the task's own thread.
        self._done.wait()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        self._threads.clear()
        if self._errors:
            raise self._errors.pop()


def with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Call `work` here, and then `cleanup` exactly once, on a thread that no interrupt reaches.

    This is `try` and `finally` for the user's thread, where an interrupt can skip a `finally` block
    or an `__exit__` method. Acquire things inside `work`, and let `cleanup` release whichever of
    them exist. An interrupt during the cleanup is raised after it; a second one does not wait.
    """
    __tracebackhide__ = True
    task = Task("cleanup", cleanup)
    try:
        try:
            return work()
        finally:
            task.finish()
    except KeyboardInterrupt:
        task.finish()
        raise


def uninterrupted(function: Callable[[], T]) -> T:
    """Call `function` so that an interrupt comes before it or after it, but never inside it."""
    __tracebackhide__ = True
    returned: list[T] = []
    with_cleanup(lambda: None, lambda: returned.append(function()))
    return returned.pop()


def import_whole(name: str) -> None:
    """Import a large library, which might never import again if an interrupt stopped it halfway."""
    module = sys.modules.get(name)
    if module is None or getattr(module.__spec__, "_initializing", False):
        uninterrupted(lambda: importlib.import_module(name))
