"""The bodies of MLflow's scoring protocol, as rows or values.

Cells stay Python objects, as they were typed. Guessing a type for each column would take longer
than predicting for one row, and would make 007 a number.
"""

import base64
import csv
import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from acclimate.data.table_files import from_arrow, parse_json
from acclimate.data.tables import is_among, listing
from acclimate.deploy.requests import Sent
from acclimate.errors import AcclimateError

JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
FILE_TYPES = ("image/", "audio/", "application/octet-stream")
MOST_CELLS, MOST_UNPACKED_BYTES = 10_000_000, 500_000_000
"""A small body can stand for a huge table: compressed, or as records whose keys all differ."""


class UnsupportedType(AcclimateError):
    """HTTP has a status of its own for this."""


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:  # Parquet stores a UUID as 16 bytes.
            return value.hex()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_json(content: Any) -> str:
    return json.dumps(content, default=_plain, separators=(",", ":"))


@dataclass(frozen=True)
class Body:
    content_type: str
    content: bytes

    @classmethod
    def of_files(cls, files: Iterable[bytes]) -> "Body":
        return cls.of_sent(list(files))

    @classmethod
    def of_sent(cls, sent: Sent) -> "Body":
        if isinstance(sent, pd.DataFrame):
            split = {"columns": list(sent.columns), "data": sent.to_numpy(object, na_value=None)}
            return cls(JSON, as_json({"dataframe_split": split}).encode())
        inputs = [base64.b64encode(one).decode() if isinstance(one, bytes) else one for one in sent]
        return cls(JSON, as_json({"inputs": inputs}).encode())

    def decoded(self, id_column: str | None = None) -> Sent:
        """Return the rows or values. The cells of `id_column` stay exactly as they were sent."""
        media_type, *parameters = self.content_type.lower().replace(" ", "").split(";")
        charsets = {one.replace('"', "") for one in parameters if one.startswith("charset=")}
        if charsets - {"charset=utf-8", "charset=utf8", "charset=us-ascii"}:
            raise UnsupportedType("Send the body as UTF-8.")
        if not self.content:
            raise AcclimateError("The body is empty.")
        if media_type.startswith(FILE_TYPES):
            return [self.content]
        if media_type not in _DECODERS:
            raise UnsupportedType(
                f"The Content-Type is {media_type[:60]!r}. Send {listing(_DECODERS)}, or upload "
                "files as 'multipart/form-data'."
            )
        return _DECODERS[media_type](self.content, id_column)


def _text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeError as error:
        raise AcclimateError("The body is not UTF-8 text.") from error


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise AcclimateError(
            f"The body makes {rows:,} rows of {columns:,} columns, over the limit of "
            f"{MOST_CELLS:,} cells. Send fewer."
        )


def _frame(columns: list[Any], rows: list[Any], index: list[Any] | None = None) -> pd.DataFrame:
    _check_size(len(rows), len(columns))
    cells = np.empty((len(rows), len(columns)), object)
    for number, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(columns):
            raise AcclimateError(
                f"Data row {number + 1} must have one cell for each of the {len(columns)} columns."
            )
        cells[number] = np.fromiter(row, object, len(row))  # A cell may itself be a list.
    names = pd.Index([str(name).strip() for name in columns], object)
    return pd.DataFrame(cells, None if index is None else pd.Index(index, object), names, object)


def _from_records(records: Any) -> pd.DataFrame:
    if not isinstance(records, list) or not all(isinstance(one, dict) for one in records):
        raise AcclimateError("'dataframe_records' must be a list with an object for each row.")
    columns = list(dict.fromkeys(name for record in records for name in record))
    _check_size(len(records), len(columns))
    return _frame(columns, [list(map(record.get, columns)) for record in records])


def _from_split(split: Any) -> Sent:
    if not isinstance(split, dict) or not isinstance(rows := split.get("data"), list):
        raise AcclimateError("'dataframe_split' must be an object with 'columns' and 'data'.")
    columns, index = split.get("columns"), split.get("index")
    if columns is None:
        return rows
    if not isinstance(columns, list):
        raise AcclimateError("The 'columns' of 'dataframe_split' must be a list of names.")
    if index is not None and not (
        isinstance(index, list)
        and len(index) == len(rows)
        and all(isinstance(name, str | int | float) for name in index)
    ):
        raise AcclimateError("The 'index' of 'dataframe_split' needs a number or a text a row.")
    return _frame(columns, rows, index)


def _from_inputs(inputs: Any) -> Sent:
    if isinstance(inputs, dict) and inputs:
        if not all(isinstance(cells, list) for cells in inputs.values()):
            return _from_records([inputs])
        if len(set(map(len, inputs.values()))) > 1:
            raise AcclimateError("The columns of 'inputs' differ in length.")
        return _frame(list(inputs), list(map(list, zip(*inputs.values(), strict=True))))
    if not isinstance(inputs, list):
        return [inputs]
    return _from_records(inputs) if all(isinstance(one, dict) for one in inputs) else inputs


_LAYOUTS: dict[str, Callable[[Any], Sent]] = {
    "dataframe_split": _from_split,
    "dataframe_records": _from_records,
    "inputs": _from_inputs,
    "instances": _from_inputs,
}


def _from_json(content: bytes, id_column: str | None) -> Sent:
    text = _text(content)
    try:
        payload = parse_json(text)
    except RecursionError as error:
        raise AcclimateError("The JSON is nested too deeply.") from error
    except ValueError as error:
        raise AcclimateError(f"The body is not valid JSON: {error}.") from error
    keys = [key for key in _LAYOUTS if key in payload] if isinstance(payload, dict) else []
    if len(keys) != 1:
        raise AcclimateError(f"The JSON must be an object with exactly one of {listing(_LAYOUTS)}.")
    if payload.get("params"):
        raise AcclimateError("This model takes no 'params'. Give its options to acclimate serve.")
    return _LAYOUTS[keys[0]](payload[keys[0]])


def _from_csv(content: bytes, id_column: str | None) -> pd.DataFrame:
    try:
        lines = csv.reader(io.StringIO(_text(content), ""), strict=True)
        header, rows = next(lines, []), list(lines)
    except csv.Error as error:
        raise AcclimateError(f"The body is not valid CSV: {error}.") from error
    # In a lone column a blank line is a missing value.
    rows = [row or [""] for row in rows if row or len(header) == 1]
    ids = {place for place, name in enumerate(header) if id_column and is_among(name, [id_column])}
    return _frame(
        header, [[cell if n in ids else cell.strip() for n, cell in enumerate(row)] for row in rows]
    )


def _from_parquet(content: bytes, id_column: str | None) -> pd.DataFrame:
    try:
        facts = (file := parquet.ParquetFile(pa.BufferReader(content))).metadata
        _check_size(facts.num_rows, facts.num_columns)
        groups = map(facts.row_group, range(facts.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MOST_UNPACKED_BYTES:
            raise AcclimateError(f"The body unpacks to over {MOST_UNPACKED_BYTES:,} bytes.")
        frame = from_arrow(table := file.read()).rename(columns=str)
        for name in table.column_names:
            if id_column and is_among(name, [id_column]):  # A gap would make floats of integers.
                frame[name] = pd.Series(table[name].to_pylist(), dtype=object).array
        return frame
    except AcclimateError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise AcclimateError(f"The body is not valid Parquet: {error}") from error


_DECODERS: dict[str, Callable[[bytes, str | None], Sent]] = {
    JSON: _from_json,
    CSV: _from_csv,
    PARQUET: _from_parquet,
}
