"""Served inputs as files that `monitor`, `audit` and `update` take."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from acclimate.data.reading_options import Reading
from acclimate.data.tables import column_key, write_csv
from acclimate.predicting.requests import Sent, as_records
from acclimate.runs.files import atomic_path, write_bytes, write_text

PREFIX = "served-"
MOST_BATCHES = 20
ROWS, FILES, ARRAYS = "rows", "files", "arrays"


def form_of(sent: Sent) -> str:
    """Of a request that was accepted. Pixels are saved as files, since their sizes may differ."""
    if isinstance(sent, pd.DataFrame):
        return ROWS
    return FILES if isinstance(sent[0], bytes) or sent[0].dtype == np.uint8 else ARRAYS


def _records(requests: list[pd.DataFrame], reading: Reading) -> list[dict[str, Any]]:
    """With one spelling of each column, and no labels, which a client is not trusted with."""
    spellings: dict[str, str] = {}
    label, id_key = column_key(reading.label_column), column_key(reading.id_column or "")
    records = []
    for number, rows in enumerate(requests, 1):
        names = {name: spellings.setdefault(column_key(name), name) for name in rows.columns}
        for given in as_records(rows):
            record = {names[name]: cell for name, cell in given.items()}
            record.pop(spellings.get(label, ""), None)
            if reading.has_rows_of_steps and (name := spellings.get(id_key, "")) in record:
                record[name] = f"{number}/{record[name]}"  # Each request has series of its own.
            records.append(record)
    if reading.id_column and not reading.has_rows_of_steps and (name := spellings.get(id_key, "")):
        ids = {str(record[name]) for record in records if record.get(name) is not None}
        if len(ids) < len(records):  # Labels are asked for by id, so row numbers must do.
            return [{key: one[key] for key in one if key != name} for one in records]
    return records


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def _write_rows(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(record, default=_plain) + "\n" for record in records))


def _write_files(listing: Path, files: list[bytes | np.ndarray]) -> None:
    for number, file in enumerate(files):
        if isinstance(file, bytes):
            write_bytes(listing.with_name(str(number)), file)
        else:
            with atomic_path(listing.with_name(str(number))) as scratch:
                Image.fromarray(file[..., 0] if file.shape[2:] == (1,) else file).save(
                    scratch, "PNG"
                )
    write_csv(listing, pd.DataFrame({"path": range(len(files))}))


def _write_arrays(path: Path, arrays: list[np.ndarray], key: str) -> None:
    """Short ones end in NaN, as a file of series has them."""
    arrays = [np.atleast_2d(one) for one in arrays]
    longest = max(one.shape[-1] for one in arrays)
    padded = np.full((len(arrays), len(arrays[0]), longest), np.nan, np.float32)
    for place, one in zip(padded, arrays, strict=True):
        place[:, : one.shape[-1]] = one
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **{key: padded})  # type: ignore[arg-type]


def new_folder(parent: Path) -> Path:
    """Such names sort by age."""
    return parent / f"{PREFIX}{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}"[:-3]


def write_batch(folder: Path, requests: list[Sent], reading: Reading, array_key: str) -> Path:
    """Returns what to give to a command. The requests are of one form."""
    if tables := [one for one in requests if isinstance(one, pd.DataFrame)]:
        _write_rows(path := folder / "rows.jsonl", _records(tables, reading))
    elif form_of(items := [item for request in requests for item in request]) == FILES:
        _write_files(path := folder / "files.csv", items)
    else:
        _write_arrays(path := folder / "arrays.npz", items, array_key)
    return path


def drop_old_batches(parent: Path, most_bytes: int) -> list[str]:
    """Returns their names."""
    used, dropped = 0, []
    for age, folder in enumerate(sorted(parent.glob(f"{PREFIX}????-??-??T*"), reverse=True)):
        used += sum(file.stat().st_size for file in folder.iterdir())
        if age and (age >= MOST_BATCHES or used > most_bytes):
            shutil.rmtree(folder, ignore_errors=True)
            dropped.append(folder.name)
    return dropped
