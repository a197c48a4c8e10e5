"""Annotating each call of a model's modules, for as long as a trace runs."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from llmprof_magic.collect.kineto.steps import MODULE
from llmprof_magic.data.traces import Module

# A module's own bytes of weights, and the numbers in its matrix if it is a linear layer.
Weigh = Callable[[Any], tuple[int, int]]


def is_compiled(model: Any) -> bool:
    """Return whether hooks might make torch compile some part of a model again."""
    return any(
        "_orig_mod" in module._modules
        or vars(module).get("_compiled_call_impl")
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def describe_modules(model: Any, weigh: Weigh) -> Iterator[Module]:
    """Yield the modules. Numbered children of one class are alike, and share a star."""
    groups = {"": ""}
    for name, module in model.named_modules():
        kinds = Counter(type(child) for _, child in module.named_children())
        for key, child in module.named_children():
            alike = key.isdecimal() and (kinds[type(child)] > 1 or len(kinds) == 1)
            step = "*" if alike else key
            groups[f"{name}.{key}".lstrip(".")] = f"{groups[name]}.{step}".lstrip(".")
        yield Module(name, groups[name], type(module).__name__, weigh(module)[0])


class Annotations:
    """Hooks on every module, around any of the user's own. They act on this thread only."""

    def __init__(self, model: Any, weigh: Weigh) -> None:
        torch = sys.modules["torch"]
        # The quick one costs a tenth as much, and so adds less to each caller's own time.
        quick = getattr(torch._C._profiler, "_RecordFunctionFast", None)
        self._annotation = quick or torch.autograd.profiler.record_function
        self._thread: int | None = threading.get_ident()
        self._open: list[Any] = []
        self._undoing = contextlib.ExitStack()
        for place, module in enumerate(model.modules()):
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                enter = self._entering(place, weigh(module)[1])
                self._undoing.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                self._undoing.enter_context(module.register_forward_hook(self._leave))
        if dynamo := sys.modules.get("torch._dynamo.callback"):
            callbacks = dynamo.callback_handler.start_callbacks
            callbacks.append(self._give_way)
            self._undoing.callback(
                lambda: self._give_way in callbacks and callbacks.remove(self._give_way)
            )
        self.gave_way = False
        """Whether the hooks were taken out because torch began to compile."""

    def _entering(self, place: int, matrix_size: int) -> Callable[[Any, tuple[Any, ...]], None]:
        def enter(module: Any, args: tuple[Any, ...]) -> None:
            if threading.get_ident() == self._thread:
                shape = getattr(args[0], "shape", None) if matrix_size and args else None
                flops = 2 * matrix_size * shape[:-1].numel() if shape else 0
                annotation = self._annotation(f"{MODULE}{place} {flops}")
                self._open.append((module, annotation))
                annotation.__enter__()

        return enter

    def _leave(self, module: Any, *_: object) -> None:
        # A module that raised was never left, and its caller may have caught the error.
        while self._open and threading.get_ident() == self._thread:
            entered, annotation = self._open.pop()
            annotation.__exit__(None, None, None)
            if entered is module:
                break

    def _give_way(self, *_: object) -> None:
        self.gave_way = True
        self.remove()

    def remove(self) -> None:
        self._leave(None)
        self._thread = None
        self._undoing.close()
