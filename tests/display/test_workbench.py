import threading

import pytest
from support.charts import until
from support.lab import SHEET, Lab
from support.models import saved_tiny

from llmprof_magic import workbench

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        saved_tiny(lab.folder / "tiny")
        yield lab


@pytest.fixture
def lab(server, page):
    yield server
    page.goto("about:blank")
    server.stop_kernels()


@pytest.mark.slow
@pytest.mark.browser
def test_clicking_runs_a_comparison_while_the_kernel_stays_usable(page, lab):
    notebook = lab.new(
        page, "import llmprof_magic\npanel = llmprof_magic.workbench(warmup=20)\npanel"
    )
    notebook.run_all()
    panel = notebook.wait_for(".llmprof-workbench")
    run, cancel = (panel.get_by_role("button", name=name) for name in ("Run", "Cancel"))
    for name in ("distilbert/distilgpt2", "openai-community/gpt2"):
        panel.get_by_label(name).uncheck()
    run.click()
    panel.get_by_text("Choose at least one model.").wait_for()

    panel.get_by_label("More models").fill("tiny")
    panel.get_by_label("Prompts").fill("One two three")
    panel.get_by_label("Batch sizes").fill("1, 2, 500")
    panel.get_by_label("New tokens").fill("6")
    run.click()
    panel.get_by_role("cell", name="batch=2").wait_for()
    panel.locator(f"{SHEET} canvas").first.wait_for()
    assert notebook.evaluate("panel.running, list(panel.result.profiles)") == (
        True,
        ["batch=1", "batch=2"],
    )
    assert "row 3 of 3" in notebook.wait_for(".llmprof-progress:has-text('row 3')").inner_text()

    cancel.click()
    panel.get_by_text("Cancelled after 2 of 3 rows.").wait_for()
    assert run.is_enabled()
    counts = "panel.result.table[['prompt_tokens', 'output_tokens']].values.tolist()"
    assert notebook.evaluate(counts) == [[15, 30], [30, 60]]
    assert notebook.evaluate("__import__('psutil').Process().children()") == []
    assert page.hosts == {lab.address}


@pytest.mark.slow
@pytest.mark.browser
def test_rows_accumulate_outlive_a_failure_and_a_reload_and_can_be_removed(page, lab):
    (lab.folder / "p.csv").write_text("id,review\n1,One two\n2,Three\n3,Four\n")
    cell = "panel = llmprof_magic.workbench('tiny', repeat=2, max_new_tokens=3, budget_s=0.2)"
    notebook = lab.new(page, f"import llmprof_magic\n{cell}\npanel")
    notebook.run_all()
    panel = notebook.wait_for(".llmprof-workbench")

    def click(button, outcome):
        panel.get_by_role("button", name=button).click()
        panel.get_by_text(outcome).first.wait_for()

    def column(name):
        return notebook.evaluate(f"panel.result.table['{name}'].dropna().tolist()")

    panel.get_by_label("Prompt file").fill("p.csv")
    click("Run", "choose one with Column")
    panel.get_by_label("Column").fill("review")
    panel.get_by_label("First").fill("2")
    click("Run", "Finished 1 row.")
    panel.get_by_label("eager attention").check()
    panel.get_by_label("Quality").check()
    click("Run", "Finished 2 rows.")
    assert column("prompt_tokens") == [2 * 3] * 3
    assert column("top1_agreement_pct") == [100, 100]
    click("Tune", "The row failed: It ran out of time")
    assert column("status") == ["error", "ok", "ok", "ok"]
    assert "Increase Budget (s)" in column("error")[0]
    assert panel.get_by_label("Budget (s)").input_value() == "0.2"
    panel.get_by_label("Row", exact=True).select_option(index=0)
    panel.get_by_role("button", name="Remove").click()
    until(lambda: column("status") == ["ok"] * 3)

    until(lambda: "ran out of time" not in str(notebook.save().cells[0].outputs))
    for kernel in (True, False):
        if not kernel:
            lab.stop_kernels()
        lab.open(page, notebook.path, kernel=kernel)
        row = page.locator("td:visible", has_text="eager attention").first
        row.wait_for()
    assert page.locator(".llmprof-kept img").is_visible()
    assert not page.get_by_text("Error displaying widget").is_visible()


def test_a_new_workbench_stops_the_one_that_was_running(tmp_path):
    old = workbench(saved_tiny(tmp_path), warmup=100_000)
    old.run()
    assert old.running
    workbench(tmp_path).close()
    until(lambda: not old.running and "llmprof-workbench" not in str(threading.enumerate()))
    old.close()
