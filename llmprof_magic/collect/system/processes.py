"""Reading facts about a process: whether it lives, its memory, and whether it is one of ours."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Container

import psutil

from llmprof_magic.collect.system import procfs

CPU_TICK_S = 0.01
"""The CPU times of other processes advance in steps of this size."""
_MARK_AND_LEVEL = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB")
_by_pid = functools.lru_cache(maxsize=1)(psutil.Process)


def this_process() -> psutil.Process:
    return _by_pid(os.getpid())


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return psutil.pid_exists(pid)


def parse_ram(status: bytes) -> tuple[int, int]:
    """Return the RSS and its high-water mark from the text of /proc/self/status."""
    if not (found := _MARK_AND_LEVEL.search(status)):
        raise ValueError("the process's status has no RSS")
    return 1024 * int(found[2]), 1024 * int(found[1])


def ram_of(process: psutil.Process) -> tuple[int, int]:
    """Return a process's RSS and its high-water mark. Only Linux has a mark; elsewhere it is 0."""
    with contextlib.suppress(ValueError):
        return parse_ram(procfs.read_text(f"proc/{process.pid}/status").encode())
    return process.memory_info().rss, 0


def core_wait_s() -> float:
    """Return how long this thread has waited for a core, or 0 if the system does not tell."""
    fields = procfs.read_text("proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def process_tree_test(roots: Container[int]) -> Callable[[int], bool]:
    """Return a function that tells whether a process is one of these, or descends from one."""

    @functools.cache
    def is_ours(pid: int) -> bool:
        try:
            return pid in roots or any(up.pid in roots for up in psutil.Process(pid).parents())
        except (psutil.Error, ValueError, OverflowError):
            return False

    return is_ours
