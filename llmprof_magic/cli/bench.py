"""Measure transformers models, each in a fresh process."""

import argparse
import sys

from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.job import ModelOptions
from llmprof_magic.bench.prompts import PromptFile, read_prompts
from llmprof_magic.cli import output
from llmprof_magic.comparison import Comparison
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import printable
from llmprof_magic.display.progress import TerminalProgress
from llmprof_magic.errors import OptionError
from llmprof_magic.options import RepeatOptions, SamplingOptions, checked_count
from llmprof_magic.profile import Profile


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Repeat a flag to give several values. The default is a warm-up of one batch and 5 runs, "
        "or 1 run for one model on a file. Each of --threads reads every prompt."
    )
    add = parser.add_argument
    add("--model", metavar="ID_OR_FOLDER", action="append", required=True, help="One or several.")
    ModelOptions.add_flags(parser)
    add("--prompts", dest="file", metavar="FILE", help="Text, CSV, TSV or JSON Lines.")
    add("--column", metavar="NAME", help="The file's column or key. Default: prompt or text.")
    add("--encoding", metavar="NAME", help="The file's encoding. Default: detected.")
    add("--limit", metavar="N", type=int, help="Use the first N prompts.")
    add("--stop-at-end", action="store_true", help="Let a sequence stop at its end token.")
    add("--trust-remote-code", action="store_true", help="Let a model run its own code.")
    add("--metric", metavar="KEY", help="The summary key to compare by.")
    add("--framework", choices=["huggingface"], type=str.lower, help=argparse.SUPPRESS)
    RepeatOptions.add_flags(parser)
    SamplingOptions.add_flags(parser)
    output.add_options(parser)


def act(given: argparse.Namespace) -> int:
    source = _prompts(given)
    options = dict(vars(given))
    options |= {
        "prompts": source.prompts or None,
        "model_kwargs": {"trust_remote_code": given.trust_remote_code},
        "generate_kwargs": {"min_new_tokens": 0} if given.stop_at_end else None,
    }
    several = any(len(options.get(key, ())) > 1 for key in ("model", "dtypes", "batch_sizes"))
    if given.file and not several:
        options.setdefault("repeat", 1)
    grid = Grid(given.model, options, given.metric)
    progress = TerminalProgress()
    try:
        grid.run(progress)
    finally:  # An interrupt keeps the finished rows.
        progress.close(None)
        status = _deliver(grid, source.notes, given) if grid.measured else 1
    return status


def _prompts(given: argparse.Namespace) -> PromptFile:
    limit = None if given.limit is None else checked_count("--limit", given.limit)
    typed = vars(given).get("prompts", [])
    if given.file and typed:
        raise OptionError("Give either --prompt or --prompts, not both.")
    if given.file:
        return read_prompts(given.file, column=given.column, limit=limit, encoding=given.encoding)
    if given.column or given.encoding:
        raise OptionError(
            "--column and --encoding describe the file of --prompts, and there is none."
        )
    return PromptFile(typed[:limit], [])


def _deliver(grid: Grid, notes: list[Note], given: argparse.Namespace) -> int:
    rows = list(grid.measured.values())
    failures = [row.recording.error or "" for row in rows if row.recording.status != "ok"]
    for cause in dict.fromkeys(failures):
        print(f"llmprof: {printable(cause, 600)}", file=sys.stderr)
    if not any(row.recording.started_at for row in rows):
        return 1
    result: Profile | Comparison
    if grid.size > 1:
        data = grid.data()
        data.add_notes(notes)
        result = Comparison(data)
    else:
        rows[0].recording.add_notes(notes)
        result = Profile(rows[0].recording)
        for text in () if given.json else rows[0].texts:
            lines = (printable(line, 10**6) for line in text.split("\n"))
            print("Output:", "\n".join(lines).strip(), end="\n\n")
    return output.deliver(result, given) or int(bool(failures))
