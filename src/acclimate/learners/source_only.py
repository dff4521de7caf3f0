"""The reference: the best model that the source's labels give, chosen by cross-validation."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold
from torch import nn

from acclimate.geometry.shift import Shift, measure_shift
from acclimate.learners.calibration import (
    best_sharpness,
    log_odds,
    losses,
    sharpened,
)
from acclimate.learners.feature_set import FeatureSet, mixture, probabilities
from acclimate.learners.linear import linear_path

FOLDS = 3
ENOUGH_HELD_OUT = 3000
STRENGTHS = (100, 10, 1, 0.1)
LINEAR_CELLS = 10_000_000
"""A linear model gains little from more rows than fill this many cells."""
FEWEST_FOR_TREES = 40
WIDEST_FOR_TREES, MOST_CLASSES_FOR_TREES = 400, 30
"""Wider tables are spectra, counts or embeddings, where trees are slow and seldom ahead."""
TREES_UNDER_SHIFT = 1 / 3
"""Where the target is far off, the source says little about which model will carry over. Trees
are flat beyond their last split, so they get the smaller part."""


@dataclass(frozen=True)
class Fold:
    held: np.ndarray
    """Positions in the source that `head` never saw."""
    head: nn.Module


@dataclass(frozen=True)
class SourceOnly:
    problem: FeatureSet
    head: nn.Module
    folds: list[Fold]
    held_out: np.ndarray
    """Out-of-fold probabilities, for the items at `held`."""
    shift: Shift
    description: str

    @property
    def held(self) -> np.ndarray:
        return np.concatenate([fold.held for fold in self.folds])

    @property
    def held_out_labels(self) -> np.ndarray:
        return np.asarray(self.problem.labels[self.held])


@dataclass(frozen=True)
class Learner:
    """One kind of model, fitted without each fold and then on everything, and calibrated."""

    by_fold: Sequence[nn.Module]
    final: nn.Module
    held_out: np.ndarray


def split(problem: FeatureSet, count: int = FOLDS, whole: bool = False) -> list[np.ndarray]:
    """The positions that each fold holds out. Copies of a row stay together, or they would leak.

    Unless the `whole` source must be covered, one fold does for a large one.
    """
    keys = pd.util.hash_pandas_object(pd.DataFrame(problem.source, copy=False), index=False)
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    # With so few kinds of row, new data repeats them too.
    if len(first) < max(2 * count, len(group) / 4):
        first = group = np.arange(len(group))
    labels = problem.labels[first]
    if np.bincount(labels).max() < count:
        return [np.flatnonzero(group % 2 == half) for half in (0, 1)]
    folds = StratifiedKFold(count, shuffle=True, random_state=problem.seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # That a class has fewer items than folds.
        parts = [np.flatnonzero(np.isin(group, held)) for _, held in folds.split(first, labels)]
    if whole or len(parts[0]) < ENOUGH_HELD_OUT:
        return parts
    return [np.random.default_rng(problem.seed).permutation(parts[0])[: 4 * ENOUGH_HELD_OUT]]


def without(problem: FeatureSet, held: np.ndarray) -> FeatureSet:
    return problem.with_source(np.delete(np.arange(len(problem.labels)), held))


def _out_of_fold(
    problem: FeatureSet, folds: list[np.ndarray], heads: Sequence[nn.Module]
) -> np.ndarray:
    pairs = zip(folds, heads, strict=True)
    return np.concatenate([probabilities(head, problem.source[held]) for held, head in pairs])


def calibrated(
    problem: FeatureSet,
    folds: list[np.ndarray],
    heads: Sequence[nn.Module],
    final: nn.Module,
    out_of_fold: np.ndarray | None = None,
) -> Learner:
    raw = _out_of_fold(problem, folds, heads) if out_of_fold is None else out_of_fold
    priors = problem.source_priors
    labels = problem.labels[np.concatenate(folds)]
    # An item whose class its fold never saw would favour the head that is least sure of anything.
    fair = np.bincount(problem.labels)[labels] >= FOLDS
    sharpness = best_sharpness(raw[fair], labels[fair], priors) if fair.any() else 1.0
    final, *heads = (
        mixture(problem, [head], sharpness=sharpness, log_odds=log_odds(sharpness, priors))
        for head in (final, *heads)
    )
    return Learner(heads, final, np.exp(sharpened(raw, sharpness, priors)).astype(np.float32))


def _for_linear(problem: FeatureSet) -> FeatureSet:
    return problem.sampled(LINEAR_CELLS // int(np.clip(problem.source.shape[1], 200, 500)))


def _linear(problem: FeatureSet, folds: list[np.ndarray]) -> Learner:
    paths = [linear_path(_for_linear(without(problem, held)), STRENGTHS) for held in folds]
    labels = problem.labels[np.concatenate(folds)]
    trials = [
        calibrated(problem, folds, list(heads), heads[0]) for heads in zip(*paths, strict=True)
    ]
    each = np.array([losses(np.log(trial.held_out.clip(1e-6)), labels) for trial in trials])
    # The strongest penalty within one standard error of the best: it survives a shift better.
    excess = each - each[each.mean(1).argmin()]
    place = int(np.argmax(excess.mean(1) <= excess.std(1) / np.sqrt(len(labels))))
    (final,) = linear_path(_for_linear(problem), STRENGTHS[place : place + 1])
    return calibrated(problem, folds, [path[place] for path in paths], final)


def _trees(problem: FeatureSet, folds: list[np.ndarray]) -> Learner:
    from acclimate.learners.boosting import boost  # Only tables load LightGBM.

    first = boost(without(problem, folds[0]), held_out=problem.with_source(folds[0]))
    rest = [boost(without(problem, held), first.rounds).head for held in folds[1:]]
    # With one fold, a large source has spared so few items that a second fit would add nothing.
    enough = len(folds[0]) < len(problem.labels) / 10
    final = first.head if enough else boost(problem, round(1.1 * first.rounds)).head
    return calibrated(problem, folds, [first.head, *rest], final)


def _suits_trees(problem: FeatureSet) -> bool:
    return (
        problem.columns is not None
        and len(problem.labels) >= FEWEST_FOR_TREES
        and problem.measured.sum() <= WIDEST_FOR_TREES
        and problem.classes <= MOST_CLASSES_FOR_TREES
    )


def _tree_weight(linear: Learner, trees: Learner, labels: np.ndarray, shift: Shift) -> float:
    weights, own = np.linspace(0, 1, 11), (np.arange(len(labels)), labels)
    mixed = np.outer(weights, trees.held_out[own]) + np.outer(1 - weights, linear.held_out[own])
    on_source = weights[np.log(mixed.clip(1e-6)).mean(1).argmax()]
    return float((1 - shift.size) * on_source + shift.size * TREES_UNDER_SHIFT)


def as_reference(
    problem: FeatureSet, learner: Learner, folds: list[np.ndarray], shift: Shift, description: str
) -> SourceOnly:
    fitted = [Fold(*pair) for pair in zip(folds, learner.by_fold, strict=True)]
    return SourceOnly(problem, learner.final, fitted, learner.held_out, shift, description)


def fit_source_only(problem: FeatureSet) -> SourceOnly:
    """The target's features only weigh in the choice between trees and the linear model."""
    folds = split(problem)
    shift = measure_shift(problem.source, problem.target, problem.measured)
    linear = _linear(problem, folds)
    if not _suits_trees(problem):
        return as_reference(problem, linear, folds, shift, "a linear model")
    trees = _trees(problem, folds)
    weight = _tree_weight(linear, trees, problem.labels[np.concatenate(folds)], shift)
    if weight < 0.05:
        return as_reference(problem, linear, folds, shift, "a linear model")
    if weight > 0.95:
        return as_reference(problem, trees, folds, shift, "boosted trees")
    final, *heads = (
        mixture(problem, pair, weights=np.array([1 - weight, weight]))
        for pair in zip([linear.final, *linear.by_fold], [trees.final, *trees.by_fold], strict=True)
    )
    description = f"a blend of boosted trees ({weight:.0%}) and a linear model"
    mixed = (1 - weight) * linear.held_out + weight * trees.held_out
    blend = calibrated(problem, folds, heads, final, mixed)
    return as_reference(problem, blend, folds, shift, description)
