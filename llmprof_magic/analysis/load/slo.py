"""How many requests met their limits, with a confidence interval for that share."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.metrics.intervals import covered_s
from llmprof_magic.analysis.metrics.tokens import TimedRequest, Tokens
from llmprof_magic.data.load import SLO_KEYS
from llmprof_magic.data.metrics import Metrics
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import listed, show

_Z_95 = 1.96
_BATCHES = 10  # For the batch-means estimate of the variance.
_CUT_SHORT = ("interrupted", "running", "closed", "queued")


def limits_in_words(slo: Mapping[str, float]) -> str:
    return listed([f"{SLO_KEYS[key]} ≤ {show(key, limit)}" for key, limit in slo.items()])


def _misses_a_limit(rows: Sequence[TimedRequest], slo: Mapping[str, float]) -> bool:
    """Return whether any of the requests has taken longer than a limit, so far."""
    for row in rows if slo else ():
        so_far_s = row.latency_s or (row.execution or row.call).duration_s
        # An answer that is not streamed shows its first token with its last.
        figures = {"ttft_s": row.ttft_s or so_far_s, "tpot_s": row.tpot_s, "latency_s": so_far_s}
        if any((figures[key] or 0) > limit for key, limit in slo.items()):
            return True
    return False


class Attainment:
    """Which requests met the limits. An execution of a load does if all its requests do."""

    def __init__(self, tokens: Tokens, slo: Mapping[str, float]) -> None:
        self._tokens = tokens
        self._slo = slo
        groups = [[row] for row in tokens.requests] if slo else []
        self._is_hidden = False
        """Whether the limits are about requests that cannot be matched with a load's executions."""
        if isinstance(tokens, LoadedTokens):
            groups = tokens.by_execution
            self._is_hidden = bool(slo and tokens.hides_requests) and not (
                set(slo) == {"latency_s"} and tokens.bodies_waited_for_strays
            )
        self._finished = tokens.finished if slo else []
        self._unmeasured = [
            key
            for key in slo
            if self._finished and all(getattr(row, key) is None for row in self._finished)
        ]
        """The keys that have a limit, but were measured for no request."""
        unknown = ("ttft_s", "tpot_s") if self._is_hidden else self._unmeasured
        self._checked = {key: limit for key, limit in slo.items() if key not in unknown}
        self.verdicts = [self._judge(rows) for rows in groups]
        """For each execution of a load, or else each request, whether it met the limits."""
        self._met = [met for met in self.verdicts if met is not None] if slo else []

    def _judge(self, rows: Sequence[TimedRequest]) -> bool | None:
        """Return whether they met the limits, or None if they were cut short before missing one."""
        unanswered = {row.status for row in rows} - {"ok"}
        if unanswered.difference(_CUT_SHORT) or _misses_a_limit(rows, self._checked):
            return False
        if unanswered and (execution := rows[0].execution) and execution.status == "ok":
            return False  # Nothing cut it short: the body returned without its answer.
        return not unanswered or None

    def would_meet_if_sent_on_time(self, rows: Sequence[TimedRequest], delay_s: float) -> bool:
        eased = {key: limit + delay_s * (key != "tpot_s") for key, limit in self._checked.items()}
        return not _misses_a_limit(rows, eased)

    @property
    def metrics(self) -> Metrics:
        if not self._met or self._unmeasured or self._is_hidden:
            return {}
        low, high = _interval(self._met)
        return {
            "slo_met_pct": 100 * sum(self._met) / len(self._met),
            "slo_met_low_pct": 100 * low,
            "slo_met_high_pct": 100 * high,
            "goodput_per_s": sum(self._met) / max(covered_s(self._tokens.busy), 1e-9),
        }

    def caveats(self) -> Iterator[Note]:
        if self._unmeasured:
            names = listed([SLO_KEYS[key] for key in self._unmeasured], "or")
            yield Note(
                "no_slo_met_pct",
                f"The limits cannot be checked: no request has a {names}. That needs a stream of "
                "tokens, read to its end.",
            )
        elif self._is_hidden:
            message = "The limits cannot be checked: the requests came from other threads."
            yield Note("no_slo_met_pct", message)
        elif self._slo and not self._met:
            yield Note("no_slo_met_pct", "The limits cannot be checked: no request ended.")
        elif "tpot_s" in self._slo:
            rows = self._finished
            if hidden := sum(r.tpot_s is None and r.request.output_tokens > 1 for r in rows):
                message = (
                    f"The TPOT of {hidden:,} of the requests is unknown, so it was not checked."
                )
                yield Note("slo_partly_judged", message)


def _interval(met: Sequence[bool]) -> tuple[float, float]:
    """Return Wilson's 95% interval of the share that is true.

    Queueing makes consecutive requests miss together, so the effective sample size is smaller than
    their number. It is estimated from the variance between consecutive batches.
    """
    from scipy.special import stdtrit  # SciPy is slow to import.

    share = float(np.mean(met))
    count = float(len(met))
    z = _Z_95
    if len(met) >= 2 * _BATCHES:
        means = [batch.mean() for batch in np.array_split(np.array(met), _BATCHES)]
        if variance := float(np.var(means, ddof=1)) / _BATCHES:
            count = min(count, share * (1 - share) / variance)
            z = float(stdtrit(_BATCHES - 1, 0.975))
    scale = 1 + z**2 / count
    middle = (share + z**2 / (2 * count)) / scale
    margin = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / scale
    return min(max(middle - margin, 0.0), share), max(min(middle + margin, 1.0), share)
