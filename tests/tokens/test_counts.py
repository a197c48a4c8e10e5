"""Counts equal those made by hand from the tensors, for every way of decoding."""

import pytest
import torch
import transformers
from support.models import (
    END,
    WORDS,
    counted_by_hand,
    counts,
    ending_after,
    profiled,
    prompts,
    tiny,
)

from llmprof_magic import Profiler
from llmprof_magic.api.profile import recording_of

WAYS = {
    "greedy": lambda: {},
    "sampled": lambda: {"do_sample": True, "top_k": 20},
    "beam": lambda: {"num_beams": 2},
    "speculative": lambda: {"assistant_model": tiny(seed=1)},
}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("way", WAYS)
def test_five_tokens_in_and_four_out(way, kind):
    options = {"assistant_model": tiny(kind, 1)} if way == "speculative" else WAYS[way]()
    profile, out = profiled(tiny(kind).generate, **prompts(5), max_new_tokens=4, **options)
    assert list(recording_of(profile).calls[0].requests[0].token_ids) == out[0, -4:].tolist()
    summary = profile.summary
    assert (summary["requests"], summary["prompt_tokens"], summary["output_tokens"]) == (1, 5, 4)
    assert summary["forward_calls"] == 0
    assert list(profile.requests.method) == [way]
    assert profile.steps.output_tokens.sum() == 4


@pytest.mark.parametrize("way", WAYS)
def test_output_and_random_numbers_are_those_of_an_unprofiled_run(way):
    def run():
        model, options = tiny(), WAYS[way]()
        torch.manual_seed(7)
        batch = prompts(5) if way == "speculative" else prompts(5, 3, 8)
        out = model.generate(
            **batch, max_new_tokens=9, return_dict_in_generate=True, output_scores=True, **options
        )
        return [out.sequences, *out.scores, torch.get_rng_state()]

    plain, (_, watched) = run(), profiled(run)
    assert all(torch.equal(a, b) for a, b in zip(plain, watched, strict=True))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_padded_rows_that_end_at_different_steps(kind):
    batch = prompts(5, 3, 8)
    profile, _ = profiled(tiny(kind).generate, **batch, max_new_tokens=6, **ending_after(2, 99, 1))
    assert counts(profile) == [(5, 2), (3, 6), (8, 1)]
    assert list(profile.steps.phase) == ["prefill"] + ["decode"] * 5
    assert list(profile.steps.tokens) == [16, 2, 1, 1, 1, 1]
    latencies_s = profile.requests.latency_s
    assert latencies_s[2] < latencies_s[0] < latencies_s[1]


def test_the_users_criteria_end_a_row_that_has_no_end_token():
    class SecondRowAfterThree(transformers.StoppingCriteria):
        calls = 0

        def __call__(self, input_ids, scores, **_):
            self.calls += 1
            return torch.tensor([False, input_ids.shape[1] >= 4 + 3])

    own = SecondRowAfterThree()
    profile, out = profiled(
        tiny().generate, **prompts(4, 4), max_new_tokens=6, stopping_criteria=[own]
    )
    assert counts(profile) == [(4, 6), (4, 3)]
    assert out[1, -3:].tolist() == [END] * 3
    assert own.calls >= 6


def test_an_end_token_that_ends_nothing_is_a_token():
    model = tiny()
    model.generation_config.eos_token_id = None
    profile, out = profiled(model.generate, **prompts(4, 2), max_new_tokens=5, **ending_after(2, 3))
    assert out[0, 5] == END
    assert counts(profile) == [(4, 5), (2, 5)]


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 4}])
def test_each_returned_sequence_is_a_request(options):
    model = tiny()
    model.generation_config.suppress_tokens = None
    torch.manual_seed(3)

    def tempting(ids):
        """The end token, after any token that is a multiple of three."""
        return 6.0 * (ids[:, -1:] % 3 == 0) * (torch.arange(WORDS) == END)

    profile, out = profiled(
        model.generate,
        **prompts(6, 2),
        max_new_tokens=12,
        num_return_sequences=3,
        logits_processor=[lambda ids, scores: scores + tempting(ids)],
        **options,
    )
    by_hand = counted_by_hand(out[:, 6:])
    assert len(set(by_hand)) > 1
    assert counts(profile) == list(zip([6, 6, 6, 2, 2, 2], by_hand, strict=True))


def test_a_draft_that_is_always_right_adds_several_tokens_a_step():
    draft = tiny()
    draft.generation_config.assistant_confidence_threshold = 0
    draft.generation_config.num_assistant_tokens = 4
    profile, out = profiled(tiny().generate, **prompts(5), max_new_tokens=20, assistant_model=draft)
    assert counts(profile) == [(5, out.shape[1] - 5)] == [(5, 20)]
    assert len(profile.steps) < 10


def test_prompt_lookup_is_speculative():
    profile, _ = profiled(
        tiny().generate, **prompts(70), max_new_tokens=9, prompt_lookup_num_tokens=3
    )
    assert counts(profile) == [(70, 9)]


def test_the_users_streamer_gets_every_token():
    class Own(transformers.generation.BaseStreamer):
        def __init__(self):
            self.got = []

        def put(self, value):
            self.got += value.flatten().tolist()

        def end(self):
            self.got.append("end")

    streamer = Own()
    profile, out = profiled(tiny().generate, **prompts(5), max_new_tokens=4, streamer=streamer)
    assert streamer.got == [*out[0].tolist(), "end"]
    assert counts(profile) == [(5, 4)]


def test_a_prompt_given_as_embeddings():
    model, batch = tiny("llama"), prompts(7, 4)
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    profile, _ = profiled(model.generate, inputs_embeds=embeddings, **batch, max_new_tokens=3)
    assert counts(profile) == [(7, 3), (4, 3)]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cached_prefix_is_in_the_prompt_but_not_in_the_prefill():
    model = tiny("llama")
    with torch.no_grad():
        cache = model(**prompts(6)).past_key_values
    profile, _ = profiled(model.generate, **prompts(10), past_key_values=cache, max_new_tokens=3)
    assert counts(profile) == [(10, 3)]
    assert profile.steps.tokens[0] == 4


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_other_caches_count_the_same(options):
    profile, _ = profiled(tiny("llama").generate, **prompts(5, 2), max_new_tokens=4, **options)
    assert counts(profile) == [(5, 4), (2, 4)]


def test_a_step_whose_token_is_dropped_is_not_counted(monkeypatch):
    """On MPS and compiled CUDA, transformers learns one step late that it has finished."""
    mixin = transformers.GenerationMixin
    original = mixin._sample

    def one_too_many(self, *args, **kwargs):
        return original(self, *args, **kwargs)[:, :-1]

    monkeypatch.setattr(mixin, "_sample", one_too_many)
    profile, out = profiled(tiny().generate, **prompts(5), max_new_tokens=5)
    assert counts(profile) == [(5, out.shape[1] - 5)] == [(5, 4)]
    assert len(profile.steps) == 4


def test_a_reference_taken_before_the_profile_is_seen():
    generate = tiny().generate
    with Profiler() as profiler:
        generate(**prompts(5), max_new_tokens=4)
        generate(**prompts(3), max_new_tokens=2, num_beams=2)
    assert counts(profiler.result) == [(5, 4), (3, 2)]


def test_nested_profiles_each_see_their_own_calls():
    model = tiny()
    with Profiler() as outer:
        model.generate(**prompts(2), max_new_tokens=2)
        with Profiler() as inner:
            model.generate(**prompts(3), max_new_tokens=3)
        model.generate(**prompts(4), max_new_tokens=4)
    assert counts(outer.result) == [(2, 2), (3, 3), (4, 4)]
    assert counts(inner.result) == [(3, 3)]


def test_without_inference_the_token_figures_are_unknown():
    profile, _ = profiled(sum, [1, 2])
    assert profile.summary["output_tokens"] is profile.summary["ttft_s"] is None
    assert profile.requests.empty
    assert profile.steps.empty
    assert any("No transformers inference" in note for note in profile.notes)
