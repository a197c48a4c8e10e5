"""The options that the magic and the command line share, so that each is described once."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from llmprof_magic.capture.settings import DEFAULT_INTERVAL_S
from llmprof_magic.errors import OptionError


class Parser(argparse.ArgumentParser):
    """A wrong call is an `OptionError` of one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}.")


def add_sampling(parser: argparse.ArgumentParser, *gpu_aliases: str) -> None:
    add = parser.add_argument
    add("--label", metavar="TEXT", help="The name in charts and tables.")
    add(
        "--interval",
        metavar="S",
        type=float,
        default=DEFAULT_INTERVAL_S,
        help="Seconds between samples, 0.005 to 60; GPUs at most every 0.05. Default: 0.1.",
    )
    add(
        "--gpu",
        *gpu_aliases,
        metavar="I",
        type=int,
        action="append",
        help="A GPU's index in nvidia-smi; repeatable. Default: all that the process can see.",
    )
    add(
        "--pid",
        metavar="PID",
        type=int,
        action="append",
        help="Also watch this process and its children, such as a model server; repeatable.",
    )
    add(
        "--cpu-watts",
        metavar="W",
        type=float,
        help="Where no sensor exists, estimate CPU power from this figure for full load.",
    )
    add("--no-text", action="store_true", help="Keep no generated tokens. Prompts are never kept.")
    add(
        "--no-reset-peaks",
        action="store_true",
        help="Leave torch's and the system's peak counters alone; peaks may be lower bounds.",
    )


def sampling_of(given: argparse.Namespace) -> dict[str, Any]:
    """As `Profiler` takes them."""
    return {
        "label": given.label,
        "interval": given.interval,
        "gpus": given.gpu,
        "pids": given.pid,
        "cpu_watts": given.cpu_watts,
        "keep_text": not given.no_text,
        "reset_peaks": not given.no_reset_peaks,
    }
