"""The package's own errors. Each message is one line that names the cause."""


class LLMProfError(Exception):
    """Base of every error that llmprof-magic raises on purpose."""


class OptionError(LLMProfError, ValueError):
    """An option or argument was wrong. Nothing has run."""


class FileError(LLMProfError):
    """A result could not be saved or loaded."""


def describe(error: BaseException) -> str:
    """Put an exception on one line, for a note."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")[:200]
