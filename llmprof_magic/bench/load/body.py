"""Running the user's function once, and finishing whatever it returns unfinished."""

import asyncio
import concurrent.futures
import inspect
import itertools
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from llmprof_magic.bench.pool import Pool
from llmprof_magic.collect.events.evidence import http_status
from llmprof_magic.data.units import printable
from llmprof_magic.errors import describe


@dataclass
class Body:
    """What a load runs. `start` takes an execution's number; a stream that it returns is read."""

    start: Callable[[int], object]
    is_async: bool
    numbers: Iterator[int] = field(default_factory=itertools.count)
    has_failed: bool = False

    async def run(self, number: int, pool: Pool, begin: Callable[[], None]) -> None:
        def on_a_thread() -> object:
            begin()
            return _finish_blocking(self.start(number))

        if self.is_async:
            begin()
            await _finish(self.start(number), pool)
        else:
            await _finish(await pool.run(on_a_thread), pool)

    def report_failure(self, error: BaseException) -> None:
        """Print the first error, because a result keeps only its type."""
        if not self.has_failed:
            self.has_failed = True
            message = printable(describe(error), 200)
            print(f"A request failed, and the load goes on: {message}", file=sys.stderr)


async def _finish(value: Any, pool: Pool) -> None:
    if isinstance(value, concurrent.futures.Future):
        await _finish(await asyncio.wrap_future(value), pool)
    elif inspect.isawaitable(value):  # For example, from a lambda that calls an async client.
        await _finish(await value, pool)
    elif isinstance(value, AsyncIterable):
        async for _ in value:
            pass
    elif is_helper(value, AbstractAsyncContextManager):
        async with value as entered:
            await _finish(None if entered is value else entered, pool)
    elif _is_async_reply(value):
        await getattr(value, "aread", value.read)()
    elif _is_stream(value) or is_helper(value, AbstractContextManager) or _is_reply(value):
        await pool.run(lambda: _finish_blocking(value))


def _finish_blocking(value: Any) -> object:
    """Read a stream to its end and close it. What needs an event loop is returned."""
    if is_helper(value, AbstractContextManager):
        with value as entered:
            _finish_blocking(None if entered is value else entered)
    elif _is_stream(value):
        try:
            for _ in value:
                pass
        finally:
            getattr(value, "close", lambda: None)()
    elif _is_reply(value) and not _is_async_reply(value):
        value.read()
    else:
        return value
    return None


def _is_stream(value: object) -> bool:
    """Whether it is an iterator, or a reply that is read by iterating, as that of requests is."""
    if http_status(value):
        return isinstance(value, Iterable) and not (isinstance(value, Sized) or _is_spent(value))
    return isinstance(value, Iterator)


def _is_spent(reply: object) -> bool:
    """Whether the body has read or closed it, so that reading it again would raise."""
    holders = (reply, getattr(reply, "http_response", None), getattr(reply, "raw", None))
    signs = ("closed", "is_closed", "is_stream_consumed")
    return any(getattr(holder, sign, None) is True for holder in holders for sign in signs)


def is_helper(value: object, kind: type) -> bool:
    """Whether it is a context manager that sends its request only once it is entered.

    One that has a `close` method, such as a client, is already open and is not the load's to close.
    """
    return isinstance(value, kind) and not (hasattr(value, "close") or hasattr(value, "aclose"))


def _is_reply(value: object) -> bool:
    return bool(http_status(value)) and hasattr(value, "read") and not _is_spent(value)


def _is_async_reply(value: Any) -> bool:
    return _is_reply(value) and (
        inspect.iscoroutinefunction(value.read)
        or not isinstance(getattr(value, "stream", ()), Iterable)  # httpx has one class for both.
    )
