"""Each profiler's CPU time per sample while a model runs, and how often it catches a spike.

Wall time is too noisy to show a per cent, so the kernel's own account is read, for every thread and
child process that a profiler adds. This needs Linux, and the peers. They sample no stacks, so our
call tree is off; functions.py measures that.
"""

import contextlib
import importlib
import importlib.util
import mmap
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil

from llmprof_magic import Profiler
from llmprof_magic.bench.scheduler import turns
from llmprof_magic.collect.sensors import helper

INTERVAL_S = 0.1
# The cost is counted from a cell's first moment to its last, for a short cell and a longer one.
ROUNDS_BY_SECONDS = {1.2: 8, 6.5: 4}
MIB = 2**20


def waking(work):
    stop = threading.Event()

    def wake():
        while not stop.wait(INTERVAL_S):
            pass

    thread = threading.Thread(target=wake)
    thread.start()
    work()
    stop.set()
    thread.join()


def llmprof(work):
    with Profiler(interval=INTERVAL_S, functions=False) as profiler:
        work()
    return profiler.result.summary["ram_peak_bytes"]


def llmprof_without_its_helper(work):
    with mock.patch.object(helper, "watch", return_value=None):
        llmprof(work)


def llmprof_with_a_child(work):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        llmprof(work)


def memit(work):
    from memory_profiler import memory_usage

    return memory_usage(work, interval=INTERVAL_S, max_usage=True, max_iterations=1) * MIB


def nvitop(work):
    from nvitop import ResourceMetricCollector

    collector = ResourceMetricCollector(devices=[], root_pids={os.getpid()}, interval=INTERVAL_S)
    with collector(tag="run"):
        work()
    collector._daemon_running.clear()


def optimum(work):
    if "optimum_benchmark" not in sys.modules:  # Its own start-up fails on transformers 5.
        spec = importlib.util.find_spec("optimum_benchmark")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    memory = importlib.import_module("optimum_benchmark.trackers.memory")
    memory.MEMORY_CONSUMPTION_SAMPLING_RATE = INTERVAL_S
    tracker = memory.MemoryTracker("cpu", "pytorch")
    with tracker.track():
        work()
    for child in multiprocessing.active_children():  # It leaves one, which we would then watch.
        child.join()
    return tracker.get_max_memory().max_ram * 1e6


def codecarbon(work):
    from codecarbon import OfflineEmissionsTracker  # Its default tracker contacts other machines.

    options = {"country_iso_code": "FRA", "output_methods": [], "log_level": "critical"}
    with OfflineEmissionsTracker(measure_power_secs=INTERVAL_S, **options):
        work()


PEERS = {
    "memory-profiler": memit,
    "nvitop": nvitop,
    "optimum-benchmark": optimum,
    "CodeCarbon": codecarbon,
}
CONTESTANTS = {
    "a thread that only wakes": waking,
    "the same again (the control)": waking,
    "llmprof-magic": llmprof,
    "llmprof-magic, without its helper process": llmprof_without_its_helper,
    "llmprof-magic, watching an idle child process": llmprof_with_a_child,
    **PEERS,
}


def ran_ns():
    """By thread, of this process, its children and our helper."""
    found, helpers = {}, [psutil.Process(pid)] if (pid := helper.pid()) else []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True), *helpers]:
        for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                found[int(file.parent.name)] = int(file.read_text().split()[0])
    return found


def cost_ms(contestant, generate, seconds):
    time.sleep(0.3)  # The helper's thread for the last run ends.
    old, costs = set(ran_ns()), []

    def work():
        before, total, start = ran_ns(), time.process_time_ns(), time.perf_counter()
        while time.perf_counter() - start < seconds:
            generate()
        samples = (time.perf_counter() - start) / INTERVAL_S
        total, after = time.process_time_ns() - total, ran_ns()
        own = {int(task.name) for task in Path("/proc/self/task").iterdir()}
        gains = {thread: ns - before.get(thread, 0) for thread, ns in after.items()}
        living = sum(ns for thread, ns in gains.items() if thread not in old)
        # Some peers start a thread for each sample, so the dead ones are in the process's total.
        dead = total - sum(ns for thread, ns in gains.items() if thread in own)
        turnover = set(before) - set(after) - old
        costs.append((living + (dead if turnover else 0)) / samples / 1e6)

    contestant(work)
    return costs[0]


def catches(contestant):
    def spike():
        with mmap.mmap(-1, 300 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            pass

    before = psutil.Process().memory_info().rss
    return contestant(spike) - before > 0.95 * 300 * MIB


def main():
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def generate():
        model.generate(torch.arange(16)[None], min_new_tokens=8, max_new_tokens=8)

    def no_network(event, arguments):
        if event == "socket.connect" and isinstance(arguments[1], tuple):
            raise ConnectionRefusedError("A benchmark connects to nothing.")

    generate()
    sys.addaudithook(no_network)
    # With an argument, only the profiler and that one peer run.
    names = [name for name in CONTESTANTS if name not in PEERS or sys.argv[1:] in ([], [name])]
    for name in names:  # Each profiler's first run imports what it needs.
        cost_ms(CONTESTANTS[name], generate, 1.2)
    for seconds, rounds in ROUNDS_BY_SECONDS.items():
        costs = {name: [] for name in names}
        for _, name in turns(names, rounds):
            costs[name].append(cost_ms(CONTESTANTS[name], generate, seconds))
        medians = {name: statistics.median(each) for name, each in costs.items()}
        lightest = min(medians[name] for name in names if name in PEERS)
        for name, median in medians.items():
            print(
                f"CPU a sample over {seconds} s, {name}: {median:.3f} ms "
                f"({median / lightest:.2f} of the lightest peer's)"
            )
    for name, tries in (("llmprof-magic", 100), ("memory-profiler", 10), ("optimum-benchmark", 10)):
        if len(sys.argv) < 2:
            caught = sum(catches(CONTESTANTS[name]) for _ in range(tries))
            print(f"300 MiB spike, {name}: caught {caught} of {tries}")


if __name__ == "__main__":
    main()
