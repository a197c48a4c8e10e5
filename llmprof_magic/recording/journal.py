"""A file that a run keeps up as it goes, so that its evidence outlasts its process.

Each line is JSON: what one part of the run has gained since that part's last line. A part is one
measured window; a benchmark's result has several, and a sweep has several results. The writer holds
a lock, which the system frees when it dies.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import uuid
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from llmprof_magic.recording import storage
from llmprof_magic.recording.model import Progress, Recording

_FIRST_S, _EVERY_S = 1.0, 1.75
NEW, SEEN = ".journal", ".recovered"
# Ours are known by name: a process may take its own lock, and closing any handle would free it.
ours: set[str] = set()
_ENCODER = msgspec.json.Encoder(enc_hook=array.tolist)


def folder() -> Path:
    chosen = os.environ.get("LLMPROF_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("llmprof-magic")


@dataclass
class _Part:
    recording: Recording
    progress: Callable[[], Progress]
    place: dict[str, int]
    written: dict[Any, int] = field(default_factory=dict)
    """How much of each list, track and set of passes."""
    ended: bool = False

    def fresh(self, key: Any, length: int) -> slice:
        first, self.written[key] = self.written.get(key, 0), length
        return slice(first, length)


class Journal:
    """No file exists before the first `write`. After a fault it does nothing more."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _FIRST_S
        self._parts: dict[int, _Part] = {}
        self._count = self._result = 0
        self._file: Any = None
        self._path: Path | None = None
        self._closed = False
        self._pid = os.getpid()
        self._writing = threading.Lock()

    def add(self, recording: Recording, progress: Callable[[], Progress], *, warm: bool) -> None:
        """Its next part begins, and so the earlier ones have ended."""
        if part := self._parts.get(self._count - 1):
            part.ended, part.progress = True, part.recording.whole
            part.written |= {"calls": 0, "spans": 0}  # Its end has put them in another order.
        place = {"result": self._result, "part": self._count, "warm": warm}
        self._parts[self._count] = _Part(recording, progress, place)
        self._count += 1

    def next_result(self) -> None:
        """The parts so far make a finished result."""
        self._result += 1

    def due_in_s(self) -> float:
        return max(self._due - time.monotonic(), 0.0)

    def write(self) -> None:
        self._due = time.monotonic() + _EVERY_S
        if self._closed or not self._writing.acquire(blocking=False):
            return
        try:
            for number, part in list(self._parts.items()):
                ended = part.ended
                line = _ENCODER.encode(_gains(part)) + b"\n"
                if self._opened().write(line) != len(line):
                    raise OSError("the disk is full")
                if ended:
                    del self._parts[number]
        except Exception:
            self._closed = True
        finally:
            self._writing.release()
            if self._closed:
                self.close()

    def _opened(self) -> Any:
        if self._file is None:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            self._path = folder() / f"{time.time_ns()}-{uuid.uuid4().hex}{NEW}"
            ours.add(self._path.name)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            self._file = os.fdopen(os.open(self._path, flags, 0o600), "wb", 0)
            lock(self._file, exclusive=True)
        return self._file

    def close(self) -> None:
        """Remove the file. A write that hangs is not waited for: it comes here when it returns."""
        self._closed = True
        if os.getpid() != self._pid or not self._writing.acquire(blocking=False):
            return
        try:
            file, path, self._file, self._path = self._file, self._path, None, None
            self._parts.clear()
            # First while it is locked, so that nobody takes it; Windows needs it closed.
            for step in (path and path.unlink, file and file.close, path and path.unlink):
                with contextlib.suppress(OSError):
                    if step:
                        step()
            ours.discard(path.name if path else "")
        finally:
            self._writing.release()


def _gains(part: _Part) -> dict[str, Any]:
    recording = part.recording
    progress, runs = part.progress(), recording.runs
    calls = part.fresh("calls", len(progress.calls) - progress.open_calls)
    spans = part.fresh("spans", len(progress.spans) - progress.open_spans)
    tracks = {
        name: track.plain(part.fresh(("track", name), len(track)))
        for name, track in list(recording.tracks.items())
    }
    passes = [
        each.part(part.fresh(("passes", number), len(each.tokens)))
        for number, each in enumerate(progress.passes)
    ]
    gained = vars(recording) | {
        "wall_s": progress.elapsed_s,
        "counters": progress.counters or recording.counters,
        "environment": progress.environment or recording.environment,
        "tracks": tracks,
        "calls": progress.calls[calls.start :],
        "spans": progress.spans[spans.start :],
        "passes": passes,
        "runs": None if runs is None else runs[part.fresh("runs", len(runs))],
        "label": recording.label.encode(errors="replace").decode(),
    }
    document = storage.header("profile") | {"recording": gained}
    return {**part.place, "calls": calls.start, "spans": spans.start, "gained": document}


def lock(file: Any, *, exclusive: bool) -> None:
    """Unlike flock's, this lock is not inherited by a forked worker, which may live on."""
    if sys.platform != "win32":
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH | fcntl.LOCK_NB)
