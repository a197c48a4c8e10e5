"""Whisper decodes a window again, at a higher temperature, if its text fails a quality check."""

import functools
from dataclasses import replace
from typing import Any

from llmprof_magic.collect.engines.transformers.state import thread_state
from llmprof_magic.collect.events.recorder import guard, running
from llmprof_magic.core.patches import Function
from llmprof_magic.data.inference import Call


def around_judgement(original: Function) -> Function:
    def need_fallback(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = original(*args, **kwargs)
        if tries := thread_state().whisper_tries:
            with guard("Counting Whisper's retries"):
                needed, _ = result
                tries[-1][1].append(bool(needed))
        return result

    return need_fallback


def around_window(original: Function) -> Function:
    def generate_with_fallback(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        state = thread_state()
        tries = state.whisper_tries = []
        try:
            return original(*args, **kwargs)
        finally:
            state.whisper_tries = None
            for start, rejected in tries[:-1]:  # Whisper keeps the last try in any case.
                for recorder in running():
                    recorder.revise_calls(start, functools.partial(_split_off_retried, rejected))

    return generate_with_fallback


def _split_off_retried(rejected: list[bool], call: Call) -> list[Call]:
    if all(rejected):
        return [replace(call, status="retried")]
    pairs = list(zip(call.requests, rejected, strict=False))
    kept = [request for request, again in pairs if not again]
    failed = [request for request, again in pairs if again]
    return [
        replace(call, requests=kept),
        replace(call, status="retried", requests=failed, cache=None),
    ]
