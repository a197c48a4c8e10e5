"""What the user's code does in one measured window: its spans, generations and forward passes."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from llmprof_magic.capture.passes import PassLog
from llmprof_magic.capture.peaks import Gauges
from llmprof_magic.capture.window import Window
from llmprof_magic.errors import describe
from llmprof_magic.recording.inference import Call, Model, Timing
from llmprof_magic.recording.model import Progress, Recording, Span, SpanKind

_running: list[Activity] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


def running() -> list[Activity]:
    """Those whose window is open, outermost first."""
    return list(_running)


def note_all(sentence: str) -> None:
    for activity in running():
        activity.recording.note(sentence)


@contextlib.contextmanager
def faults_noted(doing: str) -> Iterator[None]:
    """In a hook, a fault of ours becomes a note, never the user's exception."""
    try:
        yield
    except Exception as error:
        note_all(f"{doing} failed ({describe(error)}).")


class OpenCall(Protocol):
    model: Model

    def so_far(self, *, final: bool) -> Call | None:
        """The call up to now, from a `perf_counter` time. Only `final` may wait for a GPU."""


class Activity:
    """Any thread may add to it."""

    def __init__(self, recording: Recording, gauges: Gauges, *, named: bool, keep_text: bool):
        self.recording = recording
        self.gauges = gauges
        self._named = named
        self._keep_text = keep_text
        self._lock = threading.Lock()
        self._heaviest = (False, 0)
        self._open_spans: dict[Window, tuple[str, SpanKind]] = {}
        self._open_calls: dict[OpenCall, int] = {}
        self._pass_logs: dict[tuple[Model, Timing, int], PassLog] = {}

    def begin(self, origin: float) -> None:
        self._origin = origin
        _running.append(self)

    def leave(self) -> None:
        if self in _running:
            _running.remove(self)

    def open_span(self, name: str, kind: SpanKind = "user") -> Window:
        window = Window(self.gauges)
        self._open_spans[window] = (name, kind)
        return window

    def close_span(self, window: Window) -> None:
        if opened := self._open_spans.pop(window, None):
            duration_s, counters = window.close()
            start_s = window.start - self._origin
            self.recording.spans.append(Span(opened[0], start_s, duration_s, counters, opened[1]))

    def number_of(self, model: Model) -> int:
        with self._lock:
            models = self.recording.models
            if model not in models:
                models.append(model)
                if not self._named and len(models) == 1:
                    self.recording.label = model.short_name
            return models.index(model)

    def weighed(self, by_device: dict[str, int], *, ran: bool) -> None:
        """Models count as they were when they ran; as loaded, only if none has run."""
        if (rank := (ran, sum(by_device.values()))) >= self._heaviest:
            self._heaviest, self.recording.weights = rank, by_device

    def open_call(self, source: OpenCall) -> None:
        self._open_calls[source] = self.number_of(source.model)

    def close_call(self, source: OpenCall, call: Call | None) -> None:
        model = self._open_calls.pop(source, None)
        if call and model is not None:
            self.recording.calls.append(self._own(call, model))

    def _own(self, call: Call, model: int) -> Call:
        requests = call.requests
        if not self._keep_text:
            requests = [replace(request, token_ids=None) for request in requests]
        return replace(call, start_s=call.start_s - self._origin, model=model, requests=requests)

    def pass_log(self, model: Model, timing: Timing) -> PassLog:
        key = (model, timing, threading.get_ident())
        if key not in self._pass_logs:
            self._pass_logs[key] = PassLog(self.number_of(model), timing, self._origin)
        return self._pass_logs[key]

    def so_far(self) -> Progress:
        """What is finished, and what is open up to now."""
        now = time.perf_counter()
        spans, calls = list(self.recording.spans), list(self.recording.calls)
        open_spans = [
            Span(name, window.start - self._origin, max(now - window.start, 0), kind=kind)
            for window, (name, kind) in list(self._open_spans.items())
        ]
        open_calls = [
            self._own(call, model)
            for source, model in list(self._open_calls.items())
            if (call := source.so_far(final=False))
        ]
        spans += open_spans
        calls += open_calls
        passes = [log.so_far() for log in list(self._pass_logs.values())]
        return Progress(now - self._origin, spans, calls, passes, len(open_spans), len(open_calls))

    def cut_short(self) -> None:
        """The window is closing: end what other threads, or an error, have left open."""
        for window in reversed(list(self._open_spans)):
            self.close_span(window)
        for source in list(self._open_calls):
            with faults_noted("Counting tokens"):
                self.close_call(source, source.so_far(final=True))
        self.leave()

    def settle(self) -> None:
        """After the window: read what a GPU has timed, and put everything in order."""
        recording = self.recording
        recording.spans.sort(key=lambda span: span.start_s)
        recording.calls.sort(key=lambda call: call.start_s)
        if recording.calls and not self._named:
            recording.label = recording.models[recording.calls[0].model].short_name
        logs, self._pass_logs = list(self._pass_logs.values()), {}
        for log in logs:
            recording.passes.append(log.finish())
            if log.unfinished:
                recording.note("Forward passes that the GPU had not finished are left out.")
