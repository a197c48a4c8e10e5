"""Recording what the user's code does in a measured window: its spans, calls and forward passes."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import Protocol

from llmprof_magic import faults
from llmprof_magic.collect.collector import Collector, Context
from llmprof_magic.collect.passes import PassLog
from llmprof_magic.collect.window import Window
from llmprof_magic.data.inference import Call, Timing
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.recording import Measurements, Span, SpanKind
from llmprof_magic.errors import OptionError

_running: list[EventRecorder] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


def running() -> list[EventRecorder]:
    """Return the recorders whose window is open, outermost first."""
    return list(_running)


def note_all(code: str, message: str) -> None:
    for recorder in running():
        recorder.data.note(code, message)


def guard(action: str) -> contextlib.AbstractContextManager[None]:
    """Turn a fault in a hook into a note on every running profile."""
    return faults.guard(action, note_all)


class OpenCall(Protocol):
    """A call that an engine is still serving."""

    model: Model

    def so_far(self, *, final: bool) -> Call | None:
        """Return the call up to now, on `perf_counter`. Only a `final` one may wait for a GPU."""


class EventRecorder(Collector):
    """The collector that spans and engines report to, from any thread."""

    title = "Recording events"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lock = threading.Lock()
        self._heaviest = (False, 0)
        self._open_spans: dict[Window, tuple[str, SpanKind]] = {}
        self._open_calls: dict[OpenCall, int] = {}
        self._pass_logs: dict[tuple[Model, Timing, int], PassLog] = {}

    def start(self, origin: float) -> None:
        super().start(origin)
        _running.append(self)

    def open_span(self, name: str, kind: SpanKind = "user") -> Window:
        self.context.mark_edge()
        window = Window(self.context.gauges)
        self._mark_queue(window.start)
        self._open_spans[window] = (name, kind)
        return window

    def close_span(self, window: Window) -> None:
        if opened := self._open_spans.pop(window, None):
            (name, kind), (duration_s, counters) = opened, window.close()
            start_s = window.start - self.origin
            self._mark_queue(window.start + duration_s)
            self.data.spans.append(Span(name, start_s, duration_s, counters, kind))
            self.context.mark_edge()

    def _mark_queue(self, clock: float) -> None:
        try:
            self.context.queue.mark(clock)
        except Exception as error:
            self.data.note("fault", faults.report("Timing a span on the GPU", error))

    def model_index(self, model: Model) -> int:
        with self._lock:
            if model not in self.data.models:
                self.data.models.append(model)
            return self.data.models.index(model)

    def record_weights(self, by_device: dict[str, int], *, ran: bool) -> None:
        """Keep the heaviest set of weights. Models that were only loaded count if none has run."""
        if (rank := (ran, sum(by_device.values()))) >= self._heaviest:
            self._heaviest, self.data.weights = rank, by_device

    def open_call(self, source: OpenCall) -> None:
        self._open_calls[source] = self.model_index(source.model)

    def close_call(self, source: OpenCall, call: Call | None) -> None:
        model = self._open_calls.pop(source, None)
        if call and model is not None:
            self.data.calls.append(self._own_copy(call, model))

    def _own_copy(self, call: Call, model: int) -> Call:
        requests = call.requests
        if not self.context.options.keep_text:
            requests = [replace(request, token_ids=None) for request in requests]
        program, start_s = self.context.program, call.start_s - self.origin
        line = program.current_line() or None if program else None
        return replace(call, start_s=start_s, model=model, requests=requests, line=line)

    def pass_log(self, model: Model, timing: Timing) -> PassLog:
        key = (model, timing, threading.get_ident())
        if key not in self._pass_logs:
            self._pass_logs[key] = PassLog(self.model_index(model), timing, self.origin)
        return self._pass_logs[key]

    def snapshot(self) -> tuple[Measurements, Measurements]:
        # The finished ones are copied first, so that one that ends now is not in both.
        finished = replace(self.data, spans=list(self.data.spans), calls=list(self.data.calls))
        finished.passes = [log.so_far() for log in list(self._pass_logs.values())]
        now = time.perf_counter()
        spans = [
            Span(name, window.start - self.origin, max(now - window.start, 0), kind=kind)
            for window, (name, kind) in list(self._open_spans.items())
        ]
        calls = [
            self._own_copy(call, model)
            for source, model in list(self._open_calls.items())
            if (call := source.so_far(final=False))
        ]
        return finished, Measurements(spans=spans, calls=calls)

    def stop(self, end_s: float) -> Measurements:
        """End what other threads, or an error, have left open, and put everything in order."""
        for window in reversed(list(self._open_spans)):
            self.close_span(window)
        for source in list(self._open_calls):
            with faults.guard("Counting tokens", self.data.note):
                self.close_call(source, source.so_far(final=True))
        self.close()
        for span in self.data.spans:
            span.duration_s = max(min(span.duration_s, end_s - span.start_s), 0.0)
        with faults.guard("Timing spans on the GPU", self.data.note):
            self.context.queue.move(self.data.spans, self.origin, end_s)
        passes = []
        for log in list(self._pass_logs.values()):
            with faults.guard("Timing forward passes", self.data.note):
                passes.append(log.finish())
            if log.unfinished:
                message = "Forward passes that the GPU had not finished are left out."
                self.data.note("passes_unfinished", message)
        return replace(
            self.data,
            spans=sorted(self.data.spans, key=lambda span: span.start_s),
            calls=sorted(self.data.calls, key=lambda call: call.start_s),
            passes=passes,
        )

    def close(self) -> None:
        if self in _running:
            _running.remove(self)


class span(contextlib.ContextDecorator):
    """Name an interval of the timeline: `with span("tokenise"): ...`, or `@span("step")`.

    It is shaded on the chart and gets a row in `Profile.spans`, in every running profile. Outside
    a profile it does nothing. Spans may nest, and may be used on any thread.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise OptionError(f"A span's name must be text, not {name!r}.")
        self.name = name
        self._entered: list[list[tuple[EventRecorder, Window]]] = []

    def _recreate_cm(self) -> span:
        return span(self.name)  # A decorated function may run on several threads at once.

    def __enter__(self) -> None:
        self._entered.append([(recorder, recorder.open_span(self.name)) for recorder in running()])

    def __exit__(self, *_: object) -> None:
        for recorder, window in self._entered.pop():
            recorder.close_span(window)
