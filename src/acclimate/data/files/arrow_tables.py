"""Parquet, Feather and Arrow tables, with the class names that Hugging Face keeps beside them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather, parquet

from acclimate.data.files import sizes
from acclimate.data.files.records import EXACT_IN_FLOAT64
from acclimate.data.reading_options import DEFAULT_READING, Reading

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
        sizes.check_width(file.metadata.num_columns, name)
        return from_arrow(file.read(), reading)


def read_parquet_in_parts(path: Path, name: str, reading: Reading) -> Iterator[pd.DataFrame]:
    with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, **SPARK_DATES) as file:
        sizes.check_width(columns := file.metadata.num_columns, name)
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        batches, done = file.iter_batches(max(1, sizes.CELLS_IN_PART // columns // 4)), 0
        for table in sizes.joined(batches):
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
