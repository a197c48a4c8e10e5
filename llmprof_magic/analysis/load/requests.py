"""Requests under load. Their times count from the scheduled start, and so include queueing."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from llmprof_magic.analysis.load.delivery import Delivery
from llmprof_magic.analysis.metrics.intervals import Interval
from llmprof_magic.analysis.metrics.tokens import FEWEST, TimedRequest, Tokens, tail_key, timed
from llmprof_magic.data.inference import BODY, Call, Request
from llmprof_magic.data.load import Execution, Traffic
from llmprof_magic.data.metrics import Metrics
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import counted

_MIN_REQUESTS_FOR_GROWTH = 9
_QUEUE_GROWTH = 2  # Latency that grows by this factor during a load shows a growing queue.
# What stands for the call of an execution that made none. Its times are those of the execution.
_NO_CALL = Call(0.0, 0.0, "ok", [Request()], engine=BODY, streamed=False, counted_as=None)


class LoadedTokens(Tokens):
    """The requests of a load. Rates are taken over the whole load, including idle time."""

    def __init__(self, recording: Recording, traffic: Traffic) -> None:
        super().__init__(recording.calls, recording.passes)
        self.traffic = traffic
        self.executions = sorted(recording.executions, key=lambda each: each.start_s)
        made: dict[int | None, list[TimedRequest]] = defaultdict(list)
        for row in self.requests:
            made[row.call.execution].append(row)
        self.strays = made.pop(None, [])
        """The requests from threads that the body started, whose execution is not known."""
        self._silent = [
            each for each in self.executions if each.delay_s is not None and each.number not in made
        ]
        """The executions that ran, and seem to have made no request."""
        self._paired = len(self.strays) if len(self.strays) == len(self._silent) else 0
        if self._paired:
            in_order = sorted(self.strays, key=lambda row: row.start_s)
            made |= {each.number: [row] for each, row in zip(self._silent, in_order, strict=True)}
            self.strays = []
        # Where an engine's hooks saw an execution's request, they know best how it ended.
        sent_by_a_thread = {each.number for each in self._silent if each.status == "never sent"}
        self.executions = [
            replace(each, status="ok")
            if each.number in made and (each.status == "unread" or each.number in sent_by_a_thread)
            else each
            for each in self.executions
        ]
        self.by_execution = [
            _as_the_user_saw(each, made.get(each.number, ())) for each in self.executions
        ]
        rows = [row for each in self.by_execution for row in each]
        if self.strays:  # They are the requests of the executions that seem to have made none.
            rows = [row for row in rows if row.call.engine != BODY or row.status != "ok"]
        self.requests = sorted([*rows, *self.strays], key=lambda row: row.start_s)
        ends_s = [
            max([each.end_s, *(row.call.end_s for row in rows if row.status == "ok")])
            for each, rows in zip(self.executions, self.by_execution, strict=True)
        ]
        self.busy = [Interval(0.0, max([min(traffic.duration_s, recording.wall_s), *ends_s]))]
        self.delivery = Delivery(traffic, self.executions, ends_s, recording.wall_s)

    @cached_property
    def metrics(self) -> Metrics:
        delays_s = [each.delay_s for each in self.executions if each.delay_s is not None]
        has_delay_p99 = self.traffic.rate and len(delays_s) >= FEWEST[99]
        return (
            super().metrics
            | ({} if self.calls else {"output_tokens": None})
            | self._tails_with_timeouts()
            | {
                "in_flight_peak": self.delivery.peak_in_flight,
                "dispatch_delay_p99_s": float(np.percentile(delays_s, 99))
                if has_delay_p99
                else None,
            }
        )

    def _tails_with_timeouts(self) -> Metrics:
        """Rank requests that timed out as the slowest, so that the tails are not understated."""
        late = [row for row in self.requests if row.status in ("timed out", "never sent")]
        metrics: Metrics = {}
        for key in ("ttft_s", "latency_s") if late else ():
            values = [value for row in self.finished if (value := getattr(row, key)) is not None]
            values += [getattr(row, key) or math.inf for row in late]
            for share, fewest in FEWEST.items():
                value = float(np.percentile(values, share, method="higher"))
                known = len(values) >= fewest and value < math.inf
                metrics[tail_key(key, share)] = value if known else None
        return metrics

    @property
    def hides_requests(self) -> bool:
        """Whether some executions made requests that cannot be matched with them."""
        return bool(self.strays and self._silent)

    @cached_property
    def bodies_waited_for_strays(self) -> bool:
        """Whether each stray request succeeded while an execution that may own it was running."""
        starts_s = [each.start_s for each in self._silent]
        reached_s = np.maximum.accumulate([0.0, *(each.end_s for each in self._silent)])
        places = np.searchsorted(starts_s, [row.start_s for row in self.strays], side="right")
        return all(
            row.status == "ok" and row.call.end_s <= reached_s[place]
            for row, place in zip(self.strays, places, strict=True)
        )

    def caveats(self) -> Iterator[Note]:
        yield from self.delivery.caveats()
        if count := self._paired or len(self.strays):
            timing = (
                "so they were matched with the executions in order of their starts"
                if self._paired
                else "so they are timed from their own start"
            )
            yield Note(
                "requests_stray",
                f"{counted(count, 'request')} came from threads that the body started or passed "
                f"its work to, {timing}. To time each from its own scheduled start, run it in a "
                "ThreadPoolExecutor, or in a copy of the body's context (see contextvars).",
            )

    @property
    def is_queue_growing(self) -> bool:
        return (self.growth or 0) > _QUEUE_GROWTH

    @cached_property
    def growth(self) -> float | None:
        """Return how many times as long the last third of the requests took as the first third."""
        lengths_s = [e.duration_s - e.delay_s for e in self.executions if e.delay_s is not None]
        if len(lengths_s) < _MIN_REQUESTS_FOR_GROWTH:
            return None
        first, _, last = np.array_split(lengths_s, 3)
        return float(np.median(last) / max(np.median(first), 1e-9))


def _as_the_user_saw(execution: Execution, made: Sequence[TimedRequest]) -> list[TimedRequest]:
    """Return an execution's requests, timed from its scheduled start. The last ends with it."""
    if not made:
        body_s = execution.duration_s if execution.status == "ok" else None
        request = _NO_CALL.requests[0]
        return [TimedRequest(_NO_CALL, request, None, None, body_s, execution, execution.status)]
    last = max((row.call for row in made), key=lambda call: call.end_s)
    rows = []
    for call, request, *_ in made:
        # To a user, a retry is only a longer wait.
        retried = call.status == "retried" and call.is_served
        row = timed(replace(call, status="ok") if retried else call, request)
        waited_s = call.start_s - execution.start_s
        ttft_s = None if row.ttft_s is None else waited_s + row.ttft_s
        latency_s = None if row.latency_s is None else waited_s + row.latency_s
        outcome: str | None = "ok" if retried else None
        if call is last and execution.status != "ok":
            outcome = execution.status
            latency_s = None
        elif call is last and row.status == "ok":  # A body may return before its request ends.
            latency_s = max(execution.duration_s, call.end_s - execution.start_s)
        rows.append(TimedRequest(call, request, ttft_s, row.tpot_s, latency_s, execution, outcome))
    return rows
