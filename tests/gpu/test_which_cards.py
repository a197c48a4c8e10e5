import pytest
from support.kernel import Kernel
from support.loads import GIB
from support.simulator import nvml
from support.tools import with_simulated_gpus

from llmprof_magic import OptionError, Profiler


def watched(**options):
    return list(Profiler(**options).start().stop().gpus["index"])


@pytest.mark.parametrize(
    ("setting", "cards"),
    [
        ("1", [1]),
        ("1,0", [0, 1]),
        (nvml.uuid(2), [2]),
        (nvml.uuid(2)[:8], [2]),
        ("", []),
        ("-1", []),
        ("2,7,0", [2]),
    ],
)
def test_cuda_visible_devices_chooses_the_cards(sim, monkeypatch, setting, cards):
    sim.reset(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert watched() == cards


def test_chosen_cards_count_as_nvidia_smi_does(sim, monkeypatch):
    sim.reset(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert watched(gpus=[2, 0]) == [0, 2]
    with pytest.raises(OptionError, match="no GPU 5: this machine has GPU 0, 1 and 2"):
        watched(gpus=5)
    assert sim.users == 0


@pytest.mark.parametrize("setting", ["0", nvml.uuid(0, "MIG")])
def test_under_mig_memory_is_the_slices(sim, monkeypatch, setting):
    sim.set(mig_total=4 * GIB, mig_used=2 * GIB)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    result = Profiler().start().stop()
    assert (result.summary["vram_peak_pct"], result.summary["gpu_util_mean_pct"]) == (50, None)
    assert any("Under MIG" in note for note in result.notes)


def test_a_kernel_reads_gpus_without_torch(nvml_library, tmp_path):
    with Kernel(tmp_path, with_simulated_gpus(nvml_library, 2)) as kernel:
        kernel.ok("%load_ext llmprof_magic\nimport sys")
        kernel.ok("%%llmprof run --gpu 1\npass")
        assert kernel.value("list(run.gpus['index']), 'torch' in sys.modules") == ([1], False)
        doctor = kernel.ok("%llmprof_doctor").cards[0]["text/html"]
    assert doctor.count("50.0 W of 250 W, instant") == 2
    assert doctor.count("the driver lists no memory for this process") == 1  # Said once for both.
