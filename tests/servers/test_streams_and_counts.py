"""Times and counts follow from what a server said and when, or are unknown."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from support.scripted import chunk, usage

from llmprof_magic import Profiler, benchmark, compare, span, stream

CHAT = {"model": "m", "messages": [{"role": "user", "content": "secret"}]}
END = chunk(finish="stop")


def counted(text, used, **options):
    return chunk(text, **options) | {"usage": usage(10, used)["usage"]}


def with_details(event, **details):
    return event | {"usage": event["usage"] | details}


def played(script):
    """The profile of chunks and pauses, on the fake clock."""

    def items():
        for item in script:
            if isinstance(item, float):
                time.sleep(item)
            else:
                yield item

    with Profiler() as profiler:
        list(stream(items()))
    return profiler.result


THOUGHT = {"choices": [{"delta": {"reasoning_content": "hm"}}]}
REASONED = {"output_tokens": 120, "output_tokens_details": {"reasoning_tokens": 100}}
# By name: a script, and its TTFT, TPOT, median gap and output tokens.
SCRIPTS = {
    "a token a chunk": ([1.0, *[chunk("w"), 0.02] * 10, END, usage(10, 11)], (1, 0.02, 0.02, 11)),
    "bundles with running counts": (
        [0.5, counted("w", 20), 0.4, counted("w", 40, finish="length")],
        (0.5, 0.02, None, 40),
    ),
    "bundles": ([2.0, *[chunk("w " * 20), 0.01] * 5, END, usage(10, 100)], (2, None, None, 100)),
    "one chunk": ([0.6, counted("w", 30, finish="tool_calls")], (0.6, None, None, 30)),
    "one burst": ([2.0, *[chunk("w"), 0.0004] * 100, END, usage(10, 100)], (2, None, None, 100)),
    "bursts of ten": (
        [*[0.2, *[chunk("w")] * 10] * 5, END, usage(10, 50)],
        (0.2, 0.02, None, 50),
    ),
    "hidden reasoning, reported": (
        [
            1.0,
            *[0.005, chunk("w")] * 21,
            END,
            with_details(usage(10, 221), completion_tokens_details={"reasoning_tokens": 200}),
        ],
        (1.005, 0.005, 0.005, 221),
    ),
    "hidden reasoning": (
        [1.0, *[chunk("w"), 0.005] * 21, END, usage(10, 221)],
        (1, None, None, 221),
    ),
    "streamed reasoning": (
        [
            *[0.01, THOUGHT] * 20,
            *[0.01, chunk("w")] * 5,
            END,
            with_details(usage(10, 25), completion_tokens_details={"reasoning_tokens": 20}),
        ],
        (0.01, 0.01, 0.01, 25),
    ),
    "reasoning that is counted beside the output": (
        [
            1.0,
            *[0.01, chunk("w")] * 50,
            END,
            with_details(usage(10, 50), completion_tokens_details={"reasoning_tokens": 30}),
        ],
        (1.01, 0.01, 0.01, 50),
    ),
    "a summary of the reasoning": (
        [
            *[0.5, {"type": "response.reasoning_summary_text.delta", "delta": "hm"}] * 2,
            *[0.01, {"type": "response.output_text.delta", "delta": "w"}] * 20,
            {"type": "response.completed", "response": {"usage": REASONED}},
        ],
        (0.5, None, None, 120),
    ),
    "a count and no text": ([0.5, chunk(finish="length"), usage(10, 64)], (None, None, None, 64)),
    "a count of each chunk alone": ([*[0.02, counted("w", 1)] * 9, END], (0.02, 0.02, 0.02, 9)),
}


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_figure_is_the_planted_one_or_unknown_with_a_note(name):
    script, expected = SCRIPTS[name]
    profile = played(script)
    found = [profile.summary[key] for key in ("ttft_s", "tpot_s", "itl_p50_s", "output_tokens")]
    assert found == pytest.approx(expected)
    assert (found[1] is None) == ("no_tpot_s" in profile.note_codes)


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize(
    ("last", "cached", "rate"),
    [
        (usage(1000, 3), None, None),
        (usage(1000, 3) | {"timings": {"cache_n": 990}}, 990, 100),
        (with_details(usage(1000, 3), prompt_tokens_details={"cached_tokens": 0}), 0, 10_000),
    ],
)
def test_the_prefill_has_a_rate_only_where_the_caching_is_known(last, cached, rate):
    profile = played([*[0.1, chunk("w")] * 3, END, last])
    assert profile.summary["prefill_tokens_per_s"] == pytest.approx(rate)
    assert profile.requests.cached_tokens.fillna(-1)[0] == (-1 if cached is None else cached)
    assert ("prefix_cached" in dict(profile.findings)) == (cached == 990)


@pytest.fixture
def client(stand_in):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=stand_in.url, api_key="k", http_client=direct) as client:
        yield client


def ask(client, **changes):
    return list(client.chat.completions.create(**CHAT | changes, stream=True))


@pytest.mark.parametrize(
    ("ending", "status"), [(None, "ok"), ("length", "ok"), ("abort", "error"), ("error", "error")]
)
def test_a_status_is_what_the_server_said(stand_in, client, ending, status):
    stand_in.answers[:] = [[chunk("a"), chunk(finish=ending)]]
    with Profiler() as profiler:
        ask(client)
    assert list(profiler.result.requests.status) == [status]


def test_leaving_the_helper_closes_it_and_a_failed_parse_keeps_its_usage(stand_in, client):
    class Answer(pydantic.BaseModel):
        text: str

    cut = {"choices": [{"message": {"content": '{"te'}, "finish_reason": "length"}]}
    stand_in.answers[:] = [[chunk("a", role="assistant"), 5.0, END], usage(5, 7) | cut]
    with Profiler() as profiler:
        with client.chat.completions.stream(**CHAT) as events:
            next(events)
        with pytest.raises(openai.LengthFinishReasonError):
            client.chat.completions.parse(**CHAT, response_format=Answer)
    requests = profiler.result.requests
    assert (list(requests.status), list(requests.output_tokens)) == (["closed", "ok"], [1, 7])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_usage_of_several_prompts_is_counted_once(stand_in, client):
    rows = [
        chunk("w", index=row, finish="length" if step else None)
        for step in (0, 1)
        for row in range(4)
    ]
    stand_in.answers[:] = [[*rows, usage(100, 8)]]
    with Profiler() as profiler:
        list(client.completions.create(model="m", prompt=list("abcd"), stream=True))
    summary, requests = profiler.result.summary, profiler.result.requests
    assert (summary["requests"], summary["prompt_tokens"], summary["output_tokens"]) == (4, 100, 8)
    assert requests.prompt_tokens.isna().all()


def test_one_prompt_again_and_again_is_a_finding_and_fresh_ones_are_not(stand_in, client):
    stand_in.answers[:] = [[chunk("a", finish="stop"), usage(50, 1)]]
    same = benchmark(lambda: ask(client), repeat=3)
    assert "3 of 3 requests repeated a prompt" in dict(same.findings)["prefix_cached"]
    fresh = benchmark(lambda: ask(client, messages=[{"content": str(time.time())}]), repeat=3)
    assert "prefix_cached" not in dict(fresh.findings)
    assert len(compare(same, fresh).table) == 2


@pytest.mark.usefixtures("fake_clock")
def test_a_request_has_its_innermost_span_even_among_tasks_that_overlap():
    async def user(name, count):
        with span(name):
            await asyncio.sleep(0)
            list(stream(range(count)))
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(user("a", 2), user("b", 3))

    with Profiler() as profiler:
        with span("all"):
            asyncio.run(both())
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: list(stream(range(4)))).result()
        list(stream(range(5)))
    requests, spans = profiler.result.requests, profiler.result.spans.set_index("name")
    assert list(requests.span.fillna("none")) == ["a", "b", "all", "none"]
    assert set(requests.engine) == {"stream"}
    assert spans.output_tokens.to_dict() == {"a": 2, "b": 3, "all": 9}
    assert spans.requests.to_dict() == {"a": 1, "b": 1, "all": 3}
