"""Other libraries' tables, matrices and tensors, as DataFrames and NumPy arrays."""

import copy
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa

from acclimate.data.table_files import check_width, exact_frame, from_arrow, with_whole_characters
from acclimate.errors import AcclimateError


def is_picture(value: object) -> bool:
    """Return whether this is one of Pillow's images, without importing Pillow."""
    return hasattr(value, "getbands")


def _is_record(value: object) -> bool:
    """Return whether this is a row. Hugging Face's {bytes, path} and its clips are files."""
    return isinstance(value, Mapping) and not {"bytes", "sampling_rate"} & set(value)


def is_one_row(value: object) -> TypeGuard[Mapping[Any, Any]]:
    """Return whether this maps names to single cells. With lists in it, it holds columns."""
    if not (isinstance(value, Mapping) and _is_record(value)) or hasattr(value, "toarray"):
        return False
    return bool(value) and all(map(pd.api.types.is_scalar, value.values()))


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    return np.asarray((tensor.float() if is_narrow else tensor).numpy())


def _from_values(values: list[Any]) -> np.ndarray | pd.DataFrame:
    """Stack a value for each item. Strings, images and unequal arrays become objects."""
    if values and all(map(_is_record, values)):
        return exact_frame(with_whole_characters(values))
    if values and all(isinstance(value, pd.DataFrame) for value in values):
        return pd.DataFrame([dict(value.items()) for value in values])  # A Series in each cell.
    values = [_from_tensor(value) if hasattr(value, "detach") else value for value in values]
    if not any(isinstance(one, str | bytes | os.PathLike) or is_picture(one) for one in values):
        with suppress(ValueError):
            array = np.asarray(values)
            return np.array(values, object) if array.dtype.kind == "U" else array
    return np.fromiter(values, object, len(values))


def _holds_objects(dtype: Any) -> bool:
    """Return whether cells of this type are Python objects, and not stored by NumPy or Arrow."""
    return bool(dtype.kind == "O" and getattr(dtype, "storage", "python") == "python")


def _has_half_a_character(cells: pd.Series | pd.Index) -> bool:
    """Return whether a cell has a lone surrogate. Only Python's strings can, not Arrow's."""
    if not _holds_objects(cells.dtype):
        return False
    return bool(re.search("[\ud800-\udfff]", "".join(c for c in cells if isinstance(c, str))))


def _repaired(frame: pd.DataFrame) -> pd.DataFrame:
    """Apply `with_whole_characters` to a table's cells, index and names."""
    for place, dtype in enumerate(frame.dtypes):
        if _holds_objects(dtype) and _has_half_a_character(cells := frame.iloc[:, place]):
            frame = frame.copy()
            frame.isetitem(place, np.fromiter(map(with_whole_characters, cells), object))
    for axis, names in enumerate(frame.axes):
        if names.nlevels == 1 and _has_half_a_character(names):
            frame = frame.rename(with_whole_characters, axis=axis)
    return frame


def is_splits(value: Any) -> bool:
    """Return whether this is Hugging Face's `DatasetDict`."""
    parts = value.values() if isinstance(value, dict) else ()
    return bool(parts) and all(hasattr(part, "with_format") for part in parts)


def _without_transform(dataset: Any) -> Any:
    """Return a copy that gives untransformed images or texts, if it has the usual `transform`."""
    plain = copy.copy(dataset)
    with suppress(Exception):  # It is the user's own code, which may call its transform otherwise.
        plain.transform = lambda item: item
        if type(plain).__module__.startswith("torchvision."):
            plain.loader = str  # A folder's images are then read from their files, when needed.
        first = item[0] if isinstance(item := plain[0], tuple | list) else item
        if is_picture(first) or isinstance(first, str):
            return plain
    return dataset


def from_torch_data(given: Any) -> Any:
    """Return a torch `Dataset` or `DataLoader` as its items, or as a pair (items, labels).

    The items come in the data set's own order, whether or not the loader shuffles. Its
    `transform` is left out. Anything else is returned as it is.
    """
    data = sys.modules.get("torch.utils.data")
    if not (data and isinstance(given, data.Dataset | data.DataLoader)):
        return given
    positions = None
    if isinstance(given, data.DataLoader):
        chosen, given = getattr(given.sampler, "indices", None), given.dataset
        positions = None if chosen is None else sorted(map(int, chosen))
    while isinstance(given, data.Subset):
        positions = [int(given.indices[n]) for n in positions or range(len(given))]
        given = given.dataset
    if hasattr(given, "to_pandas"):  # A loader around Hugging Face's data set.
        return given if positions is None else given.select(positions)
    given = _without_transform(given)
    is_stream = isinstance(given, data.IterableDataset)
    items = list(given) if is_stream else [given[n] for n in positions or range(len(given))]
    if not (items and isinstance(items[0], tuple | list)):
        return items
    inputs, *others = map(list, zip(*items, strict=True))
    if not others:
        return inputs
    labels, names = _from_values(others[0]), getattr(given, "classes", None)
    is_numbered = names and isinstance(labels, np.ndarray) and labels.dtype.kind in "iu"
    return inputs, np.array(names, object)[labels] if is_numbered else labels


def as_plain(content: Any, name: str = "the input") -> np.ndarray | pd.DataFrame:
    """Return data in memory as a DataFrame if its columns have names, or else as an array."""
    if isinstance(content, pd.DataFrame):  # First, since its columns pass for attributes.
        return _repaired(content)
    if hasattr(content, "toarray"):  # SciPy's sparse matrices, of which some are mappings too.
        check_width(content.shape[-1], name)
        return np.asarray(content.toarray())
    if hasattr(content, "to_pandas"):
        # Through Arrow where it can be, which keeps class names and long whole numbers.
        if hasattr(content, "with_format"):  # Hugging Face's datasets.
            content = content.with_format("arrow")[:]
        elif hasattr(content, "to_arrow"):  # Polars.
            content = content.to_arrow()
        table = from_arrow(content) if isinstance(content, pa.Table) else content.to_pandas()
        return as_plain(table, name)
    if is_one_row(content) or is_picture(content):
        content = [content]
    try:
        if isinstance(content, list | tuple | Iterator | pd.Series):
            return _from_values(list(content))
        if isinstance(content, Mapping):
            return _repaired(exact_frame(with_whole_characters(content)))
    except RecursionError:
        raise AcclimateError(f"The records in {name} are nested too deeply.") from None
    except ValueError as error:
        raise AcclimateError(f"The columns of {name} do not form a table: {error}.") from error
    array = _from_tensor(content) if hasattr(content, "detach") else np.asarray(content)
    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame(array)
    if array.dtype.kind in "OU" and array.ndim == 2:
        return _repaired(pd.DataFrame(array, dtype=object)).to_numpy()
    return array
