"""The session: one measured window, from opening the collectors to a finished recording."""

from __future__ import annotations

import ast
import os
import threading
from collections.abc import Callable, Iterable

from llmprof_magic.collect import consumer
from llmprof_magic.collect.assembly import Ending, assemble, notes_on_peaks
from llmprof_magic.collect.children.follower import ChildFollower
from llmprof_magic.collect.collector import Collector, Context, Parent
from llmprof_magic.collect.engines import EngineHooks
from llmprof_magic.collect.events.executions import ExecutionLog
from llmprof_magic.collect.events.recorder import EventRecorder
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.gauges.peaks import Levels
from llmprof_magic.collect.gauges.queue_clock import QueueClock
from llmprof_magic.collect.gauges.window import Gauges, Window, kept_between
from llmprof_magic.collect.holders.failure import Failure
from llmprof_magic.collect.program import Program
from llmprof_magic.collect.samplers import samplers_for
from llmprof_magic.collect.stacks.tree import CallTree
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.collect.system.allocations import failed_allocation
from llmprof_magic.collect.system.environment import torch_threads
from llmprof_magic.collect.system.limits import find_limits
from llmprof_magic.collect.timers import AFTER_FAULT_S, NEVER
from llmprof_magic.collect.tracers.code import CodeTracer
from llmprof_magic.collect.tracers.deep import DeepTracer
from llmprof_magic.collect.tracers.pauses import CompileTracer, GcTracer
from llmprof_magic.core import faults, headroom, undo
from llmprof_magic.core.clock import Clock, timestamp
from llmprof_magic.core.interrupts import when_block_ends
from llmprof_magic.core.threads import Flag, Task, start_thread
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.journal import Journal
from llmprof_magic.data.recording import (
    Measurements,
    Recording,
    Run,
    Snapshot,
)
from llmprof_magic.errors import OptionError, exit_status, is_out_of_memory
from llmprof_magic.options import SamplingOptions

# A tracer is added here. Sensors have a list of their own, in collect/sensors.
COLLECTORS: list[type[Collector]] = [
    ChildFollower,  # It hands its last calls to the recorder, which must not have stopped yet.
    EventRecorder,
    CodeTracer,
    GcTracer,
    CompileTracer,
    DeepTracer,
    EngineHooks,
]
# A session's timers are ended with an `Ending`, or with one of these. Any other value, such as the
# weak reference to a `with` block that was left, counts as an interrupt.
_CANCEL = "cancel"
_INTERRUPTED = "interrupted"
_CATCH_UP_S = 10.0  # For a run that nobody takes snapshots of.
_JOIN_TIMEOUT_S = 2.0
_LATE_SENSORS_S = 0.05  # With `late_sensors`, a run that is shorter than this opens none.


class Session:
    """The lifecycle of every measurement: `run`, or `start` and `stop`.

    Its own thread opens the collectors, samples the host, and closes everything. The user's thread
    only reads the window's two ends and waits, so an interrupt cannot leave anything half done.
    These are called on the session's thread: `on_open` once the collectors have accepted the
    options, and then either `on_stop` with the recording, or `on_cancel` if the run never started.
    With `late_sensors`, sampling begins only if the run lasts, so that a short one costs less.
    `code` gives the statements that run, where there is no `program`. With a `parent`, this is a
    followed child, in which nothing is sampled or traced.
    """

    def __init__(
        self,
        options: SamplingOptions,
        journal: Journal | None = None,
        *,
        program: Program | None = None,
        repeats: bool = False,
        warmup: bool = False,
        only_sensors: bool = False,
        late_sensors: bool = False,
        parent: Parent | None = None,
        code: Callable[[], Iterable[ast.AST]] | None = None,
        on_open: Callable[[Session], None] = lambda _: None,
        on_stop: Callable[[Recording], None] = lambda _: None,
        on_cancel: Callable[[], None] = lambda: None,
    ) -> None:
        self._data = Measurements()
        gauges = Gauges(self._data.note)
        tree = CallTree(program)
        queue = QueueClock(gauges)
        context = Context(options, find_limits(), gauges, queue, program, tree, journal, parent)
        self._context = context
        self.timers = context.timers
        self._journal = journal
        self._warmup = warmup
        self._only_sensors = only_sensors
        self._late_sensors = late_sensors
        self._code = code or (lambda: program.marked if program else ())
        self._levels: Levels | None = None
        self._on_open = on_open
        self._on_stop = on_stop
        self._on_cancel = on_cancel
        self.executions = ExecutionLog(context)
        self._collectors: list[Collector] = [self.executions]
        self._threads: list[threading.Thread] = []
        self._runs: list[Run] | None = [] if repeats else None
        self._parts: list[Measurements] = []
        self._started_at = ""
        self._ram_mark_was_reset = False
        self._window: Window | None = None
        self._recording: Recording | None = None
        self._pid = os.getpid()
        self._task: Task | None = None
        self._ready = Flag()
        self._block: Callable[[], object] | None = None

    # These methods run on the user's thread.

    def run(self, work: Callable[[], object]) -> None:
        """Measure `work`. Wherever an interrupt comes, the run ends and the interrupt is raised."""
        __tracebackhide__ = True
        try:
            try:
                self.start()
                work()
            except BaseException as error:
                self.stop(error)
                raise
            self.stop()
        except KeyboardInterrupt as interrupt:
            self.stop(interrupt)  # It may have come just as `stop` was called.
            raise

    def start(self) -> None:
        """Open the measured window. Raises `OptionError` if a collector refuses the options."""
        __tracebackhide__ = True
        try:
            undo.unwind_this_thread()
            with self.guard("Waiting for earlier GPU work"):
                torch_cuda.synchronize()
            self._task = Task("session", self._serve, hidden=bool(self._context.parent))
            try:
                self._task.start()
            except RuntimeError:  # Then `stop` does the rest of that thread's work here too.
                self._ready.set()
                self._data.note("fault", "No thread could be started, so nothing was sampled.")
                self._open()
            self._ready.wait()
            if self._context.stopping.is_set():
                self._task.finish()  # This raises the refusal.
            window = self._window = Window(self._context.gauges)
            self._tell_each(lambda collector: collector.start(window.start))
            self._context.started.set()
        except BaseException:
            self._context.timers.end(_CANCEL)
            self._wait()
            raise

    def end_with_block(self, manager: object) -> None:
        """End the run with the `with` block of `manager`, even if an interrupt skips its exit."""
        self._block = when_block_ends(manager, self._context.timers.end)

    def time_run(self, work: Callable[[], object]) -> Run:
        """Time one repeat of a benchmark, with the GPU work that it queued."""
        __tracebackhide__ = True
        assert self._window
        assert self._runs is not None
        cpu_s = overhead.users_cpu_s()
        start = Clock.now()
        work()
        torch_cuda.synchronize()
        duration_s = Clock.now() - start
        cpu_s = max(overhead.users_cpu_s() - cpu_s, 0.0)
        before = self._levels or self._window.peaks.levels
        levels = self._levels = self._context.gauges.read_all()
        run = Run(start - self._window.start, duration_s, cpu_s, kept_between(before, levels))
        self._runs.append(run)
        consumer.post(self._context.prompts.clear)  # A repeat is meant to have the same prompts.
        self._context.mark_edge()
        return run

    def stop(self, error: BaseException | None = None) -> None:
        """Close the window, and wait for `on_stop`. `error` is what ended the user's code.

        It is safe to call again. If two interrupts end the wait, the run still ends by itself.
        """
        __tracebackhide__ = True
        if self.is_inherited:
            return
        try:
            headroom.release_if_short()
            self._close_window(error)
            self._wait()
        except BaseException:  # An interrupt, or no memory for reading the window's end.
            self._context.timers.end(_INTERRUPTED)
            self._wait()
            raise
        faults.raise_if_strict()

    def _close_window(self, error: BaseException | None) -> None:
        context = self._context
        if not (self._window and self.is_running):
            self._context.timers.end(_CANCEL)
            return
        if context.program:
            context.program.leave()
        status = exit_status(error)
        if status != "interrupted":
            with self.guard("Waiting for the GPU to finish"):
                torch_cuda.synchronize()
        wall_s, counters = self._window.so_far()
        with self.guard("Describing the machine"):
            self._data.environment = {"torch_threads": torch_threads()}
        name = type(error).__name__ if status == "error" else None
        ending = Ending(wall_s, counters, status, name, self._window.kept())
        with self.guard("Finding what holds the memory"):
            if error is not None and is_out_of_memory(error):
                ending.failed_allocation = failed_allocation(error)
                ending.failure = Failure(error, self._code())
        context.timers.end(ending)

    def _wait(self) -> None:
        __tracebackhide__ = True
        if self._task:
            self._task.finish()
        undo.unwind_this_thread()

    # Any thread may use these.

    @property
    def is_running(self) -> bool:
        context = self._context
        return context.started.is_set() and not (context.stopping.is_set() or self.is_inherited)

    @property
    def origin(self) -> float:
        """The moment at which the window opened, on `Clock.now`."""
        assert self._window
        return self._window.start

    def end_soon(self) -> None:
        """Have the session's thread close the window. Unlike `stop`, this waits for nothing."""
        self.timers.end(_INTERRUPTED)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child of the process that it measures."""
        return os.getpid() != self._pid

    def inherited_recording(self) -> Recording:
        """Return what a forked child can say of its parent's run, which is only its length."""
        wall_s = Clock.now() - self._window.start if self._window else 0.0
        recording = self._assemble([], wall_s, Counters())
        recording.note("forked", "The profiler was stopped in a forked child, so nothing is known.")
        return recording

    @property
    def was_abandoned(self) -> bool:
        """Whether its `with` block has ended, so that it is ending by itself if it has to."""
        return self._block is not None and self._block() is None

    def guard(self, action: str) -> faults.guard:
        """Turn a fault in the block into a note on this run."""
        return faults.guard(action, (self._recording or self._data).note)

    def _tell_each(self, call: Callable[[Collector], object]) -> None:
        for collector in self._collectors:
            try:
                call(collector)
            except Exception as error:
                self._data.note("fault", faults.report(collector.title, error))

    # The rest runs on threads of ours.

    def run_periodically(self, name: str, first_s: float, task: Callable[[], float]) -> None:
        """Run `task` on a thread of its own, from `on_open` on. It returns its next delay."""

        def attempt() -> float:
            with self.guard(f"The {name} thread"):
                return task()
            return AFTER_FAULT_S

        def repeat() -> None:
            overhead.run_periodically(self._context.stopping, 0, attempt)

        def start() -> float:
            with self.guard(f"The {name} thread"):
                self._threads.append(start_thread(name, repeat))
            return NEVER

        self._context.timers.add(first_s, start)  # So a short run starts no thread.

    def snapshot(self) -> Snapshot:
        """Return the run so far."""
        if self._recording:
            return Snapshot(self._recording)
        parts: list[tuple[Measurements, Measurements]] = []
        wall_s, counters = self._window.so_far() if self._window else (0.0, Counters())
        with consumer.up_to_date():
            self._catch_up()
            self._tell_each(lambda collector: parts.append(collector.snapshot()))
            recording = self._assemble([finished for finished, _ in parts], wall_s, counters)
            return Snapshot(recording, Measurements.combine(unfinished for _, unfinished in parts))

    def _catch_up(self) -> float:
        with consumer.up_to_date():
            self._tell_each(lambda collector: collector.catch_up())
        return _CATCH_UP_S

    def _serve(self) -> None:
        """Take the run from its start to its end. This is the session's thread."""
        try:
            ending = self._measure()
        finally:
            self._release()
            self._ready.set()
            if not self._parts:
                self._on_cancel()
        if ending:
            recording = self._assemble(self._parts, ending.wall_s, ending.counters)
            ending.add_to(recording)
            self._recording = recording
            self._on_stop(recording)
        overhead.charge_thread()

    def _measure(self) -> Ending | None:
        """Open, sample and stop the collectors. Return how the run ended, unless it never began."""
        context = self._context
        if not self._ready.is_set():
            self._open()
            overhead.charge_thread()
            self._ready.set()
        ending = context.timers.run(context.started, self._data.note)
        context.stopping.set()
        if ending is _CANCEL or not (self._window and context.started.is_set()):
            return None
        if not isinstance(ending, Ending):  # An interrupt kept the user's thread from reading it.
            ending = Ending(*self._window.so_far())
        self._parts = self._stop_collectors(self._window, ending.wall_s)
        return ending

    def _open(self) -> None:
        context = self._context
        undo.unwind()
        headroom.reserve()
        context.gauges.open(context.changes, keeps_files_open=not context.parent)
        context.timers.add(_CATCH_UP_S, self._catch_up)
        if not self._only_sensors:
            kinds = [EventRecorder, EngineHooks] if context.parent else COLLECTORS
            self._collectors += [kind(context) for kind in kinds]
        if self._late_sensors:
            context.timers.add(_LATE_SENSORS_S, self._start_sensors)
        elif not context.parent:
            self._collectors += samplers_for(context)
        self._open_each(self._collectors)
        self._on_open(self)
        self._finish_opening()

    def _start_sensors(self) -> float:
        assert self._window
        samplers = samplers_for(self._context)
        self._open_each(samplers)
        for sampler in samplers:
            sampler.start(self._window.start)
            sampler.prepare()
        self._collectors += samplers
        return NEVER

    def _open_each(self, collectors: list[Collector]) -> None:
        for collector in collectors:
            try:
                collector.open()
            except OptionError:
                raise
            except Exception as error:
                self._data.note("fault", faults.report(collector.title, error))

    def _finish_opening(self) -> None:
        context = self._context
        self._started_at = timestamp()
        if self._journal:
            self.run_periodically("journal", self._journal.due_in_s(), self._journal.write)
            self._journal.add_part(self.snapshot, warmup=self._warmup)
        self._ram_mark_was_reset = context.options.reset_peaks and context.gauges.reset()
        self._tell_each(lambda collector: collector.prepare())

    def _stop_collectors(self, window: Window, wall_s: float) -> list[Measurements]:
        self._join_threads()
        with self.guard("Choosing a GPU"):
            torch_cuda.select_used_device()
        gathered = {collector: collector.data for collector in self._collectors}
        with consumer.up_to_date():
            self._catch_up()
            self._tell_each(lambda each: gathered.update({each: each.stop(wall_s)}))
            was_reset = self._ram_mark_was_reset
            notes = notes_on_peaks(self._context, window.peaks, ram_mark_was_reset=was_reset)
            self._data.add_notes(notes)
        return list(gathered.values())

    def _assemble(self, parts: list[Measurements], wall_s: float, counters: Counters) -> Recording:
        parts = [*parts, self._data]
        return assemble(
            self._context, parts, wall_s, counters, started_at=self._started_at, runs=self._runs
        )

    def _join_threads(self) -> None:
        while self._threads:
            self._threads.pop().join(_JOIN_TIMEOUT_S)

    def _release(self) -> None:
        """End every thread, and undo every change to the process."""
        self._context.stopping.set()
        self._join_threads()
        self._tell_each(lambda collector: collector.close())
        self._context.changes.undo()
        consumer.drain()
