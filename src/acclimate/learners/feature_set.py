"""Both domains as arrays: all that learners and adapters work on."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from acclimate.data.domains import FROM_TARGET, stratified_sample
from acclimate.data.splitters import BY_ROW, Splitter
from acclimate.geometry.shift import Shift, measure_shift
from acclimate.heads.base import Head
from acclimate.models.formats import Columns
from acclimate.models.view_pairs import Families
from acclimate.tasks.base import Task

ENOUGH_HELD_OUT = 3000


@dataclass(frozen=True)
class FeatureSet:
    source: np.ndarray
    """float32 (N, D)."""
    labels: np.ndarray
    sample_domain: np.ndarray
    """Which source each item came from, or FROM_TARGET."""
    target: np.ndarray
    """float32 (M, D). It may be empty."""
    task: Task
    columns: Columns | None = None
    stated_priors: np.ndarray | None = None
    seed: int = 0
    unlearnt: bool = False
    """As `Encoder.is_unlearnt`."""
    splitter: Splitter = BY_ROW
    views: Families = field(default_factory=dict)
    """Of items of both domains, if this kind of data has families of views."""
    groups: np.ndarray | None = None
    """As `Labelled.groups`."""
    class_vectors: np.ndarray | None = None
    """(classes, D), as `Encoder.vectors_of` gives them."""
    copies: np.ndarray | None = None
    """Equal for source items that are copies of one another, which are held out together."""
    weights: np.ndarray | None = None
    """As `Labelled.weights`. Only learners heed them: adapters get the `unweighted` set."""
    draws: np.ndarray | None = None
    """With weights, how often each item is in the `weighted_sample`."""

    @property
    def classes(self) -> int:
        return self.task.outputs

    @property
    def source_priors(self) -> np.ndarray:
        counts = np.bincount(self.labels, self.weights, self.classes)
        return np.asarray(counts / counts.sum())

    @property
    def measured(self) -> np.ndarray:
        """A mask of the features that are quantities, not indicators of a category or a gap."""
        return (self.columns or Columns()).measured(self.source.shape[1])

    @cached_property
    def shift(self) -> Shift:
        return measure_shift(self.unweighted().source, self.target, self.measured)

    def predict(self, head: Head, rows: np.ndarray) -> np.ndarray:
        return self.task.link(head.all_scores(rows))

    def score(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return self.task.score(predictions, labels, self.labels)

    def folds(self, whole: bool = False) -> list[np.ndarray]:
        """The positions that each holds out. Unless `whole`, one does for many ungrouped rows."""
        if self.groups is not None:
            return self.splitter.split(self.task.strata(self.labels), self.groups, self.seed)
        copies = np.arange(len(self.labels)) if self.copies is None else self.copies
        parts = self.splitter.split(self.task.strata(self.labels), copies, self.seed)
        if whole or len(parts[0]) < ENOUGH_HELD_OUT:
            return parts
        return [np.random.default_rng(self.seed).permutation(parts[0])[: 4 * ENOUGH_HELD_OUT]]

    def sampled(self, most: int) -> "FeatureSet":
        """With about `most` source items, every class and every labelled target item among them."""
        share, strata = min(1, most / len(self.labels)), self.task.strata(self.labels)
        chosen = stratified_sample(strata, share, self.seed, "sample", least=10)
        return self.with_source(np.flatnonzero(chosen | (self.sample_domain == FROM_TARGET)))

    def drawn(self, positions: np.ndarray) -> np.ndarray:
        """Return the positions, each as often as it counts in a score."""
        return positions if self.draws is None else np.repeat(positions, self.draws[positions])

    def unweighted(self) -> "FeatureSet":
        """Return the set in which the weights have become numbers of copies."""
        if self.draws is None:
            return self
        positions = self.drawn(np.arange(len(self.labels)))
        copies = positions if self.copies is None else self.copies[positions]
        return replace(self.with_source(positions), copies=copies, weights=None, draws=None)

    def with_source(self, index: np.ndarray) -> "FeatureSet":
        names = "source", "labels", "sample_domain", "groups", "copies", "weights", "draws"
        parts = {name: values for name in names if (values := getattr(self, name)) is not None}
        return replace(self, **{name: values[index] for name, values in parts.items()})

    def without(self, held: np.ndarray) -> "FeatureSet":
        """What a model may learn from, if it is to be tested on `held`."""
        groups = np.arange(len(self.labels)) if self.groups is None else self.groups
        return self.with_source(self.splitter.rest(groups, held))
