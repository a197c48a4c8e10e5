"""The turns of a chat: what each computed again, and each model's own row."""

import re

import numpy as np
import pytest
import torch
import transformers
from support.models import WHISPER, delayed, pretrained, profiled, prompts, tiny

from llmprof_magic import Profiler, load

NEW = 4


def chat(model, between=lambda: None, **kept):
    """Each turn adds 20 tokens of its own to the last answer."""
    history = torch.empty(1, 0, dtype=torch.long)
    for turn in range(4):
        history = torch.cat([history, (torch.arange(20)[None] + turn) % 60 + 2], dim=1)
        mask = torch.ones_like(history)
        history = model.generate(history, attention_mask=mask, max_new_tokens=NEW, **kept)
        between()
    return history


def findings(profile):
    return dict(profile.findings)


def test_a_chat_has_its_repeated_tokens_their_time_and_the_gaps(fake_clock, tmp_path):
    model = tiny("llama")
    model.register_forward_pre_hook(  # A token takes 10 ms to read.
        lambda _, __, kwargs: fake_clock.sleep(0.01 * kwargs["input_ids"].shape[1]),
        with_kwargs=True,
    )
    with Profiler() as profiler:
        chat(model, between=lambda: fake_clock.sleep(2))
    profile = load(profiler.result.save(tmp_path / "run.json"))
    assert list(profile.requests.repeated_tokens) == [0, 24, 48, 72]
    assert list(profile.requests.new_prompt_tokens) == [20] * 4
    assert list(profile.requests.gap_s[1:]) == pytest.approx([2] * 3)
    message = findings(profile)["repeated_prefill"]
    assert "144 of 224 prompt tokens (64%)" in message
    assert float(re.search(r"about ([\d.]+) s", message)[1]) == pytest.approx(1.44, abs=0.03)
    assert "Tokens computed again" in repr(profile)


def test_the_advised_cache_gives_the_same_answers_and_ends_the_finding():
    model = tiny("llama")
    before, plain = profiled(chat, model)
    (argument,) = re.findall(r"pass `(\w+)=kv_cache", findings(before)["repeated_prefill"])
    with Profiler() as profiler:
        answers = chat(model, **{argument: transformers.DynamicCache()})
    assert torch.equal(answers, plain)
    assert profiler.result.requests.repeated_tokens.max() <= 1  # The last token was never read.
    assert "repeated_prefill" not in findings(profiler.result)


def test_another_model_or_another_start_repeats_nothing_and_a_benchmark_gets_no_advice():
    first, second = tiny("llama"), tiny("gpt2")
    other = prompts(60)
    other["input_ids"][0, 0] = 9
    with Profiler() as profiler:
        for model, batch in [(first, prompts(60)), (second, prompts(60)), (first, other)]:
            model.generate(**batch, max_new_tokens=2)
        first.generate(**prompts(60), max_new_tokens=2)
    assert list(profiler.result.requests.repeated_tokens) == [0, 0, 0, 60]
    assert "repeated_prefill" not in findings(profiler.result)
    assert "Turn" not in repr(profiler.result)


def test_beams_are_not_told_to_pass_the_cache_on_since_that_changes_their_answers():
    message = findings(profiled(chat, tiny("llama"), num_beams=2)[0])["repeated_prefill"]
    assert "DynamicCache" not in message


def test_questions_after_one_system_prompt_repeat_it_but_are_no_conversation():
    model, batch = tiny("llama"), prompts(110)
    with Profiler() as profiler:
        for question in range(4):
            batch["input_ids"][0, 100] = 2 + question
            model.generate(**batch, max_new_tokens=2)
    assert list(profiler.result.requests.repeated_tokens) == [0, 100, 100, 100]
    assert "Tokens computed again" not in repr(profiler.result)


def test_a_chat_whose_history_drops_the_reasoning_still_has_its_turns():
    model = tiny("llama")
    with Profiler() as profiler:
        for turn in range(4):
            model.generate(**prompts(40 + 5 * turn), min_new_tokens=30, max_new_tokens=30)
    assert "Tokens computed again" in repr(profiler.result)


def test_padding_is_no_part_of_a_repeated_prompt():
    model = tiny("llama")
    with Profiler() as profiler:
        model.generate(**prompts(5, 30), max_new_tokens=1)
        model.generate(**prompts(3, 12), max_new_tokens=1)
    assert list(profiler.result.requests.repeated_tokens) == [0, 0, 3, 12]


def test_no_prompt_id_is_stored(tmp_path):
    model, secret = tiny("llama", vocab_size=99_999), torch.tensor([[98_761, 98_762, 98_763]])
    with Profiler() as profiler:
        for _ in range(2):
            model.generate(secret, max_new_tokens=1)
    saved = profiler.result.save(tmp_path / "run.json").read_text()
    assert profiler.result.requests.repeated_tokens[1] == 3
    assert "98761,98762" not in saved.replace(" ", "")


@pytest.mark.usefixtures("fake_clock")
def test_an_embedder_and_a_generator_each_have_a_row_in_their_own_unit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    embedder = transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)).eval()
    embedder, generator = delayed(embedder, 0.5, 0.5), delayed(tiny(), 0.25, 0.25)
    with Profiler() as profiler, torch.no_grad():
        embedder(**prompts(10, 30))
        embedder(**prompts(60))
        generator.generate(**prompts(7), max_new_tokens=8)
    columns = ["duration_s", "requests", "forward_calls", "prompt_tokens", "output_tokens"]
    models = profiler.result.models
    assert models[columns].to_numpy().tolist() == [[1, 0, 2, 100, 0], [2, 1, 0, 7, 8]]
    assert models.weights_bytes[0] >= sum(each.nbytes for each in embedder.parameters())
    assert profiler.result.summary["input_tokens_per_s"] == pytest.approx(100)
    assert "100 input tok/s" in repr(profiler.result)


def sound(seconds):
    return np.sin(np.arange(int(16_000 * seconds)) / 9, dtype=np.float32)


@pytest.mark.model
@pytest.mark.slow
@pytest.mark.parametrize("extracted_before", [False, True])
def test_whisper_has_the_seconds_of_its_clips_without_their_padding(extracted_before):
    model, extractor = pretrained(WHISPER)[0], transformers.WhisperFeatureExtractor()

    def extract():
        return extractor([sound(2), sound(5.5)], sampling_rate=16_000, return_tensors="pt")

    features = extract()
    with Profiler() as profiler:
        model.generate(**features if extracted_before else extract(), max_new_tokens=2)
    summary, (row,) = profiler.result.summary, profiler.result.models.to_dict("records")
    assert summary["audio_s"] == row["audio_s"] == pytest.approx(7.5, abs=0.03)
    assert summary["real_time_factor"] == pytest.approx(row["duration_s"] / 7.5, rel=0.1)
    assert "Real-time factor" in repr(profiler.result)


@pytest.mark.model
@pytest.mark.slow
def test_the_overlap_of_a_pipelines_chunks_counts_once():
    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER)
    with Profiler() as profiler:
        pipeline(sound(25), chunk_length_s=12, batch_size=2, generate_kwargs={"max_new_tokens": 2})
    assert profiler.result.summary["audio_s"] == pytest.approx(25, abs=0.1)
