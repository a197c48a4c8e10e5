"""Every request that was due has one outcome, and a success needs evidence."""

import _thread
import asyncio
import concurrent.futures
import contextlib
import queue
import threading
import time
import urllib.request

import httpx2
import ollama
import openai
import pytest
import requests
from support.scripted import BREAK, NO_DONE, chunk

from llmprof_magic import history, load, load_test, stream
from llmprof_magic.analysis.load.accounts import OUTCOMES, outcome_key
from llmprof_magic.bench.load import loops

CHAT = {"model": "m", "messages": []}
ANSWER = [chunk("a"), 0.01, chunk("b"), chunk(finish="stop")]
FOUR = {"rates": 40, "duration": 0.1, "warmup": 0, "progress": False, "slo": {"latency_s": 60}}


def accounts(result):
    """The outcomes that occurred, after a check that they add up to the executions."""
    (profile,) = result.profiles.values()
    counts = {outcome: profile.summary[outcome_key(outcome)] for outcome in OUTCOMES}
    assert sum(counts.values()) == profile.requests.execution.nunique()
    return {outcome: count for outcome, count in counts.items() if count}


@pytest.fixture
def server(stand_in, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stand_in.answers[:] = [ANSWER]
    return stand_in


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def opened(client):
    return client.chat.completions.create(**CHAT, stream=True)


def swallowing(client):
    with contextlib.suppress(Exception):
        list(opened(client))


def until_the_end(client):
    for each in opened(client):
        if each.choices[0].finish_reason:
            break


def in_a_pool(client):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(opened, client)


def first_chunk_only(client):
    with opened(client) as chunks:
        next(chunks)


def bytes_never_read(client):
    with client.chat.completions.with_streaming_response.create(**CHAT, stream=True):
        pass


def read_and_returned(client):
    reply = requests.post(url_of(client), "a", stream=True)
    list(reply.iter_lines())
    return reply


def bytes_read_and_returned(client):
    with client.chat.completions.with_streaming_response.create(**CHAT, stream=True) as reply:
        list(reply.iter_lines())
        return reply


def giving_up(client):
    with contextlib.suppress(requests.RequestException):
        requests.post(url_of(client), "a")


def dropping(make):
    """A body that returns nothing, as a cell does."""
    return lambda client: [make(client)].clear()


def helper(client):
    return client.chat.completions.stream(**CHAT)


def url_of(client):
    return str(client.base_url)


BODIES = {
    "a helper that is returned": (helper, ANSWER, "served"),
    "a future of a stream": (in_a_pool, ANSWER, "served"),
    "a stream left at its last chunk": (until_the_end, ANSWER, "served"),
    "a raw stream of httpx": (
        lambda c: httpx2.stream("POST", url_of(c), json={}),
        ANSWER,
        "served",
    ),
    "a reply that is read and returned": (read_and_returned, ANSWER, "served"),
    "bytes that are read and returned": (bytes_read_and_returned, ANSWER, "served"),
    "a stream of requests that is never read": (
        lambda client: requests.post(url_of(client), "a", stream=True).close(),
        ANSWER,
        "unfinished",
    ),
    "a reply of requests that breaks off": (giving_up, [chunk("a"), BREAK], "failed"),
    "a server that hangs up": (giving_up, BREAK, "failed"),
    "a stream that is never read": (dropping(opened), ANSWER, "unfinished"),
    "only the first chunk": (first_chunk_only, ANSWER, "unfinished"),
    "bytes that are never read": (bytes_never_read, ANSWER, "unfinished"),
    "a response in the background": (
        lambda client: client.responses.create(model="m", input="a", background=True),
        {"object": "response", "status": "queued", "output": []},
        "unfinished",
    ),
    "a helper that is dropped": (dropping(helper), ANSWER, "never sent"),
    "a generator that is dropped": (dropping(lambda _: stream(x for x in "a")), 200, "never sent"),
    "a stream of ollama that is dropped": (
        dropping(lambda client: ollama.Client(url_of(client)).chat("m", [], stream=True)),
        200,
        "never sent",
    ),
    "a refusal that is swallowed": (swallowing, 429, "failed"),
    "a broken stream that is swallowed": (swallowing, [chunk("a"), BREAK], "failed"),
    "a stream that stops short": (opened, [chunk("a"), NO_DONE], "failed"),
    "a filtered answer": (opened, [chunk("a", finish="content_filter")], "failed"),
    "a refusal of requests": (dropping(lambda c: requests.post(url_of(c), "a")), 503, "failed"),
    "a refusal of httpx": (lambda c: httpx2.post(url_of(c), json={}), 429, "failed"),
    "a reply of urllib": (lambda c: urllib.request.urlopen(url_of(c), b"a"), ANSWER, "served"),
}


@pytest.mark.parametrize(("body", "answer", "outcome"), BODIES.values(), ids=BODIES)
def test_only_a_whole_answer_is_served(server, client, body, answer, outcome, tmp_path):
    server.answers[:] = [answer]
    result = load(load_test(lambda: body(client), **FOUR).save(tmp_path / "load.json"))
    assert accounts(result) == {outcome: 4}
    assert len(server.requests) == (0 if outcome == "never sent" else 4)
    assert result.capacity == (40 if outcome == "served" else None)
    if outcome != "served":
        assert "so the capacity is unknown. 4 of 4 requests" in repr(result)


def test_a_refusal_that_the_body_retries_is_only_a_longer_wait(server):
    server.answers[:] = [503, ANSWER]

    def ask():
        while not requests.post(server.url, "a").ok:
            pass

    assert accounts(load_test(ask, **FOUR)) == {"served": 4}


def test_a_response_in_the_background_ends_when_polling_finds_it_finished(server, client):
    def response(status):
        return {"id": "r", "object": "response", "status": status, "output": []}

    def ask():
        answer = client.responses.create(model="m", input="a", background=True)
        while answer.status != "completed":
            answer = client.responses.retrieve(answer.id)

    server.answers[:] = map(response, ["queued", "in_progress", "completed"])
    assert accounts(load_test(ask, **FOUR | {"rates": 10})) == {"served": 1}
    assert len(server.requests) == 3


def test_a_future_that_the_body_does_not_wait_for_is_unfinished():
    released = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = load_test(lambda: [pool.submit(released.wait, 60)].clear(), **FOUR)
        released.set()
    assert accounts(result) == {"unfinished": 4}


def test_requests_that_were_not_yet_due_at_an_interrupt_are_not_counted():
    def ask(number):
        if number == 30:  # The first of the second load. The journal has seen that load open.
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        load_test(ask, prompts=range(999), **FOUR | {"rates": [30, 31], "duration": 1})
    _, second = history()[-1].profiles.values()
    assert second.requests.start_s.max() <= second.summary["wall_s"] + 0.05


def test_an_async_helper_that_is_returned_is_entered_and_read(server):
    client = openai.AsyncOpenAI(base_url=server.url, api_key="none")
    result = load_test(lambda: helper(client), **FOUR)
    assert list(result.requests.output_tokens) == [2] * 4


def test_a_client_that_is_returned_stays_open(client):
    load_test(lambda: client, **FOUR)
    assert not client.is_closed()


def test_an_answer_beyond_a_limit_is_late():
    result = load_test(lambda: time.sleep(0.02), **FOUR | {"slo": {"latency_s": 0.01}})
    assert accounts(result) == {"late": 4}
    assert "0 of 4 (4 late)" in repr(result)


def test_a_request_in_an_executor_belongs_to_its_execution(client):
    async def ask():
        await asyncio.get_running_loop().run_in_executor(None, lambda: list(opened(client)))

    result = load_test(ask, **FOUR | {"slo": {"ttft_s": 60}})
    assert (result.capacity, accounts(result)) == (40, {"served": 4})
    assert "requests_stray" not in result.note_codes


@pytest.mark.parametrize(("each", "capacity"), [(1, 40), (2, None)])
def test_requests_of_a_worker_thread_are_judged_only_if_they_can_be_matched(each, capacity):
    jobs = queue.SimpleQueue()

    def work():
        while done := jobs.get():
            for _ in range(each):
                list(stream([1, 2]))
            done.set()

    def ask():
        jobs.put(done := threading.Event())
        done.wait(60)

    worker = threading.Thread(target=work)
    worker.start()
    result = load_test(ask, **FOUR | {"slo": {"ttft_s": 60}})
    jobs.put(None)
    worker.join()
    assert result.capacity == capacity
    assert "requests_stray" in result.note_codes
    assert "no request has a TTFT" not in repr(result)


def test_a_request_that_outlives_its_body_is_timed_to_its_own_end():
    async def tokens():
        await asyncio.sleep(0.05)
        yield 1

    async def read():
        return [token async for token in stream(tokens())]

    async def ask(number):
        tasks.append(asyncio.create_task(read()))
        if number == 3:
            await asyncio.gather(*tasks)

    tasks = []
    assert load_test(ask, prompts=range(4), **FOUR).requests.latency_s.min() >= 0.049


def test_a_blocked_loop_leaves_the_rest_unsent_and_a_note_on_what_still_runs(monkeypatch):
    monkeypatch.setattr(loops, "STOP_TIMEOUT_S", 0.05)
    released = threading.Event()

    async def ask():
        released.wait(60)

    try:
        result = load_test(ask, **FOUR | {"rates": 100, "drain": 1})
    finally:
        released.set()
        for thread in threading.enumerate():
            if "llmprof" in thread.name and "loop" in thread.name:
                thread.join(60)
    assert accounts(result) == {"unfinished": 1, "never sent": 9}
    assert {"requests_stuck", "requests_unsent", "timed_out"} <= set(result.note_codes)


def test_requests_that_wait_at_the_cap_until_the_deadline_were_never_sent():
    async def ask():
        await asyncio.Event().wait()

    result = load_test(ask, max_in_flight=2, **FOUR | {"rates": 200, "drain": 1})
    assert result.requests.status.value_counts().to_dict() == {"never sent": 18, "timed out": 2}


def test_users_that_block_their_loop_are_not_the_load_that_was_asked_for():
    async def ask():
        time.sleep(0.01)

    result = load_test(ask, **FOUR | {"rates": None, "users": 8})
    assert result.capacity is None
    assert "The 8 users had only 1 request in flight at most" in repr(result)
    assert "plain def" in repr(result)


def test_a_rate_that_the_cap_holds_back_gives_no_capacity():
    result = load_test(lambda: time.sleep(0.02), max_in_flight=1, **FOUR | {"rates": 200})
    assert (result.capacity, accounts(result)) == (None, {"served": 20})
    assert "`max_in_flight`" in repr(result)


def test_the_hooks_of_a_load_are_gone_after_it():
    def methods():
        return httpx2.Response.__init__, concurrent.futures.ThreadPoolExecutor.submit

    before, during = methods(), []
    load_test(lambda: during.append(methods()), **FOUR)
    assert methods() == before != during[0]
