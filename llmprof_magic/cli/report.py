"""Print, convert or compare saved results."""

import argparse

from llmprof_magic.cli import output
from llmprof_magic.comparison import compare
from llmprof_magic.results import load


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="Results saved as .json.")
    parser.add_argument("--metric", metavar="KEY", help="The summary key to compare by.")
    output.add_options(parser)


def act(given: argparse.Namespace) -> int:
    results = [load(file) for file in given.files]
    alone = len(results) == 1 and given.metric is None
    return output.deliver(results[0] if alone else compare(*results, metric=given.metric), given)
