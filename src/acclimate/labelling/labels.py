"""The labels that a run keeps, and the checks that a sheet belongs to that run."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.data.reading_options import Reading
from acclimate.data.sheets import Sheet, is_named_as_drawn, matched, read_sheet, target_mark
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.runs.files import read_json, write_json
from acclimate.runs.run import Run
from acclimate.runtime.progress import warn

SHEETS = {"audit": "positions", "teach": "teaching"}
"""Each sheet's name, and the key of its items in audit.json."""
MOST_STRAYS = 0.1


@dataclass
class Labels:
    """RUN/labels.json."""

    given: dict[str, str] = field(default_factory=dict)
    """By id."""
    taught: list[str] = field(default_factory=list)
    """The ids that the run's models trained on, which can therefore measure nothing."""
    absorbed: list[str] = field(default_factory=list)
    """Those of them that are part of its source, and need not be taught again."""

    @classmethod
    def of(cls, run: Run) -> "Labels":
        if not (run / "labels.json").exists():
            return cls()
        saved = read_json(run / "labels.json")
        return cls(saved["labels"], saved["taught"], saved.get("absorbed", []))

    def save(self, run: Run) -> None:
        write_json(
            run / "labels.json",
            {"labels": self.given, "taught": self.taught, "absorbed": self.absorbed},
        )

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.given, sort_keys=True).encode()).hexdigest()

    def classes(self, known: list[str]) -> list[str]:
        return list(dict.fromkeys([*known, *self.given.values()]))

    def add(self, sheet: Sheet, classes: list[str], may_add: bool = False) -> int:
        """A later label corrects an earlier one, and a blank leaves it. Returns how many it has."""
        found = sheet.labels(self.classes(classes), may_add)
        if changed := [name for name in found if self.given.get(name, found[name]) != found[name]]:
            warn(f"{sheet.name} changes the labels that were stored for {listing(changed, 3)}.")
        self.given |= found
        return len(found)

    def add_own_sheets(
        self, run: Run, ids: np.ndarray, classes: list[str], may_add: bool = False
    ) -> None:
        """Take in what was typed into the run's sheets since they were written."""
        for name in SHEETS:
            if (run / f"{name}.csv").exists():
                self.add(checked_sheet(run, run / f"{name}.csv", ids), classes, may_add)


def drawn(run: Run) -> dict[str, np.ndarray]:
    """For each sheet, the positions in the target of its items."""
    saved = read_json(run / "audit.json") if (run / "audit.json").exists() else {}
    return {name: np.array(saved.get(key, []), np.int64) for name, key in SHEETS.items()}


def save_drawn(run: Run, positions: dict[str, np.ndarray]) -> None:
    write_json(run / "audit.json", {key: positions[name].tolist() for name, key in SHEETS.items()})


def checked_sheet(
    run: Run, given: Path | pd.DataFrame, ids: np.ndarray, any_items: bool = False
) -> Sheet:
    """Row numbers fit any table, so another run's sheet would pass with labels of other rows.

    With `any_items` the user may have chosen the items, unless the file is named as a sheet is.
    """
    record = run.record()
    sheet = matched(read_sheet(given, Reading.of_run(record).id_column), ids.tolist())
    target = record["data"].get("target")
    any_items &= not is_named_as_drawn(given)

    def refuse(sign: str) -> AcclimateError:
        return AcclimateError(
            f"{sheet.name} belongs to another run: {sign}. Give a sheet drawn from {run.folder}."
        )

    if sheet.targets - {target_mark(target)}:
        raise refuse("it was drawn from other data")
    listed = set(sheet.rows["id"]) - {""}
    samples = [set(ids[positions]) for positions in drawn(run).values() if len(positions)]
    strays = listed.difference(*samples)
    extends_a_sample = any(sample <= listed for sample in samples)
    if samples and not (any_items or extends_a_sample) and len(strays) > MOST_STRAYS * len(listed):
        raise refuse(f"{len(strays)} of its {len(listed)} items were not drawn for this one")
    if unknown := set(sheet.rows["id"][sheet.rows["label"] != ""]) - set(ids):
        raise AcclimateError(
            f"{sheet.name} labels ids that the run's target lacks: {listing(sorted(unknown), 3)}. "
            f"Use the ids of {run / 'predictions.csv'}."
        )
    return sheet
