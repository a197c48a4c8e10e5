"""Hooks into onnxruntime-genai, whose user drives the loop: append tokens, and ask for the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.chunks import Usage
from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import (
    RequestRecorder,
    failing_with,
    suppress_outer_stream,
)
from llmprof_magic.collect.events.recorder import guard, note_all, running
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.inference import Engine
from llmprof_magic.data.model_info import Model

_ENGINE = Engine("onnxruntime_genai", sees_steps=True)
_COUNTING = "Counting the tokens of onnxruntime-genai"


@dataclass
class _Turn:
    """A generator's latest requests, one for each row."""

    model: Model = field(default_factory=lambda: Model("onnxruntime-genai"))
    requests: list[RequestRecorder] = field(default_factory=list)
    answering: bool = False

    def end(self) -> None:
        self.answering = False
        while self.requests:
            self.requests.pop(0).end("ok")


_turns: WeakMap[_Turn] = WeakMap()


def _install(module: ModuleType, patches: Patches) -> None:
    generator = module.Generator
    patches.wrap(generator, "__init__", _after_new)
    patches.wrap(generator, "set_inputs", _around_input)
    patches.require(generator, "append_tokens", _around_input)
    patches.require(generator, "generate_next_token", _around_step)
    patches.wrap(generator, "is_done", _around_is_done)
    patches.push(_turns.clear)


HOOKS: Hooks = [("onnxruntime_genai", _install)]


def _after_new(original: Function) -> Function:
    def __init__(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(self, model, *args, **kwargs)
        with guard(_COUNTING):
            _turns[self] = _Turn(Model(f"{model.type} (ONNX)", device=model.device_type.lower()))

    return __init__


def _around_input(original: Function) -> Function:
    def give(self: Any, given: Any) -> Any:
        __tracebackhide__ = True
        requests: Sequence[RequestRecorder] = ()
        with guard(_COUNTING):
            requests = _take_prompt(self, given) if running() else ()
        with failing_with(requests):
            return original(self, given)

    return give


def _take_prompt(generator: Any, given: Any) -> Sequence[RequestRecorder]:
    """Begin a turn, or add to a prompt that has not been answered yet."""
    turn = _turns.setdefault(generator, _Turn())
    if turn.answering:
        turn.end()
    import numpy as np  # Late, as a script may configure it.

    is_tokens = isinstance(given, list | tuple | np.ndarray)
    rows, width = (1, 1, *np.shape(given))[-2:] if is_tokens else (1, None)
    held = int(generator.token_count()) if hasattr(generator, "token_count") else None
    if not turn.requests:
        suppress_outer_stream()
        turn.requests = [RequestRecorder(_ENGINE, turn.model, "process") for _ in range(rows)]
        for request in turn.requests:
            request.status_if_left = "ok"
            # In a batch, the library does not tell padding from tokens.
            request.counted = rows == 1
            request.begin()
            request.add_usage(Usage(cached_tokens=held))
    for request in turn.requests:
        known = rows == 1 and width is not None and held is not None
        request.prompt_tokens = (held or 0) + (width or 0) if known else None
    return turn.requests


def _around_step(original: Function) -> Function:
    def generate_next_token(self: Any) -> Any:
        __tracebackhide__ = True
        turn = _turns.get(self) or _Turn()
        with failing_with(turn.requests):
            result = original(self)
        turn.answering = True
        for request in turn.requests:
            request.add_token()
        if not turn.requests:
            note_all(
                "not_counted", "A generation whose prompt came before the profile is not counted."
            )
        return result

    return generate_next_token


def _around_is_done(original: Function) -> Function:
    def is_done(self: Any) -> Any:
        __tracebackhide__ = True
        done = original(self)
        if done and (turn := _turns.get(self)) and turn.answering:
            turn.end()
        return done

    return is_done
