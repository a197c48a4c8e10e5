"""Finding and reading the journals of processes that have died."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import msgspec

from llmprof_magic.errors import FileError
from llmprof_magic.recording import storage
from llmprof_magic.recording.inference import Passes
from llmprof_magic.recording.journal import NEW, SEEN, folder, lock, ours
from llmprof_magic.recording.model import Recording
from llmprof_magic.recording.stitch import with_warmups

KEPT_S = 7 * 24 * 3600


def orphans(*, unseen_only: bool = False) -> Iterator[Path]:
    """The journals whose writers have died, oldest first. Old ones are removed on the way."""
    with contextlib.suppress(OSError):
        for path in sorted(folder().iterdir()):
            theirs = path.suffix in (NEW, SEEN) and path.name not in ours
            if theirs and _is_orphan(path) and (path.suffix == NEW or not unseen_only):
                yield path


def _is_orphan(path: Path) -> bool:
    try:
        status = path.stat()
        if not path.is_file():
            return False
        if sys.platform == "win32":
            path.rename(path)  # It fails while another process has the file open.
        expired = time.time() - status.st_mtime > KEPT_S
        if status.st_size:  # An empty one may be about to be locked.
            with path.open("rb") as file:
                lock(file, exclusive=False)
        if expired:
            path.unlink()
    except OSError:
        return False
    return bool(status.st_size) and not expired


def take(path: Path) -> list[Recording]:
    """Whatever lines are whole. The file stays until it expires, but is no longer news."""
    results: dict[int, tuple[dict[int, Recording], dict[int, Recording]]] = {}
    faults = (OSError, ValueError, LookupError, TypeError, FileError, msgspec.MsgspecError)
    with contextlib.suppress(*faults, OverflowError, RecursionError), path.open("rb") as file:
        for line in file:
            entry = json.loads(line)
            gained = cast(Recording, storage.from_document(entry["gained"]))
            measured, warm = results.setdefault(entry.get("result", 0), ({}, {}))
            parts = warm if entry.get("warm") else measured
            if earlier := parts.get(entry["part"]):
                _append(earlier, gained, entry["calls"], entry["spans"])
            parts[entry["part"]] = gained
    with contextlib.suppress(OSError):
        path.rename(path.with_suffix(SEEN))
    recordings = [
        with_warmups([*measured.values()], [*warm.values()])
        for measured, warm in results.values()
        if measured or warm
    ]
    for last in recordings[-1:]:
        last.status = "crashed"
        last.calls.sort(key=lambda call: call.start_s)
        last.note("Its process died. The last second or two are missing, and so the true peaks.")
    return recordings


def _append(earlier: Recording, gained: Recording, calls: int, spans: int) -> None:
    """Makes `gained` the whole. What was still open in `earlier` is in `gained` again."""
    for kept, new, count in (
        (earlier.calls, gained.calls, calls),
        (earlier.spans, gained.spans, spans),
    ):
        cast(list[Any], kept)[count:] = new
    gained.calls, gained.spans = earlier.calls, earlier.spans
    if earlier.runs is not None:
        earlier.runs += gained.runs or []
        gained.runs = earlier.runs
    for name, track in earlier.tracks.items():
        if name in gained.tracks:
            track.extend(gained.tracks[name])
        gained.tracks[name] = track
    for before, after in zip(earlier.passes, gained.passes, strict=False):
        _join(before, after)


def _join(before: Passes, after: Passes) -> None:
    for name in ("start_s", "duration_s", "tokens"):
        getattr(before, name).extend(getattr(after, name))
        setattr(after, name, getattr(before, name))
