"""The live chart and the card, in JupyterLab and Chromium."""

import json
import os
import re
import signal
import sys
import time

import nbformat
import psutil
import pytest
from PIL import ImageColor
from support import charts
from support.charts import until
from support.lab import CHART, Lab
from support.recordings import MARKUP
from support.tools import with_simulated_gpus

from llmprof_magic.render.spec import plots as spec

pytestmark = pytest.mark.browser

LOAD = "%load_ext llmprof_magic\nimport os, time\nfrom llmprof_magic import span"
# The cell ends only when the test lets it, so whatever is seen before was seen mid-run.
HELD = """%%llmprof run {}
with span("waiting"):
    while not os.path.exists("release"):
        time.sleep(0.05)
os.remove("release")"""
CARD = ".llmprof-card"
RUNTIME = f"await self[Symbol.for('llmprof-magic')]?.['{CHART}']"
DOCUMENTS = f"async () => ({RUNTIME})?.Bokeh?.documents.length"
SKETCH = f".llmprof-live {CHART} > canvas"


@pytest.fixture(scope="module")
def server(tmp_path_factory, nvml_library):
    with Lab(tmp_path_factory.mktemp("lab"), with_simulated_gpus(nvml_library, 8)) as lab:
        yield lab


@pytest.fixture
def lab(server, page):
    yield server
    assert page.hosts == {server.address}
    # JupyterLab and its widget manager throw errors of their own, as when there is no kernel.
    theirs = re.compile(r"[^\n]*\n[^\n]*(/static/lab/|/jupyterlab-manager/)")
    assert [error for error in page.errors if not theirs.match(error)] == []
    page.goto("about:blank")
    server.stop_kernels()


def using(cards):
    return f"{LOAD}\nos.environ['CUDA_VISIBLE_DEVICES'] = {','.join(map(str, range(cards)))!r}"


def libraries_received(page):
    """A list that grows by the size of each message that is as large as BokehJS."""
    sizes = []

    def received(content):
        if len(content) > 400_000:
            sizes.append(len(content))

    page.on("websocket", lambda socket: socket.on("framereceived", received))
    return sizes


def finish(lab, notebook):
    (lab.folder / "release").touch()
    card = notebook.wait_for(CARD)
    card.locator("img").first.wait_for(state="hidden")
    return card


@pytest.mark.parametrize(
    ("cards", "panels"),
    [
        pytest.param(0, ["cpu", "ram"], marks=pytest.mark.slow),
        (1, ["vram", "power", "cpu", "ram"]),
    ],
)
def test_the_chart_gains_points_before_a_fresh_kernels_first_cell_ends(lab, page, cards, panels):
    notebook = lab.new(page, using(cards), HELD.format(""))
    notebook.run_all()
    first = until(lambda: notebook.points().get("ram") and notebook.points())
    until(lambda: all(notebook.points().get(key, 0) > first.get(key, 0) for key in panels))
    assert list(notebook.points()) == ["spans", *panels]
    assert page.locator(CARD).count() == 0
    assert "recover" not in page.locator(".llmprof-live").inner_text()

    card = finish(lab, notebook)
    assert ("No VRAM" in card.inner_text()) == (cards == 0)
    assert "--cpu-watts" not in card.inner_text()
    card.locator("summary", has_text="token readings").click()
    assert "For another engine" in card.inner_text()
    assert page.locator(".llmprof-live").count() == 0
    assert notebook.points(f"{CARD} >")["ram"] > first["ram"]
    assert "Peak RAM" in card.inner_text()
    assert page.evaluate("window.Bokeh") is None


@pytest.mark.slow
def test_eight_gpus_fit_600_px_in_both_themes_and_the_notebook_stays_small(lab, page):
    page.set_viewport_size({"width": 780, "height": 1300})
    notebook = lab.new(page, using(8), HELD.format(""))
    notebook.run_all()
    until(lambda: notebook.points().get("power"))
    card = finish(lab, notebook)
    assert card.bounding_box()["width"] <= 605
    for legend in card.locator(".bk-Legend:visible").all():
        box, edge = legend.bounding_box(), card.bounding_box()
        assert box["x"] + box["width"] <= edge["x"] + edge["width"] + 1
    assert card.get_by_text("GPU 7", exact=True).count() == 2

    def ink():
        title = "(chart) => chart.panels.get('ram').parts.get('title').text_color"
        return card.locator(CHART).first.evaluate(title)

    assert ink().startswith("rgba(0, 0, 0")
    notebook.use_theme("JupyterLab Dark")
    until(lambda: "255, 255, 255" in ink())
    notebook.use_theme("JupyterLab Light")

    saved = notebook.save()
    assert len(json.dumps(saved)) < 150_000
    assert "widget-view" not in json.dumps(saved.cells)


@pytest.mark.slow
@pytest.mark.model
def test_the_lane_of_phases_is_still_drawn_after_a_change_of_theme(lab, page):
    set_up = f"{using(0)}\nfrom support.models import *\nmodel = delayed(tiny(), 0.1, 0.02)"
    work = "%%llmprof --no-live\nmodel.generate(**prompts(4), min_new_tokens=9, max_new_tokens=9);"
    notebook = lab.new(page, set_up, work)
    notebook.run_all()
    lane = notebook.wait_for(f"{CARD} [data-panel=spans]")

    def is_coloured():
        pixels = charts.pixels(lane)
        return (pixels.max(axis=2) - pixels.min(axis=2) > 25).mean() > 0.1

    until(is_coloured)
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        notebook.use_theme(theme)
        until(is_coloured)


@pytest.mark.slow
def test_a_reopened_notebook_shows_the_picture_with_no_kernel_trusted_or_not(lab, page):
    notebook = lab.new(page, using(1), f"%%llmprof --label '{MARKUP}'\ntime.sleep(0.5)")
    notebook.run_all()
    notebook.wait_for(CARD)
    saved = notebook.save()
    saved.cells[0].source += "\n# Edited elsewhere, so the signature no longer holds."
    nbformat.write(saved, lab.folder / "untrusted.ipynb")
    page.goto("about:blank")
    lab.stop_kernels()

    for path, trusted in ((notebook.path, True), (lab.folder / "untrusted.ipynb", False)):
        card = lab.open(page, path, kernel=False).wait_for(CARD)
        assert card.locator(CHART).count() == 2 * trusted  # The sanitiser drops our element.
        picture, folded = card.locator("img").all()
        assert not folded.is_visible()
        card.get_by_text("More charts").click()
        assert folded.is_visible()
        assert picture.is_visible()
        assert picture.evaluate("(image) => image.naturalWidth") > 700
        assert MARKUP in card.inner_text()
        notebook.use_theme("JupyterLab Dark")
        assert charts.contrast(picture) > 7
        assert (charts.pixels(picture).mean() < 60) == trusted  # Its style sheet is dropped too.
        notebook.use_theme("JupyterLab Light")
        assert page.evaluate("window.hacked") is None


@pytest.mark.slow
def test_instant_cells_get_charts_and_cleared_outputs_free_them(lab, page):
    notebook = lab.new(page, using(0), "%%llmprof a\npass", "%%llmprof --no-live\npass", "a")
    notebook.run_all()
    until(lambda: page.locator(CARD).count() == 3)
    for card in page.locator(CARD).all():
        card.scroll_into_view_if_needed()
        card.locator("img").wait_for(state="hidden")
    assert page.locator(f"{CARD} [data-panel=ram]").count() == 3
    notebook.command("notebook:clear-all-cell-outputs")
    until(lambda: page.evaluate(DOCUMENTS) == 0)


@pytest.mark.slow
def test_each_panel_zooms_and_resets_before_and_after_another_run_on_one_library(lab, page):
    libraries = libraries_received(page)
    timed = "%%llmprof run\nwith span('waiting'): time.sleep(1)"
    notebook = lab.new(page, using(0), timed, timed, "run")
    for _ in range(2):
        notebook.command("notebook:run-cell-and-select-next")
    notebook.wait_for(CARD).locator("img").wait_for(state="hidden")
    first = page.locator(f"{CARD} {CHART}").first
    picture = charts.check_each_panel(first)
    charts.drag(first.locator("[data-panel=ram]"), 0.3, 0.6)

    notebook.run_all()
    until(lambda: page.locator(CARD).count() == 3)
    page.mouse.move(0, 0)
    until(lambda: page.locator(".bk-tooltip-content:visible").count() == 0)
    for card in page.locator(CARD).all()[:2]:
        card.scroll_into_view_if_needed()
        card.locator("img").wait_for(state="hidden")
        assert card.locator(CHART).evaluate("(chart) => chart.panels.get('ram').range.start") == 0
    assert charts.check_each_panel(first).shape == picture.shape
    assert len(libraries) == 1


@pytest.mark.slow
def test_presentation_mode_enlarges_the_card_and_its_chart(lab, page):
    notebook = lab.new(page, using(0), "%%llmprof --no-live\ntime.sleep(0.3)")
    notebook.run_all()
    card = notebook.wait_for(CARD)
    card.locator("img").wait_for(state="hidden")
    parts = [card.get_by_text("Peak RAM"), card.locator("[data-panel=cpu]")]
    heights = [len(charts.drawn(part)) for part in parts]
    notebook.command("application:toggle-presentation-mode")
    for part, height in zip(parts, heights, strict=True):
        until(lambda: len(charts.drawn(part)) > 1.1 * height)  # noqa: B023
    labels = "(chart) => chart.panels.get('cpu').parts.get('y_axis').major_label_text_font_size"
    assert card.locator(CHART).evaluate(labels) == "15px"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (lambda notebook, pid: os.kill(pid, signal.SIGKILL), "crashed"),
        (lambda notebook, pid: notebook.restart(), "interrupted"),
    ],
    ids=["killed", "restarted"],
)
def test_a_run_outlasts_its_kernel_and_the_notice_can_be_typed(lab, page, ending, status):
    cache = lab.folder / f"cache-{status}"
    setup = f"import os\nos.environ['LLMPROF_CACHE'] = {str(cache)!r}\n{using(0)}"
    notebook = lab.new(page, setup, HELD.format("--label doomed"), "")
    notebook.command("notebook:run-cell-and-select-next")
    pid = notebook.evaluate("__import__('os').getpid()")
    notebook.command("notebook:run-cell")
    until(lambda: notebook.points().get("ram", 0) > 15)
    ending(notebook, pid)
    if status == "crashed":
        page.get_by_role("button", name="Ok", exact=True).click()
        live = page.locator(".llmprof-live")
        until(lambda: re.search(r"stopped.*recover\(\)", live.inner_text(), re.S))
        saved = json.dumps(notebook.save().cells[1].outputs)
        assert ("recover()" in saved, "running" in saved, "widget" in saved) == (True, False, False)
    until(lambda: not psutil.pid_exists(pid))
    notebook.run(0)
    notice = page.get_by_text("A process ended during 1 profiled run").inner_text()
    notebook.run(2, notice.splitlines()[-1])
    card = page.locator(".jp-Cell").nth(2).locator(CARD)
    assert re.match(rf"doomed\s+{status}\s+{time.strftime('%Y-%m')}-\d\d \d\d:", card.inner_text())
    card.scroll_into_view_if_needed()
    card.locator("[data-panel=ram] canvas").first.wait_for()


@pytest.mark.slow
def test_a_card_stays_a_picture_while_a_later_cell_runs_unless_it_is_pointed_at(lab, page):
    notebook = lab.new(page, using(0), *["%%llmprof --no-live\npass"] * 2, HELD.format("--quiet"))
    page.set_viewport_size({"width": 1100, "height": 1800})
    notebook.run_all()
    until(lambda: page.locator(CARD).count() == 2 and page.evaluate(f"async () => !!({RUNTIME})"))
    time.sleep(1)
    assert page.locator(f"{CARD} [data-panel]").count() == 0
    first, second = page.locator(f"{CARD} img").all()
    first.hover()
    first.wait_for(state="hidden")
    assert second.is_visible()
    (lab.folder / "release").touch()
    second.wait_for(state="hidden")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It pins the kernel to one core.")
def test_on_busy_cores_the_live_chart_is_a_sketch_of_what_bokeh_draws_when_pointed_at(lab, page):
    setup = f"{using(1)}\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    notebook = lab.new(page, setup, HELD.format(""))
    notebook.run_all()
    sketch = notebook.wait_for(SKETCH)
    first = until(lambda: notebook.points().get("power"))
    until(lambda: notebook.points()["power"] > first)
    assert page.evaluate(DOCUMENTS) is None  # BokehJS has not even started.
    assert charts.contrast(sketch) > 7
    notebook.use_theme("JupyterLab Dark")
    until(lambda: charts.pixels(sketch).mean() < 60 and charts.contrast(sketch) > 7)
    notebook.use_theme("JupyterLab Light")
    until(lambda: charts.contrast(sketch) > 7)

    chart = page.locator(CHART)
    sketched, keys = charts.pixels(chart), list(notebook.points())
    chart.hover()
    sketch.wait_for(state="detached")
    assert list(notebook.points()) == keys
    until(lambda: abs(len(charts.pixels(chart)) - len(sketched)) < 10)
    # The curve of power is flat, and the only red one.
    until(lambda: abs(row_of(spec.RED, charts.pixels(chart)) - row_of(spec.RED, sketched)) < 8)
    page.mouse.move(0, 0)
    sketch.wait_for()
    finish(lab, notebook)


def row_of(colour, pixels):
    """The row of a picture that has the most of a colour."""
    return (abs(pixels - ImageColor.getrgb(colour)).max(axis=2) < 40).sum(axis=1).argmax()


@pytest.mark.slow
@pytest.mark.model
def test_a_real_generation_draws_its_tokens_and_phases_while_it_runs(lab, page):
    setup = (
        f"{using(0)}\nfrom support.models import DISTILGPT2, pretrained\n"
        "model, tokenizer = pretrained(DISTILGPT2)\n"
        "def released(ids, scores):\n"
        "    time.sleep(0.1)\n"
        "    return ids.new_tensor([os.path.exists('release')]).bool()"
    )
    cell = (
        "%%llmprof run\n"
        "model.generate(**tokenizer('Hi', return_tensors='pt'), max_new_tokens=900,\n"
        "               suppress_tokens=[50256], stopping_criteria=[released])\n"
        "os.remove('release')"
    )
    notebook = lab.new(page, setup, cell, "run.show_tokens()")
    notebook.run_all()
    until(lambda: notebook.points().get("tokens"))
    live = page.locator(".llmprof-live")
    until(lambda: "TPOT" in live.inner_text())
    live.locator(CHART).hover()  # A sketch's legend is only pixels.
    until(lambda: live.get_by_text("decode", exact=True).count())
    assert page.locator(CARD).count() == 0

    card = finish(lab, notebook)
    assert list(notebook.points(CARD)) == ["spans", "tokens", "cpu", "ram"]
    card.get_by_text("Phases", exact=True).click()
    assert re.search(r"TTFT.*tok/s.*TPOT.*Peak RAM.*prefill.*decode", card.inner_text(), re.S)
    assert notebook.wait_for(".llmprof-tokens").locator("span[title]").count() > 3


@pytest.mark.slow
def test_markup_in_a_label_or_a_gpus_name_stays_text_in_the_widget(lab, page):
    naming = (
        f"{using(1)}\nimport pynvml\nfrom support.simulator import Simulator\npynvml.nvmlInit()\n"
        f"Simulator().set(name={MARKUP!r})"
    )
    notebook = lab.new(page, naming, HELD.format(f"--label '{MARKUP}'"))
    notebook.run_all()
    until(lambda: notebook.points().get("power"))
    assert page.locator(".llmprof-live").inner_text().count(MARKUP) == 2
    assert finish(lab, notebook).inner_text().count(MARKUP) == 2
    assert page.evaluate("window.hacked") is None


@pytest.mark.slow
def test_a_page_that_is_reloaded_mid_run_gets_its_chart_and_its_card_and_saves_a_hint(lab, page):
    notebook = lab.new(page, using(0), HELD.format(""))
    notebook.run_all()
    until(lambda: notebook.points().get("ram"))
    notebook.save()
    page.goto("about:blank")
    notebook = lab.open(page, notebook.path)
    first = until(lambda: notebook.points().get("ram"))
    finish(lab, notebook)
    assert notebook.points(CARD)["ram"] >= first
    (output,) = notebook.save().cells[1].outputs
    assert "llmprof_result" in output.data["text/html"]


@pytest.mark.slow
def test_cards_are_interactive_again_after_a_reload_and_in_another_tab(lab, page):
    notebook = lab.new(page, using(1), "%%llmprof\nwith span('waiting'): time.sleep(0.6)")
    notebook.run_all()
    notebook.wait_for(CARD).locator("img").first.wait_for(state="hidden")
    residents = "__import__('llmprof_magic').display.widget._resident is not None"
    until(lambda: notebook.evaluate(residents))
    notebook.save()
    for forget in ("", "sessionStorage.clear()"):  # Another tab has to ask the kernel.
        page.evaluate(forget or "0")
        page.goto("about:blank")
        card = lab.open(page, notebook.path).wait_for(CARD)
        card.locator("[data-panel=power] canvas").first.wait_for()

    charts.drag(card.locator("[data-panel=power]"), 0.3, 0.6)
    for fold in card.locator(f"details:has({CHART}) > summary").all():
        fold.click()
    card.locator("[data-panel=util] canvas").first.wait_for()
    starts = "(all) => all.flatMap((c) => [...c.panels.values()].map(({range}) => range.start))"
    (start_s,) = set(card.locator(CHART).evaluate_all(starts))
    assert start_s > 0  # Folded panels zoom with the others.


@pytest.mark.slow
def test_notebook_7_shows_the_live_chart_and_the_card(page, tmp_path):
    with Lab(tmp_path, app="notebook") as lab:
        notebook = lab.new(page, LOAD, HELD.format(""))
        notebook.run_all()
        first = until(lambda: notebook.points().get("ram"))
        until(lambda: notebook.points()["ram"] > first)
        assert "Peak RAM" in finish(lab, notebook).inner_text()
        assert page.hosts == {lab.address}
