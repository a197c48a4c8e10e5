"""Reading the messages of failed allocations, and engines that reserve a card in advance."""

import os
import sys
import time

import numpy as np
import pytest
from support.loads import GIB

from llmprof_magic import Profile, Profiler
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.inference import Call, Engine, Request
from llmprof_magic.data.model_info import Model

NATIVE = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 15.77 GiB of which {} "
    "is free. Of the allocated memory 12.00 GiB is allocated by PyTorch, and {} is reserved by "
    "PyTorch but unallocated."
)
FRAGMENTED = NATIVE.format("2.00 GiB", "512.00 MiB", "3.00 GiB")
ASYNC = """Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 14.10 GiB
Requested               : 1.50 GiB
Device limit            : 14.75 GiB
Free (according to CUDA): 9.06 MiB
PyTorch limit (set by user-supplied memory fraction)
                        : 17179869184.00 GiB"""


def finding_of(message):
    with pytest.raises(RuntimeError), Profiler() as profiler:
        raise RuntimeError(message)
    return profiler.result.findings[0].message


def test_a_little_cache_on_a_full_card_is_not_called_fragmentation():
    message = finding_of(NATIVE.format("448.00 MiB", "289.12 MiB", "484.00 MiB"))
    assert "Fragmentation was not the cause." in message
    assert "expandable_segments" not in message


def test_expandable_segments_are_advised_only_where_they_can_be_switched_on(monkeypatch):
    assert "expandable_segments" in finding_of(FRAGMENTED)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "max_split_size_mb:64, expandable_segments: True")
            message = finding_of(FRAGMENTED)
        assert "Fragmentation was the cause" in message
        assert "expandable_segments" not in message
    with pytest.raises(RuntimeError), monkeypatch.context() as patch, Profiler() as profiler:  # noqa: PT012
        patch.setattr(sys, "platform", "win32")
        raise RuntimeError(FRAGMENTED)
    assert "expandable_segments" not in profiler.result.findings[0].message


def test_the_wording_of_the_asynchronous_allocator_is_read():
    message = finding_of(ASYNC)
    assert "An allocation of 1.50 GiB did not fit in VRAM, of which 9.06 MiB was free." in message
    assert "memory_fraction" not in message


@pytest.mark.parametrize("pib", [1, 16, 256, 1010])
def test_every_size_that_numpy_writes_is_read(pib):
    with pytest.raises(MemoryError), Profiler() as profiler:
        np.empty(pib * 2**50, np.uint8)
    assert f"An allocation of {pib * 2**20:,} GiB" in profiler.result.findings[0].message


@pytest.mark.usefixtures("sampling_clock")
@pytest.mark.parametrize("listed", [True, False], ids=["our process is listed", "it is not"])
def test_memory_that_vllm_reserves_is_vram_and_no_reason_for_a_smaller_batch(sim, listed):
    sim.set(used=15 * GIB)
    if listed:
        sim.process(os.getpid(), 15 * GIB)
    with Profiler() as profiler:
        time.sleep(0.5)
    assert "near_memory_limit" in dict(profiler.result.findings)
    recording = recording_of(profiler.result)
    recording.models = [Model("served")]
    recording.calls = [Call(0.1, 0.3, "ok", [Request()], engine=Engine("vllm"))]
    profile = Profile(recording)
    assert (profile.memory["device"], profile.findings) == ("VRAM", [])


@pytest.mark.slow
@pytest.mark.model
def test_after_running_out_of_memory_the_card_shows_the_breakdown(kernel):
    kernel.ok("import torch\nfrom support.models import *\nmodel = tiny()")
    kernel.ok("on_each_pass(model, lambda n: n == 3 and torch.empty(2**60, dtype=torch.uint8));")
    cell = kernel.run("%%llmprof run\nmodel.generate(**prompts(6), max_new_tokens=9)")
    html = cell.cards[0]["text/html"]
    assert "out of memory" in html
    assert "KV cache <b>4.00 KiB</b>" in html  # 8 tokens of 512 bytes.
    assert "RAM at the peak: weights" in cell.cards[0]["text/plain"]
