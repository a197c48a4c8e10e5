"""The figures of a load, on a simulated queue whose truth is known."""

import pickle
import time

import numpy as np
import pytest
from support.models import delayed, prompts, tiny
from support.queues import waits_s
from support.recordings import MARKUP, assert_same, loaded_recording

from llmprof_magic import Comparison, Profile, Profiler, compare, load
from llmprof_magic.api.comparison import report_of
from llmprof_magic.bench.load.plan import LoadOptions, LoadPlan


def sweep(*rates, **options):
    return compare(*(Profile(loaded_recording(rate, **options)) for rate in rates))


def test_arrivals_are_seeded_and_their_gaps_are_exponential():
    plan = LoadPlan(LoadOptions(rate=200), 20)
    gaps_s = np.diff(plan.arrivals_s())
    assert plan.arrivals_s() == plan.arrivals_s()
    assert len(gaps_s) == 200 * 20 - 1
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.005, 0.005), rel=0.05)


def test_times_run_from_the_scheduled_start_and_rates_over_the_whole_load():
    recording = loaded_recording(15, late_s=0.2, ttft_s=0.3)
    recording.price_per_hour = 3.6
    profile = Profile(recording)
    requests, summary = profile.requests, profile.summary
    ttft_s = 0.2 + waits_s(requests.start_s, 2, 0.1) + 0.04
    assert list(requests.ttft_s) == pytest.approx(ttft_s)
    assert list(requests.latency_s) == pytest.approx(ttft_s + 0.06)
    assert list(requests.dispatch_delay_s) == [0.2] * 150
    tails = [summary[key] for key in ("ttft_s", "ttft_p95_s", "ttft_p99_s")]
    assert tails == pytest.approx(np.percentile(ttft_s, [50, 95, 99]))
    assert summary["tpot_p95_s"] == pytest.approx(0.015)
    met = (ttft_s <= 0.3).sum()
    assert 0 < met < 150
    assert summary["slo_met_pct"] == pytest.approx(100 * met / 150)
    assert summary["goodput_per_s"] == pytest.approx(met / recording.wall_s)
    assert summary["output_tokens_per_s"] == pytest.approx(750 / recording.wall_s)
    assert summary["cost_per_million_tokens"] == pytest.approx(1e3 * recording.wall_s / 750)
    assert "fell_behind" in profile.note_codes
    assert "fell_behind" not in Profile(loaded_recording(15, late_s=0.002)).note_codes


def test_the_card_leads_with_the_tails_that_have_enough_requests():
    def first_tile(rate):
        title, _, detail = report_of(Profile(loaded_recording(rate))).card().tiles[0]
        return title, [word for word in detail.split() if word.startswith("p")]

    assert first_tile(10) == ("TTFT, p95", ["p50", "p99"])
    assert first_tile(2) == ("TTFT, p95", ["p50"])
    assert first_tile(1)[0] == "First token (TTFT)"


def test_the_interval_holds_the_true_share_although_neighbours_miss_together():
    arrivals_s = np.random.default_rng(1).exponential(1 / 14, 200_000).cumsum()
    truth = 100 * (waits_s(arrivals_s, 2, 0.1) + 0.1 <= 0.25).mean()
    loads = (loaded_recording(14, duration_s=30, seed=n, latency_s=0.25) for n in range(60))
    summaries = [Profile(each).summary for each in loads]
    assert sum(s["slo_met_low_pct"] <= truth <= s["slo_met_high_pct"] for s in summaries) >= 54


def test_errors_and_timeouts_count_against_the_limits_and_an_interrupt_does_not():
    recording = loaded_recording(10, slots=99, latency_s=1)
    for execution, status in zip(
        recording.executions,
        ["error"] * 8 + ["timed out"] * 10 + ["interrupted"] * 10,
        strict=False,
    ):
        execution.status = status
    profile = Profile(recording)
    assert profile.summary["slo_met_pct"] == pytest.approx(100 * 72 / 90)
    assert profile.summary["failed_pct"] == pytest.approx(100 * 18 / 90)
    assert profile.summary["latency_s"] == pytest.approx(0.1)
    assert profile.summary["latency_p95_s"] is None
    assert profile.requests.status.value_counts()["ok"] == 72
    assert {"requests_failed", "timed_out"} <= set(profile.note_codes)


def test_a_limit_on_what_was_not_measured_is_not_judged():
    recording = loaded_recording(5, ttft_s=1)
    recording.calls = []
    profile = Profile(recording)
    assert profile.summary["slo_met_pct"] is profile.summary["output_tokens"] is None
    assert "no_slo_met_pct" in profile.note_codes
    assert list(profile.requests.engine) == ["body"] * 50


def test_limits_apply_to_a_plain_profile_too(fake_clock):
    quick, slow = delayed(tiny(), 0.1, 0.1), delayed(tiny(), 0.1, 0.3)
    with Profiler(slo={"tpot_s": 0.2}) as profiler:
        for model in (quick, quick, quick, slow):
            model.generate(**prompts(3), max_new_tokens=2)
            time.sleep(5)
    assert profiler.result.summary["slo_met_pct"] == 75
    assert profiler.result.summary["goodput_per_s"] == pytest.approx(3 / 1.0)


@pytest.mark.parametrize(
    ("rates", "slo", "capacity", "sentence"),
    [
        ((40, 5, 10), {"latency_s": 0.3}, 10, "The capacity is at least 10 requests/s: "),
        ((2, 5), {"latency_s": 0.3}, 5, "at least 5 requests/s, the highest load checked"),
        ((30, 40), {"latency_s": 0.3}, None, "No load was shown to keep 95%"),
        ((5, 10, 40), {}, None, "beyond 10 requests/s, latency grows"),
    ],
)
def test_one_sentence_gives_the_capacity(rates, slo, capacity, sentence):
    comparison = sweep(*rates, **slo)
    assert comparison.capacity == capacity
    assert sentence in report_of(comparison).card().headline


def test_a_capacity_at_which_the_queue_still_grows_is_doubted():
    assert "queue_growing" in sweep(10, 24, latency_s=5).note_codes
    assert "queue_growing" not in sweep(10, 12, latency_s=5).note_codes


def test_a_share_just_short_of_the_target_reads_so_in_the_sentence_and_the_table():
    recording = loaded_recording(25, slots=99, latency_s=1)
    for execution in recording.executions[:13]:  # That leaves 94.8%.
        execution.status = "error"
    text = repr(compare(Profile(loaded_recording(5, latency_s=1)), Profile(recording)))
    assert "at 25 requests/s, 94% met the limits" in text
    assert " 94% (" in text


def test_the_duration_that_a_note_advises_is_long_enough():
    short = sweep(5, 10, duration_s=2, late_s=0.005, slots=99, latency_s=1)
    assert "a duration of 5 s" in short.notes[short.note_codes.index("loads_short")]
    longer = sweep(5, 10, duration_s=5, late_s=0.005, slots=99, latency_s=1)
    assert "loads_short" not in longer.note_codes


def test_rows_at_one_load_are_an_ordinary_comparison():
    comparison = sweep(10, 10, latency_s=0.3)
    assert comparison.capacity is None
    assert "Within the limits" in repr(comparison)


def test_the_curve_has_its_limit_its_knee_and_the_cost_at_each_load():
    recordings = [loaded_recording(rate, latency_s=0.3) for rate in (2, 10, 40)]
    for recording in recordings:
        recording.price_per_hour = 1
    latency, _, cost = report_of(compare(*map(Profile, recordings))).plots(100).plots
    assert [text.text for text in latency.texts] == ["limit", "capacity", "knee"]
    assert (latency.boxes[0].bottom, latency.y.title) == (pytest.approx(300), "ms")
    assert cost.points[0].y == pytest.approx(5 * cost.points[1].y, rel=0.02)


def test_the_timeline_has_the_requests_in_flight_and_a_waterfall_of_some():
    recording = loaded_recording(50, slots=99, late_s=0.1)
    waterfall, in_flight, *_ = report_of(Profile(recording)).plots(500).plots
    assert [line.ys.mean() for line in in_flight.lines] == pytest.approx([5, 5], rel=0.03)
    assert list(waterfall.swatches) == ["waiting", "queue and prefill", "decode"]
    assert [box.right - box.left for box in waterfall.boxes[:3]] == pytest.approx([0.1, 0.04, 0.06])
    assert 20 <= len(waterfall.boxes) / 3 <= 40


def test_a_load_and_a_curve_come_back_whole_and_save_in_every_format(tmp_path):
    profile = Profile(loaded_recording(10, latency_s=0.3))
    profile.label = MARKUP
    curve = compare(profile, Profile(loaded_recording(30, latency_s=0.3)))
    for result in (profile, curve):
        for again in load(result.save(tmp_path / "r.json")), pickle.loads(pickle.dumps(result)):
            assert repr(again) == repr(result)
            if isinstance(result, Comparison):
                assert again.capacity == 10
            else:
                assert_same(again, result)
        for name in ("r.html", "r.svg", "r.md", "r.requests.csv", "r.trace.json"):
            text = result.save(tmp_path / name).read_text(encoding="utf-8")
            assert name[2:] not in ("html", "svg") or "<img src=x" not in text
