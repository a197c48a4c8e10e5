"""What the clients of model servers have in common."""

import contextlib
import ipaddress
import platform
from collections.abc import Mapping

from llmprof_magic.collect import overhead
from llmprof_magic.collect.engines.requests import RequestRecorder, suppress_outer_stream
from llmprof_magic.data.inference import Engine, Origin

COUNTING = "Counting a server's tokens"
_PROMPT_FIELDS = ("system", "instructions", "messages", "prompt", "input", "previous_response_id")


def request_to(engine: Engine, host: str, body: object, *, streamed: bool) -> RequestRecorder:
    """Return the record of a request that is about to be sent. It has not begun."""
    fields = body if isinstance(body, Mapping) else {}
    model = str(fields.get("model") or "server")
    request = RequestRecorder(engine, model, _origin_of(host), suppress_outer_stream())
    request.streamed = streamed
    with overhead.charged():
        request.identify([fields.get(name) for name in _PROMPT_FIELDS])
    match fields.get("prompt"):
        case [str() | list(), *_] as prompts:
            request.prompts = len(prompts)
    return request


def _origin_of(host: str) -> Origin:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return "loopback" if address.is_loopback or address.is_unspecified else "remote"
    return "loopback" if host.lower() in ("localhost", platform.node().lower()) else "remote"
