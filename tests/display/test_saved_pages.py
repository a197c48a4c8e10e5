"""Pages that have no kernel behind them: the HTML export, and nbconvert's."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter, MarkdownExporter
from support import charts
from support.lab import CHART, SHEET
from support.models import dictated, prompts, tiny
from support.programs import profile_of_code
from support.recordings import MARKUP, noisy_profile, noisy_recording, timed_profile
from support.tools import clean_environment

from llmprof_magic import Profile, Profiler, compare
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.model_info import Calibration

pytestmark = [pytest.mark.browser, pytest.mark.slow]

# The words that Bokeh has painted on a canvas since they were last asked for.
RECORD_WORDS = """{
  const paint = CanvasRenderingContext2D.prototype.fillText;
  globalThis.words = [];
  CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    words.push(text);
    paint.call(this, text, ...rest);
  };
}"""


def opened(page, result, folder):
    page.add_init_script(RECORD_WORDS)
    page.goto(result.save(folder / "run.html").as_uri())
    page.locator(f".llmprof-card {CHART} img").wait_for(state="hidden")
    return page.locator(f".llmprof-card {CHART}")


def words_painted(chart):
    charts.drawn(chart)
    return set(chart.page.evaluate("words.splice(0)"))


@pytest.fixture
def saved(page, tmp_path):
    result = noisy_profile(label=MARKUP, name=MARKUP)
    opened(page, result, tmp_path)
    yield result
    assert (page.hosts, page.errors) == (set(), [])


def test_hover_gives_the_reading_and_markup_stays_text(page, saved):
    tip = charts.tooltip(page.locator("[data-panel=power]"), 0.2)
    t_s, watts = map(float, re.match(r"([\d.]+) s\nGPU 0: ([\d.]+) W", tip).groups())
    assert watts == saved.samples.gpu0_power_w[round(t_s * 10)]
    assert f"in: {MARKUP} 0" in tip
    assert (page.title(), page.evaluate("window.hacked")) == (MARKUP, None)
    assert page.locator("img").count() == 1


@pytest.mark.usefixtures("saved")
def test_each_panel_zooms_them_all_and_a_double_click_restores_the_picture(page):
    charts.check_each_panel(page.locator(CHART))


def test_a_zoom_begins_and_ends_at_the_times_that_were_pointed_at(page, saved):
    panel = page.locator("[data-panel=cpu]")
    times_s = [float(charts.tooltip(panel, share).split()[0]) for share in (0.3, 0.6)]
    charts.drag(panel, 0.6, 0.3)
    view = "(chart) => (({start, end}) => [start, end])(chart.panels.get('ram').range)"
    assert page.locator(CHART).evaluate(view) == pytest.approx(times_s, abs=0.05)


def test_a_band_keeps_its_name_and_ticks_turn_to_milliseconds_when_zoomed(page, tmp_path):
    chart = opened(page, noisy_profile(samples=21, gpus=0, spans=2, label="step"), tmp_path)
    assert {"step 0", "step 1", "0.6 s", "2 s"} <= words_painted(chart)
    charts.drag(chart.locator("[data-panel=cpu]"), 0.15, 0.35)
    zoomed = words_painted(chart)
    assert {"step 0", "400 ms"} <= zoomed
    assert "step 1" not in zoomed


def test_a_thinned_line_says_so_and_hover_gives_a_sample_with_its_own_time(page, tmp_path):
    profile = Profile(noisy_recording(samples=9000, gpus=0))
    chart = opened(page, profile, tmp_path)
    assert any("thinned" in words for words in words_painted(chart))
    panel = chart.locator("[data-panel=cpu]")
    charts.drag(panel, 0.3, 0.31)
    load_pct, t_s = re.search(r"([\d.]+) % at ([\d.]+) s", charts.tooltip(panel, 0.5)).groups()
    assert float(load_pct) == profile.samples.cpu_pct[round(float(t_s) * 10)]


@pytest.mark.model
def test_the_page_has_the_memory_the_coloured_tokens_and_a_roofline_once_taken(page, tmp_path):
    profile = dictated(" one two")
    assert "Roofline" not in profile.save(tmp_path / "before.html").read_text(encoding="utf-8")
    recording_of(profile).calibration = Calibration("cpu", "float32", 1e10, 1e11, None)
    opened(page, profile, tmp_path)
    assert "weights" in page.locator(".llmprof-memory").inner_text()
    assert page.locator(".llmprof-tokens span[title]").all_inner_texts() == [" one", " two"]
    page.locator(SHEET).scroll_into_view_if_needed()
    page.locator(f".llmprof-explanation {SHEET} img").wait_for(state="hidden")


def test_pointing_at_a_line_lights_its_stretch_wherever_the_chart_is_zoomed(page, tmp_path):
    profile = profile_of_code("time.sleep(0.3)\ntime.sleep(0.6)\ntime.sleep(0.3)")
    chart = opened(page, profile, tmp_path)
    panel, (first_s, second_s, _) = chart.locator("[data-panel=ram]"), profile.lines.duration_s
    time_at = "(chart, x) => chart.panels.get('ram').timeAt(x)"
    for zoomed in (False, True):
        plain = charts.drawn(panel)
        page.locator("tr[data-line='2']").hover()
        box = chart.locator(".llmprof-lights div").bounding_box()
        edges_s = [chart.evaluate(time_at, box["x"] + x) for x in (0, box["width"])]
        assert edges_s == pytest.approx([first_s, first_s + second_s], abs=0.01)
        assert (charts.pixels(panel) != plain).any(axis=2).mean() > (0.4 if zoomed else 0.2)
        assert charts.alike(charts.drawn(panel), plain)
        charts.drag(panel, 0.12, 0.9)


def test_the_icicle_zooms_to_a_block_and_back(page, tmp_path):
    with Profiler(deep=True) as profiler:
        tiny("llama").generate(**prompts(3), max_new_tokens=6)
    opened(page, profiler.result, tmp_path)
    prefill, decode = page.locator(".llmprof-icicle").all()
    assert prefill.bounding_box()["y"] == decode.bounding_box()["y"]
    before, other = charts.drawn(decode), charts.drawn(prefill)
    block = decode.locator("label", has_text="self_attn")
    block.click()
    assert block.bounding_box()["width"] == pytest.approx(decode.bounding_box()["width"], abs=2)
    assert not decode.get_by_text("mlp", exact=True).is_visible()
    assert decode.get_by_text("q_proj").is_visible()
    assert charts.alike(charts.drawn(prefill), other)
    decode.locator("label").first.click()
    assert charts.alike(charts.drawn(decode), before)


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
    replay.locator(CHART).scroll_into_view_if_needed()  # A chart draws only while it is on screen.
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
        f"{MARKUP} (picked): 1.05 s over 2 runs"
        in page.locator(".bk-tooltip-content:visible").inner_text()
    )
    assert (page.hosts, page.errors, page.evaluate("window.hacked")) == (set(), [], None)
