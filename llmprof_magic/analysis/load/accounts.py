"""What became of each request that was due under a load."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from llmprof_magic.analysis.load.requests import LoadedTokens
from llmprof_magic.analysis.load.slo import Attainment
from llmprof_magic.analysis.metrics.tokens import TimedRequest
from llmprof_magic.data.inference import BODY
from llmprof_magic.data.load import Execution
from llmprof_magic.data.metrics import Metrics
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import counted, listed

Outcome = Literal["served", "late", "failed", "never sent", "unfinished"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
# Why a request was not answered. "stopped" is for a load that was interrupted or that crashed.
_Cause = Literal[
    "failed", "timed out", "not started", "not entered", "left", "queued", "unmatched", "stopped"
]
_OUTCOME_OF: dict[_Cause, Outcome] = {
    "failed": "failed",
    "not started": "never sent",
    "not entered": "never sent",
}
# For each cause, the code of its note and what the note says of the requests.
_EXPLANATIONS: dict[_Cause, tuple[str, str]] = {
    "timed out": (
        "timed_out",
        "timed out, so the percentiles that fall among them are unknown. Raise `--drain` to wait "
        "longer.",
    ),
    "not started": ("requests_unsent", "were still waiting to be sent when the load ended."),
    "not entered": (
        "requests_unsent",
        "were never sent: the body made a stream or a coroutine, which does nothing until it is "
        "read, entered or awaited.",
    ),
    "left": (
        "requests_unread",
        "were left before their answer had ended. Read each stream to its end, and wait for "
        "each future.",
    ),
    "unmatched": (
        "requests_unread",
        "have no known end: their threads made requests that failed or ran on without them.",
    ),
    "queued": (
        "requests_unread",
        "were only queued by the server, so their end was not seen. Poll for the answer.",
    ),
}


def outcome_key(outcome: Outcome) -> str:
    """Return the summary's key for the number of requests with this outcome."""
    return f"requests_{outcome.replace(' ', '_')}"


class Accounts:
    """Each execution has exactly one outcome. A late one was answered, but missed a limit."""

    def __init__(self, tokens: LoadedTokens, attainment: Attainment) -> None:
        self.due = len(tokens.executions)
        self.counts: Counter[Outcome] = Counter()
        self._causes: Counter[_Cause] = Counter()
        self._errors: Counter[str] = Counter()
        self.late_by_delay = 0
        """How many late requests would have met the limits, had they been sent on time."""
        is_doubtful = tokens.hides_requests and not tokens.bodies_waited_for_strays
        judged = zip(tokens.executions, tokens.by_execution, attainment.verdicts, strict=True)
        for execution, rows, met in judged:
            cause = _cause(execution, rows)
            if cause is None and is_doubtful and rows[0].call.engine == BODY:
                cause = "unmatched"
            if cause is None:
                self.counts["served" if met else "late"] += 1
                if not met and attainment.would_meet_if_sent_on_time(rows, execution.delay_s or 0):
                    self.late_by_delay += 1
                continue
            self._causes[cause] += 1
            self.counts[_OUTCOME_OF.get(cause, "unfinished")] += 1
            if cause == "failed":
                self._errors[execution.error or "an answer that was refused or broke off"] += 1

    @property
    def answered(self) -> int:
        return self.counts["served"] + self.counts["late"]

    @property
    def timed_out(self) -> int:
        return self._causes["timed out"]

    @property
    def metrics(self) -> Metrics:
        failed = self.counts["failed"] + self.timed_out
        ended = failed + self.answered
        counts: Metrics = {outcome_key(outcome): self.counts[outcome] for outcome in OUTCOMES}
        return counts | {"failed_pct": 100 * failed / ended if ended else None}

    def in_words(self, outcomes: Sequence[Outcome] = OUTCOMES) -> str:
        return ", ".join(f"{self.counts[each]:,} {each}" for each in outcomes if self.counts[each])

    def main_loss(self) -> str | None:
        """Return a sentence on the commonest reason why requests were not answered."""
        causes = [cause for cause, _ in self._causes.most_common() if cause != "stopped"]
        return self._note(causes[0]).message if causes else None

    def caveats(self) -> Iterator[Note]:
        causes: list[_Cause] = ["failed", *_EXPLANATIONS]
        return (self._note(cause) for cause in causes if self._causes[cause])

    def _note(self, cause: _Cause) -> Note:
        share = f"{self._causes[cause]:,} of {counted(self.due, 'request')}"
        if cause == "failed":
            kinds = listed([f"{kind} ({count:,})" for kind, count in self._errors.most_common(3)])
            return Note("requests_failed", f"{share} failed: {kinds}.")
        code, text = _EXPLANATIONS[cause]
        return Note(code, f"{share} {text}")


def _cause(execution: Execution, rows: Sequence[TimedRequest]) -> _Cause | None:
    """Return why an execution was not answered, or None if it was."""
    statuses = {row.status for row in rows}
    if execution.delay_s is None:
        return "not started"
    if execution.status in ("interrupted", "running"):
        return "stopped"
    if execution.status == "never sent":
        return "not entered"
    if statuses & {"error", "retried"}:
        return "failed"
    if "timed out" in statuses:
        return "timed out"
    if "queued" in statuses:
        return "queued"
    return None if statuses == {"ok"} else "left"
