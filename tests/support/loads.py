"""Loads of a known size."""

import ctypes
import mmap
import time

MIB = 2**20
GIB = 2**30


def burn(cpu_s):
    """Use this much of the calling thread's CPU time, however busy the machine is."""
    end = time.thread_time() + cpu_s
    while time.thread_time() < end:
        pass


def touched(size):
    """Resident memory that goes straight back to the system when closed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    return memory


def sleep_holding_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
