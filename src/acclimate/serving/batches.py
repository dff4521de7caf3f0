"""Served inputs as files that `monitor`, `audit` and `update` take."""

import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from acclimate.data.reading_options import Reading
from acclimate.data.sheets import read_sheet
from acclimate.data.tables import column_key, write_csv
from acclimate.errors import AcclimateError
from acclimate.monitoring.history import History
from acclimate.predicting.requests import Sent, as_records
from acclimate.runs.files import atomic_path, write_bytes, write_text
from acclimate.runtime.progress import warn
from acclimate.serving.protocol import as_json

PREFIX = "served-"
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
ROWS, FILES, ARRAYS = "rows", "files", "arrays"
_OWN_FILE = re.compile(r"rows\.jsonl|files\.csv|arrays\.npz|\d+|\.partial-.*")


def make_private(*files: Path) -> None:
    """Let only their owner read those of `files` that exist, where the file system allows it."""
    for file in files:
        with suppress(OSError):
            file.chmod(PRIVATE_FILE)


def form_of(sent: Sent) -> str:
    """Of a request that was accepted. Pixels are saved as files, since their sizes may differ."""
    if isinstance(sent, pd.DataFrame):
        return ROWS
    return FILES if isinstance(sent[0], bytes) or sent[0].dtype == np.uint8 else ARRAYS


def _records(requests: list[pd.DataFrame], reading: Reading) -> list[dict[str, Any]]:
    """With one spelling of each column."""
    spellings: dict[str, str] = {}
    id_key = column_key(reading.id_column or "")
    records = []
    for number, rows in enumerate(requests, 1):
        names = {name: spellings.setdefault(column_key(name), name) for name in rows.columns}
        for given in as_records(rows):
            record = {names[name]: cell for name, cell in given.items()}
            if reading.has_rows_of_steps and (name := spellings.get(id_key, "")) in record:
                record[name] = f"{number}/{record[name]}"  # Each request has series of its own.
            records.append(record)
    if reading.id_column and not reading.has_rows_of_steps and (name := spellings.get(id_key, "")):
        ids = {str(record[name]) for record in records if record.get(name) is not None}
        if len(ids) < len(records):  # Labels are asked for by id, so row numbers must do.
            return [{key: one[key] for key in one if key != name} for one in records]
    return records


def _write_rows(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(as_json(record) + "\n" for record in records))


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
    """Make the folder for a batch. Such names sort by age."""
    folder = parent / f"{PREFIX}{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}"[:-3]
    folder.mkdir(PRIVATE_FOLDER, parents=True)
    return folder


def write_batch(folder: Path, requests: list[Sent], reading: Reading, array_key: str) -> Path:
    """Returns what to give to a command. The requests are of one form."""
    if tables := [one for one in requests if isinstance(one, pd.DataFrame)]:
        _write_rows(path := folder / "rows.jsonl", _records(tables, reading))
    elif form_of(items := [item for request in requests for item in request]) == FILES:
        _write_files(path := folder / "files.csv", items)
    else:
        _write_arrays(path := folder / "arrays.npz", items, array_key)
    make_private(*folder.iterdir())
    return path


@cache
def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


@dataclass(frozen=True)
class _Batch:
    folder: Path
    label_files: list[Path]
    """One for each time that it was monitored, whether or not labels were asked for."""
    is_labelled: bool
    """By the history."""

    @property
    def pages(self) -> list[Path]:
        return [page for file in self.label_files if (page := file.with_suffix(".html")).exists()]

    @property
    def size(self) -> int:
        return _size(self.folder) + sum(page.stat().st_size for page in self.pages)

    @property
    def awaits_labels(self) -> bool:
        """One that this run does not know may belong to another run."""
        return not self.label_files or any(file.exists() for file in self.label_files)

    @property
    def holds_labels(self) -> bool:
        """They may be scored, typed into its label file, or in a file that was put beside it."""
        names = (file.name for file in self.folder.iterdir())
        if self.is_labelled or not all(map(_OWN_FILE.fullmatch, names)):
            return True
        try:
            return any(len(read_sheet(file).filled) for file in self.label_files if file.exists())
        except AcclimateError:  # Someone has edited it.
            return True


def _stored_batches(parent: Path, history: History) -> list[_Batch]:
    """Return them oldest first. The user may have monitored one again, under another name."""
    places = defaultdict(list)
    for place, entry in enumerate(history.entries):
        for name in {entry["name"], Path(entry.get("path") or "").parent.name}:
            places[name].append(place)
    return [
        _Batch(
            folder,
            [history.run / f"{history.stem(place)}.csv" for place in places[folder.name]],
            any(history.entries[place].get("labelled") for place in places[folder.name]),
        )
        for folder in sorted(parent.glob(f"{PREFIX}????-??-??T*"))
        if folder.is_dir()
    ]


def make_room(parent: Path, most_bytes: int, history: History) -> None:
    """Delete old batches and their pages until the rest fit in `most_bytes`.

    Those for which no labels were asked go first. The newest stays, as does any that has labels.
    """
    stored = _stored_batches(parent, history)
    excess = sum(batch.size for batch in stored) - most_bytes
    for batch in sorted(stored[:-1], key=lambda batch: batch.awaits_labels):
        if excess <= 0:
            return
        if batch.holds_labels:
            continue
        excess -= batch.size
        shutil.rmtree(batch.folder, ignore_errors=True)
        for page in batch.pages:
            page.unlink()
        if batch.awaits_labels:
            warn(
                f"There was no room left in {parent}, so the oldest batch that was still waiting "
                f"for labels was deleted: {batch.folder.name}. Raise --keep-mb to keep more."
            )
