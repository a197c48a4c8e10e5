"""How much the live chart slows distilgpt2, with Chromium on the same cores."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
from support import browser, tools
from support.lab import Lab

SET_UP = """%load_ext llmprof_magic
import time
from support.models import DISTILGPT2, pretrained, prompts
model, taken = pretrained(DISTILGPT2)[0], []
def work(calls):
    start = time.perf_counter()
    for _ in range(calls):
        model.generate(**prompts(8), min_new_tokens=50, max_new_tokens=50)
    taken.append(time.perf_counter() - start)
work(1)"""
MAGICS = {"plain": "", "plain again (the control)": "", "live": "%%llmprof\n"}
CALLS, ROUNDS = (2, 6), 4


def browser_cpu_s():
    family = psutil.Process().children(recursive=True)
    return sum(sum(p.cpu_times()[:2]) for p in family if "chrom" in p.name())


def run(notebook, source):
    page = notebook.page
    cell = "jupyterapp.shell.currentWidget.content.widgets[0].model"
    page.evaluate(f"(source) => {cell}.sharedModel.setSource(source)", source)
    time.sleep(2)  # For the card of the run before.
    before_s = browser_cpu_s()
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => 0)")
    return notebook.evaluate("taken[-1]"), browser_cpu_s() - before_s


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder)) as lab,
        browser.chromium(
            tools.program("chromium", "chromium-browser", "google-chrome")
        ) as chromium,
    ):
        notebook = lab.new(browser.new_page(chromium), "pass")
        run(notebook, SET_UP)
        run(notebook, "%%llmprof\nwork(1)")
        for calls in CALLS:
            measure(notebook, calls)


def measure(notebook, calls):
    found = {name: [] for name in MAGICS}
    for number in range(ROUNDS):
        for name in list(MAGICS)[:: -1 if number % 2 else 1]:
            found[name].append(run(notebook, f"{MAGICS[name]}work({calls})"))
    plain_s = [seconds for seconds, _ in found["plain"]]
    for name, runs in found.items():
        ratio = statistics.median(s / base for (s, _), base in zip(runs, plain_s, strict=True))
        seconds, browser_s = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {seconds:.1f} s, {ratio:.2f} times plain; browser CPU {browser_s:.2f} s")


if __name__ == "__main__":
    main()
