"""Notes on what following the children has missed, and on what it cost them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import psutil

from llmprof_magic.collect.children.report import Report
from llmprof_magic.collect.sensors import helper
from llmprof_magic.collect.system.identity import identify
from llmprof_magic.collect.system.processes import this_process
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import listed, show

_NOTES_OF_THE_PARENT = ("peak_not_reset", "peak_sampled")
_LEAST_WORK_S = 0.015  # CPU times advance in steps of 10 ms.
_NOTABLE_COST_S = 0.1
_NOTABLE_COST_SHARE = 0.1


def _cpu_s(process: psutil.Process) -> float:
    """Include the time of the children it has reaped, which is where a fork server's shows."""
    with contextlib.suppress(psutil.Error):
        return float(sum(process.cpu_times()[:4]))
    return 0.0


def python_children() -> dict[psutil.Process, float]:
    """Return the CPU time so far of each child that runs Python."""
    found = {}
    for child in this_process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.pid != helper.pid() and identify(child).is_python:
                found[child] = _cpu_s(child)
    return found


def notes_on(reports: Sequence[Report], earlier: Mapping[psutil.Process, float]) -> Iterator[Note]:
    """`earlier` is what `python_children` returned as the run began."""
    for report in reports:
        yield from (n for n in report.recording.coded_notes if n.code not in _NOTES_OF_THE_PARENT)
    if any(_cpu_s(child) - before_s > _LEAST_WORK_S for child, before_s in earlier.items()):
        yield Note(
            "children_unfollowed",
            "A Python child from before this run was at work, and its tokens are not counted. "
            "`--children` follows only new processes: start a pool in the cell, and anew in each "
            "repeat. The same holds for multiprocessing's fork server.",
        )
    if names := [report.process.name for report in reports if _was_cut_short(report)]:
        yield Note(
            "child_died",
            f"A child process ({listed(names[:4])}) ended in the middle of its work. The tokens "
            "of its last second or two may be missing.",
        )
    if len({report.process.rank for report in reports if _is_unmatched(report)} - {None}) > 1:
        yield Note(
            "ranks_added",
            "Some work of the ranks could not be compared, so it is added up. If they computed "
            "one answer together, as in tensor parallelism, it is counted once for each rank.",
        )
    cost_s = sum(report.following.cost_s for report in reports)
    whole_s = sum(report.process.cpu_s or 0.0 for report in reports)
    if cost_s > max(_NOTABLE_COST_S, _NOTABLE_COST_SHARE * whole_s):
        yield Note(
            "children_slowed",
            f"`--children` itself added about {show('_s', cost_s)} in all to the children's "
            "times, by starting in each child and reporting its work.",
        )


def _was_cut_short(report: Report) -> bool:
    is_open = any(call.status == "running" for call in report.recording.calls)
    return (is_open or report.following.may_lag) and report.has_died


def _is_unmatched(report: Report) -> bool:
    recording = report.recording
    return bool(recording.passes) or any(call.answer_id is None for call in recording.calls)
