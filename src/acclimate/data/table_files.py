"""One parser for each kind of table file. Cells of text files and workbooks stay as typed."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import chardet
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from python_calamine import CalamineError

from acclimate.data import archives
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

MAX_COLUMNS = 20_000
CELLS_IN_PART = 2_000_000
BLOCK = 1 << 23
"""Bytes. No row may be longer, and Arrow reads dozens of them ahead."""
T = TypeVar("T")
DELIMITERS = ",;\t|"
# The few accents in a table cannot tell apart the Latin code pages, so only the Western one is
# a candidate, beside those of other scripts.
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "cp949", "gb18030"),
)


def check_width(columns: int, name: object) -> None:
    if columns > MAX_COLUMNS + 2:  # A label and an identifier come on top.
        raise AcclimateError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")


def _encoding(path: Path, name: str) -> str:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 16) + file.readline(), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    # Digits and repeats would drown the few letters that show the encoding.
    wording = dict.fromkeys(re.sub(rb"[-\d]\0?", b"", sample).splitlines(keepends=True))
    found = chardet.detect(b"".join(wording), include_encodings=ENCODINGS)["encoding"] or "utf-8"
    if not found.lower().startswith("utf"):
        text = sample.decode(found, "replace").translate(dict.fromkeys(DELIMITERS.encode(), " "))
        example = next((word for word in text.split() if not word.isascii()), "")
        warn(
            f"{name} is not UTF-8. Read as {found}, it has {example[:30]!r}; if that is garbled, "
            "save it as UTF-8."
        )
    return found


def _delimiter(header: str, below: str, usual: str) -> str:
    candidates = [mark for mark in DELIMITERS if mark in header] or [usual]
    if len(candidates) == 1:
        return candidates[0]
    import clevercsv  # Takes longer to import than most tables take to read.

    sample = (header + below).replace("\0", "")[: 1 << 14]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=candidates)
    return str((dialect and dialect.delimiter) or usual)


def _text_options(path: Path, name: str, in_parts: bool = False) -> tuple[Any, Any, Any]:
    encoding = _encoding(path, name)
    with path.open(encoding=encoding, errors="replace") as text:
        lines = (line for line in text if line.strip())
        header, below = next(lines, ""), "".join(islice(lines, 20))
    delimiter = _delimiter(header, below, "\t" if path.suffix.lower() == ".tsv" else ",")
    check_width(header.count(delimiter) + 1, name)

    block = BLOCK // 4 if in_parts and len(below) < BLOCK // 200 else BLOCK
    reading = csv.ReadOptions(block_size=block, encoding=encoding)
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" " + DELIMITERS) else "skip",
    )
    with csv.open_csv(path, reading, parsing) as head:
        as_typed = csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.string()))
    return reading, parsing, as_typed


def _text_frame(table: pa.Table) -> pd.DataFrame:
    # Numbered for the conversion, since older releases of Arrow refuse repeated names.
    numbered = table.rename_columns(list(map(str, range(table.num_columns))))
    frame = numbered.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return frame.set_axis(table.column_names, axis=1)


def _read_text(path: Path, name: str) -> pd.DataFrame:
    return _text_frame(csv.read_csv(path, *_text_options(path, name)))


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


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    return map(pa.Table.from_batches, gathered(batches, lambda one: len(one) * one.num_columns))


def _text_parts(path: Path, name: str) -> Iterator[pd.DataFrame]:
    with csv.open_csv(path, *_text_options(path, name, in_parts=True)) as batches:
        yield from map(_text_frame, _joined(batches))


def _read_workbook(path: Path, name: str) -> pd.DataFrame:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as parts:
            archives.check_size(path, sum(part.file_size for part in parts.infolist()))
    sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="calamine")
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
    rows = filled[title][(filled[title] != "").any(axis=1)]
    return rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)


def whole_characters(text: str) -> str:
    """A text cut in the middle of an emoji ends in half a character, which Arrow refuses."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _loaded(text: str) -> Any:
    value = json.loads(text)
    if "\\ud" in text or "\\uD" in text:
        return json.loads(whole_characters(json.dumps(value, ensure_ascii=False)))
    return value


def _record(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not every entry is a record")
    return value


def _json_lines(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield _record(_loaded(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON ({error.msg})") from error


def _read_json_lines(path: Path, name: str) -> pd.DataFrame:
    return pd.DataFrame(list(_json_lines(path, _encoding(path, name))))


def _read_json(path: Path, name: str) -> pd.DataFrame:
    records = _loaded(path.read_text(_encoding(path, name)))
    return pd.DataFrame(list(map(_record, records)) if isinstance(records, list) else records)


def _hugging_face_classes(notes: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Its data sets of files number their classes, and keep the names in a note."""
    features = json.loads(notes.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {name: kind.get("_type") for name, kind in features.items() if isinstance(kind, dict)}
    if not {"Image", "Audio"} & set(kinds.values()):
        return {}
    return {name: features[name]["names"] for name, kind in kinds.items() if kind == "ClassLabel"}


def _read_parquet(path: Path, name: str) -> pd.DataFrame:
    metadata = parquet.read_metadata(path)
    check_width(metadata.num_columns, name)
    frame = pd.read_parquet(path, partitioning=None)
    for column, names in _hugging_face_classes(metadata.metadata or {}).items():
        if column in frame:
            frame[column] = frame[column].map(dict(enumerate(names)))
    return frame


def _parquet_parts(path: Path, name: str) -> Iterator[pd.DataFrame]:
    with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        check_width(columns := file.metadata.num_columns, name)
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        batches, done = file.iter_batches(max(1, CELLS_IN_PART // columns // 4)), 0
        for table in _joined(batches):
            frame = table.to_pandas()
            for index in indices:
                if isinstance(index, dict):  # A range is stored by its ends, and not in the rows.
                    whole = pd.RangeIndex(index["start"], index["stop"], index["step"])
                    frame.index = whole[done : done + len(frame)].rename(index["name"])
            done += len(frame)
            yield frame


def _json_parts(path: Path, name: str) -> Iterator[pd.DataFrame]:
    """Every part has every key, since a record may leave out a missing value."""
    encoding = _encoding(path, name)
    keys = dict.fromkeys(key for record in _json_lines(path, encoding) for key in record)
    records = _json_lines(path, encoding)
    for part in gathered(records, lambda _: 4 * len(keys)):  # Python's objects are large.
        yield pd.DataFrame(part, columns=list(keys))


PARSERS: dict[str, Callable[[Path, str], pd.DataFrame]] = {
    **dict.fromkeys((".csv", ".tsv"), _read_text),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson"), _read_json_lines),
    ".json": _read_json,
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    ".feather": lambda path, _: pd.read_feather(path),
}


_IN_PARTS = {_read_text: _text_parts, _read_parquet: _parquet_parts, _read_json_lines: _json_parts}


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
    except (pa.ArrowException, CalamineError, zipfile.BadZipFile, ValueError, OSError) as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error, path)}") from error


def parse(path: Path) -> pd.DataFrame:
    with _opened(path) as plain:
        return PARSERS.get(plain.suffix.lower(), _read_text)(plain, str(path))


def parse_in_parts(path: Path) -> Iterator[pd.DataFrame]:
    """The rows of `parse`, with few in memory at once where the format allows."""
    with _opened(path) as plain:
        whole = PARSERS[plain.suffix.lower()]
        if whole in _IN_PARTS and plain.stat().st_size > CELLS_IN_PART:
            yield from _IN_PARTS[whole](plain, str(path))
        else:
            yield whole(plain, str(path))


def _cause(error: Exception, path: Path) -> str:
    detail = " ".join(str(error).split())[:160]
    if isinstance(error, UnicodeError) or "UTF8" in detail:
        return "it is not text, or not all in one encoding. Save it as UTF-8."
    if "columns, got" in detail:
        return (
            f"a line has more or fewer cells than the first ({detail}). A title above the header, "
            "a sep= line, a note below the table or unquoted commas in a cell cause this. Keep "
            "only the header and the rows."
        )
    if ".json" in path.name.lower() or path.suffix.lower() == ".ndjson":
        return f"{detail}. A .jsonl file has one record a line, and a .json file a list of records."
    return f"{detail}."
