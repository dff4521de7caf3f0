"""The requests that wait to be monitored. Every worker adds to them, and the watcher takes them.

SQLite gives the sharing between processes, the bound on size, and safety against a kill.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from acclimate.errors import AcclimateError
from acclimate.runs.files import FORMAT_VERSION, check_version
from acclimate.serving.batches import PRIVATE_FILE, PRIVATE_FOLDER, make_private
from acclimate.serving.options import Watch
from acclimate.serving.protocol import Body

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
