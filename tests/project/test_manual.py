"""The manual's links and structure, and its examples as they stand there."""

import re

import pytest
from support.kernel import Kernel
from support.manual import (
    PAGES,
    README,
    anchors_of,
    cells,
    sections,
    set_up_cell,
    text_of,
    without_code,
)
from support.scripted import chunk, usage
from support.tools import ROOT

from llmprof_magic.data.metrics import title_of


def links_of(page):
    """The file and the anchor of each relative link and picture."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code(text_of(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_resolves():
    links = [(page.name, *link) for page in (README, *PAGES) for link in links_of(page)]
    assert len(links) > 100
    broken = [
        (name, target.name, anchor)
        for name, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page_and_the_lessons_in_order():
    parts = sections(README)
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", parts["Documentation"], re.M)
    assert sorted(ROOT / path for path in listed) == PAGES
    lessons = re.findall(r"^\d+\. \[.*?\]\((.*?)\)", parts["The course"], re.M)
    assert [ROOT / path for path in lessons] == sorted(ROOT.glob("notebooks/*.ipynb"))


def test_the_manual_gives_the_titles_that_cards_use():
    table = sections("docs/metrics.md")["Names on the card"]
    rows = re.findall(r"^\| (.*) \| `(\w+)` \|$", table, re.M)
    assert rows
    assert [title for title, _ in rows] == [title_of(key) for _, key in rows]


def test_every_picture_is_shown():
    linked = {target for page in (README, *PAGES) for target, _ in links_of(page)}
    assert set(ROOT.glob("docs/images/*")) - linked == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_starts_with_its_purpose_and_an_example(page):
    opening, fence, _ = text_of(page).partition("\n```")
    assert fence
    (purpose,) = (part for part in opening.strip().split("\n\n") if not part.startswith("#"))
    assert len(purpose.split()) < 60


@pytest.fixture
def notebook(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok(set_up_cell())
        yield kernel


def shown_by(kernel, page, heading=None):
    """Run an example, and return the plain text of each cell's output."""
    done = map(kernel.ok, cells(page, heading))
    return [
        "\n".join([cell.stream(), *(data["text/plain"] for data in cell.displays), *cell.values])
        for cell in done
    ]


@pytest.mark.example
@pytest.mark.model
def test_the_examples_answer_the_readmes_questions_and_open_each_page(notebook, stand_in):
    """One test runs them all, since loading the model takes longer than most of them."""
    (cost,) = shown_by(notebook, README, "What did this cell cost?")
    assert "TTFT" in cost
    assert notebook.value("run.summary['output_tokens']") == 64

    assert "ttft_s" in shown_by(notebook, "docs/metrics.md")[0]
    assert "True" in shown_by(notebook, "docs/results.md")[0]
    assert "overhead_cpu_s" in shown_by(notebook, "docs/performance.md")[0]
    assert "RAM" in shown_by(notebook, "docs/hardware.md")[0]
    (explanation,) = shown_by(notebook, "docs/why.md")
    assert " ".join(notebook.value("_.verdict").split()[:4]) in explanation

    shown_by(notebook, README, "Where did the time go?")
    assert "lm_head" in notebook.value("list(run.layers.module)")
    shown_by(notebook, "docs/where.md")
    assert "answer" in notebook.value("list(run.functions.function)")

    # The search has a time limit, so on a busy machine it may not reach every holder.
    assert "del " in shown_by(notebook, README, "What holds my memory?")[0]
    assert "del " in shown_by(notebook, "docs/memory.md")[0]
    shown_by(notebook, "docs/recipes.md", "Out of memory")
    # Keys and values, of 768 floats in each of 6 layers. The last token is never read.
    assert notebook.value("_['kv_cache_bytes']") == 16 * (512 + 127) * 2 * 6 * 768 * 4

    shown_by(notebook, "docs/comparing.md")
    assert notebook.value("list(result.table.status)") == ["ok"] * 3

    stand_in.answers = [[chunk("A"), chunk(" light"), chunk(finish="stop"), usage(5, 2)]]
    notebook.ok(f"import openai\nclient = openai.OpenAI(base_url={stand_in.url!r}, api_key='none')")
    shown_by(notebook, "docs/servers.md")
    assert notebook.value("run.summary['output_tokens']") == 2
    shown_by(notebook, "docs/load.md")
    assert notebook.value("run.summary['requests']") == 4 * 5

    estimate, comparison = cells(README, "Which model fits, and which should I ship?")
    for code in (estimate, *cells("docs/estimate.md")):
        notebook.ok(code.replace("1.7B", "135M"))  # The other tests have downloaded this one.
        assert notebook.value("[each['weights_bytes'] for each in _]") == [2 * 134_515_008] * 2
    notebook.ok(comparison)
    assert notebook.value("list(_.table.dtype)") == ["float32", "bfloat16"]
    assert notebook.value("float(_.table.kl_divergence.iloc[1])") > 0
