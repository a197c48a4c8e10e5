"""Our figures against nvidia-smi and torch, on an otherwise idle GPU: `pytest -m gpu`."""

import shutil
import statistics
import subprocess
import time

import pytest
from support.loads import GIB, MIB

from llmprof_magic import Profiler

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="There is no NVIDIA GPU."),
]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device.")
    torch.ones(1, device="cuda:0")
    torch.cuda.empty_cache()
    return torch


def smi(torch, *fields):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={','.join(fields)}"]
    text = subprocess.check_output([*query, "--format=csv,noheader,nounits"], text=True)
    return [word.strip() for word in text.split(",")]


def our_card(torch, profiler):
    return profiler.result.gpus.set_index("uuid").loc[smi(torch, "uuid")[0]]


def test_a_planted_allocation_matches_nvidia_smi_and_torch(torch):
    before = torch.cuda.memory_allocated(0)
    with Profiler() as profiler:
        block = torch.ones(GIB, dtype=torch.uint8, device="cuda:0")
        time.sleep(0.5)
        name, used_mib, total_mib = smi(torch, "name", "memory.used", "memory.total")
        del block
    card = our_card(torch, profiler)
    assert card["name"] == name
    assert card.vram_peak_bytes / MIB == pytest.approx(float(used_mib), abs=16)
    assert card.vram_total_bytes / MIB == pytest.approx(float(total_mib), abs=2)
    assert card.torch_peak_bytes == torch.cuda.max_memory_allocated(0) == before + GIB


def test_a_matmul_matches_nvidia_smis_power_and_utilisation(torch):
    matrix = torch.randn(8192, 8192, device="cuda:0", dtype=torch.float16)

    def multiply(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            matrix @ matrix

    multiply(2)  # Until clocks and power have settled.
    readings = []
    with Profiler() as profiler:
        for _ in range(5):
            multiply(0.5)
            readings.append(smi(torch, "power.draw", "utilization.gpu", "enforced.power.limit"))
    watts, util, limit = (
        statistics.mean(map(float, column)) for column in zip(*readings, strict=True)
    )
    card = our_card(torch, profiler)
    assert card.power_mean_w == pytest.approx(watts, rel=0.15)
    assert card.energy_j == pytest.approx(watts * profiler.result.summary["wall_s"], rel=0.15)
    assert card.util_mean_pct == pytest.approx(util, abs=15)
    assert card.power_limit_w == pytest.approx(limit, abs=1)
