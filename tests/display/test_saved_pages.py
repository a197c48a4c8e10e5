"""Pages that have no kernel behind them: the HTML export, and nbconvert's."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter, MarkdownExporter
from support.lab import CHART, SHEET
from support.models import dictated
from support.recordings import MARKUP, noisy_profile, timed_profile
from support.tools import clean_environment

from llmprof_magic import compare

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


@pytest.mark.model
def test_the_replay_steps_through_text_cache_and_curves(page, tmp_path):
    text = f" one two {MARKUP}"
    profile = dictated(text)
    page.goto(profile.save(tmp_path / "run.html").as_uri())
    replay = page.locator(".llmprof-replay")
    slider = replay.get_by_role("slider")
    slider.scroll_into_view_if_needed()
    veil = "(chart) => chart.panels.get('cache')?.parts.get('bands').data.start_s.at(-1)"
    steps = profile.steps
    for token, word in ((1, " one"), (2, " two")):
        slider.fill(str(token))
        assert replay.locator("mark").inner_text() == word
        # The prompt has three tokens, and each takes 36 KiB.
        assert f"{36 * (3 + token - 1)} KiB" in replay.inner_text()
        end_s = (steps.start_s + steps.duration_s)[token - 1]
        chart = replay.locator(CHART).element_handle()
        page.wait_for_function(f"(chart) => Math.abs(({veil})(chart) - {end_s}) < 1e-4", arg=chart)
    slider.fill(str(len(steps) - 2))
    replay.get_by_role("button", name="Play").click()
    replay.get_by_text(f"{len(steps)} of {len(steps)}").wait_for()
    assert text in replay.inner_text()
    assert (page.hosts, page.errors, page.evaluate("window.hacked")) == (set(), [], None)


def test_a_saved_comparison_is_interactive(page, tmp_path):
    both = compare(
        timed_profile([1.0, 1.1], label=MARKUP), timed_profile([2.0, 2.1], label="$$x$$")
    )
    page.goto(both.save(tmp_path / "c.html").as_uri())
    page.locator(f"{SHEET} img").wait_for(state="hidden")
    box = page.locator(SHEET).bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 48, steps=3)
    assert (
        f"{MARKUP}: 1.05 s over 2 runs" in page.locator(".bk-tooltip-content:visible").inner_text()
    )
    assert (page.hosts, page.errors, page.evaluate("window.hacked")) == (set(), [], None)
