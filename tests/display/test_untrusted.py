"""Notebooks that are not yet trusted, from which JupyterLab removes scripts and style sheets."""

import nbformat
import pytest
from support.lab import Lab
from support.models import prompts, tiny
from support.programs import profile_of_code
from support.recordings import timed_profile
from support.tools import ROOT

from llmprof_magic import compare

pytestmark = [pytest.mark.browser, pytest.mark.slow]

# A description of each fault in the outputs of the notebook that is in front, with its folds open.
FAULTS = r"""() => {
  const notebook = jupyterapp.shell.currentWidget.node;
  const all = (selector) => [...notebook.querySelectorAll(`.jp-OutputArea-output ${selector}`)];
  for (const fold of all("details")) fold.open = true;
  const shown = (selector) => all(selector).filter((each) => each.checkVisibility());
  const ours = (selector) => shown(`[class*=llmprof-] ${selector}`);
  const lines = (element) => {
    const range = new Range();
    range.selectNodeContents(element);
    return range.getBoundingClientRect().height / parseFloat(getComputedStyle(element).fontSize);
  };
  const isFigure = (cell) => /^[≈+★ ]*[\d.,]+ [\w/]+$/.test(cell.innerText) && cell.cellIndex > 1;
  const found = {
    "trusted after all": all("style"),
    "a dead control": shown(":is(input, button)"),
    "a figure on two lines": ours("td").filter((cell) => isFigure(cell) && lines(cell) > 2),
    "code without room": shown("tr td:nth-child(2)").filter(
      (cell) => cell.closest(".llmprof-lines") && cell.offsetWidth < 190),
    "an icicle as a list": shown(".llmprof-icicle").filter((each) => each.offsetHeight > 300),
    "a missing picture": all(".llmprof-picture").filter((each) => each.offsetWidth < 400),
    "too wide": shown(".llmprof-card").filter((card) => card.scrollWidth > card.clientWidth + 1),
    "a promise of interaction": ours(":is(div, summary)").filter((each) =>
      /^(Drag |Click |\d+ more function)/.test(each.innerText)),
    "a raw repr": shown("pre").filter((pre) => /children=\(|<llmprof_magic\./.test(pre.innerText)),
  };
  return Object.entries(found).flatMap(([fault, elements]) =>
    elements.slice(0, 2).map((each) => `${fault}: ${each.outerHTML.slice(0, 200)}`));
}"""
RENDERED = """(count) => jupyterapp.shell.currentWidget?.node.querySelectorAll(
  ".jp-OutputArea-output [class*=llmprof-card]").length === count"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), windowed=False) as lab:
        yield lab


def faults_of(lab, page, notebooks):
    """Open each notebook, which no signature covers, with 600 px for its outputs."""
    page.set_viewport_size({"width": 780, "height": 900})
    found, opened = {}, None
    for name, notebook in notebooks.items():
        nbformat.write(notebook, lab.folder / name)
        if opened:
            # Closing it would ask whether to save it.
            page.evaluate("jupyterapp.shell.currentWidget.dispose()")
            page.wait_for_selector(".jp-Notebook", state="detached")
            opened.command("docmanager:open", path=name, kernelPreference={"shouldStart": False})
        else:
            opened = lab.open(page, lab.folder / name, kernel=False)
        cards = nbformat.writes(notebook).count('class=\\"llmprof-card')
        page.wait_for_function(RENDERED, arg=cards)
        page.wait_for_function("[...document.images].every((image) => image.complete)")
        found[name] = page.evaluate(FAULTS)
    return {name: faults for name, faults in found.items() if faults}


def test_every_shipped_notebook_is_legible(lab, page):
    paths = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert paths
    assert faults_of(lab, page, {path.name: nbformat.read(path, 4) for path in paths}) == {}


def test_views_as_they_are_drawn_today_are_legible(lab, page):
    profile = profile_of_code(
        "weights = bytearray(b'x') * 2**25\nmodel.generate(**batch, max_new_tokens=6)",
        {"deep": True},
        model=tiny("llama"),
        batch=prompts(3),
    )
    both = compare(timed_profile([1.0, 1.1], label="a"), timed_profile([2.0, 2.1], label="b"))
    outputs = [
        nbformat.v4.new_output("display_data", {"text/html": view._repr_html_()})
        for view in (profile.memory, profile.replay(), profile, both)
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    assert faults_of(lab, page, {"views.ipynb": notebook}) == {}
    assert page.locator(".llmprof-icicle label").count() > 10
    assert "still picture" in page.locator(".llmprof-replay").inner_text()
