"""The capacity, its range, and a capacity for each server, on simulated queues."""

import functools
import math

import numpy as np
import pytest
from support.queues import QUEUES, long_run_capacity
from support.recordings import MARKUP, loaded_recording, searched_curve, simulated_load

from llmprof_magic import Comparison, Profile, compare
from llmprof_magic.api.comparison import report_of
from llmprof_magic.data.comparison import ComparisonData, Row


def test_the_range_holds_the_long_run_capacity_of_several_kinds_of_queue():
    covered, widths = [], []
    for latencies_s, limit_s in QUEUES.values():
        truth = long_run_capacity(latencies_s, limit_s, count=10_000)
        for seed in range(4):
            generator = np.random.default_rng(seed)
            options = {"duration_s": 10, "limit_s": limit_s, "generator": generator}
            curve = searched_curve(functools.partial(simulated_load, latencies_s, **options))
            low, high = curve.capacity_range or (0, 0)
            assert curve.capacity is None or low < curve.capacity < high
            covered.append(low <= truth <= high)
            widths += [high / low] if low else []
    assert np.mean(covered) >= 0.9
    assert np.median(widths) < 2


def test_with_no_load_that_missed_the_range_has_no_upper_end():
    result = compare(*(Profile(loaded_recording(rate, latency_s=1)) for rate in (2, 5)))
    low, high = result.capacity_range
    assert (low, high) == (pytest.approx(5 / math.exp(3 / math.sqrt(50)), rel=0.05), math.inf)


def held_back(recording, count):
    for execution in recording.executions[:count]:
        execution.delay_s = 0.045
    return recording


def test_a_few_requests_that_left_late_do_not_end_the_search():
    on_time = searched_curve(lambda rate: loaded_recording(rate, slots=4, latency_s=0.3))
    curve = searched_curve(
        lambda rate: held_back(loaded_recording(rate, slots=4, latency_s=0.3), round(0.4 * rate))
    )
    assert curve.capacity == on_time.capacity > 20


def test_a_load_that_was_not_delivered_neither_passes_nor_bounds_the_capacity():
    light, heavy = (loaded_recording(rate, slots=99, latency_s=1) for rate in (5, 20))
    result = compare(Profile(light), Profile(held_back(heavy, 100)))
    assert (result.capacity, result.capacity_range[1]) == (5, math.inf)
    assert "could not deliver 20 requests/s" in repr(result)


def test_a_load_that_missed_only_through_our_own_pause_does_not_bound_the_capacity():
    light, paused = (loaded_recording(rate, slots=99, latency_s=0.3) for rate in (5, 20))
    for execution in paused.executions[:16]:
        execution.delay_s = 0.5
        execution.duration_s += 0.5
    result = compare(Profile(light), Profile(paused))
    assert list(result.table.slo_met_pct) == [100, 92]
    assert (result.capacity, result.capacity_range[1]) == (5, math.inf)


def sweep(servers, rates):
    """Each server has a number of slots. With none, it fails every request."""
    data = ComparisonData([])
    for server, slots in servers.items():
        for rate in rates:
            recording = loaded_recording(rate, slots=slots or 1, latency_s=0.3)
            for execution in () if slots else recording.executions:
                execution.status, execution.error = "error", "InternalServerError"
            data.add(Row(f"server={server}, r={rate}", recording, {"server": server, "r": rate}))
    return Comparison(data)


def test_each_server_of_a_sweep_has_a_capacity_and_a_failing_one_wins_nothing(tmp_path):
    result = sweep({"broken": 0, "small": 1, MARKUP: 8}, [2, 20])
    assert result.capacities == {"broken": None, "small": 2, MARKUP: 20}
    assert (result.capacity, result.best) == (20, f"server={MARKUP}, r=20")
    assert list(result.table.verdict[:2]) == ["failed"] * 2
    card = report_of(result).card()
    assert "server=broken: failed" in card.headline
    starred = [row[0].text for row in card.table_above.rows if row[2].best]
    assert [label.split(", ")[-1] for label in starred] == ["2/s", "20/s"]
    assert "repeat" not in repr(result)
    assert "<img src=x" not in result.save(tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("ending", "verdict"), [("interrupted", "inconclusive"), ("error", "failed")]
)
def test_an_interrupted_load_with_no_answer_has_failed_only_if_its_requests_did(ending, verdict):
    stopped = loaded_recording(20, latency_s=0.3)
    stopped.status, stopped.calls = "interrupted", []
    for execution in stopped.executions:
        execution.status = ending
    result = compare(Profile(loaded_recording(2, latency_s=0.3)), Profile(stopped))
    assert list(result.table.verdict) == ["baseline", verdict]
    assert ("failed" in repr(result)) == (verdict == "failed")


def test_servers_under_one_load_are_ranked_and_still_have_a_capacity_each():
    result = sweep({"small": 1, "large": 8}, [20])
    assert result.capacities == {"small": None, "large": 20}
    assert result.best == "server=large, r=20"


def test_servers_are_told_apart_only_by_a_load_that_one_passed_and_the_other_missed():
    assert "cannot tell" in repr(sweep({"a": 2, "b": 2}, [5, 40]))
    assert "cannot tell" not in repr(sweep({"a": 1, "b": 16}, [2, 20, 100]))


def test_a_rate_beyond_the_server_is_a_finding():
    def codes(rate):
        return {finding.code for finding in Profile(loaded_recording(rate)).findings}

    assert "overloaded" in codes(40) - codes(10)


def test_output_that_was_counted_in_chunks_is_not_called_tokens():
    recording = loaded_recording(5, latency_s=1)
    for call in recording.calls:
        call.counted_as = "chunks"
    text = repr(compare(Profile(recording), Profile(loaded_recording(10, latency_s=1))))
    assert text.count("chunks/s") == text.count("tok/s") == 1
