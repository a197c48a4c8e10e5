"""The journal, through real deaths."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.charts import until
from support.kernel import Kernel
from support.loads import MIB
from support.recordings import noisy_recording, with_tokens
from support.tools import clean_environment

from llmprof_magic import Profile, Profiler, load, recover
from llmprof_magic.data import journal as journals
from llmprof_magic.data.recording import Recording, Snapshot


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextlib.contextmanager
def running(program, folder):
    """Until the block ends, when it is killed. The program prints a line once it is ready."""
    command = [
        sys.executable,
        "-u",
        "-c",
        f"import os, time\nfrom llmprof_magic import *\n{program}",
    ]
    options = {
        "env": clean_environment(folder),
        "stdout": subprocess.PIPE,
        "start_new_session": True,
    }
    with subprocess.Popen(command, **options) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


WAITS = "Profiler(label={!r}).start()\ntime.sleep(2.8)\nprint()\ntime.sleep(60)"


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.timing
def test_a_killed_generation_comes_back_with_its_tokens_and_memory(tmp_path, cache):
    program = """
from support.loads import MIB, touched
from support.models import delayed, prompts, tiny
model = delayed(tiny(), 0.1, 0.1)
Profiler(label="doomed").start()
model(**prompts(2))
model.generate(**prompts(5), max_new_tokens=4)
with span("greedy"), touched(200 * MIB):
    print()
    model.generate(**prompts(7), max_new_tokens=400)"""
    with running(program, tmp_path):
        time.sleep(4.4)
        (journal,) = cache.glob("*.journal")
        assert (cache.stat().st_mode & 0o777, journal.stat().st_mode & 0o777) == (0o700, 0o600)
    (profile,) = recover()
    summary = profile.summary
    assert (profile.label, profile.status) == ("doomed", "crashed")
    assert summary["wall_s"] > 0.5 + 4.4 - 2
    assert list(profile.requests.status) == ["ok", "running"]
    assert profile.requests.output_tokens[1] > 15
    assert (summary["forward_calls"], list(profile.spans.name)) == (1, ["greedy"])
    assert summary["ram_increase_bytes"] > 200 * MIB
    calls = profile.functions[profile.functions.function.str.endswith("generate")]
    assert calls.duration_s.sum() > 0.5 * summary["wall_s"]
    assert profile.samples.t_s.diff().dropna().min() > 0.01
    assert profile.memory["kv_cache_bytes"] > 20 * 512
    assert profile.environment["dtype"] == "float32"
    assert load(profile.save(tmp_path / "run.json")).summary == summary


@pytest.mark.slow
def test_a_live_journal_is_left_alone_and_a_dead_one_is_mentioned_until_it_is_read(tmp_path):
    def greeting():
        with Kernel(tmp_path) as kernel:
            return kernel.ok("%load_ext llmprof_magic").stream()

    # The fork outlives its parent, as a DataLoader's worker may.
    with running(
        WAITS.format("run").replace("print()", "os.fork() and print()"), tmp_path
    ) as process:
        assert (recover(), greeting()) == ([], "")
        process.kill()
        process.wait()
        assert greeting().endswith("\nimport llmprof_magic; llmprof_magic.recover()\n")
        assert len(recover()) == len(recover()) == 1
    assert greeting() == ""


@pytest.mark.slow
@pytest.mark.timing
def test_torn_records_cost_only_themselves_and_old_journals_expire(tmp_path, cache):
    with running(WAITS.format("first"), tmp_path), running(WAITS.format("second"), tmp_path):
        pass
    first, second = sorted(cache.glob("*.journal"))
    second.write_bytes(second.read_bytes()[:-40])
    (cache / "0-foreign.journal").write_bytes(b"\xff[1]\n")
    profiles = recover()
    assert [profile.label for profile in profiles] == ["first", "second"]
    assert profiles[1].summary["wall_s"] == pytest.approx(1, abs=0.3)
    os.utime(first.with_suffix(".recovered"), (0, time.time() - 8 * 24 * 3600))
    assert [profile.label for profile in recover()] == ["second"]
    assert not first.with_suffix(".recovered").exists()


@pytest.mark.slow
@pytest.mark.timing
def test_a_benchmarks_finished_runs_survive(tmp_path):
    program = "print()\nbenchmark(lambda: time.sleep(0.2), warmup=0, duration=60)"
    with running(program, tmp_path):
        time.sleep(3)
    assert len(recover()[0].runs) >= 4


def test_a_run_has_a_journal_from_its_start_until_it_ends(cache):
    with pytest.raises(KeyError), Profiler():  # noqa: PT012
        assert (len(list(cache.iterdir())), recover()) == (1, [])
        raise KeyError
    assert list(cache.iterdir()) == []
    assert "nothing to recover" in repr(recover())


def test_a_disk_that_hangs_does_not_hold_up_the_run(cache, monkeypatch):
    answers, create = threading.Event(), journals.create
    monkeypatch.setattr(journals, "_FIRST_LINE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(journals, "create", lambda path: (answers.wait(60), create(path))[1])
    with Profiler() as profiler:
        pass
    assert (profiler.result.status, cache.exists()) == ("ok", False)
    answers.set()
    for thread in threading.enumerate():
        if thread.name == "llmprof-journal":
            thread.join()
    assert list(cache.glob("*.journal")) == []


def test_a_later_line_repeats_no_sample_or_request(cache):
    cache.mkdir()
    recording = with_tokens(noisy_recording(gpus=0), calls=2, tokens=4)
    writer = journals.JournalWriter(cache / "0.journal")
    writer.add_part(lambda: Snapshot(recording), warmup=False)
    writer.write()
    writer.write()
    first, second = writer.path.read_bytes().splitlines()
    assert len(second) < len(first) / 2
    (profile,) = recover()
    assert (len(profile.samples), len(profile.requests)) == (len(Profile(recording).samples), 2)


def test_of_two_kernels_the_one_that_died_last_is_shown_first(cache):
    cache.mkdir()
    for number, (label, start, wall_s) in enumerate(
        [("long", "10:00", 3600), ("brief", "10:30", 5)]
    ):
        recording = Recording(
            label=label, started_at=f"2025-01-01T{start}:00+00:00", status="ok", wall_s=wall_s
        )
        writer = journals.JournalWriter(cache / f"{number}.journal")
        writer.add_part(lambda recording=recording: Snapshot(recording), warmup=False)
        writer.write()
    assert [profile.label for profile in recover()] == ["long", "brief"]
    assert re.findall(r"^\[(\d)\].*(long|brief)", repr(recover()), re.M) == [
        ("0", "long"),
        ("1", "brief"),
    ]


@pytest.mark.slow
def test_the_latest_crash_is_shown_first_even_if_nothing_was_kept_of_it(tmp_path, cache):
    def crash(name, wait):
        with Kernel(tmp_path) as kernel:
            kernel.ok("%load_ext llmprof_magic\nimport os, pathlib, time")
            kernel.client.execute(f"%%llmprof {name} --quiet\n{wait}\nos.kill(os.getpid(), 9)")
            until(lambda: not kernel.manager.is_alive())

    size = "sum(path.stat().st_size for path in pathlib.Path({!r}).glob('*.journal'))"
    size = size.format(str(cache))
    until_it_is_written = f"first = {size}\nwhile {size} == first: time.sleep(0.05)"
    crash("older", until_it_is_written)
    crash("newer", until_it_is_written)
    shown = repr(recover())
    assert re.findall("older|newer", shown) == ["newer", "older"] * 2  # The index, then the cards.
    assert "Nothing was kept" not in shown

    crash("earliest", "pass")
    with Kernel(tmp_path) as kernel:
        hint = kernel.ok("%load_ext llmprof_magic").stream().splitlines()[-1]
        (result,) = kernel.ok(hint).of("execute_result")
    for shown in (result["data"]["text/plain"], result["data"]["text/html"]):
        assert re.search("earliest: crashed. Nothing was kept.*newer.*older", shown, re.S)
    assert [profile.label for profile in recover()] == ["older", "newer", "earliest"]


@pytest.mark.parametrize(
    "fault",
    [
        "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
        "os.environ['LLMPROF_CACHE'] = '/proc/read-only'",
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_nothing_costs_only_the_journal(tmp_path, fault):
    program = (
        "from support.charts import until\nfrom support.samples import wait_for_samples\n"
        f"{fault}\nprint()\n"
        "with Profiler() as p:\n"
        "    until(lambda: p._session._journal._closed)\n"
        "    wait_for_samples(p, 2)\n"
        "print(p.result.status)"
    )
    with running(program, tmp_path) as process:
        status = process.stdout.readline().strip()
    assert (status, recover()) == (b"ok", [])


@pytest.mark.usefixtures("not_strict")
def test_the_journal_goes_on_after_a_fault_and_loses_nothing(tmp_path):
    program = """
from llmprof_magic.data import journal
class FailsOnce:
    def encode(self, _):
        journal._ENCODER = encoder
        raise MemoryError
Profiler().start()
encoder, journal._ENCODER = journal._ENCODER, FailsOnce()
with span("early"): pass
while b"early" not in next(journal.folder().glob("*.journal")).read_bytes(): time.sleep(0.1)
print()
time.sleep(60)"""
    with running(program, tmp_path):
        pass
    (profile,) = recover()
    assert (profile.samples.t_s[0], list(profile.spans.name)) == (0, ["early"])


def test_a_sweep_that_dies_in_a_warm_up_keeps_its_finished_points(tmp_path):
    program = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "llmprof_magic")
body = "import time\\nif pause == 60: print()\\ntime.sleep(pause)"
shell.run_cell_magic("llmprof", "--quiet --sweep pause=0.1,0.2,60 --warmup 1 --repeat 3", body)"""
    with running(program, tmp_path):
        pass
    profiles = recover()
    assert [(p.label, p.status, len(p.runs)) for p in profiles] == [
        ("pause=0.1", "ok", 3),
        ("pause=0.2", "ok", 3),
        ("pause=60", "crashed", 0),
    ]
    assert [len(profile.warmups) for profile in profiles[:2]] == [1, 1]
    assert profiles[1].summary["run_wall_s"] >= 0.2
    assert repr(profiles).count(time.strftime("%Y-%m")) >= 5  # In the index, and on each card.
