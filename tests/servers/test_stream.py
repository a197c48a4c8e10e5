import asyncio
import contextlib
import threading
import time

import pytest
import transformers
from support.models import DISTILGPT2, counts, pretrained, profiled, prompts, tiny

from llmprof_magic import OptionError, Profiler, stream


def words(closed=None, error=None):
    try:
        time.sleep(0.3)
        yield from ("", "a")
        for word in "bcd":
            time.sleep(0.1)
            yield word
        if error:
            raise error
    finally:
        (closed if closed is not None else []).append(True)


async def later(items):
    with contextlib.closing(items):
        for item in items:
            await asyncio.sleep(0)
            yield item


def read(items, how, most=99):
    """Take up to `most` items, and close the stream."""

    async def take():
        taken = []
        async with contextlib.aclosing(stream(later(items), 7)) as tokens:
            async for item in tokens:
                taken.append(item)
                if len(taken) == most:
                    break
        return taken

    if how == "async":
        return asyncio.run(take())
    with contextlib.closing(stream(items, 7)) as tokens:
        return [item for _, item in zip(range(most), tokens, strict=False)]


both_ways = pytest.mark.parametrize("how", ["sync", "async"])


@both_ways
@pytest.mark.usefixtures("fake_clock")
def test_items_pass_through_and_the_planted_times_come_out(how):
    profile, items = profiled(read, words(), how)
    assert items == ["", "a", "b", "c", "d"]
    assert counts(profile) == [(7, 4)]
    assert profile.summary["ttft_s"] == pytest.approx(0.3)
    assert profile.summary["tpot_s"] == pytest.approx(0.1)
    assert list(profile.requests.counted_as) == ["chunks"]
    assert "4 chunks out" in repr(profile)


@both_ways
@pytest.mark.usefixtures("fake_clock")
def test_closing_early_closes_the_source(how):
    closed = []
    source = words(closed)
    profile, _ = profiled(read, source, how, most=3)
    assert (closed, list(profile.requests.status)) == ([True], ["closed"])
    assert (profile.summary["output_tokens"], profile.summary["latency_s"]) == (2, None)


@both_ways
@pytest.mark.usefixtures("fake_clock")
def test_an_error_passes_through(how):
    error = KeyError()
    with pytest.raises(KeyError) as raised, Profiler() as profiler:
        read(words(error=error), how)
    assert raised.value is error
    assert list(profiler.result.requests.status) == ["error"]


@pytest.mark.usefixtures("fake_clock")
def test_a_loop_that_breaks_ends_its_request_there():
    with Profiler() as profiler:
        for word in stream(words()):
            if word == "b":
                break
        time.sleep(0.5)
    assert profiler.result.summary["output_tokens_per_s"] == pytest.approx(2 / 0.4)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ([5, 0, 9], (None, 3)),
        (
            [
                {"done": False, "message": {"content": "ab"}},
                {"done": True, "message": {"content": ""}, "prompt_eval_count": 4, "eval_count": 3},
            ],
            (4, 3),
        ),
    ],
    ids=["token ids", "Ollama's chunks"],
)
def test_what_is_known_to_be_tokens_is_counted_as_tokens(items, count):
    profile, _ = profiled(lambda: list(stream(items)))
    assert (profile.summary["prompt_tokens"], profile.summary["output_tokens"]) == count
    assert list(profile.requests.counted_as) == ["tokens"]


@pytest.mark.model
def test_a_request_that_a_hook_sees_too_is_one_request():
    model = tiny()
    streamer = transformers.TextIteratorStreamer(pretrained(DISTILGPT2)[1])

    def from_a_generator():
        yield from model.generate(**prompts(3), max_new_tokens=2)[0].tolist()

    with Profiler() as profiler:
        options = {**prompts(5), "max_new_tokens": 4, "streamer": streamer}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
        list(stream(text.upper() for text in streamer))
        thread.join()
        list(stream(from_a_generator()))
        list(stream(stream("abc"), 9))
    assert counts(profiler.result) == [(5, 4), (3, 2), (9, 3)]


def test_outside_a_profile_it_is_the_iterable_itself():
    items = [1]
    assert stream(items) is items
    with pytest.raises(OptionError, match="iterable"):
        stream(3)
