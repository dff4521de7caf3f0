"""A run's columns as they came: sampled when it is made, kept in it, and held against new data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.faults.dead_columns import dead_columns
from acclimate.faults.search import Columns, data_faults, described
from acclimate.geometry.changes import distance
from acclimate.modalities.raw_columns import sampled_columns, sampled_positions
from acclimate.modalities.registry import modality_of
from acclimate.models.formats import InputFormat
from acclimate.runs.column_files import Domain, load_columns, save_columns
from acclimate.runs.run import Run
from acclimate.runs.summary import DataFault
from acclimate.runtime.progress import warn
from acclimate.saved.features import Stored

FILLED_GAPS = ("(empty)", "(empty or new)")


@dataclass(frozen=True)
class Feed:
    source: Columns
    target: Columns
    faults: list[DataFault]
    """Of the target."""

    @classmethod
    def of(cls, dataset: Dataset, layout: InputFormat) -> "Feed":
        """Find the target's faults, and mark the columns that the model is to do without."""
        source = sampled_columns(dataset.sources, layout)
        target = sampled_columns([dataset.target] if dataset.target else [], layout)
        faults = data_faults(target, source)
        labels = dataset.labels[sampled_positions(len(dataset.labels), layout)]
        dead = dead_columns(source, target, labels, faults)
        useless = [fault.column for fault in dead if fault.left_out]
        # A channel cannot be left out, and nor can a table's every column.
        gone = layout.groups.keys() - layout.without_columns(useless).groups.keys()
        found = {fault.column: fault for fault in faults}
        found |= {one.column: one.changed(left_out=one.column in gone or None) for one in dead}
        source, target = ({n: side[n] for n in side if n not in gone} for side in (source, target))
        return cls(source, target, list(found.values()))

    @classmethod
    def of_run(cls, run: Run, layout: InputFormat, stored: Stored | None = None) -> "Feed":
        """Once labels have measured the model on its target, that counts as sound as it is."""
        summary, (source, target) = run.summary(), known_columns(run, layout, stored)
        is_measured = summary.measured or summary.cross_validated
        return cls(source, target, [] if is_measured else summary.data_faults)

    @classmethod
    def updated(
        cls, old: Run, layout: InputFormat, source: Items | None, target: Items | None
    ) -> "Feed":
        """That of `old`, with a new source or target in the place of its own."""
        sides: dict[Domain, Items | None] = {"source": source, "target": target}
        new = {
            side: sampled_columns([items], layout) if items else load_columns(old, side)
            for side, items in sides.items()
        }
        if source:
            faults = data_faults(new["target"], new["source"])
        elif target:
            faults = cls.of_run(old, layout, Stored.of(old)).faults_of(new["target"])
        else:
            faults = old.summary().data_faults
        return cls(new["source"], new["target"], faults)

    def __reduce__(self) -> tuple[type["Feed"], tuple[Columns, Columns, list[DataFault]]]:
        """A pickled model is passed around, so it takes none of the user's rows along."""
        return Feed, ({}, {}, self.faults)

    @property
    def left_out(self) -> list[str]:
        return [fault.column for fault in self.faults if fault.left_out]

    def faults_of(self, batch: Columns) -> list[DataFault]:
        """Return a later batch's faults. A fault of the target is one for as long as it lasts."""
        found = {fault.column: fault for fault in data_faults(batch, self.source, self.target)}
        for fault in self.faults:
            if (name := fault.column) in batch and name in self.source and name in self.target:
                cells = batch[name]
                if distance(self.target[name], cells) < distance(self.source[name], cells):
                    found.setdefault(name, fault)
        return list(found.values())

    def warn(self) -> None:
        if self.faults:
            warn(" ".join(described(self.faults)))

    def save(self, run: Run) -> None:
        save_columns(run, "source", self.source)
        save_columns(run, "target", self.target)


def _from_rows(rows: np.ndarray, layout: InputFormat) -> Columns:
    columns = modality_of(layout.kind).columns(rows, layout) if len(rows) else {}
    return {
        name: cells
        if cells.dtype.kind == "f"
        else pd.Series(cells.mask(cells.isin(FILLED_GAPS)), dtype="category")
        for name, cells in columns.items()
    }


def known_columns(run: Run, layout: InputFormat, stored: Stored | None) -> Sequence[Columns]:
    """Of its source and its target. An older run has them only as its model took them."""
    sides: tuple[Domain, ...] = ("source", "target")
    return [
        load_columns(run, side)
        or (_from_rows(getattr(stored, side).rows, layout) if stored else {})
        for side in sides
    ]
