"""The call tree of common shapes of code: decorators, callbacks, batch loops, locks and queues."""

import asyncio
import importlib
import itertools
import json
import mmap
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import DISTILGPT2, pretrained, prompts
from support.programs import profile_of_code

from llmprof_magic.analysis.run.kept import Levels, frees_of
from llmprof_magic.collect.tracers import stack_sampler

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's counters.")


def rows_of(profile, name):
    rows = profile.functions
    return rows[rows.function.str.rpartition(".")[2] == name]


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@pytest.mark.usefixtures("sampling_clock")
def test_functions_with_the_same_two_decorators_stay_inside_each_other():
    def retry(function):
        def retrying():
            function()

        return retrying

    def timed(function):
        def timing():
            function()

        return timing

    @retry
    @timed
    def retrieve():
        time.sleep(2)

    @retry
    @timed
    def answer():
        time.sleep(1)
        retrieve()

    profile = profile_of_code("answer()", answer=answer)
    assert rows_of(profile, "answer").duration_s.sum() == pytest.approx(3, abs=0.1)


@pytest.mark.usefixtures("sampling_clock")
def test_a_package_in_pips_target_folder_is_a_library_and_a_file_beside_it_is_not(
    tmp_path, monkeypatch
):
    folder = tmp_path / "libs [2]"
    (folder / "fetcher-1.0.dist-info").mkdir(parents=True)
    (folder / "fetcher").mkdir()
    code = "import time\ndef {0}(): _{0}()\ndef _{0}(): time.sleep(1)\n"
    (folder / "fetcher" / "__init__.py").write_text(code.format("fetch"))
    (folder / "fetch_mine.py").write_text(code.format("mine"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(folder.name)
    modules = {name: importlib.import_module(name) for name in ("fetcher", "fetch_mine")}
    functions = profile_of_code("fetcher.fetch()\nfetch_mine.mine()", **modules).functions
    assert list(functions.function[1:]) == ["fetch", "mine", "_mine"]
    assert functions.file[1] == "fetcher/__init__.py"


@pytest.mark.usefixtures("sampling_clock")
def test_a_walk_over_irregular_data_does_not_fill_the_tree():
    text = "def visit(kinds): kinds[0](kinds[1:]) if kinds else time.sleep(0.2)\n"
    names = {"time": time}
    exec(text + "".join(f"def visit_{n}(kinds): visit(kinds)\n" for n in "abc"), names)
    chooser, kinds = random.Random(0), [names[f"visit_{n}"] for n in "abc"]
    walks = [chooser.choices(kinds, k=25) for _ in range(40)]
    profile = profile_of_code("for walk in walks:\n    visit(walk)", walks=walks, **names)
    assert len(profile.functions) < 50


def test_a_temporary_that_goes_in_two_steps_is_not_taken_for_what_was_kept():
    changes = [100, 200, -100, 0.004, -100, 40, 100, -40]
    levels = [*itertools.accumulate(changes, initial=1000)]
    frees = frees_of([Levels(0, a, max(a, b), b) for a, b in itertools.pairwise(levels)])
    freed = [sum(each.size_bytes for each in own) for own in frees]
    assert freed == pytest.approx([0, 200, 0, 0, 0, 40, 0, 0], abs=0.01)


@pytest.mark.model
@pytest.mark.slow
@pytest.mark.timing
def test_a_logits_processor_has_its_share_of_a_long_generation():
    def constrain(_, scores):
        start = time.perf_counter()
        spin(0.012)
        taken_s.append(time.perf_counter() - start)
        return scores

    taken_s, model = [], pretrained(DISTILGPT2)[0]
    arguments = {**prompts(4), "min_new_tokens": 70, "max_new_tokens": 70}
    arguments["logits_processor"] = [constrain]
    profile = profile_of_code("model.generate(**arguments)", model=model, arguments=arguments)
    error_s = rows_of(profile, "constrain").duration_s.sum() - sum(taken_s)
    assert abs(error_s) < 0.1 * profile.summary["wall_s"]


@on_linux
@pytest.mark.usefixtures("sampling_clock")
@pytest.mark.slow
def test_in_a_batch_loop_what_is_kept_adds_up_and_the_batch_does_not():
    def take(mib):
        block = mmap.mmap(-1, mib * MIB)
        for _ in range(mib // 5):
            block.write(piece)
            time.sleep(0.1)
        return block

    def read():
        return take(100)

    def embed():
        return take(40)

    piece = b"x" * (5 * MIB)
    # The pauses are long enough that a sample always sees the levels before and after the fall.
    text = """
        for _ in range(5):
            batch = read()
            kept.append(embed())
            time.sleep(0.8)
            batch.close()
            time.sleep(0.8)
    """
    # Samples come at random times, and about one run in forty is outside these bounds.
    sizes = {"read": [], "embed": []}
    for _ in range(5):
        profile = profile_of_code(text, read=read, embed=embed, kept=[])
        for name, each in sizes.items():
            each.append(rows_of(profile, name).ram_increase_bytes.max() / MIB)
    assert 80 <= statistics.median(sizes["read"]) <= 125
    assert 130 <= statistics.median(sizes["embed"]) <= 205


@pytest.mark.timing
@on_linux
@pytest.mark.parametrize("waiter", ["enter", "acquire", "sleep"])
def test_a_thread_is_followed_from_a_lock_but_not_from_a_sleep_near_a_get(waiter):
    def work():
        with lock:
            holding.set()
            spin(0.7)

    def enter():
        with lock:
            pass

    def acquire():
        lock.acquire(timeout=5)

    def sleep():
        time.sleep({}.get("delay", 0.7))

    lock, holding = threading.Lock(), threading.Event()
    thread, wait = threading.Thread(target=work), locals()[waiter]
    text = "thread.start(); holding.wait(); wait()"
    profile = profile_of_code(text, thread=thread, holding=holding, wait=wait)
    thread.join()
    assert (rows_of(profile, "work").duration_s.sum() > 0.35) == (waiter != "sleep")


@pytest.mark.timing
def test_a_queues_worker_is_one_node_whether_it_runs_or_waits():
    async def worker(jobs):
        while True:
            await jobs.get()
            spin(0.15)
            await asyncio.sleep(0.15)
            jobs.task_done()

    async def main():
        jobs = asyncio.Queue()
        for job in range(3):
            jobs.put_nowait(job)
        task = asyncio.create_task(worker(jobs))
        await jobs.join()
        task.cancel()

    with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop already.
        run = pool.submit(profile_of_code, "asyncio.run(main())", asyncio=asyncio, main=main)
    assert rows_of(run.result(), "worker").duration_s.max() > 0.7


@pytest.mark.timing
@on_linux
def test_samples_that_waited_only_for_the_gil_do_not_blame_the_machine(monkeypatch):
    def parse():
        json.loads(document)

    def rank():
        json.loads(document)

    monkeypatch.setattr(stack_sampler, "core_wait_s", lambda: waited_s)
    document = json.dumps([{"a": 1.5}] * 15_000)
    text = "end = time.time() + 1\nwhile time.time() < end:\n    parse(); rank()"
    for waited_s in (0, 1):
        profile = profile_of_code(text, parse=parse, rank=rank)
        assert ("samples_late" in profile.note_codes) == bool(waited_s)
