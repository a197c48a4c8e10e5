"""vLLM's `LLM`, on a stand-in that returns results of the same public shape."""

import sys
import time
from types import ModuleType
from types import SimpleNamespace as Fields

import pytest

from llmprof_magic import Profiler


@pytest.fixture
def engine(monkeypatch, fake_clock):
    class LLM:
        def __init__(self, disable_log_stats=True):
            self.model_config, self._stats = Fields(model="made/up"), not disable_log_stats

        def generate(self, lengths):
            """Each first token takes 0.5 s, and each later one 0.1."""
            arrival = time.time()
            time.sleep(0.5 + 0.1 * (max(lengths) - 1))
            times = {"arrival_time": arrival, "first_token_latency": 0.5, "first_token_ts": 70.0}
            return [
                Fields(
                    prompt_token_ids=[7] * 20,
                    num_cached_tokens=4,
                    outputs=[Fields(token_ids=(5,) * count, finish_reason="length")],
                    metrics=Fields(**times, last_token_ts=70 + 0.1 * (count - 1))
                    if self._stats
                    else None,
                )
                for count in lengths
            ]

        def chat(self, lengths):
            return self.generate(lengths)

    module = ModuleType("vllm.entrypoints.llm")
    module.LLM = LLM
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return LLM


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_with_its_statistics_each_request_has_its_own_times(engine, method):
    with Profiler() as profiler:
        getattr(engine(disable_log_stats=False), method)([1, 6, 11])
    requests, summary = profiler.result.requests, profiler.result.summary
    assert list(requests.output_tokens) == [1, 6, 11]
    assert list(requests.latency_s) == pytest.approx([0.5, 1, 1.5])
    assert (set(requests.cached_tokens), set(requests.model)) == ({4}, {"made/up"})
    figures = [summary[key] for key in ("ttft_s", "tpot_s", "output_tokens_per_s")]
    assert figures == pytest.approx([0.5, 0.1, 12], rel=0.01)
    assert summary["itl_p50_s"] is None


def test_without_them_there_are_counts_and_the_card_names_the_flag(engine):
    with Profiler() as profiler:
        engine().generate([6, 11])
        with pytest.raises(ValueError, match="empty"):
            engine().generate([])
    summary = profiler.result.summary
    assert (summary["prompt_tokens"], summary["output_tokens"], summary["ttft_s"]) == (40, 17, None)
    assert list(profiler.result.requests.status) == ["ok", "ok", "error"]
    assert "disable_log_stats=False" in repr(profiler.result)
