"""llama-cpp-python, on a tiny random model whose tokens are bytes."""

import numpy as np
import pytest
from support.gguf import SHAPES, saved_gguf
from support.models import counts
from support.tools import library

from llmprof_magic import Profiler, stream

pytestmark = pytest.mark.engine
ONLY_LETTERS = {token: -1000.0 for token in range(259) if not 100 <= token < 125}
SETTINGS = {"max_tokens": 6, "temperature": 0, "logit_bias": ONLY_LETTERS}


@pytest.fixture
def llm(tmp_path):
    path = saved_gguf(tmp_path / "tiny.gguf")
    return library("llama_cpp").Llama(path, verbose=False, chat_format="chatml")


def test_completions_have_their_counts_their_reused_prefix_and_the_weights(llm):
    plain = llm("xyz", **SETTINGS)
    llm.reset()
    with Profiler() as profiler:
        assert llm("xyz", **SETTINGS)["choices"] == plain["choices"]
        list(stream(llm("xyZZZ", **SETTINGS, stream=True)))
    profile = profiler.result
    assert counts(profile) == [(1 + 3, 6), (1 + 5, 6)]
    assert list(profile.requests.cached_tokens) == [0, 1 + 2]
    assert list(profile.requests.status) == ["ok", "ok"]
    assert list(profile.steps.tokens) == [4, *[1] * 5, 3, *[1] * 5]
    assert profile.memory["weights_bytes"] == sum(4 * np.prod(s) for s in SHAPES.values())
    assert profile.summary["tpot_s"] > 0
    assert (profile.label, profile.summary["forward_calls"]) == ("tiny.gguf", 0)


def test_a_chat_agrees_with_its_usage_and_a_stream_that_is_left_is_closed(llm):
    messages = [{"role": "user", "content": "Hi"}]
    with Profiler() as profiler:
        usage = llm.create_chat_completion(messages, **SETTINGS)["usage"]
        list(llm.create_chat_completion(messages, **SETTINGS, stream=True))
        left = llm("abc", **SETTINGS, stream=True)
        next(left)
        left.close()
    assert counts(profiler.result)[:2] == [(usage["prompt_tokens"], usage["completion_tokens"])] * 2
    assert list(profiler.result.requests.status) == ["ok", "ok", "closed"]


def test_its_low_level_calls_are_seen_too(llm):
    with Profiler() as profiler:
        for _ in zip(range(4), llm.generate([1, 100, 101]), strict=False):
            pass
        llm.eval([102, 103])
    assert counts(profiler.result) == [(3, 4)]
    assert list(profiler.result.steps.query("phase == 'forward'").tokens) == [2]
