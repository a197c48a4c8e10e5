"""`--deep`: tracing the first steps of each model, by module and operator."""

from __future__ import annotations

import sys
import threading
from typing import Any

from llmprof_magic.collect.collector import Collector
from llmprof_magic.collect.events.recorder import guard
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.kineto import modules, profiler, steps
from llmprof_magic.core import undo
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Patches
from llmprof_magic.core.weak import WeakMap
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.recording import Event, Measurements
from llmprof_magic.data.traces import Phase, Trace

DECODING_STEPS = 3
FORWARD_PASSES = 3
_MAX_MODELS = 8
_ACTION = "Tracing a model"
_NO_KERNELS = (
    "CUPTI gave no kernels, so `--deep` shows the host's time to launch each layer, and not the "
    "GPU's. Another profiler may hold CUPTI, or this system may not permit it."
)

_running: list[DeepTracer] = []
# The one trace that is being taken, under the key "trace". torch cannot take two at once.
_claim: dict[str, Tracing] = {}


class DeepTracer(Collector):
    """Decides which calls are traced, and keeps their traces. Engines ask through `begin`."""

    title = "Tracing models"

    def start(self, origin: float) -> None:
        super().start(origin)
        self._names: WeakMap[str] = WeakMap()
        self._taken: dict[str, list[Phase]] = {}
        if self.context.options.deep:
            self.context.changes.append_to(_running, self)

    def wants(self, model: Any, phase: Phase) -> bool:
        if (name := self._names.get(model)) is None:
            return len(self._taken) < _MAX_MODELS
        taken = self._taken.get(name, []).count(phase)
        return taken < (FORWARD_PASSES if phase == "forward" else 1)

    def take(self, model: Any, name: str, phase: Phase) -> str:
        """Count a trace of a model, and return a name that no other model of this run has."""
        again = f" ({len(self._taken) + 1})" if name in self._taken else ""
        name = self._names.setdefault(model, name + again)
        self._taken.setdefault(name, []).append(phase)
        return name

    def add_own_work(self, start: float, end: float) -> None:
        self.context.own_work.append((start, end))
        event = Event("the profiler's own work", start - self.origin, end - start)
        self.data.events.setdefault("deep", []).append(event)

    def stop(self, end_s: float) -> Measurements:
        if self.context.options.deep and not (self.data.traces or self.data.notes):
            self.data.note(
                "not_traced",
                "`--deep` traced nothing: no transformers model ran, and no watched module.",
            )
        return self.data

    def close(self) -> None:
        if (tracing := _claim.get("trace")) and self in tracing.names:
            tracing.changes.expired = True  # Only its own thread can stop it.


def begin(model: Any, described: Model, phase: Phase, weigh: modules.Weigh) -> Tracing | None:
    """Start to trace a call whose first step is of `phase`, if any running profile wants it.

    If the call raises, its hook must `abandon` the trace.
    """
    tracers = [tracer for tracer in _running if tracer.wants(model, phase)]
    if not tracers:
        return None
    tracing, start = Tracing(phase), Clock.now()
    if tracing.claim():
        tracing.names = {each: each.take(model, described.short_name, phase) for each in tracers}
        with guard(_ACTION):
            tracing.start(model, weigh)
        tracing.leave_out(start)
    if not tracing.is_running:
        tracing.stop()
    return tracing if tracing.is_running else None


def abandon() -> None:
    """Stop this thread's trace, however far it had come in starting or stopping."""
    if (tracing := _claim.get("trace")) and tracing.changes.thread == threading.get_ident():
        tracing.changes.expired = True
    undo.unwind_this_thread()


class Tracing:
    """The trace of one call. The hook that began it calls `finish`, on the same thread."""

    def __init__(self, phase: Phase) -> None:
        self.names: dict[DeepTracer, str] = {}
        self.changes = Patches(thread_bound=True)
        self._first_phase = phase
        self._profiler: profiler.TorchProfiler | None = None
        self._annotations: modules.Annotations | None = None
        self._step: Any = None
        self._phases: list[Phase] = []
        self.slowed_steps = 0
        """How many steps have begun under the trace."""

    @property
    def is_running(self) -> bool:
        return self._step is not None and not self.changes.expired

    def claim(self) -> bool:
        """Become the one trace, unless another is being taken."""
        self.changes.expired = True  # Until it holds the claim, `abandon` could not find it.
        self.changes.push(self._release_claim)
        self.changes.expired = _claim.setdefault("trace", self) is not self
        return not self.changes.expired

    def _release_claim(self) -> None:
        if _claim.get("trace") is self:
            _claim.clear()

    def leave_out(self, start: float) -> None:
        """Have no line or function charged for the time since `start`."""
        for tracer in self.names:
            tracer.post(tracer.add_own_work, start, Clock.now())

    def _note(self, code: str, message: str) -> None:
        for tracer in self.names:
            tracer.note(code, message)

    def start(self, model: Any, weigh: modules.Weigh) -> None:
        device = next(
            (weight.device for weight in model.parameters()), sys.modules["torch"].device("cpu")
        )
        if device.type not in ("cpu", "cuda"):
            return self.refuse(f"torch.profiler does not see the work of {device.type}")
        if profiler.is_in_use():
            return self._yield_to_users_profiler()
        self._is_on_gpu = device.type == "cuda"
        self._modules = list(modules.describe_modules(model, weigh))
        self._profiler = profiler.TorchProfiler(device, self._yield_to_users_profiler, self.changes)
        self.changes.push(self._end_annotation)
        if not modules.is_compiled(model):
            self._annotations = modules.Annotations(model, weigh, self.changes)
        self._start = self._end = Clock.now()
        return self._begin_step()

    def refuse(self, reason: str) -> None:
        """Stop, and keep nothing."""
        self._note(
            "not_traced", f"`--deep` did not trace {next(iter(self.names.values()))}: {reason}."
        )
        self._phases.clear()
        self.stop()

    def _yield_to_users_profiler(self) -> None:
        self.refuse(
            "another torch.profiler was running, and starting ours would have erased its trace"
        )

    def will_compile(self) -> None:
        """Take the hooks out, since the next steps run compiled code."""
        if self._annotations:
            self._annotations.remove()

    def _begin_step(self) -> None:
        self._step = sys.modules["torch"].autograd.profiler.record_function(steps.STEP)
        self._step.__enter__()
        self.slowed_steps += 1

    def _end_annotation(self) -> None:
        if self._step:
            modules.end_annotation(self._step)
        self._step = None

    def end_step(self) -> None:
        """End a step. The trace goes on for a few more, unless that was a bare forward pass."""
        self._phases.append("decode" if self._phases else self._first_phase)
        if self._first_phase == "forward" or len(self._phases) > DECODING_STEPS:
            self.stop()
        else:
            self._end_annotation()
            self._begin_step()

    def stop(self) -> None:
        was_running, start = not self.changes.expired, Clock.now()
        with overhead.charged():
            self.changes.undo()
        if was_running:
            self._end = Clock.now()
            self.leave_out(start)

    def finish(self) -> None:
        """Stop, and hand the trace over. Reading it is slow, so this comes after the call's end."""
        self.stop()
        recorded, self._profiler = self._profiler, None
        if not (recorded and self._phases):
            return
        start = Clock.now()
        with guard(_ACTION), overhead.charged():
            events, outputs = recorded.events(), getattr(self._annotations, "outputs", [])
            found, operators = steps.steps_of(events, self._phases, self._modules, outputs)
            for note in events.notes:
                self._note(*note)
            if self._is_on_gpu and not any(step.kernels for step in found):
                self._note("no_kernels", _NO_KERNELS)
            if self._annotations and self._annotations.were_removed_early:
                found = [step.without_modules() for step in found]
            for tracer, name in self.names.items():
                start_s, duration_s = self._start - tracer.origin, self._end - self._start
                trace = Trace(name, start_s, duration_s, self._modules, operators, found)
                tracer.post(tracer.data.traces.append, trace)
        self.leave_out(start)
