import pytest
from support.lab import SHEET, Lab
from support.models import saved_tiny

pytestmark = [pytest.mark.browser, pytest.mark.model]


def test_clicking_runs_a_comparison_while_the_kernel_stays_usable(page, tmp_path):
    with Lab(tmp_path) as lab:
        saved_tiny(lab.folder / "tiny")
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
