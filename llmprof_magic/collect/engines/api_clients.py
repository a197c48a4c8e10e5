"""Hooks into the openai and anthropic clients, which are built alike. They change no request."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import RequestRecorder
from llmprof_magic.collect.engines.servers import COUNTING, around_sending, request_to
from llmprof_magic.collect.engines.streams import watched
from llmprof_magic.collect.events.evidence import note_unsent_request
from llmprof_magic.collect.events.recorder import guard, running
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.inference import OPENAI, CallStatus, Engine

_ANTHROPIC = Engine("anthropic")
# The ends of the paths at which a model generates.
_ENGINES = {"/completions": OPENAI, "/responses": OPENAI, "/v1/messages": _ANTHROPIC}


@dataclass
class _Sending:
    """A request that is being sent, which the client's retries and responses belong to."""

    request: RequestRecorder | None = None
    response: Any = None

    def __enter__(self) -> None:
        self._outer = _sending.get()
        _sending.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _sending.set(self._outer)
        if self.request and error is not None:
            # The server may have answered well, and only the parsing of its answer have failed.
            if isinstance(error, Exception) and getattr(self.response, "is_closed", False):
                _record_whole_response(self.request, self.response, if_no_json="error")
            self.request.fail(error)


_sending: ContextVar[_Sending | None] = ContextVar("llmprof_sending", default=None)
# The responses that this thread or task has queued in the background, by their ids.
_queued: ContextVar[Mapping[object, RequestRecorder]] = ContextVar("llmprof_queued")
# The open requests, by the HTTP response that carries each.
_requests: WeakMap[RequestRecorder] = WeakMap()


def _install_on_clients(module: ModuleType, patches: Patches) -> None:
    for client in (module.SyncAPIClient, module.AsyncAPIClient):
        patches.require(client, "request", around_sending(_send, _answered))
        patches.require(client, "_sleep_for_retry", _before(_retried))
        patches.wrap(client, "_process_response", _before(_received))


def _install_on_streams(module: ModuleType, patches: Patches) -> None:
    for stream in (module.Stream, module.AsyncStream):
        patches.wrap(stream, "__init__", _after_new_stream)
        patches.wrap(stream, "close", _before(_closed))
        patches.wrap(stream, "_iter_events", _around_events)


def _install_on_helpers(module: ModuleType, patches: Patches) -> None:
    """A helper's `close` goes straight to the HTTP response. Its manager sends when entered."""
    for name, helper in vars(module).items():
        if getattr(helper, "__module__", "") == module.__name__:
            if name.endswith("Stream"):
                patches.wrap(helper, "close", _before(_closed))
            elif name.endswith("StreamManager"):
                patches.wrap(helper, "__init__", _before(note_unsent_request))


HOOKS: Hooks = [
    *((f"{name}._base_client", _install_on_clients) for name in ("openai", "anthropic")),
    *((f"{name}._streaming", _install_on_streams) for name in ("openai", "anthropic")),
    ("openai.lib.streaming.chat._completions", _install_on_helpers),
    ("openai.lib.streaming.responses._responses", _install_on_helpers),
    ("anthropic.lib.streaming._messages", _install_on_helpers),
    ("anthropic.lib.streaming._beta_messages", _install_on_helpers),
]


def _send(
    client: Any, args: Any, kwargs: Mapping[str, Any]
) -> tuple[RequestRecorder | None, _Sending]:
    request = None
    with guard(COUNTING):
        options = args[1] if len(args) > 1 else kwargs["options"]
        path = options.url.partition("?")[0]
        engine = next((engine for end, engine in _ENGINES.items() if path.endswith(end)), None)
        if engine and running() and options.method.lower() == "post":
            host, streamed = client.base_url.host, bool(kwargs.get("stream"))
            request = request_to(engine, host, options.json_data, streamed=streamed)
            request.begin()
    return request, _Sending(request)


def _record_whole_response(request: RequestRecorder, response: Any, if_no_json: CallStatus) -> None:
    try:
        request.add(response.json())
    except (ValueError, RuntimeError):
        request.end(if_no_json)
    request.end("ok")


def _answered(recorded: RequestRecorder | None, result: Any) -> Any:
    with guard(COUNTING):
        if recorded is None:
            _end_if_polled(result)
            return result
        raw = getattr(result, "http_response", None)  # From with_raw_response, as LangChain asks.
        if recorded.streamed or (raw is not None and not raw.is_closed):
            recorded.unread = True
            _requests[result.response if raw is None else raw] = recorded
            if raw is None:
                _watch(result)
        elif raw is None:
            _end_unless_queued(recorded, result)
        else:
            # If it is not JSON, the caller gets that error when parsing it.
            _record_whole_response(recorded, raw, if_no_json="ok")
    return result


def _end_unless_queued(recorded: RequestRecorder, answer: Any) -> None:
    recorded.add(answer)
    if recorded.is_queued:
        waiting = {key: each for key, each in _queued.get({}).items() if each.is_open}
        _queued.set(waiting | {getattr(answer, "id", None): recorded})
    else:
        recorded.end("ok")


def _end_if_polled(result: Any) -> None:
    if (waiting := _queued.get(None)) and getattr(result, "object", None) == "response":
        recorded = waiting.get(result.id)
        if recorded and recorded.is_open:
            _end_unless_queued(recorded, result)


def _watch(stream: Any) -> None:
    if recorded := _requests.get(stream.response):
        stream._iterator = watched(stream._iterator, recorded)
        recorded.unread = False


def _after_new_stream(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with guard(COUNTING):
            _watch(self)

    return __init__


def _around_events(original: Function) -> Function:
    """Notice the `[DONE]` event that ends a stream properly, which the client hides."""

    def passed_on(stream: Any, event: Any) -> Any:
        if event.data.startswith("[DONE]") and (recorded := _requests.get(stream.response)):
            recorded.ended_properly = True
        return event

    def events(self: Any) -> Iterator[Any]:
        __tracebackhide__ = True
        for event in original(self):
            yield passed_on(self, event)

    async def async_events(self: Any) -> AsyncIterator[Any]:
        __tracebackhide__ = True
        async with contextlib.aclosing(original(self)) as source:
            async for event in source:
                yield passed_on(self, event)

    if inspect.isasyncgenfunction(original):
        return async_events
    return events if inspect.isgeneratorfunction(original) else lambda self: events(self)


def _before(action: Function) -> Function:
    """Return what wraps a method, sync or async, so that `action` gets its arguments first."""

    def wrapper_of(original: Function) -> Function:
        def method(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with guard(COUNTING):
                action(*args, **kwargs)
            return original(*args, **kwargs)

        async def async_method(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return await method(*args, **kwargs)

        return async_method if inspect.iscoroutinefunction(original) else method

    return wrapper_of


def _closed(stream: Any) -> None:
    response = getattr(stream, "response", None) or getattr(stream, "_response", None)
    if response is not None and (recorded := _requests.get(response)):
        recorded.end("closed")


def _retried(*_: Any, **__: Any) -> None:
    if (sending := _sending.get()) and sending.request:
        sending.request.retried = True


def _received(*_: Any, response: Any = None, **__: Any) -> None:
    if (sending := _sending.get()) and getattr(response, "is_success", False):
        sending.response = response
