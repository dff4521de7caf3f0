"""Predicting for what another program sends, over HTTP or through MLflow.

Unlike a command's input, a request never names a file: none of its text is taken for a path.
"""

import base64
import binascii
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import silenced, warning_only_if
from acclimate.data import tables
from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import Items, Margins, set_aside
from acclimate.data.options import Reading
from acclimate.data.table_files import check_width, with_whole_characters
from acclimate.deploy.predictor import Predictor
from acclimate.errors import AcclimateError
from acclimate.files import serving
from acclimate.modalities.base import Reader
from acclimate.modalities.reading import modality_of, reader_of

NAME = "the request"
Sent: TypeAlias = pd.DataFrame | list[Any]
"""Rows with named columns, or a value for each item."""


class _SentTable(Table):
    def listed_files(self, suffixes: Collection[str]) -> None:
        return None


def _file(value: Any, number: int) -> bytes | np.ndarray:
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
        try:
            return base64.b64decode("".join(text.split()), validate=True)
        except (binascii.Error, ValueError):
            pass
    raise AcclimateError(
        f"Item {number} of {NAME} is not a file in base64, nor pixels from 0 to 255. Send the "
        "file's own content, since paths and addresses are never opened."
    )


def _array(value: Any, number: int) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, np.float32)
        if array.ndim and array.size:
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    raise AcclimateError(f"Item {number} of {NAME} is not an array of numbers, with even rows.")


def as_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """For JSON, which has no NaN."""
    cells = table.to_numpy(object, copy=True)
    cells[pd.isna(cells)] = None
    names = table.columns.tolist()
    return [dict(zip(names, row, strict=True)) for row in cells.tolist()]


def items_of(sent: Sent, reader: Reader, reading: Reading, name: str = NAME) -> Items:
    """Without the tidying that a file needs, which takes longer than predicting for one row."""
    container: Container
    if isinstance(sent, pd.DataFrame):
        rows, margins = set_aside(sent, reading)
        if label := tables.find_column(rows, reading.label_column):
            rows = rows.drop(columns=label)
        container = _SentTable(name, None, rows.reset_index(drop=True), margins=margins)
    else:
        values = np.fromiter(sent, object, len(sent))
        container = Array(name, None, None, values.shape, values.dtype, lambda: values)
    if (items := reader.read(container, reading)) is None:
        raise AcclimateError(f"None of the {reader.noun} in {name} can be read.")
    if isinstance(sent, list) or reading.has_rows_of_steps:
        return replace(items, margins=Margins())
    return replace(items, margins=replace(items.margins, index=sent.index))


def one_row(record: Mapping[Any, Any], reader: Reader, reading: Reading) -> Items:
    record, name = with_whole_characters(record), "the dict"
    names = pd.Index([str(key).strip() for key in record], object)
    row = pd.DataFrame(np.array([list(record.values())], object), columns=names, dtype=object)
    tables.check_distinct(row, name)
    return items_of(row, reader, reading, name)


class Endpoint:
    """The form that a request must take follows from the model's `example`."""

    def __init__(self, predictor: Predictor, each_class: bool = False) -> None:
        self.predictor, self.reading, self._each_class = predictor, predictor.reading, each_class
        layout = predictor.model.layout
        self.reader = reader_of(layout.kind)
        self.example = modality_of(layout.kind).example(layout, self.reading)
        if (own := predictor.model.encoder.own) and own.usage.form:
            for name, value in own.usage.form.typical.items():  # It may read dropped columns too.
                self.example[tables.find_column(self.example, name) or name] = value
        self._columns = [str(name) for name in self.example.columns]
        first = self.example.iloc[0, 0]
        self._as_value = {bytes: _file, np.ndarray: _array}.get(type(first))

    def _rows(self, values: list[Any]) -> pd.DataFrame:
        """Cells that come without names are in the order of the model's columns."""
        if not all(isinstance(value, list | np.ndarray) for value in values):
            values = [[value] for value in values] if len(self._columns) == 1 else [values]
        if len(widths := set(map(len, values))) > 1:
            raise AcclimateError(f"The rows of {NAME} differ in length.")
        if (width := widths.pop()) == len(self._columns):
            return pd.DataFrame(values, columns=self._columns, dtype=object)
        if all(map(str.isdigit, self._columns)):  # An array, of which some columns may be unused.
            return pd.DataFrame(values, columns=list(map(str, range(width))), dtype=object)
        raise AcclimateError(
            f"The rows of {NAME} have {width} cells and no names, but the model takes "
            f"{len(self._columns)} columns: {tables.listing(self._columns)}."
        )

    def _values(self, rows: pd.DataFrame) -> list[Any]:
        stated = [self.reading.label_column, self.reading.id_column, *self.reading.dropped]
        others = [name for name in rows.columns if not tables.is_among(name, stated)]
        column = others[0] if len(others) == 1 else tables.find_column(rows, self._columns[0])
        if column is None:
            raise AcclimateError(
                f"There is no column {self._columns[0]!r} in {NAME}. It has "
                f"{tables.listing(rows.columns)}."
            )
        return list(rows[column])

    def accepted(self, sent: Sent) -> Sent:
        """As rows if the model takes rows, or else as files' bytes or arrays."""
        if not len(sent):
            raise AcclimateError(f"There are no rows in {NAME}.")
        as_value = self._as_value
        if isinstance(sent, pd.DataFrame):
            check_width(sent.shape[1], NAME)
            tables.check_distinct(sent, NAME)
            has_channels = as_value is _array and sent.shape[1] > 1 and self._columns[0] not in sent
            if not as_value or has_channels:
                return sent
            sent = self._values(sent)
        elif self.reading.has_rows_of_steps:
            as_value = _array  # What came as a long table may come as arrays too.
        if as_value is not _file and any(isinstance(value, bytes) for value in sent):
            raise AcclimateError(f"The model takes {self.reader.called}, not files.")
        if as_value:
            return [as_value(value, number) for number, value in enumerate(sent)]
        return self._rows(sent)

    def items(self, accepted: Sent, name: str = NAME) -> Items:
        return items_of(accepted, self.reader, self.reading, name)

    def answer(self, accepted: Sent) -> tuple[pd.DataFrame, list[str]]:
        """A prediction for every item in order, and the warnings that `predict` would print."""
        warnings: list[str] = []

        def keep(message: str) -> bool:
            warnings.append(message)
            return False

        with serving(), silenced(), warning_only_if(keep):
            table = self.predictor.table(
                self.items(accepted), self._each_class, skips_unreadable=False
            )
        return table, warnings

    def sample_request(self) -> dict[str, Any]:
        """The example as the JSON of a request."""
        first = self.example.iloc[0, 0]
        if isinstance(first, bytes):
            return {"inputs": [base64.b64encode(first).decode()]}
        if isinstance(first, np.ndarray):
            return {"inputs": [first.tolist()]}
        return {"dataframe_records": as_records(self.example)}
