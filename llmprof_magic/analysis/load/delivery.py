"""Whether the load that ran is the one that was asked for, in its rate and in its concurrency."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from llmprof_magic.data.load import Execution, Traffic
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted, show

# A request was held back if its delay exceeds both this time and this share of the median latency.
_HELD_S = 0.025
_HELD_SHARE = 0.05
_HELD_WORTH_A_NOTE = 0.02
# A rate was not delivered if more than this share of its requests were held back.
_TOLERANCE = 0.1
_FEW_REQUESTS = 5  # So few that were held back show nothing about the rate.
_PAUSE_S = 2.0  # One pause of the machine, up to this long, does not make it another load.
_RELEASE_S = 0.2  # The requests that such a pause held back all leave within this time.
_BUSY = "This process was too busy, or an async body blocked its event loop"
_BUSY_REMEDY = (
    "If the body is async, await its client or make it a plain def, which runs on threads"
)


class Delivery:
    def __init__(
        self,
        traffic: Traffic,
        executions: Sequence[Execution],
        ends_s: Sequence[float],
        wall_s: float,
    ) -> None:
        """`ends_s` has the end of each execution, or of its last request if that came later."""
        self._traffic = traffic
        self._executions = executions
        self._window_s = max(min(traffic.duration_s, wall_s), 1e-9)
        sent = [
            (each.start_s + each.delay_s, end_s)
            for each, end_s in zip(executions, ends_s, strict=True)
            if each.delay_s is not None
        ]
        self._starts_s, self._ends_s = np.sort(np.array(sent).reshape(-1, 2), axis=0).T

    @cached_property
    def peak_in_flight(self) -> int | None:
        if not len(self._starts_s):
            return None
        ended = self._ends_s.searchsorted(self._starts_s)
        return int((np.arange(1, len(ended) + 1) - ended).max())

    @cached_property
    def _held(self) -> list[Execution]:
        executions = self._executions
        lengths_s = [e.duration_s - e.delay_s for e in executions if e.delay_s is not None]
        bound_s = max(_HELD_S, _HELD_SHARE * float(np.median(lengths_s or [0])))
        return [each for each in executions if _delay_s(each) > bound_s]

    @property
    def _was_often_held(self) -> bool:
        if len(self._held) <= max(_TOLERANCE * len(self._executions), _FEW_REQUESTS):
            return False
        released_s = [each.start_s + _delay_s(each) for each in self._held]
        was_one_pause = max(released_s) - min(released_s) < _RELEASE_S and all(
            each.delay_s is not None and each.delay_s < _PAUSE_S for each in self._held
        )
        return not was_one_pause

    @property
    def _is_at_cap(self) -> bool:
        return (self.peak_in_flight or 0) >= self._traffic.max_in_flight

    @cached_property
    def difference(self) -> Note | None:
        """How the load differed from the one asked for, with the cause and the remedy."""
        return self._other_rate() if self._traffic.rate else self._other_concurrency()

    def _other_rate(self) -> Note | None:
        due = len(self._executions)
        sending_s = max([self._window_s, *self._starts_s[-1:]])
        overran = sending_s - self._window_s > max(_TOLERANCE * self._window_s, _PAUSE_S)
        if not (overran or self._was_often_held):
            return None
        facts = self._lateness()
        sent_per_s, due_per_s = len(self._starts_s) / sending_s, due / self._window_s
        if sent_per_s < (1 - _TOLERANCE) * due_per_s:
            facts += f", so only {show('_per_s', sent_per_s)} went out"
        if self._is_at_cap:
            return Note(
                "at_cap",
                f"The load reached its cap of {self._traffic.max_in_flight:,} in flight: {facts}. "
                "Raise `max_in_flight` (`--max-in-flight`), or lower the rate.",
            )
        return Note(
            "fell_behind",
            f"The load generator fell behind its schedule: {facts}. {_BUSY}. {_BUSY_REMEDY}; or "
            "lower the rate.",
        )

    def _other_concurrency(self) -> Note | None:
        users, peak = self._traffic.users or 0, self.peak_in_flight or 0
        if peak > (1 + _TOLERANCE) * users + 1:
            return Note(
                "other_concurrency",
                f"Up to {peak:,} requests were in flight for {self._traffic}, because the body "
                "returned before its request had ended. Make it wait for the answer.",
            )
        executions = self._executions
        if users < 2 or sum(e.status != "ok" for e in executions) > _TOLERANCE * len(executions):
            return None  # A user pauses after a failure, and the failures have their own note.
        if peak >= (1 - _TOLERANCE) * users:
            return None
        return Note(
            "other_concurrency",
            f"The {self._traffic} had only {counted(peak, 'request')} in flight at most. {_BUSY}. "
            f"{_BUSY_REMEDY}; or use fewer users.",
        )

    def _lateness(self) -> str:
        due = counted(len(self._executions), "request")
        longest = show("_s", max(map(_delay_s, self._held), default=0))
        return f"{len(self._held):,} of {due} were held back for up to {longest}"

    def caveats(self) -> Iterator[Note]:
        if self.difference:
            yield self.difference
        elif len(self._held) > max(_HELD_WORTH_A_NOTE * len(self._executions), 1):
            cause = "The load reached its cap on requests in flight" if self._is_at_cap else _BUSY
            yield Note(
                "at_cap" if self._is_at_cap else "fell_behind",
                f"{self._lateness()}, and their latencies include that delay. {cause}.",
            )


def _delay_s(execution: Execution) -> float:
    """Return how long it waited to be sent, which is its whole time if it never was."""
    return execution.duration_s if execution.delay_s is None else execution.delay_s
