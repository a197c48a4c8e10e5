"""onnxruntime-genai, on a tiny model that its own builder converts."""

import subprocess
import sys

import pytest
import transformers
from support.models import DISTILGPT2, counts, tiny
from support.tools import library

from llmprof_magic import Profiler

pytestmark = [pytest.mark.engine, pytest.mark.model]


@pytest.fixture(scope="module")
def new_generator(tmp_path_factory):
    genai, folder = library("onnxruntime_genai"), tmp_path_factory.mktemp("onnx")
    tiny("llama", hidden_size=64, vocab_size=50257).save_pretrained(folder / "torch")
    transformers.AutoTokenizer.from_pretrained(DISTILGPT2).save_pretrained(folder / "torch")
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    command += ["-i", "torch", "-o", "onnx", "--extra_options", "hf_token=false"]
    subprocess.run(command, cwd=folder, check=True)
    model = genai.Model(str(folder / "onnx"))

    def new(length, **options):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=length, max_length=length, **options)
        return genai.Generator(model, settings)

    return new


def to_the_end(generator, prompt):
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return list(generator.get_sequence(0))


def test_a_loop_to_the_end_has_the_tokens_of_its_sequence(new_generator):
    plain = to_the_end(new_generator(12), [3, 4, 5])
    with Profiler() as profiler:
        assert to_the_end(new_generator(12), [3, 4, 5]) == plain
    assert counts(profiler.result) == [(3, len(plain) - 3)]
    assert list(profiler.result.requests.status) == ["ok"]
    assert profiler.result.summary["tpot_s"] > 0


def test_each_turn_of_a_chat_is_a_request_with_the_earlier_ones_cached(new_generator):
    with Profiler() as profiler:
        generator = new_generator(50)
        for parts in ([[3, 4], [5]], [[6, 7]]):
            for part in parts:
                generator.append_tokens(part)
            for _ in range(4):
                generator.generate_next_token()
    assert counts(profiler.result) == [(3, 4), (3 + 4 + 2, 4)]
    assert list(profiler.result.requests.cached_tokens) == [0, 7]
    assert list(profiler.result.requests.status) == ["ok", "ok"]


def test_a_batch_has_times_but_no_counts(new_generator):
    with Profiler() as profiler:
        to_the_end(new_generator(8, batch_size=2), [[1, 4, 5], [3, 4, 5]])
    summary = profiler.result.summary
    assert (summary["requests"], summary["prompt_tokens"], summary["output_tokens"]) == (
        2,
        None,
        None,
    )
    assert summary["ttft_s"] > 0
