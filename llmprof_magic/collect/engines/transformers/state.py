"""Where each thread is, so that a model's inner calls are not counted as calls of their own."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Literal

from llmprof_magic.collect.engines.transformers.generation import Generation


class _ThreadState(threading.local):
    busy = False
    """Whether the thread is in a decoding loop or a forward pass."""
    loading = False
    wrapped = 0
    """How many wrappers of `generate` are on the stack."""
    generation: Generation | None = None
    drafting = False
    """Whether it is in a decoding loop inside another, as a draft model's is."""


thread_state = _ThreadState()


def compile_test(name: str = "is_compiling") -> Callable[[], bool]:
    """Return a test of whether torch is tracing a wrapper, which must then only pass calls on."""
    torch = sys.modules["torch"]
    test: Callable[[], bool] | None = getattr(torch.compiler, name, None)
    return test or torch._utils.is_compiling


def quick_compile_test() -> Callable[[], bool]:
    """Return a cheaper test, for every step. It misses an export, which traces no wrapper."""
    return compile_test("is_dynamo_compiling")


def unhooked_caller() -> Literal["generate", "forward"] | None:
    """Return the method of transformers on the stack that was entered past our wrappers."""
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
