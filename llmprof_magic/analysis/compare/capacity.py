"""The capacity and the knee of a comparison whose rows differ only in their load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmprof_magic.analysis.compare.rows import RowAnalysis
from llmprof_magic.analysis.findings.usage import prefix_cache_warning
from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.load.slo import limits_in_words
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import UNKNOWN, request_rate

TARGET_PCT = 95
_RESOLUTION = 1.15  # If the next load failed and is further away than this, we say "at least".
_MIN_LATENCIES = 40  # A queue needs about this many times a request's latency to build up.
_RANGE_ERRORS = 3  # The range of a capacity reaches this many standard errors to each side.
_SPREAD_WEIGHT = 3  # How much the variance of the requests' lengths adds to that error.
_FAR_BEYOND_PCT = 60  # If surely fewer than this met the limits, the load is beyond the capacity.
_MAX_SPREAD = 1.5  # A few outliers must not stretch that range without end.


@dataclass(eq=False)
class LoadPoint:
    entry: RowAnalysis
    tokens: LoadedTokens

    def __getitem__(self, key: str) -> float | None:
        return self.entry.metrics[key]

    @property
    def rate(self) -> float:
        """The rate that was asked for or, with users, the rate at which requests finished."""
        return self.tokens.traffic.rate or self["requests_per_s"] or 0

    @cached_property
    def difference(self) -> Note | None:
        """How the load that ran differs from the one that was asked for, if it does."""
        delivery, accounts = self.tokens.delivery, self.entry.analysis.accounts
        if accounts and not delivery.difference:
            served, needed = accounts.counts["served"], TARGET_PCT * accounts.due / 100
            if served < needed <= served + accounts.late_by_delay:  # Only our delays made it miss.
                return next(delivery.caveats(), None)
        return delivery.difference

    @property
    def ran_as_asked(self) -> bool:
        return self.entry.recording.status == "ok" and not self.difference

    @property
    def passed(self) -> bool:
        return self.ran_as_asked and (self["slo_met_pct"] or 0) >= TARGET_PCT

    @property
    def met(self) -> str:
        """The share that met the limits, rounded down: 94.9 must not read as 95."""
        share = self["slo_met_pct"]
        return UNKNOWN if share is None else f"{math.floor(share)}%"

    def is_surely_below(self, share_pct: float) -> bool:
        """Whether the whole interval of the share that met the limits is below this one."""
        high_pct = self["slo_met_high_pct"]
        return high_pct is not None and high_pct < share_pct and not self.difference

    def why_not(self) -> str:
        """Return a sentence on what went wrong, unless the requests were only slow."""
        accounts = self.entry.analysis.accounts
        lost = accounts.due - accounts.answered if accounts else 0
        if self.entry.recording.status != "ok":
            return f"The load of {self.tokens.traffic} did not run to its end."
        if self.difference:
            return self.difference.message
        if accounts and 100 * lost > (100 - TARGET_PCT) * accounts.due:
            return accounts.main_loss() or ""
        return next((note.message for note in self.entry.analysis.attainment.caveats()), "")


class LoadCurve:
    """The loads, from the lowest up."""

    def __init__(self, points: Sequence[LoadPoint]) -> None:
        self.points = sorted(points, key=lambda point: point.tokens.traffic.amount)
        self.slo = self.points[0].entry.recording.slo
        self.kind = _kind_of(self.points[0])

    @classmethod
    def of(cls, entries: Sequence[RowAnalysis]) -> "LoadCurve | None":
        """Return the curve, if the rows differ in their load and have the same limits."""
        points = [
            LoadPoint(entry, tokens)
            for entry in entries
            if isinstance(tokens := entry.analysis.tokens, LoadedTokens)
        ]
        loads = [point.tokens.traffic for point in points]
        kinds = set(map(_kind_of, points))
        distinct = len({load.amount for load in loads}) == len(entries)
        return cls(points) if distinct and len(kinds) == 1 else None

    @cached_property
    def highest_passed(self) -> LoadPoint | None:
        return next((point for point in reversed(self.points) if point.passed), None)

    @property
    def capacity(self) -> float | None:
        return self.highest_passed.rate if self.highest_passed else None

    @cached_property
    def capacity_range(self) -> tuple[float, float] | None:
        """The rates between which the capacity of the long run lies.

        By chance, a load of n requests is as hard as one whose rate is off by about 1 / sqrt(n),
        and by more if the requests differ in length. The lower end starts from the rate at which
        requests ended, since a short load can pass while its queue still grows.
        """
        if (best := self.highest_passed) is None:
            return None
        lightest = next(point for point in self.points if point.tokens.finished)
        latencies_s = [row.latency_s or 0 for row in lightest.tokens.finished]
        spread = min(float(np.std(latencies_s) / (np.mean(latencies_s) + 1e-9)), _MAX_SPREAD)

        def margin(point: LoadPoint) -> float:
            count = max(len(point.tokens.executions), 1)
            return math.exp(_RANGE_ERRORS * math.sqrt((1 + _SPREAD_WEIGHT * spread**2) / count))

        ended_per_s = len(best.tokens.executions) / best.tokens.busy[0].end_s
        highs = [
            point.rate
            if point.tokens.traffic.rate and point.is_surely_below(_FAR_BEYOND_PCT)
            else max(point.rate, best.rate) * margin(point)
            for point in self._missed_above(best)
        ]
        return min(ended_per_s, best.rate) / margin(best), min(highs, default=math.inf)

    def _missed_above(self, best: LoadPoint) -> list[LoadPoint]:
        """Return the higher loads that missed the limits through no fault of the generator."""
        return [
            point
            for point in self.points[self.points.index(best) + 1 :]
            if point["slo_met_pct"] is not None and not point.difference
            if (point["slo_met_pct"] or 0) < TARGET_PCT
        ]

    @cached_property
    def knee(self) -> LoadPoint | None:
        """The load with the best ratio of throughput to latency, if a higher one is worse."""
        known = [p for p in self._served if p["latency_s"]]
        ratios = [(p["requests_per_s"] or 0) / (p["latency_s"] or 1) for p in known]
        if len(known) < 3 or ratios[-1] > 0.9 * max(ratios):
            return None
        return known[ratios.index(max(ratios))]

    @cached_property
    def _served(self) -> list[LoadPoint]:
        """The loads that ran as asked, and in which requests were answered."""
        return [point for point in self.points if point["requests_per_s"] and not point.difference]

    @property
    def _fastest(self) -> LoadPoint:
        return max(self._served, key=lambda point: point["requests_per_s"] or 0)

    def in_brief(self) -> str:
        """Return the result in a few words, for a list of several curves."""
        if not any(point["requests_per_s"] for point in self.points):
            return "failed"
        if not self._served:
            return "unknown, as no load ran as asked"
        if not self.slo:
            return request_rate(self._fastest["requests_per_s"])
        if not (self.capacity and self.capacity_range):
            return "no load was shown to meet the limits"
        low, high = self.capacity_range
        if math.isinf(high):
            return f"at least {request_rate(self.capacity)}"
        return f"{request_rate(self.capacity)} ({_rounded(low)} to {_rounded(high)})"

    def sentence(self) -> str:
        if not self._served:
            answered = [point for point in self.points if point["requests_per_s"]]
            what = "No load ran as it was asked for" if answered else "No request succeeded"
            why = (answered or self.points)[0].why_not()
            return f"{what}, so the capacity is unknown. {why}".rstrip()
        if self.slo and any(point["slo_met_pct"] is not None for point in self.points):
            return self._capacity_in_words()
        most = self._fastest
        sentence = f"The highest throughput was {request_rate(most['requests_per_s'])}"
        sentence += f", at {most.tokens.traffic}"
        if self.knee:
            sentence += f"; beyond {self.knee.tokens.traffic}, latency grows faster than throughput"
        if self.slo:
            return f"{sentence}. {most.why_not()}".rstrip()
        return f"{sentence}. Finding the capacity needs latency limits: `slo`, or `--slo`."

    def _capacity_in_words(self) -> str:
        limits = limits_in_words(self.slo)
        best = self.highest_passed
        if best is None:
            lowest = next(point for point in self.points if point["slo_met_pct"] is not None)
            share = (
                f": at {lowest.tokens.traffic}, {lowest.met} were" if lowest.ran_as_asked else ""
            )
            return (
                f"No load was shown to keep {TARGET_PCT}% of the requests within {limits}{share}. "
                f"{lowest.why_not()}"
            ).rstrip()
        load = best.tokens.traffic
        amount = str(load) if load.rate else f"{load} ({request_rate(best.rate)})"
        met = f"{best.met} of the requests had {limits}"
        if above := next(iter(self._missed_above(best)), None):
            next_load = above.tokens.traffic
            wide = next_load.amount > max(_RESOLUTION * load.amount, (load.users or 0) + 1)
            sentence = (
                f"{'at least ' * wide}{amount}: {met}; at {next_load}, {above.met} met the limits"
            )
        elif above := next((p for p in self.points if p.difference and _is_above(p, best)), None):
            sentence = f"at least {amount}: {met}. The load generator could not deliver "
            sentence += str(above.tokens.traffic)
        else:
            sentence = f"at least {amount}, the highest load checked: {met}"
        low, high = self.capacity_range or (0, math.inf)
        bounds = f"above {_rounded(low)}"
        if high < math.inf:
            bounds = f"between {_rounded(low)} and {_rounded(high)}"
        return f"The capacity is {sentence}. Allowing for chance, it is {bounds} requests/s."

    def notes(self) -> Iterator[Note]:
        best = self.highest_passed
        if best and best.tokens.traffic.rate and best.tokens.is_queue_growing:
            yield Note(
                "queue_growing",
                f"At {best.tokens.traffic}, the last third of the requests took "
                f"{best.tokens.growth:.1f} times as long as the first. A longer duration may find "
                "a lower capacity.",
            )
        needed_s = _MIN_LATENCIES * (self.points[0]["latency_s"] or 0)
        if best and best.tokens.traffic.duration_s < needed_s:
            yield Note(
                "loads_short",
                "The loads were short compared with one request, so a queue had little time to "
                f"build up. For a narrower range, use a duration of {math.ceil(needed_s)} s or "
                "more.",
            )
        calls = [call for point in self.points for call in point.entry.recording.calls]
        # If the server reports its cached tokens, each row has that finding already.
        reported = any(each.cached_tokens for call in calls for each in call.requests)
        reported |= any(point["server_prefix_hit_pct"] is not None for point in self.points)
        if not reported and (warning := prefix_cache_warning(calls)):
            yield Note("prefix_cached", f"Over all loads, {warning}")


def _kind_of(point: LoadPoint) -> tuple[object, ...]:
    """Loads are on one curve only if all have a rate or all have users, and the same limits."""
    return not point.tokens.traffic.rate, *point.entry.recording.slo.items()


def _is_above(point: LoadPoint, other: LoadPoint) -> bool:
    return point.tokens.traffic.amount > other.tokens.traffic.amount


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
