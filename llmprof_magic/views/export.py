"""Saving a run in the format that a file's suffix names."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from llmprof_magic.analysis.figures import Analysis
from llmprof_magic.analysis.tables import samples
from llmprof_magic.errors import FileError
from llmprof_magic.recording import storage
from llmprof_magic.recording.files import check_writable, users_path, write_atomically
from llmprof_magic.recording.units import listed
from llmprof_magic.views.trace import trace_of

# Each writer imports its library when called: together they take seconds to import.


def _json(analysis: Analysis) -> bytes:
    return storage.encode(analysis.recording, analysis.summary)


def _html(analysis: Analysis) -> bytes:
    from llmprof_magic.views.page import page_of

    return page_of(analysis).encode()


def _picture(analysis: Analysis, suffix: str) -> bytes:
    from llmprof_magic.views.panels import chart_of
    from llmprof_magic.views.picture import file_picture

    return file_picture(analysis, chart_of(analysis.recording, 3000), suffix)


def _csv(analysis: Analysis) -> bytes:
    table = samples(analysis.recording)
    # Names come from the file in a loaded result, and a spreadsheet would run one like "=cmd".
    header = [name if name[:1].isalpha() else f"'{name}" for name in table.columns]
    return table.to_csv(index=False, header=header, float_format="%.15g").encode()


_WRITERS: dict[str, Callable[[Analysis], bytes]] = {
    ".trace.json": trace_of,
    ".json": _json,
    ".html": _html,
    ".png": lambda analysis: _picture(analysis, "png"),
    ".svg": lambda analysis: _picture(analysis, "svg"),
    ".csv": _csv,
}


def _ending(target: Path) -> str | None:
    return next((ending for ending in _WRITERS if target.name.lower().endswith(ending)), None)


def checked_target(path: str | os.PathLike[str]) -> Path:
    """The absolute path, which holds if the cell changes folder. Raises `FileError`."""
    target = users_path(path)
    if not _ending(target):
        endings = listed([*list(_WRITERS)[1:], ".trace.json"], "or")
        raise FileError(f"Cannot save {os.fspath(path)!r}: the name must end in {endings}.")
    check_writable(target)
    return target


def save(analysis: Analysis, path: str | os.PathLike[str]) -> Path:
    target = checked_target(path)
    write_atomically(target, _WRITERS[_ending(target) or ""](analysis))
    return target
