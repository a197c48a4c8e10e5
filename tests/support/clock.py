"""A virtual clock, on which a sleep takes no real time and a planted delay comes out exactly."""

import ctypes
import queue
import random
import threading
import time

from llmprof_magic.collect.sensors.run_queue import RunQueueSensor
from llmprof_magic.collect.stacks import roles
from llmprof_magic.collect.tracers import stack_sampler
from llmprof_magic.collect.tracers.stack_sampler import StackSampler
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import Flag

_SAMPLER_THREADS = ("llmprof-session", "llmprof-gpu", "llmprof-children", "llmprof-stacks")
_POLL_S = 0.001
_real_sleep = time.sleep


class VirtualClock:
    """It stands still, except when the thread that made it calls `time.sleep`."""

    takes_samples = False

    def __init__(self, monkeypatch):
        self.cell = ctypes.c_double(1000.0)
        """The time, in memory that the simulated NVML can read too."""
        self._owner = threading.current_thread()
        monkeypatch.setattr(time, "perf_counter", self.now)
        monkeypatch.setattr(time, "sleep", self.sleep)
        monkeypatch.setattr(Clock, "now", self.now)
        # A real wait for a core would be compared with virtual time, and lead to a finding.
        monkeypatch.setattr(RunQueueSensor, "applies", staticmethod(lambda: False))
        if not self.takes_samples:  # Stacks would be sampled at random moments of virtual time.
            monkeypatch.setattr(StackSampler, "want", lambda _: None)
            monkeypatch.setattr(StackSampler, "start", lambda _: None)

    def now(self):
        return self.cell.value

    def sleep(self, seconds):
        if threading.current_thread() is self._owner:
            self._advance_to(self.now() + seconds)
        else:
            _real_sleep(seconds)

    def _advance_to(self, end):
        self.cell.value = end


class SamplingClock(VirtualClock):
    """The samplers wait on it too: a sleep stops at each reading that is due, until it is taken."""

    takes_samples = True

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self._changed = threading.Condition()
        self._deadlines = {}
        clock, real_wait = self, Flag.wait

        def wait(flag, seconds=-1):
            if seconds >= 0 and _is_sampler(threading.current_thread()):
                return clock._wait(flag.is_set, seconds)
            return real_wait(flag, seconds)

        class Queue(queue.SimpleQueue):
            def get(self, block=True, timeout=None):
                if timeout is not None and _is_sampler(threading.current_thread()):
                    block, timeout = clock._wait(self.qsize, timeout), None
                return super().get(block, timeout)

        # Like the real time.sleep, this one is no part of a call tree.
        describe = roles.function_of
        monkeypatch.setattr(
            roles, "function_of", lambda c: None if c.co_filename == __file__ else describe(c)
        )
        monkeypatch.setattr(stack_sampler, "_random", random.Random(0))  # It times the samples.
        monkeypatch.setattr(Clock, "monotonic", self.now)
        monkeypatch.setattr(Clock, "sleep", self.sleep)
        monkeypatch.setattr(Flag, "wait", wait)
        monkeypatch.setattr(queue, "SimpleQueue", Queue)

    def _wait(self, has_happened, seconds):
        """Keep a sampler here until something has happened, or the virtual time has passed."""
        with self._changed:
            deadline = self._deadlines[threading.current_thread()] = self.now() + seconds
            self._changed.notify_all()
            while not has_happened() and self.now() < deadline:
                self._changed.wait(_POLL_S)
            del self._deadlines[threading.current_thread()]
        return bool(has_happened())

    def _advance_to(self, end):
        with self._changed:
            while True:
                samplers = filter(_is_sampler, threading.enumerate())
                deadlines = [self._deadlines.get(thread, 0) for thread in samplers]
                if min(deadlines, default=float("inf")) <= self.now():  # One is still reading.
                    self._changed.wait(_POLL_S)
                elif self.now() < end:
                    self.cell.value = min([*deadlines, end])
                    self._changed.notify_all()
                else:
                    return


def _is_sampler(thread):
    return thread.name in _SAMPLER_THREADS
