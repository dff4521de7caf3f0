"""A run's columns as they came: sampled when it is made, kept in it, and held against new data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.faults.search import Columns, data_faults, described
from acclimate.modalities.raw_columns import sampled_columns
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
        source = sampled_columns(dataset.sources, layout)
        target = sampled_columns([dataset.target] if dataset.target else [], layout)
        return cls(source, target, data_faults(target, source))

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
            faults = data_faults(new["target"], *known_columns(old, layout, Stored.of(old)))
        else:
            faults = old.summary().data_faults
        return cls(new["source"], new["target"], faults)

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
