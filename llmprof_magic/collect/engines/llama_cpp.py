"""Hooks into llama-cpp-python. Completions and chats all draw their tokens from `generate`."""

import itertools
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.chunks import Usage
from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import (
    RequestRecorder,
    failing_with,
    suppress_outer_stream,
)
from llmprof_magic.collect.events.passes import Pass
from llmprof_magic.collect.events.recorder import guard, running
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.inference import Engine, Timing
from llmprof_magic.data.model_info import Model

_ENGINE = Engine("llama_cpp", sees_steps=True)
_COUNTING = "Counting the tokens of llama.cpp"
_ALL_LAYERS = 999  # By convention, a number of GPU layers from this up means all, as does -1.


@dataclass
class _Open:
    request: RequestRecorder
    evaluated: int = 0
    stepping: bool = False


_open: WeakMap[_Open] = WeakMap()


def _install(module: ModuleType, patches: Patches) -> None:
    patches.require(module.Llama, "generate", _around_generate)
    patches.require(module.Llama, "eval", _around_eval)
    patches.wrap(module.Llama, "_create_completion", _around_completion)


HOOKS: Hooks = [("llama_cpp.llama", _install)]


def _describe(llm: Any) -> Model:
    """Describe a model, and give its weights where it is known which memory holds them."""
    library, layers = sys.modules["llama_cpp.llama_cpp"], llm.model_params.n_gpu_layers
    device = None
    if not (layers and library.llama_supports_gpu_offload()):
        device = "cpu"
    elif b"CUDA" in library.llama_print_system_info() and not 0 < layers < _ALL_LAYERS:
        device = "cuda"
    for recorder in running() if device else ():
        recorder.add_weights(_ENGINE.name, {str(device): library.llama_model_size(llm.model)})
    return Model(str(llm.model_path), device=device)


def _around_generate(original: Function) -> Function:
    def generate(self: Any, tokens: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        source, opened = original(self, tokens, *args, **kwargs), None
        with guard(_COUNTING):
            earlier = 0 if kwargs.get("reset", True) else self.n_tokens
            request = RequestRecorder(_ENGINE, _describe(self), "process", earlier + len(tokens))
            request.identify(tokens)
            # It never ends by itself, so being left is its proper end.
            request.status_if_left = request.status_if_dropped = "ok"
            request.end_with(source)
            suppress_outer_stream()
            opened = _open[self] = _Open(request)
        return (yield from _recorded(source, opened) if opened else source)

    return generate


def _recorded(source: Generator[int, Any, None], opened: _Open) -> Generator[int, Any, None]:
    """Pass tokens on. No `try` or `with` is around the `yield`, as it would run in a finalizer."""
    __tracebackhide__ = True
    request, sent = opened.request, None
    request.begin()
    for step in itertools.count():
        with failing_with([request]):
            try:
                opened.stepping = True
                token = source.send(sent)
            except StopIteration:
                break
            finally:
                opened.stepping = False
        request.add_token()
        if not step:  # What it did not evaluate was cached from the request before.
            cached = max((request.prompt_tokens or 0) - opened.evaluated, 0)
            request.add_usage(Usage(cached_tokens=cached))
        sent = yield token
    request.end("ok")


def _around_eval(original: Function) -> Function:
    def evaluate(self: Any, tokens: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        start = Clock.now()
        result = original(self, tokens, *args, **kwargs)
        end = Clock.now()
        if (opened := _open.get(self)) and opened.stepping:
            opened.evaluated += len(tokens)
        else:
            with guard(_COUNTING):
                model = _describe(self)
                timing: Timing = "host" if model.device == "cpu" else "launch"
                for recorder in running():
                    recorder.add_pass(model, timing, Pass(start, end, len(tokens)))
        return result

    return evaluate


def _around_completion(original: Function) -> Function:
    def complete(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        __tracebackhide__ = True
        for item in original(self, *args, **kwargs):
            # While the answer is unfinished, a reader who leaves has cut it short.
            _expect_more(self, True)
            yield item
            _expect_more(self, False)

    return complete


def _expect_more(llm: Any, expected: bool) -> None:
    if (opened := _open.get(llm)) and not opened.request.dropped_at:
        opened.request.status_if_left = "running"
        opened.request.status_if_dropped = "closed" if expected else "ok"
