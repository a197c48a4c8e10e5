"""The profiler's own threads, and the CPU time that it spends in this process.

The account is shared, so a profile also leaves out the cost of profiles nested in it.
"""

import threading
import time
from collections.abc import Callable

_total_s = 0.0


class _Thread(threading.local):
    depth = 0
    """How many `charged` blocks it is in."""
    since_s = 0.0


_thread = _Thread()


def total_s() -> float:
    return _total_s


def _charge() -> None:
    """Add this thread's CPU time since its last entry to the account."""
    global _total_s
    now_s = time.thread_time()
    spent_s, _thread.since_s = now_s - _thread.since_s, now_s
    _total_s += spent_s


class charged:
    """Count this thread's CPU time in the block as overhead, once even where such blocks nest."""

    def __enter__(self) -> None:
        if not _thread.depth:
            _thread.since_s = time.thread_time()
        _thread.depth += 1

    def __exit__(self, *_: object) -> None:
        _thread.depth -= 1
        _charge()


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    # A daemon, so that a hung driver call cannot keep the interpreter from exiting.
    thread = threading.Thread(target=target, name=f"llmprof-{name}", daemon=True)
    thread.start()
    return thread


class StopSignal:
    """A `threading.Event` that is set once. Waiting for it runs less Python, and so costs less."""

    def __init__(self) -> None:
        self._is_set = False
        self._unset = threading.Lock()
        self._unset.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._unset.release()

    def wait(self, seconds: float) -> bool:
        if self._unset.acquire(timeout=seconds):
            self._unset.release()  # For the next thread that waits.
        return self._is_set


def run_periodically(stop: StopSignal, first_s: float, task: Callable[[], float]) -> None:
    """Call `task` after `first_s`, then after as many seconds as it returns, all as overhead."""
    _thread.depth, _thread.since_s = 1, time.thread_time()
    wait_s, due = first_s, time.monotonic() + first_s
    while not stop.wait(wait_s):
        interval_s = task()
        now = time.monotonic()
        due += interval_s
        if due - now < interval_s / 2:  # After a delay, do not catch up in a burst.
            due = now + interval_s
        wait_s = due - now
        _charge()
