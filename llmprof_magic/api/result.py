"""What all results have in common: how they are shown, pickled and saved."""

import os
from pathlib import Path
from typing import Any

from llmprof_magic.core.threads import uninterrupted
from llmprof_magic.data import storage
from llmprof_magic.display.card import Bundle, bundle_of, for_notebook
from llmprof_magic.display.page import notebook_shell
from llmprof_magic.render import formats
from llmprof_magic.render.spec.report import Report
from llmprof_magic.render.text import text_of


class Displayed:
    """An object that a notebook shows with interactive charts, and a terminal as its `repr`."""

    def _bundle(self) -> Bundle:
        """Return what a notebook shows. The plain text defaults to the `repr`."""
        raise NotImplementedError

    def _repr_mimebundle_(self, **_: Any) -> Bundle | dict[str, Any]:
        data, metadata = for_notebook(self._bundle) if notebook_shell() else ({}, {})
        data = data if "text/plain" in data else data | {"text/plain": repr(self)}
        return (data, metadata) if metadata else data

    def _repr_html_(self) -> str | None:
        """Return the card for a host with no IPython kernel, such as marimo. No terminal asks."""
        data, _ = uninterrupted(self._bundle)
        return data.get("text/html")


class Result(Displayed):
    """Plain data, and a report of it. A subclass takes the data as its first argument."""

    _data: storage.Result

    def _report(self) -> Report:
        raise NotImplementedError

    def _shown_report(self) -> Report:
        """Return the report for the notebook that made this result. It is never saved."""
        return self._report()

    def _other_arguments(self) -> tuple[Any, ...]:
        """Return the constructor's arguments after the data, for pickling."""
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle holds the saved format, so that it still opens after our classes change.
        return unpickle, (type(self), storage.to_document(self._data), *self._other_arguments())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write .json (everything), .html, .md, .png, .svg, .csv or .requests.csv.

        A .trace.json is for Perfetto, and a .speedscope.json has the call tree, for speedscope.
        A .csv holds a profile's samples, a comparison's table or a trace's operators.
        Returns the path. If saving fails, `FileError` is raised and an earlier file is unchanged.
        """
        return formats.save(self._report(), path)

    def __repr__(self) -> str:
        return text_of(self._report().card())

    def _bundle(self) -> Bundle:
        return bundle_of(self._shown_report())


def unpickle(result_class: Any, document: dict[str, Any], *arguments: Any) -> Any:
    return result_class(storage.from_document(document), *arguments)
