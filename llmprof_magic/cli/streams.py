"""Printing to a standard output that may lack some letters, or may have lost its reader."""

import codecs
import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import TextIO

_HANDLER = "llmprof_magic.stand_in"
# One character for each, so that the columns of a table stay in line.
_STAND_INS = {
    "≈": "~",
    "≤": "<",
    "±": "~",
    "\N{MULTIPLICATION SIGN}": "x",
    "°": " ",
    "★": "*",
    "•": "*",
    "▸": ">",
    "↵": "/",
    "↳": ">",
    "✓": "+",
    "✗": "x",
    "µ": "u",
    "\N{EN DASH}": "-",
    "·": "-",
    "…": ".",
    "“": '"',
    "”": '"',
}


class ReaderGoneError(Exception):
    """Nothing reads standard output any more, as under `| head`."""


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end]
    return "".join(_STAND_INS.get(letter, "?") for letter in missing), error.end


@contextlib.contextmanager
def printing(stream: TextIO | None = None) -> Iterator[None]:
    """Let a block print any text to a stream, or to stdout. Both are left as they were found."""
    stream = stream or sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        with contextlib.redirect_stdout(stream):
            yield
        return
    codecs.register_error(_HANDLER, _stand_in)
    errors = stream.errors
    try:
        stream.reconfigure(errors=_HANDLER)
        try:
            with contextlib.redirect_stdout(stream):
                yield
        finally:
            stream.reconfigure(errors=errors)  # This also flushes it.
    except OSError as error:
        if not _is_dead_pipe(stream, error):
            raise
        with contextlib.suppress(OSError):  # Or Python would flush, and fail, again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise ReaderGoneError from None


def _is_dead_pipe(stream: TextIO, error: OSError) -> bool:
    if error.errno == errno.EINVAL and error.filename is None:  # Windows has this for EPIPE.
        with contextlib.suppress(OSError):
            return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def first_open(*streams: TextIO | None) -> TextIO | None:
    """Return the first stream that a script has neither closed nor detached from its buffer."""
    for stream in streams:
        with contextlib.suppress(ValueError):
            if stream and not getattr(stream, "closed", False):
                return stream
    return None
