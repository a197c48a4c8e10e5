"""Weights and caches, against sizes that are known or counted from the tensors."""

import threading

import pytest
import torch
import transformers
from support.models import (
    DISTILGPT2,
    SMOLLM,
    on_each_pass,
    pretrained,
    profiled,
    prompts,
    tiny,
)

from llmprof_magic import LLMProfError, Profiler
from llmprof_magic.analysis.memory.sizes import cache_after
from llmprof_magic.api.profile import recording_of


def parameter_bytes(model):
    return sum(p.numel() * p.element_size() for p in model.parameters())


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "dtype", "weights", "per_token"),
    [(DISTILGPT2, "float32", 327_650_304, 36_864), (SMOLLM, "bfloat16", 269_030_016, 23_040)],
)
def test_known_models(name, dtype, weights, per_token):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    profile, _ = profiled(model.generate, **prompts(5, 3), min_new_tokens=4, max_new_tokens=4)
    memory = profile.memory
    assert (memory["weights_bytes"], memory["kv_bytes_per_token"]) == (weights, per_token)
    assert memory["kv_cache_bytes"] == 2 * (5 + 3) * per_token
    parts = (memory[key] for key in ("weights_bytes", "kv_cache_bytes", "other_bytes"))
    assert sum(parts) == profile.summary["ram_peak_bytes"]
    assert memory["allocator_slack_bytes"] is None


# A layer of the tiny models keeps keys and values of 8 floats a head: 64 bytes a head and token.
CACHES = {
    "plain": (lambda: tiny(), {}, lambda prompt, new: 2 * 4 * 64 * (prompt + new - 1)),
    "grouped": (lambda: tiny("llama"), {}, lambda prompt, new: 2 * 2 * 64 * (prompt + new - 1)),
    "beams": (lambda: tiny(), {"num_beams": 3}, lambda p, new: 3 * 2 * 4 * 64 * (p + new - 1)),
    "sliding": (
        lambda: tiny("mistral", sliding_window=8),
        {},
        lambda prompt, new: 2 * 2 * 64 * max(prompt, min(prompt + new - 1, 8)),
    ),
    "static": (
        lambda: tiny("llama"),
        {"cache_implementation": "static"},
        lambda prompt, new: 2 * 2 * 64 * (prompt + new - 1),
    ),
    "encoder-decoder": (lambda: tiny("t5"), {}, lambda prompt, new: 2 * 4 * 64 * (prompt + new)),
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.usefixtures("workers_in_this_process")
def test_a_cache_is_measured_and_forecast_exactly(kind):
    model, options, row_bytes = CACHES[kind]

    def run(rows, prompt, new):
        batch = prompts(*[prompt] * rows)
        return profiled(model().generate, **batch, max_new_tokens=new, **options)[0]

    small = run(2, 4, 3)
    assert small.memory["kv_cache_bytes"] == 2 * row_bytes(4, 3)
    (call,) = recording_of(small).calls  # The replay and the roofline go by this formula.
    assert cache_after(call.cache, call.batch) == 2 * row_bytes(4, 3)
    for batch in ((8, 5, 12), (3, 20, 2)):
        real = run(*batch).memory["kv_cache_bytes"]
        assert small.forecast(*batch)["kv_cache_bytes"] == real == batch[0] * row_bytes(*batch[1:])


@pytest.mark.usefixtures("workers_in_this_process")
def test_a_forecast_says_whether_it_fits():
    profile, _ = profiled(tiny().generate, **prompts(4), max_new_tokens=3)
    same = profile.forecast(1, 4, 3)
    assert (same["peak_bytes"], same["fits"]) == (profile.summary["ram_peak_bytes"], True)
    assert profile.forecast(10**8, 400, 100)["fits"] is False
    with pytest.raises(LLMProfError, match="batch_size"):
        profile.forecast(0, 4, 3)


def test_there_is_no_forecast_without_a_cache():
    profile, _ = profiled(tiny().generate, **prompts(4), max_new_tokens=3, use_cache=False)
    assert profile.memory["kv_cache_bytes"] == 0
    with pytest.raises(LLMProfError, match="with a cache"):
        profile.forecast(1, 4, 3)


def test_a_forward_pass_has_the_cache_that_it_returned():
    assert profiled(tiny(), **prompts(5, 2))[0].memory["kv_cache_bytes"] == 2 * 5 * 512


def test_the_caches_of_calls_at_once_add_up_and_shared_weights_do_not():
    together = threading.Barrier(3, timeout=60)
    model = on_each_pass(tiny(), lambda _: together.wait())
    options = {**prompts(5), "max_new_tokens": 4}
    threads = [threading.Thread(target=model.generate, kwargs=options) for _ in range(3)]
    profile, _ = profiled(
        lambda: [*map(threading.Thread.start, threads), *map(threading.Thread.join, threads)]
    )
    assert profile.memory["kv_cache_bytes"] == 3 * 8 * 512
    assert profile.memory["weights_bytes"] == parameter_bytes(model)


def test_a_drafts_weights_count():
    model, draft = tiny(), tiny(num_hidden_layers=1)
    profile, _ = profiled(model.generate, **prompts(5), max_new_tokens=4, assistant_model=draft)
    assert profile.memory["weights_bytes"] == parameter_bytes(model) + parameter_bytes(draft)


def test_a_model_counts_as_it_ran_not_as_it_was_loaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with Profiler() as profiler:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).bfloat16()
        model.generate(**prompts(3), max_new_tokens=2)
    assert profiler.result.memory["weights_bytes"] == parameter_bytes(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantised_weights_count_by_their_real_bytes():
    model = tiny("llama")
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    small = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    profile, _ = profiled(small.generate, **prompts(3), max_new_tokens=2)
    assert profile.memory["weights_bytes"] == parameter_bytes(model) - 3 * linear


@pytest.mark.model
def test_offloaded_weights_count_where_they_are(tmp_path):
    blocks = {f"transformer.h.{n}": "disk" if n >= 4 else "cpu" for n in range(6)}
    rest = dict.fromkeys(
        ["transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DISTILGPT2, device_map=blocks | rest, offload_folder=tmp_path
    )
    profile, _ = profiled(model.generate, **prompts(3), max_new_tokens=2)
    on_disk = 2 * parameter_bytes(pretrained(DISTILGPT2)[0].transformer.h[5])
    assert profile.memory["weights_by_device"] == {"cpu": 327_650_304 - on_disk, "disk": on_disk}
    assert "offloaded" in [finding.code for finding in profile.findings]
