"""Variants and their quality, on real models, against a direct computation."""

import math
import sys

import pytest
import torch
import transformers
from support.models import DISTILGPT2, FLAN_T5, saved_tiny, saved_with_letters, tiny

from llmprof_magic import OptionError, compare_models
from llmprof_magic.bench.models import quality
from llmprof_magic.bench.models.grid import Grid
from llmprof_magic.bench.models.recipe import transformers_recipe
from llmprof_magic.bench.models.torch_workload import TorchWorkload
from llmprof_magic.data.comparison import Quality
from llmprof_magic.errors import LLMProfError

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]
BRIEF = {"repeat": 1, "warmup": 0, "max_new_tokens": 6, "prompts": ["The sea is", "Why is it so?"]}
TEXT = "Größe matters: the cat sat on the mat, and then it left."


def loaded(model, prompts=BRIEF["prompts"], **variant):
    """What a worker would hold, in this process."""
    options = BRIEF | {"prompts": prompts, "variants": {"v": variant}}
    workload = TorchWorkload(Grid(model, options)._jobs[0])
    workload.load()
    return workload


@torch.no_grad()
def log_probabilities(model, prompt, tokens):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), labels=torch.tensor([tokens])).logits[0]
    else:
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.double().log_softmax(-1)


@torch.no_grad()
def direct_bits_per_byte(model, tokenizer, text):
    own = tokenizer(text, add_special_tokens=False).input_ids
    ids = torch.tensor([[tokenizer.bos_token_id, *own]])
    nats = model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    return nats / math.log(2) / len(text.encode())


@pytest.mark.parametrize(
    ("name", "noise", "stepwise"),
    [
        (DISTILGPT2, 0.05, False),
        pytest.param(DISTILGPT2, 0.005, True, marks=pytest.mark.slow),
        pytest.param(FLAN_T5, 0.05, False, marks=pytest.mark.slow),
    ],
)
def test_divergence_and_agreement_are_those_over_the_whole_vocabulary(name, noise, stepwise):
    first, second = loaded(name), loaded(name)
    torch.manual_seed(0)
    for weight in second._model.parameters():
        weight.data *= 1 + noise * torch.randn_like(weight)
    reference, found = quality.continuations_of(first, stepwise=False), Quality()
    quality.add_divergence(found, second, quality.Reference(reference), stepwise=stepwise)
    p, q = (
        torch.cat([log_probabilities(each._model, c.prompt, c.tokens) for c in reference])
        for each in (first, second)
    )
    exact = (p.exp() * (p - q)).sum(-1).mean().item()
    assert exact > 0.005
    assert found.kl_divergence == pytest.approx(exact, rel=0.04)
    agreed = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    assert found.top1_agreement_pct == pytest.approx(100 * agreed)


def test_a_long_text_is_scored_in_windows_that_each_open_as_a_text_does(tmp_path):
    workload = loaded(saved_with_letters(tmp_path, tiny("llama")))
    pieces = ["The sea is calm", " tonight. The t", "ide is"]
    bits = [
        len(piece) * direct_bits_per_byte(workload._model, workload._tokenizer, piece)
        for piece in pieces
    ]
    text = "".join(pieces)
    assert quality.bits_per_byte(workload, text, 16) == pytest.approx(sum(bits) / len(text))


def test_a_long_prompt_is_scored_on_its_end_and_keeps_its_start_token(tmp_path):
    folder = saved_with_letters(tmp_path, tiny("llama", max_position_embeddings=1024))
    workload = loaded(folder, prompts="a" * 600 + "z")
    prompt, tokens = workload.sample()[0]
    assert len(prompt) + len(tokens) == quality.WINDOW
    assert workload._tokenizer.convert_ids_to_tokens([*prompt[:2], prompt[-1]]) == ["<s>", "a", "z"]


def test_a_text_that_the_tokenizer_cannot_spell_has_no_bits_per_byte(tmp_path):
    workload = loaded(saved_with_letters(tmp_path, tiny("llama")))
    with pytest.raises(LLMProfError, match="unknown to its tokenizer"):
        quality.bits_per_byte(workload, "海は静かだ ok", 16)


@pytest.mark.slow
@pytest.mark.usefixtures("workers_in_this_process")
def test_variants_are_rows_and_a_ruined_one_is_damaged():
    variants = {
        "as it is": {},
        "changed": {"attention": "eager", "cache": "static", "torch_threads": 1},
        "ruined": {"model_kwargs": {"n_layer": 2}},
        "drafted": {"draft": DISTILGPT2, "dtype": "bf16"},
        "broken": {"generate_kwargs": {"no_such_argument": 1}},
    }
    comparison = compare_models(DISTILGPT2, variants=variants, quality_text=TEXT, **BRIEF)
    table = comparison.table
    assert list(table.index) == list(variants)
    assert list(table.status) == ["ok"] * 4 + ["error"]
    assert "no_such_argument" in table.error["broken"]
    assert list(table.dtype[:4]) == ["float32"] * 3 + ["bfloat16"]
    assert comparison.profiles["changed"].environment["torch_threads"] == 1
    assert table.kl_divergence["changed"] < 1e-6 < 0.5 < table.kl_divergence["ruined"]
    assert table.top1_agreement_pct["changed"] == 100 > table.top1_agreement_pct["ruined"]
    assert table.verdict["ruined"] == "damaged"
    assert comparison.best != "ruined"
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    bits = direct_bits_per_byte(model, transformers.AutoTokenizer.from_pretrained(DISTILGPT2), TEXT)
    assert table.bits_per_byte["as it is"] == pytest.approx(bits, rel=1e-4)
    assert table.weights_bytes["as it is"] == pytest.approx(4 * model.num_parameters(), rel=0.001)
    assert list(table.output_tokens[:4]) == [12] * 4  # Scoring is in no run.
    assert "▸" in repr(comparison)


@pytest.mark.parametrize("name", ["token", "use_auth_token", "proxies"])
def test_a_key_or_a_password_stays_out_of_the_code_that_is_saved(name):
    job = Grid("made/up", {"model_kwargs": {name: "hunter2"}})._jobs[0]
    code = str(transformers_recipe(job, None, "AutoModel", "cpu", has_conv1d=False))
    assert f"{name}=my_{name}" in code
    assert "hunter2" not in code


@pytest.mark.usefixtures("workers_in_this_process")
def test_a_missing_library_is_a_row_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    table = compare_models(tmp_path, variants={"small": {"quantize": "int8"}}).table
    assert "pip install torchao" in table.error["small"]


@pytest.mark.usefixtures("workers_in_this_process")
@pytest.mark.slow
def test_rows_may_take_turns_in_several_processes(tmp_path):
    twins = {"a": {}, "b": {}}
    comparison = compare_models(saved_tiny(tmp_path), variants=twins, processes=2, **BRIEF)
    assert list(comparison.table.runs) == [2, 2]
    # The verdict rests on real timings, so by chance even twins sometimes differ.
    first, second = comparison._data.rows
    assert first.runs_by_process == second.runs_by_process == [1, 1]
    assert first.recording.interleaving == second.recording.interleaving is not None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variants": ["half"]}, "maps labels to settings"),
        ({"variants": {"a": {"dtypes": "float16"}}}, "variant 'a': There is no key 'dtypes'"),
        ({"variants": {"a": {"quantize": "int3"}}}, "nf4, not 'int3'"),
        ({"variants": {"a": {"torch_threads": 0}}}, "torch_threads"),
        ({"variants": {"a": {"compile": "fast"}}}, "reduce-overhead"),
        ({"variants": {"a": {"model_kwargs": {"a); b(": 1}}}}, "not the name of an argument"),
        ({"quality": True, "task": "forward"}, "generate"),
        ({"quality_text": " "}, "not empty"),
        ({"models": "absent.gguf"}, "no file absent.gguf"),
    ],
)
def test_a_wrong_variant_is_refused_before_any_process_starts(options, cause):
    with pytest.raises(OptionError, match=cause):
        compare_models(**{"models": DISTILGPT2} | options)
