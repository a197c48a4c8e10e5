"""Putting a recording together from what the collectors gathered, and from how the run ended."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llmprof_magic.collect.collector import Context
from llmprof_magic.collect.gauges.peaks import RAM, Peaks
from llmprof_magic.collect.holders.failure import Failure
from llmprof_magic.collect.system.environment import describe_environment
from llmprof_magic.collect.system.identity import this_one
from llmprof_magic.core import faults
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import (
    FailedAllocation,
    Kept,
    Measurements,
    Recording,
    Run,
    Status,
)


@dataclass
class Ending:
    """What the user's thread tells the session's thread as the window closes."""

    wall_s: float
    counters: Counters
    status: Status = "interrupted"
    error: str | None = None
    """The type of the error. Its message is not kept, since it may quote a prompt."""
    kept: Kept | None = None
    failed_allocation: FailedAllocation | None = None
    failure: Failure | None = None
    """Where memory ran out. It holds the error's frames, so `add_to` lets go of it."""

    def add_to(self, recording: Recording) -> None:
        recording.status = self.status
        recording.error = self.error
        recording.failed_allocation = self.failed_allocation
        recording.out_of_memory = self.failed_allocation is not None
        recording.kept = self.kept
        failure, self.failure = self.failure, None
        if failure:
            with faults.guard("Finding what holds the memory", recording.note):
                failure.add_holders_to(recording)


def assemble(
    context: Context,
    parts: Iterable[Measurements],
    wall_s: float,
    counters: Counters,
    *,
    started_at: str,
    runs: list[Run] | None,
) -> Recording:
    """Return the recording of a run so far. Its status is "ok" until an `Ending` is added."""
    options, limits = context.options, context.limits
    data = Measurements.combine(parts)
    with faults.guard("Describing the machine", data.note):
        data.environment = describe_environment(data, limits) | data.environment
    named = [data.models[call.model] for call in data.calls[:1]] or data.models
    return Recording(
        label=options.label or (named[0].short_name if named else "run"),
        started_at=started_at,
        status="ok",
        wall_s=wall_s,
        counters=counters,
        ram_limit_bytes=limits.ram_bytes,
        cpu_limit_cores=limits.cpu_cores,
        runs=runs,
        pids=list(options.pids),
        cpu_watts=options.cpu_watts,
        price_per_hour=options.price_per_hour,
        tags=dict(options.tags or {}),
        slo=dict(options.slo or {}),
        counts_allocations=True,
        process=this_one(),
        follows_children=options.children,
        **vars(data),
    )


def notes_on_peaks(context: Context, peaks: Peaks, *, ram_mark_was_reset: bool) -> Iterator[Note]:
    """Say which of a run's peaks are not exact. Only the consumer may call this."""
    hidden, reset = peaks.hidden.keys(), context.options.reset_peaks
    if not context.gauges.status:
        message = "Peak RAM is the highest sample: this system has no exact counter."
        yield Note("peak_sampled", message)
    elif RAM in hidden and not ram_mark_was_reset:
        why = "could not be reset" if reset else "was not reset"
        message = f"Peak RAM is a lower bound: the system's peak counter {why}."
        yield Note("peak_not_reset", message)
    if hidden - {RAM} and not reset:
        yield Note("peak_not_reset", "torch's peak is a lower bound: its counter was not reset.")
