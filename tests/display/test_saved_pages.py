"""Pages that have no kernel behind them: the HTML export, and nbconvert's."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter, MarkdownExporter
from support.lab import CHART
from support.recordings import MARKUP, noisy_profile
from support.tools import clean_environment

pytestmark = pytest.mark.browser

RANGES = "(chart) => [...chart.panels.values()].map(({range}) => [range.start, range.end])"


@pytest.fixture
def saved(page, tmp_path):
    result = noisy_profile(label=MARKUP, name=MARKUP)
    page.goto(result.save(tmp_path / "run.html").as_uri())
    page.locator(f"{CHART} img").wait_for(state="hidden")
    yield result
    assert (page.hosts, page.errors) == (set(), [])


def point_in(page, panel, share):
    box = page.locator(f"[data-panel={panel}]").bounding_box()
    return box["x"] + share * box["width"], box["y"] + 0.6 * box["height"]


def test_hover_gives_the_reading_and_markup_stays_text(page, saved):
    page.mouse.move(*point_in(page, "power", 0.2), steps=3)
    tip = page.locator(".bk-tooltip-content:visible").inner_text()
    t_s, watts = map(float, re.match(r"([\d.]+) s\nGPU 0: ([\d.]+) W", tip).groups())
    assert watts == saved.samples.gpu0_power_w[round(t_s * 10)]
    assert f"in: {MARKUP} 0" in tip
    assert (page.title(), page.evaluate("window.hacked")) == (MARKUP, None)
    assert page.locator("img").count() == 1


def test_zoom_is_linked_and_a_double_click_resets_it(page, saved):
    page.mouse.move(*point_in(page, "cpu", 0.3))
    page.mouse.down()
    page.mouse.move(*point_in(page, "cpu", 0.6), steps=5)
    page.mouse.up()
    ranges = page.locator(CHART).evaluate(RANGES)
    ((start, end),) = set(map(tuple, ranges))
    assert len(ranges) == 6
    assert 3 < start < end < 14
    page.mouse.dblclick(*point_in(page, "vram", 0.5), delay=30)
    page.wait_for_function(f"({RANGES})(document.querySelector('{CHART}')).every(([s]) => !s)")
    assert page.locator(CHART).evaluate(RANGES) == [[0, saved.summary["wall_s"]]] * 6


def test_with_no_widgets_the_card_is_there_and_nbconvert_shows_its_picture(page, tmp_path):
    cells = ["%load_ext llmprof_magic", "%%llmprof\nimport time\ntime.sleep(1)"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    NotebookClient(notebook).execute(cwd=tmp_path, env=clean_environment(tmp_path))
    assert len(nbformat.writes(notebook)) < 150_000
    assert "data:image/png" in MarkdownExporter().from_notebook_node(notebook)[0]

    page.route("**/*", lambda route: route.abort())  # nbconvert's template links to CDNs.
    page.set_content(HTMLExporter().from_notebook_node(notebook)[0])
    picture = page.locator(".llmprof-card img")
    assert picture.is_visible()
    assert picture.evaluate("(image) => image.naturalWidth") > 700
