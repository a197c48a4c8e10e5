"""Loading a model: `from_pretrained` as a span, and its imports, download and moving as events."""

import functools
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from llmprof_magic.collect.engines.transformers.generate import wrap_overrides
from llmprof_magic.collect.engines.transformers.models import (
    describe_model,
    mark_as_placed,
    measure_weights,
)
from llmprof_magic.collect.engines.transformers.state import thread_state
from llmprof_magic.collect.events import spans
from llmprof_magic.collect.events.recorder import OpenSpan, add_to_loading, guard, running
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.patches import Function, Patches
from llmprof_magic.data.recording import Event

_STORED_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def install_on_models(module: ModuleType, patches: Patches) -> None:
    _install(module.PreTrainedModel, patches)
    patches.wrap(module.PreTrainedModel, "post_init", _noting_a_new_model)
    patches.wrap(module, "_get_resolved_checkpoint_files", _noting_the_files)
    inherited = module.PreTrainedModel._apply

    @functools.wraps(inherited)
    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        """This is what `to`, `cuda` and `half` call."""
        __tracebackhide__ = True
        start, before = Clock.now(), _place_of(self)
        moved = inherited(self, *args, **kwargs)
        if _place_of(self) != before:
            mark_as_placed(self)
            add_to_loading("moving", start)
        return moved

    patches.set(module.PreTrainedModel, "_apply", _apply)


def install_on_auto_classes(module: ModuleType, patches: Patches) -> None:
    _install(module._BaseAutoModelClass, patches)


def install_on_lazy_imports(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module._LazyModule, "_get_module", functools.partial(_timed_as, "imports"))


def install_on_downloads(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module, "cached_files", functools.partial(_timed_as, "download"))


def _timed_as(part: str, original: Function) -> Function:
    def timed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        start = Clock.now()
        result = original(*args, **kwargs)
        add_to_loading(part, start)
        return result

    return timed


def _noting_a_new_model(original: Function) -> Function:
    def post_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        mark_as_placed(self)
        return original(self, *args, **kwargs)

    return post_init


def _noting_the_files(original: Function) -> Function:
    def resolve(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = original(*args, **kwargs)
        with guard("Finding a model's files"):
            thread_state().checkpoint_files = found[0] or []
        return found

    return resolve


def _place_of(model: Any) -> tuple[Any, Any] | None:
    return next(((weight.device, weight.dtype) for weight in model.parameters()), None)


def _install(owner: type, patches: Patches) -> None:
    def around(original: Function) -> Function:
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            state = thread_state()
            if state.loading or not running():
                return original(*args, **kwargs)
            span, start = OpenSpan("load", "load"), Clock.now()
            try:
                state.loading = True
                state.checkpoint_files = []
                spans.begin(span)
                loaded = original(*args, **kwargs)
            finally:
                state.loading = False
                spans.end(span)
            with guard("Describing a model"), overhead.charged():
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                wrap_overrides(type(model), patches)  # Its class may be newly imported.
                mark_as_placed(model)
                _record(model, span, start, state.checkpoint_files)
            return loaded

        return from_pretrained

    if not patches.wrap(owner, "from_pretrained", around):
        patches.problems.append(f"Loading is not timed: {owner.__name__} has no from_pretrained.")


def _record(model: Any, span: OpenSpan, start: float, files: Sequence[Any]) -> None:
    described = describe_model(model, runs=False)
    copies = [weakref.ref(each) for each in _copies_of(model)]
    itself = weakref.ref(model)
    is_quantised = getattr(model, "is_quantized", False)
    details = {
        "dtype": described.dtype,
        "stored_dtype": None if is_quantised else _stored_dtype(files),
        "weights_bytes": sum(weight.size_bytes for weight in measure_weights(model)[0].values()),
    }

    def count_copies(event: Event) -> None:
        own = itself()
        alive = [each for copy in copies if (each := copy()) is not None and own is not None]
        event.details["copies_at_the_end"] = sum(_traits(each) == _traits(own) for each in alive)
        # An earlier copy that was freed meanwhile was replaced by this one, which is a waste.
        freed = sum(copy() is None for copy in copies)
        event.details["copies_replaced"] = 0 if own is None else freed

    for recorder in span.windows:
        recorder.add_model(described)
        event = recorder.add_event("models", described.short_name, start, **details)
        recorder.at_the_end.append(functools.partial(count_copies, event))


def _copies_of(model: Any) -> list[Any]:
    """Return the models in memory that were loaded from the same place in the same way."""
    kind, first = type(model), next(model.parameters(), None)

    return [
        each
        for each in (gc.get_referrers(kind) if model.name_or_path else ())
        if type(each) is kind and "name_or_path" in vars(each)
        if next(each.parameters(), None) is not first and _traits(each) == _traits(model)
    ]


def _traits(model: Any) -> tuple[Any, ...]:
    weights = [(each.dtype, each.numel()) for each in model.parameters() if not each.is_meta]
    return model.name_or_path, getattr(model.config, "_commit_hash", None), weights


def _stored_dtype(files: Sequence[Any]) -> str | None:
    """Return the type of most of the first file's tensors. Only its header is read."""
    if not files or not str(files[0]).endswith(".safetensors"):
        return None
    with sys.modules["safetensors"].safe_open(files[0], "pt") as file:
        names = file.keys()
        kinds = Counter(file.get_slice(name).get_dtype() for name in names)
    return _STORED_DTYPES.get(max(kinds, key=kinds.__getitem__, default=""))
