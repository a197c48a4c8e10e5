"""The crash journal: a file that a run keeps up as it goes, so that its data outlasts its process.

Each line is JSON: what one part of the run has gained since that part's last line, or that a result
has "ended". A part is one measured window; a benchmark's result has several, and a sweep has
several results. The writer holds a lock, which the system frees when it dies.
"""

import contextlib
import os
import sys
import threading
import uuid
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec
import platformdirs

from llmprof_magic.core import faults
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import start_thread
from llmprof_magic.core.undo import Changes
from llmprof_magic.data import storage
from llmprof_magic.data.open_calls import OpenCalls
from llmprof_magic.data.recording import Snapshot

_FIRST_LINE_TIMEOUT_S = 2.0  # A network disk may hang. After this, the run starts without it.
_FIRST_READINGS_S = 1.0
WRITE_EVERY_S = 1.75  # So that a crash loses at most 2 s.
NEW = ".journal"
SEEN = ".recovered"
# This process's own journals. It must not open them: closing any handle would release the lock.
own_files: set[str] = set()
_ENCODER = msgspec.json.Encoder(enc_hook=array.tolist)


def folder() -> Path:
    chosen = os.environ.get("LLMPROF_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("llmprof-magic")


@dataclass(eq=False)
class _Part:
    snapshot: Callable[[], Snapshot]
    position: dict[str, int]
    written: dict[object, int] = field(default_factory=dict)
    """How many items of each list, track and set of passes are in the file."""
    open_calls: OpenCalls = field(default_factory=OpenCalls)
    ended: bool = False

    def end(self) -> None:
        self.ended = True
        # Stopping has sorted them or moved them onto a GPU's clock, so write them all again.
        self.written |= {"calls": 0, "spans": 0, "visits": 0, "stays": 0}

    def next_line(self) -> bytes:
        written = {}

        def unwritten(key: object, length: int) -> slice:
            written[key] = length
            return slice(self.written.get(key, 0), length)

        recording, unfinished = self.snapshot()
        finished, gained = recording.timelines(), unfinished.timelines()
        starts = {}
        for name in finished | gained:
            items = finished.get(name, [])
            rows = unwritten(name, len(items))
            starts[name] = rows.start
            gained[name] = items[rows] + gained.get(name, [])
        first_open = len(gained["calls"]) - len(unfinished.calls)
        open_calls = OpenCalls(unfinished.calls, first_open)
        gained["calls"][first_open:], links = open_calls.shortened(self.open_calls)
        fields = vars(recording.with_timelines(gained)) | {
            "label": recording.label.encode(errors="replace").decode(),
            "source": recording.source[unwritten("source", len(recording.source))],
            "functions": recording.functions[unwritten("functions", len(recording.functions))],
            "tracks": {
                name: track.plain(unwritten(("track", name), len(track)))
                for name, track in recording.tracks.items()
            },
            "passes": [
                each.part(unwritten(("passes", number), len(each.tokens)))
                for number, each in enumerate(recording.passes)
            ],
        }
        document = storage.header("profile") | {"recording": fields}
        counts = {name: written[name] for name in ("calls", "spans")}
        entry = {**self.position, **starts, "finished": counts, "links": links, "gained": document}
        line = _ENCODER.encode(entry)
        self.written |= written  # Last, so that after a fault the next line has it all.
        self.open_calls = open_calls
        return line + b"\n"


class JournalWriter:
    """Appends the lines of a run to a file, which it never keeps open and never removes.

    That suits a followed child, which may close every descriptor and reuse the numbers.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position: dict[str, int] = {}
        """What each line of the latest part says of its place."""
        self._due = Clock.monotonic() + _FIRST_READINGS_S
        self._parts: list[_Part] = []
        self._count = self._result = 0
        self._closed = False
        self._writing = threading.Lock()

    def add_part(self, snapshot: Callable[[], Snapshot], *, warmup: bool) -> None:
        """Begin the next part, which also says that the one before has ended."""
        for part in self._parts[-1:]:
            part.end()
        self.position = {"result": self._result, "part": self._count, "warm": warmup}
        self._parts.append(_Part(snapshot, self.position))
        self._count += 1

    def end_result(self, *, interrupted: bool = False) -> None:
        """Say that the parts so far make a whole result, and write it at once."""
        for part in self._parts:
            part.end()
        if self._parts:
            ending = {"result": self._result, "ended": "interrupted" if interrupted else "finished"}
            try:
                self.write(_ENCODER.encode(ending) + b"\n")
            except Exception as error:
                faults.report("Writing the journal", error)
        self._result += 1

    def due_in_s(self) -> float:
        return max(self._due - Clock.monotonic(), 0.0)

    def write(self, last_line: bytes = b"") -> float:
        """Write what is new, and return the seconds until the next write."""
        self._due = Clock.monotonic() + WRITE_EVERY_S
        if self._closed or not self._writing.acquire(blocking=False):
            return WRITE_EVERY_S
        try:
            for part in list(self._parts):
                ended, line = part.ended, part.next_line()
                self._append(line)
                if ended:
                    self._parts.remove(part)
            if last_line:
                self._append(last_line)
        except OSError as error:
            faults.logger.info("This run has no crash journal: %s", error)
            self._closed = True
        finally:
            self._writing.release()
            if self._closed:
                self.close()
        return self.due_in_s()

    def _append(self, line: bytes) -> None:
        with self.path.open("ab", 0) as file:
            _write_whole(file, line)

    def close(self) -> None:
        self._closed = True


class Journal(JournalWriter):
    """A new file in the cache folder, where `recover` looks. Whoever makes one closes it."""

    def __init__(self) -> None:
        super().__init__(folder() / f"{round(Clock.unix() * 1e9)}-{uuid.uuid4().hex}{NEW}")
        self._file: IO[bytes] | None = None
        self._pid = os.getpid()
        self._changes = Changes()

    def add_part(self, snapshot: Callable[[], Snapshot], *, warmup: bool) -> None:
        """A result's first line is written at once, so that even an early crash leaves a trace."""
        is_first = self.position.get("result") != self._result
        super().add_part(snapshot, warmup=warmup)
        if is_first:
            due = self._due
            with contextlib.suppress(RuntimeError):  # No thread can be made.
                start_thread("journal", self._write_first_line).join(_FIRST_LINE_TIMEOUT_S)
            self._due = due  # That line has no readings, so it does not put off those that do.

    def _write_first_line(self) -> None:
        with contextlib.suppress(Exception):  # The next write tries again, and reports it.
            self.write()

    def _append(self, line: bytes) -> None:
        if self._file is None:
            own_files.add(self.path.name)
            self._file = create(self.path)
            self._changes.push(self._file.close)
        _write_whole(self._file, line)

    def close(self) -> None:
        """Remove the file. If a write is hanging, that write removes it when it returns."""
        super().close()
        if os.getpid() != self._pid or not self._writing.acquire(blocking=False):
            return
        try:
            file, self._file = self._file, None
            self._parts.clear()
            if file:
                # Unlink it while it is locked, so that nobody recovers it. Windows must close it.
                for step in (self.path.unlink, self._changes.undo, self.path.unlink):
                    with contextlib.suppress(OSError):
                        step()
            own_files.discard(self.path.name)
        finally:
            self._writing.release()


def _write_whole(file: IO[bytes], line: bytes) -> None:
    if file.write(line) != len(line):
        raise OSError("the disk is full")


def create(path: Path) -> IO[bytes]:
    """Make a private, unbuffered file, and lock it to show that its writer is alive."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    file = os.fdopen(os.open(path, flags, 0o600), "wb", 0)
    try:
        lock(file, exclusive=True)
    except OSError:
        file.close()
        raise
    return file


def lock(file: IO[bytes], *, exclusive: bool) -> None:
    """Lock a file. Unlike flock's, this lock is not inherited by a fork, which may live on."""
    if sys.platform != "win32":
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH | fcntl.LOCK_NB)
