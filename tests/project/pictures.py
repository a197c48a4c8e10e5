"""Renews the manual's pictures: `python3 dev.py test tests/project/pictures.py`.

Each shows the example above it, run in JupyterLab. The figures are real, so use an idle machine.
"""

import os
import sys
from pathlib import Path

import pytest
from support.browser import new_page
from support.lab import Lab
from support.manual import README, cells, set_up_cell
from support.tools import ROOT, free_port

# These keep progress bars, warnings and a first call's cost out of the pictures.
QUIET = """
import transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
model.generate(**inputs, max_new_tokens=2);
"""
GENERATE = """\
import os, transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
generate = transformers.pipeline("text-generation", "distilbert/distilgpt2")
tokens = 96 * (1 + int(os.environ["RANK"]))
generate("The sea is", min_new_tokens=tokens, max_new_tokens=tokens)
"""
EXAMPLES = {
    "time": cells(README, "Where did the time go?"),
    "memory": cells(README, "What holds my memory?"),
    "ship": cells(README, "Which model fits, and which should I ship?"),
    "card": cells("docs/profiling.md")[1:],
    "ranks": cells("docs/processes.md"),
}

# Where a whole card is too tall: the elements at the top and at the bottom of the picture.
CROPS = {
    "time": (".llmprof-card details[open]", ".llmprof-card details[open]"),
    "ship": (".jp-Cell >> nth=1", ".jp-Cell >> nth=2 >> .llmprof-card table"),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    # torchrun takes its options from these.
    ranks = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with Lab(tmp_path_factory.mktemp("lab"), ranks | {"PATH": path}) as lab:
        (lab.folder / "generate.py").write_text(GENERATE)
        yield lab


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_shows_its_card(name, lab, chromium):
    shown = EXAMPLES[name]
    set_up = set_up_cell() + QUIET
    if name == "ranks":
        set_up = "%load_ext llmprof_magic\n%env OMP_NUM_THREADS=1"
    page = new_page(chromium, width=1100, height=2400)
    notebook = lab.new(page, set_up, *shown, "")
    for number in range(len(shown) + 2):  # The last, empty cell takes the selection.
        notebook.run(number)
    for picture in page.locator(".llmprof-card llmprof-chart-v1 img").all():
        picture.wait_for(state="hidden")  # The interactive chart takes its place.
    assert page.locator(".jp-Cell .llmprof-card").count() == len(shown)
    if name == "ranks":  # A shell command that fails still leaves a card.
        assert notebook.evaluate("run.summary['output_tokens']") == 96 + 192
    edges = CROPS.get(name, (".jp-Cell >> nth=1", f".jp-Cell >> nth={len(shown)} >> .llmprof-card"))
    top, bottom = (page.locator(each).first.bounding_box() for each in edges)
    clip = top | {"height": bottom["y"] + bottom["height"] + 4 - top["y"]}
    page.screenshot(path=ROOT / f"docs/images/{name}.png", clip=clip)
    page.close()
    lab.stop_kernels()
