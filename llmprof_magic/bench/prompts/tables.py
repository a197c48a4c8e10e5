"""Tables, read in chunks by pandas, pyarrow or openpyxl."""

import contextlib
import csv
import importlib
import io
import itertools
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from llmprof_magic.bench.prompts import headers
from llmprof_magic.bench.prompts.nested import columns_needed, prompts_in_record
from llmprof_magic.bench.prompts.records import (
    Fields,
    Found,
    NoPromptError,
    Prompt,
    conversation_in,
    lines_of,
    names_conversations,
)
from llmprof_magic.data import limits
from llmprof_magic.data.units import MIB
from llmprof_magic.errors import FileError, describe

_CHUNK_ROWS = 64
_BATCH_BYTES = 64 * MIB
_SPARE_COLUMNS = 8  # Spreadsheets leave empty cells at the end of a row.


def reader_of(
    content: IO[bytes],
) -> Callable[[IO[bytes], str | None, bool], Iterator[Found]] | None:
    """Return the reader for a binary format that the first bytes identify, or None.

    Its last argument says whether every row is wanted, so that it can refuse too many at once.
    """
    start = content.read(8)
    content.seek(0)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise FileError("it is an old or locked workbook; save it as xlsx or CSV")
    if start.startswith(b"PK\3\4"):
        return _from_workbook
    if start.startswith(b"PAR1\x15"):
        return _from_parquet
    return _from_arrow if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) else None


@contextlib.contextmanager
def _library(name: str, kind: str) -> Iterator[Any]:
    """Yield an optional library. Any error that it raises is reported as a damaged file."""
    try:
        module = importlib.import_module(name)
    except ImportError as error:  # It may also be installed, and too old for this NumPy.
        command = f"pip install --upgrade {name.partition('.')[0]}"
        raise FileError(f"{kind} needs a library ({describe(error)}): `{command}`") from None
    try:
        yield module
    except (FileError, MemoryError):
        raise
    except Exception as error:
        raise FileError(f"it is damaged, or is not {kind} ({describe(error)})") from None


def _from_parquet(content: IO[bytes], column: str | None, reads_all: bool) -> Iterator[Found]:
    with _library("pyarrow.parquet", "Parquet") as parquet:
        file = parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
        used = columns_needed(file.schema_arrow.names, column)
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        paths = tuple(f"{name}." for name in used)
        needed = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(paths)]
        if reads_all:
            limits.check_records(file.metadata.num_rows)
            limits.check_bytes(sum(chunk.total_uncompressed_size for chunk in needed))
        # A text that repeats is stored once, so every row may be as large as the dictionary.
        largest = max([1, *map(_dictionary_bytes, needed)])
        rows = min(max(_BATCH_BYTES // largest, 1), _CHUNK_ROWS)
        for batch in file.iter_batches(rows, columns=used):
            yield from _from_batch(batch, column)


def _dictionary_bytes(chunk: Any) -> int:
    """Estimate the unpacked size of a Parquet chunk's dictionary, from its share of the chunk."""
    if not chunk.has_dictionary_page:
        return 0
    packed = chunk.data_page_offset - chunk.dictionary_page_offset
    return int(chunk.total_uncompressed_size * packed / max(chunk.total_compressed_size, 1))


def _from_arrow(content: IO[bytes], column: str | None, reads_all: bool) -> Iterator[Found]:
    with _library("pyarrow", "Arrow") as arrow:
        is_stream = content.read(1) == b"\xff"
        content.seek(0)
        # With a memory map, only the parts of a large batch that we use are read.
        mapped = isinstance(content, io.BufferedReader)
        with arrow.memory_map(content.name) if mapped else arrow.PythonFile(content, "r") as source:
            if is_stream:
                batches = arrow.ipc.open_stream(source)
            else:
                file = arrow.ipc.open_file(source)
                batches = map(file.get_batch, range(file.num_record_batches))
            rows = 0
            for batch in batches:
                if reads_all:
                    limits.check_records(rows := rows + batch.num_rows)
                yield from _from_batch(batch, column)


def _from_batch(batch: Any, column: str | None) -> Iterator[Found]:
    names = columns_needed(batch.schema.names, column)
    columns = {name: batch.column(batch.schema.names.index(name)) for name in names}
    if all(each.null_count == batch.num_rows for each in columns.values()):
        yield from itertools.repeat(Prompt(""), batch.num_rows)  # Nulls take no room in a file.
        return
    for row in range(batch.num_rows):  # One at a time, since each may repeat a very long text.
        yield from prompts_in_record({name: c[row].as_py() for name, c in columns.items()}, column)


def _from_workbook(content: IO[bytes], column: str | None, reads_all: bool) -> Iterator[Found]:
    """Read the first sheet that has prompts."""
    with _library("openpyxl", "an xlsx workbook") as openpyxl, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns about styles that it does not know.
        with zipfile.ZipFile(content) as archive:
            sizes = {member.filename: member.file_size for member in archive.infolist()}
        # openpyxl reads the sheets as they are needed, and every other part at once.
        others = sum(size for name, size in sizes.items() if "worksheets/" not in name)
        limits.check_text(others, "its text")
        limits.check_bytes(sum(sizes.values()) if reads_all else others)
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        names: list[str] = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs write wrong ones.
            rows = _rows_of(sheet)
            head = list(itertools.islice(rows, headers.FIRST_ROWS))
            width = max(map(len, head), default=0)
            padded = [row + [""] * (width - len(row)) for row in head]
            found = headers.rows_of(padded, range(1, len(head) + 1))
            if header := headers.header_among(found, column):
                body = itertools.chain(head[header.end :], rows)
                yield from _from_rows(header.cells, body, column)
                return
            names = names or (headers.likeliest(found).cells if found else [])
        Fields.among(names, column)


def _rows_of(sheet: Any) -> Iterator[list[str]]:
    """Yield a sheet's rows as text. Blank ones matter only near the header."""
    for number, row in enumerate(sheet.values, 1):
        limits.check_records(number, "rows")
        if row or number <= headers.FIRST_ROWS:
            yield ["" if cell is None else str(cell) for cell in row]


def from_delimited(text: IO[str], header: headers.Header, column: str | None) -> Iterator[Found]:
    import pandas as pd

    Fields.among(header.cells, column)
    *_, line = itertools.islice(lines_of(text), header.end)
    # Spaces belong to the text, unless the header shows that they were typed around each cell.
    padded = any(cell != cell.strip() for cell in line.rstrip("\n").split(header.delimiter))
    width = len(header.cells)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)
            parts = pd.read_csv(
                text,
                sep=header.delimiter,
                names=range(width + _SPARE_COLUMNS),
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=padded,
                quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
                engine="python",  # The other engines accept a quote that is not doubled.
                chunksize=_CHUNK_ROWS,
            )
            rows = (row for part in parts for row in part.fillna("").to_numpy().tolist())
            yield from _from_rows(header.cells, _checked(rows, header, padded), column)
    except pd.errors.EmptyDataError:
        return
    except (pd.errors.ParserError, csv.Error) as error:
        raise FileError(f"a quote is not closed, or not doubled inside a text ({error})") from None


def _checked(
    rows: Iterable[list[str]], header: headers.Header, padded: bool
) -> Iterator[list[str]]:
    width = len(header.cells)
    for number, row in enumerate(rows, header.end + 1):
        if "".join(row[width:]).strip():
            count = max(index for index, cell in enumerate(row, 1) if cell)
            raise FileError(
                f"row {number} has {count} cells and the header has {width}; "
                f"put quotes around texts that hold {header.delimiter!r}"
            )
        yield [(cell.strip() if padded else cell).rstrip("\x1a") for cell in row[:width]]


def _from_rows(
    names: list[str], rows: Iterable[Sequence[str]], column: str | None
) -> Iterator[Found]:
    fields = Fields.among(names, column)
    header = [name.strip() for name in names]
    has_json = names_conversations(names[fields.prompt])
    for row in rows:
        if [cell.lstrip("\ufeff").strip() for cell in row] != header:  # Joined files repeat it.
            cells = enumerate(row)
            try:
                yield fields.prompt_of(
                    [conversation_in(c) if has_json and n == fields.prompt else c for n, c in cells]
                )
            except NoPromptError as error:
                yield error
