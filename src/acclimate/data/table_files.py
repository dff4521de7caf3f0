"""One parser for each kind of table file. Cells of text files and workbooks stay as typed."""

import codecs
import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as pyarrow_csv
from pyarrow import feather, parquet
from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum

from acclimate.console import warn
from acclimate.data import archives
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.errors import AcclimateError

# Which encoding a file of text has.

BLOCKS_SAMPLED = 8
ADVICE = "If that is garbled, save it as UTF-8, or give adapt its --encoding."
_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SEPARATOR = re.compile(rb'[,;\t\r\n"]')


def _is_utf8(content: bytes) -> bool:
    with suppress(UnicodeError):
        # Incremental, because a sample may end in the middle of a character.
        codecs.getincrementaldecoder("utf-8")("surrogatepass").decode(content)
        return b"\0" not in content[:100]
    return False


def encoding_of(content: bytes, stated: str | None) -> str | None:
    """None if it is not text. A run keeps `stated`, so it yields to a file that is Unicode."""
    if _is_utf8(content) and not (stated and content.isascii()):
        return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    if stated and not content.startswith(_MARKS):
        return stated
    import chardet

    if b"\0" not in content:  # Digits and repeats would drown the few letters that tell.
        cells = dict.fromkeys(_SEPARATOR.split(content))
        content = b" ".join(cell for cell in cells if not cell.isascii())
    return chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]


def is_guess(encoding: str, stated: str | None) -> bool:
    return encoding != stated and not encoding.lower().startswith("utf")


def telling_words(text: str) -> str:
    """A few that between them hold many different accents, to show how a guess came out."""
    words = dict.fromkeys(word[:30] for word in re.split(r'[\s,;|"]+', text) if not word.isascii())
    seen = set(map(chr, range(128)))
    chosen = []
    for word in words:
        if not seen.issuperset(word):
            seen.update(word)
            chosen.append(repr(word))
    return ", ".join(chosen[:5])


def table_encoding(path: Path, name: str, stated: str | None) -> str:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 16) + file.readline(), b"")
        telling = (block for block in blocks if not block.isascii() or b"\0" in block)
        sample = b"".join(islice(telling, BLOCKS_SAMPLED))
    found = encoding_of(sample, stated) or "utf-8"
    if is_guess(found, stated):
        words = telling_words(sample.decode(found, "replace"))
        warn(f"{name} is not UTF-8. Read as {found}, it has {words}. {ADVICE}")
    return found


def whole_characters(text: str) -> str:
    """A text cut in the middle of an emoji ends in half a character, which Arrow refuses."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# How wide a table may be, and how much of a long one is in memory at once.

MAX_COLUMNS = 20_000
CELLS_IN_PART = 2_000_000
T = TypeVar("T")


def check_width(columns: int, name: object) -> None:
    if columns > MAX_COLUMNS + 2:  # A label and an identifier come on top.
        raise AcclimateError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")


def gathered(pieces: Iterable[T], cells: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups of at least CELLS_IN_PART, unless there is only one: a last few never stand alone."""
    full: list[T] = []
    held: list[T] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        if (count := count + cells(piece)) >= CELLS_IN_PART:
            if full:
                yield full
            full, held, count = held, [], 0
    if full or held:
        yield full + held


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return map(pa.Table.from_batches, gathered(batches, lambda one: len(one) * one.num_columns))


# Records, in JSON files and in memory.

EXACT_IN_FLOAT64 = 2**53
DEEPEST = 100
"""Python parses deeper records than it can then print or compare."""


def with_whole_characters(value: Any, depth: int = 0) -> Any:
    """`value`, with any half of a character mended in the texts and keys inside it."""
    if depth > DEEPEST:
        raise RecursionError
    if isinstance(value, str):
        return value if value.isascii() else whole_characters(value)
    if isinstance(value, Mapping):
        return {
            with_whole_characters(key): with_whole_characters(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "U"):
        return [with_whole_characters(item, depth + 1) for item in value]
    return value


def from_records(records: Sequence[Any], columns: list[str] | None = None) -> pd.DataFrame:
    frame = pd.DataFrame(records, columns=columns)
    for name, cells in frame.select_dtypes("floating").items():
        if cells.abs().max() >= EXACT_IN_FLOAT64:  # A gap makes pandas round whole numbers.
            frame[name] = pd.Series([record.get(name) for record in records], dtype=object)
    return frame


def from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    frame = pd.DataFrame(columns)
    for name, cells in frame.select_dtypes("floating").items():
        if cells.abs().max() >= EXACT_IN_FLOAT64:
            frame[name] = pd.Series(columns[name], frame.index, object)
    return frame


def parse_json(text: str) -> Any:
    value = json.loads(text)
    may_be_odd = "\\ud" in text or "\\uD" in text or text.count("[") + text.count("{") > DEEPEST
    return with_whole_characters(value) if may_be_odd else value


def _record(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not every entry is a record")
    return value


def _lines(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _record(parse_json(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON ({error.msg})") from error


def _has_a_record_a_line(path: Path, encoding: str) -> bool:
    """Files named .json and .jsonl each come in both forms."""
    with path.open(encoding=encoding) as file:
        lines = (line.strip() for line in file if line.strip())
        first, is_alone = next(lines, "{}"), next(lines, None) is None
    if is_alone and path.suffix.lower() == ".json":
        return False
    with suppress(json.JSONDecodeError):
        return first.startswith("{") and isinstance(json.loads(first), dict)
    return False


def _from_document(document: Any) -> pd.DataFrame:
    """A list of records, alone or under "data"; or pandas' columns, or its split form."""
    if isinstance(document, list):
        return from_records(list(map(_record, document)))
    rows = _record(document).get("data")
    if isinstance(rows, list) and rows:
        if isinstance(rows[0], dict):
            return _from_document(rows)
        if isinstance(names := document.get("columns"), list):
            return from_records([dict(zip(names, row, strict=True)) for row in rows])
    if document and all(isinstance(column, list | dict) for column in document.values()):
        return from_columns(document)
    return from_records([document])


def read(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    return _whole(path, table_encoding(path, name, reading.encoding))


def _whole(path: Path, encoding: str) -> pd.DataFrame:
    if _has_a_record_a_line(path, encoding):
        return from_records(list(_lines(path, encoding)))
    return _from_document(parse_json(path.read_text(encoding)))


def read_in_parts(path: Path, name: str, reading: Reading) -> Iterator[pd.DataFrame]:
    """Every part has every key, since a record may leave out a missing value."""
    encoding = table_encoding(path, name, reading.encoding)
    if not _has_a_record_a_line(path, encoding):
        yield _whole(path, encoding)
        return
    keys = dict.fromkeys(key for record in _lines(path, encoding) for key in record)
    records = _lines(path, encoding)
    for part in gathered(records, lambda _: 4 * len(keys)):  # Python's objects are large.
        yield from_records(part, list(keys))


# Parquet, Feather and Arrow tables, with the class names that Hugging Face keeps beside them.

SPARK_DATES = {"coerce_int96_timestamp_unit": "us"}
"""In Arrow's own choice, nanoseconds, the year 9999 wraps round to 1816."""


def _class_names(schema: pa.Schema, reading: Reading) -> dict[str, list[str]]:
    note = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    if not (reading.names_classes or re.search(r'"_type": "(Image|Audio)"', json.dumps(note))):
        return {}  # Older runs had the names only beside files.
    found = {}
    for column, kind in note.get("info", {}).get("features", {}).items():
        if isinstance(kind, list):  # A list of classes, in the older of its two notations.
            kind = {"feature": kind[0]}
        kind = kind.get("feature", kind) if isinstance(kind, dict) else {}
        if kind.get("_type") == "ClassLabel" and kind.get("names"):
            found[column] = kind["names"]
    return found


def _named(numbers: pd.Series, names: list[str]) -> pd.Series:
    """Hugging Face's -1, for no label, becomes a gap."""
    name_of = dict(enumerate(names))

    def named(cell: Any) -> Any:
        if isinstance(cell, np.ndarray):
            return list(map(named, cell))
        return cell if isinstance(cell, str) else name_of.get(cell)

    return numbers.map(named)


def _would_be_rounded(cells: pa.ChunkedArray) -> bool:
    """A gap makes pandas hold whole numbers as floats."""
    if not (pa.types.is_integer(cells.type) and 0 < cells.null_count < len(cells)):
        return False
    return max(map(abs, pc.min_max(cells).as_py().values())) >= EXACT_IN_FLOAT64


def _without_nested_dtypes(table: pa.Table) -> pa.Table:
    """pandas notes types such as struct<a: int64>[pyarrow], and cannot then read them back."""
    if not (note := table.schema.pandas_metadata):
        return table
    for column in note.get("columns", []):
        if "<" in str(column.get("numpy_type"))[1:]:
            column["numpy_type"] = "object"
    return table.replace_schema_metadata(table.schema.metadata | {b"pandas": json.dumps(note)})


def from_arrow(table: pa.Table, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    table = _without_nested_dtypes(table)
    frame = table.to_pandas(integer_object_nulls=any(map(_would_be_rounded, table.columns)))
    for column, names in _class_names(table.schema, reading).items():
        if column in frame:
            frame[column] = _named(frame[column], names)
    return frame


def read_parquet(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    with parquet.ParquetFile(path, **SPARK_DATES) as file:
        check_width(file.metadata.num_columns, name)
        return from_arrow(file.read(), reading)


def read_parquet_in_parts(path: Path, name: str, reading: Reading) -> Iterator[pd.DataFrame]:
    with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, **SPARK_DATES) as file:
        check_width(columns := file.metadata.num_columns, name)
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        batches, done = file.iter_batches(max(1, CELLS_IN_PART // columns // 4)), 0
        for table in joined(batches):
            frame = from_arrow(table, reading)
            for index in indices:
                if isinstance(index, dict):  # A range is stored by its ends, and not in the rows.
                    whole = pd.RangeIndex(index["start"], index["stop"], index["step"])
                    frame.index = whole[done : done + len(frame)].rename(index["name"])
            done += len(frame)
            yield frame


def read_feather(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    """Also Arrow's stream format, in which Hugging Face's `save_to_disk` writes."""
    with path.open("rb") as file:
        is_stream = file.read(4) == b"\xff" * 4
        file.seek(0)
        table = pa.ipc.open_stream(file).read_all() if is_stream else feather.read_table(file)
    return from_arrow(table, reading)


# Whether quotation marks enclose a delimited file's cells, or are only part of their text.
#
# Taken for the start of a quoted cell, a stray mark joins every row up to the next one into a cell.

LONGEST_CELL = 1 << 24
STANDARD: dict[str, Any] = {}
BACKSLASHES = {"escape_char": "\\"}
"""As Spark and MySQL write a quotation mark inside a cell."""
UNQUOTED = {"quote_char": False}


@dataclass
class _Rows:
    """What a strict parser finds."""

    count: int = 0
    width: int = 0
    spanning: int = 0
    """How many take several lines."""
    are_even: bool = True
    has_escapes: bool = False
    broken_at: int | None = None
    """The line of the first row whose quotation marks do not pair up."""

    @property
    def are_sound(self) -> bool:
        return self.are_even and self.broken_at is None


def _blocks(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.read(1 << 20) + file.readline(), "")


def _quotes_end_on_their_line(file: TextIO, delimiter: str) -> bool:
    """True of most files, and far quicker to tell than by parsing."""
    mark = re.escape(delimiter).replace("\\\t", r"\t")
    cell = rf'(?:"(?:[^"\n]|"")*" *|[^"\n{mark}][^\n{mark}]*)?'
    whole = rf"\A{cell}(?:[\n{mark}]{cell})*\z"
    return all(
        '"' not in block or pc.match_substring_regex(pa.scalar(block), whole).as_py()
        for block in _blocks(file)
    )


def _parsed(file: TextIO, delimiter: str, **dialect: Any) -> _Rows:
    rows, line = _Rows(), 0
    reader = csv.reader(file, delimiter=delimiter, **dialect)
    usual_limit = csv.field_size_limit(LONGEST_CELL)
    try:
        for cells in reader:
            if text := "".join(cells).strip():
                rows.width = rows.width or len(cells)
                rows.count += 1
                rows.spanning += reader.line_num > line + 1
                rows.are_even &= len(cells) == rows.width
                rows.has_escapes |= reader.line_num > line + 1 and '"' in text
            line = reader.line_num
    except csv.Error:
        rows.broken_at = line + 1
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def quoting_of(open_text: Callable[[], TextIO], delimiter: str, name: str) -> dict[str, Any]:
    """Arrow's options for the reading that accounts for every line."""
    with open_text() as file:
        if _quotes_end_on_their_line(file, delimiter):
            return STANDARD

    def parsed(**dialect: Any) -> _Rows:
        with open_text() as file:
            return _parsed(file, delimiter, **dialect)

    quoted = parsed(strict=True)
    if not quoted.are_sound and parsed(strict=True, escapechar="\\").are_sound:
        return BACKSLASHES
    lines = parsed(quoting=csv.QUOTE_NONE)
    if quoted.are_sound:
        if lines.are_sound and lines.width > 1 and lines.count > quoted.count:
            return _either(quoted, lines, name)
        return STANDARD
    if lines.are_sound:
        return UNQUOTED
    if quoted.broken_at and parsed().spanning:
        raise AcclimateError(
            f"Cannot read {name}: a cell on line {quoted.broken_at:,} opens with a quotation mark "
            'that is not closed at its end. Remove the mark, or quote the cell and write each " '
            'inside it as "".'
        )
    return STANDARD


def _either(quoted: _Rows, lines: _Rows, name: str) -> dict[str, Any]:
    """Both readings give a table. A real cell is unlikely to hold a whole row of it."""
    holds_rows = lines.count - quoted.count > quoted.spanning and not quoted.has_escapes
    chosen, other = (lines, quoted) if holds_rows else (quoted, lines)
    meaning = "are part of the text" if holds_rows else "enclose cells of several lines"
    warn(
        f"{name} is read as {chosen.count - 1:,} rows, taking it that its quotation marks "
        f"{meaning}. If it should have {other.count - 1:,}, save it as Parquet or JSON Lines."
    )
    return UNQUOTED if holds_rows else STANDARD


# CSV and TSV files, with every cell as typed.

BLOCK = 1 << 23
"""Bytes. No row may be longer, and Arrow reads dozens of them ahead."""
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Dialect:
    options: tuple[pyarrow_csv.ReadOptions, pyarrow_csv.ParseOptions, pyarrow_csv.ConvertOptions]
    padding: int
    """How many of the rows that Arrow gives are only blank lines at the end of the file."""


def _delimiter(header: str, below: str, usual: str) -> str:
    candidates = [mark for mark in DELIMITERS if mark in header] or [usual]
    if len(candidates) == 1:
        return candidates[0]
    import clevercsv  # Takes longer to import than most tables take to read.

    sample = (header + below).replace("\0", "")[: 1 << 14]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=candidates)
    return str((dialect and dialect.delimiter) or usual)


def _blank_lines_around(file: TextIO) -> tuple[int, int]:
    above, below = sum(1 for _ in takewhile(str.isspace, file)), 0
    for line in file:
        below = below + 1 if line == "\n" else 0
    return above, below


def _is_double_spaced(path: Path) -> bool:
    """As Python's csv module leaves a file on Windows."""
    with path.open("rb") as file:
        return file.readline().endswith(b"\r\r\n")


def _dialect(path: Path, name: str, reading: Reading, in_parts: bool = False) -> _Dialect:
    encoding = table_encoding(path, name, reading.encoding)
    open_text = partial(path.open, "r", encoding=encoding, errors="replace")
    with open_text() as text:
        lines = (line for line in text if line.strip())
        header, below = next(lines, ""), "".join(islice(lines, 20))
    delimiter = _delimiter(header, below, "\t" if path.suffix.lower() == ".tsv" else ",")
    check_width(header.count(delimiter) + 1, name)

    block = BLOCK // 4 if in_parts and len(below) < BLOCK // 200 else BLOCK
    blocks = pyarrow_csv.ReadOptions(block_size=block, encoding=encoding)
    parsing = pyarrow_csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" " + DELIMITERS) else "skip",
        **quoting_of(open_text, delimiter, name),
    )
    with pyarrow_csv.open_csv(path, blocks, parsing) as head:
        names = head.schema.names
    padding = 0
    if len(names) == 1 and not _is_double_spaced(path):  # A blank line is then an empty cell.
        parsing.ignore_empty_lines = False
        with open_text() as text:
            blocks.skip_rows, padding = _blank_lines_around(text)
    as_typed = pyarrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return _Dialect((blocks, parsing, as_typed), padding)


def _frame(table: pa.Table, padding: int) -> pd.DataFrame:
    # Numbered for the conversion, since older releases of Arrow refuse repeated names.
    numbered = table.rename_columns(list(map(str, range(table.num_columns))))
    numbered = numbered.slice(0, max(0, len(table) - padding))
    frame = numbered.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return frame.set_axis(table.column_names, axis=1)


def delimited_read(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    dialect = _dialect(path, name, reading)
    return _frame(pyarrow_csv.read_csv(path, *dialect.options), dialect.padding)


def delimited_read_in_parts(path: Path, name: str, reading: Reading) -> Iterator[pd.DataFrame]:
    dialect = _dialect(path, name, reading, in_parts=True)
    with pyarrow_csv.open_csv(path, *dialect.options) as batches:
        for table, following in pairwise(chain(joined(batches), [None])):
            yield _frame(table, dialect.padding if following is None else 0)


# One parser for each kind of table file. Cells of text files and workbooks stay as typed.

_READING_ERRORS = (
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    ValueError,
    OSError,
    RecursionError,
)


def _read_workbook(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as parts:
            archives.check_size(path, sum(part.file_size for part in parts.infolist()))
    with pd.ExcelFile(path, engine="calamine") as file:
        shown = [
            sheet.name
            for sheet in file.book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
        sheets = pd.read_excel(file, shown, header=None, dtype=str, na_filter=False)
    filled = {title: cells for title, cells in sheets.items() if cells.size}
    if not filled:
        return pd.DataFrame()
    # Beside the data, a workbook often has a smaller sheet of notes or of column meanings.
    title = max(filled, key=lambda title: filled[title].size)
    if len(filled) > 1:
        warn(
            f"{name} has {len(filled)} sheets; reading the largest, {title!r}. To use another, "
            "save it as a file of its own."
        )
    rows = filled[title].loc[(filled[title] != "").any(axis=1).idxmax() :]
    return rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)


PARSERS: dict[str, Callable[[Path, str, Reading], pd.DataFrame]] = {
    **dict.fromkeys((".csv", ".tsv"), delimited_read),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".feather", ".arrow"), read_feather),
}
_IN_PARTS = {
    delimited_read: delimited_read_in_parts,
    read: read_in_parts,
    read_parquet: read_parquet_in_parts,
}


def is_table_file(path: Path) -> bool:
    plain = Path(path.stem) if path.suffix.lower() in archives.COMPRESSIONS else path
    return plain.suffix.lower() in PARSERS


@contextmanager
def _opened(path: Path) -> Iterator[Path]:
    try:
        with archives.decompressed(path) as plain:
            yield plain
    except AcclimateError:
        raise
    except _READING_ERRORS as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error, path)}") from error


def parse(path: Path, reading: Reading) -> pd.DataFrame:
    with _opened(path) as plain:
        return PARSERS.get(plain.suffix.lower(), delimited_read)(plain, str(path), reading)


def parse_in_parts(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """The rows of `parse`, with few in memory at once where the format allows."""
    with _opened(path) as plain:
        whole = PARSERS[plain.suffix.lower()]
        if whole in _IN_PARTS and plain.stat().st_size > CELLS_IN_PART:
            yield from _IN_PARTS[whole](plain, str(path), reading)
        else:
            yield whole(plain, str(path), reading)


def _cause(error: Exception, path: Path) -> str:
    detail = " ".join(str(error).split())[:160]
    if isinstance(error, UnicodeError) or "UTF8" in detail:
        return "it is not text, or not all in one encoding. Give --encoding, or save it as UTF-8."
    if isinstance(error, RecursionError):
        return f"its records are nested over {DEEPEST} deep. Give one flat record a row."
    if "straddl" in detail:
        return (
            f"a row is longer than {BLOCK >> 22} MB. Shorten its longest cell, or save "
            "the table as Parquet."
        )
    if "columns, got" in detail:
        return (
            f"a line has more or fewer cells than the first ({detail}). A title above the header, "
            "a sep= line, a note below the table or unquoted commas in a cell cause this. Keep "
            "only the header and the rows."
        )
    if ".json" in path.name.lower() or path.suffix.lower() == ".ndjson":
        return f"{detail}. Give one record a line, or a list of records."
    return f"{detail}."
