"""Find the best way to run a model on this machine, and print the code that sets it up."""

import argparse

from llmprof_magic.api.comparison import Comparison
from llmprof_magic.bench.tuning.options import TuneOptions
from llmprof_magic.bench.tuning.search import Search
from llmprof_magic.cli import models, output
from llmprof_magic.display.progress import TerminalProgress
from llmprof_magic.errors import OptionError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", nargs="?", help="A hub id, folder or GGUF file.")
    parser.add_argument("--model", metavar="MODEL", help="Another way to give MODEL.")
    TuneOptions.add_flags(parser)
    models.add_options(parser)


def act(given: argparse.Namespace) -> int:
    if bool(given.name) == bool(given.model):
        raise OptionError("Name one model to tune.")
    options, notes = models.options_of(given)
    search = Search(given.name or given.model, options, "--budget-s")
    progress = TerminalProgress()
    try:
        search.run(progress)
    finally:  # An interrupt keeps the best so far.
        progress.close(None)
        result = Comparison(data := search.data())
        data.add_notes(notes)
        status = output.deliver(result, given) if data.rows else 1
    return status or int(result.best is None)
