"""Where each thread is, so that a model's inner calls are not counted as calls of their own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Literal

from llmprof_magic.capture.hooks.huggingface.generation import Generation


class _Here(threading.local):
    busy = False
    """In a decoding loop or a forward pass."""
    loading = False
    wrapped = 0
    """How many wrappers of `generate` are on the stack."""
    generation: Generation | None = None
    drafting = False
    """In a decoding loop inside another, as a draft model's is."""


here = _Here()


def compile_test(name: str = "is_compiling") -> Callable[[], bool]:
    """While this is true, torch is tracing a wrapper, which must then only call what it wraps."""
    torch = sys.modules["torch"]
    test: Callable[[], bool] | None = getattr(torch.compiler, name, None)
    return test or torch._utils.is_compiling


def quick_compile_test() -> Callable[[], bool]:
    """For wrappers that run at every step. It misses an export, which runs them as they are."""
    return compile_test("is_dynamo_compiling")


def unhooked_caller() -> Literal["generate", "forward"] | None:
    """The method of transformers on the stack that was entered without passing a wrapper."""
    found: Literal["forward"] | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        name = frame.f_code.co_name
        if name in ("generate", "forward"):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(("transformers.generation.", "transformers.models.")):
                if name == "generate":
                    return "generate"
                found = "forward"
        frame = frame.f_back
    return found
