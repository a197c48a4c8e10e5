import asyncio
import contextvars
import dis
import inspect
import itertools
import os
import sys
import threading
import time
import weakref

import psutil
import pytest
from support.loads import burn
from support.samples import wait_for_samples

from llmprof_magic import LLMProfError, OptionError, Profiler, history, load, span
from llmprof_magic.collect.gauges.window import Window


def test_start_and_stop_give_the_result_and_show_nothing(capsys):
    profiler = Profiler(label="mine")
    with pytest.raises(LLMProfError, match="no result until"):
        profiler.result  # noqa: B018
    with pytest.raises(LLMProfError, match="not running"):
        profiler.stop()
    profiler.start()
    with pytest.raises(LLMProfError, match="already running"):
        profiler.start()
    result = profiler.stop()
    assert result is profiler.result is history()[-1]
    assert (result.label, result.status) == ("mine", "ok")
    assert capsys.readouterr() == ("", "")


def test_live_outside_a_notebook_prints_the_figures(capsys):
    with Profiler(live=True):
        pass
    assert "Wall time" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{"interval": 0}, {"interval": "1"}, {"interval": True}, {"gpus": ["a"]}, {"label": 3}],
)
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(OptionError):
        Profiler(**options)


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("my prompt"), "error"), (KeyboardInterrupt(), "interrupted")]
)
def test_an_exception_passes_through_and_its_message_is_not_kept(error, status, tmp_path):
    with pytest.raises(type(error)), Profiler() as profiler:
        raise error
    assert profiler.result.status == status
    assert "my prompt" not in profiler.result.save(tmp_path / "r.json").read_text()


def test_history_keeps_the_last_hundred_oldest_first():
    for number in range(103):
        Profiler(label=str(number)).start().stop()
    assert [profile.label for profile in history()] == [str(n) for n in range(3, 103)]


@pytest.mark.skipif(os.name != "posix", reason="Windows has no file descriptors to count.")
def test_no_file_is_left_open():
    before = psutil.Process().num_fds()
    for _ in range(5):
        Profiler().start().stop()
    assert psutil.Process().num_fds() <= before


def test_spans_nest_decorate_and_work_on_threads():
    @span("decorated")
    def work():
        time.sleep(0.1)

    work()  # Outside a profile it does nothing.
    with Profiler() as profiler, span("outer"):
        with span("inner"):
            burn(0.2)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    spans = profiler.result.spans.set_index("name")
    assert list(spans.index) == ["outer", "inner", "decorated"]
    assert spans.cpu_s["inner"] == pytest.approx(0.2, abs=0.03)
    assert spans.duration_s["decorated"] >= 0.1
    assert spans.duration_s["outer"] >= spans.duration_s[["inner", "decorated"]].sum()


@pytest.mark.usefixtures("fake_clock")
def test_a_decorated_coroutine_or_generator_has_a_span_for_as_long_as_it_runs():
    @span("coroutine")
    async def fetch():
        await asyncio.sleep(0)
        time.sleep(1)
        return "page"

    @span("async generator")
    async def echo():
        time.sleep(2)
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"

    @span("generator")
    def count():
        for number in range(3):
            time.sleep(1)
            if (yield number):
                raise KeyError

    async def main():
        replies = echo()
        said = [await fetch(), await anext(replies), await replies.asend("hi")]
        said.append(await replies.athrow(KeyError()))
        return said + [each async for each in replies]

    with Profiler() as profiler:
        assert run_to_its_end(main()) == ["page", "ready", "hi", "caught"]
        assert list(count()) == [0, 1, 2]
        next(count())  # It is dropped after one step.
        next(failing := count())
        with pytest.raises(KeyError) as kept:
            failing.send(True)
        time.sleep(9)
    assert list(profiler.result.spans.duration_s) == pytest.approx([1, 2, 3, 1, 1])
    assert kept.traceback[-1].name == count.__name__
    assert inspect.iscoroutinefunction(fetch)
    assert inspect.isasyncgenfunction(echo)
    assert inspect.isgeneratorfunction(count)


def test_a_decorated_async_generator_keeps_no_item_and_is_closed_once_with_its_loop(caplog):
    closed = []

    @span("batches")
    async def batches():
        try:
            yield threading.Event()
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def first_items_are_freed():
        return [weakref.ref(await anext(each))() is None for each in unfinished]

    unfinished = [batches() for _ in range(20)]  # The loop closes generators in any order.
    assert asyncio.run(first_items_are_freed()) == closed == [True] * 20
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:coroutine method 'asend':RuntimeWarning")
def test_an_interrupt_at_any_line_of_its_wrapper_still_closes_an_async_generator():
    @span("items")
    async def items(log):
        log.append("began")
        try:
            yield 1
            yield 2
        finally:
            log.append("closed")

    async def read(log, lines):
        def interrupt(frame, event, _):
            # A bare `try:` is a NOP that no handler covers, and Python takes no signal there.
            is_try = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "NOP"
            is_ours = event == "line" and frame.f_code.co_name == "in_span" and not is_try
            if is_ours and next(lines, None) is None:
                raise KeyboardInterrupt
            return interrupt

        before = sys.gettrace()
        sys.settrace(interrupt)
        try:
            return [item async for item in items(log)]
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(before)

    for count in itertools.count():
        log = []
        result = asyncio.run(read(log, iter(range(count))))
        assert log in ([], ["began", "closed"]), count
        if result:
            break
    assert (result, count > 10) == ([1, 2], True)


def run_to_its_end(coroutine):
    """With no event loop, so that it stays on the thread whose sleeps move the virtual clock."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as stop:
        return stop.value


@pytest.mark.usefixtures("fake_clock")
def test_tasks_that_share_one_span_object_each_end_their_own():
    shared = span("shared")

    def task():
        with shared:
            yield

    tasks = [(contextvars.copy_context(), task()) for _ in range(2)]
    with Profiler() as profiler:
        for (context, steps), then_s in zip(tasks * 2, [1, 2, 4, 8], strict=True):
            context.run(next, steps, None)
            time.sleep(then_s)
    assert list(profiler.result.spans.duration_s) == pytest.approx([1 + 2, 2 + 4])


@pytest.mark.usefixtures("not_strict")
def test_an_exception_that_cannot_be_printed_passes_through_too():
    class UnprintableError(RuntimeError):
        def __str__(self):
            return self.never_set

    with pytest.raises(UnprintableError), Profiler() as profiler:
        raise UnprintableError
    assert profiler.result.status == "error"


def test_a_span_still_open_at_the_end_closes_with_the_run():
    profiler = Profiler().start()
    with span("unfinished"):
        result = profiler.stop()
    ((start_s, duration_s),) = result.spans[["start_s", "duration_s"]].to_numpy()
    assert start_s + duration_s <= result.summary["wall_s"]


def test_a_sample_that_is_stored_just_after_the_window_closed_leaves_a_file_that_loads(
    monkeypatch, tmp_path
):
    """After a call that held the GIL, the sampler and the journal both wake as the run ends."""
    kept = Window.kept

    def sample_first(window):
        wait_for_samples(profiler, 2)
        return kept(window)

    monkeypatch.setattr(Window, "kept", sample_first)
    with Profiler(interval=0.02) as profiler:
        pass
    assert load(profiler.result.save(tmp_path / "run.json")).samples.t_s.is_monotonic_increasing
