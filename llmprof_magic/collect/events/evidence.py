"""Evidence of whether a body under load got its answer.

A body may raise nothing and still have failed, as when it ignores an HTTP error or never reads its
stream. `body_hooks.py` and the engines' hooks gather the evidence.
"""

import concurrent.futures
import http
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field

from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.load import ExecutionStatus

was_read: WeakMap[bool] = WeakMap()
"""The replies of http.client from which something has been read."""


@dataclass
class Evidence:
    """What hooks have seen of one execution."""

    number: int
    has_unsent_request: bool = False
    """Whether it has made a stream that sends its request only when it is entered or read."""
    exchange: object = None
    """The latest HTTP request, reply or failure. An earlier failure may have been retried."""
    futures: list[concurrent.futures.Future[object]] = field(default_factory=list)

    def verdict(self) -> tuple[ExecutionStatus, str | None]:
        """Return the status and the error of an execution whose body has returned."""
        exchange, self.exchange = self.exchange, None
        futures, self.futures = self.futures, []
        status = http_status(exchange)
        is_pending = not all(future.done() for future in futures)
        if status and status >= http.HTTPStatus.BAD_REQUEST:
            return "error", f"HTTP {status}"
        if isinstance(exchange, Exception):
            return "error", type(exchange).__name__
        if self.has_unsent_request:
            return "never sent", None
        if status:
            return ("unread" if _is_unread(exchange) else "ok"), None
        if is_pending:
            return "unread", None
        return ("ok", None) if exchange is None else ("error", "no HTTP reply")


def _is_unread(reply: object) -> bool:
    client = sys.modules.get("http.client")
    if client and isinstance(reply, client.HTTPResponse):  # One that has a length is no stream.
        return reply.length is None and not was_read.get(reply)
    return not getattr(reply, "is_stream_consumed", True)


current_execution: ContextVar[Evidence | None] = ContextVar("llmprof_execution", default=None)


def note_unsent_request(*_: object, **__: object) -> None:
    if evidence := current_execution.get():
        evidence.has_unsent_request = True


def http_status(reply: object) -> int | None:
    status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
    return status if isinstance(status, int) else None
