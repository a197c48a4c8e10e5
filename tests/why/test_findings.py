"""Each finding appears when its cause is planted, and alone."""

import time

import pytest
import torch
import transformers
from support.loads import GIB
from support.models import (
    DISTILGPT2,
    delayed,
    ending_after,
    on_each_pass,
    pretrained,
    profiled,
    prompts,
    tiny,
)

from llmprof_magic import Profiler, benchmark
from llmprof_magic.collect.system.limits import find_limits


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    tiny().generate(**prompts(3), max_new_tokens=2)
    yield
    torch.set_num_threads(before)


def codes(profile):
    """The findings' codes, apart from those that other tests cause with busy cores and garbage."""
    assert all("Try " in message or "Run `" in message for _, message in profile.findings)
    return [code for code, _ in profile.findings if code not in ("cpu_contention", "gc_pause")]


def generating(model=None, batch=(5,), **options):
    return profiled((model or tiny()).generate, **prompts(*batch), max_new_tokens=12, **options)[0]


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.timing
def test_a_warm_healthy_run_has_none():
    model, _ = pretrained(DISTILGPT2)
    generating(model)
    assert not codes(generating(model))
    assert not codes(benchmark(lambda: model.generate(**prompts(9, 8), max_new_tokens=2)))


@pytest.mark.usefixtures("fake_clock")
def test_cold_start_against_later_calls():
    model = delayed(tiny(), 0.5, 0)
    profile, _ = profiled(lambda: [model.generate(**prompts(5), max_new_tokens=2) for _ in "abc"])
    assert codes(profile) == ["cold_start"]


@pytest.mark.slow
@pytest.mark.model
def test_cold_start_of_weights_that_were_never_read(kernel):
    kernel.ok(
        "from support.models import *\nmodel, _ = pretrained(DISTILGPT2)\ntorch.set_num_threads(1)"
    )
    for expected in (["cold_start"], []):
        kernel.ok("%%llmprof run --quiet\nmodel.generate(**prompts(5), max_new_tokens=2)")
        assert kernel.value("[finding.code for finding in run.findings]") == expected


def test_cold_start_straight_after_loading(tmp_path):
    tiny().save_pretrained(tmp_path)
    with Profiler() as profiler:
        generating(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert codes(profiler.result) == ["cold_start"]


@pytest.mark.usefixtures("fake_clock")
def test_no_kv_cache_in_generate_and_in_a_loop():
    assert codes(generating(use_cache=False)) == ["no_kv_cache"]
    model = tiny()
    with torch.no_grad():
        assert codes(profiled(lambda: [model(**prompts(n)) for n in range(3, 12)])[0]) == [
            "no_kv_cache"
        ]
        assert codes(profiled(lambda: [model(**prompts(n)) for n in range(8, 99, 8)])[0]) == []


def test_padding_waste_in_prompts_and_in_outputs():
    profile = generating(batch=(40, 5, 5, 10))
    assert codes(profile) == ["padding_waste"]
    assert dict(profile.findings)["padding_waste"].startswith("62% of the 160 input")
    assert codes(generating(batch=(5, 5, 5), **ending_after(1, 2, 99))) == ["padding_waste"]


def test_grad_enabled_unless_the_model_is_training():
    assert codes(profiled(tiny(), **prompts(5))[0]) == ["grad_enabled"]
    assert codes(profiled(tiny().train(), **prompts(5))[0]) == []


def test_thread_oversubscription_by_torch_and_by_the_user():
    cores = round(find_limits().cpu_cores)
    model = delayed(tiny(), 0.2, 0.2)
    crowd = benchmark(
        lambda: model.generate(**prompts(3), max_new_tokens=2), threads=2 * cores, repeat=1
    )
    assert codes(crowd) == ["thread_oversubscription"]
    torch.set_num_threads(2 * cores)
    assert codes(generating()) == ["thread_oversubscription"]


def test_cpu_with_idle_gpu(sim):
    sim.set(util=0)
    assert codes(generating()) == ["cpu_with_idle_gpu"]
    sim.set(util=90)
    assert codes(generating()) == []


@pytest.mark.parametrize(
    ("load", "found"),
    [
        ({"throttle": 0x1}, []),
        ({"throttle": 0x40}, ["throttled"]),
        ({"used": 15 * GIB}, ["near_memory_limit"]),
    ],
)
def test_a_hot_or_full_gpu(sim, load, found):
    sim.set(**load)
    assert codes(profiled(time.sleep, 0.2)[0]) == found


@pytest.mark.usefixtures("sampling_clock")
def test_a_card_shows_three_at_most(sim):
    sim.set(util=0)
    model = delayed(tiny(), 0.5, 0)

    def careless():
        for _ in range(3):
            model.generate(**prompts(40, 2), max_new_tokens=4, use_cache=False)
        model(**prompts(3))

    profile, _ = profiled(careless)
    assert len(profile.findings) == 5
    assert repr(profile).count("Try ") == 3


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize(
    ("cold_s", "ranked"), [(0.1, ["no_kv_cache", "cold_start"]), (9, ["cold_start", "no_kv_cache"])]
)
def test_the_finding_that_costs_the_most_time_comes_first(cold_s, ranked):
    delays_s = iter([cold_s])
    model = on_each_pass(tiny(), lambda _: time.sleep(next(delays_s, 0.01)))
    profile, _ = profiled(
        lambda: [model.generate(**prompts(5), max_new_tokens=20, use_cache=False) for _ in "abc"]
    )
    assert codes(profile) == ranked
