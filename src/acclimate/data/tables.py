"""Tables as DataFrames: reading and tidying them, finding their columns, and writing CSV."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from acclimate.console import warn
from acclimate.data import table_files
from acclimate.data.numbers import is_text
from acclimate.data.options import DEFAULT_READING, Reading, column_key
from acclimate.data.table_files import Parts
from acclimate.errors import AcclimateError
from acclimate.files import atomic_path

# Columns by name

LONGEST_LISTED = 200
ALL_LISTED = 50
"""How many columns or classes a message names when the user has to choose among them."""


def first_few(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first few texts for a message, and count the rest."""
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more


def listing(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names for a message, and count the rest."""
    texts = map(str, names)
    quoted = [repr(text[:LONGEST_LISTED]) + "..." * (len(text) > LONGEST_LISTED) for text in texts]
    return first_few(quoted, most)


def is_among(column: object, names: Iterable[object]) -> bool:
    """Return whether `column` is one of `names`, whatever their case and spacing."""
    return column_key(column) in map(column_key, names)


def find_column(frame: pd.DataFrame, name: str) -> str | None:
    """Return the table's own spelling of the column `name`, if it has one."""
    key = column_key(name)
    found = [column for column in frame.columns.tolist() if column_key(column) == key]
    if len(found) > 1:
        raise AcclimateError(f"The columns {listing(found)} could each be {name!r}. Rename one.")
    return found[0] if found else None


def choice_of_columns(name: str, columns: Iterable[str]) -> str:
    """Return the end of a message about a column that does not exist."""
    keys = {column_key(column): column for column in columns}
    close = difflib.get_close_matches(column_key(name), keys, n=1)
    hint = f" Did you mean {keys[close[0]]!r}?" if close else ""
    return f"The columns are {listing(keys.values(), ALL_LISTED)}.{hint}"


def named_column(frame: pd.DataFrame, name: str, table: str, flag: str) -> str:
    """Return the table's spelling of the column that `flag` names, or refuse the table."""
    if (column := find_column(frame, name)) is None:
        raise AcclimateError(
            f"There is no {name!r} column in {table}. {choice_of_columns(name, frame.columns)} "
            f"Name the right one with {flag}, and check that the header is the first line."
        )
    return column


def check_cells(cells: pd.Series, is_bad: np.ndarray, table: str, wanted: str) -> None:
    """Refuse a column by its first bad cell. `wanted` completes "Column ... must hold"."""
    if len(rows := np.flatnonzero(is_bad)):
        raise AcclimateError(
            f"Column {cells.name!r} of {table} must hold {wanted}, but data row {rows[0] + 1} is "
            f"{str(cells.iloc[rows[0]])[:40]!r} ({len(rows):,} such rows in all)."
        )


def check_distinct(frame: pd.DataFrame, name: str) -> None:
    """Refuse a table in which two columns have one name."""
    for column, count in Counter(frame.columns.tolist()).most_common(1):
        if count > 1:
            raise AcclimateError(f"{name} has {count} columns named {column!r}. Rename one.")


def renamed(frame: pd.DataFrame, name_of: Callable[[Any], str] = str) -> pd.DataFrame:
    """Rename the columns. If no name changes, skip pandas, which is slow even then."""
    names = list(map(name_of, given := frame.columns.tolist()))
    return frame if names == given else frame.set_axis(names, axis=1)


def with_index_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Copy into columns those levels of the index that the user has named as columns."""
    for level, name in enumerate(frame.index.names):
        if name is not None and is_among(name, names) and not is_among(name, frame.columns):
            frame = frame.assign(**{str(name): frame.index.get_level_values(level)})
    return frame


# Tidying


def _stripped(cells: pd.Series) -> pd.Series:
    cells = cells.astype("string")
    text = pa.chunked_array(pa.array(cells))
    contents = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in text.chunks)
    # As signed bytes, all that could be part of a space is at most 32. Most columns have none.
    has_spaces = any(content.min(initial=33) <= 32 for content in contents)
    return (cells.str.strip() if has_spaces else cells).fillna("")


def _without_blanks(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Trim the cells of a table of text, and leave out its empty rows and nameless columns."""
    columns = [_stripped(cells) for _, cells in frame.items()]
    kept = [cells for cells in columns if cells.name or (cells != "").any()]
    frame = pd.concat(kept, axis=1) if kept else frame.iloc[:0, :0]
    filled = np.zeros(len(frame), bool)
    for cells in kept:
        filled |= (cells != "").to_numpy(bool)
        if filled.all() or len(kept) == 1:  # In a lone column an empty cell is a value.
            return frame
    if len(inner := np.flatnonzero(~np.trim_zeros(filled, "b"))):
        warn(
            f"Leaving out {len(inner):,} of the {len(frame):,} rows of {name}, which are empty. "
            f"The first is data row {inner[0] + 1:,}. Row numbers in results do not count them."
        )
    return frame[filled]


def tidy_rows(frame: pd.DataFrame, name: str, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """Trim names and text, but not ids, and drop the empty rows and columns of spreadsheets.

    The result's index holds the position that each row had in `frame`.
    """
    table_files.check_width(frame.shape[1], name)
    frame = with_index_columns(frame, reading.named_columns)
    frame = typed = renamed(frame, lambda column: str(column).strip()).reset_index(drop=True)
    if all(is_text(cells) for _, cells in frame.items()):
        frame = _without_blanks(frame, name)
    if frame.columns.tolist().count("") > 1:
        raise AcclimateError(
            f"Several columns of {name} have no name. If its first line is a title, remove it."
        )
    check_distinct(frame, name)
    if reading.id_column and (column := find_column(frame, reading.id_column)):
        frame[column] = typed[column].loc[frame.index]
    return frame


def tidy(frame: pd.DataFrame, name: str, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """Return `tidy_rows`, numbered afresh from 0."""
    return tidy_rows(frame, name, reading).reset_index(drop=True)


# Reading


def read_table(path: Path, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """Read a whole table file, with every cell as typed."""
    if not os.path.exists(path):
        raise AcclimateError(f"{path} does not exist.")
    (frame,) = table_files.parse(path, reading)
    return tidy(frame, str(path), reading)


def read_in_parts(path: Path, reading: Reading = DEFAULT_READING) -> Parts:
    """Yield the rows of `read_table`, with few of them in memory at once."""
    for part in table_files.parse(path, reading, in_parts=True):
        yield tidy(part, str(path), reading)
        pa.default_memory_pool().release_unused()  # Or the heap keeps the gaps between the parts.


def _rows_of_files(folder: Path, names: list[str], reading: Reading) -> Parts:
    columns: set[str] = set()
    # Spark writes a file for an empty partition too.
    for name in (name for name in names if (folder / name).stat().st_size):
        pairs = (step.split("=", 1) for step in name.split("/")[:-1] if "=" in step)
        keys = {key: unquote(text).replace("__HIVE_DEFAULT_PARTITION__", "") for key, text in pairs}
        for part in read_in_parts(folder / name, reading):
            columns = columns or {*part.columns, *keys}
            if odd := {*part.columns, *keys} ^ columns:
                raise AcclimateError(
                    f"The files in {folder} are not parts of one table: {name} differs in the "
                    f"columns {listing(sorted(odd))}. Give one file."
                )
            yield part.assign(**keys)


def read_folder(folder: Path, names: list[str], reading: Reading, part_cells: float = inf) -> Parts:
    """Yield the table that the named files make up. A folder `key=value` adds a column."""
    for parts in table_files.gathered(_rows_of_files(folder, names, reading), np.size, part_cells):
        yield tidy(pd.concat(parts or [pd.DataFrame()]), str(folder), reading)


# Large tables, which hold their plain numbers as numbers

LARGE_BYTES = 20_000_000
ROWS_SAMPLED = 2000
"""How many rows are enough to describe a table."""


def _has(cells: pd.Series, pattern: str) -> bool:
    """Return whether the pattern is found in the first cells of a column of text."""
    return bool(cells.head(ROWS_SAMPLED).astype("string").str.contains(pattern).any())


def _holds_quantities(cells: pd.Series) -> bool:
    """Return whether the way that a column's numbers are written, as 007 or 1.50, means nothing."""
    if not is_text(cells):
        return isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "if"
    if _has(cells, r"^[-+]?0\d|^\+|[^-\d.eE+]"):
        return False
    # In a list of codes, which repeat, 250.10 is not 250.1.
    may_be_codes = cells.head(ROWS_SAMPLED).nunique() <= ROWS_SAMPLED / 2
    return not (may_be_codes and _has(cells, r"\.\d+0$|[eE]"))


def _narrowed(cells: pd.Series) -> pd.Series:
    """Return the column in the smallest type that holds it. Models read float32 in any case."""
    if is_text(cells):
        text = pa.array(cells.astype("string"))
        kind = pa.float64() if _has(cells, r"[.eE]") else pa.int64()
        try:
            numbers = pc.cast(pc.if_else(pc.equal(text, ""), None, text), kind)
        except pa.ArrowInvalid:
            return cells
        has_gaps = kind == pa.int64() and numbers.null_count
        cells = pd.Series(numbers, dtype="Int64") if has_gaps else numbers.to_pandas()
    if cells.dtype.kind == "i":
        return pd.to_numeric(cells, downcast="integer")
    # From 2**24 on, float32 cannot hold every whole number.
    is_exact = cells.dtype.kind == "f" and not (cells.abs() >= 2**24).any()
    return cells.astype(np.float32) if is_exact else cells


def _quantity_columns(part: pd.DataFrame, reading: Reading) -> set[str]:
    # Beside decimal commas, 1.200 may be a thousand and two hundred.
    if any(is_text(cells) and _has(cells, r"\d,\d") for _, cells in part.items()):
        return set()
    features = (name for name in part if not is_among(name, ["path", *reading.named_columns]))
    return {name for name in features if _holds_quantities(part[name])}


def read_large(path: Path, reading: Reading) -> pd.DataFrame:
    """Read a table in a third of the memory of `read_table`. Columns with a role stay text."""
    columns: dict[str, list[pd.Series]] = {}
    for part in read_in_parts(path, reading):
        if not columns:
            columns, narrow = {name: [] for name in part}, _quantity_columns(part, reading)
        for name, parts in columns.items():
            cells = part[name] if name in part else pd.Series("", part.index, "string")
            parts.append(_narrowed(cells) if name in narrow else cells)
    whole = {}
    for name in list(columns):
        parts = columns.pop(name)
        if len(set(map(is_text, parts))) > 1:  # A word has turned up among the numbers.
            parts = [part.astype("string").fillna("") for part in parts]
        whole[name] = pd.concat(parts, ignore_index=True)
        pa.default_memory_pool().release_unused()
    return pd.DataFrame(whole, copy=False)


# Writing

_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?!\d*\.?\d*$))")
"""Also matches after apostrophes, so that a text's own is not mistaken for the one added here."""


def as_text_cell(text: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if isinstance(text, str) and _FORMULA.match(text) else text


def from_text_cell(text: str) -> str:
    """Undo `as_text_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def _digits(frame: pd.DataFrame) -> np.ndarray:
    """Return six significant digits a row, or more where a number is large beside its interval."""
    if not {"label", "low", "high"} <= set(frame.columns):
        return np.full(len(frame), 6)
    with np.errstate(all="ignore"):
        size = np.abs(frame["label"].to_numpy(float)) / (frame["high"] - frame["low"]).to_numpy()
        return np.nan_to_num(4 + np.ceil(np.log10(size)), nan=15).clip(6, 15).astype(int)


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    changed: dict[str, Any] = {}
    formats = np.array([f"%.{count}g" for count in range(16)], object)[_digits(frame)].tolist()
    for name, cells in frame.select_dtypes("floating").items():  # Quicker than `float_format`.
        values = zip(formats, cells.to_numpy(float, na_value=np.nan).tolist(), strict=True)
        changed[name] = np.array([form % v if v == v else "" for form, v in values], object)
    for name, cells in frame.select_dtypes(exclude=["number", "bool"]).items():
        if any(as_text_cell(cell) is not cell for cell in cells.unique()):
            changed[name] = cells.map(as_text_cell)
    return frame.assign(**changed)


def write_csv(path: Path, frames: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
    """Write a table that is safe to open in a spreadsheet. Several frames are its rows in turn."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        for number, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
            step = 1 + table_files.CELLS_AT_ONCE // (8 * frame.shape[1])  # Text takes more room.
            for start in range(0, max(1, len(frame)), step):
                rows = _as_text(frame.iloc[start : start + step])
                rows.to_csv(file, header=not (number or start), index=False)


def read_predictions(path: Path) -> pd.DataFrame:
    """Read a file that `write_csv` wrote, with its ids and labels as they were before."""
    try:
        frame = pd.read_csv(path, dtype={"id": str, "label": str}, keep_default_na=False)
        marked = [name for name in ("id", "label") if frame[name].str.startswith("'").any()]
        return frame.assign(**{name: frame[name].map(from_text_cell) for name in marked})
    except (OSError, ValueError, KeyError) as error:
        raise AcclimateError(f"{path} is missing or damaged. Restore it from a copy.") from error
