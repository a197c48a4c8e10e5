"""What timing lines costs a tight Python loop, and what `--deep` adds to a run of SmolLM2."""

import statistics
import tempfile
from pathlib import Path

from support.kernel import Kernel

from llmprof_magic.bench.scheduler import turns

# Brief turns are timed, so that the machine's drift hits neighbours alike.
LOOPS = {
    "adds": "total = 0\nfor i in range(6_000_000):\n    total += i",
    "allocates": "kept = []\nfor i in range(2_000_000):\n    kept.append((i, i))\ndel kept",
}
MAGICS = {"plain": "", "plain again (the control)": "", "profiled": "%%llmprof --quiet\n"}
TIMED = "start = time.perf_counter()\n{}\ntaken_s = time.perf_counter() - start"
GENERATE = """%%llmprof run {flag} --quiet
model.generate(**prompts(16), min_new_tokens={tokens}, max_new_tokens={tokens})"""
# The whole cell, less what its steps would have taken at their untraced pace.
EXTRA = (
    "run.summary['wall_s'] - run.steps.duration_s[4:].sum() - 4 * run.summary['itl_p50_s'], "
    "run.save('run.json').stat().st_size"
)


def loops(kernel):
    for name, loop in LOOPS.items():
        taken_s = {magic: [] for magic in MAGICS}
        for _, magic in turns(list(MAGICS), 40):
            kernel.ok(MAGICS[magic] + TIMED.format(loop))
            taken_s[magic].append(kernel.value("taken_s"))
        for magic in list(MAGICS)[1:]:
            pairs = zip(taken_s[magic], taken_s["plain"], strict=True)
            ratio = statistics.median(ours / plain for ours, plain in pairs)
            print(f"A loop that {name}, {magic}: {ratio:.3f} times plain")


def deep(kernel):
    kernel.ok(
        "from support.models import SMOLLM, pretrained, prompts\nmodel = pretrained(SMOLLM)[0]\n"
        "model.generate(**prompts(16), max_new_tokens=4)"
    )
    for tokens in (32, 320):
        found = []
        for flag in ("", "--deep"):
            kernel.ok(GENERATE.format(flag=flag, tokens=tokens))
            found.append(kernel.value(f"[*map(float, ({EXTRA}))]"))
        seconds, size = (ours - plain for plain, ours in zip(*found, strict=True))
        print(f"--deep at {tokens} tokens adds {seconds:.2f} s and {size / 1e6:.2f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.ok("%load_ext llmprof_magic\nimport time")
        loops(kernel)
        deep(kernel)
