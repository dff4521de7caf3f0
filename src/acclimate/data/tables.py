"""Reading tables with every cell as typed, and writing CSV that spreadsheets show as text."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from acclimate.console import warn
from acclimate.data import table_files
from acclimate.data import table_files as sizes
from acclimate.data.options import DEFAULT_READING, Reading, column_key
from acclimate.data.table_files import check_width
from acclimate.errors import AcclimateError
from acclimate.files import atomic_path

_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?!\d*\.?\d*$))")
"""With any apostrophes of its own, which must be told from the one that is added."""
LONGEST_LISTED = 200
COLUMNS_LISTED = 50
ROWS_WRITTEN_AT_ONCE = 100_000
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_among(column: object, names: Iterable[object]) -> bool:
    return column_key(column) in map(column_key, names)


def read_table(path: Path, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    return tidy(table_files.parse(path, reading), str(path), reading)


def read_in_parts(path: Path, reading: Reading = DEFAULT_READING) -> Iterator[pd.DataFrame]:
    for part in table_files.parse_in_parts(path, reading):
        yield tidy(part, str(path), reading)
        pa.default_memory_pool().release_unused()  # Or the heap keeps the gaps between the parts.


def _each_part(folder: Path, names: list[str], reading: Reading) -> Iterator[pd.DataFrame]:
    """The rows of the named files below `folder`. A folder `key=value` adds a column."""
    columns: set[str] = set()
    for name in names:
        pairs = (step.split("=", 1) for step in name.split("/")[:-1] if "=" in step)
        keys = {key: "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}
        if not (folder / name).stat().st_size:  # Spark writes a file for an empty partition too.
            continue
        for part in read_in_parts(folder / name, reading):
            columns = columns or {*part.columns, *keys}
            if odd := {*part.columns, *keys} ^ columns:
                raise AcclimateError(
                    f"The files in {folder} are not parts of one table: {name} differs in the "
                    f"columns {listing(sorted(odd))}. Give one file."
                )
            yield part.assign(**keys)


def read_parts(folder: Path, names: list[str], reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    parts = list(_each_part(folder, names, reading))
    return tidy(pd.concat(parts) if parts else pd.DataFrame(), str(folder), reading)


def read_parts_in_turn(
    folder: Path, names: list[str], reading: Reading = DEFAULT_READING
) -> Iterator[pd.DataFrame]:
    """The rows of `read_parts`, with small files joined."""
    parts = _each_part(folder, names, reading)
    for group in sizes.gathered(parts, lambda part: part.size):
        yield tidy(pd.concat(group), str(folder), reading)


def is_text(cells: pd.Series) -> bool:
    if cells.dtype == object:
        return pd.api.types.infer_dtype(cells) in ("string", "empty")
    return bool(pd.api.types.is_string_dtype(cells.dtype))


def _stripped(cells: pd.Series) -> pd.Series:
    cells = cells.astype("string")
    text = pa.chunked_array(pa.array(cells))
    contents = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in text.chunks)
    # As signed bytes, all that could be part of a space is at most 32. Most columns have none.
    has_spaces = any(content.min(initial=33) <= 32 for content in contents)
    return (cells.str.strip() if has_spaces else cells).fillna("")


def _without_blanks(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    columns = [_stripped(cells) for _, cells in frame.items()]
    kept = [cells for cells in columns if cells.name or (cells != "").any()]
    frame = pd.concat(kept, axis=1) if kept else frame.iloc[:0, :0]
    filled = np.zeros(len(frame), bool)
    for cells in kept:
        if not filled.all():
            filled |= (cells != "").to_numpy(bool)
    # In a lone column an empty cell is a value, such as an empty text.
    if filled.all() or frame.shape[1] == 1:
        return frame
    if len(inner := np.flatnonzero(~np.trim_zeros(filled, "b"))):
        warn(
            f"Leaving out {len(inner):,} of the {len(frame):,} rows of {name}, which are empty; "
            f"the first is data row {inner[0] + 1:,}. Row numbers in results do not count them."
        )
    return frame[filled]


def with_index_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """A named column may be in the index of a DataFrame, or of one that was saved as Parquet."""
    for level, name in enumerate(frame.index.names):
        if name is not None and is_among(name, names) and not is_among(name, frame.columns):
            frame = frame.assign(**{str(name): frame.index.get_level_values(level)})
    return frame


def with_id_column(frame: pd.DataFrame, id_column: str | None) -> pd.DataFrame:
    return with_index_columns(frame, [id_column] if id_column else [])


def tidy(frame: pd.DataFrame, name: str, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """Trim names and text, but not ids, and drop the empty rows and columns of spreadsheets."""
    return tidy_rows(frame, name, reading).reset_index(drop=True)


def tidy_rows(frame: pd.DataFrame, name: str, reading: Reading = DEFAULT_READING) -> pd.DataFrame:
    """As `tidy`, with the position that each row had in `frame` as its index."""
    check_width(frame.shape[1], name)
    frame = with_index_columns(frame, reading.named_columns)
    frame = frame.set_axis([str(column).strip() for column in frame.columns], axis=1)
    frame = typed = frame.reset_index(drop=True)
    if all(is_text(cells) for _, cells in frame.items()):
        frame = _without_blanks(frame, name)
    if list(frame.columns).count("") > 1:
        raise AcclimateError(
            f"Several columns of {name} have no name. If its first line is a title, remove it."
        )
    check_distinct(frame, name)
    if reading.id_column and (column := find_column(frame, reading.id_column)):
        frame[column] = typed[column].loc[frame.index]
    return frame


def check_distinct(frame: pd.DataFrame, name: str) -> None:
    for column, count in Counter(frame.columns).items():
        if count > 1:
            raise AcclimateError(f"{name} has {count} columns named {column!r}. Rename one.")


def find_column(frame: pd.DataFrame, name: str) -> str | None:
    found = [column for column in frame.columns if column_key(column) == column_key(name)]
    if len(found) > 1:
        raise AcclimateError(f"The columns {listing(found)} could each be {name!r}. Rename one.")
    return found[0] if found else None


def listing(names: Iterable[object], most: int = 5) -> str:
    texts = map(str, names)
    quoted = [repr(text[:LONGEST_LISTED]) + "..." * (len(text) > LONGEST_LISTED) for text in texts]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def choice_of_columns(name: str, columns: Iterable[str]) -> str:
    """The end of a message about a column that does not exist."""
    keys = {column_key(column): column for column in columns}
    close = difflib.get_close_matches(column_key(name), keys, n=1)
    hint = f" Did you mean {keys[close[0]]!r}?" if close else ""
    return f"The columns are {listing(keys.values(), COLUMNS_LISTED)}.{hint}"


def as_text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_text_cell(text: str) -> str:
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
        if any(isinstance(text, str) and _FORMULA.match(text) for text in cells.unique()):
            changed[name] = cells.map(lambda c: as_text_cell(c) if isinstance(c, str) else c)
    return frame.assign(**changed)


def write_csv(path: Path, frames: pd.DataFrame | Iterable[pd.DataFrame]) -> None:
    """Several frames are the rows of one table, in turn."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        for number, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
            for start in range(0, max(1, len(frame)), ROWS_WRITTEN_AT_ONCE):
                rows = _as_text(frame.iloc[start : start + ROWS_WRITTEN_AT_ONCE])
                rows.to_csv(file, header=not (number or start), index=False)


def read_predictions(path: Path) -> pd.DataFrame:
    """A CSV written by `write_csv`, with its text as it was before."""
    try:
        frame = pd.read_csv(path, dtype={"id": str, "label": str}, keep_default_na=False)
        return frame.assign(**{name: frame[name].map(from_text_cell) for name in ("id", "label")})
    except (OSError, ValueError, KeyError) as error:
        raise AcclimateError(f"{path} is missing or damaged. Restore it from a copy.") from error
