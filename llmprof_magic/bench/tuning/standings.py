"""The rows of a search so far, and which of them is in the lead."""

from llmprof_magic.analysis.compare import noise
from llmprof_magic.analysis.compare.comparison import ComparisonAnalysis
from llmprof_magic.analysis.compare.rows import RowAnalysis
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.names import UNCHANGED, title_of
from llmprof_magic.bench.models.scores import Scores
from llmprof_magic.bench.tuning.options import TuneOptions
from llmprof_magic.data.comparison import ComparisonData, Row, Tuning
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted

_SCREENING_CONFIDENCE = 0.8  # Lower than a verdict's, since the winner is measured again.


class Standings:
    """Judges the rows that a search measures. It starts no process, and reads no clock."""

    def __init__(self, baseline: Job, options: TuneOptions, scores: Scores) -> None:
        self._title = baseline.sampling.label or title_of([baseline.variables(0)])
        self._max_kl = baseline.options.max_kl
        self._goal = options.goal
        self._memory_limit_bytes = options.memory_limit_bytes
        self._scores = scores
        self.rows: dict[str, Row] = {}
        self.leader = UNCHANGED
        """The label of the best row so far."""
        self.gains_of_compiling: dict[str, float] = {}
        """By label, the speed-up over uncompiled runs that took turns in the same process."""
        self.confirming_pairs = 0
        """How many times the baseline and the leader have both been measured again."""
        self.notes: list[Note] = []

    def _analysis(self, *more: Row) -> ComparisonAnalysis:
        tuning = Tuning(None, self._memory_limit_bytes)
        rows = [self._scores.refreshed(row) for row in (*self.rows.values(), *more)]
        data = ComparisonData(rows, self._title, self._goal, self._max_kl, tuning)
        return ComparisonAnalysis(data)

    @property
    def has_baseline(self) -> bool:
        return bool(self._analysis().baseline)

    def keeps_quality(self, label: str) -> bool:
        analysis = self._analysis()
        return label in self.rows and analysis.keeps_quality(_entry(analysis, label))

    def takes_the_lead(self, label: str) -> bool:
        """Return whether a new row should replace the leader."""
        analysis = self._analysis()
        entry, leader = _entry(analysis, label), _entry(analysis, self.leader)
        if not analysis.keeps_quality(leader):
            return analysis.keeps_quality(entry)
        if analysis.is_too_large(leader):  # Any step towards the memory limit is an improvement.
            smaller = entry.beats(leader, analysis.memory_key) or not analysis.is_too_large(entry)
            return analysis.keeps_quality(entry) and smaller
        if label in self.gains_of_compiling:
            # Compiling may gain less than two processes differ, so it is timed within one.
            helps = self.gains_of_compiling[label] > noise.chance_ratio(0)
        else:
            gain = entry.gain_over(leader, self._goal)
            process_noise = entry.process_noise(leader, self._goal)
            threshold = noise.chance_ratio(process_noise, _SCREENING_CONFIDENCE)
            helps = gain is not None and gain.value > threshold
        return helps and entry in analysis.eligible

    def is_behind(self, row: Row) -> bool:
        """Return whether a row that has yet to be scored cannot lead, whatever its quality."""
        if self.leader not in self.rows:
            return False
        analysis = self._analysis(row)
        entry, leader = _entry(analysis, row.label), _entry(analysis, self.leader)
        if not entry.measured or leader not in analysis.eligible:
            return False
        gain = entry.gain_over(leader, self._goal)
        return gain is not None and gain.value <= 1

    @property
    def is_settled(self) -> bool:
        """Whether there is no use in measuring the baseline and the leader once more."""
        analysis = self._analysis()
        gain = _entry(analysis, self.leader).gain_over(_entry(analysis, UNCHANGED), self._goal)
        if gain is None or gain.low is None:
            return True  # A row failed, or the goal is a memory peak, which has no interval.
        is_large = gain.low > noise.chance_ratio(noise.BETWEEN_PROCESSES)
        return is_large and self.confirming_pairs >= noise.MIN_SAMPLES

    def data(self) -> ComparisonData:
        """Return the rows so far, and the best of them."""
        analysis = self._analysis()
        finalists = [e for e in analysis.eligible if e.label in (UNCHANGED, self.leader)]
        best = analysis.decision.choose(analysis.ranked(finalists, self._goal))
        data = analysis.data
        data.tuning = Tuning(best.label if best else None, self._memory_limit_bytes)
        data.add_notes([*self.notes, *self._scores.notes(data.rows)])
        for label, gain in self.gains_of_compiling.items():
            message = f"Within one process, {label} was {gain:.2f} times as fast as uncompiled."
            data.note("compiling_paired", message)
        if self.confirming_pairs:
            data.note(
                "confirmed",
                f"The rows {UNCHANGED} and {self.leader} were measured again, in "
                f"{counted(self.confirming_pairs, 'pair')} of alternating processes, and show "
                "those figures. The other rows ran only once, so theirs are less certain.",
            )
        elif self.leader != UNCHANGED:
            message = f"{self.leader} was measured only once, so part of its gain may be chance."
            data.note("unconfirmed", message)
        return data


def _entry(analysis: ComparisonAnalysis, label: str) -> RowAnalysis:
    return next(entry for entry in analysis.entries if entry.label == label)
