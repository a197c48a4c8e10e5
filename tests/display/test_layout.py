"""What comes first on a run's card, what is folded, and what its figures are called."""

import html
import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from support.models import delayed, profiled, prompts, tiny
from support.programs import profile_of_code
from support.recordings import (
    generating_profile,
    loaded_recording,
    noisy_profile,
    noisy_recording,
    with_tokens,
)
from support.tools import ROOT

from llmprof_magic import Profile, Profiler, compare, load, span
from llmprof_magic.analysis.deep.layers import LAYER_KEYS, OPERATOR_KEYS
from llmprof_magic.analysis.functions.tree import FUNCTION_KEYS
from llmprof_magic.analysis.run.lines import LINE_KEYS
from llmprof_magic.analysis.run.processes import PROCESS_KEYS
from llmprof_magic.api.comparison import report_of
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.inference import Counters
from llmprof_magic.data.metrics import METRICS, ROW_METRICS, heading_of, title_of
from llmprof_magic.data.recording import Event, Recording, Snapshot
from llmprof_magic.data.track import FloatArray, Track
from llmprof_magic.data.units import show
from llmprof_magic.display.card import MAX_BYTES, bundle_of
from llmprof_magic.render.backends import html as pages
from llmprof_magic.render.backends.markdown import markdown_of
from llmprof_magic.render.backends.runtime import pack
from llmprof_magic.render.charts.folding import split
from llmprof_magic.render.charts.frames import frame_of
from llmprof_magic.render.charts.timeline import Timeline
from llmprof_magic.render.spec.listing import ListedLine, Listing
from llmprof_magic.render.spec.plots import PlotGrid
from llmprof_magic.render.spec.report import Card, Fold


def generating(gpus):
    return with_tokens(noisy_recording(gpus=gpus, spans=0), calls=2, tokens=10)


def on_gpus(count=1):
    """The driver lists memory of ours on each card, which therefore counts as used."""
    recording = generating(count)
    t_s, _ = recording.readings("ram_bytes")
    ours = {f"gpu{number}_vram_process_bytes": t_s * 2**29 for number in range(count)}
    recording.tracks["ours"] = Track(0.1, t_s, ours)
    return recording


def on_the_cpu(gpus=0):
    recording = generating(gpus)
    recording.models = [replace(recording.models[0], device="cpu")]
    recording.counts_allocations = True
    return recording


def keys(grid):
    return " ".join(plot.key for plot in grid.plots)


@pytest.mark.parametrize(
    ("make", "leading", "folded"),
    [
        (on_gpus, "spans vram power cpu", "tokens util ram"),
        (on_the_cpu, "spans tokens cpu ram", ""),
        (lambda: on_the_cpu(gpus=1), "spans tokens cpu ram", "vram power util"),
        (lambda: loaded_recording(2), "waterfall in_flight tokens", ""),
    ],
    ids=["on a GPU", "with no GPU", "beside an idle GPU", "under load"],
)
def test_the_live_chart_has_the_panels_that_the_card_leads_with(make, leading, folded):
    recording = make()
    first, rest = split(report_of(Profile(recording)).plots(100))
    live = Timeline(100).update(Snapshot(recording))
    assert (keys(first), keys(rest)) == (leading, folded)
    assert [(p.key, p.height) for p in live.plots] == [(p.key, p.height) for p in first.plots]
    for part in filter(lambda part: part.rows, (first, rest)):
        assert [plot.x.visible for plot in part.plots] == [False] * (len(part.plots) - 1) + [True]


@pytest.mark.parametrize(("server_gib", "first"), [(8, "Peak RAM of --pid"), (1, "Peak RAM")])
def test_a_watched_servers_ram_comes_first_if_it_is_larger_than_the_clients(server_gib, first):
    recording = on_the_cpu()  # Its own peak is 4 GiB.
    t_s, _ = recording.readings("ram_bytes")
    recording.pids = [1234]
    held = {"children_ram_bytes": 0 * t_s + server_gib * 2**30}
    recording.tracks["children"] = Track(0.1, t_s, held)
    card = report_of(Profile(recording)).card()
    assert [tile.title for tile in card.tiles if "RAM" in tile.title] == [first]
    assert sum("RAM" in tile.title for fold in card.folds for tile in fold.tiles) == 1


def test_a_comparison_folds_its_curves_over_time_and_a_saved_chart_has_them_all():
    report = report_of(compare(Profile(on_gpus()), Profile(on_gpus())))
    grid = report.plots(100)
    leading, folded = split(grid)
    assert [plot.x.title == "seconds" for plot in leading.plots] == [False] * 3
    assert [plot.x.title for plot in folded.plots] == ["seconds"] * 5
    assert len(grid.plots) == 8
    page = bundle_of(report)[0]["text/html"]
    assert "More charts: output tokens, RAM, " in page
    assert page.count("<img") == 2


def test_a_card_with_two_charts_stays_within_its_bytes():
    data, _ = bundle_of(report_of(Profile(on_gpus(2))))
    assert data["text/html"].count("<img") == 2
    assert len(json.dumps(data)) <= MAX_BYTES


def test_folded_functions_give_way_before_the_chart_is_thinned(monkeypatch):
    report = report_of(Profile(on_the_cpu()))
    card = report.card()
    rows = [ListedLine(None, 3, f"f{n}()", n / 10, [], [], is_folded=True) for n in range(900)]
    card.folds.append(Fold("Where the time went", listing=Listing([], rows, "")))
    monkeypatch.setattr(report, "card", lambda: card)
    page = bundle_of(report)[0]["text/html"]
    assert ("f899()" in page, "f0()" in page) == (True, False)
    assert f'data-frame="{pack(frame_of(split(report.plots(400))[0]))}"' in page


@pytest.mark.usefixtures("fake_clock")
def test_the_leading_sentence_divides_the_time_or_names_the_longest_span():
    model = delayed(tiny(), 1, 1)
    generation, _ = profiled(model.generate, **prompts(4), max_new_tokens=4, min_new_tokens=4)
    with Profiler() as profiler:
        for name, seconds in (("short", 1), ("a `long` one", 3)):
            with span(name):
                time.sleep(seconds)
    assert report_of(generation).card().headline == (
        "75% of the time went to writing tokens (decode) and 25% to reading prompts (prefill)."
    )
    assert "The longest span, “a `long` one”, took 3.00 s. The run took 4.00 s" in repr(
        profiler.result
    )


@pytest.mark.usefixtures("sampling_clock")
@pytest.mark.parametrize(
    ("pause_s", "start"),
    [(0, "75% of the time went to writing tokens (decode)"), (3, "`pause` took the most time")],
)
def test_functions_lead_only_if_more_than_the_model_took_time(pause_s, start):
    model = delayed(tiny(), 0.2, 0.2)

    def ask():
        model.generate(**prompts(4), max_new_tokens=4, min_new_tokens=4)

    def ask_again():
        ask()

    def pause():
        time.sleep(pause_s)

    profile = profile_of_code("ask()\npause()\nagain()", ask=ask, pause=pause, again=ask_again)
    assert report_of(profile).card().headline.startswith(start)


def test_phases_that_overlap_are_not_added_up():
    """Two requests share the first 9 s of 20. One reads its prompt while the other writes."""
    recording = generating(0)
    for call, first_token_s in zip(recording.calls, (0.5, 8.5), strict=True):
        call.start_s, call.duration_s = 0.0, 9.0
        call.step_ends_s = FloatArray(np.linspace(first_token_s, 9, 10))
    assert report_of(Profile(recording)).card().headline == (
        "Work overlapped in these 19.9 s: reading prompts (prefill) for 8.50 s and writing tokens "
        "(decode) for 8.50 s."
    )


def test_the_time_of_tracing_is_not_called_the_users_code():
    recording = generating(0)
    recording.wall_s = 40.0
    # The first stretch lies inside a call. The second takes a quarter of the run.
    recording.events["deep"] = [Event("own work", 2, 1), Event("own work", 25, 10)]
    headline = report_of(Profile(recording)).card().headline
    assert "28% to other code, 25% to tracing with `--deep`" in headline


@pytest.mark.parametrize("name", ["gpu-profile", "server-profile", "comparison"])
def test_a_result_of_the_first_release_has_a_card(name):
    data, _ = bundle_of(report_of(load(ROOT / f"tests/released/version-1/{name}.json")))
    assert ("llmprof-headline" in data["text/html"], "<img" in data["text/html"]) == (True, True)


def test_a_crash_that_kept_no_readings_shows_no_figures():
    card = report_of(Profile(Recording("early", "", "crashed", 0.0))).card()
    assert (card.state, card.tiles, card.headline, card.folds) == ("crashed", [], "", [])


def test_a_crashed_runs_time_is_only_a_lower_bound():
    card = report_of(Profile(Recording("late", "", "crashed", 2.0))).card()
    assert card.headline == "The run took at least 2.00 s."


def test_a_finding_that_leads_is_not_repeated():
    recording = on_the_cpu()
    recording.ram_limit_bytes = recording.counters.ram_peak_bytes
    report = report_of(Profile(recording))
    assert report.card().headline.startswith("RAM peaked at 4.00 GiB")
    forms = repr(Profile(recording)), markdown_of(report).decode()
    assert [form.count("RAM peaked at") for form in forms] == [1, 1]


def test_an_estimate_of_power_gives_joules_per_token_and_says_where_the_watts_come_from():
    recording = on_the_cpu()
    recording.cpu_watts = 40.0
    for call in recording.calls:
        call.prefill, call.decode = Counters(cpu_s=1.0), Counters(cpu_s=4.0)
    card = report_of(Profile(recording)).card()
    # A call takes 5 s of one core in two, which is 100 J, and writes 10 tokens.
    (tile,) = [tile for tile in card.tiles if "energy" in tile.title]
    assert tile[:2] == ("CPU energy per token (estimate)", "≈ 10.0 J")
    (phases,) = [fold.table for fold in card.folds if fold.title == "Phases"]
    column = [cell.text for cell in phases.rows[0]].index("CPU energy (estimate)")
    assert [row[column].text for row in phases.rows[1:]] == ["≈ 40.0 J", "≈ 160 J"]
    assert re.search("40 W .*`--cpu-watts`.*TDP", " ".join(card.notes_below))


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("Free `a` (1 GiB) or `b[0] < 1`.", ["a", "b[0] < 1"]),
        ("Pick “my `best` run”, and call `f()`.", ["f()"]),
        ("A lone ` stays, as does a`b`c.", []),
        ("`<img src=x onerror=f()>`", ["<img src=x onerror=f()>"]),
    ],
)
def test_only_our_own_backticks_mark_code(sentence, code):
    page = str(pages.card(Card("run", headline=sentence), PlotGrid([])))
    assert [html.unescape(each) for each in re.findall("<code[^>]*>(.*?)</code>", page)] == code
    assert page.count("`") == sentence.count("`") - 2 * len(code)
    assert "<img" not in page


def test_a_backtick_in_a_rows_label_does_not_open_code_in_its_advice():
    recording = on_the_cpu()
    recording.label = "a `b` c"
    recording.ram_limit_bytes = recording.counters.ram_peak_bytes
    findings = report_of(compare(Profile(recording), Profile(on_the_cpu()))).card().findings
    assert "“a `b` c”: RAM peaked" in pages.card(Card("run", findings=findings), PlotGrid([]))


def test_a_figure_that_rounds_up_to_the_next_unit_is_shown_in_it():
    shown = [show("_s", 0.9994), show("_s", 0.9996), show("_bytes", 2**30 - 1)]
    assert shown == ["999 ms", "1.00 s", "1.00 GiB"]


def test_no_two_metrics_share_a_name():
    titles = [heading_of(key) for key in METRICS | ROW_METRICS]
    assert len(set(titles)) == len(titles)


def test_no_caption_is_a_raw_key():
    with Profiler() as profiler, span("all"):
        tiny().generate(**prompts(4), max_new_tokens=3)
    repeated = generating_profile([10, 11, 12])
    results = [profiler.result, noisy_profile(gpus=2), repeated, compare(repeated, repeated)]
    results.append(Profile(loaded_recording(2, latency_s=1.0)))
    captions = [*map(title_of, (*LINE_KEYS, *FUNCTION_KEYS, *PROCESS_KEYS))]
    captions += map(title_of, (*LAYER_KEYS, *OPERATOR_KEYS))
    captions += map(title_of, recording_of(profiler.result).environment)
    for report in map(report_of, results):
        card = report.card()
        tiles = [*card.tiles, *(tile for fold in card.folds for tile in fold.tiles)]
        captions += [text for tile in tiles for text in tile]
        captions += [plot.title for plot in report.plots(20).plots]
        tables = [part for title, part in report.sections().items() if "oken" not in title]
        page = "".join([pages.card(card, PlotGrid([])), *tables])
        captions += re.findall("<(?:th|summary) [^>]*>([^<]+)", page)
    assert {"First token (TTFT)", "Mean GPU power", "Dispatch delay"} <= set(captions)
    assert [caption for caption in captions if "_" in caption] == []
