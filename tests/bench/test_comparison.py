import csv
import json
import pickle

import pytest
from PIL import Image
from support.loads import MIB
from support.models import prompts, tiny
from support.recordings import (
    MARKUP,
    assert_same,
    generating_profile,
    noisy_profile,
    steady,
    timed_profile,
)

from llmprof_magic import Comparison, FileError, OptionError, benchmark, compare, load
from llmprof_magic.api.comparison import compare_named, report_of
from llmprof_magic.api.profile import recording_of
from llmprof_magic.display.card import bundle_of


def generating(seed=0, prompt=5, new=4, label="run", dtype=None):
    model = tiny("llama", seed).to(dtype)
    return benchmark(
        lambda: model.generate(**prompts(prompt), max_new_tokens=new), repeat=2, label=label
    )


@pytest.fixture(scope="module")
def comparison():
    return compare(generating(label=MARKUP), generating(new=8, label="=1+1"))


def test_the_metric_is_throughput_only_where_every_row_has_tokens(comparison):
    assert comparison.metric == "output_tokens_per_s"
    assert compare(comparison, timed_profile([1.0])).metric == "run_wall_s"
    by_latency = compare(comparison, metric="latency_s")
    runs = [profile.summary["latency_s"] for profile in comparison.profiles.values()]
    assert by_latency.table.ratio.iloc[1] == pytest.approx(runs[1] / runs[0])


def test_a_peak_has_a_ratio_but_no_interval(comparison):
    table = compare(comparison, metric="ram_peak_bytes").table
    assert table.ratio.iloc[1] == pytest.approx(
        table.ram_peak_bytes.iloc[1] / table.ram_peak_bytes.iloc[0]
    )
    assert table.ratio_low.isna().all()


@pytest.mark.parametrize(
    ("first_mib", "second_mib", "verdict"),
    [
        (1000, 900, "better (single reading)"),
        (1000, 970, "inconclusive"),
        (100, 90, "inconclusive"),
    ],
)
def test_a_peak_is_better_if_it_is_5_percent_and_16_mib_lower(first_mib, second_mib, verdict):
    profiles = (generating_profile(steady(10), ram=mib * MIB) for mib in (first_mib, second_mib))
    assert compare(*profiles, metric="ram_peak_bytes").table.verdict.iloc[1] == verdict


def test_equal_labels_are_told_apart_by_what_differs_or_by_a_number():
    half, full = (timed_profile([1.0], dtype=name, device="cpu") for name in ("float16", "float32"))
    assert list(compare(half, full).profiles) == ["run (float16)", "run (float32)"]
    assert list(compare(half, half, half).profiles) == ["run", "run (2)", "run (3)"]
    assert half.label == "run"


def test_equal_labels_are_told_apart_by_the_work_or_by_the_tags():
    short, long = generating(), generating(new=6)
    assert list(compare(short, long).profiles) == ["run (4 new tokens)", "run (6 new tokens)"]
    tagged = [timed_profile([1.0]) for _ in "ab"]
    for profile, commit in zip(tagged, "ab", strict=True):
        recording_of(profile).tags = {"commit": commit, "branch": "main"}
    assert list(compare(*tagged).profiles) == ["run (commit=a)", "run (commit=b)"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["gpt2", "gpt2"], ["before", "after"]),
        (["In [3]", "run"], ["before", "after"]),
        (["after", "before"], ["before", "after"]),
        (["eager", "compiled"], ["eager", "compiled"]),
    ],
)
def test_a_name_replaces_a_label_that_says_nothing_or_would_mislead(labels, expected):
    profiles = (timed_profile([1.0], label=label) for label in labels)
    named = dict(zip(["before", "after"], profiles, strict=True))
    assert list(compare_named(list(named.items()), None, named).profiles) == expected


def test_the_rows_of_two_like_sweeps_get_the_names_of_their_sweeps():
    sweep = compare(timed_profile([1.0], label="n=1"), timed_profile([1.0], label="n=2"))
    labels = list(compare_named([("old", sweep), ("new", sweep)], None, ()).profiles)
    assert labels == ["old: n=1", "old: n=2", "new: n=1", "new: n=2"]


def test_it_says_how_rows_differ():
    def said(*profiles):
        return [n.split(":")[0] for n in compare(*profiles).notes if n.startswith("Rows differ")]

    base = generating()
    assert said(base, generating()) == []
    assert said(base, generating(new=6)) == ["Rows differ in token counts"]
    assert said(base, generating(seed=1)) == ["Rows differ in generated tokens"]
    machines = [timed_profile([1.0], gpus=[name]) for name in ("A", "B")]
    assert said(*machines) == ["Rows differ in hardware"]


@pytest.mark.parametrize(
    ("given", "cause"), [([3, 4], "not a int"), ([[1]], "unpack"), ([], "two")]
)
def test_only_results_are_compared(given, cause):
    with pytest.raises(OptionError, match=cause):
        compare(*given)


def test_it_comes_back_whole_from_json_and_from_a_pickle(comparison, tmp_path):
    path = comparison.save(tmp_path / "c.json")
    assert len(json.loads(path.read_text(), parse_constant=pytest.fail)["table"]) == 2
    for again in (load(path), pickle.loads(pickle.dumps(comparison))):
        assert isinstance(again, Comparison)
        assert again.table.equals(comparison.table)
        assert again.notes == comparison.notes
        for label, profile in comparison.profiles.items():
            assert_same(again.profiles[label], profile)
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(FileError, match="truncated"):
        load(path)


def test_labels_stay_text_in_every_file(comparison, tmp_path):
    def saved(name):
        return comparison.save(tmp_path / name).read_text(encoding="utf-8")

    assert [row[0] for row in csv.reader(saved("c.csv").splitlines())] == ["label", MARKUP, "'=1+1"]
    assert [row["label"] for row in csv.DictReader(saved("c.requests.csv").splitlines())] == [
        *[MARKUP] * 2,
        *["'=1+1"] * 2,
    ]
    assert "<img src=x" not in saved("c.html") + saved("c.svg")
    assert {event["pid"] for event in json.loads(saved("c.trace.json"))["traceEvents"]} == {1, 2}
    assert Image.open(comparison.save(tmp_path / "c.png")).width > 1000


def test_the_plot_has_bars_fronts_and_timelines(comparison):
    titles = [figure.title.text for row in comparison.plot().children for figure in row.children]
    assert "95% intervals" in titles[0]
    assert titles[1:4] == [
        "Throughput against latency",
        "Throughput against memory",
        "Output tokens",
    ]


@pytest.mark.slow
def test_the_card_of_many_long_rows_fits_its_budget():
    comparison = compare(*[noisy_profile(samples=5000, label="x" * 100)] * 60)
    assert len(json.dumps(bundle_of(report_of(comparison)))) < 150_000
