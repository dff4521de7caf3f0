"""What learners work on and return: both domains as arrays, and a cross-validated model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.data.domains import FROM_TARGET, class_priors
from acclimate.data.splitters import BY_ROW, FOLDS, Splitter, as_strata, stratified_sample
from acclimate.models.feature_space import FEWEST, SAMPLE_ITEMS, Shift, measure_shift
from acclimate.models.formats import Columns
from acclimate.models.heads import LEAST_PROBABILITY, Head, Mixture
from acclimate.models.tasks.base import Task
from acclimate.models.view_embedding import Families

SHARPNESS_RANGE = (0.02, 8)

Folds = Sequence[np.ndarray]
"""The positions that each fold holds out."""


@dataclass(frozen=True)
class FeatureSet:
    """All that learners and adapters see. It has no field for the target's labels."""

    source: np.ndarray
    """float32 (N, D)."""
    labels: np.ndarray
    sample_domain: np.ndarray
    """Which source each item came from, or FROM_TARGET."""
    target: np.ndarray
    """float32 (M, D). It may be empty."""
    task: Task
    columns: Columns | None = None
    """How the features divide into a table's columns, if they are those."""
    seed: int = 0
    unlearnt: bool = False
    """Whether the features are generic statistics, not learned ones, so that many are noise."""
    splitter: Splitter = BY_ROW
    views: Families = field(default_factory=dict)
    """Features of augmented items of both domains, if this kind of data has views."""
    groups: np.ndarray | None = None
    """Each source item's site or period, if the splitter holds those out whole."""
    class_vectors: np.ndarray | None = None
    """(classes, D): the features of each class's name, if the encoder reads words."""
    copies: np.ndarray | None = None
    """Equal for source items that are copies of one another, which are held out together."""
    weights: np.ndarray | None = None
    """The user's sample weights. Only learners use them: adapters get the `unweighted` set."""
    draws: np.ndarray | None = None
    """With weights, how often each item is in a sample that is drawn in proportion to them."""

    @property
    def classes(self) -> int:
        return self.task.outputs

    @property
    def source_priors(self) -> np.ndarray:
        return class_priors(self.labels, self.classes, self.weights)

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
        """Return the positions that each fold holds out.

        Unless `whole`, a first fold that is large enough to score a model on is the only one.
        """
        together = self.copies if self.groups is None else self.groups
        together = np.arange(len(self.labels)) if together is None else together
        parts = self.splitter.split(as_strata(self.labels), together, self.seed)
        if whole or self.groups is not None or len(parts[0]) < SAMPLE_ITEMS:
            return parts
        return [np.random.default_rng(self.seed).permutation(parts[0])[: 4 * SAMPLE_ITEMS]]

    def with_source(self, index: np.ndarray) -> Self:
        names = "source", "labels", "sample_domain", "groups", "copies", "weights", "draws"
        parts = {name: values for name in names if (values := getattr(self, name)) is not None}
        return replace(self, **{name: values[index] for name, values in parts.items()})

    def without(self, held: np.ndarray) -> Self:
        """Return what a model may learn from, if it is to be tested on `held`."""
        groups = np.arange(len(self.labels)) if self.groups is None else self.groups
        return self.with_source(self.splitter.rest(groups, held))

    def sampled(self, most: int) -> Self:
        """Keep about `most` source items, with every class and every labelled target item."""
        share = min(1, most / len(self.labels))
        chosen = stratified_sample(as_strata(self.labels), share, self.seed, "sample", least=FEWEST)
        return self.with_source(np.flatnonzero(chosen | (self.sample_domain == FROM_TARGET)))

    def drawn(self, positions: np.ndarray) -> np.ndarray:
        """Return the positions, each repeated as often as its weight makes it count in a score."""
        return positions if self.draws is None else np.repeat(positions, self.draws[positions])

    def unweighted(self) -> Self:
        """Return the set in which the weights have become numbers of copies."""
        if self.draws is None:
            return self
        positions = self.drawn(np.arange(len(self.labels)))
        copies = positions if self.copies is None else self.copies[positions]
        return replace(self.with_source(positions), copies=copies, weights=None, draws=None)


@dataclass(frozen=True)
class HeldOut:
    """A model's predictions for source items that it did not learn from, and their labels."""

    probabilities: np.ndarray
    labels: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.probabilities.argmax(1) == self.labels))


@dataclass(frozen=True)
class CrossFit:
    """One kind of model, fitted on the whole source and without each of its folds.

    A *learner* is a function from a `FeatureSet` and its folds to this. It may choose its settings
    on the folds, and never reads the target.
    """

    description: str
    data: FeatureSet
    head: Head
    folds: Folds
    fold_heads: Sequence[Head]
    """One head for each fold, fitted without that fold's items."""
    held_out: np.ndarray
    """Their predictions, for the items at `held`."""
    note: str = ""
    """A sentence for the user, on what else was tried."""

    @classmethod
    def of(
        cls, name: str, data: FeatureSet, head: Head, folds: Folds, heads: Sequence[Head]
    ) -> Self:
        pairs = zip(map(data.drawn, folds), heads, strict=True)
        held_out = np.concatenate([data.predict(one, data.source[held]) for held, one in pairs])
        return cls(name, data, head, folds, heads, held_out)

    @property
    def held(self) -> np.ndarray:
        return self.data.drawn(np.concatenate(self.folds))

    @property
    def held_out_labels(self) -> np.ndarray:
        return self.data.labels[self.held]

    def wrapped(self, wrap: Callable[[Head], Head], **changes: Any) -> Self:
        """Return the fit with each of its heads wrapped, and with other fields changed."""
        heads = list(map(wrap, self.fold_heads))
        return replace(self, head=wrap(self.head), fold_heads=heads, **changes)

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


# Calibration: making held-out probabilities mean what they say.


def _logarithms(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(LEAST_PROBABILITY), dtype=np.float64)


def _sharpened(probabilities: np.ndarray, sharpness: float, priors: np.ndarray) -> np.ndarray:
    """Return log-probabilities, with the evidence beyond the class priors scaled by `sharpness`."""
    prior = _logarithms(priors)
    return log_softmax(prior + sharpness * (_logarithms(probabilities) - prior), 1)


def cross_entropy(logarithms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each item's loss, with label smoothing so that no finite sample rewards certainty."""
    doubt = 1 / (len(labels) + 2)
    of_label = logarithms[np.arange(len(labels)), labels]
    return -(1 - doubt) * of_label - doubt * logarithms.mean(1)


def best_sharpness(
    probabilities: np.ndarray, labels: np.ndarray, priors: np.ndarray, counts: np.ndarray
) -> float:
    """Return the inverse temperature of least loss. `counts` are the sizes of the classes."""
    # An item whose class its fold never saw would favour the head that is least sure of anything.
    if not (fair := counts[labels] >= FOLDS).any():
        return 1.0
    probabilities, labels = probabilities[fair], labels[fair]

    def loss(exponent: float) -> float:
        return cross_entropy(_sharpened(probabilities, np.exp(exponent), priors), labels).mean()

    found = minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE), options={"xatol": 0.01})
    return float(np.exp(found.x))


def calibrated(fit: CrossFit) -> CrossFit:
    """Scale a classifier by one temperature, which is fitted to its held-out predictions."""
    if not fit.data.task.classes:
        return fit
    priors, counts = fit.data.source_priors, np.bincount(fit.data.labels)
    sharpness = best_sharpness(fit.held_out, fit.held_out_labels, priors, counts)
    odds = (1 - sharpness) * _logarithms(priors)
    return fit.wrapped(
        lambda head: Mixture(parts=(head,), sharpness=sharpness, log_odds=odds),
        held_out=np.exp(_sharpened(fit.held_out, sharpness, priors)).astype(np.float32),
    )
