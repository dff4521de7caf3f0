"""A large table file, read a part at a time and held with its plain numbers as numbers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from acclimate.data import tables
from acclimate.data.options import Reading

LARGE_BYTES = 20_000_000
SAMPLE = 2000
MOST_CODES = 1000
"""A column with more distinct decimals is no list of codes, in which 250.10 is not 250.1."""
EXACT_IN_FLOAT32 = 2**24


def is_large(path: Path) -> bool:
    return path.stat().st_size > LARGE_BYTES


def _has(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def _holds_quantities(cells: pd.Series) -> bool:
    """Whether the way that its numbers are written, as in 007 or 1.50, means nothing."""
    if not tables.is_text(cells):
        return isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "if"
    sample = pc.unique(pa.array(cells.head(SAMPLE).astype("string")))
    if _has(sample, r"^[-+]?0\d|^\+|[^-\d.eE+]"):
        return False
    return len(sample) > MOST_CODES or not _has(sample, r"\.\d+0$|[eE]")


def _narrowed(cells: pd.Series) -> pd.Series:
    """Text that is not all numbers comes back as it is. Models read float32 in any case."""
    if tables.is_text(cells):
        text = pa.array(cells.astype("string"))
        kind = pa.float64() if _has(text[:SAMPLE], r"[.eE]") else pa.int64()
        try:
            numbers = pc.cast(pc.if_else(pc.equal(text, ""), None, text), kind)
        except pa.ArrowInvalid:
            return cells
        if kind == pa.int64() and numbers.null_count:
            return pd.to_numeric(pd.Series(numbers, dtype="Int64"), downcast="integer")
        cells = numbers.to_pandas()
    if cells.dtype.kind == "i":
        return pd.to_numeric(cells, downcast="integer")
    is_exact = cells.dtype.kind == "f" and not (cells.abs() >= EXACT_IN_FLOAT32).any()
    return cells.astype(np.float32) if is_exact else cells


def _whole(parts: list[pd.Series]) -> pd.Series:
    if len({tables.is_text(part) for part in parts}) > 1:
        parts = [part.astype("string").fillna("") for part in parts]
    return pd.concat(parts, ignore_index=True)


def read_large(path: Path, reading: Reading) -> pd.DataFrame:
    """As `tables.read_table`, in a third of the memory. Columns with a role stay text."""
    as_typed = ["path", *reading.named_columns]
    columns: dict[str, list[pd.Series]] = {}
    narrow: set[str] = set()
    for part in tables.read_in_parts(path, reading):
        if not columns:
            columns = {name: [] for name in part}
            texts = (cells.head(SAMPLE) for _, cells in part.items() if tables.is_text(cells))
            # Beside decimal commas, 1.200 may be a thousand and two hundred.
            if not any(_has(pa.array(cells.astype("string")), r"\d,\d") for cells in texts):
                narrow = {name for name in part if not tables.is_among(name, as_typed)}
                narrow = {name for name in narrow if _holds_quantities(part[name])}
        for name, parts in columns.items():
            cells = part[name] if name in part else pd.Series("", part.index, "string")
            parts.append(_narrowed(cells) if name in narrow else cells)
    whole = {}
    for name in list(columns):
        whole[name] = _whole(columns.pop(name))
        pa.default_memory_pool().release_unused()
    return pd.DataFrame(whole, copy=False)
