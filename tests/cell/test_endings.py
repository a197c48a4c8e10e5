"""However a cell ends, it runs once and leaves its profile."""

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from support.tools import clean_environment

OUR_THREADS = "[t.name for t in threading.enumerate() if t.name.startswith('llmprof')]"


def test_a_microsecond_cell_runs_once_and_has_both_edge_samples(kernel):
    kernel.ok("n = 0")
    kernel.ok("%%llmprof run\nn += 1")
    assert kernel.value("n") == 1
    assert kernel.value("run.samples.t_s.tolist()") == [0, kernel.value("run.summary['wall_s']")]
    assert kernel.value("bool(run.samples.ram_bytes.gt(0).all())")
    assert kernel.value("run is llmprof_result is llmprof_magic.history()[-1]")


@pytest.mark.timing
def test_top_level_await_is_inside_the_window(kernel):
    kernel.ok(
        "%%llmprof run\nt = time.perf_counter()\n"
        "await asyncio.sleep(0.3)\nt = time.perf_counter() - t"
    )
    own_s, wall_s = kernel.value("t, run.summary['wall_s']")
    assert 0.3 <= own_s <= wall_s < own_s + 0.15


def test_showing_the_last_value_is_outside_the_window(kernel):
    kernel.ok("class Slow:\n    def __repr__(self):\n        time.sleep(1)\n        return 'slow'")
    assert kernel.ok("%%llmprof run\nSlow()").values == ["slow"]
    assert kernel.value("run.summary['wall_s']") < 1


def test_an_error_stops_nbclient_with_one_traceback_and_keeps_the_profile(tmp_path):
    cells = [
        "%load_ext llmprof_magic",
        "%%llmprof run --save kept.json\nimport time\ntime.sleep(0.2)\n1 / 0",
        "print('too far')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    with pytest.raises(CellExecutionError, match="ZeroDivisionError"):
        NotebookClient(notebook).execute(cwd=tmp_path, env=clean_environment(tmp_path))

    from llmprof_magic import load

    outputs = notebook.cells[1].outputs
    assert [output.output_type for output in outputs] == ["display_data", "error"]
    assert "stopped by ZeroDivisionError" in outputs[0].data["text/html"]
    assert notebook.cells[2].outputs == []
    kept = load(tmp_path / "kept.json")
    assert kept.status == "error"
    assert kept.summary["wall_s"] >= 0.2


@pytest.mark.parametrize(
    "code",
    [
        "%%llmprof\nprint('go', flush=True)\ntime.sleep(60)",
        "%%llmprof\nprint('go', flush=True)\nfor _ in range(600): await asyncio.sleep(0.1)",
        "%llmprof print('go', flush=True); time.sleep(60)",
    ],
)
def test_an_interrupt_keeps_the_profile_and_the_next_cell_is_normal(kernel, code):
    cell = kernel.run(code, interrupt_on="go")
    assert cell.status == "error"
    assert len(cell.cards) == 1
    assert kernel.value("llmprof_result.status") == "interrupted"
    assert 0.3 <= kernel.value("llmprof_result.summary['wall_s']") < 30
    assert kernel.value(OUR_THREADS) == []
    kernel.ok("%%llmprof after\npass")
    assert kernel.value("after.status") == "ok"


@pytest.mark.model
def test_the_result_of_a_failed_cell_keeps_no_tensor_alive(kernel):
    kernel.ok(
        "import gc, sys, torch, weakref\n"
        "def fail():\n"
        "    global watched\n"
        "    local = torch.ones(1000)\n"
        "    watched = weakref.ref(local)\n"
        "    raise RuntimeError(local)"
    )
    assert kernel.run("%%llmprof run\nfail()").status == "error"
    kernel.run("1 / 0")  # IPython itself remembers the latest error, for %debug.
    kernel.ok("gc.collect()")
    assert kernel.value("run.status, watched()") == ("error", None)


def test_nested_profiles_each_get_their_own_result(kernel):
    cell = kernel.ok(
        "%%llmprof outer\n"
        "time.sleep(0.2)\n"
        "inner = %llmprof --quiet time.sleep(0.1)\n"
        "with llmprof_magic.Profiler() as innermost:\n"
        "    pass\n"
        "get_ipython().run_cell('%%llmprof middle --quiet\\ntime.sleep(0.1)')\n"
        "time.sleep(0.2)"
    )
    assert len(cell.cards) == 1
    outer, inner, middle = kernel.value("[p.summary['wall_s'] for p in (outer, inner, middle)]")
    assert min(inner, middle) >= 0.1
    assert outer >= inner + middle + 0.4
    assert kernel.value("llmprof_result is outer")


def test_two_magic_lines_make_two_profiles(kernel):
    cell = kernel.ok("%%llmprof one\n%%llmprof two\n6 * 7")
    assert (cell.values, len(cell.cards)) == (["42"], 2)
    assert kernel.value("one.summary['wall_s'] > two.summary['wall_s']")


def test_it_works_under_other_cell_magics(kernel):
    timed = kernel.ok("%%time\n%%llmprof under\n6 * 7")
    assert (timed.values, len(timed.cards)) == (["42"], 1)
    captured = kernel.ok("%%capture caught\n%%llmprof under\nprint('inside')")
    assert (captured.displays, captured.stream()) == ([], "")
    assert "Wall time" in kernel.value("caught.stdout")
    kernel.run("%%time\n%%llmprof under\n1 / 0")
    assert kernel.value(f"under.status, {OUR_THREADS}") == ("error", [])


def test_a_direct_call_runs_the_body_and_returns_its_value(kernel):
    cell = kernel.ok("value = get_ipython().run_cell_magic('llmprof', 'direct', 'y = 3\\ny * 2')")
    assert len(cell.cards) == 1
    assert kernel.value("y, value, direct.status") == (3, 6, "ok")


def test_reloading_the_extension_profiles_each_cell_once(kernel):
    kernel.ok("%reload_ext llmprof_magic\n%reload_ext llmprof_magic")
    cell = kernel.ok("%%llmprof run\n%reload_ext llmprof_magic\n6 * 7")
    assert (cell.values, len(cell.cards)) == (["42"], 1)
    kernel.ok("%unload_ext llmprof_magic")
    assert "not found" in kernel.run("%%llmprof\npass").stream("stderr")
    kernel.ok("%load_ext llmprof_magic")
    assert kernel.value(OUR_THREADS) == []


def test_a_cell_that_clears_its_output_still_ends_with_a_card(kernel):
    cell = kernel.ok("%%llmprof\nfrom IPython.display import clear_output\nclear_output()")
    assert len(cell.displays) == len(cell.cards) == 1
