"""The package's own errors, and what any exception says about how a run ended."""

import re
from typing import Literal


class LLMProfError(Exception):
    """Base of every error that llmprof-magic raises on purpose. Its message is one line."""


class OptionError(LLMProfError, ValueError):
    """An option or argument was wrong. Nothing has run."""


class FileError(LLMProfError):
    """A result could not be saved or loaded."""


class RegressionError(LLMProfError, AssertionError):
    """A row of a comparison is worse than its baseline, by more than the tolerance."""


def describe(error: BaseException) -> str:
    """Put an exception on one line, for a note."""
    try:
        message = str(error)
    except Exception:  # The user's class may have a broken `__str__`.
        message = ""
    return " ".join(f"{type(error).__name__}: {message}".split()).rstrip(":.")[:200]


def exit_status(error: BaseException | None) -> Literal["ok", "interrupted", "error"]:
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
