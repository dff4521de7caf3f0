"""Everything training may see. There is no field for the target's labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from acclimate.data.inputs import natural_order
from acclimate.data.items import Items
from acclimate.data.pool import Pool
from acclimate.data.prepare import Prepared
from acclimate.data.splitters import BY_ROW, Splitter
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.runtime.seeding import numpy_generator

MAX_CLASSES = 10_000
MAX_VALIDATION = 5_000
FROM_TARGET = -1
"""The origin of items that the user labelled in the target domain."""


@dataclass(frozen=True)
class Labelled:
    pool: Pool
    labels: np.ndarray
    """Positions in `Domains.classes`."""
    sample_domain: np.ndarray
    """Which source each item came from, or FROM_TARGET."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, index: np.ndarray) -> "Labelled":
        return Labelled(self.pool.select(index), self.labels[index], self.sample_domain[index])

    @classmethod
    def join(cls, parts: Sequence["Labelled"]) -> "Labelled":
        return cls(
            Pool.join([part.pool for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.sample_domain for part in parts]),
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
    splitter: Splitter = BY_ROW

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


def stratified_sample(
    labels: np.ndarray, share: float, *seed: object, least: int = 0
) -> np.ndarray:
    """A mask that picks `share` of each class, rounded down, but `least` if there are that many."""
    order = numpy_generator(*seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    place_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    chosen = np.zeros(len(labels), bool)
    chosen[order] = place_in_class < np.repeat(
        np.maximum((counts * share + 1e-9) // 1, least), counts
    )
    return chosen


def build_domains(
    classes: tuple[str, ...],
    sources: dict[int, Prepared],
    target: Prepared | None,
    validation_share: float,
    seed: int,
    target_shares: np.ndarray | None = None,
) -> Domains:
    """`sources` are keyed by origin."""
    labelled = Labelled.join(
        [
            Labelled(
                part.pool,
                class_numbers(part.items.known_labels, classes),
                np.full(len(part.ids), origin),
            )
            for origin, part in sources.items()
        ]
    )
    if empty := sorted(set(classes) - {classes[number] for number in np.unique(labelled.labels)}):
        raise AcclimateError(f"No readable item is left in class {listing(empty)}.")
    share = min(validation_share, MAX_VALIDATION / len(labelled))
    held_out = stratified_sample(labelled.labels, share, seed, "validation")
    held_out &= labelled.sample_domain != FROM_TARGET
    unlabelled = labelled.pool.select(np.arange(0))
    if target:
        unlabelled = target.pool.select(training_order(target.pool))
    return Domains(
        classes, labelled.select(~held_out), labelled.select(held_out), unlabelled, target_shares
    )


def training_order(target: Pool) -> np.ndarray:
    """By content: files sorted into class folders would otherwise leak labels through order."""
    return np.argsort(target.keys, kind="stable")
