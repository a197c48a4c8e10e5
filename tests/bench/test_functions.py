import _thread
import itertools
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
from support.loads import MIB, burn, touched
from support.models import delayed, prompts, tiny

from llmprof_magic import OptionError, benchmark, benchmark_each, history


def sleeps(*lengths_s):
    """A function that takes each of these times in turn, and then the last for ever."""
    times = itertools.chain(lengths_s, itertools.repeat(lengths_s[-1]))
    return lambda: time.sleep(next(times))


@pytest.mark.usefixtures("fake_clock")
def test_warm_ups_stay_out_of_the_figures_but_the_cold_run_is_shown():
    model = delayed(tiny(), 0.8, 0.1)
    profile = benchmark(lambda: model.generate(**prompts(5), max_new_tokens=2), repeat=3, warmup=2)
    summary = profile.summary
    assert (summary["runs"], summary["requests"], summary["output_tokens"]) == (3, 3, 6)
    assert list(profile.requests.run) == [0, 1, 2]
    assert list(profile.runs.output_tokens) == [2, 2, 2]
    assert list(profile.runs.ttft_s) == pytest.approx([0.1] * 3)
    assert (summary["wall_s"], summary["run_wall_s"]) == pytest.approx((0.6, 0.2))
    assert len(profile.warmups) == 2
    assert profile.warmups.ttft_s[0] == pytest.approx(0.8)
    assert "Cold run: TTFT 800 ms, 8.0 times" in repr(profile)


def test_a_warm_ups_memory_is_not_the_peak():
    sizes = iter([200 * MIB, MIB])
    profile = benchmark(lambda: touched(next(sizes)).close(), repeat=1)
    assert profile.summary["ram_increase_bytes"] < 50 * MIB


def test_the_defaults_are_five_runs_after_one_warm_up():
    calls = []
    assert benchmark(lambda: calls.append(1)).summary["runs"] == 5
    assert len(calls) == 6


@pytest.mark.usefixtures("fake_clock")
def test_a_duration_is_filled_with_whole_runs():
    summary = benchmark(sleeps(0.3), duration=0.5, warmup=0).summary
    assert summary["runs"] == 2


def test_forward_passes_belong_to_their_runs():
    model, sizes = tiny(), iter([1, 3, 2])
    profile = benchmark(
        lambda: [model(**prompts(4)) for _ in range(next(sizes))], repeat=3, warmup=0
    )
    assert list(profile.runs.forward_calls) == [1, 3, 2]


@pytest.mark.timing
def test_three_threads_over_four_prompts_are_twelve_requests():
    model, together = delayed(tiny(), 0.05, 0.05), threading.Barrier(3, timeout=30)

    def serve():
        together.wait()
        for length in (2, 3, 4, 5):
            model.generate(**prompts(length), max_new_tokens=2)

    summary = benchmark(serve, threads=3, repeat=1).summary
    assert (summary["requests"], summary["prompt_tokens"]) == (12, 42)
    assert summary["requests_per_s"] == pytest.approx(12 / summary["wall_s"], rel=0.1)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_is_raised_and_the_finished_runs_are_kept(threads):
    left = iter(range(2 * threads))
    with pytest.raises(StopIteration):
        benchmark(lambda: next(left), threads=threads, warmup=0)
    assert (history()[-1].status, len(history()[-1].runs)) == ("error", 2)


def test_an_interrupt_reaches_every_thread():
    once = iter([lambda: threading.Timer(0.2, _interrupt).start()])

    def spin():
        next(once, bool)()
        while True:
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        benchmark(spin, threads=3)
    assert (history()[-1].status, history()[-1].summary["runs"]) == ("interrupted", 0)


def _interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_candidates_take_turns_in_counterbalanced_order():
    order = []
    benchmark_each({k: lambda k=k: order.append(k) for k in "ABC"}, repeat=4, warmup=1)
    assert "".join(order[3:]) == "ABCCBAABCCBA"
    assert sorted(order[:3]) == list("ABC")


@pytest.mark.slow
@pytest.mark.timing
def test_each_candidate_has_only_its_own_time_cpu_and_energy(sim):
    def drawing(watts, work):
        def run():
            sim.set(power_w=watts)
            work()

        return run

    child = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"]
    comparison = benchmark_each(
        {
            "idle": drawing(100, sleeps(1.1)),
            "busy": drawing(200, lambda: (burn(0.1), subprocess.run(child, check=True))),
        },
        repeat=3,
        warmup=0,
        interval=0.05,
    )
    idle, busy = comparison.table.itertuples()
    assert idle.wall_s == pytest.approx(3.3, abs=0.1)
    assert idle.cpu_s < 0.15
    assert busy.cpu_s == pytest.approx(1.2, abs=0.2)
    assert idle.gpu_energy_j == pytest.approx(330, rel=0.1)
    assert busy.gpu_power_mean_w == pytest.approx(200, rel=0.12)
    assert comparison.profiles["idle"].samples.t_s.is_monotonic_increasing
    assert "paired" in repr(comparison)


@pytest.mark.usefixtures("fake_clock")
def test_a_planted_difference_is_found():
    table = benchmark_each({"slow": sleeps(0.1), "fast": sleeps(0.05)}).table
    assert list(table.verdict) == ["baseline", "better"]
    assert table.ratio["fast"] == pytest.approx(0.5)


def test_a_candidate_that_fails_is_a_row_and_its_memory_is_freed(capsys):
    held, seen = [lambda: None], []

    def greedy():
        block = threading.Event()
        held.append(weakref.ref(block))
        raise MemoryError("no room")

    comparison = benchmark_each(
        {"greedy": greedy, "next": lambda: seen.append(held[-1]())}, repeat=2
    )
    assert list(comparison.table.status) == ["error", "ok"]
    assert list(comparison.table.verdict) == ["inconclusive", "baseline"]
    assert comparison.table.error["greedy"] == "MemoryError"
    assert comparison.table.run_wall_s.isna().tolist() == [True, False]
    assert (len(held), seen) == (2, [None] * 3)
    assert "no room" in capsys.readouterr().err


def test_an_interrupt_keeps_the_finished_rounds(capsys):
    calls = itertools.count()

    def second():
        if next(calls) == 3:
            _thread.interrupt_main()
        time.sleep(0.02)

    with pytest.raises(KeyboardInterrupt):
        benchmark_each({"first": sleeps(0.01), "second": second}, repeat=9, warmup=0)
    table = history()[-1].table
    assert list(table.status) == ["interrupted"] * 2
    assert list(table.runs) == [3, 3]
    assert "history()[-1]" in capsys.readouterr().err


async def _never_awaited():
    pass


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: benchmark(3), "needs a function"),
        (lambda: benchmark(_never_awaited), "async"),
        (lambda: benchmark(bool, repeat=0), "repeat"),
        (lambda: benchmark(bool, warmup=1.5), "warmup"),
        (lambda: benchmark(bool, duration=float("nan")), "duration"),
        (lambda: benchmark(bool, threads=0), "threads"),
        (lambda: benchmark(bool, repeats=3), "no option 'repeats'. Did you mean 'repeat'"),
        (lambda: benchmark(bool, pids=10**10), "from 1 to 1,000,000,000"),
        (lambda: benchmark_each([bool]), "mapping"),
        (lambda: benchmark_each({"a": bool}, metric="speed"), "speed"),
        (lambda: benchmark_each({"a": bool}, gpus=99), "GPU 99"),
    ],
)
def test_a_wrong_call_names_its_cause(call, cause):
    with pytest.raises(OptionError, match=cause):
        call()
