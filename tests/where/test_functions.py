"""The call tree: who gets the time, the memory and the tokens inside a call."""

import asyncio
import gc
import json
import mmap
import pickle
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import delayed, prompts, tiny
from support.programs import by_function, profile_of_code
from support.recordings import assert_same

from llmprof_magic import FileError, Profiler, load
from llmprof_magic.collect.stacks import tree
from llmprof_magic.collect.tracers import time_log

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's counters.")


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def nap(seconds):
    time.sleep(seconds)


def build_index():
    index = mmap.mmap(-1, 200 * MIB)
    for offset in range(0, len(index), 4096):
        index[offset] = 1
        if offset % (10 * MIB) == 0:
            time.sleep(0.015)
    return index


def retrieve():
    nap(1.8)


def write(model):
    model.generate(**prompts(4), max_new_tokens=3)


def answer(model):
    with build_index():
        retrieve()
        write(model)


def outline(profile, least_pct=3):
    rows = profile.functions[profile.functions.share_pct >= least_pct]
    return list(zip(rows.depth, rows.function, strict=True))


@pytest.fixture
def pipeline(sampling_clock):
    """0.3 s of indexing, 1.8 s of retrieval and 0.9 s of generating, as one line."""
    return profile_of_code("answer(model)", answer=answer, model=delayed(tiny(), 0.3, 0.3))


def test_one_line_has_a_tree_whose_times_and_tokens_include_the_callees(pipeline):
    assert outline(pipeline) == [
        (0, "<module>"),
        (1, "answer"),
        (2, "build_index"),
        (2, "retrieve"),
        (3, "nap"),
        (2, "write"),
        (3, "GenerationMixin.generate" if sys.version_info >= (3, 11) else "generate"),
        (4, "on_each_pass.<locals>.hook" if sys.version_info >= (3, 11) else "hook"),
        (5, "delayed.<locals>.<lambda>" if sys.version_info >= (3, 11) else "<lambda>"),
    ]
    shares, tokens = by_function(pipeline, "share_pct"), by_function(pipeline, "output_tokens")
    steps = ("answer", "build_index", "retrieve", "write")
    assert [shares[name] for name in steps] == pytest.approx([100, 10, 60, 30], abs=3)
    assert [tokens[name] for name in steps] == [3, 0, 0, 3]
    assert pipeline.functions.self_s.sum() == pytest.approx(3)
    assert by_function(pipeline, "line")["retrieve"] == retrieve.__code__.co_firstlineno
    assert by_function(pipeline, "file")["retrieve"] == __file__


@on_linux
def test_the_card_names_the_step_that_took_the_time_and_the_one_that_took_the_memory(pipeline):
    assert "`retrieve` took the most time" in repr(pipeline)
    assert "`build_index` took the most memory" in repr(pipeline)
    assert by_function(pipeline, "ram_increase_bytes")["build_index"] / MIB == pytest.approx(
        200, abs=25
    )
    assert not by_function(pipeline, "ram_increase_bytes")["retrieve"] > 8 * MIB


def test_the_band_names_the_function_and_leaves_no_gap(pipeline):
    lane = pipeline.plot().select_one({"name": "spans"}).select_one({"name": "bands"}).data
    bands = sorted(zip(lane["start_s"], lane["end_s"], lane["name"], strict=True))
    assert [name for start, end, name in bands if end - start > 0.15] == [
        "build_index",
        "nap",
        "prefill",
        "decode",
    ]
    assert sum(end - start for start, end, _ in bands) > 0.95 * 3


@pytest.mark.slow
def test_advice_on_decoding_says_first_that_retrieval_took_the_time(pipeline, monkeypatch):
    monkeypatch.undo()  # The roof is measured on the real clock.
    verdict = pipeline.explain().verdict
    assert "`retrieve` took the most time" in verdict
    assert "Generating took only 30% of this run." in verdict
    assert "tune(" not in verdict


def test_the_tree_is_saved_and_goes_to_speedscope_and_perfetto(pipeline, tmp_path):
    assert_same(pipeline, load(pipeline.save(tmp_path / "run.json")))
    assert_same(pipeline, pickle.loads(pickle.dumps(pipeline)))
    retrieve_s = by_function(pipeline)["retrieve"]

    document = json.loads(pipeline.save(tmp_path / "run.speedscope.json").read_text())
    names = [frame["name"] for frame in document["shared"]["frames"]]
    (profile,) = document["profiles"]
    samples = zip(profile["samples"], profile["weights"], strict=True)
    seen_s = sum(seconds for stack, seconds in samples if names.index("retrieve") in stack)
    assert seen_s == pytest.approx(retrieve_s)

    events = json.loads(pipeline.save(tmp_path / "run.trace.json").read_text())["traceEvents"]
    (outer,), (inner,) = ([e for e in events if e["name"] == n] for n in ("answer", "retrieve"))
    assert inner["dur"] / 1e6 == pytest.approx(retrieve_s, abs=0.001)
    assert outer["tid"] == inner["tid"]
    assert outer["ts"] <= inner["ts"] < inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


@pytest.mark.parametrize("damage", ["parent", "stay"])
def test_a_damaged_tree_is_refused(pipeline, tmp_path, damage):
    path = pipeline.save(tmp_path / "run.json")
    document = json.loads(path.read_text())
    if damage == "parent":
        document["recording"]["functions"][1][1] = 1
    else:
        document["recording"]["stays"][0]["node"] = 10**6
    path.write_text(json.dumps(document))
    with pytest.raises(FileError):
        load(path)


@pytest.mark.usefixtures("sampling_clock")
def test_a_with_block_has_a_tree_without_the_frames_around_it():
    with Profiler() as profiler:
        retrieve()
    assert [name for _, name in outline(profiler.result)][1:] == ["retrieve", "nap"]


@pytest.mark.usefixtures("sampling_clock")
def test_with_no_functions_there_is_no_tree_and_a_note_says_why(tmp_path):
    profile = profile_of_code("retrieve()", {"functions": False}, retrieve=retrieve)
    assert profile.functions.empty
    assert "no_functions" in profile.note_codes
    with pytest.raises(FileError, match="no call tree"):
        profile.save(tmp_path / "run.speedscope.json")


def test_the_magic_takes_no_functions(kernel):
    kernel.ok("%%llmprof run --quiet --no-functions\ntime.sleep(0.05)")
    assert kernel.value("run.functions.empty, len(run.lines)") == (True, 1)


@pytest.mark.usefixtures("sampling_clock")
def test_a_functions_name_stays_text(tmp_path):
    names = {"time": time}
    exec("def step():\n    time.sleep(1)", names)
    code, name = names["step"].__code__, "<img src=x onerror=alert(1)>"
    changes = {"co_name": name} | ({"co_qualname": name} if hasattr(code, "co_qualname") else {})
    names["step"].__code__ = code.replace(co_filename='"></td><script>a.py', **changes)
    profile = profile_of_code("step(); nap(1)", step=names["step"], nap=nap)
    assert name in by_function(profile)
    for html in (
        profile._bundle()[0]["text/html"],
        profile.save(tmp_path / "run.html").read_text("utf-8"),
    ):
        assert "<img src=x" not in html
        assert "<script>a.py" not in html


@pytest.mark.usefixtures("sampling_clock")
def test_recursion_is_one_node():
    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(1)

    rows = profile_of_code("descend(300)", descend=descend).functions
    assert list(rows[rows.function.str.endswith("descend")].depth) == [1]


@pytest.mark.usefixtures("sampling_clock")
def test_the_card_shows_the_steps_under_mutual_recursion_and_a_long_chain_of_callers():
    text = "def ping(n): pong(n) if n else link_0()\ndef pong(n): ping(n - 1)\n"
    text += "".join(f"def link_{n}(): link_{n + 1}()\n" for n in range(12))
    names = {"retrieve": retrieve, "nap": nap}
    exec(f"{text}def link_12(): retrieve(); nap(1)", names)
    profile = profile_of_code("ping(20)", ping=names["ping"])
    assert (profile.functions.function == "pong").sum() == 1
    assert re.search(r"\n +retrieve +≈ 1\.\d+ s", repr(profile))


@pytest.mark.timing
def test_a_librarys_step_that_leads_the_card_is_in_its_listing_under_its_package():
    def fetch():
        subprocess.run([sys.executable, "-S", "-c", "import time; time.sleep(0.9)"], check=True)
        nap(0.12)

    card = repr(profile_of_code("fetch()", fetch=fetch))
    assert "`subprocess.run` took the most time" in card
    assert re.search(r"\n +subprocess\.run +≈", card)


@on_linux
@pytest.mark.usefixtures("sampling_clock")
def test_memory_that_the_caller_frees_does_not_add_up_over_a_loop():
    def take(mib):
        block = mmap.mmap(-1, mib * MIB)
        for _ in range(mib // 10):
            block.write(piece)
            time.sleep(0.05)
        return block

    def scratch():
        with take(100):
            nap(0.3)
        nap(0.3)

    def keep():
        kept.append(take(40))
        nap(0.3)

    kept, piece = [], b"x" * (10 * MIB)
    text = "for _ in range(5):\n    scratch()\n    keep()"
    rows = profile_of_code(text, scratch=scratch, keep=keep).functions
    taken = rows[rows.function.str.endswith("take")].ram_increase_bytes / MIB
    assert 60 <= taken.iloc[0] <= 105
    assert 100 <= taken.iloc[1] <= 205


@pytest.mark.timing
@on_linux
def test_a_sleep_keeps_its_time_while_a_model_or_a_heartbeat_runs_on_another_thread():
    def heartbeat():
        while not done.is_set():
            spin(0.002)
            nap(0.05)

    def look_up():
        time.sleep(0.5)

    def serve():
        threading.Thread(target=heartbeat, daemon=True).start()
        answered = pool.submit(write, model)
        look_up()
        answered.result()

    done, model = threading.Event(), delayed(tiny(), 0.4, 0.4)
    with ThreadPoolExecutor(1) as pool:
        rows = profile_of_code("serve()", serve=serve).functions
    done.set()
    seconds = rows.groupby(rows.function.str.rpartition(".")[2]).duration_s.sum()
    assert [seconds["look_up"], seconds["write"]] == pytest.approx([0.5, 0.7], abs=0.12)
    assert seconds.get("heartbeat", 0) < 0.1


@pytest.mark.usefixtures("sampling_clock")
def test_a_long_run_of_many_functions_stays_within_its_limits_and_loses_no_time(monkeypatch):
    monkeypatch.setattr(tree, "MAX_NODES", 20)
    monkeypatch.setattr(time_log, "MAX_IN_ORDER", 30)
    names = {"time": time}
    for number in range(40):
        exec(f"def step_{number}():\n    time.sleep(0.3)", names)
    steps = [names[f"step_{number}"] for number in range(40)]
    profile = profile_of_code("for step in steps * 3:\n    step()", steps=steps)
    assert len(profile.functions) <= 20
    assert profile.functions.self_s.sum() == pytest.approx(36)
    assert "functions_limited" in profile.note_codes


@pytest.mark.timing
@on_linux
def test_a_pools_work_is_under_the_function_that_waits_for_it_and_a_bystander_is_not():
    def bystander():
        while not done.is_set():
            nap(0.01)

    def fan_out():
        list(pool.map(nap, [0.6, 0.6]))
        pool.submit(write, model).result()

    done, model = threading.Event(), delayed(tiny(), 0.1, 0.1)
    thread = threading.Thread(target=bystander)
    thread.start()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()  # One of its threads is older than the profile.
        profile = profile_of_code("fan_out()", fan_out=fan_out)
    done.set()
    thread.join()
    assert [depth for depth, name in outline(profile) if name in ("nap", "write")] == [2, 2]
    assert by_function(profile)["nap"] == pytest.approx(0.6, abs=0.12)
    assert by_function(profile, "output_tokens")["write"] == 3
    assert not profile.functions.function.str.endswith("bystander").any()


async def fetch():
    await asyncio.sleep(0.6)


async def rank():
    await asyncio.to_thread(nap, 0.3)


async def beat():
    await asyncio.sleep(60)


async def search():
    _unawaited = asyncio.create_task(beat())  # noqa: RUF006
    await asyncio.gather(fetch(), fetch())
    await asyncio.create_task(rank())


@pytest.mark.timing
def test_tasks_and_their_threads_are_under_the_coroutine_that_awaits_them():
    with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop already.
        names = {"asyncio": asyncio, "search": search}
        profile = pool.submit(profile_of_code, "asyncio.run(search())", **names).result()
    assert outline(profile, 10)[1:] == [(1, "search"), (2, "fetch"), (2, "rank"), (3, "nap")]
    assert by_function(profile)["fetch"] == pytest.approx(0.6, abs=0.12)


@pytest.mark.timing
def test_in_a_kernel_it_goes_through_an_earlier_cell_and_a_top_level_await(kernel):
    kernel.ok(
        "async def fetch():\n    await asyncio.sleep(0.6)\n"
        "def parse():\n    time.sleep(0.3)\n"
        "async def answer():\n    await asyncio.gather(fetch(), fetch())\n    parse()"
    )
    (card,) = kernel.ok("%%llmprof run --no-live\nawait answer()").cards
    assert "fetch</code> took the most time" in card["text/html"]
    rows = kernel.value(
        "run.functions.query('share_pct > 10')[['function', 'file']].values.tolist()"
    )
    assert [name for name, _ in rows] == ["<module>", "answer", "fetch", "parse"]
    assert rows[-1][1].startswith("In [")


def test_a_profiler_that_spans_cells_has_the_cells_as_its_roots(kernel):
    kernel.ok("profiler = llmprof_magic.Profiler().start()")
    kernel.ok("time.sleep(0.3)")
    kernel.ok("profiler.stop();")
    names = kernel.value("list(profiler.result.functions.function)")
    assert "<module>" in names
    assert "import ipykernel_launcher" not in names


@pytest.mark.slow
@pytest.mark.timing
@on_linux
@pytest.mark.parametrize("text", ["add_up(); nap(0.3)", "nap(0.25); add_up()"])
def test_a_first_or_last_call_that_holds_the_gil_keeps_its_time(text):
    def add_up():
        start = time.perf_counter()
        sum(range(20_000_000))
        taken_s.append(time.perf_counter() - start)

    taken_s = []
    times = by_function(profile_of_code(text, add_up=add_up, nap=nap))
    assert [s for name, s in times.items() if "add_up" in name] == pytest.approx(taken_s, abs=0.06)


@pytest.mark.slow
@pytest.mark.timing
@on_linux
@pytest.mark.parametrize("turn_s", [3, 0.2, 0.02])
def test_pure_python_has_its_share_and_a_sleep_is_waiting(turn_s):
    """The benchmark has the errors on a quiet machine. Here other tests take the cores too."""

    def timed_spin(seconds):
        start = time.perf_counter()
        spin(seconds)
        spun_s.append(time.perf_counter() - start)

    spun_s = []
    text = f"for _ in range({round(3 / turn_s)}):\n work({0.75 * turn_s})\n nap({0.25 * turn_s})"
    profile = profile_of_code(text, work=timed_spin, nap=nap)
    times, waits = by_function(profile), by_function(profile, "waiting_s")
    assert times["spin"] == pytest.approx(sum(spun_s), abs=0.3)
    assert waits["nap"] / times["nap"] > 0.6 > waits["spin"] / times["spin"]


def test_no_stack_that_we_copy_keeps_a_functions_variables_alive():
    class Big:
        pass

    def call(model):
        big = Big()
        write(model)
        return weakref.ref(big)

    model = tiny()
    gc.disable()
    try:
        with Profiler():
            assert call(model)() is None
    finally:
        gc.enable()


def test_a_switch_interval_that_the_cell_sets_is_kept():
    usual_s = sys.getswitchinterval()
    try:
        profile_of_code("nap(0.03); sys.setswitchinterval(0.02); nap(0.1)", nap=nap, sys=sys)
        assert sys.getswitchinterval() == pytest.approx(0.02)
    finally:
        sys.setswitchinterval(usual_s)
