"""A run's columns as they came: sampled when it is made, kept in it, and held against new data."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from acclimate.console import warn, warning_only_if
from acclimate.data.changes import distance
from acclimate.data.dataset import Dataset
from acclimate.data.faults import SearchColumns, data_faults, described
from acclimate.data.items import Items
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, atomic_path, check_version
from acclimate.modalities.reading import modality_of, sampled_columns, sampled_positions
from acclimate.models.formats import Columns as formats_Columns
from acclimate.models.formats import InputFormat
from acclimate.models.model import Model
from acclimate.pipeline.dead_columns import dead_columns
from acclimate.store.features import Stored
from acclimate.store.run import Run
from acclimate.store.summary import DataFault

# RUN/DOMAIN_columns.arrow: a sample of a domain's columns as they came.
#
# Later batches are compared with it. Runs whose data has no columns, and older runs, have none.

Domain = Literal["source", "target"]


def save_columns(run: Run, domain: Domain, columns: Mapping[str, pd.Series]) -> None:
    if not columns:
        return
    arrays = {name: pa.array(cells) for name, cells in columns.items()}
    table = pa.table(arrays, metadata={"format_version": str(FORMAT_VERSION)})
    with atomic_path(run / f"{domain}_columns.arrow") as scratch:
        feather.write_feather(table, str(scratch))


def load_columns(run: Run, domain: Domain) -> dict[str, pd.Series]:
    """Empty if the run kept none."""
    if not (path := run / f"{domain}_columns.arrow").exists():
        return {}
    try:
        table = feather.read_table(str(path), memory_map=False)
        table.validate(full=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AcclimateError(f"{path} is damaged. Restore it from a copy of the run.") from error
    check_version(version, path)
    return dict(table.to_pandas().items())


# A run's columns as they came: sampled when it is made, kept in it, and held against new data.

FILLED_GAPS = ("(empty)", "(empty or new)")


@dataclass(frozen=True)
class Feed:
    source: SearchColumns
    target: SearchColumns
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

    def __reduce__(
        self,
    ) -> tuple[type["Feed"], tuple[SearchColumns, SearchColumns, list[DataFault]]]:
        """A pickled model is passed around, so it takes none of the user's rows along."""
        return Feed, ({}, {}, self.faults)

    @property
    def left_out(self) -> list[str]:
        return [fault.column for fault in self.faults if fault.left_out]

    def faults_of(self, batch: SearchColumns) -> list[DataFault]:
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


def _from_rows(rows: np.ndarray, layout: InputFormat) -> SearchColumns:
    columns = modality_of(layout.kind).columns(rows, layout) if len(rows) else {}
    return {
        name: cells
        if cells.dtype.kind == "f"
        else pd.Series(cells.mask(cells.isin(FILLED_GAPS)), dtype="category")
        for name, cells in columns.items()
    }


def known_columns(run: Run, layout: InputFormat, stored: Stored | None) -> Sequence[SearchColumns]:
    """Of its source and its target. An older run has them only as its model took them."""
    sides: tuple[Domain, ...] = ("source", "target")
    return [
        load_columns(run, side)
        or (_from_rows(getattr(stored, side).rows, layout) if stored else {})
        for side in sides
    ]


# Noticing a broken feed while predicting.
#
# The search for faults takes many times as long as predicting a small batch does. So it runs only
# for a batch that is unlike those which it has lately found sound.

FEWEST_ITEMS, MOST_ITEMS = 30, 500
MOST_CORRELATED, REMEMBERED = 100, 8
STANDARD_ERRORS, MOST_GROWTH = 4.5, 2


@dataclass(frozen=True)
class _Moments:
    """Of a batch's features. Every kind of fault changes some of them."""

    count: int
    mean: np.ndarray
    spread: np.ndarray
    correlations: np.ndarray
    is_dense: np.ndarray
    """A mask of the quantities that seldom repeat one value. Only their spread is steady."""

    @classmethod
    def of(cls, features: np.ndarray, measured: np.ndarray) -> "_Moments":
        rows = features[:: 1 + len(features) // MOST_ITEMS].astype(np.float64)
        mean, spread = rows.mean(0), rows.std(0)
        some = np.flatnonzero(measured)[:MOST_CORRELATED]
        signs = np.sign(rows[:, some] - mean[some])  # A few large values would swing Pearson's.
        is_dense = measured & (np.mean(rows == np.median(rows, 0), 0) < 0.5)
        return cls(len(rows), mean, spread, signs.T @ signs / len(rows), is_dense)

    def covers(self, batch: "_Moments") -> bool:
        """Return whether `batch` differs only by chance, and is not much larger than this one."""
        chance = STANDARD_ERRORS * np.sqrt(1 / self.count + 1 / batch.count)
        spread = np.sqrt((np.square(self.spread) + np.square(batch.spread)) / 2)
        narrow, wide = np.sort([self.spread, batch.spread], 0)[:, self.is_dense]
        return bool(
            2 * self.count >= batch.count
            and (np.abs(batch.mean - self.mean) <= chance * spread).all()
            and (np.abs(batch.correlations - self.correlations) <= chance).all()
            and (wide <= MOST_GROWTH * narrow).all()
        )


@dataclass(frozen=True)
class FeedWatch:
    feed: Feed
    _sound: deque[_Moments] = field(default_factory=lambda: deque(maxlen=REMEMBERED))

    def check(self, items: Items, features: np.ndarray, model: Model) -> None:
        """Warn of the batch's faults. `features` are the model's, for some of its items."""
        if len(items) < FEWEST_ITEMS or not self.feed.source:
            return
        moments = _Moments.of(
            features, (model.encoder.columns or formats_Columns()).measured(features.shape[1])
        )
        if any(sound.covers(moments) for sound in tuple(self._sound)):
            return
        with warning_only_if(lambda _: False):  # Predicting has read the same cells.
            faults = self.feed.faults_of(sampled_columns([items], model.layout, MOST_ITEMS))
        if faults:
            warn(" ".join(described(faults)))
        else:
            self._sound.appendleft(moments)
