"""Hooks into continuous batching, where a thread serves requests that come and go."""

from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.requests import RequestRecorder, suppress_outer_stream
from llmprof_magic.collect.engines.transformers.models import describe_model
from llmprof_magic.collect.engines.transformers.state import thread_state
from llmprof_magic.collect.events.recorder import guard, running
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.data.inference import Engine

_ENGINE = Engine("continuous batching", sees_steps=True)
_COUNTING = "Counting the tokens of continuous batching"
# The open requests by their ids. An id stays the same when a request is preempted.
_requests: dict[str, RequestRecorder] = {}


def install_on_manager(module: ModuleType, patches: Patches) -> None:
    patches.require(module.ContinuousBatchingManager, "add_request", _around_add)
    patches.wrap(module.ContinuousBatchingManager, "cancel_request", _at_cancel)


def install_on_requests(module: ModuleType, patches: Patches) -> None:
    state = module.RequestState
    # transformers 4 has the second name.
    if not patches.wrap(state, "update_and_check_completion", _after_token):
        patches.require(state, "update_with_token", _after_token)
    patches.require(state, "__init__", _after_new)
    patches.wrap(state, "to_generation_output", _at_output)
    patches.push(_requests.clear)


def _around_add(original: Function) -> Function:
    def add_request(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with guard(_COUNTING):
            thread_state().adding_to = describe_model(self.model) if running() else None
        try:
            return original(self, *args, **kwargs)
        finally:
            thread_state().adding_to = None

    return add_request


def _after_new(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if model := thread_state().adding_to:
            with guard(_COUNTING):
                suppress_outer_stream()
                prompt = getattr(self, "initial_tokens", None) or self.prompt_ids
                children = range(getattr(self, "num_children", 0))
                for name in (self.request_id, *(f"{self.request_id}__child#{n}" for n in children)):
                    _requests[name] = RequestRecorder(_ENGINE, model, "process", len(prompt))
                    _requests[name].begin()

    return __init__


def _after_token(original: Function) -> Function:
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        request = None
        with guard(_COUNTING):
            before, request = self.generated_len(), _requests.get(self.request_id)
        finished = original(self, *args, **kwargs)
        if request:
            with guard(_COUNTING):
                if self.generated_len() > before:
                    request.add_token()
                if finished:
                    _requests.pop(self.request_id, None)
                    request.end("ok")
        return finished

    return update


def _at_output(original: Function) -> Function:
    def to_generation_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        with guard(_COUNTING):
            if self.error and (request := _requests.pop(self.request_id, None)):
                request.end("error")
        return original(self, *args, **kwargs)

    return to_generation_output


def _at_cancel(original: Function) -> Function:
    def cancel_request(self: Any, request_id: str, *args: Any, **kwargs: Any) -> Any:
        if request := _requests.pop(request_id, None):
            request.end("closed")
        return original(self, request_id, *args, **kwargs)

    return cancel_request
