"""Measure transformers models, each in a fresh process."""

from __future__ import annotations

import argparse
import sys

from llmprof_magic import arguments
from llmprof_magic.bench.models import job
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.plan import Plan
from llmprof_magic.bench.prompts import PromptFile, read_prompts
from llmprof_magic.capture.settings import checked_count
from llmprof_magic.cli import delivery
from llmprof_magic.comparison import Comparison
from llmprof_magic.errors import OptionError
from llmprof_magic.profile import Profile
from llmprof_magic.views.headline import printable
from llmprof_magic.views.progress import TerminalProgress


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID_OR_FOLDER", action="append", required=True, help="Repeatable.")
    add("--dtype", action="append", help=f"{', '.join(job.DTYPES)}; repeatable.")
    add("--batch-size", "--batch_size", metavar="N", type=int, action="append", help="Repeatable.")
    add("--device", default="auto", help="auto, cpu, gpu, cuda:N or mps.")
    add("--task", choices=job.TASKS, default="generate")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--prompt", "--input_text", metavar="TEXT", action="append", help="Repeatable."
    )
    source.add_argument("--prompts", metavar="FILE", help="Text, CSV, TSV or JSON Lines.")
    add("--column", metavar="NAME", help="The file's column or key. Default: prompt or text.")
    add("--encoding", metavar="NAME", help="The file's encoding. Default: detected.")
    add("--limit", metavar="N", type=int, help="Use the first N prompts.")
    add("--chat", action="store_true", help="Put each prompt into the model's chat template.")
    add(
        "--max-new-tokens",
        metavar="N",
        type=int,
        default=job.USUAL_NEW_TOKENS,
        help="Every sequence gets this many. Default: %(default)s.",
    )
    add("--stop-at-end", action="store_true", help="Let a sequence stop at its end token.")
    add(
        "--repeat",
        metavar="N",
        type=int,
        help="Runs over the prompts. Default: 5; 1 for one model on a file.",
    )
    add(
        "--warmup",
        metavar="N",
        type=int,
        default=1,
        help="Unmeasured runs of one batch. Default: 1.",
    )
    add("--duration", metavar="S", type=float, help="Repeat until S seconds have passed.")
    add("--threads", metavar="N", type=int, default=1, help="Each thread reads every prompt.")
    add("--metric", metavar="KEY", help="The summary key to compare by.")
    add("--trust-remote-code", action="store_true", help="Let a model run its own code.")
    add("--framework", choices=["huggingface"], type=str.lower, help=argparse.SUPPRESS)
    arguments.add_sampling(parser, "--device-index")
    delivery.add_options(parser)


def act(given: argparse.Namespace) -> int:
    source = _prompts(given)
    several = any(len(each or ()) > 1 for each in (given.model, given.dtype, given.batch_size))
    usual = 1 if given.prompts and not several else 5
    grid = Grid(
        given.model,
        plan=Plan.checked(given.repeat, given.warmup, given.duration, given.threads, usual=usual),
        prompts=source.prompts or None,
        batch_sizes=given.batch_size or 1,
        dtypes=given.dtype or "auto",
        max_new_tokens=given.max_new_tokens,
        device=given.device,
        task=given.task,
        chat=given.chat,
        model_kwargs={"trust_remote_code": given.trust_remote_code},
        generate_kwargs={"min_new_tokens": 0} if given.stop_at_end else None,
        metric=given.metric,
        **arguments.sampling_of(given),
    )
    progress = TerminalProgress()
    try:
        grid.run(progress)
    finally:  # An interrupt keeps the finished rows.
        progress.close(None)
        status = _deliver(grid, source.notes, given) if grid.measured else 1
    return status


def _prompts(given: argparse.Namespace) -> PromptFile:
    limit = None if given.limit is None else checked_count("--limit", given.limit)
    if given.prompts:
        return read_prompts(
            given.prompts, column=given.column, limit=limit, encoding=given.encoding
        )
    if given.column or given.encoding:
        raise OptionError(
            "--column and --encoding describe the file of --prompts, and there is none."
        )
    return PromptFile((given.prompt or [])[:limit], [])


def _deliver(grid: Grid, notes: list[str], given: argparse.Namespace) -> int:
    rows = list(grid.measured.values())
    failures = [row.recording.error or "" for row in rows if row.recording.status != "ok"]
    for cause in dict.fromkeys(failures):
        print(f"llmprof: {printable(cause, 600)}", file=sys.stderr)
    if not any(row.recording.started_at for row in rows):
        return 1
    result: Profile | Comparison
    if grid.size > 1:
        lineup = grid.lineup()
        lineup.notes += notes
        result = Comparison(lineup)
    else:
        rows[0].recording.notes += notes
        result = Profile(rows[0].recording)
        for text in () if given.json else rows[0].texts:
            lines = (printable(line, 10**6) for line in text.split("\n"))
            print("Output:", "\n".join(lines).strip(), end="\n\n")
    return delivery.deliver(result, given) or int(bool(failures))
