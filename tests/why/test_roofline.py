import copy
import dataclasses
import threading

import pytest
import torch
from support.models import DISTILGPT2, delayed, pretrained, profiled, prompts, tiny
from torch.utils.flop_counter import FlopCounterMode

from llmprof_magic import load
from llmprof_magic.api.profile import recording_of
from llmprof_magic.collect.system import calibration
from llmprof_magic.data.model_info import Calibration


def under(profile, bytes_per_s=1e9, flops_per_s=1e9, fast_cache_bytes=None):
    """Explain it on a device of a known speed."""
    roof = Calibration("cpu", "float32", bytes_per_s, flops_per_s, fast_cache_bytes)
    recording_of(profile).calibration = roof
    return profile.explain()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_operations_of_a_step_are_those_that_torch_counts(kind):
    model = tiny(kind)
    model.set_attn_implementation("eager")
    counted = []
    for new in (1, 2):
        with FlopCounterMode(display=False) as counter:
            model.generate(**prompts(9, 9, 9), max_new_tokens=new)
        counted.append(counter.get_total_flops())
    profile, _ = profiled(model.generate, **prompts(9, 9, 9), max_new_tokens=2)
    flops = under(profile).phases.flops_per_s * list(profile.steps.duration_s)
    assert flops["decode"] == pytest.approx(counted[1] - counted[0], rel=0.01)
    # torch also counts the half of the attention that the causal mask throws away.
    assert flops["prefill"] == pytest.approx(counted[0], rel=0.04)


@pytest.mark.model
@pytest.mark.usefixtures("fake_clock")
def test_each_verdict_on_a_device_that_is_short_of_that_thing():
    step_s = 0.02
    model = delayed(copy.deepcopy(pretrained(DISTILGPT2)[0]), step_s, step_s)
    profile, _ = profiled(model.generate, **prompts(4), min_new_tokens=12, max_new_tokens=12)
    # All weights but the 1,024 x 768 positions, and a cache of 10 tokens.
    read_bytes = 327_650_304 - 1024 * 768 * 4 + 10 * 36_864
    memory = under(profile, read_bytes / step_s / 0.8, 1e15)
    assert (memory.bound, memory.mbu_pct) == ("memory", pytest.approx(80, abs=0.1))
    assert memory.best_tokens_per_s == pytest.approx(1 / step_s / 0.8, rel=0.01)
    assert memory.verdict.startswith("Decode is bound by memory")
    assert under(profile, 1e15, 2 * 81e6 / step_s / 0.8).bound == "compute"
    assert under(profile, 1e15, 1e15).bound == "overhead"


def at_once():
    model, options = delayed(tiny(), 0.1, 0.1), {**prompts(4), "max_new_tokens": 3}
    other = threading.Thread(target=model.generate, kwargs=options)
    other.start()
    model.generate(**options)
    other.join()


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda: tiny("mixtral").generate(**prompts(4), max_new_tokens=3), "mixture of experts"),
        (lambda: tiny().generate(**prompts(4), max_new_tokens=3, num_beams=2), "beam"),
        (lambda: tiny().generate(**prompts(4), max_new_tokens=3), "fit in the processor's"),
        (lambda: tiny("t5").generate(**prompts(4), max_new_tokens=3), "encoder"),
        (lambda: tiny().generate(**prompts(4), max_new_tokens=3, use_cache=False), "without a KV"),
        (at_once, "at once"),
        (bool, "needs a generate call"),
    ],
)
def test_where_the_model_of_the_work_fails_it_says_so(run, reason):
    explanation = under(profiled(run)[0], fast_cache_bytes=2**20)
    assert reason in explanation.verdict
    assert explanation.bound is explanation.mbu_pct is explanation.best_tokens_per_s is None


@pytest.mark.model
def test_a_real_calibration_is_saved_and_never_taken_for_other_hardware(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "core_wait_s", lambda: 0.0)  # Or a busy machine's is not kept.
    model, _ = pretrained(DISTILGPT2)
    profile, _ = profiled(model.generate, **prompts(4), min_new_tokens=4, max_new_tokens=4)
    foreign = load(profile.save(tmp_path / "before.json"))
    recording_of(foreign).environment["cpu"] = "Another"
    assert "other hardware" in foreign.explain().verdict

    state = torch.get_rng_state()
    profile.explain()
    assert torch.equal(state, torch.get_rng_state())
    roof = recording_of(profile).calibration
    assert 1e8 < roof.bytes_per_s < 1e13
    assert 1e8 < roof.flops_per_s < 1e15
    # Some processors' caches hold all of distilgpt2, which would leave it with no roofline.
    recording_of(profile).calibration = dataclasses.replace(roof, fast_cache_bytes=None)
    explanation = profile.explain()
    assert explanation.bound in ("memory", "compute", "overhead")
    assert explanation.best_tokens_per_s > 0
    foreign = load(profile.save(tmp_path / "after.json"))
    recording_of(foreign).environment["cpu"] = "Another"
    assert foreign.explain() == explanation


def test_a_calibration_that_waited_for_a_core_is_used_once_and_not_kept(monkeypatch):
    profile, _ = profiled(tiny().generate, **prompts(4), max_new_tokens=3)
    waits_s = iter([0, 1e6, 1e6, 1e6])
    monkeypatch.setattr(calibration, "core_wait_s", lambda: next(waits_s))
    monkeypatch.setattr(calibration, "_undisturbed", {})
    roof = Calibration("cpu", "float32", 1e9, 1e9, None)
    monkeypatch.setattr(calibration, "_calibrate", lambda *_: roof)
    for kept in (None, roof):
        assert ("may be too low" in repr(profile.explain())) == (kept is None)
        assert recording_of(profile).calibration == kept


def test_the_saved_page_has_the_roofline_once_it_has_been_taken(tmp_path):
    def page():
        return profile.save(tmp_path / "run.html").read_text(encoding="utf-8")

    profile, _ = profiled(tiny().generate, **prompts(4), max_new_tokens=3)
    assert "llmprof-explanation" not in page()
    explanation = under(profile, 1e15, 1e15)
    assert explanation.bound == "overhead"
    assert explanation.verdict.partition(":")[0] in page()
    assert 'alt="Roofline of cpu in float32"' in page()
