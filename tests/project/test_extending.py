"""The examples of docs/extending.md, exactly as they stand there."""

import json
import logging
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.loads import MIB
from support.tools import ROOT, clean_environment

from llmprof_magic import Profiler, benchmark, benchmark_each, compare, load, recover, span
from llmprof_magic.collect.engines import ENGINES
from llmprof_magic.collect.sensors import SENSORS
from llmprof_magic.collect.session import COLLECTORS
from llmprof_magic.data import journal
from llmprof_magic.render.formats import RENDERERS

PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", PAGE, re.M | re.S))
MESSAGE = logging.makeLogRecord({"levelname": "INFO", "levelno": logging.INFO})
TOY_LLM = """
import time
class Model:
    name = "toy"
    def generate(self, prompt):
        for token, delay_s in enumerate([0.5, 0.1, 0.1]):
            time.sleep(delay_s)
            yield token
"""


@pytest.fixture
def example(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    before = [(each, each.copy()) for each in (SENSORS, COLLECTORS, ENGINES, RENDERERS)]
    yield lambda heading: exec(EXAMPLES[heading], {})
    for each, items in before:
        each.clear()
        (each.update if isinstance(each, dict) else each.extend)(items)


def write(size):
    Path("data").write_bytes(bytes(size))
    time.sleep(0.4)


def test_a_sensor_reaches_the_summary_the_chart_and_the_saved_file(example, tmp_path):
    example("A sensor")
    with Profiler() as profiler:
        write(2 * MIB)
        with span("large"):
            write(8 * MIB)
        write(MIB)
    profile = profiler.result
    assert profile.summary["folder_peak_bytes"] == 8 * MIB
    assert list(profile.spans.folder_peak_bytes) == [8 * MIB]
    assert profile.samples.folder_bytes.max() == 8 * MIB
    panel = profile.plot().select_one({"name": "Disk"})
    assert panel.title.text == "Disk (MiB)"
    assert max(panel.select_one({"name": "lines"}).data["value"][0]) == 8

    # Another process, which has no such sensor.
    saved, picture = profile.save(tmp_path / "run.json"), tmp_path / "run.svg"
    command = [sys.executable, "-m", "llmprof_magic", "report", saved, "--output", picture]
    printed = subprocess.check_output(command, env=clean_environment(tmp_path), text=True)
    assert re.search(r"Peak on disk +8.00 MiB", printed)
    assert "Disk (MiB)" in picture.read_text(encoding="utf-8")


def test_a_sensors_metric_can_judge_a_comparison(example):
    without = Profiler().start().stop()
    example("A sensor")
    sizes = {"small": lambda: write(MIB), "large": lambda: write(4 * MIB)}
    both = benchmark_each(sizes, repeat=1, warmup=0, metric="folder_peak_bytes")
    assert list(both.table.ratio) == [1, 4]
    assert compare(both, without).table.folder_peak_bytes.isna().tolist() == [False, False, True]


def messages(result, folder):
    events = json.loads(result.save(folder / "run.trace.json").read_text())["traceEvents"]
    return [e["ts"] / 1e6 for e in events if e.get("args", {}).get("level") == "INFO"]


@pytest.mark.usefixtures("fake_clock")
def test_a_tracers_events_are_merged_saved_and_exported(example, tmp_path):
    example("A tracer")
    filters = list(logging.root.filters)
    # Each run of an interleaved benchmark is a session of its own.
    both = benchmark_each(
        {"a": lambda: (time.sleep(1), logging.root.handle(MESSAGE))}, repeat=2, warmup=0
    )
    assert messages(load(both.save(tmp_path / "both.json")), tmp_path) == [1, 2]
    assert logging.root.filters == filters


def test_a_tracers_events_are_recovered_from_the_journal(example, tmp_path, monkeypatch):
    example("A tracer")
    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(journal, "WRITE_EVERY_S", 0.01)

    def lines():
        return sum(path.read_bytes().count(b"\n") for path in tmp_path.glob("cache/*"))

    with Profiler():
        for _ in range(3):
            logging.root.handle(MESSAGE)
            enough = lines() + 2
            while lines() < enough:
                time.sleep(0.01)
        shutil.copy(*tmp_path.glob("cache/*"), tmp_path / "cache/0-copy.journal")
    assert len(messages(*recover(), tmp_path)) == 3


@pytest.fixture
def toy_llm(tmp_path, monkeypatch):
    (tmp_path / "toy_llm.py").write_text(TOY_LLM)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: __import__("toy_llm").Model
    del sys.modules["toy_llm"]


@pytest.mark.usefixtures("fake_clock")
def test_an_engine_gives_token_metrics_and_is_not_taken_for_transformers(example, toy_llm):
    example("An engine")
    with Profiler() as profiler:
        assert list(toy_llm()().generate([5, 6])) == [0, 1, 2]
    profile = profiler.result
    planted = {"prompt_tokens": 2, "output_tokens": 3, "ttft_s": 0.5, "tpot_s": 0.1}
    assert {key: profile.summary[key] for key in planted} == pytest.approx(planted)
    assert list(profile.requests.status) == ["ok"]
    assert "engine_unwatched" not in profile.note_codes
    assert "needs a generate call" in profile.explain().verdict
    assert not hasattr(toy_llm().generate, "__wrapped__")


@pytest.mark.usefixtures("fake_clock")
def test_two_hooks_share_a_module_and_even_a_method(example, toy_llm):
    def counting(original):
        return lambda *arguments: calls.append(1) or original(*arguments)

    example("An engine")
    calls, original = [], toy_llm().generate
    ENGINES.append([("toy_llm", lambda m, patches: patches.wrap(m.Model, "generate", counting))])
    profile = benchmark(lambda: list(toy_llm()().generate([5])), repeat=2, warmup=0)
    assert (profile.summary["requests"], len(calls)) == (2, 2)
    assert toy_llm().generate is original


def test_a_format_serves_every_kind_of_result(example):
    example("A format")
    profile = Profiler().start().stop()
    for result in (profile, compare(profile, profile)):
        assert result.save("result.txt").read_text(encoding="utf-8") == repr(result)
