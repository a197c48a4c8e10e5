"""What a comparison says to pick, on made-up rows whose truth is known."""

import math
import pickle
import re
from dataclasses import replace

import pytest
from support.loads import GIB, MIB
from support.recordings import MARKUP, generating_profile, loaded_recording, steady, timed_profile

from llmprof_magic import Comparison, Profile, RegressionError, compare, load
from llmprof_magic.api.comparison import report_of
from llmprof_magic.api.profile import recording_of
from llmprof_magic.data.comparison import ComparisonData, Quality, Row, Tuning

UNCHANGED = Quality(True, 0.0, 100.0, 1.0)


def row(label, rate, quality=None, model="m", weights=None, **fields):
    recording = recording_of(generating_profile(steady(rate), model=model))
    recording.weights = {"cpu": weights} if weights else {}
    return Row(label, recording, quality=quality, **fields)


def of(*rows, **fields):
    return Comparison(ComparisonData(list(rows), **fields))


def starred(comparison, column):
    header, *rows = report_of(comparison).card().table_above.rows
    place = [cell.text for cell in header].index(column)
    return [
        label for label, cells in zip(comparison.profiles, rows, strict=True) if cells[place].best
    ]


def headline(comparison):
    return report_of(comparison).card().headline


def stars(comparison):
    lines = (line for line in repr(comparison).splitlines() if re.match(r"\s*\d  ", line))
    return [line.count("★") for line in lines]


def test_the_table_the_ratio_and_the_bars_name_one_winner():
    comparison = compare(timed_profile([0.3] * 3), timed_profile([1.0, 0.1, 0.1]))
    table = comparison.table
    assert list(table.run_wall_s) == pytest.approx([0.3, 0.1])
    assert table.ratio.iloc[1] == pytest.approx(1 / 3)
    assert table.ratio_low.iloc[1] <= 1 / 3 <= table.ratio_high.iloc[1]
    slow, fast = report_of(comparison).plots(100).plots[0].boxes
    assert fast.right / slow.right == pytest.approx(1 / 3)
    assert "100 ms" in fast.label


def test_only_a_value_that_is_clearly_the_best_has_a_star():
    assert stars(compare(timed_profile(steady(2)), timed_profile(steady(1)))) == [0, 1]
    assert stars(compare(timed_profile([1, 2, 3]), timed_profile([3, 1.9, 1]))) == [0, 0]
    alike = (generating_profile(steady(50), ram=910 * MIB + extra) for extra in (0, 4096))
    assert stars(compare(*alike)) == [0, 0]


def test_a_run_that_waits_three_times_as_long_is_worse_at_equal_throughput():
    slow = generating_profile(steady(100), idle_s=0.2, label="after")
    comparison = compare(generating_profile(steady(100), label="before"), slow)
    assert comparison.table.ratio["after"] == pytest.approx(1)
    assert comparison.table.verdict["after"] == "worse"
    assert comparison.best == "before"
    assert "Time per run" in repr(comparison)
    assert re.search(r"“after” takes 3\.0\d? times as long", headline(comparison))


@pytest.mark.parametrize("ruin", [Quality(False, 0.97, 53.0, 2.0), Quality(finite=False)])
def test_the_fastest_row_is_passed_over_if_it_is_damaged(ruin):
    half = row("half", 20, Quality(False, 0.001, 99.0, 1.0), code="half()")
    comparison = Comparison(
        ComparisonData([row("full", 10, UNCHANGED), half, row("int8", 28, ruin)])
    )
    assert list(comparison.table.verdict) == ["baseline", "better", "damaged"]
    assert (comparison.best, comparison.code) == ("half", "half()")
    assert re.match(r"Pick “half”.* 2\.00? times .*“int8” .* is damaged", headline(comparison))
    assert stars(comparison)[2] == 0


def test_a_row_whose_quality_could_not_be_measured_is_not_picked():
    rows = [row("full", 10, UNCHANGED), row("fast", 30, Quality(failure="it crashed."))]
    comparison = Comparison(ComparisonData(rows))
    assert comparison.best == "full"
    assert "no_quality" in comparison.note_codes


def test_a_faster_model_that_predicts_text_worse_is_not_picked():
    small = row("small", 30, Quality(True, 0.0, 100.0, 1.3), model="small")
    comparison = Comparison(ComparisonData([small, row("large", 10, UNCHANGED)]))
    assert comparison.best == "large"
    assert "predicts text worse: 1.3" in headline(comparison)


def test_set_up_is_shown_with_the_tokens_that_repay_it():
    rows = [row("eager", 10, setup_s=1.0), row("compiled", 20, setup_s=61.0)]
    comparison = Comparison(ComparisonData(rows))
    assert comparison.table.break_even_tokens["compiled"] == pytest.approx(60 / 0.05, abs=1)
    assert "repaid after 1,200 tokens" in headline(comparison)


def test_a_small_difference_between_processes_is_no_verdict():
    def verdict(factor, process):
        first = generating_profile(steady(100), process="one")
        second = generating_profile(steady(100 * factor), process=process)
        return compare(first, second).table.verdict.iloc[1]

    assert [verdict(1.1, "one"), verdict(1.1, "two")] == ["better", "inconclusive"]
    assert verdict(1.3, "two") == "better"


def test_rows_that_were_set_up_alike_are_measured_like_any_others():
    comparison = Comparison(ComparisonData([row(str(r), r, twin_key="k") for r in (10, 22)]))
    assert comparison.table.ratio_low["22"] > 2
    assert "have the same settings and still differ by 120%" in headline(comparison)


def test_outputs_are_marked_from_their_first_difference_and_all_of_it_is_saved(tmp_path):
    rows = [
        row("full", 10, UNCHANGED, outputs=["The sea is calm today"], code="a"),
        row(MARKUP, 20, Quality(False, 0.01, 90.0, 1.0), outputs=[f"The sea is cold {MARKUP}"]),
    ]
    comparison = Comparison(ComparisonData(rows, max_kl=0.005))
    assert "The sea is ▸cold" in repr(comparison)
    for name in ("c.html", "c.md"):
        text = comparison.save(tmp_path / name).read_text(encoding="utf-8")
        assert not re.search(r"(?<!\\)<img src=x", text)
    for again in load(comparison.save(tmp_path / "c.json")), pickle.loads(pickle.dumps(comparison)):
        assert repr(again) == repr(comparison)
        assert (again.best, again.code) == ("full", "a")


def test_requests_of_all_rows_have_their_labels():
    profiles = (generating_profile(steady(10, 2), label=name, ram=GIB) for name in "ab")
    assert list(compare(*profiles).requests.label) == ["a", "a", "b", "b"]


def test_the_faster_of_two_single_runs_is_picked_and_called_a_single_run():
    comparison = compare(timed_profile([0.15], label="n=3"), timed_profile([0.05], label="n=1"))
    assert (comparison.best, starred(comparison, "Time per run")) == ("n=1", ["n=1"])
    assert comparison.table.verdict["n=1"] == "better (single run)"
    assert headline(comparison).startswith("Pick “n=1”: it was faster in a single run.")


@pytest.mark.parametrize(
    ("first_s", "second_s"),
    [([1.0], [0.97]), ([0.0012], [0.0002]), ([1.0, 2.0, 3.0], [1.1])],
    ids=["by 3%", "by a millisecond", "within the other's runs"],
)
def test_a_single_run_that_leads_by_little_wins_nothing(first_s, second_s):
    comparison = compare(timed_profile(first_s), timed_profile(second_s))
    assert list(comparison.table.verdict) == ["baseline", "inconclusive"]
    assert stars(comparison) == [0, 0]


def test_a_much_faster_row_is_named_even_if_its_runs_are_too_noisy_for_a_verdict():
    slow, fast = timed_profile([0.1, 0.2], label="slow"), timed_profile([0.02, 0.08], label="fast")
    assert "“fast” reaches 50.0 ms, but the runs are too few" in headline(compare(slow, fast))


def test_a_row_that_is_faster_because_it_did_less_is_said_to_have():
    comparison = compare(generating_profile(steady(10)), timed_profile(steady(0.1), label="idle"))
    assert "“idle” also did less work than “run”: 0 output tokens" in headline(comparison)


@pytest.mark.parametrize("tuning", [None, Tuning("a"), Tuning("b")])
def test_an_exact_figure_needs_no_statistics(tuning):
    sizes = {"a": GIB, "b": GIB - MIB, "c": GIB, "d": GIB - MIB, "e": GIB + 1}
    rows = [row(label, 10, weights=size) for label, size in sizes.items()]
    comparison = of(*rows, metric="weights_bytes", tuning=tuning)
    assert list(comparison.table.verdict) == ["baseline", "better", "same", "better", "worse"]
    assert (comparison.best, starred(comparison, "Weights")) == ("b", ["b", "d"])
    assert "1.00 MiB less than the baseline's. “d” ties with it." in headline(comparison)
    assert comparison.notes == []


def test_rows_that_tie_for_the_best_share_its_stars():
    def scored(label, rate, bits, weights):
        quality = Quality(True, 0.0, 100.0, bits, reference=label[0], text="t")
        return row(label, rate, quality, model=label[0], weights=weights)

    best = scored("b1", 20, 1.0, GIB), scored("b2", 20.01, 1.001, GIB)
    comparison = of(scored("a", 10, 1.04, 2 * GIB), *best)
    for column in ("Throughput", "Weights", "Bits per byte"):
        assert starred(comparison, column) == ["b1", "b2"]


@pytest.mark.parametrize(("failures", "verdict"), [(5, "failed"), (2, "often failed")])
def test_a_row_whose_requests_fail_quickly_wins_nothing(failures, verdict):
    failing = row("failing", 100)
    for call in failing.recording.calls[:failures]:
        call.status = "error"
    comparison = of(row("working", 10), failing, metric="run_wall_s")
    assert (comparison.best, comparison.table.verdict["failing"]) == ("working", verdict)
    assert stars(comparison)[1] == 0
    with pytest.raises(RegressionError, match=f"{20 * failures}% of its requests failed"):
        comparison.check()


def test_a_load_in_which_nothing_was_served_wins_nothing_and_no_load_is_told_to_repeat():
    refused, *served = (loaded_recording(5, duration_s=2.0) for _ in range(3))
    refused.label, refused.calls = "refused", []
    refused.executions = [replace(each, status="error") for each in refused.executions]
    comparison = compare(*map(Profile, (refused, *served)))
    assert comparison.best != "refused"
    assert comparison.table.verdict["refused"] not in ("baseline", "better")
    assert "repeat" not in repr(comparison)


@pytest.mark.parametrize("broken", [Quality(finite=False), Quality(True, math.nan, 100.0)])
def test_a_first_row_that_overflows_is_not_kept_and_makes_no_other_look_bad(broken):
    twin = row("twin", 9.99, Quality(False, 0.0, 100.0, 1.0, reference="full"))
    full = row("full", 10, replace(UNCHANGED, reference="full"))
    comparison = of(row("half", 30, broken), full, twin)
    assert list(comparison.table.verdict) == ["damaged", "best eligible", "inconclusive"]
    assert comparison.best == "full"
    assert "“half” reaches 30.0 tok/s, but is damaged" in headline(comparison)


def test_a_score_against_a_reference_that_overflowed_counts_for_nothing():
    half = row("half", 10, Quality(True, finite=False, reference="half"))
    comparison = of(half, row("int8", 30, Quality(False, 0.0, 100.0, reference="half")))
    assert (list(comparison.table.verdict), comparison.best) == (["damaged", "unscored"], None)


@pytest.mark.parametrize("order", [1, -1], ids=["added later", "first"])
@pytest.mark.parametrize("keys", [("f", "q"), (None, None), (None, "q")], ids=str)
def test_a_small_model_that_was_scored_against_itself_is_not_picked(order, keys):
    full = row("full", 10, replace(UNCHANGED, reference=keys[0]), weights=GIB, code="full()")
    small = row("nf4", 30, replace(UNCHANGED, reference=keys[1]), weights=MIB, code="nf4()")
    comparison = of(*[full, small][::order])
    assert (comparison.best, comparison.table.verdict["nf4"]) == ("full", "other reference")
    assert dict(comparison.table.quality_reference) == {"full": "full", "nf4": "nf4"}
    assert "references_differ" in comparison.note_codes


def test_a_reference_that_is_not_a_row_counts_for_more_than_a_small_one_that_is():
    int8 = row("int8", 10, Quality(False, 0.001, 99.0, reference="unchanged"), weights=GIB)
    nf4 = row("nf4", 30, replace(UNCHANGED, reference="nf4"), weights=MIB)
    assert of(nf4, int8).best == "int8"


@pytest.mark.parametrize(("bits", "verdict"), [(1.0, "better"), (1.5, "other reference")])
def test_the_same_set_up_in_a_later_call_is_compared_unless_its_score_has_changed(bits, verdict):
    before = row("before", 10, replace(UNCHANGED, reference="a"), code="load()")
    after = row("after", 20, Quality(True, 0.0, 100.0, bits, reference="b"), code="load()")
    assert of(before, after).table.verdict["after"] == verdict


def test_models_that_were_scored_on_different_texts_are_not_ranked_together():
    large = row("large", 10, replace(UNCHANGED, text="hard"), model="large")
    small = row("small", 30, Quality(True, 0.0, 100.0, 0.2, text="easy"), model="small")
    comparison = of(large, small)
    assert list(comparison.table.verdict) == ["baseline", "other text"]
    assert (comparison.best, starred(comparison, "Bits per byte")) == ("large", [])
    assert "texts_differ" in comparison.note_codes
    assert not [plot for plot in report_of(comparison).plots(20).plots if "bits" in plot.title]


def test_the_picked_row_is_in_the_charts_however_far_down_it_is():
    comparison = compare(*(timed_profile([s], label=str(s)) for s in range(20, 0, -1)))
    assert report_of(comparison).plots(20).plots[0].texts[-1].text == "20  1 (picked)"


def test_a_row_that_a_search_did_not_confirm_has_no_star():
    comparison = of(row("a", 10), row("b", 20), row("c", 30), tuning=Tuning("b"))
    assert comparison.table.verdict["c"] == "unconfirmed"
    assert starred(comparison, "Throughput") == starred(comparison, "Time per run") == ["b"]


def test_the_headline_says_so_if_even_the_picked_row_often_failed():
    rows = row("a", 10), row("b", 20)
    for call in (call for each in rows for call in each.recording.calls[:4]):
        call.status = "error"
    assert headline(of(*rows)).endswith("80% of the requests of “b” failed.")


def test_a_lead_that_a_ratio_would_round_away_is_given_in_percent():
    comparison = compare(timed_profile([1.0] * 3), timed_profile([0.998] * 3))
    assert headline(comparison).endswith("0.2% less than the baseline's.")


def test_a_model_that_is_kept_without_a_score_is_not_said_to_be_as_good():
    fast = row("fast", 30, Quality(True, failure="it crashed."), model="small")
    comparison = of(fast, row("scored", 10, UNCHANGED))
    assert "“fast” and “scored” are different models with no score" in headline(comparison)


def test_a_check_warns_of_a_row_whose_quality_could_not_be_measured():
    comparison = of(row("a", 10, UNCHANGED), row("b", 20, Quality(failure="it crashed.")))
    with pytest.warns(UserWarning, match="The quality of b could not be measured"):
        comparison.check()
