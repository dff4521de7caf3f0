"""One parser for each kind of table file. Cells of text files and workbooks stay as typed."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum

from acclimate.data.files import archives, arrow_tables, delimited, records, sizes
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

_READING_ERRORS = (
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    ValueError,
    OSError,
    RecursionError,
)


def _read_workbook(path: Path, name: str, reading: Reading) -> pd.DataFrame:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as parts:
            archives.check_size(path, sum(part.file_size for part in parts.infolist()))
    with pd.ExcelFile(path, engine="calamine") as file:
        shown = [
            sheet.name
            for sheet in file.book.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        ]
        sheets = pd.read_excel(file, shown, header=None, dtype=str, na_filter=False)
    filled = {title: cells for title, cells in sheets.items() if cells.size}
    if not filled:
        return pd.DataFrame()
    # Beside the data, a workbook often has a smaller sheet of notes or of column meanings.
    title = max(filled, key=lambda title: filled[title].size)
    if len(filled) > 1:
        warn(
            f"{name} has {len(filled)} sheets; reading the largest, {title!r}. To use another, "
            "save it as a file of its own."
        )
    rows = filled[title].loc[(filled[title] != "").any(axis=1).idxmax() :]
    return rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)


PARSERS: dict[str, Callable[[Path, str, Reading], pd.DataFrame]] = {
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read),
    **dict.fromkeys((".parquet", ".pq"), arrow_tables.read_parquet),
    **dict.fromkeys((".feather", ".arrow"), arrow_tables.read_feather),
}
_IN_PARTS = {
    delimited.read: delimited.read_in_parts,
    records.read: records.read_in_parts,
    arrow_tables.read_parquet: arrow_tables.read_parquet_in_parts,
}


def is_table_file(path: Path) -> bool:
    plain = Path(path.stem) if path.suffix.lower() in archives.COMPRESSIONS else path
    return plain.suffix.lower() in PARSERS


@contextmanager
def _opened(path: Path) -> Iterator[Path]:
    try:
        with archives.decompressed(path) as plain:
            yield plain
    except AcclimateError:
        raise
    except _READING_ERRORS as error:
        raise AcclimateError(f"Cannot read {path}: {_cause(error, path)}") from error


def parse(path: Path, reading: Reading) -> pd.DataFrame:
    with _opened(path) as plain:
        return PARSERS.get(plain.suffix.lower(), delimited.read)(plain, str(path), reading)


def parse_in_parts(path: Path, reading: Reading) -> Iterator[pd.DataFrame]:
    """The rows of `parse`, with few in memory at once where the format allows."""
    with _opened(path) as plain:
        whole = PARSERS[plain.suffix.lower()]
        if whole in _IN_PARTS and plain.stat().st_size > sizes.CELLS_IN_PART:
            yield from _IN_PARTS[whole](plain, str(path), reading)
        else:
            yield whole(plain, str(path), reading)


def _cause(error: Exception, path: Path) -> str:
    detail = " ".join(str(error).split())[:160]
    if isinstance(error, UnicodeError) or "UTF8" in detail:
        return "it is not text, or not all in one encoding. Give --encoding, or save it as UTF-8."
    if isinstance(error, RecursionError):
        return f"its records are nested over {records.DEEPEST} deep. Give one flat record a row."
    if "straddl" in detail:
        return (
            f"a row is longer than {delimited.BLOCK >> 22} MB. Shorten its longest cell, or save "
            "the table as Parquet."
        )
    if "columns, got" in detail:
        return (
            f"a line has more or fewer cells than the first ({detail}). A title above the header, "
            "a sep= line, a note below the table or unquoted commas in a cell cause this. Keep "
            "only the header and the rows."
        )
    if ".json" in path.name.lower() or path.suffix.lower() == ".ndjson":
        return f"{detail}. Give one record a line, or a list of records."
    return f"{detail}."
