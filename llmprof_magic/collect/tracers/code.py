"""Timing lines and functions: exactly between markers, and by sampling stacks in between."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType
from typing import Literal

from llmprof_magic.collect import consumer
from llmprof_magic.collect.collector import Collector, Context
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.gauges.peaks import Peaks
from llmprof_magic.collect.gauges.queue_clock import QueueClock
from llmprof_magic.collect.program import NO_LINE, Program
from llmprof_magic.collect.stacks.tally import Shares
from llmprof_magic.collect.stacks.threads import Activity, Instruction, Moment, View, holder_among
from llmprof_magic.collect.stacks.tree import MAX_NODES, Caller
from llmprof_magic.collect.tracers.blame import Sighting
from llmprof_magic.collect.tracers.ledger import Ledger, Reading
from llmprof_magic.collect.tracers.stack_sampler import Sample, StackSampler
from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.frames import Stack
from llmprof_magic.data.functions import common_path
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.lines import Visit
from llmprof_magic.data.recording import Measurements
from llmprof_magic.data.units import MIB

MAX_MARKERS = 5000
_MAX_GPU_MARKS = 20_000  # Besides those of markers. Each is an event, which is kept until the end.
# When a statement under this length is repeated, memory is not read: it would show in its time.
_BRIEF_S = 0.01
_READ_MEMORY_EVERY_S = 0.02
_READ_IN_A_MODEL_EVERY_S = 0.3
# A line is also sampled if an earlier peak would hide this much of its memory from the counters.
_HIDDEN_BYTES = 16 * MIB

Edge = Literal["start", "end"]

_running: list[CodeTracer] = []


def at_edge_of_model(function: CodeType | None, edge: Edge) -> None:
    """Say that a model's `function` is about to be called on this thread, or has just returned.

    No sample may fall in a call that only queues work for a GPU, or in the moment when it takes
    its memory.
    """
    for tracer in list(_running):
        tracer.on_edge(function, edge)


class CodeTracer(Collector):
    """Listens to a program's markers and to the stack sampler, and keeps lines and functions."""

    title = "Timing lines and functions"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._program = context.program
        self._has_tree = context.options.functions
        self._sampler = StackSampler(context, self._on_sample, self.note)
        self._queue = QueueClock(context.gauges)  # Not the spans', whose marks would come between.
        # Markers and samples use these only to choose which readings to take.
        self._marked = (NO_LINE, math.nan)
        """The line and the time of the latest marker."""
        self._brief = {NO_LINE}
        self._is_limited = False
        self._memory_read_at = -math.inf
        self._model_began = -math.inf
        self._model_was_brief = False
        self._gpu_marks = 0
        # The consumer owns the rest.
        self._statement = NO_LINE
        self._sample: list[Activity] | None = None
        """What the latest sample saw, unless a marker has come since."""
        self._shares: Shares = []
        self._edges: deque[float] = deque(maxlen=2)
        """When the latest calls of models began or ended."""
        self._last_seen: dict[int, list[Activity]] = {}
        """For each sampled statement, what its latest sample saw."""
        self._read_last: Reading | None = None

    def open(self) -> None:
        if self._program or self._has_tree:
            self._sampler.open()
        if self._has_tree:
            self._sampler.start()  # Later, the code could hold the GIL and keep it from starting.
            self.context.changes.append_to(_running, self)

    def start(self, origin: float) -> None:
        super().start(origin)
        tree = self.context.tree if self._has_tree else None
        self._ledger = Ledger(tree, self._program.loops if self._program else set(), origin)
        if self._has_tree:
            self._sampler.want()
        if self._program:
            self._program.listen(self._on_marker, self.context.changes)
        elif self._has_tree:
            self._mark_block()

    def _mark_block(self) -> None:
        """A `with` block has no markers, so its start stands in for one."""
        reading = self._read()
        self.post(self._block_began, self.context.tree.caller(), reading)

    def _read(self, *, with_memory: bool = True) -> Reading:
        peaks = Peaks(self.context.gauges.read_all()) if with_memory else None
        return Reading(Clock.now(), overhead.users_cpu_s(), peaks)

    def _mark_gpus(self, reading: Reading) -> bool:
        is_marked = self._gpu_marks < _MAX_GPU_MARKS and self._queue.mark(reading.clock)
        self._gpu_marks += is_marked
        return is_marked

    # Each of these takes its readings, and posts a record.

    def _on_marker(self, line: int) -> None:
        __tracebackhide__ = True
        program, (ended, began) = self._program, self._marked
        assert program
        if ended == NO_LINE and program.markers_passed > MAX_MARKERS:
            self._is_limited = True
            return
        with faults.guard(self.title, self.note):
            with_memory = not {ended, line} <= self._brief
            if ended == NO_LINE or Clock.now() - began < _BRIEF_S:
                self._brief.add(ended)
            else:
                self._brief.discard(ended)
                with_memory = True
            if with_memory:
                self.context.mark_edge()
            reading = self._read(with_memory=with_memory)
            if holder := self._sampler.holder:  # Its sample will come too late for the statement.
                self.post(self._hold_ended, *holder, reading)
            self.post(self._statement_began, line, reading, self._queue.mark(reading.clock))
            self._marked = (line, reading.clock)
            self._sampler.since = reading.clock
            if not self._has_tree and line != NO_LINE:
                self._sampler.is_wanted = False
                if _needs_samples(program, line, reading.peaks):
                    self._sampler.want()

    def on_edge(self, function: CodeType | None, edge: Edge) -> None:
        with faults.guard(self.title, self.note), overhead.charged():
            self._sampler.model_call = (
                (threading.get_ident(), Clock.now()) if edge == "start" else None
            )
            if edge == "start":
                self._model_began = Clock.now()
            was_brief = self._model_was_brief
            if edge == "end":
                self._model_was_brief = Clock.now() - self._model_began < _BRIEF_S
            # Brief calls are left to the samples, unless a GPU may be doing their work.
            is_needed = self.context.gauges.cuda_devices or not was_brief
            if is_needed and self.context.started.is_set():
                caller, reading = self.context.tree.caller(function), self._read()
                self.post(self._edge_passed, caller, edge, reading, self._mark_gpus(reading))

    def _on_sample(self, sample: Sample) -> None:
        statement = self._program.statement if self._program else NO_LINE
        # Inside a model, its own edges have the exact figures.
        is_inside = bool(self._sampler.model_call) and sample.view.is_in_model
        every_s = _READ_IN_A_MODEL_EVERY_S if is_inside else _READ_MEMORY_EVERY_S
        is_due = sample.moment.gil_was_held or Clock.now() - self._memory_read_at >= every_s
        reading = self._read(with_memory=is_due or not self._has_tree)
        if reading.peaks:
            self._memory_read_at = reading.clock
        is_marked = not is_inside and self._mark_gpus(reading)
        self.post(self._sampled, statement, sample, reading, is_marked)

    # The consumer calls these.

    def _statement_began(self, line: int, reading: Reading, is_marked: bool) -> None:
        tree, ended = self.context.tree, self._statement
        self._end_stretch(reading)
        self._ledger.see(
            Sighting(tree.top_level(ended), ended), reading, marked=is_marked, working=True
        )
        self._ledger.begin_statement(Sighting(tree.top_level(line), line), reading)
        self._statement = line

    def _end_stretch(self, reading: Reading) -> None:
        """Give out the time since the last sample. With none, an earlier run's stands in."""
        statement, before = self._statement, self._read_last
        activities = self._sample or self._last_seen.get(statement, [])
        if statement and before and not activities:
            share = (reading.cpu_s - before.cpu_s) / (reading.clock - before.clock or 1.0)
            activities = [Activity(self.context.tree.top_level(statement), min(max(share, 0), 1))]
        parts = [(activities, reading.clock)]
        if before and self._shares:
            parts = _in_turn(self._shares, before.clock, reading.clock)
        self._ledger.share_time(reading, statement, parts)
        self._sample, self._shares, self._read_last = None, [], reading

    def _sampled(self, statement: int, sample: Sample, reading: Reading, is_marked: bool) -> None:
        due, at, view, moment, shares = sample
        activities, before, held = view.activities, self._read_last, moment.gil_was_held
        is_stale = before is not None and at < before.clock
        if is_stale or (statement != self._statement and not self._is_limited):
            return
        statement = self._statement
        if self._was_at_a_marker([*activities, *(each for each, _ in shares)]):
            return
        if self._program and not (statement or self._is_limited):
            activities, shares = [], []  # It is between two repeats.
        elif statement and not activities:
            activities = [Activity(self.context.tree.top_level(statement), None)]
        parts = [(activities, reading.clock)]
        previous = max(at - moment.interval_s, before.clock if before else self.origin)
        if shares:
            parts[:0] = _in_turn(shares, previous, due)
        if self._sample:
            parts.insert(0, (self._sample, previous if shares else self._change(previous, due)))
        self._ledger.share_time(reading, statement, parts)
        self._sample, self._read_last = activities, reading
        self._shares = shares if moment.changes_quickly and len(shares) > 1 else []
        if statement:
            self._last_seen[statement] = activities
        self.context.tree.waiters = view.waiters
        path = functools.reduce(common_path, [each.path for each in activities] or [()])
        if not view.is_alone:  # Another thread may have taken the memory.
            path = tuple(each._replace(statement=0) for each in path[:1])
        for each, _ in shares:  # Any of these may have taken the memory.
            self._ledger.see(Sighting(each.path, statement), None, working=each.working != 0)
        is_working = any(each.working != 0 for each in activities)
        sighting = Sighting(path, statement, view.instruction, held)
        self._ledger.see(sighting, reading, marked=is_marked, working=is_working)

    def _was_at_a_marker(self, activities: list[Activity]) -> bool:
        """Return whether a sample saw the statement before or after the one that it came in.

        A marker's record and a stack's copy are made on two threads, so either may be delayed.
        """
        program, statement = self._program, self._statement
        if not (program and statement) or program.skipped_markers:
            return False
        return not all(
            program.can_be_at(path[0].statement, statement, in_a_call=len(path) > 1)
            for path, _ in activities
            if path and path[0].statement
        )

    def _hold_ended(self, due: float, stack: Stack, reading: Reading) -> None:
        if path := self.context.tree.path_of(holder_among(stack)):
            view = View([Activity(path, 1.0)], Instruction((0, 0), None), {}, 1, True, True, True)
            moment = Moment(reading.clock - due, True, True, False)
            sample = Sample(due, reading.clock, view, moment, [])
            self._sampled(self._statement, sample, reading, False)

    def _change(self, earlier: float, later: float) -> float:
        """Return when the code most likely moved on, between two samples."""
        edges = [clock for clock in self._edges if earlier < clock < later]
        return edges[0] if len(edges) == 1 else (earlier + later) / 2

    def _block_began(self, caller: Caller, reading: Reading) -> None:
        path = self.context.tree.path_of_caller(caller)
        self._ledger.see(Sighting(path, NO_LINE), reading, working=True)
        self._last_seen[NO_LINE] = [Activity(path, None)]

    def _edge_passed(self, caller: Caller, edge: Edge, reading: Reading, is_marked: bool) -> None:
        path = self.context.tree.path_of_caller(caller)
        around = path[:-1] if path[1:] else path
        inside, outside = (Sighting(each, self._statement) for each in (path, around))
        before, after = (outside, inside) if edge == "start" else (inside, outside)
        self._ledger.see(before, reading, marked=is_marked, working=True, then=after)
        self._edges.append(reading.clock)

    def snapshot(self) -> tuple[Measurements, Measurements]:
        if not self.context.started.is_set():
            return super().snapshot()
        ledger, now_s = self._ledger, Clock.now() - self.origin
        unfinished = Measurements()
        if (piece := ledger.visits.latest) and self._statement:
            counters = replace(piece.counters, cpu_s=None)
            so_far = replace(piece, duration_s=now_s - piece.start_s, counters=counters)
            unfinished.visits = [ledger.visits.saved(so_far)]
        if piece := ledger.stays.latest:
            unfinished.stays = [
                ledger.stays.saved(replace(piece, counters=replace(piece.counters)))
            ]
        visits, stays = list(ledger.visits.items), list(ledger.stays.items)
        return replace(self._with_code(), visits=visits, stays=stays), unfinished

    def _with_code(self) -> Measurements:
        keeps_source = self._program and self.context.options.keep_text
        source = self._program.listing if self._program and keeps_source else []
        return replace(self.data, source=source, functions=list(self.context.tree.nodes))

    def stop(self, end_s: float) -> Measurements:
        if not (self._program or self._has_tree):
            return self.data
        self._sampler.join()
        # A block has no last marker, and an interrupt may have kept a program's from being posted.
        if self._statement != NO_LINE or not self._program or self._is_limited:
            self.post(self._ended, self._read())
        consumer.drain()
        reached = {}
        with faults.guard("Timing lines on the GPU", self.data.note):
            reached = self._queue.reached()
        own_work = self.context.own_work
        self.data.visits, self.data.stays = self._ledger.finish(end_s, reached, own_work)
        if self._program:
            self._add_unsampled(self._program, end_s)
        for code, message in self._limits():
            self.data.note(code, message)
        return self._with_code()

    def _ended(self, reading: Reading) -> None:
        seen = self._sample or self._last_seen.get(self._statement, [])
        path = tuple(each._replace(statement=0) for one in seen[:1] for each in one.path[:1])
        self._end_stretch(reading)
        self._ledger.see(Sighting(path, self._statement), reading, marked=False, working=True)

    def _limits(self) -> Iterator[tuple[str, str]]:
        if self._is_limited:
            yield "lines_limited", "The figures of the lines cover only the first runs."
        if self._program and self._program.skipped_markers:
            message = "Lines are not timed while a debugger steps, so earlier lines get that time."
            yield "lines_limited", message
        if self._sampler.was_often_late:
            message = (
                "The machine was too busy to sample on time, so short stretches of pure Python "
                "may read too low, and the waits between them too high."
            )
            yield "samples_late", message
        if self.context.tree.is_full:
            message = (
                f"The call tree is full at {MAX_NODES:,} nodes, so the time of further functions "
                "is given to their callers."
            )
            yield "functions_limited", message
        if self._gpu_marks >= _MAX_GPU_MARKS:
            message = (
                "This run was too long to trace all its GPU work. In its later part, that work is "
                "given to the code that waited for it, and not to the code that queued it."
            )
            yield "functions_limited", message

    def _add_unsampled(self, program: Program, end_s: float) -> None:
        """Add an empty visit for each statement that must have run but was never sampled."""
        known = {visit.line for visit in self.data.visits}
        for line in {visit.line for visit in self.data.visits if not visit.exact}:
            for earlier in program.implied_by(line):
                if earlier in known:
                    break
                known.add(earlier)
                self.data.visits.append(Visit(earlier, end_s, 0.0, False, Counters(0.0)))

    def close(self) -> None:
        self._sampler.join()


def _in_turn(shares: Shares, start: float, end: float) -> list[tuple[list[Activity], float]]:
    """Divide an interval among activities, in the order in which they were first seen."""
    ends = itertools.accumulate(share * (end - start) for _, share in shares)
    return [([each], start + until) for (each, _), until in zip(shares, ends, strict=True)]


def _needs_samples(program: Program, line: int, peaks: Peaks | None) -> bool:
    """Inside a loop or a function, and where an earlier peak hides this line's from a counter."""
    gaps = [mark - level for level, mark in peaks.levels.values()] if peaks else []
    hidden = max(gaps, default=0) > _HIDDEN_BYTES and len(program) > 1
    return line in program.sampled or hidden
