"""Lines through the magic in a real kernel, and through `llmprof run`."""

import html
import re
import subprocess
import sys

import pytest
from support.charts import until
from support.programs import by_line
from support.tools import clean_environment

from llmprof_magic import load, recover
from llmprof_magic.data.journal_reader import GrowingFile, JournalReader


def column(kernel, name, result="run"):
    return kernel.value(f"{result}.lines.set_index('line').{name}.to_dict()")


@pytest.mark.parametrize("options", ["", "--repeat 3 --warmup 1"])
def test_the_magic_is_line_1_and_magics_are_listed_as_typed(kernel, options):
    cell = kernel.ok(f"%%llmprof run {options}\n\na = 1\n%env SECRET=x\n\nb = !echo SECRET\na + 1")
    assert column(kernel, "source") == {3: "a = 1", 4: "%env …", 6: "b = !…", 7: "a + 1"}
    assert cell.values == ["2"]
    assert 'data-line="6"' in cell.cards[0]["text/html"]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--repeat 2"])
def test_the_card_shows_strings_that_nothing_saved_has(kernel, options):
    cell = kernel.ok(
        f"%%llmprof run {options}\n"
        "chat = [{'role': f'SECRET {1:>{2}}',  # A comment.\n  'b': '<i>'}]\n"
        "%env SECRET=x\n"
        "!sleep 0.3; : SECRET"
    )
    for card in (cell.cards[0], kernel.ok("run").of("execute_result")[0]["data"]):
        shown = html.unescape(card["text/html"])
        assert "chat = [{'role': f'SECRET {1:>{2}}', 'b': '<i>'}]" in shown
        assert ("%env SECRET=x" in shown, "!sleep 0.3; : SECRET" in shown) == (True, True)
        assert not re.search("<i>|A comment|pexpect|ptyprocess", card["text/html"])
    kernel.ok(
        "import pickle\n"
        "ends = 'json html md svg trace.json speedscope.json'.split()\n"
        "kept = [run.save(f'run.{end}').read_bytes() for end in ends]\n"
        "kept += [pickle.dumps(run), repr(run).encode(), run.lines.to_csv().encode()]"
    )
    assert kernel.value("[each for each in kept if b'SECRET' in each]") == []


def test_with_no_text_the_card_has_no_code(kernel):
    (card,) = kernel.ok("%%llmprof --no-text\nkey = 'SECRET'\nother = 1").cards
    assert ("line 2" in card["text/html"], "SECRET" in str(card)) == (True, False)


def test_one_statement_has_a_row_but_no_listing(kernel):
    cell = kernel.ok("run = %llmprof time.sleep(0.01)")
    assert column(kernel, "share_pct") == {1: 100}
    assert "llmprof-lines" not in cell.cards[0]["text/html"]


def test_markup_in_code_stays_text(kernel):
    (card,) = kernel.ok("%%llmprof\nimg = b = 1\n0<img>b").cards
    assert "0&lt;img&gt;b" in card["text/html"]
    assert "<img>" not in card["text/html"]


@pytest.mark.slow
@pytest.mark.timing
def test_an_await_in_a_loop_is_charged_to_its_line(kernel):
    kernel.ok(
        "%%llmprof run --quiet\nawait asyncio.sleep(0.5)\nfor _ in range(5):\n"
        "    await asyncio.sleep(0.2)\n    await asyncio.sleep(0.1)"
    )
    expected = {2: 0.5, 3: 0, 4: 1.0, 5: 0.5}
    assert column(kernel, "duration_s") == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
@pytest.mark.timing
def test_the_lines_of_the_cells_own_coroutine_have_their_time(kernel):
    kernel.ok(
        "%%llmprof run --quiet\nasync def answer():\n    await asyncio.sleep(0.6)\n"
        "    time.sleep(0.3)\nawait answer()"
    )
    seconds = column(kernel, "duration_s")
    assert [seconds[3], seconds[4]] == pytest.approx([0.6, 0.3], abs=0.1)


@pytest.mark.slow
@pytest.mark.timing
def test_repeats_add_up_and_each_point_of_a_sweep_has_its_own(kernel):
    kernel.ok(
        "%%llmprof run --repeat 3 --warmup 1 --sweep n=1,2\ntime.sleep(n / 10)\ntime.sleep(0.05)"
    )
    for n in (1, 2):
        found = column(kernel, "duration_s", f"run.profiles['n={n}']")
        assert found == pytest.approx({2: 0.3 * n, 3: 0.15}, abs=0.03)


def test_very_many_repeats_keep_the_first_and_threads_keep_none(kernel):
    kernel.ok("%%llmprof run --quiet --repeat 20000\na = 1\nb = 2")
    assert kernel.value("len(run._data.visits)") < 5000
    assert "lines_limited" in kernel.value("run.note_codes")
    kernel.ok("%%llmprof run --quiet --threads 2\na = 1\nb = 2")
    assert kernel.value("run.lines.empty, 'no_lines' in run.note_codes") == (True, True)


def test_a_failing_line_is_the_last_row_and_nested_magics_both_have_lines(kernel):
    cell = kernel.run("%%llmprof run\n%%llmprof inner\na = 1\nfor _ in 'a':\n    1 / 0\nb = 2")
    assert "llmprof_magic" not in cell.tracebacks[0]
    for name in ("run", "inner"):
        assert list(column(kernel, "source", name))[:2] == [3, 4]
        assert 6 not in column(kernel, "source", name)


SCRIPT = '''"""The docstring."""
from __future__ import annotations
import os, sys, time
def main():
    time.sleep(0.3)
if __name__ == "__main__":
    print(__doc__, sorted(name for name in globals() if name[0] != "_"))
    main()
    if sys.argv[1:]:
        input()
'''


def test_a_script_has_lines_and_so_has_its_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "llmprof_magic", "run", "--output", "a.json", "a.py"]
    options = {"cwd": tmp_path, "env": clean_environment(tmp_path), "stdout": subprocess.PIPE}
    done = subprocess.run(command, check=True, text=True, **options)
    assert done.stdout.startswith("The docstring. ['annotations', 'main', 'os', 'sys', 'time']")
    assert load(tmp_path / "a.json").lines.sort_values("duration_s").line.iloc[-1] == 5

    def is_in_the_journal(line):
        reader = JournalReader()
        for path in (tmp_path / "cache").glob("*.journal"):
            reader.read_on(GrowingFile(path))
        return any(v.line == line for part in reader.parts.values() for v in part.recording.visits)

    with subprocess.Popen([*command, "wait"], stdin=subprocess.PIPE, **options) as waiting:
        until(lambda: is_in_the_journal(10))
        waiting.kill()
    (crashed,) = recover()
    assert by_line(crashed, "source")[10] == "input()"
