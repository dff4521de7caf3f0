"""One parser for each kind of table file. Cells of text files and workbooks stay as typed."""

import json
import re
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import chardet
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from python_calamine import CalamineError

from acclimate.data import archives
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

MAX_COLUMNS = 20_000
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


def _read_text(path: Path, name: str) -> pd.DataFrame:
    encoding = _encoding(path, name)
    with path.open(encoding=encoding, errors="replace") as text:
        lines = (line for line in text if line.strip())
        header, below = next(lines, ""), "".join(islice(lines, 20))
    delimiter = _delimiter(header, below, "\t" if path.suffix.lower() == ".tsv" else ",")
    check_width(header.count(delimiter) + 1, name)

    reading = csv.ReadOptions(block_size=1 << 23, encoding=encoding)
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" " + DELIMITERS) else "skip",
    )
    with csv.open_csv(path, reading, parsing) as head:
        as_typed = csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.string()))
    table = csv.read_csv(path, reading, parsing, as_typed)
    # Numbered for the conversion, since older releases of Arrow refuse repeated names.
    numbered = table.rename_columns(list(map(str, range(table.num_columns))))
    frame = numbered.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
    return frame.set_axis(table.column_names, axis=1)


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


def _record(line: str, number: int) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not valid JSON ({error.msg})") from error


def _read_json(path: Path, name: str) -> pd.DataFrame:
    with path.open(encoding=_encoding(path, name)) as file:
        if path.suffix.lower() == ".json":
            records = json.load(file)
        else:
            records = [_record(line, n) for n, line in enumerate(file, 1) if line.strip()]
    if isinstance(records, list) and not all(isinstance(record, dict) for record in records):
        raise ValueError("not every entry is a record")
    return pd.DataFrame(records)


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


PARSERS: dict[str, Callable[[Path, str], pd.DataFrame]] = {
    **dict.fromkeys((".csv", ".tsv"), _read_text),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    ".feather": lambda path, _: pd.read_feather(path),
}


def is_table_file(path: Path) -> bool:
    plain = Path(path.stem) if path.suffix.lower() in archives.COMPRESSIONS else path
    return plain.suffix.lower() in PARSERS


def parse(path: Path) -> pd.DataFrame:
    try:
        with archives.decompressed(path) as plain:
            return PARSERS.get(plain.suffix.lower(), _read_text)(plain, str(path))
    except AcclimateError:
        raise
    except (pa.ArrowException, CalamineError, zipfile.BadZipFile, ValueError, OSError) as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error, path)}") from error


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
