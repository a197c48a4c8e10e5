"""The one decision of a comparison. The headline, stars, verdicts, charts and `best` show it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from llmprof_magic.analysis.compare import noise
from llmprof_magic.analysis.compare.capacities import Capacities
from llmprof_magic.analysis.compare.eligibility import Eligibility, Objection
from llmprof_magic.analysis.compare.rows import EXACT_KEYS, Evidence, RowAnalysis
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.metrics import Metric

_MIN_SLOWDOWN = 0.05  # A run that is slower by less does not overrule the default metric.
_MAX_STARS = 16  # Stars on more rows than this would single nothing out.


class Verdict(NamedTuple):
    """How a row stands against the baseline, or why it cannot be picked."""

    word: str
    evidence: Evidence | None = None
    """What shows that the row is "better" or "worse"."""
    by_run_time: bool = False
    """Whether it is worse only because a whole run takes longer."""

    @property
    def is_from_one_measurement(self) -> bool:
        return self.evidence in ("single run", "single reading")

    def __str__(self) -> str:
        return f"{self.word} ({self.evidence})" if self.is_from_one_measurement else self.word


class Decision:
    def __init__(
        self,
        data: ComparisonData,
        entries: Sequence[RowAnalysis],
        metrics: Mapping[str, Metric],
        metric: str,
        eligibility: Eligibility,
        loads: Capacities | None,
    ) -> None:
        self._data = data
        self._entries = entries
        self._metrics = metrics
        self._metric = metric
        self._eligibility = eligibility
        self._loads = loads
        self.baseline = next((entry for entry in entries if entry.has(metric)), None)
        self.eligible = [entry for entry in entries if not eligibility.objection(entry)]
        self._tie = Verdict("same" if metric in EXACT_KEYS else "inconclusive")
        self._against_baseline: dict[RowAnalysis, Verdict] = {}

    def ranked(self, entries: Sequence[RowAnalysis], key: str) -> list[RowAnalysis]:
        """Return the rows that have this figure, the best first."""
        sign = -1 if self._metrics[key].better == "higher" else 1
        known = (entry for entry in entries if entry.has(key))
        return sorted(known, key=lambda entry: sign * (entry.metrics[key] or 0))

    def choose(self, ranked: Sequence[RowAnalysis]) -> RowAnalysis | None:
        """Return the first row that is better than the baseline, or else the baseline if listed."""
        if self.baseline not in ranked:
            return next(iter(ranked), None)
        return next((e for e in ranked if self._compared(e).word == "better"), self.baseline)

    @cached_property
    def best(self) -> RowAnalysis | None:
        """The row to pick."""
        if self._loads:
            best = self._loads.best
            return best if best and not best.failed else None
        ranked = self.ranked(self.eligible, self._metric)
        if (tuning := self._data.tuning) and self._metric not in EXACT_KEYS:
            # The best of many rows is partly chance, so a search picks only what it measured again.
            finalists = [e for e in ranked if e is self.baseline or e.label == tuning.best]
            ranked = finalists or ranked
        return self.choose(ranked)

    def verdict(self, entry: RowAnalysis) -> Verdict:
        if not entry.measured:  # Its status says why. Programs and saved tables rely on this word.
            return Verdict("inconclusive")
        if entry.failed:
            return Verdict("failed")
        if self._loads:  # Loads differ on purpose, so a higher throughput is not a better row.
            return Verdict("baseline" if entry is self.baseline else "inconclusive")
        if objection := self.objection(entry):
            return Verdict(objection)
        verdict = self._compared(entry)
        if not self.best or self.baseline in self.eligible or verdict.word == "better":
            return verdict
        # To be worse than a baseline that is ruled out does not count against a row.
        if entry is self.best:
            return Verdict("best eligible")
        is_tied = verdict.word == "worse" and not self.best.beats(entry, self._metric)
        return self._tie if is_tied else verdict

    def objection(self, entry: RowAnalysis) -> Objection | Literal["unconfirmed"] | None:
        """Return why a row is passed over, however good its figure is."""
        if objection := self._eligibility.objection(entry):
            return objection
        # It looks better than the row that a search measured again and settled on.
        if self._data.tuning and self.best and entry is not self.baseline:
            return "unconfirmed" if entry.beats(self.best, self._metric) else None
        return None

    @cached_property
    def _unopposed(self) -> list[RowAnalysis]:
        return [entry for entry in self.eligible if not self.objection(entry)]

    @cached_property
    def contenders(self) -> list[RowAnalysis]:
        """The rows that only their figure of the metric keeps from being picked, the best first."""
        return [
            entry
            for entry in self.ranked(self._unopposed, self._metric)
            if not (self._compared(entry).by_run_time and self.baseline in self.eligible)
        ]

    def starred(self, key: str) -> list[RowAnalysis]:
        """Return the best row by a figure and those that tie with it, if it beats the rest."""
        if key == "bits_per_byte":
            return self._best_at_predicting()
        # Load times get no star, since only the first process reads the model from a cold disk.
        if not self._metrics[key].better or (key == "load_s" and key != self._metric):
            return []
        top = self.ranked(self.contenders if key == self._metric else self._unopposed, key)
        beaten = []
        while len(top) > 1 and top[0].beats(top[-1], key):
            beaten.append(top.pop())
        if len(top) > _MAX_STARS or any(a.beats(b, key) for a in top for b in top):
            return []
        if beaten:
            return top
        # All the rows that can be picked tie, so they are the best only if they beat the others.
        rest = [entry for entry in self._entries if entry.has(key) and entry not in top]
        return top if rest and all(a.beats(b, key) for a in top for b in rest) else []

    def _best_at_predicting(self) -> list[RowAnalysis]:
        """Return the rows with the fewest bits per byte, if another model needs more."""
        if not (best := self._eligibility.predicts_best):
            return []
        most = (1 + noise.BITS_PER_BYTE) * (best.metrics["bits_per_byte"] or 0)
        alike = [
            e for e in self._entries if e.has("bits_per_byte") and e.scored_text == best.scored_text
        ]
        top = [entry for entry in alike if (entry.metrics["bits_per_byte"] or 0) <= most]
        return [entry for entry in top if not self.objection(entry)] if top != alike else []

    def slowdown(self, entry: RowAnalysis) -> float | None:
        """Return a row's run time over the baseline's, if the same work takes clearly longer."""
        baseline = self.baseline
        if not (baseline and entry.work() == baseline.work()):
            return None
        ratio = entry.ratio_to(baseline, "run_wall_s")
        if ratio and baseline.beats(entry, "run_wall_s"):
            return ratio.value if (ratio.low or ratio.value) > 1 + _MIN_SLOWDOWN else None
        return None

    def _compared(self, entry: RowAnalysis) -> Verdict:
        if entry not in self._against_baseline:
            self._against_baseline[entry] = self._compare(entry)
        return self._against_baseline[entry]

    def _compare(self, entry: RowAnalysis) -> Verdict:
        baseline, metric = self.baseline, self._metric
        if entry is baseline:
            return Verdict("baseline")
        if baseline is None or not entry.has(metric):
            return Verdict("inconclusive")
        if evidence := baseline.lead_over(entry, metric):
            return Verdict("worse", evidence)
        # Throughput leaves out the time between requests, so check the run time too.
        if not self._data.metric and self.slowdown(entry):
            return Verdict("worse", baseline.lead_over(entry, "run_wall_s"), by_run_time=True)
        if evidence := entry.lead_over(baseline, metric):
            return Verdict("better", evidence)
        return self._tie
