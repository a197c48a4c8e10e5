import nbformat
import pytest
from nbclient import NotebookClient
from support.tools import ROOT, clean_environment


@pytest.mark.model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_each_profiled_cell_leaves_a_card(path, tmp_path):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook).execute(cwd=tmp_path, env=clean_environment(tmp_path))
    profiled = [cell for cell in notebook.cells if cell.source.startswith("%%llmprof ")]
    assert profiled
    for cell in profiled:
        shown = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
        assert sum("llmprof-card" in html for html in shown) == ("--quiet" not in cell.source)
