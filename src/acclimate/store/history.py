"""RUN/monitoring.json, with an entry a batch, and what RUN/batches keeps of labelled ones."""

from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.files import load_arrays, read_json, save_arrays, write_json
from acclimate.labels.harm import POOLED
from acclimate.store.run import Run

Entry = dict[str, Any]
"""As `monitor --json` prints it."""
FILE, FOLDER = "monitoring.json", "batches"


@dataclass(frozen=True)
class Kept:
    """Of a labelled batch."""

    losses: np.ndarray
    features: np.ndarray
    rows: np.ndarray
    """As in `Sample`. Only the first batch of a shift keeps these two, to know that shift again."""


def _is_confirmed(entry: Entry) -> bool:
    return entry.get("harm") == "confirmed"


class History:
    """Read and save it while the run is locked."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.entries: list[Entry] = (
            read_json(run / FILE)["batches"] if (run / FILE).exists() else []
        )

    def name_for(self, data: str, path: Path | None, usual: str, has_labels: bool) -> str:
        """An unnamed batch is called after its file, with as many folders as tell it from others.

        Labels that come later find the batch by its data, whatever it was called.
        """
        endings = ["/".join(path.parts[-n:]) for n in range(1, len(path.parts))] if path else []
        same = [entry for entry in self.entries if entry["data"] == data]
        here = [entry for entry in same if entry.get("path") == (path and str(path))]
        if has_labels and same:
            return str((here or same)[-1]["name"])
        owners = {entry["name"]: entry for entry in self.entries}
        is_refilled = path and any(entry.get("path") == str(path) for entry in self.entries)
        names = endings if endings and (here or not is_refilled) else [usual]
        numbered = (f"{usual} ({number})" for number in range(2, len(self.entries) + 3))
        candidates = [*names, *numbered]
        own = [name for name in candidates if any(entry["name"] == name for entry in same)]
        return (own or [name for name in candidates if name not in owners])[0]

    def place(self, name: str, data: str) -> int:
        """The same data under the same name keeps its place, so a command can be repeated."""
        keys = [(entry["name"], entry["data"]) for entry in self.entries]
        return keys.index((name, data)) if (name, data) in keys else len(keys)

    def stem(self, place: int) -> str:
        """Of a batch's files, from the run's folder."""
        return f"{FOLDER}/batch-{place + 1}"

    def shifts(self) -> dict[int, list[int]]:
        """The places of the labelled batches of each shift, in the order of their first labels."""
        found: dict[int, list[int]] = {}
        places = [place for place, entry in enumerate(self.entries) if entry.get("labelled")]
        for place in sorted(places, key=lambda place: self.entries[place]["number_in_shift"]):
            found.setdefault(self.entries[place]["shift_number"], []).append(place)
        return found

    def free_test(self) -> int:
        """The lowest number that no test holds. One that has confirmed harm is over."""
        held = {entry.get("test_number") for entry in self.entries if not _is_confirmed(entry)}
        return next(number for number in count() if number not in held)

    def pooled_with(self, shift: int, number: int) -> list[int]:
        """The places of a shift's batches whose labels count for its batch of that `number`.

        Labels that have confirmed one harm are spent, and say nothing of the batches after it.
        """
        earlier = self.shifts().get(shift, [])[:number][1 - POOLED :]
        unspent = takewhile(lambda place: not _is_confirmed(self.entries[place]), earlier[::-1])
        return list(unspent)[::-1]

    def kept(self, place: int) -> Kept:
        return Kept(**load_arrays(self.run / f"{self.stem(place)}.safetensors")[0])

    def keep(self, place: int, kept: Kept) -> None:
        save_arrays(self.run / f"{self.stem(place)}.safetensors", vars(kept), {})

    def save(self, place: int, entry: Entry) -> None:
        self.entries[place : place + 1] = [entry]
        write_json(self.run / FILE, {"batches": self.entries})
