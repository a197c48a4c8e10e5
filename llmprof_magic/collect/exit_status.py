"""What an exception says about how a run ended."""

from __future__ import annotations

import re
from typing import Literal

from llmprof_magic.data.recording import Status
from llmprof_magic.errors import describe


def exit_status(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "ok"
    return failure_status(error)


def failure_status(error: BaseException) -> Literal["interrupted", "error"]:
    # By name, so that a script's profile need not import asyncio.
    cancelled = type(error).__name__ == "CancelledError"
    return "interrupted" if cancelled or isinstance(error, KeyboardInterrupt) else "error"


def is_out_of_memory(error: BaseException) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    words = "out of memory|(can't|cannot|not enough|failed to) (allocate )?memory"
    said = isinstance(error, RuntimeError | OSError) and re.search(words, describe(error), re.I)
    return isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__ or bool(said)
