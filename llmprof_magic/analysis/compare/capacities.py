"""The load curves of a comparison: one for each value of the other swept variables."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from llmprof_magic.analysis.compare.capacity import TARGET_PCT, LoadCurve, LoadPoint
from llmprof_magic.analysis.compare.rows import RowAnalysis
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Value
from llmprof_magic.data.units import listed, printable

# The other swept variables of a curve, as pairs of a name and a value.
_Group = tuple[tuple[str, Value], ...]
_MAX_NAMED = 5


def curves_of(entries: Sequence[RowAnalysis]) -> dict[_Group, LoadCurve]:
    """Return a curve for each group of rows, or nothing unless every group is a curve."""
    if not entries or not all(entry.recording.traffic for entry in entries):
        return {}
    amounts = [entry.recording.traffic.amount for entry in entries if entry.recording.traffic]
    names = dict.fromkeys(name for entry in entries for name in entry.row.variables)
    others = [name for name in names if [e.row.variables.get(name) for e in entries] != amounts]
    groups: dict[_Group, list[RowAnalysis]] = {}
    for entry in entries:
        variables = entry.row.variables
        group = tuple((name, variables[name]) for name in others if name in variables)
        groups.setdefault(group, []).append(entry)
    curves = {group: curve for group, rows in groups.items() if (curve := LoadCurve.of(rows))}
    return curves if len(curves) == len(groups) else {}


def capacities_by_value(entries: Sequence[RowAnalysis]) -> dict[object, float | None]:
    """Return each curve's capacity, by the value of the other variable or a tuple of several."""
    return {
        group[0][1] if len(group) == 1 else tuple(value for _, value in group): curve.capacity
        for group, curve in curves_of(entries).items()
        if group
    }


class Capacities:
    def __init__(self, curves: dict[_Group, LoadCurve]) -> None:
        plain = [", ".join(f"{name}={value}" for name, value in group) for group in curves]
        exact = [", ".join(f"{name}={value!r}" for name, value in group) for group in curves]
        names = plain if len(set(plain)) == len(plain) else exact  # 1 and "1" read the same.
        self.curves = dict(zip(names, curves.values(), strict=True))
        """The curves, by the other variables as a row's label has them."""
        self.points = [point for curve in curves.values() for point in curve.points]

    @classmethod
    def of(cls, entries: Sequence[RowAnalysis]) -> "Capacities | None":
        """Return the curves, if any. Servers under a single load are an ordinary comparison."""
        curves = curves_of(entries)
        if len(curves) > 1 and (
            all(len(curve.points) == 1 for curve in curves.values())
            or len({curve.kind for curve in curves.values()}) > 1
        ):
            return None
        return cls(curves) if curves else None

    @cached_property
    def leader(self) -> LoadCurve:
        """The curve with the highest capacity, or with no limits the highest throughput."""

        def standing(curve: LoadCurve) -> tuple[float, float]:
            if passed := curve.highest_passed:
                return passed.rate, -(passed["latency_s"] or 0)
            return 0, max((point["requests_per_s"] or 0 for point in curve.points), default=0)

        return max(self.curves.values(), key=standing)

    @property
    def capacity(self) -> float | None:
        return self.leader.capacity

    @property
    def capacity_range(self) -> tuple[float, float] | None:
        return self.leader.capacity_range

    @property
    def best(self) -> RowAnalysis | None:
        point = self.leader.highest_passed if self.leader.slo else self.leader.knee
        return point.entry if point else None

    def is_a_capacity(self, point: LoadPoint) -> bool:
        return any(point is curve.highest_passed for curve in self.curves.values())

    def sentence(self) -> str:
        if len(self.curves) == 1:
            return self.leader.sentence()
        named = sorted(self.curves.items(), key=lambda item: item[1] is not self.leader)
        parts = [f"{printable(name, 60)}: {curve.in_brief()}" for name, curve in named[:_MAX_NAMED]]
        if rest := len(named) - len(parts):
            parts.append(f"the table has {rest:,} more")
        subject = "capacity" if self.leader.slo else "highest throughput"
        sentence = f"The {subject} of each is as follows. {'; '.join(parts)}."
        rivals = [printable(name, 60) for name, curve in named[1:_MAX_NAMED] if self._rivals(curve)]
        if rivals:
            leader = printable(named[0][0], 60)
            sentence += f" These loads cannot tell {leader} apart from {listed(rivals)}."
        return sentence

    def _rivals(self, curve: LoadCurve) -> bool:
        """Whether a curve has a capacity, and surely missed no load that the leader passed."""
        passed = self.leader.highest_passed
        if not (passed and curve.capacity):
            return False
        if not passed.tokens.traffic.rate:  # The same number of users is not the same rate.
            return bool(self.capacity_range and curve.capacity >= self.capacity_range[0])
        within = (
            p for p in curve.points if p.tokens.traffic.amount <= passed.tokens.traffic.amount
        )
        return not any(point.is_surely_below(TARGET_PCT) for point in within)

    def notes(self) -> Iterator[Note]:
        """Yield each kind of note once, from the first curve that has it."""
        seen: set[str] = set()
        for name, curve in self.curves.items():
            for code, message in curve.notes():
                if code not in seen:
                    seen.add(code)
                    is_named = len(self.curves) > 1
                    yield Note(code, f"{printable(name, 60)}: {message}" if is_named else message)
