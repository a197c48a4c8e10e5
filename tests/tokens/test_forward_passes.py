import pytest
import torch
from support.models import delayed, profiled, prompts, tiny

from llmprof_magic import Profiler


@pytest.mark.usefixtures("fake_clock")
def test_a_pass_is_one_step_however_many_models_are_inside():
    model = delayed(tiny(), 0.1, 0.1)
    profile, _ = profiled(lambda: [model(**prompts(5, 3)) for _ in range(3)])
    assert list(profile.steps.phase) == ["forward"] * 3
    assert list(profile.steps.tokens) == [8] * 3
    assert profile.summary["forward_calls"] == 3
    assert profile.summary["forward_latency_s"] == pytest.approx(0.1)
    assert profile.summary["output_tokens"] is None


def test_a_hand_written_loop_reads_the_prompt_and_then_a_token_a_step():
    model = tiny("llama")

    def decode():
        ids, cache = prompts(6)["input_ids"], None
        for length in range(6, 10):
            out = model(ids, attention_mask=torch.ones(1, length), past_key_values=cache)
            ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values

    assert list(profiled(decode)[0].steps.tokens) == [6, 1, 1, 1]


def test_passes_and_generations_are_numbered_in_order():
    model = tiny()
    with Profiler() as profiler:
        model(**prompts(2))
        model.generate(**prompts(3), max_new_tokens=2)
        model(**prompts(4))
    steps = profiler.result.steps
    assert list(steps.call) == [0, 1, 1, 2]
    assert list(steps.phase) == ["forward", "prefill", "decode", "forward"]


def test_a_pass_that_raises_is_not_a_step():
    model = tiny()
    with Profiler() as profiler:
        with pytest.raises(IndexError):
            model(torch.tensor([[10_000]]))
        model(**prompts(2))
    assert list(profiler.result.steps.tokens) == [2]


def test_calling_forward_directly_gets_a_note():
    model = tiny()
    profile, _ = profiled(model.forward, **prompts(2))
    assert any("forward() was called directly" in note for note in profile.notes)
