"""`tune`: its decisions on a made-up machine, and the whole of it on a real model."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from support.configs import LLAMA_8B
from support.loads import GIB
from support.models import saved_tiny
from support.recordings import generating_profile, steady

from llmprof_magic import OptionError, history, tune
from llmprof_magic.api.profile import recording_of
from llmprof_magic.bench.models.process import Measured, Scored, failed
from llmprof_magic.bench.models.quality import Reference
from llmprof_magic.bench.tuning import search
from llmprof_magic.bench.tuning.options import baseline_job
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.comparison import Quality, Row
from llmprof_magic.data.model_info import Model

ENVIRONMENT = {"device": "cpu", "torch_threads": 2, "cpu_limit_cores": 2}


@pytest.fixture
def machine(monkeypatch, fake_clock):
    """Processes that take 5 s, and whose speed is the product of their settings' gains."""
    monkeypatch.setattr(Clock, "monotonic", time.perf_counter)

    class Machine:
        gains, kl, ram, started, paired_gain = {}, {}, {}, [], None
        seconds, scoring_s, broken = {}, 0, ()
        config = None

        def events(self, job):
            self.started.append(job.name)
            rate, names = 10, job.name.split(" + ")
            yield max(self.seconds.get(name, 5) for name in names)
            for gain in (self.gains.get(name, 1) for name in names):
                gain = gain(self.started.count(job.name)) if callable(gain) else gain
                if gain is None:
                    yield failed(1, "Its process was killed.", "crashed")
                    return
                rate *= gain
            ram = min(self.ram.get(name, 4 * GIB) for name in names)
            facts = ENVIRONMENT | {"dtype": "float32", "process": str(len(self.started))}
            recording = recording_of(generating_profile(steady(rate), ram=ram, **facts))
            recording.started_at = "2026-01-01T00:00:00+00:00"
            if self.config:
                recording.models = [Model("m", "float16", "cpu", config=json.dumps(self.config))]
                recording.environment["dtype"] = "float16"
                recording.calls[0].rows, recording.calls[0].width = 1, 8
            yield Measured(1, Row("", recording, code=f"# {job.name}"))
            if job.scored:
                yield self.scoring_s
                yield self.score(job, names)

        def score(self, job, names):
            if job.name in self.broken:
                return Scored(Quality(finite=False))
            kl = sum(self.kl.get(name, 0.0) for name in names)
            own = None if job.reference else Reference([])
            gain = self.paired_gain if job.times_compiling else None
            return Scored(Quality(bool(own), kl, 100.0, reference=Reference([]).key), own, gain)

    def run_job(worker, job, on_event):
        """An event that is a number is the seconds that the next step takes."""
        for event in Machine().events(job):
            if not isinstance(event, int):
                on_event(event)
                continue
            left_s = max(worker._deadline - Clock.monotonic(), 0)
            time.sleep(min(event, left_s))
            if event > left_s:
                return

    monkeypatch.setattr(search, "run_job", run_job)
    return Machine


def tuned(**options):
    return tune("made/up", progress=False, **options)


def test_remedies_that_help_are_combined_and_the_winner_is_measured_again_in_turns(machine):
    machine.gains = {"float16": 2, "bfloat16": 1.4, "int8": 3, "nf4": None, "compiled": 1.5}
    machine.kl = {"int8": 0.9}
    result, winner = tuned(), "float16 + compiled"
    assert (result.best, result.code) == (winner, f"# {winner}")
    table = result.table
    assert table.ratio[winner] == pytest.approx(3)
    assert table.verdict["float16 + int8"] == "damaged"
    assert table.status["float16 + nf4"] == "crashed"
    first = "unchanged"
    assert machine.started[-6:] == [first, winner, winner, first, first, winner]
    assert "confirmed" in result.note_codes


def test_each_family_is_tried_once_before_any_is_refined(machine):
    assert tuned().best == "unchanged"
    families = ["float16", "int8", "nf4", "1 thread", "eager attention", "compiled"]
    assert machine.started == ["unchanged", *families, "bfloat16"]


@pytest.mark.parametrize(
    ("options", "plan"), [({}, (2, 2.0)), ({"repeat": None}, (2, 2.0)), ({"repeat": 7}, (7, None))]
)
def test_rows_are_measured_briefly_unless_the_runs_are_given(options, plan):
    job, _ = baseline_job("made/up", options)
    assert (job.plan.repeat, job.plan.duration) == plan


def test_a_gguf_file_is_not_tried_with_the_threads_that_it_already_has(
    machine, monkeypatch, tmp_path
):
    monkeypatch.setattr("llmprof_magic.bench.tuning.remedies.default_threads", lambda: 2)
    monkeypatch.setitem(ENVIRONMENT, "torch_threads", None)
    (path := tmp_path / "model.gguf").touch()
    tune(path, progress=False)
    assert machine.started == ["unchanged", "1 thread", "flash attention"]


def test_a_remedy_that_hangs_leaves_time_for_the_other_families(machine):
    machine.seconds = {"float16": 1000}
    result = tuned()
    assert {"int8", "nf4", "1 thread", "eager attention", "compiled"} < set(machine.started)
    assert "Increase budget_s" in result.table.error["float16"]


def test_when_time_is_short_a_row_that_is_behind_is_not_scored(machine):
    machine.gains, machine.scoring_s = {"float16": 0.5, "nf4": 2}, 5
    table = tuned(budget_s=60).table
    assert (table.verdict["float16"], table.kl_divergence["nf4"]) == ("unscored", 0)
    assert tuned().table.kl_divergence["float16"] == 0


def test_int8_is_tried_again_once_the_model_is_compiled(machine):
    machine.gains = {"compiled": 2, "int8": lambda _: 2 if "+" in machine.started[-1] else 0.9}
    assert tuned(budget_s=300).best == "compiled + int8"


def test_compiling_replaces_prompt_lookup_since_a_draft_cannot_use_its_cache(machine):
    machine.gains = {"prompt lookup": 1.5, "compiled": 2}
    assert tuned(prompts="My own").best == "compiled"
    assert "prompt lookup + compiled" not in machine.started


def test_a_baseline_that_gives_nan_is_replaced_by_a_slower_dtype_that_does_not(machine):
    machine.broken, machine.gains = ("unchanged", "float16"), {"float16": 2, "bfloat16": 0.5}
    result = tuned()
    assert machine.started[:4] == ["unchanged", "float16", "bfloat16", "bfloat16 + int8"]
    assert (result.best, result.table.verdict["unchanged"]) == ("bfloat16", "damaged")


def test_with_no_time_to_score_the_baseline_it_is_kept_and_a_note_says_what_to_do(machine):
    machine.scoring_s = 5
    result = tuned(budget_s=8)
    assert (machine.started, result.best) == (["unchanged"], "unchanged")
    assert "There was no time to try any remedy. Increase budget_s." in result.notes


def test_a_gain_that_was_luck_is_not_reported(machine):
    machine.gains = {"float16": lambda time: 1.5 if time == 1 else 1}
    result = tuned()
    assert result.best == "unchanged"
    assert result.table.ratio["float16"] == pytest.approx(1)
    assert "Nothing helped" in repr(result)


@pytest.mark.parametrize(
    ("luck", "paired", "best"), [(0.9, 1.2, "float16 + compiled"), (1.2, 1.0, "float16")]
)
def test_compiling_is_judged_by_turns_in_its_own_process(machine, luck, paired, best):
    machine.gains, machine.paired_gain = {"float16": 2, "compiled": luck}, paired
    assert tuned().best == best


@pytest.mark.parametrize(("gain", "kept"), [(1.1, False), (1.15, True)])
def test_a_remedy_is_kept_only_if_it_gains_more_than_processes_usually_differ(machine, gain, kept):
    machine.gains = {"float16": gain}
    assert (tuned().best == "float16") == kept


def test_a_small_budget_is_kept_and_what_was_left_out_is_named(machine):
    machine.gains = {"float16": 2}
    result = tuned(budget_s=40)
    assert len(machine.started) <= 40 / 5
    assert result.best == "float16"
    assert "compiled" in result.notes[result.note_codes.index("remedies_untried")]


def test_the_bounds_on_memory_and_on_quality_decide(machine):
    machine.gains, machine.ram = {"float16": 2, "nf4": 0.4}, {"float16": 2 * GIB, "nf4": GIB}
    machine.kl = {"nf4": 0.1}
    assert tuned(memory_limit_bytes=1.5 * GIB).best is None
    assert tuned(memory_limit_bytes=1.5 * GIB, max_kl=0.2).best == "float16 + nf4"
    assert tuned(goal="ram_peak_bytes").best == "float16"


@pytest.mark.usefixtures("workers_in_this_process")
def test_a_remedy_that_a_dry_run_puts_over_the_memory_limit_is_never_loaded(machine):
    machine.config = LLAMA_8B
    result = tuned(memory_limit_bytes=20 * GIB)
    assert ("bfloat16" in machine.started, "float32" in machine.started) == (True, False)
    note = result.notes[result.note_codes.index("over_memory_limit")]
    assert note.startswith("float32 was not tried: in a dry run its tensors take 29.9 GiB")


def test_an_interrupt_keeps_the_best_so_far(machine):
    def interrupt(_):
        raise KeyboardInterrupt

    machine.gains = {"float16": 2, "int8": interrupt}
    with pytest.raises(KeyboardInterrupt):
        tuned()
    assert history()[-1].best == "float16"
    assert "unconfirmed" in history()[-1].note_codes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"goal": "speed"}, "speed"),
        ({"budget_s": 0}, "budget_s"),
        ({"max_kl": -1}, "max_kl"),
        ({"memory_limit_bytes": "8 GB"}, "memory_limit_bytes"),
        ({"batch_sizes": [1, 2]}, "one batch size"),
        ({"goal": "cost_per_million_tokens"}, "price_per_hour"),
    ],
)
def test_a_wrong_call_is_refused(options, cause):
    with pytest.raises(OptionError, match=cause):
        tuned(**options)


@pytest.mark.slow
def test_a_process_that_outlasts_the_budget_is_ended(tmp_path):
    result = tune(tmp_path, budget_s=0.3, progress=False)
    assert result.best is None
    assert "budget_s" in result.table.error["unchanged"]
    assert not [c for c in psutil.Process().children() if "models.worker" in " ".join(c.cmdline())]


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("workers_in_this_process")
def test_a_real_search_gives_code_that_runs_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "remedies", lambda *_, **__: [{"half": {"dtype": "bfloat16"}}])
    brief = {"repeat": 1, "max_new_tokens": 4, "progress": False}
    result = tune(saved_tiny(tmp_path), goal="weights_bytes", budget_s=800, **brief)
    assert result.best == "half"
    assert result.table.ratio["half"] == pytest.approx(0.5)
    use = (
        "inputs = tokenizer('Hi', return_tensors='pt')\n"
        "print(model.dtype, model.generate(**inputs, max_new_tokens=2, **generate_kwargs).shape[1])"
    )
    program = [sys.executable, "-c", f"{result.code}\n{use}"]
    assert subprocess.check_output(program, text=True).split() == ["torch.bfloat16", "3"]
