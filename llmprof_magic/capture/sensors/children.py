"""CPU time and memory of the processes that this one has started, and of those of `--pid`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

from llmprof_magic.capture.family import this_process
from llmprof_magic.capture.sensors.base import Block, Reading, Sensor
from llmprof_magic.recording.model import Recording

with contextlib.suppress(ImportError):
    import resource

_CPU_BASE_S = 0.1  # Other processes' times advance in ticks of 10 ms.
_IDLE_S = 0.5
_LARGEST_SHARE = 0.03  # Of one core, for finding children and for weighing their pages.


class ChildrenSensor(Sensor):
    title = "child process"
    thread = "children"
    min_interval_s = 0.2
    longest_interval_s = _IDLE_S
    sleeps = True

    def open(self) -> None:
        self._guests = []
        for pid in self.context.settings.pids:
            with contextlib.suppress(psutil.Error):  # It may have ended in an earlier run.
                guest = psutil.Process(pid)
                if this_process() not in (guest, *guest.parents()):
                    self._guests.append(guest)
        self._by_rss = False
        self._times: dict[psutil.Process, tuple[float, float]] = {}
        self._reaped_by_us_s = _reaped_s()
        self._seen_s = 0.0
        self._unseen_s = 0.0
        self._earlier: tuple[float, float] | None = None
        self._next_survey = 0.0
        self._unreadable = False

    def asleep(self) -> bool:
        return not (self._guests or _may_have_children()) and _reaped_s() == self._reaped_by_us_s

    def slept(self, clocks: Sequence[float]) -> Iterator[Block]:
        self._earlier, zeros = (clocks[-1], 0.0), [0.0] * len(clocks)
        yield Block("children", clocks, {"children_cpu_s": zeros, "children_cpu_pct": zeros})
        yield Block("children_ram", clocks, {"children_ram_bytes": zeros})

    def read(self) -> Iterator[Reading]:
        found: list[psutil.Process]
        ram_bytes: int | None
        if not self._times and not self._guests and not _may_have_children():
            found, ram_bytes = [], 0
        elif time.perf_counter() >= self._next_survey or self.context.ending.is_set():
            found, ram_bytes = self._survey()
        else:
            found, ram_bytes = [], None
        cpu_s = self._cpu_s(found)
        self.idle_interval_s = 0.0 if self._times else _IDLE_S
        clock = time.perf_counter()
        cpu_pct = None
        if self._earlier and clock - self._earlier[0] >= _CPU_BASE_S:
            cpu_pct = round(
                max(100 * (cpu_s - self._earlier[1]) / (clock - self._earlier[0]), 0), 1
            )
        self._earlier = (clock, cpu_s)
        values = {"children_cpu_s": round(cpu_s, 6), "children_cpu_pct": cpu_pct}
        yield Reading("children", clock, values)
        if ram_bytes is not None:
            yield Reading("children_ram", clock, {"children_ram_bytes": ram_bytes})

    def _survey(self) -> tuple[list[psutil.Process], int | None]:
        """Find the children and weigh them. Both are slow, so costly surveys are spaced out."""
        start = time.thread_time()
        this = this_process()
        found = this.children(recursive=True)
        theirs = []
        for guest in self._guests:
            with contextlib.suppress(psutil.Error):
                theirs += [guest, *guest.children(recursive=True)]
        found += [process for process in theirs if process != this]
        sizes = []
        everyone = {*found, *self._times}
        denied = 0
        for process in everyone:
            try:
                memory = process.memory_full_info()
                # PSS splits a shared page among its users; RSS would count it in every fork.
                sizes.append(getattr(memory, "pss", memory.uss))
            except psutil.AccessDenied:
                try:  # A server often runs as another user.
                    sizes.append(process.memory_info().rss)
                    self._by_rss = True
                except psutil.Error:
                    denied += 1
            except psutil.Error:
                pass
        self._unreadable |= denied > 0
        self._next_survey = time.perf_counter() + (time.thread_time() - start) / _LARGEST_SHARE
        return found, None if denied and not sizes else sum(sizes)

    def _cpu_s(self, found: list[psutil.Process]) -> float:
        """CPU time of all descendants since the first read.

        When a process is reaped, its whole time moves to its parent's account. Taking off what
        we had already seen of it leaves the rest, and covers children too brief to be seen.
        """
        reaped_s = _reaped_s()
        self._unseen_s += reaped_s - self._reaped_by_us_s
        self._reaped_by_us_s = reaped_s
        for process in {*found, *self._times}:
            now = _times_of(process)
            before = self._times.pop(process, None)
            if now is None:
                # A guest's time goes to a parent that we do not watch.
                self._unseen_s -= 0 if process in self._guests else sum(before or ())
                continue
            before = before or (now if self._earlier is None else (0.0, 0.0))
            self._seen_s += now[0] - before[0]
            self._unseen_s += now[1] - before[1]
            self._times[process] = now
        return self._seen_s + max(self._unseen_s, 0.0)

    def describe(self, recording: Recording) -> None:
        if self._by_rss:
            recording.note(
                "Another user's processes are weighed by RSS: shared pages may count twice."
            )
        for pid in self.context.settings.pids if self.context.ending.is_set() else ():
            if not _is_alive(pid):
                recording.note(f"Process {pid} ended; it is counted up to its last reading.")
        if self._unreadable:
            recording.note("The system hides some child processes' memory; it is left out.")


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)


def _times_of(process: psutil.Process) -> tuple[float, float] | None:
    """Its own CPU time, and that of the children it has reaped; None once it is gone."""
    with contextlib.suppress(psutil.Error):
        if process.is_running():
            times = process.cpu_times()
            return times.user + times.system, times.children_user + times.children_system
    return None


def _reaped_s() -> float:
    if sys.platform == "win32":
        return 0.0
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _may_have_children() -> bool:
    """One system call instead of a scan of every process. WNOWAIT reaps nothing."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
