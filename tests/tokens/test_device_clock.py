"""Timing a device that works behind the host."""

import time

import pytest
import torch
from support.cuda import Device
from support.models import counts, on_each_pass, profiled, prompts, tiny

from llmprof_magic import Profiler
from llmprof_magic.collect.engines import clock


@pytest.fixture
def device(monkeypatch, fake_clock):
    tiny().generate(**prompts(3), max_new_tokens=2)
    device = Device()
    monkeypatch.setattr(clock, "event_recorder", lambda _: device.record)
    return device


def test_steps_take_the_devices_time_with_no_wait_per_token(device):
    model = on_each_pass(tiny(), lambda n: device.launch(0.05 if n else 0.4))
    profile, _ = profiled(model.generate, **prompts(5), max_new_tokens=12)
    assert profile.summary["ttft_s"] == pytest.approx(0.4)
    assert profile.summary["tpot_s"] == pytest.approx(0.05)
    assert device.waits == 2


def test_forward_passes_take_the_devices_time_with_no_wait(device):
    model = on_each_pass(tiny(), lambda _: device.launch(0.2))
    with Profiler() as profiler:
        for _ in range(3):
            model(**prompts(5))
        time.sleep(0.7)
    steps = profiler.result.steps
    assert list(steps.duration_s) == pytest.approx([0.2] * 3)
    assert list(steps.start_s.diff()[1:]) == pytest.approx([0.2] * 2)
    assert device.waits == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
def test_on_a_real_gpu_steps_match_a_synchronised_clock():
    def spin():
        torch.cuda._sleep(100_000_000)

    spin()
    torch.cuda.synchronize()
    start = time.perf_counter()
    spin()
    torch.cuda.synchronize()
    spin_s = time.perf_counter() - start
    model = on_each_pass(tiny().cuda(), lambda _: spin())
    batch = {key: value.cuda() for key, value in prompts(5, 3).items()}
    plain = model.generate(**batch, max_new_tokens=8)
    profile, out = profiled(model.generate, **batch, max_new_tokens=8)
    assert torch.equal(out, plain)
    assert counts(profile) == [(5, 8), (3, 8)]
    assert profile.summary["tpot_s"] == pytest.approx(spin_s, rel=0.25)
    assert profiled(model, **batch)[0].summary["forward_latency_s"] == pytest.approx(
        spin_s, rel=0.25
    )
