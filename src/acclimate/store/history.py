"""RUN/monitoring.json, with an entry for each batch, and the names of their files."""

from pathlib import Path
from typing import Any

from acclimate.files import read_json, write_json
from acclimate.store import migrate
from acclimate.store.run import Run

Entry = dict[str, Any]
"""As `monitor --json` prints it."""
FILE = "monitoring.json"


class History:
    """The batches that a run has monitored. Read and save it while the run is locked."""

    def __init__(self, run: Run) -> None:
        saved = read_json(run / FILE)["batches"] if (run / FILE).exists() else []
        self.run, self.entries = run, list(map(migrate.history_entry, saved))

    @property
    def by_name(self) -> dict[str, Entry]:
        """The latest batch of each name."""
        return {entry["name"]: entry for entry in self.entries}

    def name_for(self, data: str, path: Path | None, usual: str, has_labels: bool) -> str:
        """Name a batch after its file, with enough of its folders to make the name unique.

        A batch without a file of its own gets the `usual` name, with a number if that is taken.
        Labels that come later find the batch by its `data`, whatever it was called.
        """
        endings = ["/".join(path.parts[-n:]) for n in range(1, len(path.parts))] if path else []
        same = [entry for entry in self.entries if entry["data"] == data]
        here = [entry for entry in same if entry["path"] == (path and str(path))]
        if has_labels and same:
            return str((here or same)[-1]["name"])
        is_refilled = path and any(entry["path"] == str(path) for entry in self.entries)
        names = endings if endings and (here or not is_refilled) else [usual]
        names += (f"{usual} ({number})" for number in range(2, len(self.entries) + 3))
        earlier, taken = ({entry["name"] for entry in some} for some in (same, self.entries))
        free = [name for name in names if name not in taken]
        return ([name for name in names if name in earlier] or free)[0]

    def place(self, name: str, data: str) -> int:
        """Return a batch's position. The same data under the same name keeps the one it has."""
        keys = [(entry["name"], entry["data"]) for entry in self.entries]
        return keys.index((name, data)) if (name, data) in keys else len(keys)

    def stem(self, place: int) -> str:
        """Return the path of a batch's files in the run's folder, without their suffix."""
        return f"batches/batch-{place + 1}"

    def save(self, place: int, entry: Entry) -> None:
        self.entries[place : place + 1] = [entry]
        write_json(self.run / FILE, {"batches": self.entries})
