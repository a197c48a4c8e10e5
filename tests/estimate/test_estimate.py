"""Estimates through the real worker. tests/cuda holds their peaks against torch's allocator."""

import http.server
import json
import pickle
import threading

import pytest
import torch
import transformers
from support.charts import until
from support.configs import (
    LLAMA_8B,
    LLAMA_8B_LINEAR_WEIGHTS,
    LLAMA_8B_TOKEN_BYTES,
    LLAMA_8B_WEIGHTS,
    folder_with,
)
from support.loads import GIB
from support.models import FLAN_T5, delayed, pretrained, profiled, prompts, tiny
from support.recordings import MARKUP

from llmprof_magic import LLMProfError, OptionError, estimate, explorer
from llmprof_magic.cli import main

MLP_ONLY = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"targets": ["re:.*mlp.*"], "weights": {"num_bits": 4}}},
}


def test_one_call_answers_for_a_t4_and_for_24_gb_from_a_folder_with_only_a_config(tmp_path):
    folder = folder_with(LLAMA_8B, tmp_path)
    both = t4, larger = estimate(folder, gpu=["T4", "24 GB"], batch_size=4, prompt_tokens=8192)
    assert (t4["fits"], larger["fits"], larger["max_batch_size"]) == (False, None, 3)
    assert t4["weights_bytes"] == 2 * LLAMA_8B_WEIGHTS
    assert t4["kv_cache_bytes"] == 4 * (8192 + 127) * LLAMA_8B_TOKEN_BYTES
    assert (t4["attention"], larger["attention"], larger["tpot_s"]) == ("math", "flash", None)
    assert list(both.table.gpu) == ["T4", "24 GB card"]
    for words in ("Llama-3.1-8B", "Does not fit", "Too close to call", "with a batch of 3"):
        assert words in repr(both)
        assert words in both._repr_html_()
    assert pickle.loads(pickle.dumps(both)) == [dict(t4), dict(larger)]


def test_the_limits_are_the_last_sizes_that_fit():
    def on_an_l4(**sizes):
        return estimate(LLAMA_8B, gpu="L4", **{"batch_size": 2, "prompt_tokens": 3000} | sizes)

    result = on_an_l4()
    for key, size in (("batch_size", "max_batch_size"), ("prompt_tokens", "max_prompt_tokens")):
        assert [on_an_l4(**{key: result[size] + more})["fits"] for more in (0, 1)] == [True, None]


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"gpu": "T4"}, {"quantize", "dtype"}),
        ({"gpu": "4090", "dtype": "float32"}, {"dtype"}),
        ({"gpu": "4090", "prompt_tokens": 40_000}, {"prompt_tokens"}),
        ({"gpu": "4 GB"}, {"gpu"}),
    ],
)
def test_the_change_that_is_advised_does_fit(options, changed):
    result = estimate(LLAMA_8B, **options)
    assert (result["fits"], set(result["change"])) == (False, changed)
    assert estimate(LLAMA_8B, **options | result["change"])["fits"] is True


@pytest.mark.slow
def test_each_card_of_a_split_must_fit():
    sizes = {"gpu": "T4", "gpus": 2, "dtype": "float16", "attention": "eager"}
    assert estimate(LLAMA_8B, **sizes)["fits"] is True
    wide = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 1000, "intermediate_size": 700_000}
    result = estimate(wide, **sizes)
    assert result["peak_bytes"] < result["available_bytes"]
    assert (result["fits"], result["reason"][:4]) == (False, "Card")


@pytest.mark.parametrize(
    ("stored", "quantize", "weight_bytes"),
    [
        (None, "8bit", 1),
        (None, "4bit", 0.5 + 4 / 64),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, None, 0.5 + 2.5 / 128),
    ],
)
def test_only_linear_layers_are_quantised(stored, quantize, weight_bytes):
    config = LLAMA_8B | ({"quantization_config": stored} if stored else {})
    rest = 2 * (LLAMA_8B_WEIGHTS - LLAMA_8B_LINEAR_WEIGHTS)
    wanted = rest + weight_bytes * LLAMA_8B_LINEAR_WEIGHTS
    result = estimate(config, gpu="L4", quantize=quantize)
    assert result["weights_bytes"] == pytest.approx(wanted, rel=0.001)


def test_what_bounds_the_speed_follows_the_model_and_the_card():
    small = LLAMA_8B | {"hidden_size": 1024, "intermediate_size": 2048}
    assert estimate(small, gpu="A100")["bound"] == "host"
    assert (
        estimate(LLAMA_8B, gpu="H100", batch_size=2000, prompt_tokens=1, new_tokens=2)["bound"]
        == "compute"
    )
    result = estimate(LLAMA_8B, gpu="L4")
    low_s, high_s = result["tpot_range_s"]
    reading_s = 2 * LLAMA_8B_LINEAR_WEIGHTS / 300e9
    assert result["bound"] == "memory"
    assert reading_s < result["tpot_s"] < high_s <= 3 * low_s


@pytest.mark.slow
@pytest.mark.usefixtures("fake_clock")
def test_like_takes_the_pace_of_the_profiled_machine():
    model = delayed(tiny("llama"), 0.3, 0.1)
    run, _ = profiled(model.generate, **prompts(8), max_new_tokens=6)
    result = estimate(model, prompt_tokens=8, new_tokens=6, like=run)
    assert (result["ttft_s"], result["tpot_s"]) == pytest.approx((0.3, 0.1), rel=0.1)
    on_a_card = estimate(model, gpu="T4", prompt_tokens=8, like=run)
    assert "tells nothing of the speed of T4" in repr(on_a_card)


@pytest.mark.slow
@pytest.mark.model
def test_a_hub_name_gives_the_weights_and_the_cache_of_the_real_model():
    model, _ = pretrained(FLAN_T5)
    run, _ = profiled(model.generate, **prompts(9, 9), min_new_tokens=7, max_new_tokens=7)
    for given in (FLAN_T5, model):
        result = estimate(given, gpu="L4", batch_size=2, prompt_tokens=9, new_tokens=7)
        for key in ("weights_bytes", "kv_cache_bytes"):
            assert result[key] == run.memory[key]


def test_a_sequence_past_the_models_positions_is_the_headline():
    result = estimate(transformers.GPT2Config(), gpu="T4", prompt_tokens=2000)
    assert (result["fits"], result["max_prompt_tokens"]) == (False, 1024 - 127)
    assert result["reason"] == "It needs 2,127 positions, and the model has 1,024."


@pytest.mark.slow
def test_too_many_new_tokens_are_not_met_with_a_shorter_prompt():
    config = transformers.BartConfig(encoder_layers=1, decoder_layers=1)
    result = estimate(config, gpu="T4", new_tokens=3000)
    assert (result["max_prompt_tokens"], result["change"]) == (0, {"new_tokens": 1024})


def test_a_config_that_training_left_without_a_cache_is_estimated_with_one():
    result = estimate(LLAMA_8B | {"use_cache": False}, gpu="T4")
    assert result["kv_cache_bytes"] == (512 + 127) * LLAMA_8B_TOKEN_BYTES
    assert "use_cache=True" in repr(result)


def test_a_loaded_model_that_no_longer_matches_its_config_is_refused():
    model = tiny("llama")
    del model.model.layers[1]
    with pytest.raises(LLMProfError, match="it has been changed"):
        estimate(model, gpu="T4")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_gives_the_same(tmp_path, encoding):
    text = json.dumps(LLAMA_8B, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert estimate(tmp_path, gpu="T4")["peak_bytes"] == estimate(LLAMA_8B, gpu="T4")["peak_bytes"]


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"model_type": "novel"}, {}, "does not know 'novel'"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "does not generate"),
        ({"num_hidden_layers": 10**7}, {}, "more than 1,000 layers"),
        ({"hidden_size": "wide"}, {}, "refuses its config"),
        ({"attn_implementation": "someone/kernel"}, {}, "asks for the kernel 'someone/kernel'"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "quantised with aqlm"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, {}, "does not name"),
        ({"quantization_config": MLP_ONLY}, {}, "not all compressed alike"),
        ({}, {"attention": "flash_attention_2"}, "capability 8.0"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(changes, options, cause):
    with pytest.raises(LLMProfError, match=f"Cannot estimate .*{cause}"):
        estimate(LLAMA_8B | changes, gpu="T4", **options)


def test_a_models_own_code_is_never_run(tmp_path):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    for kind in ("own", "llama"):
        folder = folder_with(LLAMA_8B | code | {"model_type": kind}, tmp_path, kind)
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(LLMProfError, match="needs its own code"):
        estimate(tmp_path / "own", gpu="T4")
    assert estimate(tmp_path / "llama", gpu="T4")["fits"] is False
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (LLAMA_8B, {"gpu": "rtx 4009"}, "nearest are .*RTX 4090"),
        (LLAMA_8B, {"gpu": {"name": "mine"}}, "needs memory_bytes"),
        (LLAMA_8B, {"gpu": []}, "from 1 to 32"),
        (LLAMA_8B, {"prompt_tokens": 10**8}, "prompt_tokens must be"),
        (LLAMA_8B, {"batch": 4}, "no option 'batch'"),
        (LLAMA_8B, {"like": 3}, "like must be a Profile"),
        (torch.nn.Linear(1, 1), {}, "not a Linear"),
    ],
)
def test_a_wrong_argument_is_named(model, options, cause):
    with pytest.raises(OptionError, match=cause):
        estimate(model, **options)


@pytest.mark.slow
def test_a_gated_model_is_refused_with_the_way_in(monkeypatch):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        with pytest.raises(LLMProfError, match=r"someone/locked: it is gated.*hf auth login"):
            estimate("someone/locked", gpu="T4")
        hub.shutdown()


@pytest.mark.slow
def test_after_quick_moves_the_explorer_shows_the_estimate_of_the_last_position():
    panel = explorer(LLAMA_8B)
    assert (panel.result["gpu"], panel.result["fits"]) == ("T4", False)
    batch, _, precision, card = panel.children[0].children
    precision.label, card.label = "nf4", "L4, 22 GiB"
    for size in (2, 4, 8, 16):
        batch.value = size
    wanted = estimate(LLAMA_8B, gpu="L4", quantize="nf4", batch_size=16)
    until(lambda: panel.result == wanted)
    until(lambda: not [t for t in threading.enumerate() if t.name.startswith("llmprof")])
    assert "Fits on L4" in panel.children[1].value


def test_names_stay_text():
    card = {"name": MARKUP, "memory_bytes": 40 * GIB, "capability": 8.6}
    shown = estimate(LLAMA_8B | {"_name_or_path": "<b>x"}, gpu=card)._repr_html_()
    assert "&lt;b&gt;x" in shown
    assert MARKUP not in shown
    assert "<b>x" not in shown


def test_the_command_prints_a_card_or_json(tmp_path, capsys):
    folder = str(folder_with(LLAMA_8B, tmp_path))
    assert main(["estimate", folder, "--gpu", "T4"]) == 0
    assert "Does not fit on T4" in capsys.readouterr().out
    assert main(["estimate", folder, "--gpu", "T4", "--gpu", "L4", "--json"]) == 0
    assert [row["fits"] for row in json.loads(capsys.readouterr().out)] == [False, True]
    assert main(["estimate", str(tmp_path), "--gpu", "T4"]) == 2
    assert "there is no file" in capsys.readouterr().err


@pytest.mark.slow
def test_the_magic_shows_progress_and_a_card_and_leaves_the_kernel_as_it_was(kernel):
    kernel.ok(f"import psutil, sys\nconfig = {LLAMA_8B!r}")
    cell = kernel.ok('%llmprof_estimate config --gpu "rtx 4090" --batch-size 2  # A comment.')
    assert "Reading the config" in str(cell.of("display_data"))
    assert "Fits on RTX 4090" in cell.of("execute_result")[0]["data"]["text/html"]
    threads = "[t.name for t in threading.enumerate() if 'llmprof' in t.name]"
    assert kernel.value(f"['torch' in sys.modules, psutil.Process().children(), {threads}]") == [
        False,
        [],
        [],
    ]
