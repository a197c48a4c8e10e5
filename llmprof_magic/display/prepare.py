"""The work that the live chart needs before a cell starts. It is done at `%load_ext`.

Anything that only the finished card needs, such as matplotlib, waits until the first card.
"""

import functools
from typing import Any

from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.display.page import in_colab, notebook_shell
from llmprof_magic.render.backends import html
from llmprof_magic.render.backends.runtime import runtime


@functools.cache
def prepare() -> None:
    """Import the widgets, and send the page the runtime."""
    uninterrupted(_prepare)


def _prepare() -> None:
    from llmprof_magic.display import live, widget  # noqa: F401

    runtime()
    widget.send_runtime()
    if in_colab():
        notebook_shell().kernel.comm_manager.register_target("llmprof-magic", _answer_colab)
    html.compile_templates("parts", "live", "head", "tiles", "progress")


def _answer_colab(comm: Any, _: object) -> None:
    """Send the runtime to js/colab.js."""
    comm.send(runtime())
    comm.close()
