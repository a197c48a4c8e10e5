"""Known loads, through the real pynvml and the simulated library."""

import os
import subprocess
import sys
import time

import pytest
from support.loads import GIB, sleep_holding_the_gil
from support.simulator.nvml import NOT_SUPPORTED

from llmprof_magic import Profiler, span


@pytest.mark.usefixtures("sampling_clock")
def test_every_quantity_comes_out_as_planted(sim):
    sim.set(used=4 * GIB, power_w=100, util=80, temperature=61, sm_mhz=1200)
    sim.process(os.getpid(), 3 * GIB)
    sim.process(os.getppid(), GIB)
    with Profiler() as profiler:
        time.sleep(20)  # Long enough that the counter's step is under 1% of the energy.
    result = profiler.result
    summary, (card,) = result.summary, result.gpus.to_dict("records")
    assert (summary["vram_peak_bytes"], summary["vram_peak_pct"]) == (4 * GIB, 25)
    assert summary["vram_process_peak_bytes"] == 3 * GIB
    assert (summary["gpu_power_peak_w"], summary["gpu_power_peak_pct"]) == (100, 40)
    assert summary["gpu_util_mean_pct"] == pytest.approx(80)
    assert summary["gpu_energy_j"] == pytest.approx(100 * summary["wall_s"], abs=16)
    assert (card["name"], card["energy_method"]) == ("Simulated GPU", "counter")
    assert (card["temperature_peak_c"], card["throttled_pct"]) == (61, 0)
    assert card["sm_clock_mean_mhz"] == pytest.approx(1200)
    assert set(result.samples.gpu0_power_w.dropna()) == {100}
    assert result.environment["nvidia_driver"] == "999.99"
    assert sim.users == 0


@pytest.mark.usefixtures("sampling_clock")
def test_without_a_counter_energy_is_integrated_and_marked(sim):
    sim.fail("TotalEnergy", NOT_SUPPORTED)
    sim.set(power_w=100)
    with Profiler() as profiler:
        time.sleep(2)
    result = profiler.result
    assert result.summary["gpu_energy_j"] == pytest.approx(100 * result.summary["wall_s"])
    assert result.summary["gpu_energy_j"] == pytest.approx(200, rel=0.2)
    assert list(result.gpus.energy_method) == ["integrated"]
    assert any("integrated from power" in note for note in result.notes)


@pytest.mark.usefixtures("sampling_clock")
def test_a_window_shorter_than_the_counters_step_is_not_zero_joules(sim):
    with Profiler() as profiler:
        time.sleep(0.02)
    summary = profiler.result.summary
    assert summary["gpu_energy_j"] == pytest.approx(50 * summary["wall_s"])
    assert any("under a second" in note for note in profiler.result.notes)


@pytest.mark.usefixtures("sampling_clock")
def test_a_counter_that_disagrees_with_power_is_noted(sim):
    sim.set(energy_scale=2)
    with Profiler() as profiler:
        time.sleep(1.2)
    assert any("power readings add up to" in note for note in profiler.result.notes)


@pytest.mark.slow
@pytest.mark.timing
def test_energy_holds_through_a_call_that_keeps_the_gil(sim):
    with Profiler() as profiler:
        sim.set(power_w=200)
        sleep_holding_the_gil(2)
        sim.set(power_w=50)
    summary = profiler.result.summary
    assert summary["gpu_energy_j"] == pytest.approx(400, rel=0.15)


@pytest.mark.usefixtures("sampling_clock")
def test_a_burst_that_averaged_power_would_hide_is_visible(sim):
    with Profiler() as profiler:
        time.sleep(0.3)
        with span("burst"):
            sim.set(power_w=240)
            time.sleep(0.3)
            sim.set(power_w=50)
        time.sleep(0.3)
    result = profiler.result
    assert result.summary["gpu_power_peak_w"] == 240
    assert result.samples.gpu0_power_w.max() == 240
    assert list(result.spans.gpu_power_peak_w) == [240]


@pytest.mark.usefixtures("sampling_clock")
def test_vram_is_summed_at_one_instant_and_its_share_is_the_fullest_cards(sim):
    sim.reset(2)
    sim.set(1, total=8 * GIB)
    with Profiler(interval=0.05) as profiler:
        for card, used in ((0, 10), (0, 1), (1, 6), (1, 1)):
            sim.set(card, used=used * GIB)
            time.sleep(0.3)
    summary = profiler.result.summary
    assert (summary["vram_peak_bytes"], summary["vram_peak_pct"]) == (11 * GIB, 75)


def test_totals_cover_the_card_that_a_child_of_ours_used(sim):
    sim.reset(2)
    sim.set(0, power_w=240, used=15 * GIB)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        sim.process(child.pid, GIB // 2, index=1)
        result = Profiler().start().stop()
        child.communicate(b"\n")
    summary = result.summary
    assert (summary["vram_peak_bytes"], summary["gpu_power_peak_w"]) == (GIB, 50)
    assert summary["vram_process_peak_bytes"] == GIB // 2
    assert list(result.gpus.power_peak_w) == [240, 50]


@pytest.mark.parametrize(
    ("bits", "reasons"), [(0x1, ""), (0x4, "power cap"), (0x48, "heat, hardware slowdown")]
)
def test_throttling_is_named_and_idleness_is_not(sim, bits, reasons):
    sim.set(throttle=bits)
    result = Profiler().start().stop()
    assert list(result.gpus.throttle_reasons) == [reasons]
    assert any("throttled" in note for note in result.notes) == bool(reasons)


@pytest.mark.usefixtures("sampling_clock")
def test_gpus_are_read_at_most_every_50_ms(sim):
    with Profiler(interval=0.005) as profiler:
        time.sleep(0.5)
    assert 3 < sim.power_reads <= profiler.result.summary["wall_s"] / 0.05 + 3
