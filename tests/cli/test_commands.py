import json

import pytest
from support.models import DISTILGPT2, saved_tiny
from support.recordings import timed_profile

from llmprof_magic import load

SLOW = pytest.mark.slow  # For a mistake that only a worker process can find.


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        pytest.param(
            ["bench", "--model", "./no/such/model"], 1, "Cannot find the model", marks=SLOW
        ),
        (["bench", "--model", "weights.bin"], 2, "single file"),
        pytest.param(["bench", "--model", DISTILGPT2, "--device", "gpu"], 2, "no GPU", marks=SLOW),
        (["bench", "--model", DISTILGPT2, "--prompts", "absent.csv"], 2, "absent.csv"),
        (["bench", "--model", DISTILGPT2, "--output", "x.pdf"], 2, "must end in"),
        (["bench"], 2, "--model"),
        (["bench", "--model", DISTILGPT2, "--variant", "half"], 2, "KEY=VALUE"),
        (["bench", "--model", DISTILGPT2, "--variant", "torch_threads=00"], 2, "not 0."),
        (["bench", "--model", DISTILGPT2, "--variant", "attention=True"], 2, "not True."),
        (["tune"], 2, "one model"),
        (["tune", DISTILGPT2, "--goal", "speed"], 2, "speed"),
        (["run", "absent.py"], 2, "absent.py"),
        (["report", "weights.bin"], 2, "not an llmprof-magic result"),
        ([], 2, "command"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, arguments, status, cause):
    (tmp_path / "weights.bin").write_bytes(b"\x80\x02")
    printed = command(*arguments, status=status)
    (line,) = printed.err.splitlines()
    assert cause in line
    assert printed.out == ""


def test_a_mistake_ends_the_process_with_one_line(llmprof):
    done = llmprof("run", "absent.py", status=2)
    assert (len(done.stderr.splitlines()), done.stdout) == (1, "")


@pytest.mark.model
@pytest.mark.usefixtures("workers_in_this_process")
def test_several_configurations_are_a_comparison_under_either_spelling(command, tmp_path):
    saved_tiny(tmp_path / "tiny")
    words = "--batch_size 1 --batch-size 2 --input_text Hi --output_file c.json --json"
    printed = command("bench", "--model", "tiny", "--framework", "huggingface", *words.split())
    rows = json.loads(printed.out)
    assert [(row["batch_size"], row["output_tokens"]) for row in rows] == [(1, 160), (2, 320)]
    assert list(load(tmp_path / "c.json").profiles) == ["batch=1", "batch=2"]


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("pass", 0, "ok"), ("sys.exit(7)", 7, "error"), ("1 / 0", 1, "error")],
)
def test_a_script_runs_as_main_and_its_status_is_passed_on(
    llmprof, tmp_path, ending, status, state
):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/beside.py").touch()
    (tmp_path / "app/main.py").write_text(
        "import beside, sys, threading, time\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor()\npool.submit(int)\n"
        "threading.Thread(target=time.sleep, args=[0.5]).start()\n"
        f"print(__name__, *sys.argv)\n{ending}"
    )
    saving = ["--output", "r.json", "--output", "r.html"]
    done = llmprof("run", *saving, "app/main.py", "--json", "x", status=status)
    assert done.stdout.startswith("__main__ app/main.py --json x\n")
    assert "llmprof" not in done.stderr
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)
    assert load(tmp_path / "r.json").status == state
    assert load(tmp_path / "r.json").summary["wall_s"] > 0.5


def test_report_prints_converts_and_compares(command, tmp_path):
    timed_profile([1.0, 1.01, 0.99], label="old").save(tmp_path / "old.json")
    timed_profile([0.5, 0.51, 0.49], label="new").save(tmp_path / "new.json")
    assert json.loads(command("report", "old.json", "--json").out)["run_wall_s"] == 1.0
    assert "better" in command("report", "old.json", "new.json", "--output", "c.html").out
    assert "llmprof-comparison" in (tmp_path / "c.html").read_text(encoding="utf-8")


def test_a_check_exits_with_one_at_a_regression(command, tmp_path):
    timed_profile([1.0, 1.01, 0.99], label="old").save(tmp_path / "old.json")
    timed_profile([1.5, 1.51, 1.49], label="new").save(tmp_path / "new.json")
    check = ["report", "old.json", "new.json", "--output", "c.md", "--check"]
    assert "new: run_wall_s is 50% worse" in command(*check, status=1).err
    assert "| worse |" in (tmp_path / "c.md").read_text(encoding="utf-8")
    assert "No regression" in command(*check, "60").err
    assert "baseline" in command("report", "old.json", "--check", status=2).err


def test_tuning_that_measures_nothing_says_why_and_fails(command):
    assert "--budget-s" in command("tune", DISTILGPT2, "--budget", "0.2", status=1).out


def test_doctor(llmprof):
    assert "CPU" in llmprof("doctor").stdout
