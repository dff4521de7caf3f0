"""The process that monitors what was served. In a thread it would take Python from the requests."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self

import pandas as pd
from pydantic import Field

from acclimate.api import monitor
from acclimate.console import plain_warnings, say, warn, warning_only_if
from acclimate.data.inputs import Input
from acclimate.data.tables import read_table
from acclimate.deploy.requests import Sent
from acclimate.deploy.serve import batches
from acclimate.deploy.serve.batches import Inbox, Options, StoredColumns, Watch
from acclimate.deploy.serve.protocol import Body
from acclimate.errors import AcclimateError
from acclimate.files import read_json, serving, write_json
from acclimate.settings import Settings
from acclimate.store.history import History
from acclimate.store.run import Run

FILE = "status.json"
SECONDS_BETWEEN_LOOKS = 0.25
SECONDS_BEFORE_RESTART = 5
NICENESS = 10


class Progress(Settings):
    """Since the server started."""

    batches: int = 0
    skipped: int = 0
    last_batch: str | None = None
    result: dict[str, Any] = Field(default_factory=dict)
    problem: str | None = None

    @classmethod
    def read(cls, watch: Watch) -> Self:
        try:
            return cls(**read_json(watch.folder / FILE)["progress"])
        except AcclimateError:
            return cls()


class Watcher:
    def __init__(self, options: Options) -> None:
        assert options.watch
        self._run, self._watch, self._inbox = options.run, options.watch, Inbox(options.watch)
        self._endpoint = options.endpoint()
        self._stored = StoredColumns(self._endpoint, options.watch.estimator_columns)
        self._progress = Progress.read(options.watch)

    def _rows_or_values(self, body: Body) -> Sent:
        """Decode a request. One that an earlier release left waiting has all of its columns."""
        sent = self._endpoint.accepted(body.decoded())
        return self._stored.of(sent) if isinstance(sent, pd.DataFrame) else sent

    def _monitor(self, bodies: list[Body]) -> dict[str, Any]:
        endpoint, requests = self._endpoint, list(map(self._rows_or_values, bodies))
        folder = batches.new_folder(self._watch.folder)
        path = batches.write_batch(
            folder, requests, endpoint.reading, endpoint.reader.array_key or ""
        )
        batch: Input = path
        if batches.form_of(requests[0]) == batches.ROWS:  # Their cells must not name files.
            batch = endpoint.items(read_table(path, endpoint.reading), str(path))
        with serving():
            result = monitor(self._run, batch, name=folder.name, quiet=True)
        return {"batches": self._progress.batches + 1, "last_batch": str(path), "result": result}

    def look(self) -> bool:
        """Monitor a batch if one is waiting, and say whether one was."""
        changes: dict[str, Any] = {"problem": None}
        try:
            bodies, skipped = self._inbox.take_batch()
        except AcclimateError:  # The workers say so.
            return False
        if not bodies:
            return False
        try:
            # The clients have had the warnings about their values.
            with warning_only_if(
                lambda message: str(self._run) in message and "history" in message
            ):
                changes |= self._monitor(bodies)
        except Exception as error:  # The next batch may well be sound.
            changes["problem"] = f"A batch could not be monitored: {error!a}"
            warn(changes["problem"])
        try:
            room = self._watch.most_bytes // 2
            batches.make_room(self._watch.folder, room, History(Run(self._run)))
        except (AcclimateError, OSError) as error:
            warn(f"Old batches could not be deleted. {error}")
        changes["skipped"] = self._progress.skipped + skipped
        self._progress = self._progress.model_copy(update=changes)
        try:
            write_json(self._watch.folder / FILE, {"progress": self._progress.model_dump()})
            batches.make_private(self._watch.folder / FILE)
        except AcclimateError as error:
            warn(f"/status is out of date. {error}")
        if result := changes.get("result"):
            say(f"Monitored {result['count']:,} items as {result['name']}: {result['status']}")
        return True


@contextlib.contextmanager
def watching(options: Options) -> Iterator[None]:
    """Keep a watcher running. Its input closes when this process ends, however that happens."""
    assert options.watch
    with contextlib.suppress(OSError):
        (options.watch.folder / FILE).unlink()  # It may be about another run.
    environment, is_over = os.environ | options.as_environment(), threading.Event()

    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", __name__]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)

    process = start()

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
    is_orphan = threading.Event()

    def wait_for_the_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        is_orphan.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    with plain_warnings():
        watcher = Watcher(Options.of_environment())
        while not is_orphan.is_set():
            if not watcher.look():
                is_orphan.wait(SECONDS_BETWEEN_LOOKS)


if __name__ == "__main__":
    main()
