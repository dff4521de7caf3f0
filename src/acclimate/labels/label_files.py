"""Handing out label files, each with its labelling page, and taking them back.

It works in the same way for a run's target and for a monitored batch. Labels stay text.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import command, warn
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER, LabelFile, matched, read_label_file, target_mark
from acclimate.data.options import Reading
from acclimate.data.tables import listing, read_predictions, write_csv
from acclimate.errors import AcclimateError
from acclimate.labels import label_studio
from acclimate.report.html import cards, write_page
from acclimate.store.labels import Labels
from acclimate.store.model_files import load_layout, load_task
from acclimate.store.run import Run
from acclimate.store.target import with_ids

Given: TypeAlias = Path | pd.DataFrame
"""A filled-in label file or an export of Label Studio, as the user gives it."""
MOST_STRAYS = 0.1
"""The share of an audit's label file that may be items which were not drawn."""


def is_named_as_drawn(given: Given) -> bool:
    """Return whether it is named as `audit` names a label file, or as the page names its copy."""
    pattern = r"(audit|teach)(-\d+-labels-[0-9a-f]{8})?"
    return isinstance(given, Path) and bool(re.fullmatch(pattern, given.stem))


def _are_first_rows(ids: Collection[str]) -> bool:
    return set(ids) == set(map(str, range(len(ids))))


@dataclass(frozen=True)
class LabelFiles:
    """The label files of one input. Changes to `labels` last once their record is saved."""

    run: Run
    labels: Labels
    ids: np.ndarray
    """Of all the input's items, as text."""
    stems: Mapping[str, str]
    """Where each file lies in the run's folder, without its suffix, by its name in `labels`."""
    scoring: str
    """The command that takes a file back, up to the file's name."""

    @classmethod
    def of_target(cls, run: Run, labels: Labels) -> "LabelFiles":
        ids = read_predictions(run / "predictions.csv")["id"].to_numpy(object)
        scoring = command("audit", run.folder.resolve(), "--labels")
        return cls(run, labels, ids, {"audit": "audit", "teach": "teach"}, scoring)

    def path(self, name: str, suffix: str = ".csv") -> Path:
        return self.run / (self.stems[name] + suffix)

    @property
    def choices(self) -> list[str]:
        """What a labeller may pick from. It is empty if a number is typed instead."""
        classes = self.run.summary().classes
        known = [label for label in self.labels.classes(classes) if label != OTHER]
        return [*known, OTHER] if classes else []

    def write(self, name: str) -> None:
        """Write a label file with the items drawn for it, and the labels that they have so far."""
        ids = self.labels.sheets[name]
        filled = [self.labels.given.get(item, "") for item in ids]
        write_csv(self.path(name), pd.DataFrame({"id": ids, "label": filled}))

    def write_page(self, name: str, read: Callable[[], Items], advice: str = "") -> Items | None:
        """Write a label file's page, and return the items that it shows.

        `read` gives all the input's items. If that fails, there is a warning instead of a page.
        """
        try:
            items = replace(with_ids(read(), np.array(self.labels.sheets[name])), labels=None)
            items = items.without_unread(load_layout(self.run / "models/baseline").columns_read)
            self.render_page(name, items, self.choices, advice)
        except AcclimateError as error:
            page, outcome = self.path(name, ".html"), "No labelling page was written"
            if page.exists():
                outcome = f"{page.name} is left as it was"
            warn(f"{outcome}; fill in {self.path(name).name} directly. {error}")
            return None
        return items

    def render_page(self, name: str, items: Items, choices: list[str], advice: str = "") -> None:
        """Write the page on which a person labels `items`. It shows no predictions."""
        folder, labels = self.run.folder.resolve(), self.labels
        # This names the run in a browser's storage. Another run may ask other things of the items.
        identity = [str(folder), self.run.record()["data"]]
        identity += [self.stems[name]] if labels.batch else []
        shown = [{"id": item, "label": labels.given.get(item)} for item in map(str, items.ids)]
        sample = {
            "run": hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16],
            "target": target_mark(labels.data),
            "sheet": self.path(name).stem,
            "items": shown,
            "classes": choices,
        }
        write_page(
            self.path(name, ".html"),
            "audit.html",
            sample=sample,
            cards=cards(items, range(len(items))),
            name=folder.name,
            subject="a sample of the batch" if labels.batch else "the audit sample",
            advice=advice,
            command=self.scoring,
        )

    def take_back(self, given: Given | None = None, to_learn: bool = False) -> LabelFile | None:
        """Store what was typed into the files that were handed out, and then the labels `given`.

        A later label corrects an earlier one, and a blank leaves it. Labels that are `to_learn`
        from may be for any items, and may bring new classes. Returns `given` as it was read.
        """
        file = None if given is None else self._checked(given, to_learn)
        if self.labels.drawn or not self.labels.batch:  # Else another batch left the file there.
            for path in filter(Path.exists, map(self.path, self.stems)):
                self._store(self._checked(path, to_learn), to_learn)
        if file:
            file.check_filled()
            self._store(file, to_learn)
        return file

    def read(self, given: Given) -> LabelFile:
        """Read a label file or an export of Label Studio, with each id spelt as in `ids`."""
        reading = Reading.of_run(self.run.record())
        exported = label_studio.read_export(given, reading.id_column)
        file = exported or read_label_file(given, reading.id_column)
        return matched(file.renamed(reading), self.ids.tolist())

    def _checked(self, given: Given, to_learn: bool) -> LabelFile:
        file, batch = self.read(given), self.labels.batch
        owner = f"the batch {batch!r}" if batch else "the run's target"
        any_items = bool(batch) or (to_learn and not is_named_as_drawn(given))
        if sign := self._sign_of_other_data(file, any_items):
            raise AcclimateError(
                f"{file.name} belongs to another run or batch: {sign}. Give a sheet drawn from "
                f"{owner if batch else self.run.folder}."
            )
        source = "its sheet" if batch else self.run / "predictions.csv"
        file.check_ids(self.ids, owner, f" Use the ids of {source}.")
        return file

    def _sign_of_other_data(self, file: LabelFile, any_items: bool) -> str | None:
        """Say what shows that the file was drawn from other data, if anything does.

        Row numbers fit any table, so such a file would pass with the labels of other rows.
        """
        labels, listed = self.labels, set(file.rows["id"]) - {""}
        samples, everything = list(map(set, labels.sheets.values())), set(self.ids)
        is_anothers = listed not in [everything, *samples] and self._was_drawn_elsewhere(file)
        if is_anothers or file.targets - {target_mark(labels.data)}:
            return "it was drawn from other data"
        strays = listed - labels.drawn - labels.picked
        extends_a_sample = any(sample <= listed for sample in samples)
        if any_items or not samples or extends_a_sample or len(strays) <= MOST_STRAYS * len(listed):
            return None
        unknown = sorted(strays - everything)
        lacking = f", and its target lacks {listing(unknown, 3)}" if unknown else ""
        return f"{len(strays)} of its {len(listed)} items were not drawn for this one{lacking}"

    def _was_drawn_elsewhere(self, file: LabelFile) -> bool:
        """Return whether the file lists just the sample of another input, and means its items.

        An id that names an item of the target means that item, wherever it was drawn. The sample of
        a small batch is all of its rows, and a user may well label as many of the target's first
        rows. Only the random order tells those two files apart.
        """
        listed = [item for item in file.rows["id"] if item]
        samples = [ids for ids in self.labels.drawn_elsewhere() if set(ids) == set(listed)]
        if self.labels.batch or not samples:
            return bool(samples)
        return _are_first_rows(self.ids) and (listed in samples or not _are_first_rows(listed))

    def _store(self, file: LabelFile, may_add: bool) -> None:
        stored, known = self.labels.given, self.labels.classes(self.run.summary().classes)
        task = load_task(self.run.model_folder("delivered")).extended(np.array(known, object))
        found = task.labels_in_file(file, may_add)
        if changed := [item for item, label in found.items() if stored.get(item, label) != label]:
            warn(f"{file.name} changes the labels that were stored for {listing(changed, 3)}.")
        self.labels.label(found, Path(file.name).name)
