"""`load_test`, with real threads, real event loops and the real openai client."""

import asyncio
import itertools
import os
import signal
import threading
import time

import openai
import pytest
from support.models import prompts, tiny
from support.queues import simulated_capacity, slot_server

from llmprof_magic import OptionError, history, load_test, span, stream

QUICK = {"duration": 0.5, "warmup": 0, "progress": False}


def only(comparison):
    (profile,) = comparison.profiles.values()
    return profile


@pytest.fixture(scope="module")
def url():
    with slot_server(slots=4, first_s=0.04, later_s=0.015, tokens=5) as url:
        yield url


def asking(client):
    def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        return client.chat.completions.create(model="m", messages=messages, stream=True)

    return ask


def test_a_rate_starts_requests_while_all_earlier_ones_still_run():
    barrier = threading.Barrier(10, timeout=15)
    profile = only(load_test(lambda _: barrier.wait(), rates=20, **QUICK))
    assert list(profile.requests.status) == ["ok"] * 10
    assert profile.summary["in_flight_peak"] == 10


def test_users_never_wait_for_each_other_and_stop_at_the_limit_on_requests(monkeypatch):
    monkeypatch.setattr("llmprof_magic.bench.load.sender.MAX_REQUESTS", 6)
    others_done = asyncio.Event()

    async def ask(number):
        if number == 0:
            await others_done.wait()
        elif number == 5:
            others_done.set()
        await asyncio.sleep(0.001)

    profile = only(load_test(ask, prompts=range(6), users=2, **QUICK | {"duration": 60}))
    assert list(profile.requests.status) == ["ok"] * 6
    assert "run_limit" in profile.note_codes
    assert profile.summary["in_flight_peak"] == 2


def test_prompts_are_taken_in_turn_through_the_warm_up_and_all_loads():
    seen = []

    async def ask(prompt):
        seen.append(prompt)

    result = load_test(ask, prompts=["a", "b", "c"], rates=[8, 4], duration=0.5, progress=False)
    assert list(result.table.rate) == [4, 8]
    assert "".join(seen) == "abcabcab"
    assert list(result.requests.execution) == list(range(2, 8))


def test_at_the_cap_requests_wait_and_their_times_show_it():
    profile = only(load_test(lambda _: time.sleep(0.1), rates=30, max_in_flight=1, **QUICK))
    assert profile.summary["in_flight_peak"] == 1
    last = profile.requests.iloc[-1]
    assert last.latency_s - 0.1 >= last.dispatch_delay_s >= 14 * 0.1 - 0.5
    assert "at_cap" in profile.note_codes


def test_a_body_that_blocks_its_loop_cannot_hide_the_queue():
    async def ask(_):
        time.sleep(0.1)

    profile = only(load_test(ask, rates=30, **QUICK))
    assert profile.requests.latency_s.max() >= 15 * 0.1 - 0.5
    assert "fell behind" in repr(profile)


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_errors_count_against_the_limits_and_stop_nothing(error, capsys, tmp_path):
    async def ask(fails):
        if fails:
            raise error("secret")

    result = load_test(ask, prompts=[0, 0, 0, 1], rates=40, slo={"latency_s": 99}, **QUICK)
    assert (result.table.slo_met_pct.iloc[0], result.table.requests.iloc[0]) == (75, 20)
    assert result.capacity is None
    assert capsys.readouterr().err.count("secret") == 1
    assert "secret" not in result.save(tmp_path / "r.json").read_text()


def for_ever(_):
    while True:
        time.sleep(0.01)


async def async_for_ever(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("ask", [for_ever, async_for_ever])
def test_requests_that_never_end_are_given_up(ask):
    profile = only(load_test(ask, users=3, drain=0.2, slo={"latency_s": 99}, **QUICK))
    assert list(profile.requests.status) == ["timed out"] * 3
    assert (profile.summary["slo_met_pct"], profile.summary["latency_s"]) == (0, None)


def test_an_interrupt_stops_the_sending_and_keeps_the_result():
    sent = []

    def ask(number):
        sent.append(number)
        if number == 12:
            os.kill(os.getpid(), signal.SIGINT)
            for_ever(0)

    with pytest.raises(KeyboardInterrupt):
        load_test(ask, prompts=range(999), rates=[20, 30], **QUICK | {"duration": 30})
    count = len(sent)
    time.sleep(0.2)
    assert len(sent) == count < 200
    profile = only(history()[-1])
    assert profile.status == profile.requests.status[12] == "interrupted"
    assert profile.requests.status[0] == "ok"


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
def test_a_stream_that_is_returned_is_read_and_repeated_prompts_are_found(url, kind):
    ask = asking(kind(base_url=url, api_key="none"))
    for texts, codes in ((["same"], {"prefix_cached"}), (map(str, range(99)), set())):
        profile = only(load_test(ask, prompts=texts, rates=20, **QUICK))
        requests = profile.requests
        assert (
            requests[["status", "engine", "output_tokens"]].values.tolist()
            == [["ok", "openai", 5]] * 10
        )
        assert (requests.ttft_s >= 0.04 + requests.dispatch_delay_s).all()
        assert {finding.code for finding in profile.findings} & {"prefix_cached"} == codes


def test_a_pipelines_first_token_includes_what_came_before_the_model():
    model = tiny()

    def ask(_):
        with span("retrieve"):
            time.sleep(0.1)
        with span("answer"):
            model.generate(**prompts(3), max_new_tokens=2)

    profile = only(load_test(ask, rates=10, **QUICK))
    assert list(profile.requests.span) == ["answer"] * 5
    assert profile.requests.ttft_s.min() > 0.1


def test_a_request_from_a_thread_of_the_bodys_own_is_counted_once():
    def ask(_):
        thread = threading.Thread(target=lambda: list(stream([1, 2])))
        thread.start()
        thread.join()

    profile = only(load_test(ask, rates=10, **QUICK))
    assert list(profile.requests.output_tokens) == [2] * 5
    assert "requests_stray" in profile.note_codes


def test_a_search_stops_at_once_if_nothing_succeeds():
    result = load_test(lambda _: 1 / 0, slo={"latency_s": 1}, **QUICK)
    assert len(result.table) == 1
    assert "No request succeeded" in repr(result)


@pytest.mark.slow
@pytest.mark.timing
def test_with_no_limits_users_double_until_the_throughput_is_level(url):
    ask = asking(openai.AsyncOpenAI(base_url=url, api_key="none"))
    table = load_test(ask, duration=1, progress=False).table
    assert list(table.users[:4]) == [1, 2, 4, 8]
    assert table.requests_per_s.max() == pytest.approx(4 / 0.1, rel=0.15)


@pytest.mark.slow
@pytest.mark.timing
def test_the_capacity_of_a_scripted_server_is_that_of_a_simulation(url):
    ask, texts = asking(openai.AsyncOpenAI(base_url=url, api_key="none")), itertools.count()
    result = load_test(lambda: ask(str(next(texts))), slo={"ttft_s": 0.24}, duration=5)
    low, high = result.capacity_range
    assert high / 2 < low <= simulated_capacity(4, 0.1, 0.2) <= high


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fn": "ask"}, "needs a function"),
        ({"fn": lambda a, b: 0}, "one argument"),
        ({"rates": 1, "users": 1}, "not both"),
        ({"rates": []}, "no load"),
        ({"rates": [1, 0]}, "rate must be a number above 0"),
        ({"rates": 1e9}, "at most 1,000,000 requests"),
        ({"users": 1.5}, "whole number"),
        ({"users": 2000}, "max_in_flight"),
        ({"prompts": []}, "empty"),
        ({"slo": {"ttft": 1}}, "ttft_s, tpot_s or latency_s"),
        ({"slo": {"ttft_s": "1s"}}, "in seconds"),
        ({"duration": -1}, "duration"),
        ({"threads": 2}, "no option"),
    ],
)
def test_a_wrong_call_sends_nothing(options, cause):
    with pytest.raises(OptionError, match=cause):
        load_test(**{"fn": pytest.fail} | options)
