"""The hooks that gather a load's evidence from HTTP libraries and thread pools.

Only a load imports this, since http.client brings ssl and email with it.
"""

import concurrent.futures
import functools
import http.client
import sys
from collections.abc import Callable
from typing import Any

from llmprof_magic.collect.events.evidence import Evidence, current_execution, was_read
from llmprof_magic.core.patches import Function, Patches

# In each HTTP library, the classes of a request, of a reply and of a failure to get one.
_EXCHANGES = {
    "http.client": ("HTTPConnection", "HTTPResponse"),  # urllib and requests use these.
    "requests.exceptions": ("ConnectionError", "Timeout", "ChunkedEncodingError"),
    "httpx": ("Request", "Response", "TransportError"),
    "httpx2": ("Request", "Response", "TransportError"),
    "aiohttp": ("ClientRequest", "ClientResponse"),
}
_READING_METHODS = ("read", "read1", "readinto", "readline", "_safe_read")


def watch_bodies(patches: Patches) -> None:
    """Hook the HTTP libraries that are imported, and thread pools, for the length of a load."""
    for module, names in _EXCHANGES.items():
        for name in names:
            if kind := getattr(sys.modules.get(module), name, None):
                inherited = kind.__init__  # A class of errors has none of its own.
                wrapper = functools.wraps(inherited)(_keeping_the_exchange(inherited))
                patches.set(kind, "__init__", wrapper)
    patches.wrap(http.client.HTTPConnection, "putrequest", _keeping_the_exchange)  # When reused.
    for name in _READING_METHODS:
        patches.wrap(http.client.HTTPResponse, name, _marking_as_read)
    patches.wrap(concurrent.futures.ThreadPoolExecutor, "submit", _passing_on_the_execution)


def _keeping_the_exchange(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if evidence := current_execution.get():
            evidence.exchange = self
        return original(self, *args, **kwargs)

    return method


def _marking_as_read(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not was_read.get(self):
            was_read[self] = True
        return original(self, *args, **kwargs)

    return method


def _passing_on_the_execution(original: Function) -> Function:
    """A pool's threads get no context variables, so their requests would belong to nobody."""

    def submit(self: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not (evidence := current_execution.get()):
            return original(self, function, *args, **kwargs)
        future = original(self, _call_within, evidence, function, *args, **kwargs)
        evidence.futures.append(future)
        return future

    return submit


def _call_within(
    evidence: Evidence, function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    __tracebackhide__ = True
    token = current_execution.set(evidence)
    try:
        return function(*args, **kwargs)
    finally:
        current_execution.reset(token)
