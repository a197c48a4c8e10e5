"""A `stream` around a transformers streamer is the request that the hooks already see."""

from __future__ import annotations

import inspect
import weakref
from types import ModuleType
from typing import Any

from llmprof_magic.capture.hooks.patches import Function, Patches
from llmprof_magic.capture.replies import claim

# Those that a recorded generation feeds, by their id: a user's streamer may not be hashable.
fed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.TextIteratorStreamer, "__next__", _claiming)
    patches.wrap(module.AsyncTextIteratorStreamer, "__anext__", _claiming)


def _claiming(original: Function) -> Function:
    def claimed(streamer: Any, item: Any) -> Any:
        if id(streamer) in fed:
            claim()
        return item

    def __next__(self: Any) -> Any:
        __tracebackhide__ = True
        return claimed(self, original(self))

    async def __anext__(self: Any) -> Any:
        __tracebackhide__ = True
        return claimed(self, await original(self))

    return __anext__ if inspect.iscoroutinefunction(original) else __next__
