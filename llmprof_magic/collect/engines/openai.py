"""Hooks into the openai client. They read the model's name and counts, and change no request."""

import contextlib
import inspect
import ipaddress
import platform
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.installer import Hooks
from llmprof_magic.collect.engines.requests import RequestRecorder, suppress_outer_stream
from llmprof_magic.collect.engines.streams import watched
from llmprof_magic.collect.patches import Function, Patches
from llmprof_magic.collect.recorder import guard, note_all, running
from llmprof_magic.data.inference import OPENAI

_COUNTING = "Counting a server's tokens"
_sending: ContextVar[RequestRecorder | None] = ContextVar("llmprof_sending", default=None)
# The open requests, by the HTTP response that carries each.
_requests: weakref.WeakKeyDictionary[Any, RequestRecorder] = weakref.WeakKeyDictionary()


def _install_on_clients(module: ModuleType, patches: Patches) -> None:
    for client in (module.SyncAPIClient, module.AsyncAPIClient):
        for name, wrapper in (("request", _around_request), ("_sleep_for_retry", _at_retry)):
            if not patches.wrap(client, name, wrapper):
                patches.problems.append(
                    f"Server figures may be wrong: openai has no {name} to hook."
                )


def _install_on_streams(module: ModuleType, patches: Patches) -> None:
    for stream in (module.Stream, module.AsyncStream):
        patches.wrap(stream, "__init__", _after_new_stream)
        patches.wrap(stream, "close", _at_close)


HOOKS: Hooks = [
    ("openai._base_client", _install_on_clients),
    ("openai._streaming", _install_on_streams),
]


def _around_request(original: Function) -> Function:
    def request(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _sent(self, args, kwargs) as recorded:
            return _answered(recorded, original(self, *args, **kwargs))

    async def async_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _sent(self, args, kwargs) as recorded:
            return _answered(recorded, await original(self, *args, **kwargs))

    return async_request if inspect.iscoroutinefunction(original) else request


@contextlib.contextmanager
def _sent(client: Any, args: Any, kwargs: Mapping[str, Any]) -> Iterator[RequestRecorder | None]:
    __tracebackhide__ = True
    recorded = None
    with guard(_COUNTING):
        options = args[1] if len(args) > 1 else kwargs["options"]
        if running() and options.method.lower() == "post" and options.url.endswith("/completions"):
            body = options.json_data if isinstance(options.json_data, Mapping) else {}
            origin: Any = "loopback" if _is_local(client.base_url.host) else "remote"
            model = str(body.get("model") or "server")
            recorded = RequestRecorder(OPENAI, model, origin, suppress_outer_stream())
            recorded.streamed = bool(kwargs.get("stream"))
            recorded.begin()
        elif options.method.lower() == "post" and options.url.endswith("/responses"):
            note_all(
                "engine_unseen",
                "The tokens of openai's Responses API are not seen. Use chat.completions, or loop "
                "over llmprof_magic.stream() of the text's deltas.",
            )
    token = _sending.set(recorded)
    try:
        yield recorded
    except BaseException as error:
        if recorded:
            recorded.fail(error)
        raise
    finally:
        _sending.reset(token)


def _is_local(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.lower() in ("localhost", platform.node().lower())


def _answered(recorded: RequestRecorder | None, result: Any) -> Any:
    if recorded is None:
        return result
    with guard(_COUNTING):
        raw = getattr(result, "http_response", None)  # From with_raw_response, as LangChain asks.
        if recorded.streamed or (raw is not None and not raw.is_closed):
            recorded.unread = True
            _requests[result.response if raw is None else raw] = recorded
            if raw is None:
                _watch(result)
        else:
            with contextlib.suppress(ValueError):  # Not JSON, which the caller will find out.
                recorded.add(result if raw is None else raw.json())
            recorded.end("ok")
    return result


def _watch(stream: Any) -> None:
    if recorded := _requests.get(stream.response):
        stream._iterator = watched(stream._iterator, recorded)
        recorded.unread = False


def _after_new_stream(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with guard(_COUNTING):
            _watch(self)

    return __init__


def _before(action: Function, original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with guard(_COUNTING):
            action(self)
        return original(self, *args, **kwargs)

    async def async_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await method(self, *args, **kwargs)

    return async_method if inspect.iscoroutinefunction(original) else method


def _at_close(original: Function) -> Function:
    def closed(stream: Any) -> None:
        if recorded := _requests.pop(stream.response, None):
            recorded.end("closed")

    return _before(closed, original)


def _at_retry(original: Function) -> Function:
    def retried(_: Any) -> None:
        if recorded := _sending.get():
            recorded.retried = True

    return _before(retried, original)
