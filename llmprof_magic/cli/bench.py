"""Measure models, each in a fresh process."""

import argparse
import sys
from typing import Any

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.api.profile import Profile
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.job import GridOptions
from llmprof_magic.bench.models.names import UNCHANGED
from llmprof_magic.cli import models, output
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import printable
from llmprof_magic.display.progress import TerminalProgress
from llmprof_magic.options import number_or_name, split_key_value

_BOOLEANS = {"true": True, "false": False}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Repeat a flag to give several values. The default is a warm-up of one batch and 5 runs, "
        "or 1 run for one model with --prompts. With --threads, each thread runs every prompt."
    )
    add = parser.add_argument
    add("--model", action="append", required=True, help="A hub id, folder or GGUF file.")
    add(
        "--variant",
        metavar="KEY=VALUE,...",
        action="append",
        default=[],
        help="A row to compare with the unchanged model, such as dtype=float16,compile=true.",
    )
    GridOptions.add_flags(parser)
    add("--metric", metavar="KEY", help="The summary key to compare by.")
    add("--framework", choices=["huggingface"], type=str.lower, help=argparse.SUPPRESS)
    models.add_options(parser)


def act(given: argparse.Namespace) -> int:
    options, notes = models.options_of(given)
    if given.variant:
        options["variants"] = {UNCHANGED: {}} | {text: _settings(text) for text in given.variant}
    kinds = ("model", "dtypes", "batch_sizes", "variants")
    if given.file and not any(len(options.get(key, ())) > 1 for key in kinds):
        options.setdefault("repeat", 1)
    grid = Grid(given.model, options, given.metric)
    progress = TerminalProgress()
    try:
        grid.run(progress)
    finally:  # An interrupt keeps the finished rows.
        progress.close(None)
        status = _deliver(grid, notes, given)
    return status


def _settings(text: str) -> dict[str, Any]:
    """Parse the value of --variant, such as "torch_threads=2,compile=true"."""
    pairs = (split_key_value(part, "--variant takes KEY=VALUE,...") for part in text.split(","))
    return {key: _BOOLEANS.get(value.lower(), number_or_name(value)) for key, value in pairs}


def _deliver(grid: Grid, notes: list[Note], given: argparse.Namespace) -> int:
    data = grid.data()
    rows = data.rows
    failures = [row.recording.error or "" for row in rows if row.recording.status != "ok"]
    for cause in dict.fromkeys(failures):
        print(f"llmprof: {printable(cause, 600)}", file=sys.stderr)
    if not any(row.recording.started_at for row in rows):
        return 1
    result: Profile | Comparison
    if grid.size > 1 or rows[0].quality:
        data.add_notes(notes)
        result = Comparison(data)
    else:
        rows[0].recording.add_notes(notes)
        result = Profile(rows[0].recording)
        for text in () if given.json else rows[0].outputs:
            lines = (printable(line, 10**6) for line in text.split("\n"))
            print("Output:", "\n".join(lines).strip(), end="\n\n")
    return output.deliver(result, given) or int(bool(failures))
