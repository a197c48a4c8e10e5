"""Stand-ins for amdsmi 7.0 and zeus-apple-silicon 1.1, shaped as in their source."""

import os
import platform
import subprocess
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest
from support.loads import GIB
from support.recordings import noisy_recording
from support.tools import clean_environment

from llmprof_magic import OptionError, Profile, Profiler, doctor
from llmprof_magic.collect.events.recorder import running
from llmprof_magic.collect.sensors.gpu import amd
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.track import Track


def unsupported(*_):
    raise RuntimeError("AMDSMI_STATUS_NOT_SUPPORTED")


@pytest.fixture
def amdsmi(monkeypatch, sim):
    """Two cards that draw 120 W, of which HIP numbers the second first."""
    sim.reset(0)
    calls = {
        "processor_handles": lambda: ["first", "second"],
        "gpu_asic_info": lambda card: {"market_name": f"Radeon {card}"},
        "gpu_device_uuid": lambda card: card,
        "gpu_enumeration_info": lambda card: {"hip_id": int(card == "first")},
        "gpu_vram_usage": lambda _: {"vram_total": 16384, "vram_used": 4096},
        "power_cap_info": lambda _: {"power_cap": 300_000_000},
        "power_info": lambda _: {"current_socket_power": "N/A", "average_socket_power": 120},
        "energy_count": lambda _: {
            "energy_accumulator": int(time.perf_counter() * 120e6 / 15.3),
            "counter_resolution": 15.3,
        },
        "gpu_activity": lambda _: {"gfx_activity": 70},
        "gpu_process_list": lambda _: [{"pid": os.getpid(), "memory_usage": {"vram_mem": GIB}}],
        "temp_metric": unsupported,
        "clock_info": lambda *_: {"clk": "N/A"},
    }
    smi = SimpleNamespace(
        amdsmi_init=lambda: None,
        AmdSmiTemperatureType=SimpleNamespace(HOTSPOT=1),
        AmdSmiTemperatureMetric=SimpleNamespace(CURRENT=0),
        AmdSmiClkType=SimpleNamespace(GFX=0),
        **{f"amdsmi_get_{name}": call for name, call in calls.items()},
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    return smi


@pytest.mark.usefixtures("sampling_clock")
def test_an_amd_card_in_its_own_units(amdsmi, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    with Profiler() as profiler:
        time.sleep(1.1)
    (card,) = profiler.result.gpus.itertuples()
    assert (card.name, card.vram_peak_pct, card.power_peak_pct) == ("Radeon second", 25, 40)
    assert (card.vram_process_peak_bytes, card.energy_method) == (GIB, "counter")
    assert (card.power_mean_w, card.util_mean_pct) == pytest.approx((120, 70), rel=0.02)
    assert profiler.result.gpus.temperature_peak_c.isna().all()
    assert "NVIDIA" not in repr(profiler.result)
    assert "Radeon second" in doctor.report()


def test_amd_cards_are_chosen_by_index_and_a_missing_sensor_is_a_line(amdsmi):
    amdsmi.amdsmi_get_gpu_activity = lambda _: {"gfx_activity": "N/A"}
    profile = Profiler(gpus=0).start().stop()
    assert list(profile.gpus.name) == ["Radeon first"]
    assert "No GPU utilisation: not supported on this device." in profile.notes
    with pytest.raises(OptionError, match="no GPU 2"):
        Profiler(gpus=2).start()
    amdsmi.amdsmi_init = unsupported
    assert "amdsmi did not start" in repr(Profiler().start().stop())


@pytest.mark.parametrize(
    ("settings", "calls", "names"),
    [
        ({"ROCR": "1"}, "enumeration", ["first"]),
        ({"ROCR": "1,0", "HIP": "1"}, "enumeration", ["second"]),
        ({"HIP": "0"}, "kfd", ["second"]),
        ({"HIP": "0"}, "neither", ["first", "second"]),
        ({"ROCR": "GPU-0123"}, "enumeration", ["first", "second"]),
    ],
)
def test_the_visible_amd_cards_are_watched_or_a_note_says_that_all_are(
    amdsmi, monkeypatch, settings, calls, names
):
    for name, value in settings.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    if calls != "enumeration":
        del amdsmi.amdsmi_get_gpu_enumeration_info
    if calls == "kfd":
        amdsmi.amdsmi_get_gpu_kfd_info = lambda card: {"node_id": 2 + (card == "first")}
    profile = Profiler().start().stop()
    assert list(profile.gpus.uuid) == names
    assert ("gpus_ambiguous" in profile.note_codes) == (len(names) == 2)


def test_amdsmi_is_opened_again_after_another_library_has_shut_it_down(amdsmi):
    working = dict(vars(amdsmi))
    with Profiler(gpus=0, interval=60) as profiler:
        vars(amdsmi).update({name: unsupported for name in working if "_get_" in name})
        working["amdsmi_get_gpu_vram_usage"] = lambda _: {"vram_used": 8192}
        amdsmi.amdsmi_init = lambda: vars(amdsmi).update(working)
    assert profiler.result.summary["vram_peak_bytes"] == 8 * GIB


def test_what_amdsmi_prints_as_it_is_imported_is_hidden_and_the_cells_output_is_not(
    sim, monkeypatch, tmp_path, capsys
):
    (tmp_path / "amdsmi.py").write_text(
        "import threading\nprint('no library')\n"
        "cell = threading.Thread(target=print, args=['mine'])\ncell.start()\ncell.join()\n"
        "raise OSError"
    )
    sim.reset(0)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(amd, "_is_on_the_path", lambda: True)
    stdout = sys.stdout
    assert "amdsmi did not start" in repr(Profiler().start().stop())
    assert (capsys.readouterr().out, sys.stdout) == ("mine\n", stdout)


def test_what_mps_holds_is_not_also_other_processes_memory():
    recording = noisy_recording(gpus=0)
    recording.tracks["mps"] = Track(0.1, [0.0], {"mps_driver_bytes": [6 * GIB]})
    recording.weights, recording.others_ram_bytes = {"mps:0": 5 * GIB}, 8 * GIB
    memory = Profile(recording).memory
    assert (memory["peak_bytes"], memory["other_processes_bytes"]) == (6 * GIB, 2 * GIB)


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")


@pytest.mark.usefixtures("sampling_clock")
@pytest.mark.usefixtures("mac")
def test_apple_power_and_mps_memory(monkeypatch):
    class Monitor:
        def get_cumulative_energy(self):
            now = time.perf_counter()
            return SimpleNamespace(
                cpu_total_mj=int(8000 * now), gpu_mj=int(20_000 * now), dram_mj=None
            )

    library = ModuleType("zeus_apple_silicon")
    library.AppleEnergyMonitor = Monitor
    mps = SimpleNamespace(
        current_allocated_memory=lambda: GIB, driver_allocated_memory=lambda: 2 * GIB
    )
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", library)
    monkeypatch.setitem(sys.modules, "torch.mps", mps)
    with Profiler() as profiler:
        running()[0].add_model(Model("m", "float16", "mps:0"))
        time.sleep(1.1)
    summary, samples = profiler.result.summary, profiler.result.samples
    assert summary["gpu_power_mean_w"] == pytest.approx(20, rel=0.02)
    assert summary["cpu_energy_j"] == pytest.approx(8 * summary["wall_s"], rel=0.02)
    assert samples.dram_power_w.isna().all()
    assert samples.mps_driver_bytes.max() == 2 * GIB
    assert summary["vram_peak_bytes"] is None
    assert "NVIDIA" not in repr(profiler.result)


@pytest.mark.usefixtures("mac")
def test_without_the_apple_extra_the_doctor_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", None)
    assert "llmprof-magic[apple]" in doctor.report()


WITHOUT_UNIX = """
import os, pathlib, subprocess, sys, time
import numpy, pandas, psutil  # They choose their own ways by the real platform.
for name in ("pread", "fork", "register_at_fork", "waitid", "getuid", "killpg"):
    delattr(os, name)
sys.modules.update(resource=None, fcntl=None, pwd=None)
import llmprof_magic
from llmprof_magic.collect.system import procfs
procfs.ROOT, sys.platform = pathlib.Path("nowhere"), "win32"
with llmprof_magic.Profiler() as profiler:
    list(llmprof_magic.stream(time.sleep(0.2) or "a" for _ in range(7)))
assert not [note for note in profiler.result.notes if "failed" in note], profiler.result.notes
print(profiler.result.summary["output_tokens"], profiler.result.samples.system_cpu_pct.count() > 3)
"""


def test_it_imports_and_profiles_with_no_proc_and_no_unix_calls(tmp_path):
    command = [sys.executable, "-c", WITHOUT_UNIX]
    done = subprocess.run(command, env=clean_environment(tmp_path), capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("7 True\n", "")
