"""Parsing table files: delimited text, workbooks, JSON, Parquet and Feather.

Cells of text files and workbooks stay as typed, so that 007 is not 7. Each parser yields the
table in parts of about `part_cells` cells, or whole if its format does not allow that.
"""

import codecs
import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from math import inf
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from pyarrow import feather, parquet
from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum

from acclimate.console import warn
from acclimate.data import archives
from acclimate.data.numbers import warn_of_unclear_points
from acclimate.data.options import DEFAULT_READING, Reading
from acclimate.errors import AcclimateError

MAX_COLUMNS = 20_000
CELLS_AT_ONCE = 2_000_000
"""How much of a long table is worked on at a time, which bounds the memory that it takes."""
Parts = Iterator[pd.DataFrame]
T = TypeVar("T")


def check_width(columns: int, name: object) -> None:
    """Refuse a table with too many columns. A label and an id may come on top of the limit."""
    if columns > MAX_COLUMNS + 2:
        raise AcclimateError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")


def gathered(pieces: Iterable[T], cells: Callable[[T], int], least: float) -> Iterator[list[T]]:
    """Yield the pieces in one or more groups of at least `least` cells, if there are that many.

    The last few pieces join the group before them: a few rows alone say too little about how a
    column is written.
    """
    full: list[T] = []
    filling: list[T] = []
    count = 0
    for piece in pieces:
        filling.append(piece)
        count += cells(piece)
        if count >= least:
            if full:
                yield full
            full, filling, count = filling, [], 0
    yield full + filling


def _arrow_tables(batches: Iterable[Any], schema: pa.Schema, cells: float) -> Iterator[pa.Table]:
    for group in gathered(batches, lambda batch: len(batch) * len(schema), cells):
        yield pa.Table.from_batches(group, schema)


# Encodings

ADVICE = "If these words look wrong, convert the data to UTF-8, or give --encoding to adapt."
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def encoding_of(content: bytes, stated: str | None) -> str | None:
    """Return the encoding of a file that holds `content`, or None if it is not text.

    A run applies its --encoding to later inputs too, so `stated` is ignored for a Unicode file.
    """
    with suppress(UnicodeError):
        # Incremental, because a sample may end in the middle of a character.
        codecs.getincrementaldecoder("utf-8")("surrogatepass").decode(content)
        if b"\0" not in content[:100] and not (stated and content.isascii()):
            return "utf-8-sig"
    if stated and not content.startswith(_BYTE_ORDER_MARKS):
        return stated
    import chardet

    if b"\0" not in content:  # Digits and repeats would outweigh the few special letters.
        cells = dict.fromkeys(re.split(rb'[,;\t\r\n"]', content))
        content = b" ".join(cell for cell in cells if not cell.isascii())
    return chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]


def is_guess(encoding: str, stated: str | None) -> bool:
    """Return whether the user should be warned that `encoding` may be wrong."""
    return encoding != stated and not encoding.lower().startswith("utf")


def telling_words(text: str) -> str:
    """List a few words with different accents, to show how a guessed encoding came out."""
    words = {max(word): word[:30] for word in re.split(r'[\s,;|"]+', text) if not word.isascii()}
    return ", ".join(map(repr, islice(words.values(), 5)))


def _table_encoding(path: Path, name: str, stated: str | None) -> str:
    """Return the file's encoding, judged by its first few blocks that are not plain ASCII."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 16) + file.readline(), b"")
        not_ascii = (block for block in blocks if not block.isascii() or b"\0" in block)
        sample = b"".join(islice(not_ascii, 8))
    found = encoding_of(sample, stated) or "utf-8"
    if is_guess(found, stated):
        words = telling_words(sample.decode(found, "replace"))
        warn(f"{name} is not UTF-8. It is read as {found}, which gives {words}. {ADVICE}")
    return found


# CSV and TSV

DELIMITERS = ",;\t|"
LONGEST_ROW = 1 << 21
"""In bytes. Arrow cannot read a row that is longer than one of its blocks."""


def _delimiter(lines: list[str], usual: str) -> str:
    candidates = [mark for mark in DELIMITERS if lines and mark in lines[0]] or [usual]
    if len(candidates) == 1:
        return candidates[0]
    import clevercsv  # Takes longer to import than most tables take to read.

    dialect = clevercsv.Sniffer().sniff("".join(lines).replace("\0", "")[: 1 << 14], candidates)
    return str((dialect and dialect.delimiter) or usual)


def _has_plain_quotes(file: TextIO, delimiter: str) -> bool:
    """Return whether the file can be read in only one way. This is a quick path: most can.

    Each quoted cell must close on its line, and not with a mark that a backslash may escape.
    """
    mark = re.escape(delimiter).replace("\\\t", r"\t")
    cell = rf'(?:"(?:(?:[^"\n]|"")*(?:[^"\n\\]|""))?" *|[^"\n{mark}][^\n{mark}]*)?'
    cells = rf"\A{cell}(?:[\n{mark}]{cell})*\z"
    blocks = iter(lambda: file.read(LONGEST_ROW) + file.readline(), "")
    return all(pc.match_substring_regex(text, cells).as_py() for text in blocks if '"' in text)


def _is_standard(open_text: Callable[[], TextIO], delimiter: str) -> bool:
    """Return whether every mark encloses a cell or is doubled inside one, as CSV writers do it."""
    is_inside = False
    with open_text() as file:
        for line in file:
            for before in line.split('"')[:-1]:
                if not is_inside and before and not before.endswith(delimiter):
                    return False
                is_inside = not is_inside
    return True


@dataclass
class _Trial:
    """What Python's parser finds in a file, under one interpretation of its quotation marks."""

    rows: int = 0
    widths: set[int] = field(default_factory=set)
    spanning: int = 0
    """How many rows take several lines."""
    has_inner_marks: bool = False
    """Whether such a row has a quotation mark in its text, which shows that it was written so."""
    broken_at: int = 0
    """The line on which the marks fail to pair up, if they do."""

    @property
    def is_table(self) -> bool:
        return len(self.widths) == 1 and not self.broken_at


def _try_reading(open_text: Callable[[], TextIO], delimiter: str, **dialect: Any) -> _Trial:
    trial, line = _Trial(), 0
    csv.field_size_limit(max(csv.field_size_limit(), 8 * LONGEST_ROW))
    with open_text() as file, suppress(csv.Error):
        reader = csv.reader(file, delimiter=delimiter, **dialect)
        for cells in reader:
            if text := "".join(cells).strip():
                trial.rows += 1
                trial.widths.add(len(cells))
                trial.spanning += reader.line_num > line + 1
                trial.has_inner_marks |= reader.line_num > line + 1 and '"' in text
            line = reader.line_num
        return trial
    trial.broken_at = line + 1
    return trial


def _quoting(open_text: Callable[[], TextIO], delimiter: str, name: str) -> dict[str, Any]:
    """Return Arrow's options for the file's quotation marks.

    Arrow takes a stray mark for the start of a cell, and silently joins all the rows up to the next
    one. So each reading is tried with Python's strict parser first.
    """
    with open_text() as file:
        if _has_plain_quotes(file, delimiter):
            return {}
        file.seek(0)
        has_escapes = any('\\"' in line for line in file)
    attempt, unquoted = partial(_try_reading, open_text, delimiter), {"quote_char": False}
    quoted = attempt(strict=True)
    if has_escapes:  # Spark and MySQL write \" where others write "".
        escaped = attempt(strict=True, escapechar="\\")
        is_cut = escaped.rows != quoted.rows and not _is_standard(open_text, delimiter)
        if escaped.is_table and (is_cut or not quoted.is_table):
            return {"escape_char": "\\"}
    lines = attempt(quoting=csv.QUOTE_NONE)
    if lines.is_table and not quoted.is_table:
        return unquoted
    if quoted.broken_at and attempt().spanning:
        raise AcclimateError(
            f"Cannot read {name}: a cell on line {quoted.broken_at:,} opens with a quotation mark "
            'that is not closed at its end. Remove the mark, or quote the cell and write each " '
            'inside it as "".'
        )
    if not (lines.is_table and lines.widths != {1} and lines.rows > quoted.rows):
        return {}
    # Both readings give a table. A real cell is unlikely to hold a whole row of it.
    looks_joined = lines.rows - quoted.rows > quoted.spanning and not quoted.has_inner_marks
    chosen, other = (lines, quoted) if looks_joined else (quoted, lines)
    meaning = "are part of the text" if looks_joined else "enclose cells of several lines"
    warn(
        f"{name} is read as {chosen.rows - 1:,} rows, assuming that its quotation marks "
        f"{meaning}. If it should have {other.rows - 1:,}, save it as Parquet or JSON Lines."
    )
    return unquoted if looks_joined else {}


def _read_delimited(path: Path, name: str, reading: Reading, part_cells: float) -> Parts:
    encoding = _table_encoding(path, name, reading.encoding)
    open_text = partial(path.open, "r", encoding=encoding, errors="replace")
    with open_text() as text, path.open("rb") as file:
        lines = list(islice(filter(str.strip, text), 21))
        is_double_spaced = file.readline(LONGEST_ROW).endswith(b"\r\r\n")  # By Python on Windows.
    delimiter = _delimiter(lines, "\t" if path.suffix.lower() == ".tsv" else ",")
    check_width("".join(lines[:1]).count(delimiter) + 1, name)

    # Arrow reads dozens of blocks ahead. Small ones save memory, but are slow for wide rows.
    has_small_blocks = part_cells < inf and sum(map(len, lines)) < LONGEST_ROW / 50
    blocks = arrow_csv.ReadOptions(
        block_size=LONGEST_ROW if has_small_blocks else 4 * LONGEST_ROW,
        encoding=encoding.removesuffix("-sig"),  # Arrow skips the mark itself, and far quicker.
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" " + DELIMITERS) else "skip",
        **_quoting(open_text, delimiter, name),
    )
    names, blank_at_end = arrow_csv.open_csv(path, blocks, parsing).schema.names, 0
    if len(names) == 1 and not is_double_spaced:  # A blank line is then an empty cell.
        with open_text() as text:
            blocks.skip_rows = len(list(takewhile(str.isspace, text)))
            for line in text:
                blank_at_end = blank_at_end + 1 if line == "\n" else 0
        parsing.ignore_empty_lines = False

    as_typed = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    with arrow_csv.open_csv(path, blocks, parsing, as_typed) as batches:
        tables = _arrow_tables(batches, batches.schema, part_cells)
        for number, (table, following) in enumerate(pairwise(chain(tables, [None]))):
            assert table is not None
            if delimiter == ";" and not number:
                warn_of_unclear_points(table[: CELLS_AT_ONCE // len(names)], name)
            rows = table[: len(table) - blank_at_end] if following is None else table
            # Numbered for the conversion, since older releases of Arrow refuse repeated names.
            rows = rows.rename_columns(list(map(str, range(len(names)))))
            frame = rows.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
            yield frame.set_axis(names, axis=1)


# Workbooks


def _read_workbook(path: Path, name: str, reading: Reading, part_cells: float) -> Parts:
    """Yield the largest visible sheet. Smaller ones usually hold notes or the columns' meanings."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            archives.check_zip(path, archive)
    with pd.ExcelFile(path, engine="calamine") as file:
        shown = [
            sheet.name
            for sheet in file.book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
        sheets = pd.read_excel(file, shown, header=None, dtype=str, na_filter=False)
    if not (filled := [title for title in sheets if sheets[title].size]):
        raise AcclimateError(f"There are no rows in {name}.")
    title = max(filled, key=lambda title: sheets[title].size)
    if len(filled) > 1:
        warn(
            f"{name} has {len(filled)} sheets. The largest, {title!r}, is read. To use another, "
            "save it as a file of its own."
        )
    rows = sheets[title].loc[(sheets[title] != "").any(axis=1).idxmax() :]
    yield rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)


# JSON, and records in memory

EXACT_IN_FLOAT64 = 2**53
MAX_DEPTH = 100
"""Python parses deeper records than it can then print or compare."""


def with_whole_characters(value: Any, depth: int = 0) -> Any:
    """Return `value` with any half of a character replaced, in all the texts and keys inside it.

    A text that was cut in the middle of an emoji ends in such a half, which Arrow refuses.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        keys = map(with_whole_characters, value)
        return dict(zip(keys, with_whole_characters(list(value.values()), depth), strict=True))
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "U"):
        return [with_whole_characters(item, depth + 1) for item in value]
    return value


def parse_json(text: str) -> Any:
    """Parse JSON into values that the rest of acclimate can safely handle."""
    value = json.loads(text)
    if "\\ud" in text or "\\uD" in text:
        return with_whole_characters(value)
    level = [value]  # A level at a time, which keeps the loop over a table's cells in C.
    for _ in range(MAX_DEPTH + 1):
        if {list, dict}.isdisjoint(map(type, level)):
            return value
        nested = (
            one.values() if type(one) is dict else one for one in level if type(one) in (list, dict)
        )
        level = list(chain.from_iterable(nested))
    raise RecursionError


def exact_frame(data: Any, columns: list[str] | None = None) -> pd.DataFrame:
    """Return a DataFrame of records or of columns, in which no long whole number is rounded.

    pandas turns whole numbers into floats if there is a gap among them, which merges long ids.
    """
    frame = pd.DataFrame(data, columns=columns)
    floats = (name for name, dtype in frame.dtypes.items() if dtype == np.float64)
    if rounded := [name for name in floats if (abs(frame[name].values) >= EXACT_IN_FLOAT64).any()]:
        frame[rounded] = pd.DataFrame(data, columns=columns, dtype=object)[rounded]
    return frame


def _record(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not every entry is a record")
    return value


def _json_lines(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _record(parse_json(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON ({error.msg})") from error


def _is_json_lines(path: Path, encoding: str) -> bool:
    """Return whether the file is JSON Lines. Files named .json and .jsonl come in both forms."""
    with path.open(encoding=encoding) as file, suppress(json.JSONDecodeError):
        first, *more = list(islice(filter(str.strip, file), 2)) or ["{}"]
        return bool(more or path.suffix.lower() != ".json") and isinstance(json.loads(first), dict)
    return False


def _json_rows(document: Any) -> Any:
    """Return the records or the columns of a JSON document, in any of the forms of pandas."""
    if isinstance(document, list):
        return list(map(_record, document))
    rows, names = _record(document).get("data"), document.get("columns")
    if isinstance(rows, list) and rows:
        if isinstance(rows[0], dict):
            return _json_rows(rows)
        if isinstance(names, list):
            return [dict(zip(names, row, strict=True)) for row in rows]
    are_columns = all(isinstance(column, list | dict) for column in document.values())
    return document if are_columns else [document]


def _read_json(path: Path, name: str, reading: Reading, part_cells: float) -> Parts:
    encoding = _table_encoding(path, name, reading.encoding)
    if not _is_json_lines(path, encoding):
        yield exact_frame(_json_rows(parse_json(path.read_text(encoding))))
    elif part_cells == inf:
        yield exact_frame(list(_json_lines(path, encoding)))
    else:
        # Every part gets every key, since a record may leave out a missing value.
        keys = list(dict.fromkeys(chain.from_iterable(_json_lines(path, encoding))))
        # A Python object takes several times the memory of a cell.
        for records in gathered(_json_lines(path, encoding), lambda _: 4 * len(keys), part_cells):
            yield exact_frame(records, keys)


# Parquet, Feather and Arrow


def _hugging_face_classes(notes: Mapping[bytes, bytes]) -> Iterator[tuple[str, dict[int, str]]]:
    """Yield each column of numbered classes, with the name of each number."""
    features = json.loads(notes.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, kind in features.items():
        # A list of classes has two notations.
        kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel" and kind.get("names"):
            yield column, dict(enumerate(kind["names"]))


def _class_named(cell: Any, names: dict[int, str]) -> Any:
    """Return the name of a numbered class. Hugging Face's -1, for no label, becomes a gap."""
    if isinstance(cell, np.ndarray):
        return [_class_named(one, names) for one in cell]
    return cell if isinstance(cell, str) else names.get(cell)


def _would_be_rounded(cells: pa.ChunkedArray) -> bool:
    if not (pa.types.is_integer(cells.type) and 0 < cells.null_count < len(cells)):
        return False
    return max(map(abs, pc.min_max(cells).as_py().values())) >= EXACT_IN_FLOAT64


def from_arrow(table: pa.Table, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """Convert an Arrow table, keeping long whole numbers and Hugging Face's class names."""
    notes = table.schema.metadata or {}
    if b"pandas" in notes:  # It notes types such as struct<a: int64>, and cannot read them back.
        plain = re.sub(rb'("numpy_type": ?")[^"]+<[^"]*', rb"\1object", notes[b"pandas"])
        table = table.replace_schema_metadata(notes | {b"pandas": plain})
    frame = table.to_pandas(integer_object_nulls=any(map(_would_be_rounded, table.columns)))
    for column, names in _hugging_face_classes(notes):
        if reading.names_classes and column in frame:
            frame[column] = frame[column].map(partial(_class_named, names=names))
    return frame


def _read_parquet(path: Path, name: str, reading: Reading, part_cells: float) -> Parts:
    # In Arrow's own unit for Spark's dates, nanoseconds, the year 9999 wraps round to 1816.
    options = {"coerce_int96_timestamp_unit": "us", "buffer_size": 1 << 16, "pre_buffer": False}
    with parquet.ParquetFile(path, **options) as file:
        check_width(columns := file.metadata.num_columns, name)
        if part_cells == inf:
            yield from_arrow(file.read(), reading)
            return
        # pandas stores an index that is a range by its ends alone, and not in the rows.
        indexes, done = (file.schema_arrow.pandas_metadata or {}).get("index_columns", []), 0
        batches = file.iter_batches(max(1, CELLS_AT_ONCE // columns // 4))
        for table in _arrow_tables(batches, file.schema_arrow, part_cells):
            frame = from_arrow(table, reading)
            for ends in (index for index in indexes if isinstance(index, dict) and index["name"]):
                whole = pd.RangeIndex(ends["start"], ends["stop"], ends["step"], name=ends["name"])
                frame.index = whole[done : done + len(frame)]
            done += len(frame)
            yield frame


def _read_feather(path: Path, name: str, reading: Reading, part_cells: float) -> Parts:
    """Read a Feather file, or the Arrow stream that Hugging Face's `save_to_disk` writes."""
    with path.open("rb") as file:
        is_stream = file.peek().startswith(b"\xff" * 4)
        table = pa.ipc.open_stream(file).read_all() if is_stream else feather.read_table(file)
    yield from_arrow(table, reading)


# Any table file

PARSERS = {
    **dict.fromkeys((".csv", ".tsv"), _read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".feather", ".arrow"), _read_feather),
}
_READING_ERRORS = (pa.ArrowException, CalamineError, ValueError, RecursionError, *archives.DAMAGE)


def is_table_file(path: Path) -> bool:
    """Return whether the file is named as a table is, compressed or not."""
    plain = Path(path.stem) if path.suffix.lower() in archives.COMPRESSIONS else path
    return plain.suffix.lower() in PARSERS


def parse(path: Path, reading: Reading, in_parts: bool = False) -> Parts:
    """Yield the file's table: whole, or with few of its rows in memory at once."""
    try:
        with archives.decompressed(path) as plain:
            parser = PARSERS.get(plain.suffix.lower(), _read_delimited)
            is_long = in_parts and plain.stat().st_size > CELLS_AT_ONCE
            yield from parser(plain, str(path), reading, CELLS_AT_ONCE if is_long else inf)
    except AcclimateError:
        raise
    except _READING_ERRORS as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error, path)}") from error


def _cause(error: Exception, path: Path) -> str:
    """Put a library's error into words that say what to change."""
    detail = " ".join(str(error).split())[:160]
    if isinstance(error, UnicodeError) or "UTF8" in detail:
        return "it is not text, or not all in one encoding. Give --encoding, or save it as UTF-8."
    if isinstance(error, RecursionError):
        return f"its records are nested over {MAX_DEPTH} deep. Give one flat record per row."
    if "straddl" in detail:
        return (
            f"a row is longer than {LONGEST_ROW >> 20} MB. Shorten its longest cell, or save "
            "the table as Parquet."
        )
    if "columns, got" in detail:
        return (
            f"a line has more or fewer cells than the first ({detail}). The usual causes are a "
            "title above the header, a sep= line, a note below the table, or unquoted commas in a "
            "cell. Keep only the header and the rows."
        )
    if re.search(r"\.(nd)?json", path.name.lower()):
        return f"{detail}. Give one record per line, or a list of records."
    return f"{detail}."
