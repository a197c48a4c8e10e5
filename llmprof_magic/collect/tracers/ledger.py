"""Sharing out a run's time, memory and GPU work among its lines and functions."""

from __future__ import annotations

import bisect
import functools
import math
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from llmprof_magic.collect.gauges.peaks import Peaks
from llmprof_magic.collect.stacks.threads import Activity
from llmprof_magic.collect.stacks.tree import CallTree
from llmprof_magic.collect.tracers.blame import Gap, Sighting, is_only_around, owner_of
from llmprof_magic.collect.tracers.time_log import Piece, TimeLog, growth, torch_growth
from llmprof_magic.data.functions import Path, Stay, common_path
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.lines import Visit
from llmprof_magic.data.units import MIB

_SHORTEST_BACKLOG_S = 0.0002  # An idle GPU may take this long to reach an event.
_MAX_SIGHTINGS = 16  # Between two marks. More are replaced by the place that holds them all.


class Reading(NamedTuple):
    """What is read at a marker or a sample."""

    clock: float
    cpu_s: float
    peaks: Peaks | None


class _Share(NamedTuple):
    """An interval that goes to one path."""

    path: Path
    statement: int
    start_s: float
    duration_s: float
    process_cpu_s: float = 0.0
    thread_cpu_s: float | None = 0.0


@dataclass
class _Account:
    """What happened between two readings of memory."""

    gap: Gap
    shares: list[_Share] = field(default_factory=list)
    memory: Counters | None = None
    sampled: Peaks | None = None
    """What `memory` was filled from, if it ended at a sample and not at a marker or an edge."""
    ends_falling: bool = False
    """Whether RAM may have been past its peak at the second reading."""


def line_of(path: Path, statement: int) -> int:
    """Return the innermost line of the program that a path is running."""
    return next((each.statement for each in reversed(path) if each.statement), statement)


class Ledger:
    """The consumer owns it. With no `tree` it keeps only lines."""

    def __init__(self, tree: CallTree | None, loops: set[int], origin: float) -> None:
        self._tree = tree
        self._origin = origin
        self._inexact = set(loops)
        self._exact: set[int] = set()
        self.visits = TimeLog(self._visit_of)
        self.stays = TimeLog(lambda p: Stay(p.place, p.start_s, p.duration_s, p.counters, p.pooled))
        self._clock = origin
        self._cpu_s: float | None = None
        self._peaks: Peaks | None = None
        self._open = _Account(Gap([]))
        self._undecided: _Account | None = None
        self._earlier_gap: Gap | None = None
        self._queued: dict[float, Gap] = {}
        """By the time of a mark in the GPU's queue, what was seen since the mark before."""
        self._since_mark: list[Sighting] = []
        self._markers: list[float] = []

    def _visit_of(self, piece: Piece) -> Visit:
        exact = piece.place in self._exact and piece.place not in self._inexact
        return Visit(
            piece.place, piece.start_s, piece.duration_s, exact, piece.counters, piece.pooled
        )

    def share_time(
        self, reading: Reading, statement: int, parts: list[tuple[list[Activity], float]]
    ) -> None:
        """Give out the time since the last call. Each part is activities, and when they ended."""
        whole_s = max(reading.clock - self._clock, 0.0)
        cpu_s = 0.0 if self._cpu_s is None else max(reading.cpu_s - self._cpu_s, 0.0)
        for activities, until in parts:
            part_s = max(until - self._clock, 0.0)
            each_s = part_s / (len(activities) or 1)
            each_cpu_s = cpu_s * (each_s / whole_s if whole_s else 1 / len(parts))
            for number, (path, working) in enumerate(activities):
                start_s = self._clock + number * each_s - self._origin
                own_cpu_s = None if working is None else working * each_s
                self._open.shares.append(
                    _Share(path, statement, start_s, each_s, each_cpu_s, own_cpu_s)
                )
            self._clock += part_s
        self._cpu_s = reading.cpu_s

    def see(
        self,
        sighting: Sighting,
        reading: Reading | None,
        *,
        working: bool,
        marked: bool = False,
        then: Sighting | None = None,
    ) -> None:
        """Note where the code was. `marked` says that a mark went into the GPU's queue.

        `then` is where it went at that very moment, if that is known.
        """
        if len(later := self._since_mark[1:]) >= _MAX_SIGHTINGS:
            common = functools.reduce(common_path, (each.path for each in later))
            self._since_mark[1:] = [Sighting(common, sighting.statement)]
        self._since_mark.append(sighting)
        if reading and marked:
            self._queued[reading.clock] = Gap(self._since_mark)
            self._since_mark = [then or sighting]
        elif then:
            self._since_mark.append(then)
        gap = self._open.gap
        gap.sightings.append(sighting)
        gap.is_instant &= not working
        if reading is None or reading.peaks is None:
            return
        if (before := self._undecided) and before.memory and before.sampled:
            # That sample may have caught memory on its way back. This reading shows if it lasted.
            unseen = before.sampled.fill(Counters()).ram_unseen_bytes
            if unseen and not before.memory.ram_unseen_bytes:
                before.memory.ram_unseen_bytes, before.ends_falling = unseen, True
        if self._peaks:
            self._open.sampled = self._peaks if sighting.instruction else None
            memory = self._open.memory = self._peaks.fill(Counters())
            gap.gained = growth(memory) > MIB
            gap.is_instant |= torch_growth(memory) > MIB
        self._peaks = reading.peaks
        self._close_account([then or sighting])

    def begin_statement(self, sighting: Sighting, reading: Reading) -> None:
        """Start afresh at a marker. Call `see` first, for the end of the statement before."""
        self.settle()
        self._markers.append(reading.clock)
        self._peaks = reading.peaks
        self._open = _Account(Gap([sighting]))
        self._since_mark = [sighting]
        if sighting.statement:
            self._exact.add(sighting.statement)
            start_s = self._clock - self._origin
            self.visits.add(Piece(sighting.statement, start_s, 0.0, Counters(0.0)))

    def settle(self) -> None:
        """Book all that is still undecided."""
        self._close_account([])
        self._close_account([])
        self.visits.end_piece()

    def _close_account(self, next_sightings: list[Sighting]) -> None:
        """Who took the memory depends on what comes next, so each account waits for one more."""
        decided, self._undecided = self._undecided, self._open
        self._open = _Account(Gap(next_sightings))
        if decided:
            self._book(decided, self._undecided.gap)
            self._earlier_gap = decided.gap

    def _book(self, account: _Account, later: Gap) -> None:
        shares, place = list(account.shares), None
        if account.memory:
            owner = owner_of(account.gap, self._earlier_gap, later)
            place = next((n for n, share in enumerate(shares) if share.path == owner), None)
            if place is None:
                place, latest = min(len(shares), 1), self.stays.latest or self.visits.latest
                at_s = shares[0].start_s + shares[0].duration_s if shares else None
                at_s = at_s or (latest.end_s if latest else 0.0)
                shares.insert(place, _Share(owner, account.gap.sightings[0].statement, at_s, 0.0))
        for number, share in enumerate(shares):
            counters = account.memory if account.memory and number == place else Counters()
            for log, key, cpu_s in self._places(share):
                own = copy(counters)
                own.cpu_s = cpu_s
                piece = Piece(key, share.start_s, share.duration_s, own)
                piece.ends_falling = account.ends_falling
                log.add(piece)

    def _places(
        self, share: _Share
    ) -> list[tuple[TimeLog[Visit] | TimeLog[Stay], int, float | None]]:
        places: list[tuple[TimeLog[Visit] | TimeLog[Stay], int, float | None]] = []
        if share.statement:
            line = line_of(share.path, share.statement)
            if line != share.statement:
                self._inexact |= {line, share.statement}
            places.append((self.visits, line, share.process_cpu_s))
        if self._tree and (node := self._tree.index_of(share.path)) is not None:
            places.append((self.stays, node, share.thread_cpu_s))
        return places

    def finish(
        self, end_s: float, reached: dict[float, float], own_work: list[tuple[float, float]]
    ) -> tuple[list[Visit], list[Stay]]:
        """Return everything. `reached` says when the GPUs got to each mark in their queues."""
        self.settle()
        overriding: dict[object, list[Piece]] = {self.visits: [], self.stays: []}
        for share in self._backlogs(reached):
            for log, key, _ in self._places(share):
                overriding[log].append(Piece(key, share.start_s, share.duration_s, Counters(0.0)))
        left_out = [(start - self._origin, end - start) for start, end in sorted(own_work)]
        return (
            self.visits.finish(end_s, overriding[self.visits], left_out),
            self.stays.finish(end_s, overriding[self.stays], left_out),
        )

    def _backlogs(self, reached: dict[float, float]) -> list[_Share]:
        """Return the intervals in which a GPU ran work that the host had already left behind."""
        marks = sorted(self._queued.keys() & reached.keys())
        gaps, intervals, done = [self._queued[mark] for mark in marks], [], self._origin
        for mark, gap in zip(marks, gaps, strict=True):
            start, done = max(mark, done), max(reached[mark], done)
            gap.gained = done - start > _SHORTEST_BACKLOG_S
            intervals.append((start - self._origin, done - self._origin))
        neighbours = zip([None, *gaps], gaps, [*gaps[1:], None], intervals, strict=False)
        shares = []
        for mark, (earlier, gap, later, (start_s, end_s)) in zip(marks, neighbours, strict=True):
            if not gap.gained:
                continue
            owner, seen = owner_of(gap, earlier, later), gap.sightings[-1]
            if seen.instruction and is_only_around(owner, gap):
                # No sample saw who queued it. The code that waits keeps it, within the statement.
                place = bisect.bisect(self._markers, mark)
                ended = self._markers[place] if place < len(self._markers) else math.inf
                start_s = max(start_s, ended - self._origin)
            if end_s > start_s:
                shares.append(_Share(owner, gap.sightings[0].statement, start_s, end_s - start_s))
        return shares
