"""Drivers that lack things, or fail."""

import os
import threading
import time

import pynvml
import pytest
from support import tools
from support.loads import GIB
from support.simulator import nvml

from llmprof_magic import Profiler
from llmprof_magic.collect.samplers import background


def run(seconds=0.0, **options):
    with Profiler(**options) as profiler:
        time.sleep(seconds)
    return profiler.result


def panels(result):
    return [figure.name for figure in result.plot().children]


def assert_only_the_host_works(result, reason):
    assert panels(result) == ["cpu", "ram"]
    assert result.summary["ram_peak_bytes"] > 0
    assert {v for k, v in result.summary.items() if k.startswith(("gpu", "vram"))} == {None}
    assert result.gpus.empty
    assert sum(reason in line for line in repr(result).splitlines()) == 1


def test_with_no_library_the_host_still_works(monkeypatch, tmp_path):
    load = pynvml.CDLL
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda name: load(str(tmp_path / name)))
    assert_only_the_host_works(run(0.1), "no NVIDIA library")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (nvml.NO_DRIVER, "driver is not loaded"),
        (nvml.MISMATCH, "different versions"),
        (nvml.NO_PERMISSION, "no permission"),
        (nvml.UNKNOWN, "NVML did not start"),
    ],
)
def test_each_failure_to_start_has_its_own_reason(sim, code, reason):
    sim.fail("Init", code)
    assert_only_the_host_works(run(0.1), reason)


@pytest.mark.usefixtures("sampling_clock")
def test_failed_reads_are_gaps_and_not_zeros(sim):
    sim.set(power_w=100, util=70, used=2 * GIB)
    for call in ("MemoryInfo", "FieldValues", "Utilization", "TotalEnergy", "Processes"):
        sim.fail(call, nvml.UNKNOWN, every=3)
    result = run(2)
    for column, planted in (("power_w", 100), ("util_pct", 70), ("vram_bytes", 2 * GIB)):
        readings = result.samples[f"gpu0_{column}"]
        assert readings.isna().any()
        assert set(readings.dropna()) == {planted}
    assert result.status == "ok"
    assert result.summary["gpu_power_mean_w"] == pytest.approx(100, rel=0.12)
    assert any("show as gaps" in note for note in result.notes)


@pytest.mark.usefixtures("sampling_clock")
def test_a_card_lost_half_way_has_no_energy_figure(sim):
    with Profiler() as profiler:
        time.sleep(0.5)
        sim.fail("Device", nvml.GPU_LOST)
        time.sleep(1.5)
    summary = profiler.result.summary
    assert (summary["gpu_power_peak_w"], summary["gpu_energy_j"]) == (50, None)
    assert any("Energy is unknown" in note for note in profiler.result.notes)


@pytest.mark.parametrize(
    ("pid", "used"),
    [(4_000_000, GIB), (os.getpid(), nvml.NOT_AVAILABLE)],
    ids=["container", "Windows"],
)
def test_process_vram_is_unknown_in_containers_and_on_windows(sim, pid, used):
    sim.process(pid, used)
    result = run()
    assert result.summary["vram_process_peak_bytes"] is None
    assert result.summary["vram_peak_bytes"] == GIB
    assert any("Process VRAM is unknown" in note for note in result.notes)


def test_unified_memory_has_power_and_one_line_for_vram(sim):
    sim.fail("MemoryInfo", nvml.NOT_SUPPORTED)
    sim.fail("PowerLimit", nvml.NOT_SUPPORTED)
    result = run(0.2)
    assert panels(result) == ["power", "util", "cpu", "ram"]
    summary = result.summary
    assert (summary["vram_peak_pct"], summary["gpu_power_peak_pct"]) == (None, None)
    assert summary["gpu_power_peak_w"] == 50
    assert "No VRAM: not supported on this device." in result.notes


def test_a_failed_power_field_falls_back_to_the_average_and_says_so(sim):
    sim.set(field_error=nvml.NOT_SUPPORTED)
    result = run()
    assert result.summary["gpu_power_peak_w"] == 50
    assert any("hiding bursts" in note for note in result.notes)


def test_an_old_driver_is_read_through_its_older_calls(use_nvml, tmp_path):
    sim = use_nvml(nvml.build(tools.program("cc", "gcc", "clang"), tmp_path, "-DOLD_DRIVER"))
    sim.set(throttle=0x4)
    sim.process(os.getpid(), GIB // 2)
    (card,) = run(0.1).gpus.to_dict("records")
    assert (card["power_peak_w"], card["power_reading"]) == (50, "averaged")
    assert (card["vram_process_peak_bytes"], card["temperature_peak_c"]) == (GIB // 2, 40)
    assert card["throttle_reasons"] == "power cap"


def test_a_garbled_name_costs_only_the_name(sim):
    sim.set(name=b"\xf8\x95\xa0")
    (card,) = run().gpus.to_dict("records")
    assert (card["name"], card["power_peak_w"]) == ("NVIDIA GPU 0", 50)


@pytest.mark.timing
def test_a_hung_driver_is_left_behind_while_the_host_goes_on(sim, monkeypatch):
    monkeypatch.setattr(background, "CLOSE_TIMEOUT_S", 0.2)
    with Profiler() as profiler:
        sim.fail("Utilization", nvml.UNKNOWN, delay_s=2)
        time.sleep(0.6)
    (hung,) = [thread for thread in threading.enumerate() if thread.name == "llmprof-gpu"]
    hung.join()
    assert len(profiler.result.samples) >= 5
    assert any("stopped answering" in note for note in profiler.result.notes)
    assert sim.users == 0
