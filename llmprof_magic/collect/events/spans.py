"""Spans: intervals of the timeline that the user names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

from llmprof_magic.collect.events.recorder import OpenSpan, innermost_span, running
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.core.clock import Clock, stamper
from llmprof_magic.core.interrupts import watched_exit, when_block_ends
from llmprof_magic.core.patches import Function
from llmprof_magic.errors import OptionError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def begin(opened: OpenSpan) -> None:
    for recorder in running():
        recorder.open_span(opened)


def end(opened: OpenSpan) -> None:
    with overhead.charged():
        for recorder in reversed(opened.windows):
            recorder.close_span(opened)
        opened.left_at.append(Clock.now())


class span(contextlib.ContextDecorator):
    """Name an interval of the timeline: `with span("tokenise"): ...`, or `@span("step")`.

    It is shaded on the chart and gets a row in `Profile.spans`, in every running profile. Outside
    a profile it does nothing. Spans may nest, and may be used on any thread. On a coroutine
    function or a generator function, the span lasts from its first step until it has finished.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise OptionError(f"A span's name must be text, not {name!r}.")
        self.name = name
        self._entered: list[OpenSpan] = []

    def _recreate_cm(self) -> span:
        return span(self.name)  # A decorated function may run on several threads at once.

    def __call__(self, function: FunctionT) -> FunctionT:
        # Calling one of these only makes an object, and none of its code has run by then.
        if inspect.iscoroutinefunction(function):
            wrapper = _around_coroutine(self.name, function)
        elif inspect.isasyncgenfunction(function):
            wrapper = _around_async_generator(self.name, function)
        elif inspect.isgeneratorfunction(function):
            wrapper = _around_generator(self.name, function)
        else:
            return super().__call__(function)
        return cast(FunctionT, functools.wraps(function)(wrapper))

    def __enter__(self) -> None:
        self._open(functools.partial(when_block_ends, self))

    def _open(self, call_when_left: Callable[[Callable[[object], object]], object]) -> None:
        """`call_when_left` makes the weak reference that ends the span if `__exit__` does not."""
        with overhead.charged():
            opened = OpenSpan(self.name, "user", _open_one(innermost_span.get()))
            opened.block = call_when_left(stamper(opened.left_at.append))
            self._entered.append(opened)
            innermost_span.set(opened)
        with overhead.charged():
            begin(opened)

    @watched_exit
    def __exit__(self, *_: object) -> None:
        with overhead.charged():
            opened = self._callers_entry()
            self._entered.remove(opened)
            end(opened)
            innermost_span.set(_open_one(innermost_span.get()))

    def _callers_entry(self) -> OpenSpan:
        """Several threads or tasks may be inside this one object, and leave it in any order."""
        opened = innermost_span.get()
        while opened and (opened.left_at or opened not in self._entered):
            opened = opened.outer
        return opened or self._entered[-1]


def _around_coroutine(name: str, function: Function) -> Function:
    async def in_span(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with span(name):
            return await function(*args, **kwargs)

    return in_span


def _around_generator(name: str, function: Function) -> Function:
    """No `with` may be around the `yield`, as its exit could run in a finalizer.

    So a generator that raises, or is closed early, ends its span by being freed.
    """

    def in_span(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        __tracebackhide__ = True
        manager = span(name)
        result = yield from _entered_until_freed(manager, function(*args, **kwargs))
        manager.__exit__()
        return result

    return in_span


def _entered_until_freed(manager: span, generator: Any) -> Any:
    """The caller keeps the generator in no variable, where a traceback would keep it alive."""
    manager._open(functools.partial(weakref.ref, generator))
    return generator


def _around_async_generator(name: str, function: Function) -> Function:
    """An event loop closes an async generator in a task, so `with` is safe here.

    The loop passes `asend` and `athrow` on, as `yield from` would.
    """

    async def in_span(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        __tracebackhide__ = True
        with span(name), contextlib.suppress(StopAsyncIteration):
            source = function(*args, **kwargs)
            step = _first_step(source)
            try:
                while True:
                    items = [await step]  # A variable would keep the item during the next step.
                    try:
                        step = source.asend((yield items.pop()))
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        step = source.athrow(error)
            finally:
                if not source.ag_running:  # It cannot be closed in the middle of an await.
                    await source.aclose()

    return in_span


def _first_step(source: Any) -> Any:
    """Start an async generator unknown to the event loop, so that only its wrapper closes it.

    The loop would close both at once, which is an error. These calls are all C, so no interrupt
    can come between them.
    """
    do_nothing: Any = id
    calls = (
        functools.partial(sys.set_asyncgen_hooks, firstiter=None, finalizer=do_nothing),
        functools.partial(source.asend, None),
        functools.partial(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks()),
    )
    _, step, _ = map(operator.methodcaller("__call__"), calls)
    return step


def _open_one(innermost: OpenSpan | None) -> OpenSpan | None:
    """Skip the spans that have been left, which may happen in any order."""
    while innermost and innermost.left_at:
        innermost = innermost.outer
    return innermost
