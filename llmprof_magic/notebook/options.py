"""The magic's options. One parser serves both the magic and its help."""

from __future__ import annotations

import argparse
import difflib
import keyword
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llmprof_magic import arguments
from llmprof_magic.errors import OptionError
from llmprof_magic.views.export import ENDINGS, checked_target

# Quotes group as in a shell, but a backslash is just a letter, as Windows paths need.
_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_PYTHON = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|,\s*(?![\s#]|--)|[^"']""")
_REPEATING = ("repeat", "warmup", "duration", "threads", "sweep")


class Options(argparse.Namespace):
    name: str | None
    no_live: bool
    quiet: bool
    save: list[Path]
    repeat: int | None
    warmup: int | None
    duration: float | None
    threads: int | str | None
    sweep: list[str]
    metric: str | None

    @property
    def sampling(self) -> dict[str, Any]:
        label = self.name if self.label is None else self.label
        return arguments.sampling_of(self) | {"label": label}

    @property
    def repeats(self) -> bool:
        return any(getattr(self, name) not in (None, []) for name in _REPEATING)


def _number_or_name(word: str) -> int | str:
    return int(word) if re.fullmatch(r"-?\d{1,9}", word) else word


def _parser() -> arguments.Parser:
    parser = arguments.Parser(add_help=False)
    add = parser.add_argument
    add("name", nargs="?")
    arguments.add_sampling(parser)
    add("--no-live", action="store_true", help="Show only the final card.")
    add("--quiet", action="store_true", help="Show nothing.")
    saving = f"Also save as {ENDINGS}; repeatable."
    add("--save", metavar="PATH", type=checked_target, action="append", default=[], help=saving)
    add("--repeat", metavar="N", type=int, help="Measure N runs.")
    add("--warmup", metavar="N", type=int, help="Run N times first, outside the figures.")
    add("--duration", metavar="S", type=float, help="Repeat until S seconds have passed.")
    add(
        "--threads",
        metavar="N",
        type=_number_or_name,
        help="Run on N threads at once, each on a copy of the namespace. N may be swept.",
    )
    add(
        "--sweep",
        metavar="VAR=A,B,...",
        action="append",
        default=[],
        help="Run once for each Python value, and compare the runs. Repeat it for a grid.",
    )
    add("--metric", metavar="KEY", help="The summary key that judges a sweep.")
    return parser


_PARSER = _parser()
_BY_FLAG = {
    action.option_strings[0]: action for action in _PARSER._actions if action.option_strings
}


def option_help() -> str:
    return "\n".join(
        f"{flag} {action.metavar or ''}".rstrip() + f"\n    {action.help}"
        for flag, action in _BY_FLAG.items()
    )


def parse(line: str) -> Options:
    """Raises an `LLMProfError` that names what is wrong."""
    words = list(_words(line))
    if (rest := line[words[-1].end if words else 0 :].strip()) and not rest.startswith("#"):
        raise OptionError(f"A quote is not closed: {rest}")
    for word in words:
        flag = word.text.partition("=")[0]
        if re.match(r"--?[^\d.\s]\S*$", flag) and flag not in _BY_FLAG:
            close = difflib.get_close_matches(flag, _BY_FLAG, 1, 0.7)
            hint = f"Did you mean {close[0]}?" if close else "%%llmprof? lists the options."
            raise OptionError(f"Unknown option {flag}. {hint}")
    options, extra = _PARSER.parse_known_args([word.text for word in words], Options())
    if extra:
        raise OptionError(
            f"Unexpected {extra[0]!r}: give one variable name, and quote text that has spaces."
        )
    name = options.name
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise OptionError(f"{name!r} is not a valid variable name. For other text, use --label.")
    if options.metric is not None and not options.sweep:
        raise OptionError("--metric judges the rows of a --sweep, and there is none.")
    return options


def asks_for_repeats(line: str) -> bool:
    """Unlike `parse` it has no side effects, and works before {variables} are expanded."""
    flags = {word.text.partition("=")[0] for word in _words(line)}
    return any(f"--{name}" in flags for name in _REPEATING)


def split_statement(line: str) -> tuple[str, str]:
    """The leading options of the line form, and the statement, which is left as typed."""
    end, words = 0, _words(line)
    for word in words:
        if word.text == "--":
            return line[:end], line[word.end :].strip()
        if not line[end:].lstrip().startswith("--"):
            break
        action = _BY_FLAG.get(word.text)
        end = (next(words, word) if action and action.metavar else word).end
    return line[:end], line[end:].strip()


class _Word(NamedTuple):
    text: str
    end: int


def _words(line: str) -> Iterator[_Word]:
    """Up to a comment, or a quote that is not closed."""
    end = 0
    while True:
        if flag := re.compile(r"\s*--sweep(=|\s+)(?=\w)").match(line, end):
            yield _Word("--sweep", flag.end())
            end = _end_of_values(line, flag.end())
            yield _Word(line[flag.end() : end], end)
        elif (word := _WORD.match(line, end)) and not word[1].startswith("#"):
            end = word.end()
            yield _Word(_QUOTED.sub(lambda quoted: quoted[0][1:-1], word[1]), end)
        else:
            return


def _end_of_values(line: str, end: int) -> int:
    """A sweep's values are Python: a space ends them, unless it is in brackets or after a comma."""
    depth = 0
    while (piece := _PYTHON.match(line, end)) and (depth > 0 or not piece[0].isspace()):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        end = piece.end()
    return end
