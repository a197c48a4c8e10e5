"""Running the notebooks of the course, for the tests and to rewrite their stored outputs.

    PYTHONPATH=tests .venv/bin/python -m support.lessons          all of them
    PYTHONPATH=tests .venv/bin/python -m support.lessons 02 07    those whose names start so

Readers see the stored times, so rewrite them on an idle machine, and then check that the prose
still agrees with them. Lesson 10 needs llama-server on the PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from support.models import DISTILGPT2, MINILM, SMOLLM, pretrained
from support.tools import ROOT, clean_environment

LESSONS = sorted(ROOT.glob("notebooks/*.ipynb"))


def execute(notebook, folder):
    """Run it offline in `folder`, with none of the user's settings or earlier results."""
    code = "".join(cell.source for cell in notebook.cells)
    for name in (DISTILGPT2, MINILM, SMOLLM):
        if name in code:
            pretrained(name)
    for script in ROOT.glob("notebooks/*.py"):
        shutil.copy(script, folder)
    settings = {"HF_HUB_OFFLINE": "1", "LLMPROF_CACHE": str(folder / "cache")}
    client = NotebookClient(
        notebook, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    client.execute(cwd=folder, env=clean_environment(folder) | settings)


def run_lesson(path, folder, claims=""):
    """Run it, check that each profiled cell leaves a card, and return the outputs' text.

    `claims` is code that runs as a last cell, where it can make assertions on the lesson's results.
    """
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(claims))
    execute(notebook, folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [each for each in outputs if each.get("name") == "stderr" and "failed" in each.text]
    for cell in notebook.cells:
        if cell.source.startswith("%%llmprof "):
            shown = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
            assert sum("llmprof-card" in html for html in shown) == ("--quiet" not in cell.source)
    return "\n".join(
        each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs
    )


def rewrite_outputs(prefixes):
    paths = [path for path in LESSONS if path.name.startswith(tuple(prefixes) or "")]
    if not paths:
        sys.exit(f"No notebook's name starts with {' or '.join(prefixes)}.")
    if LESSONS[-1] in paths and not shutil.which("llama-server"):
        sys.exit(f"{LESSONS[-1].name} needs llama-server on the PATH.")
    for path in paths:
        notebook = nbformat.read(path, 4)
        with tempfile.TemporaryDirectory() as folder:
            execute(notebook, Path(folder))
        nbformat.write(notebook, path)
        print("Rewrote", path.name, flush=True)


if __name__ == "__main__":
    rewrite_outputs(sys.argv[1:])
