import multiprocessing
import subprocess
import sys
import time

import psutil
import pytest
from support.loads import MIB, touched
from support.samples import wait_for_samples

from llmprof_magic import Profiler, span
from llmprof_magic.api.profile import recording_of
from llmprof_magic.collect.system import procfs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Exact peaks need Linux.")


def spike(mib):
    touched(mib * MIB).close()


def increase_mib(profiler):
    return profiler.result.summary["ram_increase_bytes"] / MIB


def test_a_spike_between_samples_is_in_its_own_run_and_not_the_next():
    with Profiler(interval=60) as first:
        spike(300)
    with Profiler(interval=60) as second:
        pass
    samples = first.result.samples
    assert samples.ram_bytes.max() - samples.ram_bytes.min() < 10 * MIB
    assert increase_mib(first) == pytest.approx(300, abs=10)
    assert increase_mib(second) < 10


def test_a_nested_profile_does_not_erase_the_outer_peak():
    with Profiler(interval=60) as outer:
        spike(200)
        with Profiler(interval=60) as inner:
            spike(50)
    assert increase_mib(outer) == pytest.approx(200, abs=10)
    assert increase_mib(inner) == pytest.approx(50, abs=10)


def test_a_span_has_its_own_peak():
    with Profiler(interval=60) as profiler:
        with span("large"):
            spike(100)
        with span("nothing"):
            pass
    large, nothing = profiler.result.spans.ram_increase_bytes / MIB
    assert large == pytest.approx(100, abs=10)
    assert nothing < 10


def high_water_mark():
    return procfs.number_after(procfs.read_text("proc/self/status").encode(), b"VmHWM:")


def test_without_a_reset_the_mark_stays_and_an_older_peak_is_not_claimed():
    spike(300)
    before = high_water_mark()
    with Profiler(interval=60, reset_peaks=False) as profiler:
        spike(100)
    assert high_water_mark() >= before
    assert increase_mib(profiler) < 110
    assert any("lower bound" in note for note in profiler.result.notes)


def test_without_proc_the_peak_is_the_highest_sample_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(procfs, "ROOT", tmp_path)
    with Profiler(interval=0.02) as profiler, touched(100 * MIB):
        wait_for_samples(profiler, 5)
    assert increase_mib(profiler) == pytest.approx(100, abs=10)
    assert profiler.result.samples.system_cpu_pct.notna().any()
    assert any("highest sample" in note for note in profiler.result.notes)


def test_pages_shared_with_forks_are_counted_once():
    fork = multiprocessing.get_context("fork")
    with touched(200 * MIB), Profiler() as profiler:
        children = [fork.Process(target=time.sleep, args=(1.5,)) for _ in range(4)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    summary = profiler.result.summary
    assert [child.exitcode for child in children] == [0] * 4
    # By RSS, the four would weigh four times as much as this process.
    assert 150 * MIB < summary["children_ram_peak_bytes"] < 1.2 * summary["ram_peak_bytes"]


def deny(monkeypatch, pid, *methods):
    for name in methods:

        def denied(process, original=getattr(psutil.Process, name)):  # noqa: B008
            if process.pid == pid:
                raise psutil.AccessDenied(pid)
            return original(process)

        monkeypatch.setattr(psutil.Process, name, denied)


def test_a_child_is_weighed_by_its_rss_where_the_system_denies_more_as_macos_does(monkeypatch):
    code = f"held = b'x' * {100 * MIB}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as child:
        child.stdout.readline()
        deny(monkeypatch, child.pid, "memory_full_info")
        others = sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))
        with Profiler() as profiler:
            pass
        child.communicate(b"\n")
    assert 100 * MIB < profiler.result.summary["children_ram_peak_bytes"] < others + MIB
    assert "only the RSS" in " ".join(profiler.result.notes)
    assert "user" not in " ".join(profiler.result.notes)


def test_a_watched_process_that_the_system_hides_is_named(monkeypatch):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        deny(monkeypatch, child.pid, "cpu_times", "memory_info", "memory_full_info")
        with Profiler(pids=child.pid) as profiler:
            pass
        child.communicate(b"\n")
    assert f"hides the CPU time and RAM of process {child.pid}" in " ".join(profiler.result.notes)


def test_each_spike_between_two_samples_is_in_the_sample_after_it(sampling_clock):
    with Profiler() as profiler:
        for mib in (60, 120):
            time.sleep(0.25)
            spike(mib)
        time.sleep(0.25)
    t_s, marks = recording_of(profiler.result).readings("ram_mark_bytes")
    gained_mib = dict(zip(t_s.round(2), (marks - marks[0]) / MIB, strict=True))
    assert [gained_mib[t] for t in (0.2, 0.3, 0.4, 0.6)] == pytest.approx([0, 60, 60, 120], abs=10)
