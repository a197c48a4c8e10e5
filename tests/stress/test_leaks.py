import os
import threading
import time

import pytest
import torch
from support.kernel import Kernel
from support.models import counts, prompts, tiny
from support.samples import wait_for_samples

from llmprof_magic import Profiler
from llmprof_magic.collect import samplers
from llmprof_magic.collect.samplers import background
from llmprof_magic.collect.sensors.base import Reading, Sensor

STATE = """
import comm, contextlib, gc, os, psutil, signal, sys, threading, time
def descriptors():
    "Apart from those of IPython's history, which come and go."
    count = 0
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            count += "ipythondir" not in os.readlink(f"/proc/self/fd/{number}")
    return count
def state():
    shell, calls = get_ipython(), sys.modules["llmprof_magic.collect.events.recorder"].running()
    return (
        [thread.name for thread in threading.enumerate() if "llmprof" in thread.name],
        descriptors(),
        len(comm.get_comm_manager().comms),
        [type(finder).__name__ for finder in sys.meta_path],
        [len(shell.events.callbacks[event]) for event in ("pre_execute", "post_execute")],
        len(shell.display_pub._hooks),
        len(calls),
    )
def objects():
    gc.collect()
    ours = lambda thing: str(type(thing).__module__).startswith(("llmprof", "bokeh", "matplotlib"))
    return sum(map(ours, gc.get_objects()))
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.ok(f"%load_ext llmprof_magic\n{STATE}")
        kernel.ok("%%llmprof\npass")
        yield kernel


@pytest.mark.slow
def test_five_hundred_cells_leave_nothing_but_the_history(watched):
    def run(count):
        for number in range(count):
            magic = "%%llmprof" + " --quiet" * bool(number % 25)
            watched.run(f"{magic}\n{'1 / 0' if number % 50 == 49 else 'pass'}")
        return watched.value("state(), objects(), psutil.Process().memory_info().rss")

    (before, things, rss), (after, later_things, later_rss) = run(100), run(400)
    assert after == before
    assert later_things <= things + 100  # The results in the history vary with their samples.
    assert later_rss - rss < 30 * 2**20


@pytest.mark.usefixtures("not_strict")
@pytest.mark.parametrize("where", ["open", "read"])
def test_a_sensor_that_hangs_or_throws_does_not_hold_up_the_cells(monkeypatch, where):
    freed = threading.Event()

    class Hanging(Sensor):
        title, thread, quantities = "hanging", "hanging", ("power",)

        def open(self):
            freed.wait(60 * (where == "open"))

        def read(self):
            freed.wait(60)
            yield Reading("late", time.perf_counter(), {"late_w": 1})

    class Throwing(Sensor):
        title = "throwing"

        def read(self):
            raise ZeroDivisionError

    monkeypatch.setattr(samplers, "SENSORS", [*samplers.SENSORS, Hanging, Throwing])
    monkeypatch.setattr(background, "OPEN_TIMEOUT_S", 0.2)
    monkeypatch.setattr(background, "CLOSE_TIMEOUT_S", 0.2)
    results = []
    for _ in range(2):
        with Profiler() as profiler:
            wait_for_samples(profiler, 2)
        results.append(profiler.result)
    freed.set()
    background.hung_threads["hanging"].join()
    first, second = ("\n".join(result.notes) for result in results)
    assert "throwing sensor failed" in first
    assert "hanging sensor stopped answering" in first
    assert "has not answered since an earlier run" in second
    assert all(len(result.samples) > 2 and "late_w" not in result.samples for result in results)


def test_dataloader_workers_and_forks_are_unharmed():
    model = tiny()
    with Profiler() as profiler:
        time.sleep(1.2)  # The journal is open by now.
        batches = torch.utils.data.DataLoader(range(2, 10), 4, num_workers=2)
        for ids in batches:
            model.generate(ids[None], max_new_tokens=2)
        if not (child := os.fork()):
            torch.set_num_threads(1)
            with Profiler() as inner:
                model.generate(**prompts(3), max_new_tokens=1)
            os._exit(0 if counts(inner.result) == [(3, 1)] else 1)
        assert os.waitpid(child, 0)[1] == 0
    assert counts(profiler.result) == [(4, 2)] * 2
