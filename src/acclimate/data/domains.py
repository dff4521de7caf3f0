"""Everything training may see. There is no field for the target's labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from acclimate.data.groups import Grouping
from acclimate.data.inputs import natural_order
from acclimate.data.items import Items
from acclimate.data.pool import Pool
from acclimate.data.prepare import Prepared
from acclimate.data.splitters import BY_ROW, NO_GROUP, Splitter
from acclimate.data.splitters import stratified_sample as stratified_sample
from acclimate.data.strata import as_strata
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

MAX_CLASSES = 10_000
MAX_VALIDATION = 5_000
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

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, index: np.ndarray) -> "Labelled":
        groups = None if self.groups is None else self.groups[index]
        pool = self.pool.select(index)
        return Labelled(pool, self.labels[index], self.sample_domain[index], groups)

    @property
    def group_numbers(self) -> np.ndarray:
        return np.full(len(self), NO_GROUP) if self.groups is None else self.groups

    @classmethod
    def join(cls, parts: Sequence["Labelled"]) -> "Labelled":
        has_groups = any(part.groups is not None for part in parts)
        return cls(
            Pool.join([part.pool for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.sample_domain for part in parts]),
            np.concatenate([part.group_numbers for part in parts]) if has_groups else None,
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
        return np.bincount(self.source.labels, minlength=len(self.classes)) / len(self.source)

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


def build_domains(
    classes: tuple[str, ...],
    encode: Callable[[Items], np.ndarray],
    sources: dict[int, Prepared],
    target: Prepared | None,
    validation_share: float,
    seed: int,
    target_shares: np.ndarray | None = None,
    grouping: Grouping | None = None,
) -> Domains:
    """`sources` are keyed by origin."""
    labelled = Labelled.join(
        [
            Labelled(
                part.pool,
                encode(part.items),
                np.full(len(part.ids), origin),
                grouping.numbers(part.items) if grouping and origin != FROM_TARGET else None,
            )
            for origin, part in sources.items()
        ]
    )
    present = np.isin(np.arange(len(classes)), labelled.labels)
    if empty := sorted(np.array(classes, object)[~present]):
        raise AcclimateError(f"No readable item is left in class {listing(empty)}.")
    share = min(validation_share, MAX_VALIDATION / len(labelled))
    splitter = grouping.splitter if grouping else BY_ROW
    held_out = splitter.validation(as_strata(labelled.labels), labelled.group_numbers, share, seed)
    held_out &= labelled.sample_domain != FROM_TARGET
    source, validation = labelled.select(~held_out), labelled.select(held_out)
    no_target = labelled.pool.select(np.arange(0))
    domains = Domains(classes, source, validation, no_target, target_shares, grouping=grouping)
    if not target:
        return domains
    domains = replace(domains, target=target.pool, target_groups=target.items.groups)
    return domains.with_target(training_order(target.pool))


def training_order(target: Pool) -> np.ndarray:
    """By content: files sorted into class folders would otherwise leak labels through order."""
    return np.argsort(target.keys, kind="stable")
