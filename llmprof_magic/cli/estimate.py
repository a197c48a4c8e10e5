"""Say whether a model will fit on a card and how fast it will be, from its config alone."""

import argparse
import json

from llmprof_magic.api.history import load
from llmprof_magic.bench.estimate import estimate_from_flags
from llmprof_magic.bench.estimate.options import EstimateOptions


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="A hub id, or a folder that holds a config.json.")
    EstimateOptions.add_flags(parser)
    add("--like", metavar="FILE", help="A saved profile from your machine, to calibrate the speed.")
    add("--json", action="store_true", help="Print the figures as JSON.")


def act(given: argparse.Namespace) -> int:
    like = load(given.like) if given.like else None
    result = estimate_from_flags(given.model, like, vars(given))
    print(json.dumps(result, indent=2, allow_nan=False) if given.json else result)
    return 0
