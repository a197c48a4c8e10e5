"""Print, convert or compare saved results."""

import argparse
import contextlib
from typing import Any

from llmprof_magic.cli import output
from llmprof_magic.comparison import compare
from llmprof_magic.data.storage import IsATraceError
from llmprof_magic.results import load
from llmprof_magic.trace_profile import read_trace


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="Results saved as .json, or one torch.profiler trace.",
    )
    parser.add_argument("--metric", metavar="KEY", help="The summary key to compare by.")
    output.add_options(parser)


def act(given: argparse.Namespace) -> int:
    results = [_opened(file) for file in given.files]
    alone = len(results) == 1 and given.metric is None
    return output.deliver(results[0] if alone else compare(*results, metric=given.metric), given)


def _opened(file: str) -> Any:
    if not file.lower().endswith(".gz"):
        with contextlib.suppress(IsATraceError):
            return load(file)
    return read_trace(file)
