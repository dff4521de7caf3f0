"""Served inputs as files that `monitor`, `audit` and `update` take."""

import os
import re
import shutil
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image

from acclimate.console import warn
from acclimate.data.label_files import read_sheet
from acclimate.data.options import Reading, column_key
from acclimate.data.tables import is_among, write_csv
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.predictor import Predictor
from acclimate.deploy.requests import Endpoint, Sent, as_records
from acclimate.deploy.serve.protocol import Body, as_json
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, atomic_path, check_version, write_bytes, write_text
from acclimate.modalities.reading import modality_of
from acclimate.settings import Settings
from acclimate.store.history import History
from acclimate.store.run import Run, Which

# Served inputs as files that `monitor`, `audit` and `update` take.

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


# What the user asked of the server, in a form that its other processes can be given.

VARIABLE = "_ACCLIMATE_SERVING"
MEGABYTE = 1_000_000


class Watch(Settings):
    every: int
    """Items in a batch."""
    folder: Path
    most_bytes: int
    """Half is for the inputs that wait, and half for the batches that were monitored."""
    estimator_columns: tuple[str, ...] = ()
    """Left out of acclimate's model, but stored because the user's estimator needs them."""


class Options(Settings):
    run: Path
    model: Which
    point: OperatingPoint
    """Resolved once, so that a worker which starts after an audit answers like the others."""
    probabilities: bool
    most_body_bytes: int
    watch: Watch | None

    def endpoint(self) -> Endpoint:
        return Endpoint(
            Predictor.of_run(Run(self.run), self.model).at(self.point), self.probabilities
        )

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: self.model_dump_json()}

    @classmethod
    def of_environment(cls) -> Self:
        return cls.model_validate_json(os.environ[VARIABLE])


# The requests that wait to be monitored. Every worker adds to them, and the watcher takes them.
#
# SQLite gives the sharing between processes, the bound on size, and safety against a kill.

FILE = "waiting.sqlite"
PAGE_BYTES = 4096
SECONDS_TO_WAIT = 1
"""For the lock. A request is answered no later than this for the sake of keeping it."""
MOST_BATCHES_BEHIND = 10


class Inbox:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._lock = watch, threading.Lock()
        self._database: sqlite3.Connection | None = None

    def _connect(self) -> sqlite3.Connection:
        self._watch.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if not (path := self._watch.folder / FILE).exists():
            path.touch(PRIVATE_FILE)
        make_private(path, path.with_name(f"{FILE}-journal"))
        database = sqlite3.connect(path, SECONDS_TO_WAIT, check_same_thread=False)
        try:
            if version := database.execute("PRAGMA user_version").fetchone()[0]:
                check_version(version, path)
            database.executescript(f"""
                PRAGMA page_size = {PAGE_BYTES};
                PRAGMA max_page_count = {self._watch.most_bytes // 2 // PAGE_BYTES};
                PRAGMA synchronous = OFF;
                PRAGMA secure_delete = ON;
                PRAGMA journal_mode = TRUNCATE;
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS requests (form, items, content_type, content);
            """)
        except BaseException:
            database.close()
            raise
        return database

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._database = self._database or self._connect()
                with self._database:
                    yield self._database
            except (sqlite3.Error, OSError) as error:
                self.close()  # The next call starts afresh, in case room has been made.
                cause = getattr(error, "strerror", None) or error
                raise AcclimateError(f"Cannot write to {self._watch.folder}: {cause}.") from error

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def add(self, body: Body, form: str, items: int) -> None:
        """Only requests of one `form` can be saved as one batch."""
        with self._transaction() as database:
            row = form, items, body.content_type, body.content
            database.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", row)

    def waiting(self) -> int:
        with self._transaction() as database:
            return int(database.execute("SELECT total(items) FROM requests").fetchone()[0])

    def _batch_size(self, database: sqlite3.Connection) -> int:
        """Smaller than was asked for, if the room would run out before a batch were full."""
        pages, free, most = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "max_page_count")
        )
        if pages - free <= most // 2:
            return self._watch.every
        totals = database.execute("SELECT sum(items) FROM requests GROUP BY form").fetchall()
        return int(min(self._watch.every, max(totals, default=[1])[0]))

    def take_batch(self) -> tuple[list[Body], int]:
        """Whole requests that fill a batch, if there are enough, and how many items were skipped.

        A watcher that falls behind skips to the newest, since an old status is of little use.
        """
        with self._transaction() as database:
            every = self._batch_size(database)
            full = "SELECT form FROM requests GROUP BY form HAVING sum(items) >= ?"
            if not (form := database.execute(full, [every]).fetchall()[:1]):
                return [], 0
            database.execute("BEGIN IMMEDIATE")
            own = "FROM requests WHERE form = ?"
            sizes = database.execute(f"SELECT rowid, items {own} ORDER BY rowid", form[0])
            if not (batches := _batches(sizes.fetchall(), every)):
                return [], 0
            behind = len(batches) - 1 if len(batches) > MOST_BATCHES_BEHIND else 0
            first, last, _ = batches[behind]
            rows = database.execute(
                f"SELECT content_type, content {own} AND rowid BETWEEN ? AND ? ORDER BY rowid",
                [*form[0], first, last],
            ).fetchall()
            database.execute(f"DELETE {own} AND rowid <= ?", [*form[0], last])
        return [Body(*row) for row in rows], sum(items for *_, items in batches[:behind])


def _batches(sizes: list[tuple[int, int]], every: int) -> list[tuple[int, int, int]]:
    """The first request, the last request and the number of items of each full batch."""
    batches, first, held = [], 0, 0
    for request, items in sizes:
        first, held = first if held else request, held + items
        if held >= every:
            batches.append((first, request, held))
            held = 0
    return batches


# Which columns of a request may be stored for monitoring. The others may identify a person.


def _without_position(name: str) -> str:
    """The model's column `v[0]` may come in a column `v` of lists."""
    return column_key(re.sub(r"\[\d+\]$", "", name))


class StoredColumns:
    """Those that the model reads, the id, group and time columns, and `for_estimator`."""

    def __init__(self, endpoint: Endpoint, for_estimator: Collection[str] = ()) -> None:
        layout, reading = endpoint.predictor.model.layout, endpoint.reading
        ignored = getattr(layout, "ignored", ())
        asked = list(modality_of(layout.kind).example(layout, reading).columns)
        named = filter(None, (reading.id_column, reading.group_column, reading.time_column))
        self._always = set(map(column_key, [*named, *for_estimator]))
        self._never = set(map(column_key, [reading.label_column, *reading.dropped]))
        self._read = {_without_position(name) for name in asked if name not in ignored}
        # An array must keep its width, so its identifiers are emptied instead.
        self._emptied = [name for name in asked if name in ignored and name not in for_estimator]

    def includes(self, name: str, is_matched_by_name: bool = True) -> bool:
        is_read = not is_matched_by_name or _without_position(name) in self._read
        return column_key(name) in self._always or (is_read and column_key(name) not in self._never)

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return what may be stored of `rows`. A lone text or a channel may come under any name."""
        is_matched_by_name = self._read <= set(map(_without_position, rows.columns))
        kept = rows[[name for name in rows.columns if self.includes(name, is_matched_by_name)]]
        return kept.assign(**dict.fromkeys(self._emptied)) if self._emptied else kept


def needed_by_estimator(endpoint: Endpoint, trial: Sent | None) -> tuple[str, ...]:
    """Return the columns that only the user's estimator reads, and that it cannot do without.

    It lists every column that it was fitted on, also those that its first step drops.
    """
    own, stored = endpoint.predictor.model.encoder.own, StoredColumns(endpoint)
    listed = own.usage.form.columns if own and own.usage.form else ()
    others = tuple(name for name in listed if not stored.includes(name))
    if not (others and isinstance(trial, pd.DataFrame)):
        return others
    usual, _ = endpoint.answer(trial)

    def matters(column: str) -> bool:
        rest = trial[[name for name in trial.columns if not is_among(name, [column])]]
        with suppress(AcclimateError):
            return not endpoint.answer(rest)[0].equals(usual)
        return True

    return tuple(filter(matters, others))
