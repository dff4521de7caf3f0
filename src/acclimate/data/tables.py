"""Reading tables with every cell as typed, and writing CSV that spreadsheets show as text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from acclimate.errors import AcclimateError
from acclimate.storage.files import atomic_path

SUFFIXES = (".csv", ".tsv", ".parquet")
MAX_COLUMNS = 20_000
_SAVE_AS = (
    "Save it as UTF-8 with the header on the first line, commas between cells and . in numbers."
)
_FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d*$)")


def column_key(name: object) -> str:
    """Columns match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def check_width(columns: int, name: object) -> None:
    if columns > MAX_COLUMNS + 2:  # A label and an identifier come on top.
        raise AcclimateError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")


def read_table(path: Path) -> pd.DataFrame:
    try:
        frame = _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_text(path)
    except (pa.ArrowException, UnicodeError, OSError) as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error)}") from error
    return tidy(frame, str(path))


def _read_parquet(path: Path) -> pd.DataFrame:
    check_width(parquet.read_metadata(path).num_columns, path)
    return pd.read_parquet(path)


def _read_text(path: Path) -> pd.DataFrame:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open(encoding="utf-8-sig") as text:
        header = next((line for line in text if line.strip()), "")
    if "\0" in header:
        raise UnicodeError
    for other, called in ((";", "semicolons"), ("\t", "tabs"), (",", "commas"), ("|", "bars")):
        if other in header and delimiter not in header:
            raise AcclimateError(f"The header of {path} is separated by {called}. {_SAVE_AS}")
    check_width(header.count(delimiter) + 1, path)

    reading = csv.ReadOptions(block_size=1 << 23)
    parsing = csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(" \t,") else "skip",
    )
    with csv.open_csv(path, reading, parsing) as head:
        as_typed = csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.string()))
    table = csv.read_csv(path, reading, parsing, as_typed)
    return table.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))


def _cause(error: Exception) -> str:
    detail = " ".join(str(error).split())[:160]
    if isinstance(error, UnicodeError) or "UTF8" in detail:
        return f"it is not UTF-8 text. {_SAVE_AS}"
    if "columns, got" in detail:
        return (
            f"a line has more or fewer cells than the first ({detail}). A title above the header, "
            f"a note below the table or decimal commas cause this. {_SAVE_AS}"
        )
    return f"{detail}."


def tidy(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Trim names and text, and drop the empty rows and columns that spreadsheets leave."""
    check_width(frame.shape[1], name)
    frame = frame.set_axis([str(column).strip() for column in frame.columns], axis=1)
    if not any(pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes):
        columns = [cells.astype("string").str.strip().fillna("") for _, cells in frame.items()]
        kept = [cells for cells in columns if cells.name or (cells != "").any()]
        frame = pd.concat(kept, axis=1) if kept else frame.iloc[:0, :0]
        if not (filled := (frame != "").any(axis=1)).all():
            frame = frame[filled]
    if list(frame.columns).count("") > 1:
        raise AcclimateError(
            f"Several columns of {name} have no name. If its first line is a title, remove it."
        )
    for key, count in Counter(map(column_key, frame.columns)).items():
        if count > 1:
            raise AcclimateError(f"{name} has {count} columns named {key!r}. Rename one.")
    return frame.reset_index(drop=True)


def find_column(frame: pd.DataFrame, name: str) -> str | None:
    return next((c for c in frame.columns if column_key(c) == column_key(name)), None)


def listing(names: Iterable[object], most: int = 5) -> str:
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def as_text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_text_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    text_columns = frame.select_dtypes(exclude=["number", "bool"])
    safe = frame.assign(
        **{
            name: cells.map(as_text_cell, na_action="ignore")
            for name, cells in text_columns.items()
        }
    )
    with atomic_path(path) as scratch:
        safe.to_csv(scratch, index=False, float_format="%.6g", errors="backslashreplace")


def read_predictions(path: Path) -> pd.DataFrame:
    """A CSV written by `write_csv`, with its text as it was before."""
    try:
        frame = pd.read_csv(path, dtype={"id": str, "label": str}, keep_default_na=False)
        return frame.assign(**{name: frame[name].map(from_text_cell) for name in ("id", "label")})
    except (OSError, ValueError, KeyError) as error:
        raise AcclimateError(f"{path} is missing or damaged. Restore it from a copy.") from error
