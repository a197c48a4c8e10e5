import nbformat
import pytest
from nbclient import NotebookClient
from support.models import DISTILGPT2, SMOLLM, pretrained
from support.tools import ROOT, clean_environment


@pytest.mark.example
@pytest.mark.model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_each_profiled_cell_leaves_a_card(path, tmp_path):
    notebook = nbformat.read(path, 4)
    for name in (DISTILGPT2, "openai-community/gpt2", SMOLLM):
        pretrained(name)
    offline = {"HF_HUB_OFFLINE": "1"}
    NotebookClient(notebook).execute(cwd=tmp_path, env=clean_environment(tmp_path) | offline)
    profiled = [cell for cell in notebook.cells if cell.source.startswith("%%llmprof ")]
    assert profiled
    assert not [
        output
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.get("name") == "stderr" and "failed" in output.text
    ]
    for cell in profiled:
        shown = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
        assert sum("llmprof-card" in html for html in shown) == ("--quiet" not in cell.source)
