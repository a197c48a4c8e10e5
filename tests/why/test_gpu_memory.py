import os

import pytest
from support import nvml
from support.cuda import FakeCuda
from support.loads import GIB

from llmprof_magic import Profiler


@pytest.mark.parametrize("listed", [True, False], ids=["our process is listed", "it is not"])
def test_slack_and_other_processes(sim, monkeypatch, listed):
    cuda = FakeCuda(monkeypatch, [nvml.uuid(0)])
    cuda.allocate(0, 5 * GIB)
    cuda.allocate(0, -2 * GIB)
    sim.set(used=11 * GIB)
    sim.process(os.getpid() if listed else 2**22 + 1, 6 * GIB)
    profile = Profiler().start().stop()
    memory = profile.memory
    assert (memory["device"], memory["limit_bytes"]) == ("VRAM", 16 * GIB)
    assert memory["allocator_slack_bytes"] == 2 * GIB
    assert memory["other_bytes"] == (4 if listed else 3) * GIB
    assert memory["other_processes_bytes"] == (5 * GIB if listed else None)
    assert memory["unattributed_bytes"] == (None if listed else 6 * GIB)
    assert "In use: 11.0 GiB of 16.0 GiB" in memory._repr_html_()
    assert [finding.code for finding in profile.findings] == ["gpu_shared"]


@pytest.mark.model
def test_after_running_out_of_memory_the_card_shows_the_breakdown(kernel):
    kernel.ok("import torch\nfrom support.models import *\nmodel = tiny()")
    kernel.ok("on_each_pass(model, lambda n: n == 3 and torch.empty(2**60, dtype=torch.uint8));")
    cell = kernel.run("%%llmprof run\nmodel.generate(**prompts(6), max_new_tokens=9)")
    html = cell.cards[0]["text/html"]
    assert "out of memory" in html
    assert "KV cache <b>4.00 KiB</b>" in html  # 8 tokens of 512 bytes.
    assert "RAM at the peak: weights" in cell.cards[0]["text/plain"]
