"""Threads that run one function at the same moment, again and again."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable

LONGEST_WAIT_S = 5.0


def interrupt(thread: int) -> None:
    """Raise `KeyboardInterrupt` in a thread, as soon as it runs Python."""
    error = ctypes.py_object(KeyboardInterrupt)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)


class WorkerPool:
    """Threads that last from run to run, so that a warm-up also warms their own thread pools."""

    def __init__(self, work: Callable[[], object], size: int) -> None:
        self._work = work
        self._size = size
        self._threads: list[threading.Thread] = []
        self._busy: set[int] = set()
        self._start = threading.Barrier(size + 1)
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def open(self) -> None:
        while len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name="llmprof-worker", daemon=True)
            thread.start()
            self._threads.append(thread)

    def run(self) -> None:
        """Run the function on every thread, wait for all, and then raise the first error."""
        __tracebackhide__ = True
        self._start.wait()
        errors = [error for _ in self._threads if (error := self._outcomes.get())]
        try:
            if errors:
                raise errors[0]
        finally:
            errors.clear()  # Or this frame, in the traceback, would keep its tensors alive.

    def _serve(self) -> None:
        __tracebackhide__ = True
        try:
            while True:
                self._start.wait()
                try:
                    self._busy.add(threading.get_ident())
                    self._work()
                except BaseException as error:
                    self._busy.discard(threading.get_ident())
                    self._outcomes.put(error)
                else:
                    self._busy.discard(threading.get_ident())
                    self._outcomes.put(None)
        except (threading.BrokenBarrierError, KeyboardInterrupt):
            pass

    def close(self) -> None:
        """End the threads. An interrupt reaches only the main one, so busy ones get their own."""
        self._start.abort()
        for ident in list(self._busy):
            interrupt(ident)
        deadline = time.monotonic() + LONGEST_WAIT_S
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))
