"""The search of `tune`: try each family of remedies, refine them, and confirm the winner."""

import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from llmprof_magic.analysis.compare import noise
from llmprof_magic.bench.models.grid import pooled, row_of
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.names import UNCHANGED
from llmprof_magic.bench.models.process import JobEvent, Measured, failed, run_job
from llmprof_magic.bench.models.scores import NOT_SCORED, Scores
from llmprof_magic.bench.models.variants import Variant
from llmprof_magic.bench.scheduler import rounds
from llmprof_magic.bench.tuning.memory import tensor_bytes
from llmprof_magic.bench.tuning.options import TuneOptions, baseline_job
from llmprof_magic.bench.tuning.remedies import AFTER_COMPILING, remedies
from llmprof_magic.bench.tuning.standings import Standings
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.comparison import ComparisonData, Quality, Row
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import listed, show
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.workers.parent import Worker

__all__ = ["Search", "TuneOptions"]

_MAX_PAIRS = 5  # Of processes that measure the baseline and the winner again.
# Shares of the time budget:
_CONFIRMING_SHARE = 0.33  # The most that is reserved for measuring the winner again.
_OVERRUN_SHARE = 0.05  # How far that second measurement may exceed the budget.
_SCORING_SHARE = 0.1  # How far a process may pass its deadline, to score a row that it measured.
_SPARE_SHARE = 0.5  # Of the time to spare, the most that goes to scoring a row that cannot win.
_ENDING_S = 0.5  # The time that it takes to notice a deadline, and to end the process.
_MIN_COMPILING_S = 40  # Compiling is tried only with this much time to spare.
_PATIENCE = 2  # A remedy may always take this many times as long as the leader's process did.
_BEHIND = "a row that is behind the best so far is scored only if there is time to spare."
_SPEED_GOALS = (
    "output_tokens_per_s",
    "run_wall_s",
    "latency_s",
    "tpot_s",
    "cost_per_million_tokens",
)


class _Candidate(NamedTuple):
    job: Job
    row: Row
    process_s: float
    """How long its process took to give the row."""
    changes: Mapping[str, str]
    """The names of its remedies, by the field of the variant that each one sets."""


class _Remedy(NamedTuple):
    name: str
    settings: dict[str, Any]


class Search:
    """One search. The constructor checks the options.

    `budget_name` is what the user knows `budget_s` as, for the advice to increase it.
    """

    def __init__(
        self,
        model: object,
        given: Mapping[str, Any],
        budget_name: str = "budget_s",
        scores: Scores | None = None,
    ) -> None:
        self._first, notes = baseline_job(model, given)
        self._options = TuneOptions.pick(given)
        self._budget_name = budget_name
        self._scores = scores or Scores()
        self._standings = Standings(self._first, self._options, self._scores)
        self._standings.notes += notes
        self._untried: list[str] = []
        self.worker = Worker()

    def run(self, progress: Progress, on_row: Callable[[], None] = lambda: None) -> None:
        self._progress = progress
        self._on_row = on_row
        self._end = Clock.monotonic() + self._options.budget_s
        for job in self._scores.begin([self._first]):
            self._score(job)
        baseline = self._try(self._first, self._end)
        if not (self._standings.has_baseline and (quality := baseline.row.quality)):
            return
        # A remedy needs a reference. If the baseline is broken, another dtype may give one.
        if self._scores.has_reference(self._first) or not quality.is_reference:
            leader = self._combine(baseline)
            if leader is not baseline:
                self._confirm(baseline, leader)
        elif not self.worker.cancelled:
            message = "No remedy was tried, since the model's quality could not be measured."
            if quality.failure == NOT_SCORED:
                message = f"There was no time to try any remedy. Increase {self._budget_name}."
            self._note("remedies_untried", message)

    def _combine(self, baseline: _Candidate) -> _Candidate:
        """Try one remedy of each family and then the others, each on top of the best so far."""
        for_memory = self._options.goal.endswith("_bytes")
        families = remedies(self._first, baseline.row.recording, for_memory=for_memory)
        queues = [[_Remedy(*each) for each in family.items()] for family in families if family]
        leader = baseline
        for number, queue in enumerate(queues):
            later = [each[0] for each in queues[number + 1 :]]
            # Keep time for only one confirming pair, as an untried family may gain more.
            pairs = int(leader is not baseline)
            leader = self._apply(queue.pop(0), baseline, leader, later, pairs=pairs)
            # If the baseline is broken, go on until a remedy of this family mends it.
            while queue and not self._standings.keeps_quality(leader.row.label):
                leader = self._apply(queue.pop(0), baseline, leader, later, pairs=pairs)
        refinements = [remedy for queue in queues for remedy in queue]
        if leader.job.variant.compile:
            # A row's label ends in the remedy that it added.
            sound = filter(self._standings.keeps_quality, self._standings.rows)
            harmless = {label.split(" + ")[-1] for label in sound}
            refinements += [
                _Remedy(name, settings)
                for name, settings in AFTER_COMPILING.items()
                if name in harmless
            ]
        for remedy in refinements:
            leader = self._apply(remedy, baseline, leader, [], pairs=noise.MIN_SAMPLES)
        if self._untried and not self.worker.cancelled:
            names = listed(self._untried)
            message = f"There was no time to try {names}. Increase {self._budget_name}."
            self._note("remedies_untried", message)
        return leader

    def _apply(
        self,
        remedy: _Remedy,
        baseline: _Candidate,
        leader: _Candidate,
        later: list[_Remedy],
        *,
        pairs: int,
    ) -> _Candidate:
        """Try a remedy, and return the leader after it.

        Time is left for the `later` remedies, and for `pairs` pairs of confirming processes.
        """

        def needed_s(variant: Variant) -> float:
            # A compiled leader's own time is mostly that of compiling.
            plain_s = (baseline if leader.job.variant.compile else leader).process_s
            if not variant.compile:
                return plain_s
            return max(plain_s + _MIN_COMPILING_S, leader.process_s)

        pairs_s = pairs * (baseline.process_s + leader.process_s)
        deadline = self._end - min(pairs_s, _CONFIRMING_SHARE * self._options.budget_s)
        now = Clock.monotonic()
        variant = leader.job.variant.replace(**remedy.settings)
        changes = {**leader.changes, **dict.fromkeys(remedy.settings, remedy.name)}
        if variant.compile and variant.draft:  # A draft cannot use the static cache of compiling.
            variant = variant.replace(draft=None)
            del changes["draft"]
        if leader.job.variant.compile and now + needed_s(variant) > deadline:
            variant = variant.replace(compile=None)  # It may still gain more than compiling did.
            del changes["compile"]
        label = " + ".join(dict.fromkeys(changes.values()))
        if label in self._standings.rows:
            return leader
        if self.worker.cancelled or now + needed_s(variant) > deadline:
            self._untried.append(remedy.name)
            return leader
        if self._is_ruled_out(label, variant, baseline, leader):
            return leader
        # One slow remedy must not use up the time of those that have not had a turn.
        turn_ends = deadline - sum(needed_s(Variant(**each.settings)) for each in later)
        deadline = min(deadline, max(turn_ends, now + _PATIENCE * needed_s(variant)))
        only_compiles = "compile" in remedy.settings and variant.draft == leader.job.variant.draft
        times_compiling = only_compiles and self._options.goal in _SPEED_GOALS
        job = replace(self._first, variant=variant, name=label, times_compiling=times_compiling)
        candidate = self._try(job, deadline, turn_ends)
        while not self.worker.cancelled and (outdated := self._scores.next_outdated()):
            self._score(outdated)
        if label not in self._standings.rows or not self._standings.takes_the_lead(label):
            return leader
        self._standings.leader = label
        return candidate._replace(changes=changes)

    def _is_ruled_out(
        self, label: str, variant: Variant, baseline: _Candidate, leader: _Candidate
    ) -> bool:
        """Return whether a variant is over the memory limit, and no smaller than the leader."""
        limit, recording = self._options.memory_limit_bytes, baseline.row.recording
        if limit is None or (needed := tensor_bytes(recording, variant) or 0) <= limit:
            return False
        if needed < (tensor_bytes(recording, leader.job.variant) or math.inf):
            return False
        message = (
            f"{label} was not tried: in a dry run its tensors take {show('_bytes', needed)}, "
            f"and the limit is {show('_bytes', limit)}."
        )
        self._note("over_memory_limit", message)
        return True

    def _confirm(self, *candidates: _Candidate) -> None:
        """Measure the baseline and the leader again, since the best of many is partly chance."""
        parts: dict[str, list[Row]] = {each.row.label: [] for each in candidates}
        key = uuid.uuid4().hex
        pair_s = 0.0
        end = self._end + _OVERRUN_SHARE * self._options.budget_s - _ENDING_S
        for number, order in rounds(candidates):
            start = Clock.monotonic()
            if number == _MAX_PAIRS or start + pair_s >= end:
                return
            for each in order:
                job = replace(each.job, scored=False)
                row, _ = self._measure(job, end, text=f"confirming, round {number + 1}: ")
                if row is None:
                    return
                parts[row.label].append(row)
            for first in (each.row for each in candidates):
                # Keep the first set-up time, since later processes find compiled code on disk.
                again = pooled(parts[first.label], key)
                self._standings.rows[first.label] = replace(
                    again, quality=first.quality, setup_s=first.setup_s
                )
            self._standings.confirming_pairs += 1
            pair_s = Clock.monotonic() - start
            self._on_row()
            if self._standings.is_settled:
                return

    def _try(self, job: Job, deadline: float, turn_ends: float = math.inf) -> _Candidate:
        """Measure a job and add its row, which is a failed one if it missed the deadline."""
        row, process_s = self._measure(job, deadline, turn_ends)
        cause = f"It ran out of time. Increase {self._budget_name} to try it."
        row = row or row_of(job, failed(job.batch_sizes[0], cause), job.name)
        if not self.worker.cancelled or row.recording.started_at:
            self._standings.rows[row.label] = row
            self._on_row()
        return _Candidate(job, row, process_s, {})

    def _measure(
        self, job: Job, deadline: float, turn_ends: float = math.inf, text: str = ""
    ) -> tuple[Row | None, float]:
        """Run one process, and kill it at the deadline. Return its row, and how long that took.

        A row that is behind the leader is scored only if that ends well before `turn_ends`.
        """
        start = Clock.monotonic()
        row: Row | None = None
        process_s = 0.0

        def handle(event: JobEvent) -> None:
            nonlocal row, process_s
            if isinstance(event, Update):
                self._report(f"{text}{job.name}, {event.text}")
            elif isinstance(event, Measured):
                now = Clock.monotonic()
                process_s = now - start
                row = row_of(job, event, job.name)
                row.quality = self._scores.quality_of(job)
                left_s = min(deadline + _SCORING_SHARE * self._options.budget_s, self._end) - now
                if job.scored and not job.times_compiling and self._standings.is_behind(row):
                    left_s = min(left_s, (turn_ends - now) * _SPARE_SHARE)
                    if left_s < process_s:  # Scoring takes about as long as measuring did.
                        row.quality, left_s = Quality(failure=_BEHIND), 0
                self.worker.time_out_in(left_s)
            elif job.scored:
                self._scores.keep(job, event)
                if row:
                    row.quality = self._scores.quality_of(job)
                if event.gain_of_compiling:
                    self._standings.gains_of_compiling[job.name] = event.gain_of_compiling

        self._report(f"{text}{job.name}, loading")
        self.worker.time_out_in(deadline - start)
        run_job(self.worker, self._scores.with_reference(job), handle)
        return row, process_s

    def _score(self, job: Job) -> None:
        """Load a job's model only to score it."""
        self._report(f"{job.name}, quality")
        self.worker.time_out_in(self._end - Clock.monotonic())
        self._scores.measure(self.worker, job)

    def _report(self, text: str) -> None:
        left_s = max(self._end - Clock.monotonic(), 0)
        leader = self._standings.leader
        best = "" if leader == UNCHANGED else f" · best so far: {leader}"
        self._progress.update(Update(text + best, 1 - left_s / self._options.budget_s, left_s))

    def _note(self, code: str, message: str) -> None:
        self._standings.notes.append(Note(code, message))

    def data(self) -> ComparisonData:
        """Return the rows so far, and the best of them."""
        return self._standings.data()
