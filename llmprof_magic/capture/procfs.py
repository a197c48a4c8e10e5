"""Cheap repeated reads of Linux's /proc and /sys files."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from pathlib import Path

ROOT = Path("/")


class KernelFile:
    """A file that stays open, since each system call makes the sampler queue for the GIL."""

    def __init__(self, path: str | Path) -> None:
        self._file = io.FileIO(os.path.join(ROOT, path))  # noqa: PTH118 (pathlib is far slower)
        self._number, self._room = self._file.fileno(), 2048
        self._found = b""

    @classmethod
    def find(cls, path: str | Path, holding: bytes = b"") -> KernelFile | None:
        """Open the file, if this system has it and it contains `holding`."""
        try:
            file = cls(path)
        except OSError:
            return None
        try:
            file._found = file.read()
            if holding in file._found:
                return file
        except OSError:
            pass
        file.close()
        return None

    def read(self) -> bytes:
        # No more room than it needs: a large buffer is mapped and unmapped at every read.
        while len(content := os.pread(self._number, self._room, 0)) == self._room:
            self._room *= 2
        return content

    def probe(self, last: bytes) -> Callable[[], bytes]:
        """A built-in read as far as the last line that starts so, with room for the text to grow.

        A short read is a fifth cheaper, as Python has the memory for it at hand.
        """
        text = self._found
        needed = text.find(b"\n", text.rfind(b"\n" + last) + 1)
        return functools.partial(os.pread, self._number, needed + max(needed // 4, 64), 0)

    def close(self) -> None:
        self._number = -1  # The system will give that number to another file.
        self._file.close()


def number_after(text: bytes, name: bytes) -> int:
    start = text.index(name) + len(name)
    return int(text[start : start + 32].split(maxsplit=1)[0])


def read_text(path: str | Path) -> str:
    """The file's text, or nothing if it cannot be read."""
    try:
        return (ROOT / path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
