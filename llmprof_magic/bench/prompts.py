"""Reading prompts from text, CSV, TSV and JSON Lines, as people save them."""

import io
import itertools
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from llmprof_magic.bench import prompt_tables
from llmprof_magic.data.files import users_path
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import MIB
from llmprof_magic.errors import FileError

MOST_BYTES = 256 * MIB
_WIDE = ["utf_32", "utf_16", "utf_16_le", "utf_16_be"]
_WINDOWS = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030"]


class PromptFile(NamedTuple):
    prompts: list[str]
    notes: list[Note]


def read_prompts(
    path: str | os.PathLike[str],
    *,
    column: str | None = None,
    limit: int | None = None,
    encoding: str | None = None,
) -> PromptFile:
    """Read a file of prompts, or raise `FileError`. It never guesses between two columns."""
    file = users_path(path)
    try:
        with file.open("rb") as opened:
            too_large = os.fstat(opened.fileno()).st_size > MOST_BYTES
            content = b"" if too_large else opened.read(MOST_BYTES + 1)  # A pipe has no size.
        if too_large or len(content) > MOST_BYTES:
            raise FileError("it is over the limit of 256 MiB; make a file of its first rows")
        text, notes = _decoded(content, encoding)
        found = (prompt.strip() for prompt in _prompts_in(text, file.suffix.lower(), column))
        if prompts := list(itertools.islice(filter(None, found), limit)):
            return PromptFile(prompts, notes)
        raise FileError("it holds no prompts")
    except OSError as error:
        raise FileError(f"Cannot read {file.name}: {error.strerror or error}.") from None
    except FileError as error:
        raise FileError(f"Cannot read {file.name}: {error}.") from None


def _decoded(content: bytes, encoding: str | None) -> tuple[str, list[Note]]:
    if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise FileError("it is a workbook or an archive, not text; save it as CSV")
    name = encoding or _encoding_of(content)
    try:
        text = content.decode(name)
    except LookupError:
        raise FileError(f"there is no encoding {name!r}") from None
    except UnicodeError as error:
        raise FileError(f"it is not valid {name} ({error}); name another with --encoding") from None
    guess = f"The prompts were read as {name}, which is a guess; --encoding names another."
    notes = [] if encoding or "utf" in name else [Note("encoding_guessed", guess)]
    return text.lstrip("\ufeff").rstrip("\x1a"), notes


def _encoding_of(content: bytes) -> str:
    from charset_normalizer import from_bytes

    wide = content.count(0) > len(content) / 5 or content.startswith((b"\xff\xfe", b"\xfe\xff"))
    # No limit on oddness: a prompt may be any text. Valid UTF-8 is never an accident.
    for among in [_WIDE] if wide else [["utf_8"], _WINDOWS]:
        if found := from_bytes(content, cp_isolation=among, threshold=1e9, enable_fallback=False):
            # A short text fits several code pages equally well, and then the commonest wins.
            ranks = [
                (match.chaos, not match.bom, among.index(name))
                for match in found
                for name in match.could_be_from_charset
            ]
            return among[min(ranks)[-1]]
    raise FileError("it is not text in a known encoding; name one with --encoding")


def _prompts_in(text: str, suffix: str, column: str | None) -> Iterator[str]:
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _from_json(text, column)
    # A spreadsheet's "Unicode Text" is a table in a .txt file.
    if suffix in (".csv", ".tsv", ".tab") or column or prompt_tables.has_tabbed_header(text):
        return prompt_tables.column_of(text, column)
    return io.StringIO(text, newline=None)


def _from_json(text: str, column: str | None) -> Iterator[str]:
    """Yield one value after another, on as many lines as each takes; a list gives its items."""
    decoder, end = json.JSONDecoder(), 0
    while start := prompt_tables.NOT_BLANK.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
            for record in value if isinstance(value, list) else [value]:
                if isinstance(record, dict):
                    column = list(record)[prompt_tables.position_of(list(record), column)]
                    record = record[column]
                if not isinstance(record, str | None):
                    raise FileError(f"its prompt is a {type(record).__name__}, not text")
                yield record or ""
        except (ValueError, RecursionError, FileError) as error:
            line = text.count("\n", 0, start.start()) + 1
            cause = error if isinstance(error, FileError) else "it is not valid JSON"
            raise FileError(f"on line {line}, {cause}") from None
