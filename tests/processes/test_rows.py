"""The row of each process, and the card of a run whose children did the work."""

import os
import pickle
import subprocess
import sys
import time
from unittest import mock

import pytest
from support.loads import GIB, MIB, burn
from support.programs import started

from llmprof_magic import Profiler, benchmark
from llmprof_magic.collect.sensors.children import ChildrenSensor
from llmprof_magic.collect.system.identity import _python_program
from llmprof_magic.data.processes import Process, one_for_each

WORK = """
import sys, time
from support.loads import MIB, burn, touched
touched(int(sys.argv[1]) * MIB).close()
burn(float(sys.argv[2]) - time.process_time())
"""
THEN_WAIT = WORK + "print(time.process_time(), flush=True); sys.stdin.read()"


def test_a_run_with_no_children_has_its_own_row_and_no_table():
    with Profiler() as profiler:
        burn(0.05)
    row = profiler.result.processes.to_dict("records")[0]
    summary = profiler.result.summary
    assert (row["pid"], row["cpu_s"]) == (os.getpid(), summary["cpu_s"])
    assert row["ram_peak_bytes"] == summary["ram_peak_bytes"]
    assert "Processes" not in repr(profiler.result)


def test_each_rank_has_its_time_its_peaks_and_no_secret_argument(sim, tmp_path):
    with (
        Profiler() as profiler,
        started(tmp_path, THEN_WAIT, "60", "0.2", "--key=hunter2", RANK="0") as first,
        started(tmp_path, THEN_WAIT, "150", "1.2", RANK="1") as second,
    ):
        sim.process(second.pid, 2 * GIB)
        used_s = [float(child.stdout.readline()) for child in (first, second)]
        time.sleep(0.15)
        profiler.stop()
    result = pickle.loads(pickle.dumps(profiler.result))
    rows = result.processes.dropna(subset="rank").fillna(-1).to_dict("records")
    assert [(row["pid"], row["rank"]) for row in rows] == [(first.pid, 0), (second.pid, 1)]
    assert [row["program"] for row in rows] == ["python work.py"] * 2
    assert [row["cpu_s"] for row in rows] == pytest.approx(used_s, abs=0.05)
    assert [row["ram_peak_bytes"] / MIB for row in rows] == pytest.approx([75, 165], abs=15)
    assert [row["vram_peak_bytes"] for row in rows] == [-1, 2 * GIB]
    assert "uneven_ranks" in [finding.code for finding in result.findings]
    card = " ".join(repr(result).split())
    assert "The work was done by 2 ranks (python work.py)" in card
    assert "`--children` (`children=True`) would count them" in card
    assert "none of the supported engines" not in card
    assert result.memory["device"] == "VRAM"
    assert b"hunter2" not in pickle.dumps(result)


@pytest.mark.slow
@pytest.mark.timing
def test_a_child_that_ends_keeps_the_time_since_its_last_reading(tmp_path):
    def run():
        with started(tmp_path, WORK, "80", "0.7") as child:
            child.wait()

    result = benchmark(run, repeat=2, warmup=0)
    workers = result.processes.query("program == 'python work.py'")
    assert list(workers.cpu_s) == pytest.approx([0.7, 0.7], abs=0.08)
    assert result.processes.cpu_s.sum() == pytest.approx(result.summary["cpu_s"], abs=0.1)
    assert result.memory["peak_bytes"] == result.summary["children_ram_peak_bytes"]


def test_a_process_from_before_the_run_has_only_what_it_did_in_it(tmp_path):
    code = WORK + "print(flush=True); input(); burn(0.3); print(flush=True); input()"
    with started(tmp_path, code, "200", "0.4") as child:
        child.stdout.readline()
        with Profiler() as profiler:
            print(file=child.stdin, flush=True)
            child.stdout.readline()
    row = profiler.result.processes.set_index("pid").loc[child.pid]
    assert row.cpu_s == pytest.approx(0.3, abs=0.05)
    assert row.ram_peak_bytes < 50 * MIB
    assert any("if the processes were started inside" in note for note in profiler.result.notes)


def test_an_older_child_that_idles_is_not_said_to_have_done_the_work(tmp_path, fake_clock):
    code = WORK + "print(flush=True); input(); burn(0.15); print(flush=True); input()"
    with started(tmp_path, code, "1", "0") as child:
        child.stdout.readline()
        with Profiler() as profiler:
            print(file=child.stdin, flush=True)
            child.stdout.readline()
            time.sleep(60)
    assert profiler.result.summary["cpu_s"] > 0.1
    assert "The work was done" not in repr(profiler.result)


def test_the_time_of_children_too_brief_to_be_seen_is_accounted_for():
    brief = "import time\nwhile time.process_time() < 0.03: pass"
    with mock.patch.object(ChildrenSensor, "_search", return_value=[]), Profiler() as profiler:
        for _ in range(8):
            subprocess.run([sys.executable, "-S", "-c", brief], check=True)
    assert len(profiler.result.processes) == 1
    assert "children_brief" in profiler.result.note_codes


@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        (["-u", "-X", "dev", "/home/me/train.py", "--token", "x"], "python train.py"),
        (["/venv/bin/torchrun", "a.py"], "torchrun"),
        (["-um", "torch.distributed.run", "a.py"], "python -m torch.distributed.run"),
        (["-Wignore", "-mhttp.server"], "python -m http.server"),
        (["-c", "key = 'secret'"], "python -c"),
        (["-c", "from multiprocessing.spawn import spawn_main"], "python (multiprocessing.spawn)"),
        (["-", "secret"], "python"),
    ],
)
def test_a_program_is_named_without_its_arguments(arguments, program):
    assert _python_program(arguments) == program


def test_a_rank_belongs_to_neither_the_script_around_it_nor_its_workers():
    family = [
        Process(10, "bash", 1, rank=3),
        Process(11, "python a.py", 10, rank=3, is_python=True),
        Process(12, "fork of python a.py", 11, rank=3, is_python=True),
    ]
    assert {each.pid: each.rank for each in one_for_each(family, None)} == {
        10: None,
        11: 3,
        12: None,
    }
