"""A run's "feed": samples of its raw input columns, and the data faults that they reveal.

The samples are kept in RUN/source_columns.arrow and RUN/target_columns.arrow, unless the data has
no columns. This module also watches for faults while predicting, and withdraws the claims that a
fault makes unreliable. The search itself is in `data.faults`.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from acclimate.console import warn, warning_only_if
from acclimate.data.changes import distance
from acclimate.data.dataset import Dataset
from acclimate.data.faults import Columns, DataFault, data_faults, described, with_dead_columns
from acclimate.data.items import Items
from acclimate.files import FORMAT_VERSION, check_version
from acclimate.modalities.reading import modality_of, sampled_columns, sampled_positions
from acclimate.models.formats import InputFormat
from acclimate.models.model import Model
from acclimate.store.features import StoredFeatures
from acclimate.store.run import Run
from acclimate.store.summary import Estimate, Role, Summary, Word
from acclimate.store.target import read_arrow, write_arrow

Domain = Literal["source", "target"]
FILLED_GAPS = ("(empty)", "(empty or new)")
FEWEST_ITEMS = 30
"""In a smaller batch, only a gross shift or fault shows."""
MOST_ITEMS = 500
"""At most this many items of a batch that is being predicted are searched for faults."""
STANDARD_ERRORS, MOST_GROWTH = 4.5, 2
"""How far a batch's means, and by what factor its spreads, may differ from a sound batch's."""
CHECKS_UNRELIABLE = (
    "The target seems to have a data fault, so the checks that work without labels cannot be "
    "trusted. Fix the input data, or measure the model by labelling some target items (an audit)."
)


def save_columns(run: Run, domain: Domain, columns: Columns) -> None:
    if columns:
        table = pa.table(dict(columns), metadata={"format_version": str(FORMAT_VERSION)})
        write_arrow(run / f"{domain}_columns.arrow", table)


def load_columns(run: Run, domain: Domain) -> Columns:
    """Return the sample of a domain's columns, which is empty if the run kept none."""
    if not (path := run / f"{domain}_columns.arrow").exists():
        return {}
    table, version = read_arrow(path, b"format_version")
    check_version(version, path)
    return dict(table.to_pandas().items())


def known_columns(run: Run, layout: InputFormat, stored: StoredFeatures | None) -> list[Columns]:
    """Return the source's and the target's columns. Any not kept are read from the stored rows."""
    known = [load_columns(run, "source"), load_columns(run, "target")]
    for place, side in enumerate((stored.source, stored.target) if stored else ()):
        if not known[place] and len(side.rows):
            columns = modality_of(layout.kind).named_columns.from_rows(side.rows, layout)
            for name, cells in columns.items():
                if cells.dtype.kind != "f":
                    columns[name] = cells.mask(cells.isin(FILLED_GAPS)).astype("category")
            known[place] = columns
    return known


@dataclass(frozen=True)
class Feed:
    """The columns that a run knows, against which later data is searched for faults."""

    source: Columns
    target: Columns
    faults: list[DataFault]
    """The target's faults."""

    @classmethod
    def of(cls, dataset: Dataset, layout: InputFormat) -> "Feed":
        """Find the target's faults, and mark the columns that the model must not use."""
        source = sampled_columns(dataset.sources, layout)
        target = sampled_columns([dataset.target] if dataset.target else [], layout)
        labels = dataset.labels[sampled_positions(len(dataset.labels), layout)]
        faults = with_dead_columns(source, target, labels)
        useless = [fault.column for fault in faults if fault.left_out]
        # A channel cannot be left out, and nor can a table's every column.
        gone = layout.groups.keys() - layout.without_columns(useless).groups.keys()
        faults = [one.model_copy(update={"left_out": one.column in gone or None}) for one in faults]
        source, target = ({n: side[n] for n in side if n not in gone} for side in (source, target))
        return cls(source, target, faults)

    @classmethod
    def of_run(cls, run: Run, layout: InputFormat, stored: StoredFeatures | None = None) -> "Feed":
        """Load a run's feed, without the target's faults if labels have measured the model."""
        summary, (source, target) = run.summary(), known_columns(run, layout, stored)
        is_measured = summary.measured or summary.cross_validated
        return cls(source, target, [] if is_measured else summary.data_faults)

    @classmethod
    def updated(
        cls, old: Run, layout: InputFormat, source: Items | None, target: Items | None
    ) -> "Feed":
        """Return the feed of `old`, with a new source or target in the place of its own."""
        before = sampled_columns([source], layout) if source else load_columns(old, "source")
        after = sampled_columns([target], layout) if target else load_columns(old, "target")
        faults = old.summary().data_faults
        if source:
            faults = data_faults(after, before)
        elif target:
            faults = cls.of_run(old, layout, StoredFeatures.of(old)).faults_of(after)
        return cls(before, after, faults)

    @property
    def left_out(self) -> list[str]:
        return [fault.column for fault in self.faults if fault.left_out]

    def faults_of(self, batch: Columns) -> list[DataFault]:
        """Return a later batch's faults. These include the target's, if the batch shares them."""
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


# Noticing data faults while predicting


class _Moments:
    """A summary of a batch's features. Every kind of fault changes some part of it."""

    def __init__(self, features: np.ndarray, measured: np.ndarray) -> None:
        rows = features[:: 1 + len(features) // MOST_ITEMS].astype(np.float64)
        self.count, self.mean, self.spread = len(rows), rows.mean(0), rows.std(0)
        some = np.flatnonzero(measured)[:100]  # The cost grows with the square of their number.
        # By signs, since a few large values would swing Pearson's correlations.
        signs = np.sign(rows[:, some] - self.mean[some])
        self.correlations = signs.T @ signs / len(rows)
        # Only a quantity that seldom repeats one value has a steady spread.
        self.is_dense = measured & (np.mean(rows == np.median(rows, 0), 0) < 0.5)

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
    """Searches the batches that are predicted for faults.

    The search takes many times as long as predicting a small batch does. So it runs only for a
    batch that is unlike the recent ones in which it found no fault.
    """

    feed: Feed
    _sound: deque[_Moments] = field(default_factory=lambda: deque(maxlen=8))
    """The last few batches that had no fault."""

    def check(self, items: Items, features: np.ndarray, model: Model) -> None:
        """Warn of the batch's faults. `features` are the model's, for some of its items."""
        if len(items) < FEWEST_ITEMS or not self.feed.source:
            return
        columns, width = model.encoder.columns, features.shape[1]
        moments = _Moments(features, columns.measured(width) if columns else np.ones(width, bool))
        if any(sound.covers(moments) for sound in tuple(self._sound)):
            return
        with warning_only_if(lambda _: False):  # Predicting has read the same cells.
            faults = self.feed.faults_of(sampled_columns([items], model.layout, MOST_ITEMS))
        if faults:
            warn(" ".join(described(faults)))
        else:
            self._sound.appendleft(moments)


# What may still be claimed, without labels, about a target with a data fault


def doubted_word(word: Word, faults: Sequence[DataFault]) -> Word:
    """Turn the verdict "helped" into "unsure" if there are faults."""
    return "unsure" if faults and word == "helped" else word


def doubted_estimate(
    estimate: Estimate, faults: Sequence[DataFault], label_range: float, is_users: bool = False
) -> Estimate:
    """Widen the interval to allow for any harm, if the model reads a faulty column.

    The estimate is then only the middle of that interval. A column that acclimate left out cannot
    harm its model, but it can harm the user's.
    """
    low, high = estimate.interval
    if not any(is_users or not fault.left_out for fault in faults):
        return estimate
    if np.isnan(estimate.error):
        return Estimate(accuracy=high / 2, interval=(0, high))
    high = max(high, label_range)
    return Estimate(error=(low + high) / 2, interval=(low, high))


def with_faults(summary: Summary, faults: list[DataFault]) -> Summary:
    """Return the summary with its target's faults, and with no claim that they undermine."""
    summary = summary.changed(data_faults=faults)
    label_range = np.ptp(list((summary.source_labels or {"": 0}).values()))

    def doubted(estimates: dict[Role, Estimate]) -> dict[Role, Estimate]:
        users = "baseline" if summary.own_estimator else None
        return {
            role: doubted_estimate(one, faults, label_range, role == users)
            for role, one in estimates.items()
        }

    estimates, word = doubted(summary.estimates), doubted_word(summary.verdict, faults)
    if summary.cross_validated or (estimates == summary.estimates and word == summary.verdict):
        return summary
    if groups := summary.groups:
        each = [group.changed(estimates=doubted(group.estimates)) for group in groups.target]
        groups = groups.changed(target=each)
    summary = summary.changed(verdict=word, reasons=[CHECKS_UNRELIABLE], estimates=estimates)
    return summary.changed(groups=groups, **estimates[summary.runnable].stated)
