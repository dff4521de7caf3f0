"""Reading what another program sends: over HTTP, through MLflow, or as one row in a dict.

Unlike a command's input, a request never names a file: none of its text is treated as a path. It
is read in three steps. `Body.decoded` gives rows or values, `in_form_of` converts those to the form
that the model takes, and `items_of` turns them into `Items`. `RowReader` is a shortcut for one row.
"""

import base64
import csv
import io
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from acclimate.console import collected_warnings
from acclimate.data import table_files, tables
from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import Items, RowMetadata, set_aside
from acclimate.data.options import Reading
from acclimate.data.roles import report_missing_ids
from acclimate.data.table_files import with_whole_characters
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Reader
from acclimate.modalities.reading import TABLE
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import checked_names
from acclimate.modalities.tables.single_rows import RowEncoder

NAME = "the request"
Sent: TypeAlias = pd.DataFrame | list[Any]
"""Rows with named columns, or a value for each item."""
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
FORMATS = {JSON: "JSON", CSV: "CSV", PARQUET: "Parquet"}
JSON_KEYS = ("dataframe_split", "dataframe_records", "inputs", "instances")
MOST_CELLS, MOST_UNPACKED_BYTES = 10_000_000, 500_000_000
"""A small body can expand to a huge table, if it is compressed or its records' keys all differ."""


class UnsupportedType(AcclimateError):
    """The body's content type is not supported. The server answers this with status 415."""


def as_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows as dicts, with None for NaN. For one row, `to_dict` is much slower."""
    cells = table.to_numpy(object, copy=True)
    cells[pd.isna(cells)] = None
    names = table.columns.tolist()
    return [dict(zip(names, row, strict=True)) for row in cells.tolist()]


def _json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:  # Parquet stores a UUID as 16 bytes.
            return value.hex()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_json(content: Any) -> str:
    return json.dumps(content, default=_json_value, separators=(",", ":"))


# The bodies of MLflow's scoring protocol. Cells stay Python objects, as they were typed. Guessing a
# type for each column would take longer than predicting for one row, and would make 007 a number.


class Cells(NamedTuple):
    """Rows as they were sent. Making a DataFrame of them costs more than predicting for one."""

    columns: list[Any]
    rows: list[Any]
    ids: list[Any] | None = None

    def frame(self) -> pd.DataFrame:
        _check_size(len(self.rows), width := len(self.columns))
        cells = np.empty((len(self.rows), width), object)
        for number, row in enumerate(self.rows):
            if not isinstance(row, list | tuple) or len(row) != width:
                raise AcclimateError(
                    f"Data row {number + 1} must have one cell for each of the {width} columns."
                )
            cells[number] = np.fromiter(row, object, len(row))  # A cell may itself be a list.
        names = pd.Index([str(name).strip() for name in self.columns], object)
        index = None if self.ids is None else pd.Index(self.ids, object)
        return pd.DataFrame(cells, index, names, object)


class Body(NamedTuple):
    content_type: str
    content: bytes

    @classmethod
    def of(cls, sent: Sent) -> Self:
        """Encode rows or values as JSON, and files' bytes in base64."""
        if isinstance(sent, pd.DataFrame):
            split = {"columns": list(sent.columns), "data": sent.to_numpy(object, na_value=None)}
            return cls(JSON, as_json({"dataframe_split": split}).encode())
        inputs = [base64.b64encode(one).decode() if isinstance(one, bytes) else one for one in sent]
        return cls(JSON, as_json({"inputs": inputs}).encode())

    def decoded(self, id_column: str | None = None) -> Sent:
        """Return the rows or values. The cells of `id_column` stay exactly as they were sent."""
        return found.frame() if isinstance(found := self.parsed(id_column), Cells) else found

    def parsed(self, id_column: str | None) -> Cells | Sent:
        """Do as `decoded`, but leave the rows of JSON or CSV as `Cells`."""
        media_type, _, parameters = self.content_type.lower().replace(" ", "").partition(";")
        ids = [id_column] if id_column else []
        if re.search(r'charset=(?!"?(utf-?8|us-ascii))', parameters):
            raise UnsupportedType("Send the body as UTF-8.")
        if not self.content:
            raise AcclimateError("The body is empty.")
        if media_type.startswith(("image/", "audio/", "application/octet-stream")):
            return [self.content]
        if media_type not in FORMATS:
            raise UnsupportedType(
                f"The Content-Type is {media_type[:60]!r}. Send {tables.listing(FORMATS)}, or "
                "upload files as 'multipart/form-data'."
            )
        try:
            if media_type == PARQUET:
                return _from_parquet(self.content, ids)
            text = self.content.decode("utf-8-sig")
            return _from_json(text) if media_type == JSON else _from_csv(text, ids)
        except AcclimateError:
            raise
        except UnicodeError as error:
            raise AcclimateError("The body is not UTF-8 text.") from error
        except RecursionError as error:
            raise AcclimateError("The JSON is nested too deeply.") from error
        except (ValueError, csv.Error, pa.ArrowException, OSError, KeyError) as error:
            name = FORMATS[media_type]
            raise AcclimateError(f"The body is not valid {name}: {error}.") from error


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise AcclimateError(
            f"The body has {rows:,} rows and {columns:,} columns, which is over the limit of "
            f"{MOST_CELLS:,} cells. Send fewer rows in each request."
        )


def _is_list_of(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _from_split(split: Any) -> Cells | Sent:
    if not isinstance(split, dict) or not isinstance(rows := split.get("data"), list):
        raise AcclimateError("'dataframe_split' must be an object with 'columns' and 'data'.")
    columns, index = split.get("columns"), split.get("index")
    if columns is None:
        return rows
    if not isinstance(columns, list):
        raise AcclimateError("The 'columns' of 'dataframe_split' must be a list of names.")
    if not (index is None or (_is_list_of(index, str | int | float) and len(index) == len(rows))):
        raise AcclimateError("The 'index' of 'dataframe_split' needs a number or string per row.")
    return Cells(columns, rows, index)


def _from_json(text: str) -> Cells | Sent:
    payload = table_files.parse_json(text)
    keys = [key for key in JSON_KEYS if key in payload] if isinstance(payload, dict) else []
    if len(keys) != 1:
        wanted = tables.listing(JSON_KEYS)
        raise AcclimateError(f"The JSON must be an object with exactly one of {wanted}.")
    if payload.get("params"):
        raise AcclimateError("This model takes no 'params'. Give its options to acclimate serve.")
    content = payload[keys[0]]
    if keys == ["dataframe_split"]:
        return _from_split(content)
    if keys == ["dataframe_records"] and not _is_list_of(content, dict):
        raise AcclimateError("'dataframe_records' must be a list with an object for each row.")
    if isinstance(content, dict) and _is_list_of(list(content.values()), list):  # By column.
        if len(set(map(len, content.values()))) > 1:
            raise AcclimateError("The columns of 'inputs' differ in length.")
        return Cells(list(content), list(zip(*content.values(), strict=True)))
    values = content if isinstance(content, list) else [content]
    if not _is_list_of(values, dict):
        return values
    columns = list(dict.fromkeys(name for record in values for name in record))
    _check_size(len(values), len(columns))
    return Cells(columns, [list(map(record.get, columns)) for record in values])


def _from_csv(text: str, ids: list[str]) -> Cells:
    header, *rows = list(csv.reader(io.StringIO(text, ""), strict=True)) or [[]]
    # In a lone column a blank line is a missing value.
    rows = [row or [""] for row in rows if row or len(header) == 1]
    exact = {place for place, name in enumerate(header) if ids and tables.is_among(name, ids)}
    rows = [[cell if n in exact else cell.strip() for n, cell in enumerate(row)] for row in rows]
    return Cells(header, rows)


def _from_parquet(content: bytes, ids: list[str]) -> pd.DataFrame:
    facts = (file := parquet.ParquetFile(pa.BufferReader(content))).metadata
    _check_size(facts.num_rows, facts.num_columns)
    groups = map(facts.row_group, range(facts.num_row_groups))
    if sum(group.total_byte_size for group in groups) > MOST_UNPACKED_BYTES:
        raise AcclimateError(f"The body unpacks to over {MOST_UNPACKED_BYTES:,} bytes. Send less.")
    frame = table_files.from_arrow(table := file.read()).rename(columns=str)
    for name in table.column_names:
        if tables.is_among(name, ids):  # A missing value would turn integers into floats.
            frame[name] = pd.Series(table[name].to_pylist(), dtype=object).array
    return frame


# From rows or values to the form that a model takes.


def _array(value: Any, number: int) -> np.ndarray:
    with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        array = np.array(value, np.float32)
        if array.ndim and array.size:
            return array
    raise AcclimateError(f"Item {number} of {NAME} must be numbers in rows of equal length.")


def _file(value: Any, number: int) -> bytes | np.ndarray:
    """Return a file's content, or an image's pixels."""
    if isinstance(value, dict):  # As TensorFlow Serving and Hugging Face wrap a file.
        value = value.get("b64") or value.get("bytes")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, list | np.ndarray):
        pixels = _array(value, number)
        if np.array_equal(pixels, pixels.clip(0, 255).round()):
            return pixels.astype(np.uint8)
    elif isinstance(value, str):
        text = value.partition(",")[2] if value.startswith("data:") else value
        with suppress(ValueError):
            return base64.b64decode("".join(text.split()), validate=True)
    raise AcclimateError(
        f"Item {number} of {NAME} is neither a file in base64 nor pixels from 0 to 255. Send the "
        "content of the file, because paths and URLs are never opened."
    )


def _named_rows(values: list[Any], columns: list[str]) -> pd.DataFrame:
    """Name cells that came without names. They are in the order of the model's `columns`."""
    if not all(isinstance(value, list | np.ndarray) for value in values):
        values = [[value] for value in values] if len(columns) == 1 else [values]
    width = len(values[0])
    if any(len(row) != width for row in values):
        raise AcclimateError(f"The rows of {NAME} differ in length.")
    if width == len(columns):
        return pd.DataFrame(values, columns=columns, dtype=object)
    if all(map(str.isdigit, columns)):  # An array, of which some columns may be unused.
        return pd.DataFrame(values, dtype=object).rename(columns=str)
    raise AcclimateError(
        f"The rows of {NAME} have {width} cells and no column names, but the model takes "
        f"{len(columns)} columns: {tables.listing(columns)}."
    )


def _column_of_values(rows: pd.DataFrame, name: str, reading: Reading) -> list[Any]:
    """Return the column that holds the files or arrays. A lone column may have any name."""
    stated = [reading.label_column, reading.id_column, *reading.dropped]
    others = [column for column in rows.columns if not tables.is_among(column, stated)]
    column = others[0] if len(others) == 1 else tables.find_column(rows, name)
    if column is None:
        has = tables.listing(rows.columns)
        raise AcclimateError(f"There is no column {name!r} in {NAME}. It has {has}.")
    return list(rows[column])


def in_form_of(example: pd.DataFrame, sent: Sent, reader: Reader, reading: Reading) -> Sent:
    """Return a request in the form of a model's `example`: as rows, files' bytes or arrays."""
    if not len(sent):
        raise AcclimateError(f"There are no rows in {NAME}.")
    convert = {bytes: _file, np.ndarray: _array}.get(type(example.iat[0, 0]))
    if isinstance(sent, pd.DataFrame):
        table_files.check_width(sent.shape[1], NAME)
        tables.check_distinct(sent, NAME)
        has_channels = convert is _array and sent.shape[1] > 1 and example.columns[0] not in sent
        if not convert or has_channels:
            return sent
        sent = _column_of_values(sent, example.columns[0], reading)
    elif reading.has_rows_of_steps:
        convert = _array  # What came as a long table may come as arrays too.
    if convert is not _file and any(isinstance(value, bytes) for value in sent):
        raise AcclimateError(f"The model takes {reader.called}, not files.")
    if convert:
        return [convert(value, number) for number, value in enumerate(sent)]
    return _named_rows(sent, list(map(str, example.columns)))


# From that form to `Items`.


class _SentTable(Table):
    def listed_files(self, suffixes: Collection[str]) -> None:
        """Return None, so that no cell of a request is ever opened as a file."""


def items_of(sent: Sent, reader: Reader, reading: Reading, name: str = NAME) -> Items:
    """Read a request. It skips the tidying that a file gets, which is slower than predicting."""
    container: Container
    if isinstance(sent, pd.DataFrame):
        rows, metadata = set_aside(sent, reading)
        if label := tables.find_column(rows, reading.label_column):
            rows = rows.drop(columns=label)
        container = _SentTable(name, None, rows.reset_index(drop=True), metadata=metadata)
    else:
        values = np.fromiter(sent, object, len(sent))
        container = Array(name, None, None, values.shape, values.dtype, lambda: values)
    if (items := reader.read(container, reading)) is None:
        raise AcclimateError(f"None of the {reader.noun} in {name} can be read.")
    if isinstance(sent, list) or reading.has_rows_of_steps:
        return replace(items, metadata=RowMetadata())
    return replace(items, metadata=replace(items.metadata, index=sent.index))


# Reading a single row quickly.


def one_row(record: Mapping[Any, Any], reader: Reader, reading: Reading) -> Items:
    """Read a dict as a request is read. This works for any model that takes an item in each row."""
    record, name = with_whole_characters(record), "the dict"
    row = Cells(list(record), [list(record.values())]).frame()
    tables.check_distinct(row, name)
    return items_of(row, reader, reading, name)


class Row(NamedTuple):
    """One row, with the features that the model takes for it."""

    sent: Cells
    ids: Any
    """An array that holds its one id."""
    id_place: int | None
    """The position of the id column, if the row has one."""
    features: np.ndarray
    warnings: list[str]


class RowReader:
    """Turns one row straight into a table model's features, without building a DataFrame.

    The general code checks each new header once, and the result is remembered. For a row that is
    unusual or has a mistake, the methods return None, and the caller must use the general code.
    """

    def __init__(self, layout: TableFormat, reading: Reading) -> None:
        self._layout, self._reading = layout, reading
        self._encoder = cache(partial(RowEncoder, layout))
        self._header = lru_cache(self._read_header)

    def _read_header(
        self, columns: tuple[Any, ...], name: str, warns_of_ids: bool
    ) -> tuple[list[int], int | None, list[str]] | None:
        """Return the positions of the model's columns and of the id, and the header's warnings."""
        if not all(type(column) is str for column in columns) or tables.is_among("path", columns):
            return None
        frame = Cells(with_whole_characters(list(columns)), [[None] * len(columns)]).frame()
        try:
            with collected_warnings() as warnings:
                tables.check_distinct(frame, name)
                items = items_of(frame, TABLE, self._reading, name)
                if warns_of_ids:
                    report_missing_ids(items, self._reading)
                used = checked_names(items.content, self._layout, name).values()
        except AcclimateError:
            return None
        places, stated = {one: place for place, one in enumerate(frame)}, self._reading.id_column
        id_place = places.get(tables.find_column(frame, stated)) if stated else None
        return [places[column] for column in used], id_place, warnings

    def read(self, sent: Cells, name: str = NAME, warns_of_ids: bool = False) -> Row | None:
        """Read the cells of one row. `name` is what messages call the input."""
        if len(sent.rows) != 1 or not isinstance(row := sent.rows[0], list | tuple):
            return None
        try:
            header = self._header(tuple(sent.columns), name, warns_of_ids)
        except TypeError:  # A column's name is a list, which cannot be a key of the cache.
            return None
        if not header or len(row) != len(sent.columns):
            return None
        order, id_place, warnings = header
        if not (encoded := self._encoder(name).encode(row, order)):
            return None
        ids = sent.ids if id_place is None else with_whole_characters([row[id_place]])
        return Row(sent, ids or [0], id_place, encoded[0], warnings + encoded[1])

    def read_input(self, given: Any, warns_of_ids: bool) -> Row | None:
        """Read a dict, or a DataFrame of one row, whose id keeps its type."""
        if isinstance(given, dict):
            return self.read(Cells(list(given), [list(given.values())]), "the dict", warns_of_ids)
        # A named index may stand for a column, which the general code must look into.
        if not isinstance(given, pd.DataFrame) or len(given) != 1 or given.index.names != [None]:
            return None
        cells = Cells(given.columns.tolist(), given.to_numpy(object).tolist())
        if not (row := self.read(cells, "the DataFrame", warns_of_ids)):
            return None
        ids = given.index if row.id_place is None else given.iloc[:, row.id_place]
        return row._replace(ids=ids.array.copy())
