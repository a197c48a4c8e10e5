"""Finding the prompt in a record: its field, or the user's first turn of a conversation."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from llmprof_magic.data import limits
from llmprof_magic.data.units import listed
from llmprof_magic.errors import FileError

_TEXT_NAMES = ("prompt", "text", "input", "input text", "question", "sentence", "instruction")
_CONVERSATION_NAMES = ("messages", "conversations", "conversation", "turns", "prompts")
_SYSTEM_NAMES = ("system", "system prompt", "system instruction", "systeminstruction")
_USERS = ("user", "human", "prompter")
_SYSTEMS = ("system", "developer")


class NoPromptError(FileError):
    """One record has no prompt. Readers yield this in its place, and go on to the next."""


class Prompt(str):
    """A prompt, with the system prompt that a chat template puts before it."""

    system = ""

    def __new__(cls, text: str, system: str = "") -> "Prompt":
        prompt = super().__new__(cls, text)
        if system:  # An instance with attributes takes several times the memory.
            prompt.system = system
        return prompt


Found = Prompt | NoPromptError


def lines_of(text: IO[str], longest: int = limits.MAX_TEXT_BYTES + 1) -> Iterator[str]:
    """Yield the lines from the beginning, without byte order marks or a final Ctrl-Z."""
    text.seek(0)
    while line := text.readline(longest):
        limits.check_text(len(line), "one of its lines")
        yield line.lstrip("\ufeff").rstrip("\x1a")


@functools.lru_cache(maxsize=256)
def normalized(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def indexes_of(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if normalized(name) in wanted]


def names_prompts(names: Sequence[str], column: str | None) -> bool:
    """Whether one of these is `column`, or else a usual name for prompts, in any letter case."""
    wanted = [normalized(column)] if column else [*_TEXT_NAMES, *_CONVERSATION_NAMES]
    return bool(indexes_of(names, wanted))


class Fields(NamedTuple):
    """The column indexes of the prompt, of an input that follows it, and of a system prompt."""

    prompt: int
    input: int | None
    system: int | None

    @classmethod
    def among(cls, names: Sequence[str], column: str | None) -> "Fields":
        system = next(iter(indexes_of(names, _SYSTEM_NAMES)), None)
        tasks = indexes_of(names, ["instruction"])
        inputs = indexes_of(names, ["input"])
        if not column and len(tasks) == len(inputs) == 1:  # The Alpaca format.
            return cls(tasks[0], inputs[0], system)
        found = indexes_of(names, [normalized(column)] if column else _TEXT_NAMES)
        if not found and not column:
            found = indexes_of(names, _CONVERSATION_NAMES)
        if len(found) == 1:
            return cls(found[0], None, None if system == found[0] else system)
        if found:
            candidates = listed([repr(names[index].strip()) for index in found[:6]])
            fix = "rename one" if column else "choose one with column (--column)"
            raise FileError(f"the columns {candidates} could each be the prompts; {fix}")
        raise no_column(names, column)

    def prompt_of(self, values: Sequence[Any]) -> Prompt:
        first, more, system = (
            values[index] if index is not None and index < len(values) else None for index in self
        )
        prompt = prompt_in(first)
        if isinstance(system, list | dict):  # Some APIs take it in parts.
            system = _joined(system.get("parts") if isinstance(system, dict) else system)
        text = "\n\n".join(
            each for each in (prompt, more) if isinstance(each, str) and each.strip()
        )
        return Prompt(text, prompt.system or (system if isinstance(system, str) else ""))


def no_column(names: Sequence[str], column: str | None) -> NoPromptError:
    columns = listed([repr(name.strip()[:40]) for name in names[:12] if name.strip()]) or "none"
    if column:
        return NoPromptError(f"there is no column {column!r}; the columns are {columns}")
    return NoPromptError(
        f"no column is named prompt or text (the columns are {columns}); choose one with "
        "column (--column), or if it has one prompt a line and no header, end its name in .txt"
    )


def names_conversations(name: str) -> bool:
    """Whether a list under this name is one conversation. Under "prompts" it may be several."""
    return normalized(name) in _CONVERSATION_NAMES and normalized(name) != "prompts"


def conversation_in(cell: str) -> Any:
    """Return the conversation that a table's cell holds as JSON."""
    try:
        return json.loads(limits.checked_json(cell)) if cell.lstrip().startswith("[") else cell
    except ValueError:
        raise NoPromptError(
            "its conversation is not JSON; save the table as JSON Lines or Parquet"
        ) from None


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def prompt_in(value: Any) -> Prompt:
    """Return text as it is. From a list of turns or messages, return the user's first."""
    if isinstance(value, Prompt):
        return value
    if value is None or isinstance(value, str) or value != value:  # NaN is an empty cell.
        return Prompt(value if isinstance(value, str) else "")
    if is_message(value):
        return prompt_in([value])
    if not isinstance(value, list):
        raise NoPromptError(f"its prompt is of type {type(value).__name__}, not text")
    system = ""
    for turn in value:
        if isinstance(turn, str):
            return Prompt(turn)
        if not isinstance(turn, dict):
            raise NoPromptError(f"its prompt is a list of {type(turn).__name__}, not text")
        # LangChain gives the role as the type. For others, the type is "message" or "text".
        kind = turn["type"] if turn.get("type") in (*_SYSTEMS, "ai", "tool") else "user"
        role = normalized(str(turn.get("role") or turn.get("from") or kind))
        if role in _USERS:
            return Prompt(_text_of(turn), system)
        if role in _SYSTEMS:
            system = _text_of(turn)
    if value:
        raise NoPromptError("a conversation has no turn whose role is user or human")
    return Prompt("")


def _text_of(message: dict[str, Any]) -> str:
    keys = ("content", "value", "text", "parts")
    content = next((message[key] for key in keys if key in message), 0)
    if isinstance(content, list):
        return _joined(content)
    if not isinstance(content, str | None):
        raise NoPromptError("a message has no text under content or value")
    return content or ""


def _joined(parts: Any) -> str:
    """Return the text of a list of parts, some of which may be images."""
    if not isinstance(parts, list):
        return ""
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))
