"""`--rate` and `--users`, in a real kernel."""

import time

import pytest
from support.charts import until
from support.kernel import Kernel
from support.queues import slot_server

from llmprof_magic import Profile, recover
from llmprof_magic.data import recovery


@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "await asyncio.sleep(0.05)"])
@pytest.mark.parametrize("load", ["--rate 40", "--users 3"])
def test_each_execution_has_its_own_index_and_its_own_variables(kernel, load, wait):
    kernel.ok("seen, limit = [], 60")
    cell = kernel.ok(
        f"%%llmprof r {load} --duration 0.5 --slo latency_s={{limit}} --warmup 1\n"
        f"mine = llmprof_index\n{wait}\nseen.append((mine, llmprof_index))"
    )
    seen = kernel.value("sorted(seen)")
    assert seen == [(n, n) for n in range(1 + kernel.value("len(r.requests)"))]
    assert len(seen) == 21 or "users" in load
    assert kernel.value("r.summary['slo_met_pct']") == 100
    assert not kernel.value("'mine' in globals() or 'llmprof_index' in globals()")
    (card,) = cell.cards
    assert "Latency, p" in card["text/plain"]
    assert (cell.values, cell.stream("stderr")) == ([], "")


def test_the_body_awaits_on_the_kernels_own_loop(kernel):
    kernel.ok("await asyncio.sleep(0)\nloop, loops = asyncio.get_running_loop(), set()")
    cell = kernel.ok(
        "%%llmprof --users 1 --duration 0.1 --quiet\nawait asyncio.sleep(0.2)\n"
        "loops.add(asyncio.get_running_loop())\nprint('said')"
    )
    assert kernel.value("loops == {loop}")
    assert cell.stream() == "said\n"


def test_an_async_client_works_in_a_cell_then_in_a_load_test_and_then_in_a_cell(kernel):
    with slot_server(99, 0.05, 0, 1) as url:
        kernel.ok(
            f"import openai\nclient = openai.AsyncOpenAI(base_url='{url}', api_key='none')\n"
            "create = client.chat.completions.create\nasync def ask(_=0):\n"
            "    answer = await create(model='m', messages=[], stream=True)\n"
            "    return [chunk async for chunk in answer]"
        )
        kernel.ok("await asyncio.gather(*map(ask, range(8)))")
        cell = kernel.ok("c = llmprof_magic.load_test(ask, users=8, duration=0.3)")
        kernel.ok("await asyncio.gather(*map(ask, range(8)))")
    assert (kernel.value("list(c.table.failed_pct)"), cell.stream("stderr")) == ([0], "")


def test_what_is_bound_to_the_kernels_loop_for_good_is_named(kernel):
    kernel.ok("never = asyncio.Event()\nwaiting = asyncio.create_task(never.wait())")
    cell = kernel.run("llmprof_magic.load_test(never.wait)")
    assert "bound to another event loop" in cell.tracebacks[0]


def test_the_line_form_may_await_too(kernel):
    kernel.ok("r = %llmprof --rate 10 --duration 0.3 --quiet await asyncio.sleep(0)")
    assert kernel.value("list(r.requests.status)") == ["ok"] * 3


def test_a_swept_rate_is_a_curve_and_no_index_comes_twice(kernel):
    cell = kernel.ok(
        "%%llmprof c --sweep r=10,20.5 --rate r --duration 0.4 --slo latency_s=60\n"
        "await asyncio.sleep(1 / r)"
    )
    assert kernel.value("c.capacity, list(c.requests.execution)") == (20.5, list(range(4 + 8)))
    assert "The capacity is at least 20.5 requests/s" in cell.cards[0]["text/plain"]


def test_a_cell_whose_last_value_is_work_that_never_began_sent_nothing(kernel):
    kernel.ok("%%llmprof r --rate 20 --duration 0.1 --quiet\n(token for token in 'ab')")
    assert kernel.value("list(r.requests.status)") == ["never sent"] * 2


def test_the_live_chart_has_the_requests_in_flight(kernel):
    cell = kernel.ok("%%llmprof --users 2 --duration 3\nawait asyncio.sleep(0.1)")
    assert {"waterfall", "in_flight", "cpu"} <= set(cell.frames[-1]["panels"])


@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "await asyncio.sleep(0.05)"])
def test_an_interrupt_stops_the_sending_and_keeps_the_result(kernel, wait):
    kernel.ok("sent = []")
    cell = kernel.run(
        f"%%llmprof r --rate 20 --duration 100\nsent.append(1)\n{wait}\n"
        "if llmprof_index == 5: print('go', flush=True)",
        interrupt_on="go",
    )
    assert cell.status == "error"
    assert "KeyboardInterrupt" in cell.tracebacks[0]
    assert "interrupted" in cell.cards[0]["text/plain"]
    count = kernel.value("len(sent)")
    time.sleep(0.3)
    assert kernel.value("len(sent), r.status") == (count, "interrupted")
    assert kernel.value("[t.name for t in threading.enumerate() if 'llmprof' in t.name]") == []


def test_a_load_that_kills_its_kernel_is_recovered(tmp_path, monkeypatch):
    def statuses_in_the_journal():
        for path in tmp_path.glob("cache/*.journal"):
            (copy := tmp_path / "copy").write_bytes(path.read_bytes())
            for recording in recovery.read(copy):
                yield from Profile(recording).requests.status

    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    with Kernel(tmp_path) as kernel:
        kernel.ok("%load_ext llmprof_magic\nimport time")
        kernel.client.execute(
            "%%llmprof --rate 20 --duration 100 --slo latency_s=60\n"
            "time.sleep(0 if llmprof_index else 100)"
        )
        until(lambda: set(statuses_in_the_journal()) >= {"ok", "running"})
    (profile,) = recover()
    assert (profile.status, profile.summary["slo_met_pct"]) == ("crashed", 100)
    assert set(profile.requests.status) >= {"ok", "running"}
    assert profile.requests.execution.is_unique


@pytest.mark.parametrize("body", ["ran = True", "await asyncio.sleep(0)"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rate 1 --users 1", "either a rate or a number of users"),
        ("--drain 1", "either a rate or a number of users"),
        ("--rate 0", "above 0"),
        ("--rate fast", "a number or a swept variable"),
        ("--users 2 --threads 2", "takes no --threads"),
        ("--rate 1 --slo ttft_s", "in seconds"),
        ("--rate 1 --gpu 7", "GPU"),
    ],
)
def test_a_wrong_option_gets_one_line(kernel, options, cause, body):
    cell = kernel.run(f"%%llmprof {options}\n{body}")
    assert (cell.status, cell.tracebacks) == ("error", [])
    assert cause in cell.stream("stderr")
