"""CPU time and memory of the processes that this one has started, and of those of `--pid`."""

import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.sensors import helper
from llmprof_magic.collect.sensors.base import Reading, Sensor
from llmprof_magic.collect.sensors.process_table import ProcessTable
from llmprof_magic.collect.system.processes import CPU_TICK_S, is_alive, this_process
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.recording import Measurements

with contextlib.suppress(ImportError):
    import resource

_MIN_LOAD_INTERVAL_S = 0.1
_MAX_INTERVAL_S = 0.5
_EARLY_S = 0.7  # Many cells begin by starting a process, which may be brief.
_MAX_SHARE = 0.015  # Of one core, for finding the processes, and again for measuring their memory.


class _CpuTimes(NamedTuple):
    clock: float
    reaped_s: float
    """The time of the children that this process has reaped."""
    by_process: dict[psutil.Process, tuple[float, float] | None]
    """See `_times_of`."""


# The CPU times that were taken since the sample before, and the processes' memory.
_Sample = tuple[list[_CpuTimes], int | None]


class ChildrenSensor(Sensor):
    """The process tree below this process, and the external processes of `--pid`.

    Their CPU time is a running total, which the analysis interpolates. So it is read twice a
    second whatever the interval, and also at the edges of spans. Otherwise a span would get some
    of its neighbour's time.
    """

    title = "child process"
    thread = "children"
    min_interval_s = 0.2

    def is_quick(self) -> bool:
        return not (self.context.options.pids or _may_have_children())

    def open(self) -> None:
        self._busy_interval_s = min(self.interval_s, _MAX_INTERVAL_S)
        self.interval_s = _MAX_INTERVAL_S
        self._external = []
        for pid in self.context.options.pids:
            with contextlib.suppress(psutil.Error):  # It may have ended in an earlier run.
                process = psutil.Process(pid)
                if this_process() not in (process, *process.parents()):
                    self._external.append(process)
        self._data = Measurements()
        self._unread: deque[_CpuTimes] = deque()
        self._taken: _CpuTimes | None = None
        self._alive: list[psutil.Process] = []
        self._latest: _CpuTimes | None = None
        self._times: dict[psutil.Process, tuple[float, float]] = {}
        """The latest times of the processes that are alive."""
        self._seen_s = 0.0
        self._unseen_s = 0.0
        self._earlier: tuple[float, float] | None = None
        self._table = ProcessTable()
        self._opened_at = Clock.now()
        self._next_search = 0.0
        self._next_memory_read = 0.0
        self.context.edge_listeners.append(self._on_edge)

    def next_read_in_s(self) -> float:
        is_early = Clock.now() - self._opened_at < _EARLY_S
        return self._busy_interval_s if self._alive or is_early else _MAX_INTERVAL_S

    def _on_edge(self) -> None:
        # A recent reading will do, unless a child has been reaped since, whose time it may lack.
        taken = self._taken
        if taken and (Clock.now() - taken.clock >= CPU_TICK_S or _reaped_s() != taken.reaped_s):
            with overhead.charged(), faults.guard("Reading the children's time", self._data.note):
                self._take_times()

    def _take_times(self) -> None:
        """Add a reading to those that `decode` accounts for. The user's thread may call this."""
        processes = {*self._search(), *self._alive, *list(self._times)}
        # The clock is read first, so that a reading which another thread overtakes is the older.
        clock, reaped_s = Clock.now(), _reaped_s()
        by_process = {process: _times_of(process) for process in processes}
        self._alive = [process for process, times in by_process.items() if times]
        for process in self._alive:
            self._table.add(process, is_new=self._taken is not None)
        taken = self._taken = _CpuTimes(clock, reaped_s, by_process)
        self._unread.append(taken)

    def sample(self) -> _Sample:
        self._take_times()
        is_due = self._is_due(self._next_memory_read)
        for process in self._alive:
            self._table.look_at(process, only_if_new=not is_due)
        return [self._unread.popleft() for _ in range(len(self._unread))], self._ram_bytes()

    def decode(self, sample: _Sample) -> Iterator[Reading]:
        readings, ram_bytes = sample
        for times in readings:
            if self._latest is None or times.clock >= self._latest.clock:
                self._account_for(times)
                yield Reading(
                    "children_cpu", times.clock, {"children_cpu_s": round(self._cpu_s, 6)}
                )
        self._data.processes = self._table.processes()
        clock, cpu_s = max(times.clock for times in readings), self._cpu_s
        then, before_s = self._earlier or (clock, cpu_s)
        self._earlier = (clock, cpu_s)
        load_pct = None
        if clock - then >= _MIN_LOAD_INTERVAL_S:
            # A process that is found late brings all its time at once, which no machine could do.
            cores = os.cpu_count() or math.inf
            load_pct = round(100 * min(max((cpu_s - before_s) / (clock - then), 0), cores), 1)
        yield Reading("children", clock, {"children_cpu_pct": load_pct})
        if ram_bytes is not None:
            yield Reading("children_ram", clock, {"children_ram_bytes": ram_bytes})

    @property
    def _cpu_s(self) -> float:
        return self._seen_s + max(self._unseen_s, 0.0)

    def _account_for(self, times: _CpuTimes) -> None:
        """Add the CPU time that the processes have used since the reading before.

        When a process is reaped, its whole time moves to its parent's account. Subtracting what we
        had already seen of it leaves the rest, and also covers children too brief to be seen.
        """
        latest, self._latest = self._latest, times
        elapsed_s = times.clock - (latest or times).clock
        unseen_s = times.reaped_s - (latest or times).reaped_s
        ended = []
        for process, now in times.by_process.items():
            before = self._times.get(process)
            if now:
                before = before or ((0.0, 0.0) if latest else now)
                self._seen_s += now[0] - before[0]
                unseen_s += now[1] - before[1]
                self._times[process] = now
                self._table.add_time(process, now[0] - before[0], elapsed_s)
            elif before:
                del self._times[process]
                if process not in self._external:  # We do not watch an external one's parent.
                    unseen_s -= sum(before)
                    ended.append(process)
        self._unseen_s += unseen_s
        self._table.share_out(unseen_s, ended, elapsed_s)

    def _is_due(self, clock: float) -> bool:
        return Clock.now() >= clock or self.context.stopping.is_set()

    def _search(self) -> list[psutil.Process]:
        """List the processes. That scans all of the machine's, so a costly search is spaced out."""
        if not (self._external or _may_have_children()) or not self._is_due(self._next_search):
            return []
        start, this = Clock.thread_cpu(), this_process()
        found = this.children(recursive=True)
        for process in self._external:
            with contextlib.suppress(psutil.Error):
                found += [process, *process.children(recursive=True)]
        self._next_search = Clock.now() + (Clock.thread_cpu() - start) / _MAX_SHARE
        return [process for process in found if process.pid not in (this.pid, helper.pid())]

    def _ram_bytes(self) -> int | None:
        """Return the processes' memory, or None if it is unknown or not yet due."""
        processes = self._alive
        if not processes:
            return 0
        if not self._is_due(self._next_memory_read):
            return None
        start, sizes = Clock.thread_cpu(), []
        for process in processes:
            try:
                sizes.append(self._memory_of(process))
            except psutil.AccessDenied:
                message = "The system hides some child processes' memory; it is left out."
                self._data.note("children_hidden", message)
            except psutil.Error:
                sizes.append(0)  # It has just ended.
        self._next_memory_read = Clock.now() + (Clock.thread_cpu() - start) / _MAX_SHARE
        return sum(sizes) if sizes else None

    def _memory_of(self, process: psutil.Process) -> int:
        try:
            memory = process.memory_full_info()
        except psutil.AccessDenied:  # Linux denies it for other users, and macOS even for children.
            rss = process.memory_info().rss
            message = (
                "The system gives only the RSS of some processes: shared pages may count twice."
            )
            self._data.note("children_rss", message)
            return rss
        # PSS splits a shared page among its users; RSS would count it in every fork.
        return getattr(memory, "pss", memory.uss)

    def describe(self) -> Measurements:
        if not self.context.stopping.is_set():
            return self._data
        for pid in self.context.options.pids:
            if not is_alive(pid):
                message = f"Process {pid} ended; it is counted up to its last reading."
                self._data.note("process_ended", message)
            elif _is_hidden(pid):
                message = f"The system hides the CPU time and RAM of process {pid}; it is left out."
                self._data.note("children_hidden", message)
        return self._data


def _is_hidden(pid: int) -> bool:
    """macOS and Windows may deny every reading of another user's process."""
    try:
        psutil.Process(pid).cpu_times()
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
    return False


def _times_of(process: psutil.Process) -> tuple[float, float] | None:
    """Return its own CPU time and that of the children it has reaped, or None once it is gone."""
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
    """Ask in one system call, instead of scanning every process. WNOWAIT reaps nothing."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
