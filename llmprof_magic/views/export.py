"""Saving a result in the format that a file's suffix names."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmprof_magic.analysis import tables
from llmprof_magic.analysis.contrast import Contrast
from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.errors import FileError
from llmprof_magic.recording import storage
from llmprof_magic.recording.files import check_writable, users_path, write_atomically
from llmprof_magic.recording.units import listed
from llmprof_magic.views.trace import trace_of

if TYPE_CHECKING:
    import pandas as pd

Result = Analysis | Contrast

# Each writer imports its library when called: together they take seconds to import.


def _json(result: Result) -> bytes:
    if isinstance(result, Contrast):
        return storage.encode(result.lineup, {"table": result.rows})
    return storage.encode(result.recording, {"summary": result.summary})


def _html(result: Result) -> bytes:
    from llmprof_magic.views import page
    from llmprof_magic.views.comparison import card

    return (card.page_of(result) if isinstance(result, Contrast) else page.page_of(result)).encode()


def _picture(result: Result, suffix: str) -> bytes:
    from llmprof_magic.views.comparison import card
    from llmprof_magic.views.panels import chart_of
    from llmprof_magic.views.picture import file_picture

    if isinstance(result, Contrast):
        return card.file_picture(result, suffix)
    return file_picture(result, chart_of(result.recording, 3000), suffix)


def _parts(result: Result) -> dict[str, Analysis]:
    if isinstance(result, Contrast):
        return {entry.label: entry.analysis for entry in result.entries}
    return {result.recording.label: result}


def _main_table(result: Result) -> bytes:
    if isinstance(result, Contrast):
        return _csv(tables.comparison(result).reset_index())
    return _csv(tables.samples(result.recording))


def _requests(result: Result) -> bytes:
    import pandas as pd

    parts = {label: tables.requests(analysis) for label, analysis in _parts(result).items()}
    return _csv(pd.concat(parts, names=["label"]).reset_index("label"))


def _csv(table: pd.DataFrame) -> bytes:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run a label or a name such as "=cmd"."""
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        return f"'{value}" if risky else value

    for name in table.select_dtypes(exclude="number").columns:
        table[name] = table[name].map(as_text)
    text = table.rename(columns=as_text).to_csv(index=False, float_format="%.15g")
    return text.encode(errors="replace")


_WRITERS: dict[str, Callable[[Result], bytes]] = {
    ".json": _json,
    ".html": _html,
    ".png": lambda result: _picture(result, "png"),
    ".svg": lambda result: _picture(result, "svg"),
    ".csv": _main_table,
    ".requests.csv": _requests,
    ".trace.json": lambda result: trace_of(_parts(result)),
}
ENDINGS = listed(list(_WRITERS), "or")


def _ending(target: Path) -> str:
    return max((end for end in _WRITERS if target.name.lower().endswith(end)), key=len, default="")


def checked_target(path: str | os.PathLike[str]) -> Path:
    """The absolute path, which holds if the cell changes folder. Raises `FileError`."""
    target = users_path(path)
    if not _ending(target):
        raise FileError(f"Cannot save {os.fspath(path)!r}: the name must end in {ENDINGS}.")
    check_writable(target)
    return target


def save(result: Result, path: str | os.PathLike[str]) -> Path:
    target = checked_target(path)
    write_atomically(target, _WRITERS[_ending(target)](result))
    return target
