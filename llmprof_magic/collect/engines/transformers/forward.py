"""Forward passes outside `generate`. One wrapper sees them all, and taxes no inner layer."""

import inspect
import sys
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from llmprof_magic.collect import overhead
from llmprof_magic.collect.engines import clock
from llmprof_magic.collect.engines.transformers import caches
from llmprof_magic.collect.engines.transformers.models import describe_model, weigh_module
from llmprof_magic.collect.engines.transformers.state import (
    compile_test,
    quick_compile_test,
    thread_state,
    unhooked_caller,
)
from llmprof_magic.collect.patches import Function, Patches
from llmprof_magic.collect.recorder import guard, note_all, running
from llmprof_magic.collect.tracers import deep

_TIMING = "Timing a forward pass"


def _install(owner: Any, patches: Patches) -> None:
    traced, compiling = quick_compile_test(), compile_test()
    own, frames = vars(owner).get("__call__"), sys.modules["torch"]._C._dynamo.eval_frame
    inside_compiled_code = getattr(frames, "get_eval_frame_callback", bool)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = own.__get__(self) if own else super(owner, self).__call__
        if (
            traced()
            or inside_compiled_code()
            or thread_state.busy
            or thread_state.wrapped
            or thread_state.loading
            or compiling()
        ):
            return call(*args, **kwargs)
        return _timed(self, call, args, kwargs)

    patches.set(owner, "__call__", __call__)


def install_on_models(module: ModuleType, patches: Patches) -> None:
    _install(module.PreTrainedModel, patches)


def install_on_compiled(module: ModuleType, patches: Patches) -> None:
    """Wrap the class of the module that `torch.compile(model)` gives."""
    _install(module.OptimizedModule, patches)
    if hasattr(sys.modules["torch"]._C._dynamo.eval_frame, "get_eval_frame_callback"):
        # Or torch would compile the wrapper too, wherever compiled code calls a module.
        module.skip_code(module.OptimizedModule.__call__.__code__)


def step_aside_while_compiling(module: ModuleType, patches: Patches) -> None:
    """Lift the wrapper during compilation, or the graph would be recompiled once it had gone."""
    handler = module.callback_handler
    for callbacks, callback in (
        (handler.start_callbacks, lambda *_: patches.lift("__call__")),
        (handler.end_callbacks, lambda *_: patches.put_back()),
    ):
        callbacks.append(callback)
        patches.undoing.callback(_discard, callbacks, callback)


def _discard(callbacks: list[Any], callback: Any) -> None:
    if callback in callbacks:  # Resetting the compiler clears them.
        callbacks.remove(callback)


def _timed(module: Any, call: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    __tracebackhide__ = True
    timed = None
    with guard(_TIMING), overhead.charged():
        model = vars(module)["_modules"].get("_orig_mod", module)
        if _should_time(model):
            timed = _Pass(module, model, args, kwargs)
    if timed is None:
        return call(*args, **kwargs)
    try:
        thread_state.busy = True
        start = time.perf_counter()
        result = call(*args, **kwargs)
        end = time.perf_counter()
    except BaseException:
        if timed.tracing:
            timed.tracing.stop()
        raise
    finally:
        thread_state.busy = False
    with guard(_TIMING), overhead.charged():
        timed.finish(start, end, result)
    return result


def _should_time(model: Any) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not running() or not isinstance(model, base):
        return False
    cuda = sys.modules["torch.cuda"]
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        return False  # Nothing runs while a graph is captured, and our events would join it.
    caller = unhooked_caller()
    if caller == "generate" and not thread_state.generation:
        note_all("not_counted", "A generate call that began before the profile is not counted.")
    elif caller == "forward":
        note_all(
            "forward_called_directly",
            "A model's forward() was called directly, so its passes time only the models inside "
            "it. Call the model itself to time all of it.",
        )
    return caller != "generate"


class _Pass:
    """One pass. `called` is the model itself, or the module that `torch.compile` put around it."""

    def __init__(
        self, called: Any, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._size, self._tokens = _count_tokens(model, args, kwargs)
        keeps_graph = sys.modules["torch"].is_grad_enabled() and not model.training
        self._gradients = keeps_graph and any(p.requires_grad for p in model.parameters())
        device = model.device
        self._record = clock.event_recorder(device)
        description, timing = describe_model(model), clock.timing_on(device, self._record)
        self._logs = [recorder.pass_log(description, timing) for recorder in running()]
        self.tracing = deep.begin(called, description, "forward", weigh_module)
        self._began = self._record and self._record()

    def finish(self, start: float, end: float, result: Any) -> None:
        events = (self._began, self._record()) if self._record else None
        if self.tracing:
            if self.tracing.is_running:
                self.tracing.end_step()
            self.tracing.finish()
            for log in self._logs:
                log.mark_traced(time.perf_counter())
        for log in self._logs:
            log.add(start, end, self._tokens, events)
        found, size = caches.cache_in(result), self._size
        cache = None if found is None or size is None else caches.describe_cache(found, size[0])
        for log in self._logs:
            log.tally(size, self._gradients, cache)


def _count_tokens(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the batch's shape and its tokens: on a device a tensor, as reading it would wait."""
    given = {model.main_input_name: args[0], **kwargs} if args else kwargs
    for side in ("", "decoder_"):
        ids = given.get(f"{side}input_ids")
        if ids is not None:
            shape = (1, *ids.shape)[-2:]
        elif (embeddings := given.get(f"{side}inputs_embeds")) is not None:
            shape = embeddings.shape[:2]
        else:
            continue
        if not side and given.get("encoder_outputs") is not None:
            continue  # The encoder has read them already.
        mask: Any = given.get(f"{side}attention_mask")
        if not side and mask is None and len(args) > 1:
            mask = _positional_mask(model, args)
        if getattr(mask, "ndim", 0) != 2 or shape == (1, 1):
            return shape, shape[0] * shape[1]
        # With a cache, the mask also covers the tokens of earlier passes.
        count = mask[:, -shape[1] :].count_nonzero()
        return shape, int(count) if count.device.type == "cpu" else count
    return None, None


def _positional_mask(model: Any, args: Sequence[Any]) -> Any:
    names = inspect.signature(model.forward).parameters
    return dict(zip(names, args, strict=False)).get("attention_mask")
