"""Other libraries' tables, matrices and tensors, as DataFrames and NumPy arrays."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.table_files import check_width, whole_characters
from acclimate.errors import AcclimateError

_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")


def is_picture(value: object) -> bool:
    return hasattr(value, "getbands")  # Pillow's, without importing it.


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    return np.asarray((tensor.float() if is_narrow else tensor).numpy())


def _from_values(values: list[Any]) -> np.ndarray | pd.DataFrame:
    """Strings, pictures, and arrays of unequal shapes become objects, so that none is padded."""
    if values and all(isinstance(value, Mapping) and "bytes" not in value for value in values):
        return pd.DataFrame(values)
    values = [_from_tensor(value) if hasattr(value, "detach") else value for value in values]
    if any(isinstance(value, str | bytes | os.PathLike) or is_picture(value) for value in values):
        return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError:
        return np.fromiter(values, object, len(values))
    return np.array(values, object) if array.dtype.kind == "U" else array


def _with_whole_characters(frame: pd.DataFrame) -> pd.DataFrame:
    for place in np.flatnonzero(frame.dtypes == np.dtype(object)):
        cells = frame.iloc[:, place]
        if _HALF_CHARACTER.search("".join(cell for cell in cells if isinstance(cell, str))):
            frame = frame.copy()
            frame.iloc[:, place] = [whole_characters(c) if isinstance(c, str) else c for c in cells]
    return frame


def as_plain(content: Any, name: str = "the input") -> np.ndarray | pd.DataFrame:
    if hasattr(content, "to_pandas"):  # Arrow, Polars and Hugging Face's datasets.
        content = content.to_pandas()
    if isinstance(content, pd.DataFrame):
        return _with_whole_characters(content)
    if hasattr(content, "toarray"):  # SciPy's sparse matrices.
        check_width(content.shape[-1], name)
        return np.asarray(content.toarray())
    if isinstance(content, Mapping):
        try:
            return pd.DataFrame(dict(content))
        except ValueError as error:
            raise AcclimateError(f"The columns of {name} make no table: {error}.") from error
    if hasattr(content, "detach"):
        return _from_tensor(content)
    if is_picture(content):
        return _from_values([content])
    if isinstance(content, list | tuple | Iterator | pd.Series):
        return _from_values(list(content))
    array = np.asarray(content)
    return pd.DataFrame(array) if array.dtype.names and array.ndim == 1 else array
