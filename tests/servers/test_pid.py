"""A process that is no child of the profiled one."""

import subprocess
import sys
import time

import psutil
import pytest
from support.loads import GIB, MIB
from support.tools import clean_environment

from llmprof_magic import OptionError, Profiler

SERVER = """
import os, sys, time
from support.loads import MIB, burn, touched
if os.fork():
    sys.exit()
print(os.getpid(), flush=True)
sys.stdin.readline()
if worker := os.fork():
    os.waitpid(worker, 0)
else:
    held = touched(150 * MIB)
    burn(0.6)
time.sleep(0.7)
"""


@pytest.mark.timing
def test_a_servers_processes_are_counted_and_may_exit(sim, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], env=clean_environment(tmp_path), **pipes
    ) as starter:
        pid = int(starter.stdout.readline())
        starter.wait()
        assert psutil.Process() not in psutil.Process(pid).parents()
        sim.process(pid, 3 * GIB)
        with Profiler(pids=pid) as profiler:
            starter.stdin.close()
            starter.stdout.read()
            time.sleep(0.5)
    profile = profiler.result
    assert 0.55 < profile.summary["cpu_s"] < 1.3
    assert 150 * MIB < profile.summary["children_ram_peak_bytes"] < 400 * MIB
    assert profile.summary["vram_process_peak_bytes"] == 3 * GIB
    assert any(f"Process {pid} ended" in note for note in profile.notes)


@pytest.mark.parametrize("pid", [2**22 + 5, -1, "server"])
def test_a_wrong_pid_is_refused(pid):
    with pytest.raises(OptionError, match=str(pid)):
        Profiler(pids=pid)
