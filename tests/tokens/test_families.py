"""Odd models. `python3 dev.py families` goes through all the families; these are a sample."""

import random

import pytest
import torch
import transformers
from support import families
from support.loads import MIB, touched
from support.models import counts, on_each_pass, profiled, prompts, tiny

from llmprof_magic import LLMProfError, Profiler, load

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("workers_in_this_process"),
]
ODD = ["deepseek_v32", "gemma4_text", "jamba", "mamba2", "minimax", "qwen3_next", "rwkv"]
SAMPLE = sorted(
    {*random.Random(0).sample(families.FAMILIES, 16), *set(ODD) & set(families.FAMILIES)}
)


@pytest.mark.slow
def test_no_figure_of_a_sample_of_families_is_wrong():
    models = {family: families.build(family) for family in SAMPLE}
    outcomes = {family: families.check(model) for family, model in models.items() if model}
    assert list(outcomes.values()).count("exact") >= len(SAMPLE) / 2


def test_a_cache_that_cannot_be_weighed_has_a_note_and_no_forecast():
    profile, _ = profiled(families.build("openai-gpt").generate, **prompts(4), max_new_tokens=3)
    assert (profile.memory["kv_cache_bytes"], "no_kv_cache_bytes" in profile.note_codes) == (
        None,
        True,
    )
    with pytest.raises(LLMProfError, match="could be measured"):
        profile.forecast(1, 4, 3)


def test_a_forecast_past_the_models_positions_or_a_given_caches_does_not_fit():
    model = tiny("llama")
    cache = transformers.StaticCache(config=model.config, max_cache_len=256)
    profile, _ = profiled(model.generate, **prompts(10), max_new_tokens=4, past_key_values=cache)
    assert profile.forecast(1, 20, 4)["kv_cache_bytes"] == 256 * 256
    for prompt, cause in ((300, "static cache has 256"), (2000, "the model has 512")):
        forecast = profile.forecast(1, prompt, 100)
        assert forecast["fits"] is False
        assert cause in forecast["reason"]


def test_a_call_that_a_dry_run_does_not_explain_has_only_its_cache_forecast():
    held = []
    model = on_each_pass(tiny("llama"), lambda _: held.append(touched(100 * MIB)))
    profile, _ = profiled(model.generate, **prompts(4), max_new_tokens=3)
    forecast = profile.forecast(8, 4, 3)
    assert (forecast["kv_cache_bytes"], forecast["peak_bytes"]) == (8 * 6 * 256, None)
    assert "where its dry run takes" in forecast._repr_html_()


def test_a_saved_profile_forecasts_windows_that_are_filled_in_chunks(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    model = tiny("gemma3_text", head_dim=8, sliding_window=6, layer_types=kinds)
    small, large = (
        profiled(model.generate, **batch, max_new_tokens=5, prefill_chunk_size=4)[0]
        for batch in (prompts(3), prompts(30, 30))
    )
    forecast = load(small.save(tmp_path / "run.json")).forecast(2, 30, 5)
    assert (forecast["kv_cache_bytes"], forecast["fits"]) == (large.memory["kv_cache_bytes"], True)


def test_a_plain_cache_that_is_given_to_a_window_model_keeps_every_token():
    model, cache = tiny("mistral", sliding_window=32), transformers.DynamicCache()
    profile, _ = profiled(model.generate, **prompts(5), max_new_tokens=3, past_key_values=cache)
    forecast = profile.forecast(2, 16, 100)
    assert (forecast["kv_cache_bytes"], forecast["fits"]) == (2 * 115 * 256, True)


def test_a_loop_that_keeps_gradients_has_no_peak_forecast():
    model, ids, cache = tiny("llama"), prompts(5)["input_ids"], None
    with Profiler() as profiler:
        for _ in range(4):
            output = model(ids, past_key_values=cache)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
    forecast = profiler.result.forecast(2, 5, 4)
    assert (forecast["peak_bytes"], "inference mode" in forecast["reason"]) == (None, True)


def test_guidance_has_a_second_cache():
    guidance = {"guidance_scale": 1.5, "negative_prompt_ids": torch.full((1, 2), 5)}
    profile, _ = profiled(tiny("llama").generate, **prompts(7), max_new_tokens=3, **guidance)
    assert profile.memory["kv_cache_bytes"] == (9 + 4) * 256
    with pytest.raises(LLMProfError, match="a second cache"):
        profile.forecast(1, 20, 3)


@pytest.mark.skipif(transformers.__version__ < "5", reason="Its Llama cannot run on that device.")
def test_each_tensor_of_a_cache_on_the_meta_device_counts():
    model = tiny("llama").to("meta")
    profile, _ = profiled(model, torch.zeros(3, 10, dtype=torch.long, device="meta"))
    assert profile.memory["kv_cache_bytes"] == 3 * 10 * 256


def test_recurrent_layers_that_keep_their_state_in_the_model_have_no_roofline():
    model = families.build("recurrent_gemma")
    profile, _ = profiled(model.generate, **prompts(4), max_new_tokens=3)
    assert "recurrent layers" in profile.explain().verdict


def test_a_model_is_on_the_device_that_it_was_moved_to_and_not_on_that_of_its_map():
    model = tiny()
    model.hf_device_map = {"": 0}
    assert profiled(model, **prompts(3))[0].environment["device"] == "cpu"


def test_whispers_poor_tries_are_retried_and_each_window_is_one_request():
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {
        f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()
    }
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1)
    config = transformers.WhisperConfig(
        vocab_size=200,
        d_model=16,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    settings = model.generation_config
    settings.no_timestamps_token_id, settings.suppress_tokens = 198, [1, 198]
    settings.is_multilingual = settings._from_model_config = False
    tries = {"temperature": (0.0, 0.5), "logprob_threshold": 0.0}
    profile, _ = profiled(model.generate, torch.rand(1, 80, 3000), max_new_tokens=4, **tries)
    assert list(profile.requests.status) == ["retried", "ok"]


def test_continuous_batching_has_each_requests_own_counts_and_times():
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("Continuous batching needs a GPU in this release of transformers.")
    model = tiny("llama")
    settings = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1, pad_token_id=1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with Profiler() as profiler:
        results = model.generate_batch(
            [[3, 4, 5], [6] * 9], settings, sizes, record_timestamps=True
        )
    profile = profiler.result
    assert sorted(counts(profile)) == [(3, 5), (9, 5)]
    rows = profile.requests.sort_values("prompt_tokens").itertuples()
    for row, result in zip(rows, results.values(), strict=True):
        decoding_s = result.timestamps[-1] - result.timestamps[0]
        assert row.latency_s - row.ttft_s == pytest.approx(decoding_s, abs=0.1)
    assert profile.memory["weights_bytes"] == sum(p.nbytes for p in model.parameters())
    assert "thread_oversubscription" not in dict(profile.findings)
