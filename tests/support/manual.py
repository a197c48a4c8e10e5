"""The README and the pages of docs/, and the code in them."""

import re

from support.tools import ROOT

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
_FENCE = re.compile(r"^```(\w*)\n(.*?)\n```$", re.M | re.S)


def text_of(page):
    """`page` is a path, or its part after the repository's root."""
    return (ROOT / page).read_text(encoding="utf-8")


def without_code(text):
    """Blank the fenced code, whose comments look like headings. Offsets stay as they were."""
    return _FENCE.sub(lambda block: " " * len(block[0]), text)


def sections(page):
    """The text under each heading, by that heading. The first is the page's title."""
    text = text_of(page)
    headings = list(re.finditer(r"^#+ (.*)", without_code(text), re.M))
    ends = [heading.start() for heading in headings[1:]] + [len(text)]
    return {each[1]: text[each.end() : end] for each, end in zip(headings, ends, strict=True)}


def anchors_of(page):
    """As GitHub derives them from the headings."""
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in sections(page)}


def cells_in(text):
    return [code for language, code in _FENCE.findall(text) if language == "python"]


def cells(page, heading=None):
    """The Python under a heading, or else the page's opening example."""
    if heading:
        return cells_in(sections(page)[heading])
    return next(filter(None, map(cells_in, sections(page).values())))


def set_up_cell():
    """It loads the `model`, `tokenizer` and `inputs` that the other examples use."""
    return cells("docs/profiling.md")[0]
