"""Records, in JSON files and in memory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.files import sizes
from acclimate.data.files.encodings import table_encoding, whole_characters
from acclimate.data.reading_options import Reading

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
    for part in sizes.gathered(records, lambda _: 4 * len(keys)):  # Python's objects are large.
        yield from_records(part, list(keys))
