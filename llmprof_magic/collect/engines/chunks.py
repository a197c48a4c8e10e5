"""Reading an item of a stream: whether it brings output, and any counts that the engine gives."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

_OUTPUT = (
    "content",
    "reasoning_content",
    "reasoning",
    "thinking",
    "refusal",
    "tool_calls",
    "function_call",
)


class Chunk(NamedTuple):
    """What one item of a stream says. No text is kept."""

    choices: tuple[int, ...] = ()
    """The choices that it brings output for."""
    is_token: bool = False
    finishes: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _count(holder: Any, name: str) -> int | None:
    value = _field(holder, name)
    return value if type(value) is int and 0 <= value < 2**31 else None


def _brings_output(message: Any) -> bool:
    return any(_field(message, name) for name in _OUTPUT)


def read_chunk(item: Any) -> Chunk:
    if item is None or isinstance(item, str | bytes):
        return Chunk((0,) if item else ())
    if isinstance(item, numbers.Integral):
        return Chunk((0,), is_token=True)
    choices, usage = _field(item, "choices"), _field(item, "usage")
    if isinstance(choices, list) or usage is not None:  # As OpenAI, vLLM and llama.cpp send them.
        choices = choices or []
        filled = [c for c in choices if _field(c, "text") or _brings_output(_field(c, "delta"))]
        return Chunk(
            choices=tuple(_count(choice, "index") or 0 for choice in filled),
            finishes=any(_field(choice, "finish_reason") for choice in choices),
            prompt_tokens=_count(usage, "prompt_tokens"),
            output_tokens=_count(usage, "completion_tokens"),
            cached_tokens=_count(_field(usage, "prompt_tokens_details"), "cached_tokens"),
        )
    if isinstance(done := _field(item, "done"), bool):  # As Ollama does.
        output = _field(item, "response") or _field(item, "thinking")
        return Chunk(
            choices=(0,) if output or _brings_output(_field(item, "message")) else (),
            finishes=done,
            prompt_tokens=_count(item, "prompt_eval_count"),
            output_tokens=_count(item, "eval_count"),
        )
    return Chunk((0,))
