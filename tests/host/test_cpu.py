import contextlib
import hashlib
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.loads import burn

from llmprof_magic import Profiler, benchmark, span
from llmprof_magic.collect import samplers, session
from llmprof_magic.collect.gauges import overhead
from llmprof_magic.collect.sensors import children
from llmprof_magic.collect.sensors.base import Sensor
from llmprof_magic.collect.timers import Timers

CHILD = "import time\nwhile time.process_time() < {}: pass"


def test_cpu_time_is_the_planted_time_without_the_profilers_own():
    with Profiler(interval=0.005) as profiler:
        burn(0.5)
        time.sleep(0.5)
    summary = profiler.result.summary
    assert summary["cpu_s"] == pytest.approx(0.5, abs=0.04)
    assert summary["overhead_cpu_s"] > 0
    assert summary["cpu_mean_pct"] == pytest.approx(100 * summary["cpu_s"] / summary["wall_s"])


def cpu_s_of_a_planted_tenth():
    with Profiler(interval=0.005) as profiler:
        burn(0.1)
        time.sleep(0.05)
    return profiler.result.summary["cpu_s"]


def test_opening_a_slow_sensor_is_not_subtracted_from_the_run(monkeypatch):
    class Slow(Sensor):
        title = thread = "slow"

        def open(self):
            burn(0.08)

        def read(self):
            return []

    monkeypatch.setattr(samplers, "SENSORS", [*samplers.SENSORS, Slow])
    assert cpu_s_of_a_planted_tenth() > 0.09


def test_a_collection_just_before_the_window_opens_is_not_subtracted_from_the_run(monkeypatch):
    collected, run, window = threading.Event(), Timers.run, session.Window

    def collect_and_run(timers, started, note):
        burn(0.08)
        collected.set()
        started.wait(60)  # The user's thread has waited for the GIL, and takes it at once.
        return run(timers, started, note)

    monkeypatch.setattr(Timers, "run", collect_and_run)
    monkeypatch.setattr(session, "Window", lambda gauges: collected.wait(60) and window(gauges))
    assert cpu_s_of_a_planted_tenth() > 0.09


def test_work_of_ours_from_before_the_window_never_takes_the_cells_own_time():
    burnt, opened = threading.Event(), threading.Event()

    def charge_late():
        burn(0.08)
        burnt.set()
        opened.wait(60)
        overhead.charge_thread()

    thread = threading.Thread(target=charge_late)
    thread.start()
    burnt.wait(60)
    with Profiler() as profiler:
        opened.set()
        thread.join()
        burn(0.05)
    assert profiler.result.summary["cpu_s"] >= 0.049


def test_other_threads_count():
    def work():
        end = time.thread_time() + 0.3
        while time.thread_time() < end:
            hashlib.sha256(bytes(1 << 20))

    with Profiler() as profiler:
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert profiler.result.summary["cpu_s"] == pytest.approx(0.6, abs=0.06)


@pytest.mark.slow
@pytest.mark.timing
def test_a_call_that_holds_the_gil_is_counted_and_drawn_as_a_gap():
    start = time.thread_time()
    sum(range(2_000_000))
    terms = int(2_000_000 / (time.thread_time() - start))
    with Profiler(interval=0.02) as profiler:
        time.sleep(0.2)
        start = time.thread_time()
        sum(range(terms))
        spent_s = time.thread_time() - start
        time.sleep(0.2)
    result = profiler.result
    assert result.summary["cpu_s"] == pytest.approx(spent_s, abs=0.03)
    assert result.samples.t_s.diff().max() > 0.9 * spent_s
    assert any("held the GIL" in note for note in result.notes)
    (lines,) = result.plot().select_one({"name": "cpu"}).select({"name": "lines"})
    t_s, values = np.array(lines.data["t_s"][0]), np.array(lines.data["value"][0])
    assert np.isnan(values[(t_s > 0.25) & (t_s < 0.15 + spent_s)]).any()


@pytest.mark.parametrize("each_s", [0.06, 0.6])
def test_children_count_whether_or_not_a_sample_saw_them(each_s):
    count = round(0.6 / each_s)
    with Profiler() as profiler:
        for _ in range(count):
            subprocess.run([sys.executable, "-S", "-c", CHILD.format(each_s)], check=True)
    assert profiler.result.summary["cpu_s"] == pytest.approx(0.65, abs=0.1)


@pytest.fixture(params=[False, True], ids=["no other child", "beside an idle child"])
def _perhaps_an_idle_child(request):
    """Many kernels have one, such as multiprocessing's resource tracker."""
    with contextlib.ExitStack() as stack:
        if request.param:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [sys.executable, "-S", "-c", "print(flush=True); open(0).read()"]
            stack.enter_context(subprocess.Popen(command, **pipes)).stdout.readline()
        yield


@pytest.mark.usefixtures("_perhaps_an_idle_child")
@pytest.mark.parametrize("interval", [0.1, 60])
def test_a_child_that_starts_late_is_counted_in_its_own_span(interval):
    with Profiler(interval=interval) as profiler:
        with span("before"):
            time.sleep(0.3)
        with span("with a child"):
            subprocess.run([sys.executable, "-S", "-c", CHILD.format(0.8)], check=True)
        with span("after"):
            time.sleep(0.3)
    before_s, during_s, after_s = profiler.result.spans.cpu_s
    assert max(before_s, after_s) < 0.02
    assert during_s == pytest.approx(0.8, abs=0.05)
    assert profiler.result.summary["cpu_s"] == pytest.approx(0.8, abs=0.1)
    assert profiler.result.summary["children_ram_peak_bytes"] > 0


def test_a_child_that_ends_just_after_a_sample_is_counted_in_its_own_span(monkeypatch):
    monkeypatch.setattr(children, "CPU_TICK_S", 60)  # So the last sample is always a recent one.
    with Profiler() as profiler:
        with span("with a child"):
            subprocess.run([sys.executable, "-S", "-c", CHILD.format(0.2)], check=True)
        with span("after"):
            time.sleep(0.3)
    assert list(profiler.result.spans.cpu_s) == pytest.approx([0.2, 0], abs=0.03)


def test_a_childs_time_is_in_the_repeat_that_started_it():
    child = [sys.executable, "-S", "-c", CHILD.format(0.2)]
    steps = iter([lambda: time.sleep(0.1), lambda: subprocess.run(child), lambda: time.sleep(0.1)])
    runs = benchmark(lambda: next(steps)(), repeat=3, warmup=0, interval=60).runs
    assert list(runs.cpu_s) == pytest.approx([0, 0.2, 0], abs=0.03)


def test_a_childs_time_before_the_window_is_left_out():
    code = CHILD.format(0.5) + "\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as child:
        child.stdout.readline()
        with Profiler() as profiler:
            time.sleep(0.3)
            child.communicate(b"\n")
    assert profiler.result.summary["cpu_s"] < 0.1


@pytest.mark.timing
def test_a_busy_thread_shows_in_the_per_core_load():
    with Profiler() as profiler:
        burn(0.6)
    samples = profiler.result.samples
    cores = samples.filter(regex=r"^core\d+_pct$")
    assert cores.shape[1] == profiler.result.environment["cpu_cores"]
    assert cores.sum(axis=1).max() > 50
    assert cores.max().max() <= 100
