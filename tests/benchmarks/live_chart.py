"""How much the live chart slows distilgpt2, with Chromium on the same cores.

A shared machine's speed drifts by more than the effect. So each run is also held against its own
steady pace, the rolling median of its steps: that leaves out the drift and keeps the stalls.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from scipy.ndimage import median_filter
from support import browser, tools
from support.lab import Lab

SET_UP = """%load_ext llmprof_magic
import time, psutil
from support.models import DISTILGPT2, pretrained, prompts
model, browser = pretrained(DISTILGPT2)[0], [psutil.Process(pid) for pid in {}]
def browser_s():
    return sum(sum(each.cpu_times()[:2]) for each in browser if each.is_running())
def stamp(ids, scores):
    stamps.append(time.perf_counter())
    return ids.new_zeros(1, dtype=bool)
def work(calls):
    global stamps, spent_s
    spent_s, stamps = -browser_s(), [time.perf_counter()]
    for _ in range(calls):
        model.generate(
            **prompts(8), min_new_tokens=50, max_new_tokens=50, stopping_criteria=[stamp]
        )
    spent_s += browser_s()
work(1)"""
MAGICS = {"plain": "", "plain again (the control)": "", "live": "%%llmprof\n"}
ROUNDS_BY_CALLS = {2: 8, 8: 4}
STEADY_OVER_STEPS = 61


class Run(NamedTuple):
    wall_s: float
    over_steady: float
    browser_s: float


def run(notebook, source):
    page = notebook.page
    cell = "jupyterapp.shell.currentWidget.content.widgets[0].model"
    page.evaluate(f"(source) => {cell}.sharedModel.setSource(source)", source)
    time.sleep(2)  # For the card of the run before.
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => 0)")
    steps_s = np.diff(notebook.evaluate("stamps"))
    steady_s = median_filter(steps_s, STEADY_OVER_STEPS).sum()
    return Run(steps_s.sum(), steps_s.sum() / steady_s, notebook.evaluate("spent_s"))


def report(name, runs, plain):
    ours, base = (Run(*map(statistics.median, zip(*each, strict=True))) for each in (runs, plain))
    print(
        f"{name}: {ours.wall_s:.1f} s, {ours.wall_s / base.wall_s:.2f} times plain by the clock, "
        f"{ours.over_steady / base.over_steady:.3f} without drift; "
        f"browser CPU {ours.browser_s:.2f} s"
    )


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder)) as lab,
        browser.chromium(
            tools.program("chromium", "chromium-browser", "google-chrome")
        ) as chromium,
    ):
        notebook = lab.new(browser.new_page(chromium), "pass")
        family = psutil.Process().children(recursive=True)
        run(notebook, SET_UP.format([each.pid for each in family if "chrom" in each.name()]))
        first = run(notebook, "%%llmprof\nwork(2)")
        for calls, rounds in ROUNDS_BY_CALLS.items():
            found = {name: [] for name in MAGICS}
            for number in range(rounds):
                for name in list(MAGICS)[:: -1 if number % 2 else 1]:
                    found[name].append(run(notebook, f"{MAGICS[name]}work({calls})"))
            if calls == 2:
                found["live, a page's first"] = [first]
            for name, runs in found.items():
                report(name, runs, found["plain"])


if __name__ == "__main__":
    main()
