"""How much longer distilgpt2 takes under the live chart, with Chromium on the same cores.

A ratio is wall-clock time over that of the plain cell of the same round. The control is a second
plain cell, so its distance from 1 shows the noise. The CPU time of Chromium and of Jupyter's server
is far less noisy than the clock, so it is given too.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from support import browser, tools
from support.lab import Lab

from llmprof_magic.analysis.compare.statistics import ratio

SET_UP = """import os, time, psutil
from support.models import DISTILGPT2, pretrained, prompts
model = pretrained(DISTILGPT2)[0]
def page_s():
    family = psutil.Process({pid}).children(recursive=True)
    page = [each for each in family if "chrom" in each.name() or each.pid == os.getppid()]
    return sum(sum(each.cpu_times()[:2]) for each in page)
def work(calls):
    global measured
    page_before_s, start_s = page_s(), time.perf_counter()
    for _ in range(calls):
        model.generate(**prompts(8), min_new_tokens=50, max_new_tokens=50)
    measured = time.perf_counter() - start_s, page_s() - page_before_s
work(1)"""
MAGICS = {"plain": "", "live": "%%llmprof\n", "plain again (the control)": ""}
SHORT_CALLS = 2
LONG_CALLS = 6
PAGES = 6
ROUNDS_BY_CALLS = {SHORT_CALLS: 12, LONG_CALLS: 6}
SETTLE_S = 1.5  # After the page has drawn the card of the cell before.


class Run(NamedTuple):
    work_s: float
    page_cpu_s: float
    around_s: float
    """The rest of the time from Run to the cell's end, which includes making the card."""


def measure_round(notebook, number, calls, found):
    """Run each kind of cell once. Each takes each place in turn, to cancel drift."""
    names = list(MAGICS)
    for place in range(len(names)):
        name = names[(number + place) % len(names)]
        time.sleep(SETTLE_S)
        start_s = time.perf_counter()
        notebook.run(0, f"{MAGICS[name]}work({calls})")
        whole_s = time.perf_counter() - start_s
        work_s, page_cpu_s = notebook.evaluate("measured")
        if MAGICS[name]:
            notebook.wait_for(".llmprof-card [data-panel] canvas:visible")
        found.setdefault(name, []).append(Run(work_s, page_cpu_s, whole_s - work_s))


def report(title, found):
    plain_s = [run.work_s for run in found["plain"]]
    print(f"{title}, {len(plain_s)} rounds")
    for name in MAGICS:
        works_s = [run.work_s for run in found[name]]
        mean, low, high = ratio(works_s, plain_s, paired=True)
        usual = Run(*map(statistics.median, zip(*found[name], strict=True)))
        print(
            f"  {name}: {usual.work_s:.1f} s, {mean:.3f} times plain ({low:.3f} to {high:.3f}); "
            f"the page's CPU time {usual.page_cpu_s:.2f} s; around the work {usual.around_s:.2f} s",
            flush=True,
        )


def main():
    program = tools.program("chromium", "chromium-browser", "google-chrome")
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder)) as lab,
        browser.chromium(program) as chromium,
    ):
        found = {}
        for number in range(PAGES):
            for context in chromium.contexts:
                context.close()
            lab.stop_kernels()
            notebook = lab.new(browser.new_page(chromium), "pass")
            notebook.run(0, "%load_ext llmprof_magic\n" + SET_UP.format(pid=psutil.Process().pid))
            measure_round(notebook, number, SHORT_CALLS, found)
        report(f"A page's first live cell, with {SHORT_CALLS} calls of generate", found)
        for calls, rounds in ROUNDS_BY_CALLS.items():
            found = {}
            for number in range(rounds):
                measure_round(notebook, number, calls, found)
            report(f"A later cell with {calls} calls of generate", found)


if __name__ == "__main__":
    main()
