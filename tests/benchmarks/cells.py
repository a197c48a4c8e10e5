"""What an empty profiled cell costs on a real kernel, beside a plain one and `%%memit`."""

import statistics
import tempfile
import time
from pathlib import Path

from support.kernel import Kernel

CELLS = {
    "plain": "pass",
    "plain again (the control)": "pass",
    "--quiet": "%%llmprof --quiet\npass",
    "with its card": "%%llmprof\npass",
    "%%memit": "%%memit\npass",
}


def main():
    taken_ms = {name: [] for name in CELLS}
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.ok("%load_ext llmprof_magic\n%load_ext memory_profiler")
        for number in range(41):
            for name in list(CELLS)[:: -1 if number % 2 else 1]:
                kernel.ok("pass")  # So that no cell pays for what the one before left to do.
                start = time.perf_counter()
                kernel.ok(CELLS[name])
                taken_ms[name].append(1000 * (time.perf_counter() - start))
    for name, each in taken_ms.items():
        print(f"Empty cell, {name}: {statistics.median(each[1:]):.1f} ms")


if __name__ == "__main__":
    main()
