"""Why an allocation failed, and which batch should fit."""

import contextlib

from llmprof_magic.analysis.estimate import fit, recorded
from llmprof_magic.analysis.memory.breakdown import breakdown
from llmprof_magic.analysis.memory.places import Place, places_of
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.dry_runs import Batch, DryRun
from llmprof_magic.data.inference import Call
from llmprof_magic.data.recording import FailedAllocation, Recording
from llmprof_magic.data.units import MIB, show
from llmprof_magic.errors import LLMProfError

# Some of a full card is always cached in pieces. With less, the next allocation would have failed.
_USUAL_CACHE_SHARE = 0.05
HOW_TO_RELEASE = "`llmprof_magic.release()` lets it go."


def explained(analysis: Analysis, remedy: str) -> str:
    """Return the finding of a run that ran out of memory."""
    failed = analysis.recording.failed_allocation or FailedAllocation()
    size = f" of {show('_bytes', failed.asked_bytes)}" if failed.asked_bytes else ""
    place: str = failed.memory or "memory"
    for gpu in analysis.recording.gpus if len(analysis.gpus) > 1 else ():
        if failed.device and gpu.torch_device == failed.device:
            place = f"the VRAM of {gpu.title}"
    sentence = f"An allocation{size} did not fit in {place}"
    if failed.free_bytes is not None:
        sentence += f", of which {show('_bytes', failed.free_bytes)} was free"
    if failed.while_loading:
        cause = _own_limit(failed) or "The model does not fit beside what is in memory."
        advice = "Try a quantised or smaller model."
    else:
        cause = _own_limit(failed) or _fragmentation(failed) or ""
        advice = _batch_advice(analysis.recording, failed) or remedy
    if could_never_fit := exceeds_capacity(analysis.recording):
        capacity = show("_bytes", capacity_bytes(analysis.recording))
        at_most = f"At most {capacity} of it is usable, so freeing memory cannot make it fit."
        advice = f"{at_most} {advice}"
    if (held_bytes := analysis.recording.traceback_bytes or 0) >= MIB:
        held = f"The error's traceback now holds {show('_bytes', held_bytes)}"
        if could_never_fit:
            advice = f"{advice} {held}. {HOW_TO_RELEASE}"
        else:
            advice = (
                f"{held}, so release that first. {HOW_TO_RELEASE} If it then still does not fit: "
                f"{advice[0].lower()}{advice[1:]}"
            )
    return " ".join(filter(None, [f"{sentence}.", cause, advice]))


def capacity_bytes(recording: Recording) -> int | None:
    """Return the whole size of the memory that ran out, if it is known."""
    failed = recording.failed_allocation or FailedAllocation()
    return recording.ram_limit_bytes if failed.memory == "RAM" else failed.capacity_bytes


def exceeds_capacity(recording: Recording) -> bool:
    """Return whether the allocation that failed would fail in an empty memory too."""
    failed, capacity = recording.failed_allocation, capacity_bytes(recording)
    return bool(failed and capacity and (failed.asked_bytes or 0) > capacity)


def _own_limit(failed: FailedAllocation) -> str | None:
    if 0 < (failed.allowed_bytes or 0) < 0.99 * (failed.capacity_bytes or 0):
        allowed = show("_bytes", failed.allowed_bytes)
        return f"set_per_process_memory_fraction limits this process to {allowed}."
    return None


def _fragmentation(failed: FailedAllocation) -> str | None:
    asked, free, cached = failed.asked_bytes, failed.free_bytes, failed.cached_bytes
    if not asked or free is None or cached is None:
        return None
    is_much = cached >= _USUAL_CACHE_SHARE * (failed.capacity_bytes or 0)
    if not (is_much and free < asked <= free + cached):
        return "Fragmentation was not the cause."
    cause = (
        f"Fragmentation was the cause: torch held {show('_bytes', cached)} unused, in smaller "
        "pieces."
    )
    if not failed.can_expand_segments:
        return cause
    return (
        f"{cause} Try restarting Python, and running this before torch is imported: "
        '`import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"`.'
    )


def _failed_call(recording: Recording) -> Call | None:
    return next((call for call in reversed(recording.calls) if call.status == "error"), None)


def _batch_advice(recording: Recording, failed: FailedAllocation) -> str | None:
    if (most := failed.largest_batch) is None or not (call := _failed_call(recording)):
        return None
    if not most:
        return "Even one such sequence may not fit. Try a shorter one, or a smaller dtype."
    had = call.batch_size
    return f"Try a batch of {most:,} instead of {had:,}: that is the largest that should fit."


def largest_batch(analysis: Analysis, dry_run: DryRun) -> int | None:
    """Return the largest batch that should fit, if a dry run explains the failure."""
    recording = analysis.recording
    failed, call = recording.failed_allocation, _failed_call(recording)
    if not (failed and call and call.rows and call.width) or failed.while_loading:
        return None
    if bool(recording.models[call.model].cuda_devices) != (breakdown(analysis).device == "VRAM"):
        return None
    batch = Batch(call.batch_size, call.width, call.most_new_tokens or 1)
    with contextlib.suppress(LLMProfError):
        setup, places = recorded.setup_of(recording, call), places_of(analysis, call)
        if not all(place.available_bytes for place in places):
            return None

        def needs_at(rows: int) -> list[fit.Need]:
            working = dry_run(setup, batch._replace(rows=rows)).working_bytes
            return [
                fit.Need(max(place.start_bytes, place.weights_bytes), size, _room(place, failed))
                for place, size in zip(places, working, strict=True)
            ]

        needs = needs_at(batch.rows)
        # If the batch should have fitted, or one allocation exceeds it all, the cause is elsewhere.
        if not fit.fits(needs) and (failed.asked_bytes or 0) <= sum(n.working_bytes for n in needs):
            return fit.largest(needs_at, batch.rows, batch.rows - 1)
    return None


def _room(place: Place, failed: FailedAllocation) -> int:
    room = place.available_bytes or 0
    return min(room, failed.allowed_bytes or room)
