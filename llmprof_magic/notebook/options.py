"""The magic's options. One parser serves both the magic and its help."""

from __future__ import annotations

import argparse
import difflib
import keyword
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from llmprof_magic.capture.settings import DEFAULT_INTERVAL_S
from llmprof_magic.errors import OptionError
from llmprof_magic.views.export import checked_target

# Quotes group as in a shell, but a backslash is just a letter, as Windows paths need.
_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


@dataclass(frozen=True)
class Options:
    name: str | None
    label: str | None
    interval: float
    gpu: list[int] | None
    no_live: bool
    quiet: bool
    no_text: bool
    no_reset_peaks: bool
    save: list[Path]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:]}.")


_PARSER = _Parser(add_help=False, allow_abbrev=False)
_PARSER.add_argument("name", nargs="?")
_ACTIONS = [
    _PARSER.add_argument(
        "--label",
        metavar="TEXT",
        help="Name in charts and tables. Default: NAME, else the model's.",
    ),
    _PARSER.add_argument(
        "--interval",
        metavar="S",
        type=float,
        default=DEFAULT_INTERVAL_S,
        help="Seconds between samples, 0.005 to 60; GPUs at most every 0.05. Default: 0.1.",
    ),
    _PARSER.add_argument(
        "--gpu",
        metavar="I",
        type=int,
        action="append",
        help="A GPU's index in nvidia-smi; repeatable. Default: all that the process can see.",
    ),
    _PARSER.add_argument("--no-live", action="store_true", help="Show only the final card."),
    _PARSER.add_argument("--quiet", action="store_true", help="Show nothing."),
    _PARSER.add_argument(
        "--no-text", action="store_true", help="Keep no generated tokens. Prompts are never kept."
    ),
    _PARSER.add_argument(
        "--no-reset-peaks",
        action="store_true",
        help="Leave torch's and the system's peak counters alone; peaks may be lower bounds.",
    ),
    _PARSER.add_argument(
        "--save",
        metavar="PATH",
        type=checked_target,
        action="append",
        default=[],
        help="Also save as .json, .html, .png, .svg, .csv or .trace.json; repeatable.",
    ),
]
_BY_FLAG = {action.option_strings[0]: action for action in _ACTIONS}


def option_help() -> str:
    return "\n".join(
        f"{flag} {action.metavar or ''}".rstrip() + f"\n    {action.help}"
        for flag, action in _BY_FLAG.items()
    )


def parse(line: str) -> Options:
    """Raises an `LLMProfError` that names what is wrong."""
    words = _words(line)
    for word in words:
        if re.match(r"--?[^\d.\s]\S*$", flag := word.partition("=")[0]) and flag not in _BY_FLAG:
            close = difflib.get_close_matches(flag, _BY_FLAG, 1, 0.7)
            hint = f"Did you mean {close[0]}?" if close else "%%llmprof? lists the options."
            raise OptionError(f"Unknown option {flag}. {hint}")
    known, extra = _PARSER.parse_known_args(words)
    if extra:
        raise OptionError(
            f"Unexpected {extra[0]!r}: give one variable name, and quote text that has spaces."
        )
    options = Options(**vars(known))
    name = options.name
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise OptionError(f"{name!r} is not a valid variable name. For other text, use --label.")
    return options


def split_statement(line: str) -> tuple[str, str]:
    """The leading options of the line form, and the statement, which is left as typed."""
    end = 0
    while (word := _WORD.match(line, end)) and word[1].startswith("--"):
        if word[1] == "--":
            return line[:end], line[word.end() :].strip()
        end = word.end()
        action = _BY_FLAG.get(word[1])
        if action and action.metavar and (value := _WORD.match(line, end)):
            end = value.end()
    return line[:end], line[end:].strip()


def _words(line: str) -> list[str]:
    words: list[str] = []
    end = 0
    while word := _WORD.match(line, end):
        if word[1].startswith("#"):
            return words
        words.append(_QUOTED.sub(lambda quoted: quoted[0][1:-1], word[1]))
        end = word.end()
    if line[end:].strip():
        raise OptionError(f"A quote is not closed: {line[end:].strip()}")
    return words
