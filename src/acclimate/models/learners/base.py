"""What a way to learn from labelled features must answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.data.domains import FROM_TARGET, stratified_sample
from acclimate.data.splitters import BY_ROW, FOLDS, Splitter
from acclimate.models.formats import Columns
from acclimate.models.geometry import Shift, measure_shift
from acclimate.models.heads import LEAST_PROBABILITY, Head, Mixture
from acclimate.models.tasks.base import Task
from acclimate.models.view_embedding import Families

# Both domains as arrays: all that learners and adapters work on.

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


# What a way to learn from labelled features must answer.


@dataclass(frozen=True)
class CrossFit:
    """One kind of model, fitted on the whole source and without each of its folds."""

    description: str
    data: FeatureSet
    head: Head
    folds: Sequence[np.ndarray]
    fold_heads: Sequence[Head]
    """Each never saw the positions of its fold."""
    held_out: np.ndarray
    """Their predictions, for the items at `held`."""
    note: str = ""
    """A sentence for the user, on what else was tried."""

    @classmethod
    def of(
        cls,
        description: str,
        data: FeatureSet,
        head: Head,
        folds: Sequence[np.ndarray],
        fold_heads: Sequence[Head],
    ) -> Self:
        pairs = zip(map(data.drawn, folds), fold_heads, strict=True)
        held_out = np.concatenate([data.predict(own, data.source[held]) for held, own in pairs])
        return cls(description, data, head, folds, fold_heads, held_out)

    @property
    def held(self) -> np.ndarray:
        return self.data.drawn(np.concatenate(self.folds))

    def unweighted(self) -> Self:
        """Return the same models, with `data.unweighted()` as their data."""
        if self.data.draws is None:
            return self
        drawn = self.data.drawn(np.arange(len(self.data.labels)))
        each = [np.flatnonzero(np.isin(drawn, fold)) for fold in self.folds]
        pairs = [pair for pair in zip(each, self.fold_heads, strict=True) if len(pair[0])]
        folds, heads = zip(*pairs, strict=True)
        fit = self.of(self.description, self.data.unweighted(), self.head, folds, heads)
        return replace(fit, note=self.note)

    @property
    def held_out_labels(self) -> np.ndarray:
        return np.asarray(self.data.labels[self.held])


class Learner(ABC):
    def suits(self, data: FeatureSet) -> bool:
        return True

    @abstractmethod
    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        """It may choose its own settings on the folds. It never reads the target."""


# Making held-out probabilities mean what they say.

SHARPNESS_RANGE = (0.02, 8)


def _logarithms(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(LEAST_PROBABILITY), dtype=np.float64)


def sharpened(probabilities: np.ndarray, sharpness: float, priors: np.ndarray) -> np.ndarray:
    """Log-probabilities, with the evidence beyond the class shares scaled by `sharpness`."""
    prior = _logarithms(priors)
    return np.asarray(log_softmax(prior + sharpness * (_logarithms(probabilities) - prior), 1))


def losses(logarithms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cross-entropy, allowing one mistake in N, or a flawless sample would justify certainty."""
    doubt = 1 / (len(labels) + 2)
    own = logarithms[np.arange(len(labels)), labels]
    return np.asarray(-(1 - doubt) * own - doubt * logarithms.mean(1))


def best_sharpness(
    probabilities: np.ndarray, labels: np.ndarray, priors: np.ndarray, counts: np.ndarray
) -> float:
    """`counts` are the source's items in each class."""
    # An item whose class its fold never saw would favour the head that is least sure of anything.
    if not (fair := counts[labels] >= FOLDS).any():
        return 1.0
    probabilities, labels = probabilities[fair], labels[fair]

    def loss(exponent: float) -> float:
        return float(losses(sharpened(probabilities, np.exp(exponent), priors), labels).mean())

    found = minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE), options={"xatol": 0.01})
    return float(np.exp(found.x))


def calibrated(fit: CrossFit) -> CrossFit:
    """By one temperature, which is fitted to the held-out predictions."""
    priors, counts = fit.data.source_priors, np.bincount(fit.data.labels)
    sharpness = best_sharpness(fit.held_out, fit.held_out_labels, priors, counts)
    odds = (1 - sharpness) * _logarithms(priors)
    head, *fold_heads = (
        Mixture(parts=(head,), sharpness=sharpness, log_odds=odds)
        for head in (fit.head, *fit.fold_heads)
    )
    held_out = np.exp(sharpened(fit.held_out, sharpness, priors)).astype(np.float32)
    return replace(fit, head=head, fold_heads=fold_heads, held_out=held_out)
