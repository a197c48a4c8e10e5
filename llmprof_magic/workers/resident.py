"""A worker whose process stays for a while, so that the next call need not import torch again.

While it waits it is no child of this process and has no thread here, so no profile counts it.
"""

import contextlib
import math
import os
import tempfile
import threading
from collections.abc import Callable, Mapping

import psutil

from llmprof_magic.core.clock import Clock
from llmprof_magic.workers.child import kill_tree
from llmprof_magic.workers.parent import (
    Call,
    Worker,
    cause_of_death,
    command_for,
    launch_detached,
    read_pid,
)

_LEAVING_S = 5.0  # A process that will leave this soon is not given another call.


class _Process:
    def __init__(self, command: list[str], environment: Mapping[str, str] | None) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipes = launch_detached(command, self.log, env=environment)
        self.usable_until = math.inf
        self._owner = os.getpid()
        self._process: psutil.Process | None = None
        with contextlib.suppress(EOFError, psutil.Error):  # Reading from it will show its death.
            self._process = psutil.Process(read_pid(self.pipes))

    @property
    def is_alive(self) -> bool:
        """A fork of this process must leave its worker alone."""
        with contextlib.suppress(psutil.Error):
            if self._process and self._owner == os.getpid() and self._process.is_running():
                return self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def kill(self) -> None:
        if self._process and self.is_alive:
            kill_tree(self._process.pid)

    def close(self) -> None:
        self.kill()
        for file in filter(None, (self.pipes.stdin, self.pipes.stdout, self.log)):
            with contextlib.suppress(OSError):
                file.close()


class Residence:
    """Keeps one worker process, which exits after `stay_s` idle seconds. Calls take turns in it.

    A new process is started when `settings` returns another value than it did for the last call.
    """

    def __init__(self, stay_s: float, settings: Callable[[], object] = tuple) -> None:
        self.stay_s = stay_s
        self.turn = threading.Lock()
        self._settings = settings
        self._idle: _Process | None = None
        self._purpose: object = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "turn", threading.Lock()))

    @property
    def is_warm(self) -> bool:
        idle = self._idle
        return bool(idle and idle.is_alive and Clock.monotonic() < idle.usable_until)

    def take(self, function: str) -> _Process | None:
        """Return the idle process if it suits this function and these settings, or else end it."""
        purpose, self._purpose = self._purpose, (function, self._settings())
        if not (self.is_warm and purpose == self._purpose):
            self.vacate()
        idle, self._idle = self._idle, None
        return idle

    def keep(self, process: _Process) -> None:
        process.usable_until = Clock.monotonic() + self.stay_s - _LEAVING_S
        self._idle = process

    def vacate(self) -> None:
        """End the process, if it is idle."""
        idle, self._idle = self._idle, None
        if idle:
            idle.close()


class Resident(Worker):
    """Like a `Worker`, but the process is killed only if its function is stopped halfway."""

    def __init__(self, residence: Residence, environment: Mapping[str, str] | None = None) -> None:
        super().__init__(environment)
        self._residence = residence

    def _new_call(self, function: str, argument: bytes) -> Call:
        call = _Visit(function, argument, self._environment)
        call.residence = self._residence
        return call


class _Visit(Call):
    residence: Residence

    def _run_until_stopped(self) -> str:
        residence = self.residence
        with residence.turn:
            sent = b"." + self._argument  # The dot answers the last call's `Finished`.
            if (process := residence.take(self._function)) is None:
                command = command_for(self._function, residence.stay_s)
                process, sent = _Process(command, self._environment), self._argument
            reader = self._follow_orders(process.pipes, sent, is_new=False)
            if not (is_kept := self._has_finished):
                process.kill()
            reader.join()
            if is_kept:
                residence.keep(process)
                return "The worker process has answered."
            cause = cause_of_death(None, process.log)
            process.close()
            return cause
