"""The prompt in a record: which field holds it, and the user's first turn of a conversation."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from llmprof_magic.data.units import MIB, listed
from llmprof_magic.errors import FileError

_TEXTS = ("prompt", "text", "input", "input text", "question", "sentence", "instruction")
_CONVERSATIONS = ("messages", "conversations", "conversation", "turns", "prompts")
_SYSTEM = ("system", "system prompt")
_LONGEST_LINE = 256 * MIB


class Prompt(str):
    """A prompt, with the system text that a chat template puts before it."""

    system: str

    def __new__(cls, text: str, system: str = "") -> "Prompt":
        prompt = super().__new__(cls, text)
        prompt.system = system
        return prompt


def lines_of(text: IO[str], longest: int = _LONGEST_LINE) -> Iterator[str]:
    """Yield the lines from the beginning, without the marks that open and end a Windows file."""
    text.seek(0)
    while line := text.readline(longest):
        if len(line) == _LONGEST_LINE:
            raise FileError("it has a line of over 256 MiB")
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _places(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [place for place, name in enumerate(names) if _plain(name) in wanted]


def names_prompts(names: Sequence[str], column: str | None) -> bool:
    """Whether one of these is `column`, or else a usual name for prompts, in any letter case."""
    return bool(_places(names, [_plain(column)] if column else [*_TEXTS, *_CONVERSATIONS]))


class Fields(NamedTuple):
    """The places in a record of the prompt, of the input that follows it, and of a system text."""

    prompt: int
    input: int | None
    system: int | None

    @classmethod
    def among(cls, names: Sequence[str], column: str | None) -> "Fields":
        system = next(iter(_places(names, _SYSTEM)), None)
        tasks, inputs = _places(names, ["instruction"]), _places(names, ["input"])
        if not column and len(tasks) == len(inputs) == 1:  # Alpaca's form.
            return cls(tasks[0], inputs[0], system)
        found = _places(names, [_plain(column)] if column else _TEXTS)
        if not found and not column:
            found = _places(names, _CONVERSATIONS)
        if len(found) == 1:
            return cls(found[0], None, None if system == found[0] else system)
        if found:
            both = listed([repr(names[place].strip()) for place in found[:6]])
            fix = "rename one" if column else "choose one with column (--column)"
            raise FileError(f"the columns {both} could each be the prompts; {fix}")
        there = listed([repr(name.strip()[:40]) for name in names[:12] if name.strip()]) or "none"
        if column:
            raise FileError(f"there is no column {column!r}; the columns are {there}")
        raise FileError(
            f"no column is named prompt or text (the columns are {there}); choose one with column "
            "(--column), or for a file of one prompt a line and no header, end its name in .txt"
        )

    def prompt_of(self, values: Sequence[Any]) -> Prompt:
        first, more, system = (
            values[place] if place is not None and place < len(values) else None for place in self
        )
        prompt = prompt_in(first)
        text = "\n\n".join(
            each for each in (prompt, more) if isinstance(each, str) and each.strip()
        )
        return Prompt(text, prompt.system or (system if isinstance(system, str) else ""))


def names_conversations(name: str) -> bool:
    return _plain(name) in _CONVERSATIONS[:-1]


def conversation_in(cell: str) -> Any:
    """Return the conversation that a table's cell holds as JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.lstrip().startswith("[") else cell
    raise FileError("its conversations are not JSON; save them as JSON Lines or Parquet")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def prompt_in(value: Any) -> Prompt:
    """Return a text as it is, and of turns or messages the user's first."""
    if value is None or isinstance(value, str) or value != value:
        return Prompt(value if isinstance(value, str) else "")
    if not isinstance(value, list):
        raise FileError(f"its prompt is a {type(value).__name__}, not text")
    system = ""
    for turn in value:
        if isinstance(turn, str):
            return Prompt(turn)
        if not isinstance(turn, dict):
            raise FileError(f"its prompt is a list of {type(turn).__name__}, not text")
        role = _plain(str(turn.get("role") or turn.get("from") or "user"))
        if role in ("user", "human", "prompter"):
            return Prompt(_text_of(turn), system)
        if role in ("system", "developer"):
            system = _text_of(turn)
    if value:
        raise FileError("a conversation has no turn whose role is user or human")
    return Prompt("")


def _text_of(message: dict[str, Any]) -> str:
    content = next((message[key] for key in ("content", "value", "text") if key in message), 0)
    if isinstance(content, list):  # Parts, of which some may be pictures.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(part for part in parts if isinstance(part, str))
    if not isinstance(content, str | None):
        raise FileError("a message has no text under content or value")
    return content or ""
