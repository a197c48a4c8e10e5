"""Passing a stream of tokens through, and noting when each item came."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from llmprof_magic.collect.engines.requests import RequestRecorder, pulling
from llmprof_magic.collect.events.evidence import note_unsent_request
from llmprof_magic.collect.events.recorder import running
from llmprof_magic.data.inference import STREAM
from llmprof_magic.errors import OptionError
from llmprof_magic.options import checked_count

Tokens = TypeVar("Tokens", bound=Iterable[Any] | AsyncIterable[Any])
# Python looks these up on the type, so `__getattr__` would not pass them on.
_SPECIAL_METHODS = ("__len__", "__getitem__", "__contains__", "__reversed__", "__repr__", "__str__")


def stream(iterable: Tokens, prompt_tokens: int | None = None, *, model: str = "stream") -> Tokens:
    """Record a sync or async stream of tokens as one request: `for token in stream(tokens): ...`.

    Items, errors and closing pass through unchanged. The request starts now, or for a generator
    when its first item is asked for. Outside a profile this returns `iterable` itself.
    """
    if prompt_tokens is not None:
        prompt_tokens = checked_count("prompt_tokens", prompt_tokens, 0)
    if not isinstance(iterable, Iterable | AsyncIterable):
        hint = "; await it first" if inspect.isawaitable(iterable) else ""
        raise OptionError(f"stream needs an iterable, not a {type(iterable).__name__}{hint}.")
    if not running():
        return iterable
    request = RequestRecorder(STREAM, str(model), "stream", prompt_tokens)
    if not (inspect.isgenerator(iterable) or inspect.isasyncgen(iterable)):
        request.begin()
    return cast(Tokens, _proxy_for(iterable, request))


def watched(source: Any, request: RequestRecorder) -> Any:
    """Wrap a stream that a hook has intercepted, so that its items and its end are recorded.

    A generator gives a real generator. Anything else gives a proxy that passes `isinstance`.
    """
    proxy = _proxy_for(source, request)
    if inspect.isgenerator(source):
        vars(proxy)["close"] = source.close  # So a dropped generator runs no Python of ours.
        wrapper: Any = _generator(proxy)
    elif inspect.isasyncgen(source):
        wrapper = _async_generator(proxy)
    else:
        return proxy
    wrapper.__name__, wrapper.__qualname__ = source.__name__, source.__qualname__
    return wrapper


def _generator(proxy: Any) -> Any:
    __tracebackhide__ = True
    return (yield from proxy)


async def _async_generator(proxy: Any) -> AsyncIterator[Any]:
    __tracebackhide__ = True
    async with contextlib.aclosing(proxy):
        async for item in proxy:
            yield item


def _proxy_for(source: Any, request: RequestRecorder) -> Any:
    kind = type(source)
    proxies = {Iterable: _Sync, AsyncIterable: _Async}
    bases = tuple(proxy for protocol, proxy in proxies.items() if issubclass(kind, protocol))
    methods = tuple(name for name in _SPECIAL_METHODS if hasattr(kind, name))
    return _proxy_type(kind.__name__, bases, methods)(source, request)


@functools.lru_cache(maxsize=64)
def _proxy_type(name: str, bases: tuple[type, ...], methods: tuple[str, ...]) -> type:
    def passing_on(method: str) -> Callable[..., Any]:
        return lambda proxy, *arguments: getattr(proxy._source, method)(*arguments)

    return type(name, bases, {method: passing_on(method) for method in methods})


class _Proxy:
    """A stand-in for a stream, which passes `isinstance` and `inspect.isgenerator` as it would.

    A real generator could not tell being closed from being dropped, and dropping the wrapper must
    leave the user's own stream open.
    """

    def __init__(self, source: Any, request: RequestRecorder) -> None:
        self._source = source
        self._request = request
        self._items: Any = None
        request.end_with(self)
        if request.start is None:
            note_unsent_request()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._source.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)

    def _to_close(self) -> list[Any]:
        """Return the iterator and its source, which may be one and the same."""
        return [self._source] if self._items is self._source else [self._items, self._source]


class _Sync(_Proxy):
    _is_own_iterator = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_own_iterator or hasattr(self._source, "__next__"):
            return self
        # Anything else decides for itself whether a second reading starts again or goes on.
        self._items = iter(self._source)
        return map(self._pull, itertools.repeat(self._items.__next__))

    def __next__(self) -> Any:
        __tracebackhide__ = True
        self._is_own_iterator = True
        self._items = iter(self._source) if self._items is None else self._items
        return self._pull(self._items.__next__)

    @property
    def send(self) -> Any:
        return functools.partial(self._pull, self._source.send)

    @property
    def throw(self) -> Any:
        return functools.partial(self._pull, self._source.throw)

    def _pull(self, step: Any, *arguments: Any) -> Any:
        __tracebackhide__ = True
        with pulling(self._request):
            item = step(*arguments)
        self._request.add(item)
        return item

    def close(self) -> None:
        self._request.end("closed")
        for holder in self._to_close():
            getattr(holder, "close", lambda: None)()

    def __enter__(self) -> _Sync:
        getattr(self._source, "__enter__", lambda: None)()
        return self

    def __exit__(self, *error: Any) -> Any:
        self._request.end("closed")
        return getattr(self._source, "__exit__", lambda *_: self.close())(*error)


class _Async(_Proxy):
    def __aiter__(self) -> _Async:
        return self

    async def __anext__(self) -> Any:
        __tracebackhide__ = True
        self._items = aiter(self._source) if self._items is None else self._items
        with pulling(self._request):
            item = await self._items.__anext__()
        self._request.add(item)
        return item

    async def aclose(self) -> None:
        self._request.end("closed")
        for holder in self._to_close():
            closing = getattr(holder, "aclose", None) or getattr(holder, "close", lambda: None)
            if inspect.isawaitable(closed := closing()):
                await closed

    async def __aenter__(self) -> _Async:
        if enter := getattr(self._source, "__aenter__", None):
            await enter()
        return self

    async def __aexit__(self, *error: Any) -> Any:
        self._request.end("closed")
        leave = getattr(self._source, "__aexit__", None)
        return await (leave(*error) if leave else self.aclose())
