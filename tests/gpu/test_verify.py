"""`doctor --verify`: on this machine, and with errors planted in the simulated driver."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import time

import pytest
from support.loads import GIB, MIB
from support.simulator import nvml
from support.tools import clean_environment, with_simulated_gpus

from llmprof_magic import OptionError, Profiler, doctor
from llmprof_magic.api.profile import recording_of
from llmprof_magic.doctor import card, host, response, verification, worker
from llmprof_magic.doctor.checks import Check, Skipped, outcome_of
from llmprof_magic.doctor.loads import TorchLoads
from llmprof_magic.doctor.model import ModelChecks
from llmprof_magic.render.text import text_of
from llmprof_magic.workers import parent

SMI = """#!/bin/sh
case "$2" in
*memory*) cat "$0.memory" ;;
*) cat "$0.power" ;;
esac
"""


class Smi:
    """An nvidia-smi on the PATH, which tells the truth whatever the driver says."""

    def __init__(self, folder, monkeypatch):
        self._program = folder / "nvidia-smi"
        self._program.write_text(SMI)
        self._program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.tell(memory="1024, 16384", power="50.00, 0")

    def tell(self, **answers):
        for name, text in answers.items():
            self._program.with_suffix(f".{name}").write_text(text)


class SimulatedLoads:
    def __init__(self, sim, smi, seen_pct=100):
        self._sim, self._smi, self._seen_pct = sim, smi, seen_pct

    @contextlib.contextmanager
    def steady(self):
        self._sim.set(power_w=240, util=self._seen_pct)
        self._smi.tell(power="240.00, 100")
        yield
        self._sim.set(power_w=50, util=0)


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    return Smi(tmp_path, monkeypatch)


def the_card():
    return recording_of(Profiler().start().stop()).gpus[0]


def off(checks):
    return [check.name.split()[0] for check in checks if check.verdict == "OFF"]


def verdicts(report):
    rows = ([cell.strip() for cell in line.split("|")] for line in report.splitlines())
    return {row[1]: row[5] for row in rows if len(row) == 8 and row[1][0] not in "-"}


@pytest.mark.slow
@pytest.mark.timing
def test_this_machine_agrees_and_the_report_does_not_name_it(kernel):
    cell = kernel.ok("%llmprof_doctor --verify")
    (shown,), printed = cell.cards, cell.stream() + cell.stream("stderr")
    assert (printed, "%llmprof_doctor</code>" in shown["text/html"]) == ("", True)
    report = shown["text/plain"]
    found = verdicts(report)
    assert (found.pop("Check"), found.pop("GPU")) == ("Verdict", "skipped")
    assert list(found.values()) == ["ok"] * 8, report
    assert platform.node() not in re.findall(r"[\w.-]+", report)
    assert kernel.value("'torch' in __import__('sys').modules") is False


@pytest.mark.slow
@pytest.mark.timing
def test_the_command_fails_if_the_driver_is_off(nvml_library, smi, tmp_path):
    smi.tell(memory="3000, 16384")
    done = subprocess.run(
        [sys.executable, "-m", "llmprof_magic", "doctor", "--verify"],
        env=clean_environment(tmp_path) | with_simulated_gpus(nvml_library),
        capture_output=True,
        text=True,
    )
    found = verdicts(done.stdout)
    assert [name for name in found if found[name] == "OFF"] == ["VRAM in use"]
    assert (done.returncode, found["Power without a load"]) == (1, "ok")
    assert found["Known loads"] == "skipped"
    assert nvml.uuid(0)[4:] not in done.stdout


@pytest.mark.usefixtures("sampling_clock")
@pytest.mark.parametrize(
    ("fault", "seen_pct", "wrong"),
    [
        ({}, 100, []),
        ({"power_scale": 0.8}, 100, ["Power"]),
        ({"energy_scale": 1.3}, 60, ["Energy", "Utilisation"]),
    ],
)
def test_wrong_power_energy_or_utilisation_is_found(sim, smi, fault, seen_pct, wrong):
    sim.set(published=1, **fault)
    assert off(card.power(the_card(), SimulatedLoads(sim, smi, seen_pct))) == wrong


def test_wrong_or_missing_memory_is_found(sim, smi):
    assert off(card.allocation(the_card(), None)) == []
    sim.set(used=GIB + 300 * MIB, total=8 * GIB)
    assert off(card.allocation(the_card(), None)) == ["VRAM", "VRAM"]
    smi.tell(memory="[N/A], [N/A]")
    assert {check.verdict for check in card.allocation(the_card(), None)} == {"skipped"}
    smi.tell(memory="1024, 16384")
    sim.fail("MemoryInfo", nvml.NOT_SUPPORTED)
    assert off(card.allocation(the_card(), None)) == ["VRAM", "VRAM"]


@pytest.mark.timing
def test_a_slow_call_of_the_driver_is_named_with_its_cost(sim):
    sim.fail("TotalEnergy", 0, delay_s=0.01)
    (costs,) = response.call_costs(the_card())
    assert re.search(r"energy 1\d\.\d ms", costs.remark)


@pytest.mark.usefixtures("sampling_clock")
def test_a_late_sensor_is_measured_and_later_profiles_know_what_is_too_short(sim, smi):
    sim.set(published=1, field_error=nvml.NOT_SUPPORTED, lag_s=0.3)
    list(response.step_response(the_card(), "999.99", SimulatedLoads(sim, smi)))
    found = the_card().responses
    # Each is on average half a step of 0.1 s old, and the power is a mean over a second.
    assert vars(found["energy_j"]) == pytest.approx({"lag_s": 0.35, "step_s": 0.1}, abs=0.04)
    assert vars(found["power_w"]) == pytest.approx({"lag_s": 0.85, "step_s": 0.1}, abs=0.04)
    with Profiler() as profiler:
        time.sleep(1.2)
    assert re.search(r"at least 2\.\d+ s \(as measured", repr(profiler.result))


@pytest.mark.parametrize(
    ("state", "reason"), [({"util": 80}, "80% busy"), ({"used": 15 * GIB}, "less than 2.00 GiB")]
)
def test_a_card_that_is_busy_or_full_gets_no_load(sim, monkeypatch, state, reason):
    monkeypatch.setenv("PATH", "")
    sim.set(**state)
    *_, last = checks = list(worker.gpu_checks(Profiler().start().stop(), pytest.fail))
    assert (last.verdict, off(checks)) == ("skipped", [])
    assert reason in last.remark


@pytest.mark.slow
@pytest.mark.timing
def test_a_profiler_that_slows_the_loop_is_found(monkeypatch):
    loads = TorchLoads("cpu")
    model = ModelChecks(loads, None)
    monkeypatch.setattr(
        "llmprof_magic.collect.engines.clock.StepClock.mark",
        lambda clock: time.sleep(0.004) or clock.asked.append(time.perf_counter()),
    )
    assert off(model.slowdown()) == ["A"]


def test_a_step_that_is_timed_before_the_device_has_finished_is_found():
    stamps, early = [0.0, 0.25, 0.28, 0.31], {"ttft_s": 0.01, "tpot_s": 0.03}
    assert off(host.check_token_times("a model", early, stamps, "")) == ["TTFT"]


def test_a_check_that_raises_is_off_and_its_message_names_nothing_private():
    def absent():
        raise Skipped("it is absent")

    def broken():
        raise OSError(f"{nvml.uuid(0)} | on {platform.node()}")

    assert outcome_of("x", absent) == [Check("x", "skipped", remark="it is absent")]
    report = verification.Verification(outcome_of("x", broken), {})
    assert not report.passed
    assert "(OSError: UUID / on HOST)" in str(report)
    assert "(OSError: UUID / on HOST)" in text_of(report.card())


@pytest.mark.slow
def test_a_process_that_dies_or_hangs_is_a_failure(monkeypatch):
    monkeypatch.setattr(parent, "_PROGRAM", "raise SystemExit('no luck')")
    assert "died (exit status 1: no luck)" in str(result := doctor.verify())
    assert not result.passed
    monkeypatch.setattr(parent, "_PROGRAM", "import time; time.sleep(60)")
    monkeypatch.setattr(verification, "_TIMEOUT_S", 0.2)
    assert "did not finish in time" in str(result := doctor.verify())
    assert not result.passed


@pytest.mark.slow
def test_an_absent_gpu_is_refused():
    with pytest.raises(OptionError, match="GPU 99"):
        doctor.verify(99)
