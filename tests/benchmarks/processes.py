"""What the helper process costs and the gaps that it leaves, and what --children costs a child."""

import multiprocessing
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
from support.loads import MIB, spike_holding_the_gil
from support.models import prompts, tiny

from llmprof_magic import Profiler
from llmprof_magic.bench.scheduler import turns
from llmprof_magic.collect.sensors import helper

ROUNDS = 15


def the_helper():
    launches_s, starts_s = [], []
    for _ in range(ROUNDS):
        helper.stop()
        start = time.perf_counter()
        helper.start()
        launches_s.append(time.perf_counter() - start)
        while not helper.pid():
            time.sleep(0.002)
        starts_s.append(time.perf_counter() - start)
    print(f"Launching the helper: {1e3 * statistics.median(launches_s):.1f} ms")
    print(f"Until it is ready: {statistics.median(starts_s):.2f} s")
    for interval in (0.1, 0.02):
        gaps_s = []
        for _ in range(ROUNDS):
            with Profiler(interval=interval) as profiler:
                time.sleep(0.25)
                spike_holding_the_gil(500 * MIB, 1)
            gaps_s.append(profiler.result.samples.t_s.diff().max())
        print(f"Longest gap at {interval} s: {max(gaps_s) / interval:.2f} intervals")
    print(f"Its RSS: {psutil.Process(helper.pid()).memory_info().rss / MIB:.0f} MiB")


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_a_fork(work):
    """Return what `work` returns there."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(work)


def seconds_a_request():
    MODEL.generate(**prompts(8), max_new_tokens=2)
    return timed(lambda: [MODEL.generate(**prompts(8), max_new_tokens=16) for _ in range(5)]) / 5


def the_children():
    jobs = {
        "An empty script": lambda: timed(lambda: subprocess.run([sys.executable, "-c", ""])),
        "An empty fork": lambda: timed(lambda: in_a_fork(int)),
        "A request of 16 tokens to a tiny model": lambda: in_a_fork(seconds_a_request),
    }
    contestants = {"plain": False, "the control": False, "--children": True}
    for job, measure in jobs.items():
        seconds = {name: [] for name in contestants}
        for _, name in turns(list(contestants), 4 * ROUNDS):
            with Profiler(children=contestants[name]):
                seconds[name].append(measure())
        plain = np.array(seconds.pop("plain"))
        added = (
            f"{name} {1e3 * np.median(each - plain):+.1f} ms" for name, each in seconds.items()
        )
        print(f"{job}: plain {1e3 * np.median(plain):.1f} ms, {', '.join(added)}")


if __name__ == "__main__":
    import torch

    torch.set_num_threads(1)
    MODEL = tiny()
    the_helper()
    the_children()
