"""A row for each process of a run, and notes on what is not known of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmprof_magic.analysis.metrics.children import (
    children_cpu_s,
    children_did_the_work,
    children_of,
)
from llmprof_magic.analysis.metrics.tokens import total
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.notes import Note
from llmprof_magic.data.processes import Process
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import counted, show

PROCESS_KEYS = (
    "pid",
    "rank",
    "program",
    "cpu_s",
    "ram_peak_bytes",
    "vram_peak_bytes",
    "output_tokens",
    "torch_peak_bytes",
)
_NOTABLE_CPU_S = 0.1
_NOTABLE_SHARE = 0.1
_START_UP_CPU_S = 0.5  # A child that has used less may not have made its first report yet.


def process_rows(analysis: Analysis) -> list[dict[str, Any]]:
    """The profiled process comes first. Each rank has its own tokens, copies included."""
    recording = analysis.recording
    counts: dict[int | None, list[int | None]] = defaultdict(list)
    for call in (*recording.calls, *recording.copies):
        counts[call.pid] += call.output_counts

    def row(process: Process, tokens: int | None) -> dict[str, Any]:
        figures = vars(process) | {"pid": process.pid or None, "output_tokens": tokens}
        figures["vram_peak_bytes"] = recording.vram_peaks.get(str(process.pid))
        return {key: figures[key] for key in PROCESS_KEYS}

    own = replace(
        recording.process or Process(0, "python"),
        cpu_s=recording.counters.cpu_s,
        ram_peak_bytes=analysis.summary["ram_peak_bytes"],  # type: ignore[arg-type]
        torch_peak_bytes=recording.counters.torch_peak_bytes,
    )
    none_seen = [0] if recording.calls else []
    return [
        row(own, total(counts[None] or none_seen)),
        *(
            row(child, total(counts[child.pid] or none_seen) if child.followed else None)
            for child in children_of(recording)
        ),
    ]


def process_caveats(recording: Recording) -> Iterator[Note]:
    children = children_of(recording)
    if advice := _how_to_see_tokens(recording, children):
        yield Note("children_unfollowed", advice)
    if copies := recording.copies:
        requests = sum(len(call.requests) for call in copies)
        yield Note(
            "ranks_same_answer",
            "Several ranks computed the same answer to the same prompt, so its tokens are counted "
            f"once. Totals leave out {counted(requests, 'request')}, which the column copy_of "
            "marks in the result's `.requests`.",
        )
    whole_s = children_cpu_s(recording)
    unseen_s = whole_s - sum(child.cpu_s or 0.0 for child in children)
    if recording.process and unseen_s > max(_NOTABLE_CPU_S, _NOTABLE_SHARE * whole_s):
        yield Note(
            "children_brief",
            f"{show('_s', unseen_s)} of CPU time is from child processes that ended before they "
            "were seen, and so have no row in the result's `.processes`.",
        )


def _how_to_see_tokens(recording: Recording, children: list[Process]) -> str | None:
    if recording.follows_children:  # The collector has a note on those from before the run.
        new = (each for each in children if each.is_python and each.is_new and not each.followed)
        if any((child.cpu_s or 0.0) > _START_UP_CPU_S for child in new):
            return (
                "A Python child could not be followed, so its tokens are not counted. It needs "
                "llmprof-magic installed, and this process's environment variables. Python must "
                "not be run with -S."
            )
        return None
    if recording.calls or not children_did_the_work(recording):  # A server's client has tokens.
        return None
    busiest_s = max((child.cpu_s or 0.0 for child in children), default=0.0)
    workers = [each for each in children if each.is_python and (each.cpu_s or 0) >= busiest_s / 2]
    if children and not workers:
        return None
    advice = "Their tokens are not counted. `--children` (`children=True`) would count them"
    if workers and not any(child.is_new for child in workers):
        return f"{advice}, if the processes were started inside the profiled code."
    return f"{advice}."
