"""Findings on what a run waited for. Each is planted."""

import copy
import gc
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support.models import on_each_pass, profiled, prompts, tiny
from support.recordings import noisy_recording, with_tokens

from llmprof_magic import Profile, Profiler
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.recording import Event
from llmprof_magic.data.track import Track


def test_compiling_gives_its_time_and_its_recompiles_and_a_warm_run_has_none():
    def slow_backend(graph, _):
        time.sleep(0.3)
        return graph

    double = torch.compile(lambda x: x * 2, backend=slow_backend, dynamic=False)
    found = []
    for sizes in ([1], [1], [1, 2, 3]):
        with Profiler() as profiler:
            if sizes[1:]:
                torch.compiler.reset()
            for size in sizes:
                double(torch.ones(size))
        found.append(dict(profiler.result.findings).get("compiling"))
    assert "with no recompiles" in found[0]
    assert found[1] is None
    again = re.search(r"2 recompiles took ([\d.]+) (m?)s", found[2])
    assert float(again[1]) / (1000 if again[2] else 1) >= 0.6


def test_collections_during_generating_are_a_finding():
    heap = [[number] for number in range(2_000_000)]
    model = on_each_pass(tiny(), lambda _: gc.collect())
    profile, _ = profiled(model.generate, **prompts(3), max_new_tokens=4)
    assert re.search(
        r"stopped the generation .* in [45] pauses", dict(profile.findings)["gc_pause"]
    )
    assert not [each for each in gc.callbacks if "GcTracer" in repr(each)]
    del heap


@pytest.mark.slow
@pytest.mark.timing
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts the wait for a core.")
def test_a_full_machine_is_a_finding_only_for_a_run_that_wanted_a_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    # Their parent ends at once, so they are not children of ours. Each stops by itself.
    hog = (
        "import os, time\nend = time.time() + 3.5\n"
        "if any(not os.fork() for _ in range(3)):\n    while time.time() < end: pass"
    )
    subprocess.run([sys.executable, "-c", hog], check=True)
    try:
        with Profiler() as sleeping:
            time.sleep(1)
        with Profiler() as working:
            end = time.perf_counter() + 1.5
            while time.perf_counter() < end:
                pass
    finally:
        os.sched_setaffinity(0, cores)
    assert "cpu_contention" not in dict(sleeping.result.findings)
    share = re.match(
        r"This run got (\d+)% of a core", dict(working.result.findings)["cpu_contention"]
    )
    assert int(share[1]) <= 30
    assert working.result.explain().verdict.startswith("Other processes took the CPU.")


@pytest.mark.parametrize(
    ("use_pct", "cpu_s", "found"), [(25, 15, True), (95, 15, False), (25, 1, False)]
)
def test_without_deep_an_idle_gpu_beside_a_busy_host_is_launch_bound(use_pct, cpu_s, found):
    recording = with_tokens(noisy_recording(), calls=1, tokens=500)
    t_s = np.arange(200) * 0.1
    recording.tracks["gpu0"] = Track(0.1, t_s, {"gpu0_util_pct": np.full(200, use_pct)})
    recording.calls[0].decode = Counters(cpu_s=cpu_s)
    recording.events["gc"] = [Event("collection", 3, 8)]
    # Waiting for three quarters of 15 s costs more than this pause of 8 s.
    codes = [
        code for code, _ in Profile(recording).findings if code in ("launch_bound", "gc_pause")
    ]
    assert codes == ["launch_bound"] * found + ["gc_pause"]


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's counters.")
def test_other_processes_lead_the_verdict_on_a_traced_step():
    with Profiler(deep=True) as profiler:
        tiny().generate(**prompts(5), max_new_tokens=6)
    recording = copy.deepcopy(recording_of(profiler.result))
    recording.environment["cpu_cores"] = 64
    planted = {"core_wait_s": [0, 100], "system_cpu_pct": [100, 100]}
    for name, track in recording.tracks.items():
        if columns := {key: planted[key] for key in planted.keys() & track.names}:
            recording.tracks[name] = Track(1, [0, recording.wall_s], columns)
    assert "Other processes took the CPU." not in repr(profiler.result)
    assert "Other processes took the CPU." in repr(Profile(recording))
