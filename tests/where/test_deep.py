"""`--deep`, on real models and the real torch.profiler."""

import json
import pickle
import re
import threading
import time

import pytest
import torch
from support.models import DISTILGPT2, delayed, on_each_pass, pretrained, prompts, tiny
from support.programs import by_line, profile_of_code
from support.recordings import assert_same

from llmprof_magic import Profiler, benchmark, compare, load
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.model_info import Calibration


def deep(model, tokens=8, label=None, **arguments):
    with Profiler(deep=True, label=label) as profiler:
        out = model.generate(**prompts(5), max_new_tokens=tokens, **arguments)
    assert "fault" not in profiler.result.note_codes
    return profiler.result, out


def slowed(model, name, seconds):
    model.get_submodule(name).register_forward_pre_hook(lambda *_: time.sleep(seconds))
    return model


def hooks_of(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_like_layers_merge_and_each_phase_adds_up():
    profile, _ = deep(tiny("llama", num_hidden_layers=3))
    for phase in ("prefill", "decode"):
        layers = profile.layers.query("phase == @phase").set_index("module")
        assert layers.share_pct.sum() == pytest.approx(100)
        assert layers.index[-1] == "(outside modules)"
        row = layers.loc["model.layers.*.mlp.up_proj"]
        assert (row["count"], row.weights_bytes) == (3, 3 * 32 * 32 * 4)
        assert row.flops_per_s * row.duration_s == pytest.approx(
            3 * 2 * 32 * 32 * (5 if phase == "prefill" else 1)
        )
        operators = profile.operators[profile.operators.phase == phase]
        calls = operators.set_index(["name", "category"]).calls
        assert calls["aten::linear", "matmul"] == 3 * 7 + 1
        assert calls["aten::scaled_dot_product_attention", "attention"] == 3
        assert calls["aten::rsqrt", "norm"] == 3 * 2 + 1
        assert operators.share_pct.sum() == pytest.approx(100)
        assert operators.duration_s.sum() == pytest.approx(layers.duration_s.sum())
        assert row.activations_bytes == 3 * 32 * 4 * (5 if phase == "prefill" else 1)
    assert profile.summary["gpu_busy_pct"] is None


@pytest.mark.usefixtures("sampling_clock")
def test_the_time_of_starting_a_trace_goes_to_no_line_and_no_function(monkeypatch):
    def slow_start(self):
        time.sleep(5)
        start(self)

    start, model = torch.profiler.profile.start, delayed(tiny(), 0.5, 0.5)
    monkeypatch.setattr(torch.profiler.profile, "start", slow_start)
    text = "time.sleep(1)\nmodel.generate(**batch, max_new_tokens=6)"
    profile = profile_of_code(text, {"deep": True}, model=model, batch=prompts(4))
    assert profile.summary["wall_s"] > 5 + 4 - 0.01
    assert by_line(profile) == pytest.approx({1: 1, 2: 3})
    assert profile.functions.self_s.sum() == pytest.approx(4)


def test_numbered_modules_of_different_classes_stay_apart_and_an_encoder_is_prefill():
    layers = deep(tiny("t5"))[0].layers
    assert {"decoder.block.*.layer.0", "decoder.block.*.layer.2"} <= set(layers.module)
    assert set(layers[layers.module.str.startswith("encoder")].phase) == {"prefill"}


@pytest.mark.slow
@pytest.mark.timing
def test_a_planted_slow_module_is_named_with_its_delay_and_a_comparison_finds_it():
    before, _ = deep(tiny("llama"), label="before")
    after, _ = deep(slowed(tiny("llama"), "model.layers.1.mlp", 0.1), label="after")
    row = after.layers.query("phase == 'decode'").sort_values("duration_s").iloc[-1]
    assert (row.module, row.slowest) == ("model.layers.*.mlp", "model.layers.1.mlp")
    assert row.duration_s == pytest.approx(0.1, rel=0.1)
    assert re.search(
        r"model\.layers\.1\.mlp takes 10\d ms more than the same module in other layers",
        repr(after),
    )
    both = compare(before, after)
    layers = both.layers.query("phase == 'decode'").set_index("module")
    assert (layers.after - layers.before).idxmax() == "model.layers.*.mlp"
    assert re.search(r"differ most.*decode +model\.layers\.\*\.mlp ", repr(both), re.S)


@pytest.mark.usefixtures("fake_clock")
def test_traced_steps_are_few_and_marked_and_stay_out_of_tpot_and_itl():
    def pause(_):
        time.sleep(1.0 if torch.autograd._profiler_enabled() else 0.1)

    profile, _ = deep(on_each_pass(tiny(), pause), tokens=40)
    assert list(profile.steps.traced) == [True] * 4 + [False] * 36
    figures = [profile.summary[key] for key in ("tpot_s", "itl_p50_s", "itl_p95_s")]
    assert figures == pytest.approx([0.1] * 3)
    assert "traced" in profile.note_codes
    assert deep(tiny(), tokens=3)[0].summary["tpot_s"] is None

    model = on_each_pass(tiny(), pause)
    repeated = benchmark(
        lambda: model.generate(**prompts(3), max_new_tokens=6), repeat=2, deep=True
    )
    assert repeated.steps.traced.sum() == 4
    assert repeated.summary["ttft_s"] == pytest.approx(0.1)
    with Profiler(deep=True) as profiler, torch.inference_mode():
        for _ in range(5):
            model(**prompts(3))
    assert list(profiler.result.steps.traced) == [True] * 3 + [False] * 2
    assert profiler.result.summary["forward_latency_s"] == pytest.approx(0.1)
    assert set(profiler.result.layers.phase) == {"forward"}


@pytest.mark.parametrize("arguments", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_output_is_unchanged_nothing_is_printed_and_no_hook_is_left(arguments, capfd, recwarn):
    model = tiny()
    torch.manual_seed(0)
    plain = model.generate(**prompts(5), max_new_tokens=8, **arguments)
    capfd.readouterr()
    recwarn.clear()
    torch.manual_seed(0)
    profile, out = deep(model, **arguments)
    assert torch.equal(out, plain)
    assert set(profile.layers.phase) == {"prefill", "decode"}
    assert (capfd.readouterr(), list(recwarn), hooks_of(model)) == (("", ""), [], 0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["generate", "__call__"])
def test_an_error_in_a_traced_step_leaves_nothing_behind(error, method):
    def fail(*_):
        raise error

    model = tiny()
    model.transformer.h[1].mlp.register_forward_pre_hook(fail)
    with pytest.raises(error), Profiler(deep=True):
        getattr(model, method)(**prompts(3))
    assert (hooks_of(model), torch.autograd._profiler_enabled()) == (1, False)
    assert not deep(tiny())[0].layers.empty


def test_each_model_is_traced_once_on_whatever_thread():
    first, second = tiny(), tiny("llama")
    with Profiler(deep=True) as profiler:
        for model in (first, second, first):
            arguments = {**prompts(3), "max_new_tokens": 6}
            thread = threading.Thread(target=model.generate, kwargs=arguments)
            thread.start()
            thread.join()
    assert list(profiler.result.steps.groupby("call").traced.sum()) == [4, 4, 0]
    assert set(profiler.result.layers.model) == {"GPT2LMHeadModel", "LlamaForCausalLM"}


def linear_calls(theirs):
    return sum(event.name == "aten::linear" for event in theirs.events())


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_users_own_profiler_is_left_alone_whenever_it_starts():
    model = tiny()
    with torch.profiler.profile() as around:
        profiles = [deep(model)[0]]
    assert linear_calls(around) == 8

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule) as warming:
        profiles.append(deep(model)[0])
        warming.step()
        model(**prompts(3))
    assert linear_calls(warming) == 1

    inside = torch.profiler.profile()
    profiles.append(deep(on_each_pass(model, lambda n: n == 2 and inside.start()))[0])
    inside.stop()
    assert linear_calls(inside) == 6
    for profile in profiles:
        assert profile.layers.empty
        assert "another torch.profiler" in repr(profile)


@pytest.mark.slow
@pytest.mark.parametrize("warm", [True, False], ids=["compiled before", "compiled inside"])
@pytest.mark.parametrize("part", ["forward", "layer", "model"])
def test_nothing_recompiles_and_a_compiled_model_still_has_operators(part, warm):
    torch.compiler.reset()
    graphs, model = [], tiny()

    def compiled(thing):
        return torch.compile(thing, backend=lambda graph, _: graphs.append(graph) or graph)

    if part == "forward":
        model.forward = compiled(model.forward)
    elif part == "layer":
        model.transformer.h[0].mlp = compiled(model.transformer.h[0].mlp)
    else:
        model = compiled(model)
    with torch.no_grad():
        if warm:
            model(**prompts(3))
        with Profiler(deep=True) as profiler:
            model(**prompts(3))
        model(**prompts(3))
    assert len(graphs) == 1
    assert "matmul" in set(profiler.result.operators.category)
    assert profiler.result.layers.empty
    assert "no_layers" in profiler.result.note_codes


def test_what_cannot_be_traced_says_why():
    with Profiler(deep=True) as profiler:
        pass
    assert "no transformers model ran" in repr(profiler.result)
    profile, _ = deep(tiny(), assistant_model=tiny(seed=1))
    assert "speculative" in repr(profile)
    assert profile.summary["output_tokens"] == 8


def test_it_is_saved_and_exported_and_its_size_does_not_grow_with_the_run(tmp_path):
    short, long = (deep(tiny(), tokens)[0] for tokens in (8, 200))
    assert [len(recording_of(each).traces[0].steps) for each in (short, long)] == [4, 4]
    assert_same(short, load(short.save(tmp_path / "run.json")))
    assert_same(short, pickle.loads(pickle.dumps(short)))
    events = json.loads(short.save(tmp_path / "run.trace.json").read_text())["traceEvents"]
    heads = [event for event in events if event["name"] == "lm_head"]
    steps = [event for event in events if event.get("cat") == "step" and "traced" in event["args"]]
    assert len(heads) == len(steps) == sum(event["name"] == "aten::linear" for event in events) == 4
    assert all(
        0 < head["ts"] - step["ts"] < step["dur"] for head, step in zip(heads, steps, strict=True)
    )


@pytest.mark.model
def test_explain_sets_the_largest_layers_against_the_roof():
    profile, _ = deep(pretrained(DISTILGPT2)[0], min_new_tokens=8)
    assert profile.layers.roof_pct.isna().all()
    recording_of(profile).calibration = Calibration("cpu", "float32", 1e11, 1e13, None)
    head = profile.layers.query("phase == 'decode' and module == 'lm_head'").iloc[0]
    assert head.roof_pct == pytest.approx(100 * 50257 * 768 * 4 / head.duration_s / 1e11)
    assert re.search(r"step is .+: .*Share of the roofline.*lm_head", repr(profile.explain()), re.S)
