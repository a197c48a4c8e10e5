import pytest
from support.kernel import WIDGET

from llmprof_magic import load


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("2x", "'2x' is not a valid variable name"),
        ("class", "'class' is not a valid variable name"),
        ("run other", "Unexpected 'other'"),
        ("run --interval 0", "from 0.005 to 60"),
        ("run --interval nan", "from 0.005 to 60"),
        ("run --interval -1", "from 0.005 to 60"),
        ("run --interval fast", "'fast'"),
        ("run --interval", "--interval"),
        ("run --bogus", "Unknown option --bogus"),
        ("run --intervall 1", "Did you mean --interval?"),
        ("run --save missing/run.json", "does not exist"),
        ("run --save run.xyz", "must end in .json"),
        ("run --label 'open", "quote is not closed"),
        ("run --label ''", "not empty"),
        ("run --gpu -1", "index in nvidia-smi"),
        ("run --gpu 99", "GPU 99"),
    ],
)
def test_a_wrong_option_is_one_line_and_nothing_runs(kernel, options, cause):
    kernel.ok("%%llmprof run --quiet\nran = False")
    kernel.ok("earlier = run")
    cell = kernel.run(f"%%llmprof {options}\nran = True")
    assert cell.status == "error"
    assert (cell.tracebacks, cell.displays) == ([], [])
    (line,) = cell.stream("stderr").splitlines()
    assert cause in line
    assert kernel.value("ran, run is earlier is llmprof_result") == (False, True)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ("", "run"),
        ("first", "first"),
        ("first --label 'two words'  # a comment", "two words"),
        ('--label="it\'s"', "it's"),
        ("--label batch-{size}", "batch-8"),
    ],
)
def test_the_label_defaults_to_the_name_and_expands_variables(kernel, options, label):
    kernel.ok("size = 8")
    kernel.ok(f"%%llmprof --quiet {options}\npass")
    assert kernel.value("llmprof_result.label") == label


@pytest.mark.timing
def test_the_interval_sets_the_pace_of_samples(kernel):
    kernel.ok("%%llmprof fast --quiet --interval 0.01\ntime.sleep(0.5)")
    kernel.ok("%%llmprof slow --quiet --interval 60\ntime.sleep(0.5)")
    assert kernel.value("len(fast.samples)") > 15
    assert kernel.value("len(slow.samples)") == 2


def test_a_live_cell_sends_frames_and_leaves_only_a_card(kernel):
    cell = kernel.ok("%%llmprof\ntime.sleep(2.5)")
    assert WIDGET in cell.of("display_data")[0]["data"]
    assert len(cell.frames[0]["panels"]["ram"]["lines"]["data"]["t_s"][0]) > 1
    (card,) = cell.displays
    assert set(card) == {"text/html", "image/png", "text/plain"}


def test_no_live_shows_only_the_card(kernel):
    cell = kernel.ok("%%llmprof --no-live\ntime.sleep(0.6)")
    assert [WIDGET in shown["data"] for shown in cell.of("display_data")] == [False]
    assert (cell.frames, len(cell.cards)) == ([], 1)


def test_quiet_sends_nothing_at_all(kernel):
    cell = kernel.ok("%%llmprof --quiet\npass")
    assert {message["msg_type"] for message in cell.messages} == {"status", "execute_input"}


def test_save_is_repeatable_and_holds_if_the_cell_changes_folder(kernel):
    kernel.ok("%%llmprof a --quiet --save a.json --save 'my run.csv'\nimport os\nos.chdir('..')")
    kernel.ok(f"os.chdir({str(kernel.folder)!r})")
    assert load(kernel.folder / "a.json").label == "a"
    assert (kernel.folder / "my run.csv").read_text().startswith("t_s,cpu_pct,ram_bytes")


def test_a_save_that_fails_late_costs_only_the_file(kernel):
    (kernel.folder / "brief").mkdir()
    cell = kernel.ok("%%llmprof kept --save brief/a.json\nimport os\nos.rmdir('brief')")
    assert "The result is in `kept`" in cell.stream("stderr")
    assert kernel.value("kept.status") == "ok"


def test_the_line_form_returns_the_result_and_never_expands_code(kernel):
    kernel.ok("size = 8")
    cell = kernel.ok("p = %llmprof --label n{size} --interval 0.5 text = '{size} $size --quiet'")
    assert len(cell.cards) == 1
    assert kernel.value("p.label, text, p is llmprof_result") == (
        "n8",
        "{size} $size --quiet",
        True,
    )


def test_a_bare_line_form_shows_one_card(kernel):
    cell = kernel.ok("%llmprof 6 * 7")
    assert (len(cell.cards), cell.values) == (1, [])


def test_the_line_form_sees_a_functions_locals(kernel):
    kernel.ok(
        "def f(v, out):\n"
        "    p = %llmprof --quiet --label v{v} out.append(v)\n"
        "    return p.label, out"
    )
    assert kernel.value("f(5, [])") == ("v5", [5])


@pytest.mark.parametrize(
    ("line", "cause"),
    [("", "needs a statement"), ("--bogus 1", "--bogus"), ("await asyncio.sleep(0)", "await")],
)
def test_the_line_form_refuses_what_it_cannot_run(kernel, line, cause):
    cell = kernel.run(f"%llmprof {line}")
    assert (cell.status, cell.displays) == ("error", [])
    assert cause in cell.stream("stderr")


def test_the_help_is_a_manual_of_every_option(kernel):
    manual = kernel.ok("%%llmprof?").payload[0]["data"]["text/plain"]
    options = "--label --interval --gpu --no-live --quiet --no-reset-peaks --save"
    for word in [*options.split(), "p = %llmprof", "llmprof_result", ".summary", "span("]:
        assert word in manual


def test_the_doctor_lists_what_works_and_why_the_rest_does_not(kernel):
    (card,) = kernel.ok("%llmprof_doctor").cards
    assert "%llmprof_doctor --verify</code>" in card["text/html"]
    rows = {row.split("  ")[0]: row for row in card["text/plain"].splitlines()}
    assert "working" in rows["CPU"]
    assert "working" in rows["RAM"]
    assert "missing" in rows["GPU"]
    assert "install the driver" in rows["GPU"] or "--gpu" in rows["GPU"]
