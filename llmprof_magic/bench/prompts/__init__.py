"""Reading prompts from text files, tables and JSON."""

import contextlib
import csv
import gzip
import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from llmprof_magic.bench.prompts import json_values, tables
from llmprof_magic.bench.prompts.encodings import encoding_of
from llmprof_magic.bench.prompts.headers import delimited_header
from llmprof_magic.bench.prompts.records import Found, NoPromptError, Prompt, lines_of
from llmprof_magic.core.threads import with_cleanup
from llmprof_magic.data import limits
from llmprof_magic.data.files import users_path
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import MIB, counted
from llmprof_magic.errors import FileError
from llmprof_magic.options import checked_count

_MOST_SKIPPED_AT_START = 1000  # After so many records without a prompt, the column is wrong.
_NOT_TEXT = "it is not text, Parquet, Arrow or xlsx; if it is text, name its encoding (--encoding)"
_CONTROL_CHARACTERS = re.compile(r"[\0-\x06\x0e-\x19]")


class PromptFile(NamedTuple):
    prompts: list[str]
    notes: list[Note]


def read_prompts(
    path: str | os.PathLike[str],
    *,
    column: str | None = None,
    limit: int | None = None,
    encoding: str | None = None,
) -> list[str]:
    """Return the prompts in a file. From a conversation, it takes the user's first turn.

    It reads text, CSV, TSV, JSON, JSON Lines, Parquet, Arrow and xlsx, gzipped or not. An ambiguous
    file raises `FileError`: it never guesses between two columns. Records that have no prompt are
    skipped, with a warning.

    Args:
        column: The column or key, or a path such as "question.stem". The default is the one
            named prompt, text or the like.
        limit: The most prompts to read. The rest of the file is not read.
        encoding: The encoding of a text file. By default it is detected.
    """
    prompts, notes = read_prompt_file(path, column, limit, encoding)
    for note in notes:
        if note.code == "records_skipped":
            warnings.warn(note.message, stacklevel=2)
    return prompts


def read_prompt_file(
    path: str | os.PathLike[str], column: str | None, limit: int | None, encoding: str | None
) -> PromptFile:
    file = users_path(path)
    found = PromptFile([], [])
    limit = None if limit is None else checked_count("limit", limit)
    stack = contextlib.ExitStack()

    def read() -> None:
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        csv.field_size_limit(limits.MAX_TEXT_BYTES)  # The default refuses long prompts.
        content, suffix = _opened(file, stack)
        if read_table := tables.reader_of(content):
            if isinstance(content, gzip.GzipFile):  # Such a reader starts by seeking to the end.
                limits.LimitedFile(content, has_lines=False).check_whole()
            source = read_table(content, column, limit is None)
        else:
            limited = limits.LimitedFile(content, has_lines=suffix != ".json")
            if limit is None:
                limits.check_text(file.stat().st_size, "its text")
                limited.check_whole()
            text = stack.enter_context(_as_text(io.BufferedReader(limited), encoding, found.notes))
            source = _prompts_in(text, suffix, column)
        stack.callback(getattr(source, "close", lambda: None))
        _collect(source, limit, found)

    try:
        with_cleanup(read, stack.close)
    except limits.READ_ERRORS as error:
        found.prompts.clear()  # Or the traceback would keep them.
        cause = limits.cause_of(error)
        if limit is None and isinstance(error, limits.LimitError | MemoryError):
            cause += "; read its first prompts with limit (--limit)"
        raise FileError(f"Cannot read {file.name}: {cause}.") from None
    except UnicodeError as error:
        raise FileError(
            f"Cannot read {file.name}: {error}; name its encoding (--encoding)."
        ) from None
    return found


def _collect(source: Iterator[Found], limit: int | None, found: PromptFile) -> None:
    """Add the prompts to `found`, with a note on the records that have none."""
    characters = skipped = 0
    first_skipped = None
    for number, each in enumerate(source, 1):
        limits.check_records(number)
        if isinstance(each, NoPromptError):
            first_skipped, skipped = first_skipped or each, skipped + 1
            if skipped > _MOST_SKIPPED_AT_START and not found.prompts:
                break
        elif each.strip():
            found.prompts.append(each)
            limits.check_text(characters := characters + len(each), "its text")
            if len(found.prompts) == limit:
                break
    if not found.prompts:
        raise first_skipped or FileError("it holds no prompts")
    if skipped:
        what = counted(skipped, "record")
        message = f"Skipped {what} with no prompt. The first cause: {first_skipped}."
        found.notes.append(Note("records_skipped", message))


def _opened(file: Path, stack: contextlib.ExitStack) -> tuple[IO[bytes], str]:
    """Return the decompressed content as a seekable file, and the suffix of its name."""
    content: IO[bytes] = stack.enter_context(file.open("rb"))
    if not content.seekable():  # A pipe.
        content = io.BytesIO(whole := content.read(limits.MAX_TEXT_BYTES + 1))
        if len(whole) > limits.MAX_TEXT_BYTES:
            raise FileError("it is a pipe of over 256 MiB; shorten it with `head`")
    content = stack.enter_context(limits.unpacked(content))
    return content, Path(file.name.lower().removesuffix(".gz")).suffix


def _as_text(content: IO[bytes], encoding: str | None, notes: list[Note]) -> IO[str]:
    if encoding is None:
        if (encoding := encoding_of(content)) is None:
            raise FileError(_NOT_TEXT)
        if "utf" not in encoding:
            guess = f"The prompts' encoding was guessed as {encoding}. Use --encoding to set it."
            notes.append(Note("encoding_guessed", guess))
    try:
        return io.TextIOWrapper(content, encoding)
    except LookupError:
        raise FileError(f"there is no encoding {encoding!r}") from None


def _prompts_in(text: IO[str], suffix: str, column: str | None) -> Iterator[Found]:
    head = text.read(MIB).lstrip("\ufeff")
    if len(_CONTROL_CHARACTERS.findall(head)) > len(head) / 100:
        raise FileError(_NOT_TEXT)
    is_table = suffix in (".csv", ".tsv", ".tab")
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    if is_json or json_values.opens_with_a_record(head, column, is_named_txt=suffix == ".txt"):
        return json_values.prompts_in(text, column, is_document=suffix == ".json")
    # A spreadsheet's "Unicode Text" is a table in a .txt file.
    if header := delimited_header(head, column, required=is_table or bool(column)):
        return tables.from_delimited(text, header, column)
    return (Prompt(line.strip()) for line in lines_of(text))
