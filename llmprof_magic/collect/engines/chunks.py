"""Reading an answer, or an item of a stream, in each protocol that servers speak."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from llmprof_magic.data.inference import highest

_REASONING = ("reasoning_content", "reasoning", "thinking")
_OUTPUT = ("content", "refusal", "tool_calls", "function_call", *_REASONING)
_FAILURES = (
    *("abort", "aborted", "error", "failed", "cancelled", "insufficient_system_resource"),
    *("content_filter", "refusal"),
)
# Events with no new output: framing, and the clients' helper events that repeat a raw event.
_SILENT = (
    *("ping", "content_block_start", "content_block_stop", "message_stop"),
    *("text", "thinking", "input_json", "citation", "signature"),
)
_REPEATS = ("content.", "refusal.", "tool_calls.", "logprobs.")


class Usage(NamedTuple):
    """The counts that an engine reported. None means that it did not."""

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    def updated(self, later: "Usage") -> "Usage":
        """Return these counts, with those that a later item gave in their place."""
        pairs = zip(self, later, strict=True)
        merged = Usage(*(old if new is None else new for old, new in pairs))
        # The last item may leave the cached tokens out of its prompt count, so keep the highest.
        return merged._replace(prompt_tokens=highest([self.prompt_tokens, later.prompt_tokens]))


class Chunk(NamedTuple):
    """What one item says. No text is kept."""

    choices: tuple[int, ...] = ()
    """The indexes of the choices for which it has output."""
    is_token: bool = False
    is_reasoning: bool = False
    ending: Literal["ok", "error", "queued"] | None = None
    """What the server says of the answer. A queued one goes on after the request has returned."""
    usage: Usage = Usage()
    from_server: bool = False
    ended_choices: tuple[int, ...] = ()


def _field(holder: Any, *path: str) -> Any:
    for name in path:
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder


def _count(holder: Any, *path: str) -> int | None:
    value = _field(holder, *path)
    return value if type(value) is int and 0 <= value < 2**31 else None


def _has(holder: Any, names: tuple[str, ...]) -> bool:
    return any(_field(holder, name) for name in names)


def _ending(*reasons: Any) -> Literal["ok", "error"] | None:
    return "error" if any(r in _FAILURES for r in reasons) else "ok" if any(reasons) else None


def read_chunk(item: Any) -> Chunk:
    if item is None or isinstance(item, str | bytes):
        return Chunk((0,) if item else ())
    if isinstance(item, numbers.Integral):
        return Chunk((0,), is_token=True)
    chunk = _read_protocol(item)
    return Chunk((0,)) if chunk is None else chunk._replace(from_server=True)


def _read_protocol(item: Any) -> Chunk | None:
    kind = _field(item, "type")
    kind = kind if isinstance(kind, str) else ""
    if kind.startswith("response.") or _field(item, "object") == "response":
        return _read_responses(item, kind)
    if kind in ("message", "message_start", "message_delta", "content_block_delta"):
        return _read_anthropic(item, kind)
    if kind == "chunk" and (inner := _field(item, "chunk")) is not None:
        return _read_completions(inner)
    if kind == "error":
        return Chunk(ending="error")
    # A user's own {"type": "text", ...} is output. The helpers' events are objects.
    is_users_text = kind == "text" and isinstance(item, Mapping)
    if (kind in _SILENT and not is_users_text) or kind.startswith(_REPEATS):
        return Chunk()
    if isinstance(_field(item, "choices"), list) or _field(item, "usage") is not None:
        return _read_completions(item)
    return _read_ollama(item) if isinstance(_field(item, "done"), bool) else None


def _read_completions(item: Any) -> Chunk:
    """OpenAI's chat and text completions, which vLLM, llama.cpp, TGI and others speak too."""
    choices, usage = _field(item, "choices") or [], _field(item, "usage")
    filled = [c for c in choices if _field(c, "text") or _has(_field(c, "delta"), _OUTPUT)]
    cached = _count(usage, "prompt_tokens_details", "cached_tokens")
    others = (_count(item, "timings", "cache_n"), _count(usage, "prompt_cache_hit_tokens"))
    return Chunk(
        choices=tuple(_count(choice, "index") or 0 for choice in filled),
        is_reasoning=any(_has(_field(choice, "delta"), _REASONING) for choice in filled),
        ending=_ending(*(_field(choice, "finish_reason") for choice in choices)),
        ended_choices=tuple(_count(c, "index") or 0 for c in choices if _field(c, "finish_reason")),
        usage=Usage(
            # Some servers send zeros until the end.
            _count(usage, "prompt_tokens") or None,
            _count(usage, "completion_tokens") or None,
            next((count for count in (cached, *others) if count is not None), None),
            _count(usage, "completion_tokens_details", "reasoning_tokens"),
        ),
    )


def _read_responses(item: Any, kind: str) -> Chunk:
    """OpenAI's Responses API."""
    if kind.endswith(".delta"):
        return Chunk((0,) if _field(item, "delta") else (), is_reasoning="reasoning" in kind)
    response = _field(item, "response") if kind else item
    status = kind.removeprefix("response.") or _field(item, "status")
    usage = _field(response, "usage")
    has_ended = status in ("completed", "incomplete", *_FAILURES)
    ending = (
        _ending(status, _field(response, "incomplete_details", "reason")) if has_ended else None
    )
    return Chunk(
        ending="queued" if not kind and status in ("queued", "in_progress") else ending,
        usage=Usage(
            _count(usage, "input_tokens") or None,
            _count(usage, "output_tokens") or None,
            _count(usage, "input_tokens_details", "cached_tokens"),
            _count(usage, "output_tokens_details", "reasoning_tokens"),
        ),
    )


def _read_anthropic(item: Any, kind: str) -> Chunk:
    """Anthropic's Messages API, whose input count leaves out what the cache read or wrote."""
    delta = _field(item, "delta")
    if kind == "content_block_delta":
        output = _has(delta, ("text", "thinking", "partial_json"))
        return Chunk((0,) if output else (), is_reasoning=_has(delta, _REASONING))
    starts = kind == "message_start"
    usage = _field(item, "message", "usage") if starts else _field(item, "usage")
    fresh, read, written = (
        _count(usage, f"{prefix}input_tokens") for prefix in ("", "cache_read_", "cache_creation_")
    )
    return Chunk(
        ending=_ending(_field(item, "stop_reason"), _field(delta, "stop_reason")),
        usage=Usage(
            None if fresh is None else (fresh + (read or 0) + (written or 0)) or None,
            None if starts else _count(usage, "output_tokens") or None,
            read,
        ),
    )


def _read_ollama(item: Any) -> Chunk:
    holders = (item, _field(item, "message"))
    output = _field(item, "response") or any(_has(holder, _OUTPUT) for holder in holders)
    return Chunk(
        choices=(0,) if output else (),
        is_reasoning=any(_has(holder, _REASONING) for holder in holders),
        ending=_ending(_field(item, "done_reason") or "stop") if _field(item, "done") else None,
        usage=Usage(_count(item, "prompt_eval_count") or None, _count(item, "eval_count") or None),
    )
