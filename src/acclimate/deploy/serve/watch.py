"""Monitoring the inputs that a server gets.

Every worker adds its requests to an `Inbox`, without the columns that may not be stored. A
`Watcher` takes one batch at a time from there, writes it as a file that `monitor`, `audit` and
`update` accept, monitors it, and deletes old batches when the space runs out. It has a process of
its own, because in a thread it would compete with the requests for Python's global lock.
"""

import gc
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from pydantic import TypeAdapter

from acclimate import files
from acclimate.compute import release_memory
from acclimate.console import plain_warnings, say, silenced, warn, warning_only_if
from acclimate.data import tables
from acclimate.data.label_files import read_label_file
from acclimate.data.options import Reading, column_key
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.requests import Body, Sent, as_json, as_records
from acclimate.errors import AcclimateError
from acclimate.store.history import History
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run

WAITING, STATUS, PREFIX = "waiting.sqlite", "status.json", "served-"
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
SECONDS_FOR_LOCK = 1
"""The longest that a request is delayed while it waits to be stored."""
MOST_BATCHES_BEHIND = 10
SECONDS_BETWEEN_LOOKS, SECONDS_BEFORE_RESTART = 0.25, 5
NICENESS = 10
_BATCH_FILE = re.compile(r"rows\.jsonl|files\.csv|arrays\.npz|\d+|\.partial-.*")


class Watch(NamedTuple):
    """What the user asked to be monitored, in a form that other processes can be given."""

    run: Path
    every: int
    """Items in a batch."""
    folder: Path
    most_bytes: int
    """Half is for the inputs that wait, and half for the batches that were monitored."""
    estimator_columns: tuple[str, ...] = ()
    """Left out of acclimate's model, but stored because the user's estimator needs them."""

    def progress(self) -> dict[str, Any]:
        """Return what the watcher has done since the server started, with its last `result`."""
        with suppress(AcclimateError):
            return dict(files.read_json(self.folder / STATUS)["progress"])
        return {"batches": 0, "skipped": 0, "last_batch": None, "problem": None, "result": {}}


def _make_private(*paths: Path) -> None:
    """Let only their owner read those of the files that exist, where the file system allows it."""
    for path in paths:
        with suppress(OSError):
            path.chmod(PRIVATE_FILE)


# Which columns of a request may be stored. The others may identify a person.


def _unstored(endpoint: Endpoint, names: list[str], needed: Collection[str] = ()) -> list[str]:
    """Return the columns that must not be stored.

    Only the model's columns, the id, group and time columns, and those in `needed` may be.
    """
    reading = endpoint.reading
    # A lone text, or a channel, may come under any name.
    kept = set(map(column_key, endpoint.model.layout.columns_read(names) or names))
    kept -= set(map(column_key, [reading.label_column, *reading.dropped]))
    named = [reading.id_column, reading.group_column, reading.time_column, *needed]
    kept |= set(map(column_key, filter(None, named)))
    return [name for name in names if column_key(name) not in kept]


def storable(endpoint: Endpoint, sent: Sent, estimator_columns: Collection[str] = ()) -> Sent:
    """Return what may be stored of a request."""
    if isinstance(sent, list):
        return sent
    left_out = _unstored(endpoint, sent.columns.tolist(), estimator_columns)
    rows = sent.drop(columns=left_out) if left_out else sent
    # An array must keep its width, so its identifiers are emptied instead.
    emptied = [name for name in left_out if name.isdigit() and name in endpoint.example]
    return rows.assign(**dict.fromkeys(emptied)) if emptied else rows


def needed_by_estimator(endpoint: Endpoint, trial: Sent | None) -> tuple[str, ...]:
    """Return the columns that the user's estimator needs, but that would not usually be stored.

    An estimator lists every column that it was fitted on, even those that its first step drops. So
    each column is left out of the `trial` request in turn, to see whether the answer changes.
    """
    if not ((estimator := endpoint.model.encoder.user_estimator) and estimator.usage.form):
        return ()
    others = tuple(_unstored(endpoint, list(estimator.usage.form.columns)))
    if not (others and isinstance(trial, pd.DataFrame)):
        return others
    usual, _ = endpoint.answer(trial)

    def matters(column: str) -> bool:
        rest = trial[[name for name in trial.columns if not tables.is_among(name, [column])]]
        with suppress(AcclimateError):
            return not endpoint.answer(rest)[0].equals(usual)
        return True

    return tuple(filter(matters, others))


# The requests that wait to be monitored.


def form_of(sent: Sent) -> str:
    """Return how a request is saved. Pixels are saved as files, since their sizes may differ."""
    if isinstance(sent, pd.DataFrame):
        return "rows"
    return "files" if isinstance(sent[0], bytes) or sent[0].dtype == np.uint8 else "arrays"


class Inbox:
    """The queue of requests. SQLite shares it between processes, limits it and survives a kill."""

    def __init__(self, watch: Watch) -> None:
        self.watch, self._lock = watch, threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._problem: str | None = None

    def _connect(self) -> sqlite3.Connection:
        self.watch.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if not (path := self.watch.folder / WAITING).exists():
            path.touch(PRIVATE_FILE)
        _make_private(path, path.with_name(f"{WAITING}-journal"))
        database = sqlite3.connect(path, SECONDS_FOR_LOCK, check_same_thread=False)
        files.check_version(_pragma(database, "user_version") or files.FORMAT_VERSION, path)
        database.executescript(f"""
            PRAGMA max_page_count = {self.watch.most_bytes // 2 // _pragma(database, "page_size")};
            PRAGMA synchronous = OFF;
            PRAGMA secure_delete = ON;
            PRAGMA journal_mode = TRUNCATE;
            PRAGMA user_version = {files.FORMAT_VERSION};
            CREATE TABLE IF NOT EXISTS requests (form, items, content_type, content);
        """)
        return database

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._database = self._database or self._connect()
                with self._database:
                    yield self._database
            except (sqlite3.Error, OSError) as error:
                self._database = None  # The next call starts afresh, in case room has been made.
                cause = getattr(error, "strerror", None) or error
                raise AcclimateError(f"Cannot write to {self.watch.folder}: {cause}.") from error

    def add(self, bodies: list[Body], form: str, items: int) -> int:
        """Store requests that have `items` items each. Return how many items could not be stored.

        The log says when storing stops working, and when it works again.
        """
        try:
            with self._transaction() as database:
                entries = [(form, items, *body) for body in bodies]
                database.executemany("INSERT INTO requests VALUES (?, ?, ?, ?)", entries)
        except AcclimateError as error:
            if not self._problem:
                warn(
                    f"{error} Serving continues, but inputs are not stored or monitored. Free some "
                    "disk space, raise --keep-mb, or choose another folder with --keep-in."
                )
            self._problem = str(error)
            return items * len(bodies)
        if self._problem:
            say("Inputs are being stored again.")
        self._problem = None
        return 0

    def status(self) -> dict[str, Any]:
        """Return the last batch's result and the state of monitoring, for the route /status."""
        state = {"every": self.watch.every, "waiting": 0, **self.watch.progress()}
        state["problem"] = self._problem or state["problem"]
        try:
            with self._transaction() as database:
                (waiting,) = database.execute("SELECT total(items) FROM requests").fetchone()
            state["waiting"] = int(waiting)
        except AcclimateError as error:
            state["problem"] = str(error)
        return {"status": None, **state.pop("result"), "monitoring": state}

    def take_batch(self) -> tuple[list[Body], int]:
        """Remove and return whole requests that fill a batch, and the number of items skipped.

        All requests in a batch have the same form: rows, files or arrays.

        A watcher that falls behind skips to the newest batch, since an old status is of little use.
        """
        with self._transaction() as database:
            totals = database.execute("SELECT sum(items), form FROM requests GROUP BY form")
            (total, form), size = max(totals, default=(0, "")), self.watch.every
            used = _pragma(database, "page_count") - _pragma(database, "freelist_count")
            if total and used > _pragma(database, "max_page_count") // 2:
                size = min(size, total)  # Otherwise the space would run out before a batch is full.
            if total < size:
                return [], 0
            database.execute("BEGIN IMMEDIATE")
            of_form = "FROM requests WHERE form = ?"
            sizes = database.execute(f"SELECT rowid, items {of_form} ORDER BY rowid", [form])
            ends, held = [(0, 0)], 0  # Each full batch's last request, and the items up to there.
            for request, items in sizes:
                held += items
                if held - ends[-1][1] >= size:
                    ends.append((request, held))
            chosen = ends[-2:] if len(ends) > 1 + MOST_BATCHES_BEHIND else ends[:2]
            (before, skipped), (last, _) = chosen[0], chosen[-1]
            batch = f"{of_form} AND rowid > ? AND rowid <= ? ORDER BY rowid"
            rows = database.execute(f"SELECT content_type, content {batch}", [form, before, last])
            bodies = [Body(*row) for row in rows]
            database.execute(f"DELETE {of_form} AND rowid <= ?", [form, last])
        return bodies, skipped


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


# A batch as files.


def _joined(requests: list[pd.DataFrame], reading: Reading) -> pd.DataFrame:
    """Return the rows of all requests, with one spelling of each column and no repeated ids."""
    spellings: dict[str, str] = {}
    records = [
        {spellings.setdefault(column_key(name), name): cell for name, cell in record.items()}
        for rows in requests
        for record in as_records(rows)
    ]
    table = pd.DataFrame(records, dtype=object)
    if not (reading.id_column and (name := tables.find_column(table, reading.id_column))):
        return table
    if reading.has_rows_of_steps:  # Each request has series of its own.
        numbers = np.repeat(range(1, len(requests) + 1), list(map(len, requests)))
        table[name] = list(map("{}/{}".format, numbers, table[name]))
    elif table[name].dropna().map(str).nunique() < len(table):
        del table[name]  # Label files need unique ids, so row numbers are used instead.
    return table


def _write_batch(folder: Path, requests: list[Any], endpoint: Endpoint) -> Path:
    """Write requests of one form into `folder`, and return the file to give to a command."""
    if (form := form_of(requests[0])) == "rows":
        records = as_records(_joined(requests, endpoint.reading))
        files.write_text(path := folder / "rows.jsonl", "\n".join(map(as_json, records)) + "\n")
        return path
    items = [item for request in requests for item in request]
    if form == "files":
        for number, file in enumerate(items):
            if isinstance(file, bytes):
                (folder / str(number)).write_bytes(file)
            else:
                pixels = file[..., 0] if file.shape[2:] == (1,) else file
                Image.fromarray(pixels).save(folder / str(number), "PNG")
        tables.write_csv(path := folder / "files.csv", pd.DataFrame({"path": range(len(items))}))
        return path
    arrays = list(map(np.atleast_2d, items))
    longest = max(one.shape[-1] for one in arrays)
    padded = np.full((len(arrays), len(arrays[0]), longest), np.nan, np.float32)
    for place, one in zip(padded, arrays, strict=True):  # Short series end in NaN.
        place[:, : one.shape[-1]] = one
    named: dict[Any, Any] = {endpoint.reader.array_key: padded}
    np.savez(path := folder / "arrays.npz", **named)
    return path


@cache
def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _holds_labels(folder: Path, label_files: list[Path]) -> bool:
    """Return whether labels were typed into a batch's label file, or a file was put beside it."""
    if not all(_BATCH_FILE.fullmatch(file.name) for file in folder.iterdir()):
        return True
    try:
        return any(len(read_label_file(file).filled) for file in label_files if file.exists())
    except AcclimateError:  # Someone has edited it.
        return True


def make_room(parent: Path, most_bytes: int, history: History) -> None:
    """Delete old batches and their labelling pages until the rest fit in `most_bytes`.

    Batches without a label file are deleted first. The newest is kept, as is any that has labels.
    """
    label_files, scored = defaultdict[str, list[Path]](list), set[str]()
    # Labels from the labelling page are in the record before the history shows them.
    labelled = {event.batch for event in LabelRecord(history.run).events if event.labels}
    for place, entry in enumerate(history.entries):
        # The user may have monitored a batch again, under another name.
        for name in {entry["name"], Path(entry["path"] or "").parent.name}:
            label_files[name].append(history.run / f"{history.stem(place)}.csv")
            if entry["labelled"] or entry["name"] in labelled:
                scored.add(name)

    def pages(folder: Path) -> list[Path]:
        return list(filter(Path.exists, (f.with_suffix(".html") for f in label_files[folder.name])))

    def size(folder: Path) -> int:
        return _size(folder) + sum(page.stat().st_size for page in pages(folder))

    def awaits_labels(folder: Path) -> bool:
        """Return whether it has a label file. An unknown batch may have one in another run."""
        return not label_files[folder.name] or any(map(Path.exists, label_files[folder.name]))

    folders = sorted(filter(Path.is_dir, parent.glob(f"{PREFIX}????-??-??T*")))
    excess = sum(map(size, folders)) - most_bytes
    for folder in sorted(folders[:-1], key=awaits_labels):
        if excess <= 0 or folder.name in scored or _holds_labels(folder, label_files[folder.name]):
            continue
        excess -= size(folder)
        shutil.rmtree(folder, ignore_errors=True)
        for page in pages(folder):
            page.unlink()
        if awaits_labels(folder):
            warn(
                f"{parent} has reached its size limit, so the oldest batch that was still waiting "
                f"for labels was deleted: {folder.name}. Raise --keep-mb to keep more batches."
            )


# The process that monitors.


class Watcher:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._inbox, self._progress = watch, Inbox(watch), watch.progress()
        self._run = Run(watch.run)
        self._endpoint = Endpoint.of_run(self._run, "delivered")

    def _monitor(self, bodies: list[Body]) -> dict[str, Any]:
        """Save and monitor a batch, and return what that changes in the progress."""
        from acclimate.monitoring.monitor import monitor_batch  # The workers need none of it.

        endpoint = self._endpoint
        # A request may be left from an earlier start of the server, which stored more columns.
        sent = (endpoint.accepted(body.decoded()) for body in bodies)
        requests = [storable(endpoint, one, self._watch.estimator_columns) for one in sent]
        name = f"{PREFIX}{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}"[:-3]  # Such names sort by age.
        (folder := self._watch.folder / name).mkdir(PRIVATE_FOLDER, parents=True)
        batch: Any = (path := _write_batch(folder, requests, endpoint))
        _make_private(*folder.iterdir())
        if form_of(requests[0]) == "rows":  # Their cells must not be taken for files' names.
            batch = endpoint.items(tables.read_table(path, endpoint.reading), str(path))
        with files.serving(), silenced():
            result = monitor_batch(self._run, batch, name)
        return {"batches": self._progress["batches"] + 1, "last_batch": str(path), "result": result}

    def look(self) -> bool:
        """Monitor a batch if one is waiting, and return whether one was."""
        try:
            bodies, skipped = self._inbox.take_batch()
        except AcclimateError:  # The workers already warn about this.
            return False
        if not bodies:
            return False
        changes: dict[str, Any] = {"problem": None, "skipped": self._progress["skipped"] + skipped}
        try:
            # The clients have had the warnings about their values.
            with warning_only_if(lambda text: str(self._watch.run) in text and "history" in text):
                changes |= self._monitor(bodies)
        except Exception as error:  # Keep running, since the next batch may be fine.
            changes["problem"] = f"A batch could not be monitored: {error!a}"
            warn(changes["problem"])
        self._progress |= changes
        try:
            make_room(self._watch.folder, self._watch.most_bytes // 2, History(self._run))
        except (AcclimateError, OSError) as error:
            warn(f"Old batches could not be deleted. {error}")
        try:
            files.write_json(self._watch.folder / STATUS, {"progress": self._progress})
            _make_private(self._watch.folder / STATUS)
        except AcclimateError as error:
            warn(f"/status is out of date. {error}")
        if result := changes.get("result"):
            say(f"Monitored {result['name']} ({result['count']:,} items): {result['status']}")
        return True


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Keep a watcher running. Its input closes when this process ends, however that happens."""
    with suppress(OSError):
        (watch.folder / STATUS).unlink()  # It may be about another run.
    command = [sys.executable, "-P", "-m", __name__, json.dumps(watch, default=str)]
    # Python's own allocator keeps a whole megabyte for each object that outlives its batch.
    environment = os.environ | {"PYTHONMALLOC": "malloc"}
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, env=environment)
    process, is_over = start(), threading.Event()

    def restart_when_ended() -> None:
        nonlocal process
        while process.wait() and not is_over.wait(SECONDS_BEFORE_RESTART):
            warn(f"Monitoring stopped with status {process.returncode}. Starting it again.")
            process = start()

    (supervisor := threading.Thread(target=restart_when_ended, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        process.terminate()
        supervisor.join()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the server too, which ends this.
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    # This thread ends when the server does.
    (server := threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)).start()
    with plain_warnings():
        watcher = Watcher(TypeAdapter(Watch).validate_json(sys.argv[1]))
        while server.is_alive():
            if watcher.look():
                gc.collect()  # A batch leaves tables in cycles, which would otherwise pile up.
                release_memory()
            else:
                time.sleep(SECONDS_BETWEEN_LOOKS)


if __name__ == "__main__":
    main()
