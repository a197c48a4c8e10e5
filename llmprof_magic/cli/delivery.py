"""Printing a result, and saving it."""

from __future__ import annotations

import argparse
import json
import sys

from llmprof_magic.comparison import Comparison, contrast_of
from llmprof_magic.errors import FileError
from llmprof_magic.profile import Profile
from llmprof_magic.views.export import ENDINGS, checked_target


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        "--output_file",
        "--save",
        metavar="PATH",
        type=checked_target,
        action="append",
        default=[],
        help=f"Save as {ENDINGS}; repeatable.",
    )
    parser.add_argument(
        "--json", action="store_true", help="Print the summary, or the table's rows, as JSON."
    )


def deliver(result: Profile | Comparison, given: argparse.Namespace) -> int:
    """The exit status: 1 if a file could not be written. The others are, and it is printed."""
    status = 0
    for path in given.output:
        try:
            result.save(path)
        except FileError as error:
            print(f"llmprof: {error}", file=sys.stderr)
            status = 1
    if given.json:
        figures = result.summary if isinstance(result, Profile) else contrast_of(result).rows
        print(json.dumps(figures, indent=2, allow_nan=False))
    else:
        print(result)
    return status
