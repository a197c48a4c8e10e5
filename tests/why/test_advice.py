"""Advice runs as typed after only `%load_ext`, and a card gives it once."""

import ast
import json
import re
from collections import Counter

import pytest
from support.kernel import Kernel
from support.loads import GIB, MIB
from support.recordings import noisy_recording, with_tokens

from llmprof_magic import Profile, load
from llmprof_magic.api.comparison import report_of
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.inference import Passes
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.recording import Event, FailedAllocation, Kept, Rerun
from llmprof_magic.data.track import FloatArray, IntArray
from llmprof_magic.display.card import bundle_of
from llmprof_magic.render.backends.markdown import markdown_of

LOAD = "%load_ext llmprof_magic"


def code_in(message):
    """The statements, calls and magics of a message. The rest are arguments, flags and names."""
    quoted = re.findall(r"`([^`]+)`", message)
    return [code for code in quoted if re.match(r"%|import |llmprof_magic\.", code)]


def troubled():
    """A run that leaks, has its model twice, recompiles, collects garbage and keeps gradients."""
    recording = with_tokens(noisy_recording(gpus=0), calls=2, tokens=4)
    *earlier, recording.kept = (Kept(GIB, None, n * GIB) for n in range(1, 6))
    recording.reruns = [Rerun(1.0, kept) for kept in earlier]
    recording.passes = [Passes(0, FloatArray([0]), FloatArray([0.1]), IntArray([5]))]
    recording.passes[0].with_gradients = 1
    recording.events = {
        "models": [Event("twin", 0, 0, {"weights_bytes": 7 * GIB, "copies_at_the_end": 1})],
        "compile": [Event("forward", 0, 1, {"recompile": True})],
        "gc": [Event("collection", 2, 3)],
    }
    return recording


def out_of_memory(model=None):
    recording = with_tokens(noisy_recording(gpus=0), calls=1, tokens=4)
    recording.models = [model or Model("built by hand")]
    recording.status, recording.out_of_memory, recording.traceback_bytes = "error", True, GIB
    recording.failed_allocation = FailedAllocation("RAM", 900 * MIB, MIB, GIB)
    return recording


def test_findings_are_ranked_by_their_size():
    def ranked(recording):
        return [code for code, _ in Profile(recording).findings]

    recording = troubled()
    # A leak, then 7 of 16 GiB, and then 3 s of 20 s before 1 s.
    assert ranked(recording)[:2] == ["memory_leak", "duplicate_model"]
    assert ranked(recording).index("gc_pause") < ranked(recording).index("compiling")
    recording.events["compile"] = [Event("forward", 5, 14, {"recompile": True})]
    recording.events["models"][0].details["weights_bytes"] = MIB
    assert (ranked(recording)[0], ranked(recording)[-1]) == ("compiling", "duplicate_model")
    # A hundred more runs would leak 3% of the RAM, and the garbage collector took 15% of the time.
    *earlier, recording.kept = (Kept(5 * MIB, None, 5 * n * MIB) for n in range(1, 6))
    recording.reruns = [Rerun(1.0, kept) for kept in earlier]
    assert ranked(recording).index("gc_pause") < ranked(recording).index("memory_leak")


@pytest.mark.parametrize(
    ("recording", "code", "findings"),
    [(troubled, "%llmprof_memory", 2), (out_of_memory, "llmprof_magic.release()", 1)],
)
def test_each_finding_is_complete_but_a_card_gives_a_remedy_once(recording, code, findings):
    profile = Profile(recording())
    for _ in range(2):  # Showing it changes nothing.
        assert " ".join(repr(profile).split()).count(code) == 1
        assert Counter(c for _, text in profile.findings for c in code_in(text))[code] == findings


@pytest.mark.parametrize("name", ["org/model", 'C:\\my "best" módel', "a`b", "a\nb"])
def test_the_hint_to_tune_names_the_checkpoint_or_is_left_out(name):
    config = json.dumps({"_name_or_path": name})
    ((_, message),) = Profile(out_of_memory(Model(name, "float16", config=config))).findings
    calls = [ast.parse(code).body[0].value for code in code_in(message) if ".tune(" in code]
    assert [call.args[0].value for call in calls] == ([] if "`" in name else [name])


def test_the_hint_to_tune_is_for_the_runs_own_work_and_warns_of_a_second_copy():
    def advice(width, **settings):
        config = json.dumps({"_name_or_path": "org/model", **settings})
        recording = out_of_memory(Model("org/model", "float16", config=config))
        (call,) = recording.calls
        call.rows, call.rows_per_prompt, call.width = 12, 4, width
        return dict(Profile(recording).findings)["near_memory_limit"]

    assert re.search(r"tune\(.*batch_size=3, .*free this copy first", advice(9))
    assert ".tune(" not in advice(None)  # Its input was audio.
    assert ".tune(" not in advice(9, quantization_config={"load_in_4bit": True})


def test_the_longest_advice_is_shown_whole():
    name = "/models/" + "a-long-folder/" * 20
    recording = out_of_memory(Model(name, "float16", config=json.dumps({"_name_or_path": name})))
    recording.failed_allocation = FailedAllocation("RAM", GIB, MIB, 2 * GIB)
    profile = Profile(recording)
    page = bundle_of(report_of(profile))[0]["text/html"]
    for shown in (repr(profile), page, markdown_of(report_of(profile)).decode()):
        assert "expandable_segments" in shown
        assert "free this copy first, and pass it your longest" in " ".join(shown.split())


def test_a_leak_in_ram_is_ranked_by_the_ram_even_beside_a_large_gpu():
    recording = with_tokens(noisy_recording(gpus=1), calls=2, tokens=4)
    recording.weights = {"cuda:0": GIB}
    recording.gpus[0].vram_total_bytes, recording.ram_limit_bytes = 160 * GIB, 16 * GIB
    *earlier, recording.kept = (Kept(50 * MIB, None, 50 * n * MIB) for n in range(1, 6))
    recording.reruns = [Rerun(1.0, kept) for kept in earlier]
    recording.events = {"gc": [Event("collection", 2, 3)]}
    # A hundred more runs would leak 30% of the RAM, and the garbage collector took 15% of the time.
    ranked = [code for code, _ in Profile(recording).findings]
    assert ranked.index("memory_leak") < ranked.index("gc_pause")


def test_load_ext_binds_the_package_again_after_a_reset_but_never_over_a_variable(tmp_path):
    with Kernel(tmp_path) as kernel:
        assert "llmprof_magic" not in kernel.ok(f"{LOAD}\n%who").stream()
        kernel.ok("llmprof_magic = 'mine'\n%reload_ext llmprof_magic")
        assert kernel.value("llmprof_magic") == "mine"
        kernel.ok("%reset -f")
        assert kernel.value("llmprof_magic.history()") == []
        assert "llmprof_magic" not in kernel.ok("%who").stream()
        kernel.ok("%reload_ext llmprof_magic\n%unload_ext llmprof_magic\ndel llmprof_magic")
        assert kernel.value("'llmprof_magic' in globals()") is False


@pytest.mark.slow
@pytest.mark.model
def test_the_code_in_findings_runs_in_a_kernel_that_has_only_loaded_the_extension(tmp_path):
    """The user's cell names neither torch, nor the package, nor anything `model`."""
    users_cell = """%%llmprof --quiet
from support.models import DISTILGPT2, pretrained, prompts
__import__("torch").set_num_threads(4 * __import__("os").cpu_count())
net = pretrained(DISTILGPT2)[0]
for length in (60, 70, 80):
    net.generate(**prompts(length), max_new_tokens=1)
net(**prompts(3))"""
    with Kernel(tmp_path) as kernel:
        kernel.ok(LOAD)
        kernel.ok(users_cell)
        found = kernel.value("dict(llmprof_result.findings)")
        assert {"thread_oversubscription", "repeated_prefill", "grad_enabled"} <= found.keys()
        kernel.ok("llmprof_result.save('run.json')")
        model = recording_of(load(tmp_path / "run.json")).models[0]
        made_up = [*Profile(troubled()).findings, *Profile(out_of_memory(model)).findings]
        messages = [*found.values(), *(message for _, message in made_up)]
        hints = dict.fromkeys(code for message in messages for code in code_in(message))
        (tune,) = (code for code in hints if ".tune(" in code)
        assert len(hints) >= 10
        for code in hints.keys() - {tune}:
            kernel.ok("%reset -f")
            kernel.ok(code + "\npass" * code.startswith("%%"))
        # A whole search takes minutes, so this one gets as far as starting the unchanged model.
        kernel.ok(f"tuned = {tune[:-1]}, budget_s=0.001)")
        assert model.name in tune
        assert "time" in kernel.value("tuned.table.error.iloc[0]")
