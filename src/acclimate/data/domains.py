"""Everything that training may see. There is no field for the target's labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import entr

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.items import Items, Pool, row_keys
from acclimate.data.labels import natural_order
from acclimate.data.roles import weighted_sample
from acclimate.data.splitters import BY_ROW, FOLDS, NO_GROUP, Grouping, Splitter, stratified_sample
from acclimate.data.tables import ROWS_SAMPLED, listing
from acclimate.errors import AcclimateError

MAX_CLASSES = 10_000
FROM_TARGET = -1
"""The origin of items that the user labelled in the target domain."""


@dataclass(frozen=True)
class Labelled:
    """Rows with their labels."""

    pool: Pool
    labels: np.ndarray
    """Positions in `Domains.classes`, or float64 numbers if there are no classes."""
    sample_domain: np.ndarray
    """Which source each item came from, or FROM_TARGET."""
    groups: np.ndarray | None = None
    """Positions in `Grouping.names`, or NO_GROUP."""
    weights: np.ndarray | None = None
    """Positive, with a mean of about 1. None if all items count the same."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def group_numbers(self) -> np.ndarray:
        return np.full(len(self), NO_GROUP) if self.groups is None else self.groups

    def select(self, index: np.ndarray) -> "Labelled":
        """Return the rows at these positions, or under this mask."""
        groups = None if self.groups is None else self.groups[index]
        weights = None if self.weights is None else self.weights[index]
        pool = self.pool.select(index)
        return Labelled(pool, self.labels[index], self.sample_domain[index], groups, weights)

    def sampled(self, most: int, seed: int) -> "Labelled":
        """Return about `most` rows, with some of every class and all those from the target."""
        chosen = stratified_sample(self.labels, min(1, most / len(self)), seed, "sample", least=5)
        return self.select(chosen | (self.sample_domain == FROM_TARGET))

    def unweighted(self) -> "Labelled":
        """Return a sample without weights, in which heavier rows occur more often instead."""
        if self.weights is None or not len(self):
            return self
        return replace(self.select(weighted_sample(self.weights, self.labels)), weights=None)

    @classmethod
    def none_like(cls, pool: Pool) -> "Labelled":
        """Return no rows, in the format of `pool`."""
        return cls(pool.select(nothing := np.arange(0)), nothing, nothing)

    @classmethod
    def join(cls, parts: Sequence["Labelled"]) -> "Labelled":
        has_groups = any(part.groups is not None for part in parts)
        weights = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
        return cls(
            Pool.join([part.pool for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.sample_domain for part in parts]),
            np.concatenate([part.group_numbers for part in parts]) if has_groups else None,
            np.concatenate(weights) if any(part.weights is not None for part in parts) else None,
        )


@dataclass(frozen=True)
class Domains:
    """The labelled source, its held-out part, and the unlabelled target."""

    classes: tuple[str, ...]
    source: Labelled
    validation: Labelled
    target: Pool
    target_shares: np.ndarray | None = None
    """Class shares that the user stated."""
    estimated_priors: np.ndarray | None = None
    """The target's class shares as far as the evidence supports them."""
    grouping: Grouping | None = None
    target_groups: np.ndarray | None = None
    """The name of each target item's group."""
    repeats_by_nature: bool = False
    """Whether equal rows of the source are different items, and not copies of one."""

    @property
    def splitter(self) -> Splitter:
        return self.grouping.splitter if self.grouping else BY_ROW

    @property
    def has_sites(self) -> bool:
        """Whether each of the source's groups is a domain. Recordings within one input are not."""
        grouping, inputs = self.grouping, np.setdiff1d(self.source.sample_domain, [FROM_TARGET])
        return grouping is not None and (grouping.is_stated or len(grouping.names) == len(inputs))

    @property
    def source_priors(self) -> np.ndarray:
        return class_priors(self.source.labels, len(self.classes), self.source.weights)

    @property
    def expected_priors(self) -> np.ndarray:
        """The target's class priors: as stated, or else as estimated, or else the source's."""
        known = (self.target_shares, self.estimated_priors, self.source_priors)
        return next(shares for shares in known if shares is not None)

    def with_target(self, index: np.ndarray) -> "Domains":
        """Return the same domains with only these items of the target."""
        groups = None if self.target_groups is None else self.target_groups[index]
        return replace(self, target=self.target.select(index), target_groups=groups)


def find_classes(sources: Sequence[Items]) -> tuple[str, ...]:
    """Return the classes of the labelled inputs in order, if there are enough and not too many."""
    names = {name for items in sources for name in pd.unique(items.known_labels)}
    where = sources[0].name
    if len(names) < 2:
        raise AcclimateError(
            f"There is only one class, {listing(names)}, in {where}. At least two are needed."
        )
    if len(names) > MAX_CLASSES:
        raise AcclimateError(
            f"There are {len(names):,} classes in {where}, over the limit of {MAX_CLASSES:,}. "
            "Check that the labels are classes, not measurements or identifiers."
        )
    return tuple(sorted(names, key=natural_order))


def class_priors(labels: np.ndarray, classes: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Return each class's share of the labels. Without any, as with no source, they are equal."""
    counts = np.bincount(labels, weights, classes) if len(labels) else np.ones(classes)
    return np.asarray(counts / counts.sum())


def class_numbers(names: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the position of each name among the classes, or -1."""
    return np.asarray(pd.Index(classes, dtype=object).get_indexer(names), np.int64)


def training_order(target: Pool) -> np.ndarray:
    """Order the target by content. Files sorted into class folders would leak labels otherwise."""
    return np.argsort(target.keys, kind="stable")


# Repeated rows
#
# Copies of one item, such as a database join makes, must be held out together, and they count as
# one piece of evidence. But a table with three yes-or-no columns has only eight possible rows, so
# new data repeats the source's rows too. Such rows "repeat by nature". Holding out all equal rows
# together would then test the model on unseen rows, which it never meets in use.

MOST_EXPANDED = 100_000
"""A table of counts is expanded into about this many rows at most."""

Blocks = Sequence[tuple[int, int]]
"""The start and stop of each one-hot block among a table's features."""


def _recur_in_new_data(source: Pool, target_keys: np.ndarray, blocks: Blocks | None) -> bool:
    """Return whether the target or the columns show that new data has the source's own rows."""
    first = np.flatnonzero(~pd.Index(source.keys).duplicated())
    is_the_source = np.array_equal(np.sort(source.keys), np.sort(target_keys))
    is_repeated = 2 * np.isin(target_keys, source.keys).sum() > len(target_keys)
    has_few_rows = len(first) < len(source) / 4
    if len(first) < 2 * FOLDS or (has_few_rows and is_repeated and not is_the_source):
        return True
    if blocks is None:
        return False
    # They do if the table holds at least half of the rows that its columns' values allow.
    rows = source.take(first[:ROWS_SAMPLED])
    codes = [rows[:, start:stop] @ np.arange(1, 1 + stop - start) for start, stop in blocks]
    numbers = np.delete(rows, [place for block in blocks for place in range(*block)], 1)
    counts = (np.unique(values, return_counts=True)[1] for values in [*codes, *numbers.T])
    return bool(np.log(2 * len(first)) >= sum(entr(one / len(rows)).sum() for one in counts))


CONFLICTING_SHARE = 0.2
"""If more than this share of the repeated rows differ in their label, no join made them."""
MANY_DRAWS = 20
"""Rows that typically occur this often, in varying numbers, were drawn from few possible ones."""
COPIED_ACROSS_GROUPS = 0.1
"""Copies of a smaller share of the source can occur by chance, and hardly change a score."""


def _labels_conflict(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether over a fifth of the repeated rows have several labels.

    Such rows were not made by a join, which would have copied the label too.
    """
    kinds = pd.Series(labels).groupby(keys).agg(["size", "nunique"]).query("size > 1")
    return bool((kinds["nunique"] > 1).sum() > CONFLICTING_SHARE * len(kinds))


def repeat_by_nature(
    source: Pool, labels: np.ndarray, target_keys: np.ndarray, blocks: Blocks | None
) -> bool:
    """Return whether equal rows are different items. `blocks` is None unless this is a table."""
    if pd.Index(source.keys).is_unique:
        return False
    if _recur_in_new_data(source, target_keys, blocks):
        return True
    # With no target, look for signs of a catalogue: a few rows that each occur dozens of times.
    counts = pd.Series(source.keys).value_counts()
    if len(target_keys) or counts.mean() <= 4:
        return False
    is_drawn = bool(counts.nunique() > 1 and counts.median() >= MANY_DRAWS)
    return is_drawn or (labels.dtype.kind != "f" and _labels_conflict(source.keys, labels))


def _identities(source: Labelled, *more: np.ndarray) -> np.ndarray:
    """Return a hash of each item's row, its label, and its values in `more`."""
    return row_keys(pd.DataFrame(dict(enumerate([source.pool.keys, source.labels, *more]))))


def without_copies(source: Labelled) -> Labelled:
    """Leave out copies that would cross from a held-out group, and those that a join has added."""
    if pd.Index(source.pool.keys).is_unique:
        return source
    kept = source
    if source.groups is not None:
        # Each item stays in just one of the groups that have a copy of it.
        identities = _identities(source, source.sample_domain == FROM_TARGET)
        order = numpy_generator("copies").permutation(len(source))
        home = pd.Series(source.groups[order]).groupby(identities[order]).first()
        is_home = home[identities].to_numpy() == source.groups
        kept = source.select(is_home) if np.mean(~is_home) > COPIED_ACROSS_GROUPS else source
    if not _labels_conflict(kept.pool.keys, kept.labels):
        # If the typical item is there six times, one copy in six is kept. Items that are repeated
        # more than the others stay so, as that may be meant.
        weights = () if kept.weights is None else (kept.weights,)
        identities = _identities(kept, kept.sample_domain, kept.group_numbers, *weights)
        copies = pd.Series(identities).groupby(identities, sort=False)
        kept = kept.select(np.asarray(copies.cumcount() % int(copies.size().median()) == 0))
    if len(kept) < len(source):
        warn(
            "The source has many duplicate items, as happens after a join. Duplicates add no "
            f"information, so acclimate learns from {len(kept):,} of the {len(source):,} items."
        )
    return kept


def with_counts_as_rows(
    source: Labelled, counts: np.ndarray, target_keys: np.ndarray, blocks: Blocks | None
) -> Labelled:
    """Expand a table of counts, in which a row stands for all the items that have its values.

    `counts` are the weights as the user gave them. Any other table is returned as it is.
    """
    is_distinct = pd.Index(_identities(source, source.group_numbers)).is_unique
    if not (is_distinct and np.allclose(counts, counts.round())):
        return source
    counts = np.ceil(counts.round() * min(1, MOST_EXPANDED / counts.sum())).astype(int)
    rows = replace(source.select(np.repeat(np.arange(len(source)), counts)), weights=None)
    return rows if _recur_in_new_data(rows.pool, target_keys, blocks) else source
