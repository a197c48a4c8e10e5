"""The result of `Profile.replay`."""

import os
from pathlib import Path
from typing import Any

from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.api.result import Result
from llmprof_magic.data.files import write_atomically
from llmprof_magic.data.recording import Recording
from llmprof_magic.display.card import Bundle
from llmprof_magic.errors import FileError
from llmprof_magic.render.backends import html
from llmprof_magic.render.formats import checked_target
from llmprof_magic.render.reports.replay import ReplayView


class Replay(Result):
    """A slider through one request. A notebook shows it, and `save` writes it as a page."""

    _data: Recording

    def __init__(
        self,
        recording: Recording,
        request: int | None,
        words: list[str] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._data = recording
        self._view = ReplayView(Analysis(recording), request, tokenizer, words)

    def _other_arguments(self) -> tuple[Any, ...]:
        return self._view.number, self._view.words

    def html(self) -> str:
        return str(self._view.html())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write this replay alone, as .html that needs no kernel."""
        if not os.fspath(path).lower().endswith(".html"):
            raise FileError(f"Cannot save {os.fspath(path)!r}: a replay is saved as .html.")
        target = checked_target(path)
        write_atomically(target, html.page(self._data.label, self._view.html(), {}))
        return target

    def __repr__(self) -> str:
        return self._view.title

    def _bundle(self) -> Bundle:
        return {"text/html": self.html()}, {}
