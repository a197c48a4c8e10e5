"""The front door for IPython: the magics, running a cell under them, and the workbench."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmprof_magic.notebook.panel import Workbench


def workbench(models: str | Sequence[str] | None = None, **options: Any) -> Workbench:
    """A panel over `compare_models`. It runs in the background; `.result` is the `Comparison`.

    `models`, `prompts`, `dtypes`, `batch_sizes`, `max_new_tokens`, `repeat`, `device` and `chat`
    fill its fields in. Other options of `compare_models` apply as they are.
    """
    from llmprof_magic.notebook.panel import Workbench  # ipywidgets is slow to import.

    return Workbench(models, **options)
