"""What the call tree costs in a kernel, beside pyinstrument, and how right its shares are."""

import statistics
import tempfile
from pathlib import Path

from support.kernel import Kernel

from llmprof_magic.bench.scheduler import turns

ROUNDS = 30
OUTSIDE = 9  # Of 30 values, the tenth from each end bound the median with 95% confidence.
SET_UP = """
%load_ext llmprof_magic
import time, pyinstrument
from support.models import DISTILGPT2, pretrained, prompts
from support.pipelines import retrieval_chain
chain, model = retrieval_chain(200), pretrained(DISTILGPT2)[0]

def spin(seconds):
    start = time.perf_counter()
    while time.perf_counter() < start + seconds:
        pass
    spun.append(time.perf_counter() - start)

def nap(seconds):
    time.sleep(seconds)

def threads_s():
    "The CPU time of the profiler's threads, by the system's own account."
    from pathlib import Path
    import threading
    ours = [t.native_id for t in threading.enumerate() if t.name.startswith("llmprof")]
    files = [Path(f"/proc/self/task/{each}/schedstat") for each in ours]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9
"""
WORK = {
    "LangChain": "chain.invoke('Where is lighthouse 7?')",
    "generate": "model.generate(**prompts(16), min_new_tokens=100, max_new_tokens=100)",
}
TIMED = """start, before_s = time.perf_counter(), threads_s()
{}
taken_s, ours_s = time.perf_counter() - start, threads_s() - before_s"""
CELLS = {
    "plain": "{}",
    "plain again (the control)": "{}",
    "llmprof-magic": "%%llmprof --quiet\n{}",
    "llmprof-magic, --no-functions": "%%llmprof --quiet --no-functions\n{}",
    "pyinstrument": "peer = pyinstrument.Profiler()\npeer.start()\n{}\npeer.stop();",
}
PLANTED = "%%llmprof run --quiet\nfor _ in range({}):\n    spin({})\n    nap({})"


def cost(kernel, work):
    found = {name: [] for name in CELLS}
    kernel.ok(WORK[work])
    for _, name in turns(list(CELLS), ROUNDS):
        kernel.ok(CELLS[name].format(TIMED.format(WORK[work])))
        found[name].append(kernel.value("taken_s, ours_s"))
    plain = [taken_s for taken_s, _ in found.pop("plain")]
    print(f"{work} takes {statistics.median(plain):.1f} s")
    for name, each in found.items():
        ratios = [taken_s / plain_s for (taken_s, _), plain_s in zip(each, plain, strict=True)]
        low, *_, high = sorted(ratios)[OUTSIDE:-OUTSIDE]
        median = statistics.median(ratios)
        share = statistics.median(ours_s / taken_s for taken_s, ours_s in each)
        threads = f"; our threads take {share:.2%} of a core" * bool(share)
        print(f"  {name}: {median:.3f} times plain ({low:.3f} to {high:.3f}){threads}")


def accuracy(kernel):
    for turn_s in (3, 1, 0.2, 0.02, 0.004, 0.0004):
        errors, shares = [], []
        for _ in range(6):
            kernel.ok("spun = []")
            kernel.ok(PLANTED.format(round(3 / turn_s), 0.75 * turn_s, 0.25 * turn_s))
            seen = "run.functions.set_index('function').duration_s['spin']"
            figures = f"{seen} - sum(spun), run.summary['overhead_cpu_s'], run.summary['wall_s']"
            error_s, ours_s, wall_s = kernel.value(f"[*map(float, ({figures}))]")
            errors.append(100 * error_s / wall_s)
            shares.append(ours_s / wall_s)
        print(
            f"75% pure Python in turns of {turn_s} s: off by {min(errors):+.1f} to "
            f"{max(errors):+.1f} points, at {statistics.median(shares):.1%} of a core"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.ok(SET_UP)
        for work in WORK:
            cost(kernel, work)
        accuracy(kernel)
