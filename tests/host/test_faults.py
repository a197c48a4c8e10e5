"""A fault of the profiler's own is logged and noted. Only strict mode raises it."""

import subprocess
import sys

import pytest
from support.charts import until
from support.samples import wait_for_samples
from support.tools import clean_environment

from llmprof_magic import Profiler, history, stream
from llmprof_magic.collect import session
from llmprof_magic.collect.collector import Collector
from llmprof_magic.collect.engines import requests
from llmprof_magic.collect.sensors.cores import CoresSensor
from llmprof_magic.data import journal


def planted_fault(*_):
    raise ZeroDivisionError


PLACES = {
    "a sensor's thread": (CoresSensor, "sample"),
    "a sensor's start": (CoresSensor, "open"),
    "a hook": (requests, "read_chunk"),
    "the journal": (journal._Part, "next_line"),
    **{f"a collector's {step}": (Collector, step) for step in ("prepare", "start", "close")},
}


@pytest.fixture(params=PLACES)
def cell(request, monkeypatch, caplog):
    """A profiled block that meets a fault in one place, and says that it ran to its end."""
    monkeypatch.setattr(journal, "_FIRST_READINGS_S", 0.05)
    owner, name = PLACES[request.param]
    if owner is Collector:
        faulty = type("Faulty", (Collector,), {"title": "A tracer", name: planted_fault})
        monkeypatch.setattr(session, "COLLECTORS", [*session.COLLECTORS, faulty])
    else:
        monkeypatch.setattr(owner, name, planted_fault)

    def run(finished):
        with Profiler():
            finished += stream(["a"])
            until(lambda: caplog.records or name == "close")  # Closing comes after the block.

    return run


@pytest.mark.usefixtures("not_strict")
def test_it_is_one_note_and_one_log_record_with_its_traceback(cell, caplog):
    cell(finished := [])
    result = history()[-1]
    assert (finished, result.status) == (["a"], "ok")
    assert sum("ZeroDivisionError" in note for note in result.notes) == 1
    assert result.samples.ram_bytes.notna().all()
    (record,) = caplog.records
    assert record.name == "llmprof_magic"
    assert "in planted_fault" in caplog.text


def test_strict_mode_raises_it_when_the_run_ends_and_keeps_the_result(cell):
    finished, before = [], history()[-1:]
    with pytest.raises(ZeroDivisionError):
        cell(finished)
    assert finished == ["a"]
    assert history()[-1:] != before


def test_with_no_logging_set_up_nothing_is_printed(tmp_path):
    program = (
        "import llmprof_magic\nfrom llmprof_magic.collect.sensors.cores import CoresSensor\n"
        "CoresSensor.sample = None\nprint(llmprof_magic.Profiler().start().stop().note_codes)"
    )
    environment = clean_environment(tmp_path) | {"LLMPROF_STRICT": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (b"'fault'" in done.stdout, done.stderr) == (True, b"")


@pytest.mark.usefixtures("not_strict")
def test_a_periodic_task_that_fails_costs_a_note_and_not_the_result(monkeypatch, caplog):
    class Faulty(Collector):
        title = "A tracer"

        def open(self):
            self.context.timers.add(0, planted_fault)

    monkeypatch.setattr(session, "COLLECTORS", [*session.COLLECTORS, Faulty])
    with Profiler(interval=0.01) as profiler:
        until(lambda: caplog.records)
        wait_for_samples(profiler, 2)
    assert "Sampling failed (ZeroDivisionError)." in profiler.result.notes
