"""How soon a profiled cell starts in a kernel, and what an empty one costs beside `%%memit`."""

import statistics
import tempfile
import time
from pathlib import Path

from support.kernel import Kernel

from llmprof_magic.bench.scheduler import turns

CELLS = {
    "plain": "pass",
    "plain again (the control)": "pass",
    "--quiet": "%%llmprof --quiet\npass",
    "with its card": "%%llmprof\npass",
    "%%memit": "%%memit\npass",
}


def first_cell_ms(folder, magic):
    """In a new kernel with a model: loading the extension, and the wait for the next body."""
    with Kernel(folder) as kernel:
        kernel.ok("import time\nfrom support.models import tiny\ntiny()")
        start = time.time()
        kernel.ok("%load_ext llmprof_magic")
        loaded = time.time()
        kernel.ok(f"{magic}began = time.time()")
        return 1000 * (loaded - start), 1000 * (kernel.value("began") - loaded)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for magic in ("", "%%llmprof\n", "%%llmprof --repeat 1\n"):
            loading, waits = zip(
                *(first_cell_ms(Path(folder), magic) for _ in range(3)), strict=True
            )
            print(
                f"First cell, {magic.strip() or 'plain'}: it starts after {max(waits):.0f} ms "
                f"at most; %load_ext took {statistics.median(loading):.0f} ms"
            )
    taken_ms = {name: [] for name in CELLS}
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.ok("%load_ext llmprof_magic\n%load_ext memory_profiler")
        for _, name in turns(list(CELLS), 41):
            kernel.ok("pass")  # So that no cell pays for what the one before left to do.
            start = time.perf_counter()
            kernel.ok(CELLS[name])
            taken_ms[name].append(1000 * (time.perf_counter() - start))
    for name, each in taken_ms.items():
        print(f"Empty cell, {name}: {statistics.median(each[1:]):.1f} ms")


if __name__ == "__main__":
    main()
