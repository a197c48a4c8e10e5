"""Libraries that drive or change a transformers model."""

import pytest
import torch
from support.models import profiled, prompts, tiny
from support.tools import library

from llmprof_magic import LLMProfError

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore")]


@pytest.mark.model
def test_sentence_transformers_batches_are_passes_with_their_tokens_and_weights():
    model = library("sentence_transformers").SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    texts = ["The sea.", "A much longer sentence about the sea.", "Boats"]
    profile, vectors = profiled(model.encode, texts, batch_size=2)
    assert (vectors == model.encode(texts, batch_size=2)).all()
    assert profile.summary["forward_calls"] == 2
    assert profile.steps.tokens.sum() == sum(map(len, model.tokenizer(texts).input_ids))
    assert profile.memory["weights_bytes"] == sum(p.nbytes for p in model.parameters())
    assert "forward_called_directly" not in profile.note_codes


def test_prefix_tuning_has_the_cache_that_the_adapter_made():
    peft = library("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=20)
    model = peft.get_peft_model(tiny("llama"), config).eval()
    profile, _ = profiled(model.generate, **prompts(6), max_new_tokens=4)
    assert profile.memory["kv_cache_bytes"] == (20 + 6 + 3) * 256
    with pytest.raises(LLMProfError, match="virtual tokens"):
        profile.forecast(1, 6, 4)


def test_a_quantised_cache_has_its_real_bytes_a_token_and_no_forecast():
    library("hqq")
    settings = {"backend": "hqq", "nbits": 4, "q_group_size": 16, "axis_key": 1, "axis_value": 1}
    options = {"cache_implementation": "quantized", "cache_config": settings}
    profile, _ = profiled(tiny("llama").generate, **prompts(32), max_new_tokens=4, **options)
    # 64 numbers a token, at half a byte, and a scale and a zero in float32 for every 16.
    assert profile.memory["kv_bytes_per_token"] == 32 + 4 * 8
    assert profile.memory["kv_cache_bytes"] == 32 * 64 + 3 * 256
    with pytest.raises(LLMProfError, match="quantised"):
        profile.forecast(1, 32, 4)


def test_hqq_weights_count_with_their_scales():
    library("hqq")
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    model = tiny("llama")
    before, mlp = sum(p.nbytes for p in model.parameters()), model.model.layers[0].mlp
    settings = BaseQuantizeConfig(nbits=4, group_size=16)
    mlp.up_proj = HQQLinear(mlp.up_proj, settings, compute_dtype=torch.float32, device="cpu")
    profile, _ = profiled(model, **prompts(3))
    assert profile.memory["weights_bytes"] == before - 4096 + 1024 // 2 + 1024 // 16 * 8
