"""What an exception says about how a run ended."""

from __future__ import annotations

import re
from typing import Literal

from llmprof_magic.errors import describe, is_interrupt
from llmprof_magic.recording.model import Status


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "ok"
    return failure_of(error)


def failure_of(error: BaseException) -> Literal["interrupted", "error"]:
    return "interrupted" if is_interrupt(error) else "error"


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    words = "out of memory|(can't|cannot|not enough|failed to) (allocate )?memory"
    said = isinstance(error, RuntimeError | OSError) and re.search(words, describe(error), re.I)
    return isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__ or bool(said)
