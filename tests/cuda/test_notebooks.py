"""The magic in a real kernel and a real browser, and the GPU branch of every lesson."""

import re
import subprocess
import sys

import pytest
from support.charts import until
from support.kernel import Kernel
from support.lab import CHART, Lab
from support.lessons import LESSONS, run_lesson
from support.tools import clean_environment

from llmprof_magic import recover

SET_UP = """%load_ext llmprof_magic
import os, time, torch
from support.simulator import Simulator, CARDS
from support.simulator.work import *
gpus = Simulator()
gpus.cards = [CARDS["{}"]] * 2"""
HELD = """%%llmprof run
blocks = [hold(size * 2**30, device) for size, device in {}]
while not os.path.exists("release"):
    for block in blocks:
        queue_work(gpus, 0.1, block.device)
    torch.cuda.synchronize(block.device)
os.remove("release")"""


@pytest.mark.browser
@pytest.mark.cuda("2xT4")
def test_the_live_chart_and_the_card_show_the_cards_that_the_cell_uses(gpus, page, tmp_path):
    both, second = HELD.format([(3, "cuda:0"), (5, "cuda:1")]), HELD.format([(2, "cuda:1")])
    with Lab(tmp_path) as lab:
        notebook = lab.new(page, SET_UP.format("T4"), both, second)
        notebook.run_all()
        for cards, title in (("01", "total of 2 cards"), ("1", "GPU power")):
            until(lambda cards=cards: "".join(live_cards(page)) == cards)
            notebook.wait_for(".llmprof-live")
            until(lambda: notebook.points().get("power", 0) > 3)
            assert title in page.locator(".llmprof-live").inner_text()
            (lab.folder / "release").touch()
            until(lambda: not (lab.folder / "release").exists())
        until(lambda: page.locator(".llmprof-card").count() == 2)
        page.get_by_text("Each GPU").click()
        first, later = page.locator(".llmprof-card").all_inner_texts()
    assert re.search(r"GPU 0 \(Tesla T4\)\s+3\.10 GiB of 15\.0 GiB", first)
    assert re.search(r"GPU 1 \(Tesla T4\)\s+5\.10 GiB of 15\.0 GiB", first)
    assert re.search(r"Peak VRAM\s+7\.10 GiB", later)


GENERATING = """%%llmprof
blocks = [hold(2**30, device) for device in {}]
while not os.path.exists("release"): generate(model, 5, new=20)"""
# Where the parts of an output are, in pixels below the top of its cell.
PLACES = f"""(output) => {{
    const cell = output.closest(".jp-Cell").getBoundingClientRect();
    const box = (element) => element.getBoundingClientRect();
    const tops = [...output.querySelector(".llmprof-tiles").children].map((tile) => box(tile).top);
    const sentence = box(output.querySelector(".llmprof-headline"));
    const chart = box(output.querySelector("{CHART}"));
    return {{
        text: output.innerText,
        rows_of_tiles: new Set(tops).size,
        sentence_top: sentence.top - cell.top,
        chart_height: chart.height,
        chart_end: chart.bottom - cell.top,
        room: output.closest(".jp-WindowedPanel-outer").clientHeight,
    }};
}}"""
HINT_PX = 18  # The hint on zooming, below the labels of the time axis.


@pytest.mark.browser
@pytest.mark.cuda("2xT4")
def test_a_run_fits_a_window_of_1280_by_720_while_it_runs_and_afterwards(gpus, page, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 720})
    set_up = SET_UP.format("T4") + "\nmodel = slow_model(gpus, 0.02, 0.02)\ngenerate(model, 5);"
    cells = [GENERATING.format(["cuda:1"]), GENERATING.format(["cuda:0", "cuda:1"])]
    with Lab(tmp_path) as lab:
        notebook = lab.new(page, set_up, *cells)
        page.evaluate("jupyterapp.shell.expandLeft()")  # With less width, more would wrap.
        notebook.command("notebook:run-cell-and-select-next")

        def places(output, within):
            until(lambda: list(notebook.points(within)) == ["spans", "vram", "power", "cpu"])
            until(lambda: output.evaluate(PLACES)["chart_height"] > 300)
            return output.evaluate(PLACES)

        for number in (1, 2):
            notebook.command("notebook:run-cell-and-select-next")
            live = notebook.wait_for(".llmprof-live")
            until(lambda live=live: "TPOT" in live.inner_text())
            before = places(live, ".llmprof-live")
            (lab.folder / "release").touch()
            card = page.locator(".jp-Cell").nth(number).locator(".llmprof-card")
            card.scroll_into_view_if_needed()
            card.locator("img").first.wait_for(state="hidden")
            (lab.folder / "release").unlink()
            after = places(card, ".llmprof-card >")
            for found in (before, after):
                assert found["rows_of_tiles"] == 1, found
                assert found["chart_end"] - HINT_PX <= found["room"], found
            assert after["sentence_top"] == pytest.approx(before["sentence_top"], abs=2)


def live_cards(page):
    return re.findall(r"VRAM, GPU (\d)", "".join(page.locator(".llmprof-live").all_inner_texts()))


@pytest.mark.cuda("2xA100")
def test_a_sweep_goes_on_after_running_out_and_threads_stay_on_the_models_card(gpus, tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok(SET_UP.format("A100") + "\nmodel = slow_model(gpus, 0.02, 0.02)")
        kernel.ok(
            "%%llmprof sizes --sweep size=30,50,20 --repeat 2\n"
            "hold(size * 2**30)\ngenerate(model, 5, new=3)"
        )
        table = kernel.value(
            "sizes.table[['status', 'torch_peak_bytes']].fillna(0).values.tolist()"
        )
        kernel.ok("%%llmprof threads --threads 2 --repeat 2\ngenerate(model, 5, new=3)")
        kernel.ok("%%llmprof load --users 2 --duration 1\ngenerate(model, 5, new=3)")
        assert kernel.value("gpus.contexts()") == [1]
    assert [status for status, _ in table] == ["ok", "error", "ok"]
    assert [round(peak / 2**30) for _, peak in table[::2]] == [30, 20]


@pytest.mark.cuda("2xT4")
def test_a_crashed_run_is_recovered_with_the_card_that_it_used(gpus, tmp_path):
    script = (
        "import os, time\nfrom llmprof_magic import Profiler\n"
        "from support.simulator.work import hold\n"
        "with Profiler():\n    block = hold(2**32)\n    time.sleep(3.5)\n    os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", script], env=clean_environment(tmp_path), check=False)
    (crashed,) = recover()
    assert crashed.status == "crashed"
    assert (crashed.memory["name"], crashed.summary["torch_peak_bytes"]) == (
        "GPU 1 (Tesla T4)",
        2**32,
    )


def lessons_on(*machines):
    """Each lesson with a GPU branch runs on one machine, since it loads a real model."""
    branching = [path for path in LESSONS if "torch.cuda" in path.read_text(encoding="utf-8")]
    for number, path in enumerate(branching):
        yield pytest.param(machines[number % len(machines)], path, id=path.stem)


@pytest.mark.cuda
@pytest.mark.model
@pytest.mark.parametrize(
    ("gpus", "path"), list(lessons_on("T4", "A100", "2xT4", "2xA100")), indirect=["gpus"]
)
def test_a_lesson_runs_on_a_gpu(gpus, path, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_WORK_LIMIT", "1e6")
    outputs = run_lesson(path, tmp_path)
    assert gpus.cards[0]["name"] in outputs or "This lesson runs on the GPU" in outputs
    assert gpus.busy_s(0) > 0
