"""The hooks leave nothing behind, and fail without harm."""

import contextlib
import gc
import pickle
import sys
import threading
import weakref

import pytest
import torch
import transformers
from support.models import counts, on_each_pass, profiled, prompts, tiny

from llmprof_magic import Profiler

MIXIN = transformers.GenerationMixin


def patchable():
    classes = [
        *MIXIN.__mro__,
        transformers.PreTrainedModel,
        transformers.WhisperForConditionalGeneration.__mro__[1],
        transformers.models.auto.auto_factory._BaseAutoModelClass,
        torch._dynamo.eval_frame.OptimizedModule,
        torch.nn.Module,
    ]
    callbacks = torch._dynamo.callback_handler.start_callbacks
    return [dict(vars(owner)) for owner in classes], list(sys.meta_path), list(callbacks)


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_no_patch_and_no_tensor_is_left(error):
    seen = []

    def spy(input_ids, scores):
        seen.extend(map(weakref.ref, (input_ids, scores)))
        if error and len(seen) > 4:
            raise error
        return scores

    model, batch = tiny(), prompts(5, 3)
    model.generate(**batch, max_new_tokens=1)
    seen += map(weakref.ref, [model, *batch.values()])
    before, profiler = patchable(), Profiler()
    with contextlib.suppress(*filter(None, [error])), profiler:
        model(**batch)
        model.generate(**batch, max_new_tokens=4, logits_processor=[spy])
    assert patchable() == before
    del model, batch
    gc.collect()
    assert [ref() for ref in seen] == [None] * len(seen)
    assert b"torch._" not in pickle.dumps(profiler.result)


def test_a_reference_taken_inside_a_profile_works_after_it():
    model = tiny()
    with Profiler() as profiler:
        generate = model.generate
    assert generate(**prompts(3), max_new_tokens=2).shape == (1, 5)
    assert profiler.result.requests.empty
    with profiler:
        generate(**prompts(3), max_new_tokens=2)
    assert counts(profiler.result) == [(3, 2)]


@pytest.mark.parametrize("whole", [True, False], ids=["the module", "its forward"])
@pytest.mark.parametrize("inside", [False, True], ids=["compiled before", "compiled inside"])
def test_a_compiled_model_is_seen_and_not_recompiled(whole, inside):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    model = tiny("llama", num_hidden_layers=1)

    def run():
        with torch.no_grad():
            model(**prompts(4), use_cache=False)

    with Profiler() if inside else contextlib.nullcontext():
        if whole:
            model = torch.compile(model, backend=backend)
        else:
            model.forward = torch.compile(model.forward, backend=backend)
        run()
    compiled = len(graphs)
    for _ in range(2):
        assert list(profiled(run)[0].steps.tokens) == [4]
        run()
    assert len(graphs) == compiled > 0


def test_a_hook_point_that_has_moved_costs_only_the_tokens(monkeypatch):
    original = MIXIN._sample

    class Moved:
        def __get__(self, model, owner):
            return original.__get__(model, owner)

    monkeypatch.setattr(MIXIN, "_sample", Moved())
    model = tiny()
    with Profiler() as profiler:
        out = model.generate(**prompts(5), max_new_tokens=4)
    assert out.shape == (1, 9)
    assert profiler.result.summary["cpu_s"] > 0
    assert profiler.result.summary["output_tokens"] is None
    assert any("has no _sample to hook" in note for note in profiler.result.notes)


def test_a_custom_decoding_loop_gets_a_note():
    model = tiny()
    with Profiler() as profiler:
        model.generate(**prompts(5), custom_generate=lambda model, input_ids, **_: input_ids)
    assert profiler.result.summary["output_tokens"] is None
    assert any("cannot be seen" in note for note in profiler.result.notes)


def test_a_generation_from_before_the_profile_gets_a_note_and_no_steps():
    reached, go_on = threading.Event(), threading.Event()
    model = on_each_pass(tiny(), lambda n: n == 1 and (reached.set(), go_on.wait()))
    thread = threading.Thread(target=model.generate, kwargs={**prompts(5), "max_new_tokens": 5})
    thread.start()
    reached.wait()
    with Profiler() as profiler:
        go_on.set()
        thread.join()
    assert profiler.result.steps.empty
    assert any("began before the profile" in note for note in profiler.result.notes)
