"""What a card says of other processes: its leading sentence, and their table."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llmprof_magic.analysis.metrics.children import (
    children_cpu_s,
    children_did_the_work,
    children_of,
    has_childrens_models,
)
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.analysis.run.processes import process_rows
from llmprof_magic.data.metrics import title_of
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import printable, show
from llmprof_magic.render.spec.report import Fold, Table, joined

_MAX_ROWS = 10
_COLUMNS = ("cpu_s", "ram_peak_bytes", "vram_peak_bytes", "torch_peak_bytes", "output_tokens")
SHARED_PAGES = (
    f"{title_of('ram_peak_bytes')} is that of one process, with the pages that it shares. "
    f"{title_of('children_ram_peak_bytes')} counts a shared page once, so after a fork it can be "
    "the lower."
)


def who_worked(recording: Recording) -> str:
    """Return a sentence that names the child processes, if they did the work."""
    if not children_did_the_work(recording):
        return ""
    children = children_of(recording)
    busiest = max(children, key=lambda child: child.cpu_s or 0.0, default=None)
    who = "Child processes did the work"
    alike = [child for child in children if busiest and child.program == busiest.program]
    # The time may be that of children that were too brief to be seen.
    if busiest and sum(each.cpu_s or 0.0 for each in alike) >= children_cpu_s(recording) / 3:
        ranks = {child.rank for child in alike} - {None}
        program = printable(busiest.program, 60)
        if len(ranks) > 1:
            who = f"The work was done by {len(ranks)} ranks ({program})"
        elif len(alike) > 1:
            who = f"The work was done by {len(alike)} child processes ({program})"
        else:
            who = f"The work was done by a child process ({program})"
    if (own_s := recording.counters.cpu_s) is None:
        return f"{who}."
    theirs, own = show("_s", children_cpu_s(recording)), show("_s", own_s)
    return f"{who}. Children used {theirs} of CPU time, and this process {own}."


def process_folds(analysis: Analysis, said: Collection[str]) -> Iterator[Fold]:
    """Many kernels have an idle child, which is no reason for a table. `said` is not repeated."""
    recording = analysis.recording
    if not (children_did_the_work(recording) or has_childrens_models(recording)):
        return
    own, *children = process_rows(analysis)
    shown = sorted(children, key=lambda row: -(row["cpu_s"] or 0))[: _MAX_ROWS - 1]
    rows = [own | {"program": "this process"}, *(row for row in children if row in shown)]
    keys = [key for key in _COLUMNS if any(row[key] for row in rows)]
    body = [[_name(row), str(row["pid"]), *(_cell(key, row) for key in keys)] for row in rows]
    table = Table.of(["Process", "PID", *map(title_of, keys)], body)
    rest = f"The busiest of {len(children):,} children; the result's `.processes` has them all."
    if table and children:
        notes = [rest] * (len(shown) < len(children))
        notes += [SHARED_PAGES] * (analysis.summary["children_ram_peak_bytes"] is not None)
        yield Fold("Processes", table=table, notes=[note for note in notes if note not in said])


def _name(row: Mapping[str, Any]) -> str:
    rank = None if row["rank"] is None else f"rank {row['rank']}"
    return joined(rank, printable(row["program"], 60))


def _cell(key: str, row: Mapping[str, Any]) -> str:
    return "" if row[key] is None else show(key, row[key])
