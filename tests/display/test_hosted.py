"""Outputs that each have a frame of their own, as in Colab. See support/host."""

import json

import pytest
from support import charts
from support.host import Host
from support.lab import CHART, POINTS, SHEET
from support.models import saved_tiny

pytestmark = [pytest.mark.browser, pytest.mark.slow]

LOAD = "%load_ext llmprof_magic\nimport os, time, llmprof_magic"
HELD = """%%llmprof run
while not os.path.exists("release"):
    time.sleep(0.05)
os.remove("release")"""
LIBRARY_BYTES = 400_000


@pytest.fixture
def host(page, tmp_path, request):
    with Host(page, tmp_path, announced=getattr(request, "param", True)) as host:
        host.run(LOAD)
        yield host
    assert (page.hosts, page.errors) == (set(), [])


def interactive(host, selector):
    """Point at a chart's picture, and wait until Bokeh has drawn it instead."""
    host.find(f"{selector} img").hover()
    host.find(f"{selector} canvas")
    chart = host.find(selector)
    host.until(lambda: not chart.locator("img").is_visible())
    return chart


@pytest.mark.parametrize("host", [True, False], ids=["Colab", "unknown"], indirect=True)
def test_each_cell_has_a_live_chart_and_leaves_a_small_legible_card(host, tmp_path):
    versions = "[__import__(name).__version__ for name in ('IPython', 'ipykernel')]"
    assert host.kernel.value(versions) == ["7.34.0", "6.17.1"]
    for _ in range(2):
        host.received.clear()
        cell = host.start(HELD)
        host.find(".llmprof-live canvas")  # Bokeh's, or outside Colab perhaps the sketch.
        chart = host.find(CHART)
        first = host.until(lambda: chart.evaluate(POINTS).get("ram"))  # noqa: B023
        host.until(lambda: chart.evaluate(POINTS)["ram"] > first)  # noqa: B023
        assert charts.contrast(host.find(".llmprof-head")) > 7
        assert charts.contrast(chart) > 7
        (tmp_path / "release").touch()
        host.finish(cell)
        assert charts.contrast(host.find(".llmprof-card > div")) > 7
        assert charts.contrast(host.find(".llmprof-card img")) > 7

        large = [m for m in host.received if len(json.dumps(m["content"])) > LIBRARY_BYTES]
        (opening,) = [message["content"] for message in large]
        state, card = opening["data"]["state"], None
        for content in (message["content"] for message in host.received):
            if content.get("comm_id") == opening["comm_id"]:
                state |= content["data"].get("state", {})
            card = content if "image/png" in content.get("data", {}) else card
        assert len(json.dumps([state, card])) < 150_000


def test_a_card_and_a_comparison_fetch_the_library_only_when_pointed_at(host):
    host.run("%%llmprof a --no-live\ntime.sleep(0.5)\ntime.sleep(0.5)")
    host.find(".llmprof-card img")
    assert host.bytes_received() < LIBRARY_BYTES
    charts.check_each_panel(interactive(host, CHART))
    host.run("a")
    host.find("tr[data-line='3']").hover()
    host.find(".llmprof-lights div")
    host.run("llmprof_magic.compare(a, a)")
    assert "baseline" in host.find(".llmprof-comparison").inner_text()
    interactive(host, SHEET)
    host.find(".llmprof-comparison summary").click()
    host.find(f"details {SHEET} canvas")  # This frame has the library now.


@pytest.mark.parametrize("options", ["", "--repeat 2"])
def test_a_cell_that_clears_its_output_keeps_its_card(host, options):
    host.run(
        f"%%llmprof {options}\nfrom IPython.display import clear_output\n"
        "for _ in range(3):\n    clear_output(wait=True)\n    print('step')"
    )
    assert "Peak RAM" in host.find(".llmprof-card").inner_text()
    assert "clear_output" not in host.kernel.value("list(vars(get_ipython().display_pub))")


@pytest.mark.model
def test_a_replay_needs_neither_the_library_nor_a_kernel(host):
    host.run("from support.models import dictated\ndictated(' one two three').replay()")
    slider, picture = host.find("input[type=range]"), host.find(".llmprof-replay img")
    before = charts.pixels(picture)
    slider.fill("3")
    assert host.find("mark").inner_text() == " three"
    assert not charts.alike(charts.pixels(picture), before)
    interactive(host, CHART)


@pytest.mark.model
def test_the_workbench_gets_its_rows_and_its_chart(host, tmp_path):
    saved_tiny(tmp_path / "tiny")
    host.run("llmprof_magic.workbench('tiny', prompts='One two', max_new_tokens=3, repeat=2)")
    run = host.find("button:has-text('Run')")
    run.click()
    host.find("text=Finished 1 row.")
    host.find(f"{SHEET} canvas")
    host.until(run.is_enabled)
    assert charts.contrast(host.find(".llmprof-card table")) > 7
