"""Hooks into the openai client. They read the model's name and counts, and change no request."""

from __future__ import annotations

import contextlib
import inspect
import ipaddress
import platform
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from llmprof_magic.capture.activity import faults_noted, running
from llmprof_magic.capture.hooks.installer import Install
from llmprof_magic.capture.hooks.patches import Function, Patches
from llmprof_magic.capture.replies import Reply, claim
from llmprof_magic.capture.streams import watched

_DOING = "Counting a server's tokens"
_sending: ContextVar[Reply | None] = ContextVar("llmprof_sending", default=None)
# By the HTTP response that carries it.
_replies: weakref.WeakKeyDictionary[Any, Reply] = weakref.WeakKeyDictionary()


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


INSTALLERS: dict[str, Install] = {
    "openai._base_client": _install_on_clients,
    "openai._streaming": _install_on_streams,
}


def _around_request(original: Function) -> Function:
    def request(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _sent(self, args, kwargs) as reply:
            return _answered(reply, original(self, *args, **kwargs))

    async def async_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _sent(self, args, kwargs) as reply:
            return _answered(reply, await original(self, *args, **kwargs))

    return async_request if inspect.iscoroutinefunction(original) else request


@contextlib.contextmanager
def _sent(client: Any, args: Any, kwargs: Mapping[str, Any]) -> Iterator[Reply | None]:
    __tracebackhide__ = True
    reply = None
    with faults_noted(_DOING):
        options = args[1] if len(args) > 1 else kwargs["options"]
        if running() and options.method.lower() == "post" and options.url.endswith("/completions"):
            body = options.json_data if isinstance(options.json_data, Mapping) else {}
            origin: Any = "loopback" if _is_here(client.base_url.host) else "remote"
            reply = Reply(str(body.get("model") or "server"), origin, claim())
            reply.streamed = bool(kwargs.get("stream"))
            reply.begin()
    token = _sending.set(reply)
    try:
        yield reply
    except BaseException as error:
        if reply:
            reply.fail(error)
        raise
    finally:
        _sending.reset(token)


def _is_here(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.lower() in ("localhost", platform.node().lower())


def _answered(reply: Reply | None, result: Any) -> Any:
    if reply is None:
        return result
    with faults_noted(_DOING):
        raw = getattr(result, "http_response", None)  # From with_raw_response, as LangChain asks.
        if reply.streamed or (raw is not None and not raw.is_closed):
            reply.unread = True
            _replies[result.response if raw is None else raw] = reply
            if raw is None:
                _watch(result)
        else:
            with contextlib.suppress(ValueError):  # Not JSON, which the caller will find out.
                reply.saw(result if raw is None else raw.json())
            reply.end("ok")
    return result


def _watch(stream: Any) -> None:
    if reply := _replies.get(stream.response):
        stream._iterator = watched(stream._iterator, reply)
        reply.unread = False


def _after_new_stream(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with faults_noted(_DOING):
            _watch(self)

    return __init__


def _before(action: Function, original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with faults_noted(_DOING):
            action(self)
        return original(self, *args, **kwargs)

    async def async_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await method(self, *args, **kwargs)

    return async_method if inspect.iscoroutinefunction(original) else method


def _at_close(original: Function) -> Function:
    def closed(stream: Any) -> None:
        if reply := _replies.pop(stream.response, None):
            reply.end("closed")

    return _before(closed, original)


def _at_retry(original: Function) -> Function:
    def retried(_: Any) -> None:
        if reply := _sending.get():
            reply.retried = True

    return _before(retried, original)
