"""Finding and reading the journals of processes that have died."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from llmprof_magic.core.clock import Clock
from llmprof_magic.data import late_samples
from llmprof_magic.data.journal import NEW, SEEN, folder, lock, own_files
from llmprof_magic.data.journal_reader import GrowingFile, JournalReader
from llmprof_magic.data.merge import merge_blocks
from llmprof_magic.data.recording import Recording

_EXPIRY_S = 7 * 24 * 3600
HOW_TO_RECOVER = "import llmprof_magic; llmprof_magic.recover()"
_CRASHED = "Its process died. The last second or two are missing, so peaks may be low."
_NOTHING_KEPT = "Nothing was kept of this run: its process died before any reading was saved."


def orphans(*, unseen_only: bool = False) -> Iterator[Path]:
    """Yield the journals whose writers have died, oldest first, and remove expired ones."""
    with contextlib.suppress(OSError):
        for path in folder().glob(f"*{late_samples.LATE}"):
            _is_orphan(path)
        for path in sorted(folder().iterdir()):
            theirs = path.suffix in (NEW, SEEN) and path.name not in own_files
            if theirs and _is_orphan(path) and (path.suffix == NEW or not unseen_only):
                yield path


def _is_orphan(path: Path) -> bool:
    """Return whether its writer has died. One that has expired is removed, and does not count."""
    try:
        status = path.stat()
        if not path.is_file():
            return False
        if sys.platform == "win32":
            path.rename(path)  # It fails while another process has the file open.
        expired = Clock.unix() - status.st_mtime > _EXPIRY_S
        if status.st_size:  # An empty one may be about to be locked.
            with path.open("rb") as file:
                lock(file, exclusive=False)
        if expired:
            path.unlink()
    except OSError:
        return False
    return bool(status.st_size) and not expired


def read(path: Path) -> list[Recording]:
    """Rebuild a journal's recordings from its whole lines, and mark the file as seen."""
    reader = JournalReader()
    for file in (path, *late_samples.paths_for(path)):
        reader.read_on(GrowingFile(file))
    results: dict[int, tuple[list[Recording], list[Recording]]] = {}
    for part in reader.parts.values():
        results.setdefault(part.result, ([], []))[part.is_warmup].append(part.recording)
    endings = reader.endings
    with contextlib.suppress(OSError):
        path.rename(path.with_suffix(SEEN))
    recordings = {number: merge_blocks(*blocks) for number, blocks in results.items()}
    for number, recording in recordings.items():
        if endings.get(number) == "interrupted":
            recording.status = "interrupted"
        elif number not in endings and number == max(recordings):
            recording.status = "crashed"
            recording.calls.sort(key=lambda call: call.start_s)
            recording.note("crashed", _CRASHED if has_readings(recording) else _NOTHING_KEPT)
    return list(recordings.values())


def has_readings(recording: Recording) -> bool:
    """Return whether a run got further than the line that its journal begins with."""
    return any(each.wall_s for each in (recording, recording.warmup) if each)
