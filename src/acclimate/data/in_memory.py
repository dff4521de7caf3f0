"""Other libraries' tables, matrices and tensors, as DataFrames and NumPy arrays."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa

from acclimate.data.table_files import (
    check_width,
    from_arrow,
    from_columns,
    from_records,
    with_whole_characters,
)
from acclimate.errors import AcclimateError

_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


def is_picture(value: object) -> bool:
    return hasattr(value, "getbands")  # Pillow's, without importing it.


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    return np.asarray((tensor.float() if is_narrow else tensor).numpy())


def _is_record(value: object) -> bool:
    """Hugging Face's cells of {bytes, path} and {array, sampling_rate} are files."""
    return isinstance(value, Mapping) and not {"bytes", "sampling_rate"} & set(value)


def is_one_row(value: object) -> TypeGuard[Mapping[Any, Any]]:
    """A mapping with a list or an array in it holds columns instead."""
    if not (isinstance(value, Mapping) and value and _is_record(value)):
        return False
    return all(map(pd.api.types.is_scalar, value.values()))


def _from_values(values: list[Any]) -> np.ndarray | pd.DataFrame:
    """Strings, pictures, and arrays of unequal shapes become objects, so that none is padded."""
    if values and all(map(_is_record, values)):
        return from_records(with_whole_characters(values))
    if values and all(isinstance(value, pd.DataFrame) for value in values):
        return pd.DataFrame([dict(value.items()) for value in values])  # A Series in each cell.
    values = [_from_tensor(value) if hasattr(value, "detach") else value for value in values]
    if any(isinstance(value, str | bytes | os.PathLike) or is_picture(value) for value in values):
        return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError:
        return np.fromiter(values, object, len(values))
    return np.array(values, object) if array.dtype.kind == "U" else array


def _mended(cells: pd.Series) -> pd.Series:
    if not _HALF_CHARACTER.search("".join(cell for cell in cells if isinstance(cell, str))):
        return cells
    return pd.Series(with_whole_characters(list(cells)), cells.index, object)


def _mended_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Only Python's own strings can hold half of a character."""
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O" and getattr(dtype, "storage", "python") == "python":
            cells = frame.iloc[:, place]
            if (mended := _mended(cells)) is not cells:
                frame = frame.copy()
                frame.isetitem(place, mended)
    if frame.index.dtype == object and frame.index.nlevels == 1:
        index = _mended(pd.Series(frame.index, dtype=object)).to_numpy(object)
        frame = frame.set_axis(pd.Index(index, object, name=frame.index.name))
    return frame.rename(columns=with_whole_characters) if frame.columns.dtype == object else frame


def _from_other_library(table: Any) -> Any:
    """Through Arrow where it can be, which keeps class names and long whole numbers."""
    if hasattr(table, "with_format"):  # Hugging Face's datasets.
        table = table.with_format("arrow")[:]
    elif hasattr(table, "to_arrow"):  # Polars.
        table = table.to_arrow()
    return from_arrow(table) if isinstance(table, pa.Table) else table.to_pandas()


def as_plain(content: Any, name: str = "the input") -> np.ndarray | pd.DataFrame:
    try:
        return _plain(content, name)
    except RecursionError:
        raise AcclimateError(f"The records in {name} are nested too deep.") from None


def _plain(content: Any, name: str) -> np.ndarray | pd.DataFrame:
    if hasattr(content, "to_pandas"):
        content = _from_other_library(content)
    if isinstance(content, pd.DataFrame):
        return _mended_frame(content)
    if hasattr(content, "toarray"):  # SciPy's sparse matrices.
        check_width(content.shape[-1], name)
        return np.asarray(content.toarray())
    if is_one_row(content):
        return _from_values([content])
    if isinstance(content, Mapping):
        try:
            return _mended_frame(from_columns(with_whole_characters(content)))
        except ValueError as error:
            raise AcclimateError(f"The columns of {name} make no table: {error}.") from error
    if hasattr(content, "detach"):
        return _from_tensor(content)
    if is_picture(content):
        return _from_values([content])
    if isinstance(content, list | tuple | Iterator | pd.Series):
        return _from_values(list(content))
    array = np.asarray(content)
    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame(array)
    if array.dtype.kind in "OU" and array.ndim == 2:
        return _mended_frame(pd.DataFrame(array, dtype=object)).to_numpy()
    return array
