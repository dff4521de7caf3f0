"""Everything training may see. There is no field for the target's labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import entr

from acclimate.compute import numpy_generator
from acclimate.console import warn
from acclimate.data.inputs import natural_order
from acclimate.data.items import Items, Pool, Prepared, row_keys
from acclimate.data.roles import weighted_sample
from acclimate.data.splitters import BY_ROW, FOLDS, NO_GROUP, Grouping, Splitter, as_strata
from acclimate.data.splitters import stratified_sample as stratified_sample
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

# Repeated rows: copies of one item, as a join leaves them, or items that are alike by nature.
#
# Copies must be held out together, and they count as one piece of evidence. But a table with three
# yes-or-no columns has only eight possible rows, so new data repeats the source's rows too. There,
# holding out all that are alike would test the model on a task that it never meets.

SAMPLE = 2000
CONFLICTING, MANY_DRAWS = 0.2, 20

Blocks = Sequence[tuple[int, int]]
"""The start and stop of each one-hot block among a table's features."""


def _fills_its_columns(rows: np.ndarray, distinct: int, blocks: Blocks) -> bool:
    """Return whether the table holds at least half of the rows that its columns' values allow."""
    codes = [rows[:, start:stop] @ np.arange(1, 1 + stop - start) for start, stop in blocks]
    numbers = np.delete(rows, [place for block in blocks for place in range(*block)], 1)
    entropy = sum(
        entr(np.unique(values, return_counts=True)[1] / len(rows)).sum()
        for values in [*codes, *numbers.T]
    )
    return bool(np.log(2 * distinct) >= entropy)


def recur_in_new_data(source: Pool, target_keys: np.ndarray, blocks: Blocks | None) -> bool:
    """Return whether the target or the columns show that new data has the source's own rows."""
    first = np.flatnonzero(~pd.Index(source.keys).duplicated())
    is_the_source = np.array_equal(np.sort(source.keys), np.sort(target_keys))
    is_repeated = 2 * np.isin(target_keys, source.keys).sum() > len(target_keys)
    if len(first) < 2 * FOLDS or (
        len(first) < len(source) / 4 and is_repeated and not is_the_source
    ):
        return True
    return blocks is not None and _fills_its_columns(
        source.take(first[:SAMPLE]), len(first), blocks
    )


def labels_conflict(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether equal rows often differ in their label, which a join would have copied too."""
    kinds = pd.Series(labels).groupby(keys).agg(["size", "nunique"]).query("size > 1")
    return bool((kinds["nunique"] > 1).sum() > CONFLICTING * len(kinds))


def repeat_by_nature(
    source: Pool, labels: np.ndarray, target_keys: np.ndarray, blocks: Blocks | None
) -> bool:
    """Return whether equal rows are different items. `blocks` is None unless this is a table."""
    if pd.Index(source.keys).is_unique:
        return False
    if recur_in_new_data(source, target_keys, blocks):
        return True
    if len(target_keys):
        return False
    # With no target to ask, the marks of a catalogue must do: few rows, each drawn again and again.
    counts = pd.Series(source.keys).value_counts()
    if counts.mean() <= 4:
        return False
    is_drawn = bool(counts.nunique() > 1 and counts.median() >= MANY_DRAWS)
    return is_drawn or (labels.dtype.kind != "f" and labels_conflict(source.keys, labels))


def in_one_group(identities: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a mask that leaves each item in just one of the groups that have a copy of it."""
    order = numpy_generator("copies").permutation(len(groups))
    home = pd.Series(groups[order]).groupby(identities[order]).first()
    return np.asarray(home[identities].to_numpy() == groups)


def thinned(identities: np.ndarray) -> np.ndarray:
    """Return a mask that undoes the repetition which most items share.

    If the typical item is there six times, one copy in six is kept. Items that are repeated more
    than the others stay so, as that may be meant.
    """
    copies = pd.Series(identities).groupby(identities, sort=False)
    return np.asarray(copies.cumcount() % int(copies.size().median()) == 0)


# Everything training may see. There is no field for the target's labels.

MAX_CLASSES = 10_000
MAX_VALIDATION = 5_000
MOST_EXPANDED = 100_000
MANY_ACROSS_GROUPS = 0.1
"""Of the source. Fewer copies than this turn up by chance, and hardly move a score."""
FROM_TARGET = -1
"""The origin of items that the user labelled in the target domain."""


@dataclass(frozen=True)
class Labelled:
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

    def select(self, index: np.ndarray) -> "Labelled":
        groups = None if self.groups is None else self.groups[index]
        weights = None if self.weights is None else self.weights[index]
        pool = self.pool.select(index)
        return Labelled(pool, self.labels[index], self.sample_domain[index], groups, weights)

    def unweighted(self) -> "Labelled":
        """Return a sample in which the weights have become numbers of copies."""
        if self.weights is None or not len(self):
            return self
        return replace(self.select(weighted_sample(self.weights, self.labels)), weights=None)

    @property
    def group_numbers(self) -> np.ndarray:
        return np.full(len(self), NO_GROUP) if self.groups is None else self.groups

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
        inputs = len(np.setdiff1d(self.source.sample_domain, [FROM_TARGET]))
        return bool(
            self.grouping and (self.grouping.is_stated or len(self.grouping.names) == inputs)
        )

    def with_target(self, index: np.ndarray) -> "Domains":
        groups = None if self.target_groups is None else self.target_groups[index]
        return replace(self, target=self.target.select(index), target_groups=groups)

    @property
    def source_priors(self) -> np.ndarray:
        counts = np.bincount(self.source.labels, self.source.weights, len(self.classes))
        return np.asarray(counts / counts.sum())

    @property
    def expected_priors(self) -> np.ndarray:
        known = (self.target_shares, self.estimated_priors, self.source_priors)
        return next(shares for shares in known if shares is not None)


def find_classes(sources: Sequence[Items]) -> tuple[str, ...]:
    names = {name for items in sources for name in pd.unique(items.known_labels)}
    where = sources[0].name
    if len(names) < 2:
        raise AcclimateError(
            f"There is only one class, {listing(names)}, in {where}; two are needed."
        )
    if len(names) > MAX_CLASSES:
        raise AcclimateError(
            f"There are {len(names):,} classes in {where}, over the limit of {MAX_CLASSES:,}. "
            "Check that the labels are classes, not measurements or identifiers."
        )
    return tuple(sorted(names, key=natural_order))


def class_numbers(names: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """-1 for a name that is not among the classes."""
    return np.asarray(pd.Index(classes, dtype=object).get_indexer(names), np.int64)


def _identities(source: Labelled, *more: np.ndarray) -> np.ndarray:
    return row_keys(pd.DataFrame(dict(enumerate([source.pool.keys, source.labels, *more]))))


def _without_copies(source: Labelled) -> Labelled:
    """Leave out copies that would cross from a held-out group, and those that a join has added."""
    if pd.Index(source.pool.keys).is_unique:
        return source
    kept = source
    if source.groups is not None:
        is_taught = source.sample_domain == FROM_TARGET
        is_home = in_one_group(_identities(source, is_taught), source.groups)
        kept = source.select(is_home) if np.mean(~is_home) > MANY_ACROSS_GROUPS else source
    if not labels_conflict(kept.pool.keys, kept.labels):
        weights = () if kept.weights is None else (kept.weights,)
        kept = kept.select(
            thinned(_identities(kept, kept.sample_domain, kept.group_numbers, *weights))
        )
    if len(kept) < len(source):
        warn(
            "Many items of the source are there several times, as they are after a join. Copies "
            f"add no evidence, so acclimate learns from {len(kept):,} of the {len(source):,}."
        )
    return kept


def _with_counts_as_rows(
    source: Labelled, unit: float, target_keys: np.ndarray, blocks: Blocks | None
) -> Labelled:
    """Expand a table of counts, in which a row stands for all the items that have its values."""
    assert source.weights is not None
    counts = source.weights * unit
    if (
        not np.allclose(counts, counts.round())
        or not pd.Index(_identities(source, source.group_numbers)).is_unique
    ):
        return source
    counts = np.ceil(counts.round() * min(1, MOST_EXPANDED / counts.sum())).astype(int)
    rows = replace(source.select(np.repeat(np.arange(len(source)), counts)), weights=None)
    return rows if recur_in_new_data(rows.pool, target_keys, blocks) else source


def build_domains(
    classes: tuple[str, ...],
    encode: Callable[[Items], np.ndarray],
    sources: dict[int, Prepared],
    target: Prepared | None,
    validation_share: float,
    seed: int,
    target_shares: np.ndarray | None = None,
    grouping: Grouping | None = None,
    blocks: Blocks | None = None,
) -> Domains:
    """`sources` are keyed by origin. `blocks` are a table's one-hot blocks."""
    stated = [part.items.weights for part in sources.values() if part.items.weights is not None]
    unit = np.concatenate(stated).mean() if stated and np.ptp(np.concatenate(stated)) else None
    labelled = Labelled.join(
        [
            Labelled(
                part.pool,
                encode(part.items),
                np.full(len(part.ids), origin),
                grouping.numbers(part.items) if grouping and origin != FROM_TARGET else None,
                part.items.weights / unit if unit and part.items.weights is not None else None,
            )
            for origin, part in sources.items()
        ]
    )
    present = np.isin(np.arange(len(classes)), labelled.labels)
    if empty := sorted(np.array(classes, object)[~present]):
        raise AcclimateError(f"No readable item is left in class {listing(empty)}.")
    no_target = labelled.pool.select(np.arange(0))
    target_keys = (target.pool if target else no_target).keys
    labelled = _with_counts_as_rows(labelled, unit, target_keys, blocks) if unit else labelled
    is_natural = repeat_by_nature(labelled.pool, labelled.labels, target_keys, blocks)
    labelled = labelled if is_natural else _without_copies(labelled)
    together = np.arange(len(labelled)) if is_natural else labelled.pool.keys
    together = labelled.group_numbers if grouping else together
    share = min(validation_share, MAX_VALIDATION / len(labelled))
    splitter = grouping.splitter if grouping else BY_ROW
    held_out = splitter.validation(as_strata(labelled.labels), together, share, seed)
    held_out &= labelled.sample_domain != FROM_TARGET
    source, validation = labelled.select(~held_out), labelled.select(held_out)
    domains = Domains(classes, source, validation, no_target, target_shares, grouping=grouping)
    domains = replace(domains, repeats_by_nature=is_natural)
    if not target:
        return domains
    domains = replace(domains, target=target.pool, target_groups=target.items.groups)
    return domains.with_target(training_order(target.pool))


def training_order(target: Pool) -> np.ndarray:
    """By content: files sorted into class folders would otherwise leak labels through order."""
    return np.argsort(target.keys, kind="stable")
