"""The source-only model: the best that the source's labels give, chosen by cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from acclimate.models.heads import Blend, Mixture
from acclimate.models.learners.base import CrossFit, FeatureSet, Learner, calibrated, losses
from acclimate.models.learners.boosting import Boosting
from acclimate.models.learners.linear import (
    ClassNames,
    Logistic,
    OnLogScale,
    Ridge,
    balanced_accuracy,
    earn_their_place,
)
from acclimate.models.tasks import regression as metrics
from acclimate.models.tasks.regression import as_regression

TREES_UNDER_SHIFT = 1 / 3
"""Where the target is far off, the source says little about which model will carry over. Trees
are flat beyond their last split, so they get the smaller part."""
NAMES_UNDER_SHIFT = 1 / 2
"""Names that know the source nearly as well as its labels do, and have none of its shortcuts."""


def _weight_for_classes(linear: CrossFit, other: CrossFit, under_shift: float) -> float:
    labels, shift = linear.held_out_labels, linear.data.shift.size
    weights, own = np.linspace(0, 1, 11), (np.arange(len(labels)), labels)
    mixed = np.outer(weights, other.held_out[own]) + np.outer(1 - weights, linear.held_out[own])
    on_source = weights[np.log(mixed.clip(1e-6)).mean(1).argmax()]
    return float((1 - shift) * on_source + shift * under_shift)


def _tree_weight_for_classes(linear: CrossFit, trees: CrossFit) -> float:
    return _weight_for_classes(linear, trees, TREES_UNDER_SHIFT)


def _tree_weight_for_numbers(linear: CrossFit, trees: CrossFit) -> float:
    """The best on the source where the domains are alike.

    Under a shift each model errs in a way of its own, about in proportion to its error on the
    source. Independent errors are best weighted by the inverse of their squares.
    """
    data, labels, weights = linear.data, linear.held_out_labels, np.linspace(0, 1, 11)
    errors = 1 - np.array(
        [data.score(w * trees.held_out + (1 - w) * linear.held_out, labels) for w in weights]
    )
    of_linear, of_trees = np.square(errors[[0, -1]]) + 1e-12
    under_shift, shift = of_linear / (of_linear + of_trees), data.shift.size
    return float((1 - shift) * weights[errors.argmin()] + shift * under_shift)


def _class_losses(fit: CrossFit) -> np.ndarray:
    return losses(np.log(fit.held_out.clip(1e-6)), fit.held_out_labels)


def _number_losses(fit: CrossFit) -> np.ndarray:
    task = as_regression(fit.data.task)
    return metrics.losses(task.metric, task.numbers(fit.held_out[:, 0]) - fit.held_out_labels)


@dataclass(frozen=True)
class _Parts:
    linear: Learner
    losses: Callable[[CrossFit], np.ndarray]
    tree_weight: Callable[[CrossFit, CrossFit], float]
    blend: type[Mixture | Blend]
    calibrated: Callable[[CrossFit], CrossFit] = lambda fit: fit


_BY_TASK = {
    "classification": _Parts(
        Logistic(), _class_losses, _tree_weight_for_classes, Mixture, calibrated
    ),
    "regression": _Parts(Ridge(), _number_losses, _tree_weight_for_numbers, Blend),
}


def _blend(linear: CrossFit, other: CrossFit, weight: float, parts: _Parts) -> CrossFit:
    if not 0.05 <= weight <= 0.95:
        return other if weight > 0.5 else linear
    head, *fold_heads = (
        parts.blend((1 - weight, weight), parts=pair)
        for pair in zip(*([fit.head, *fit.fold_heads] for fit in (linear, other)), strict=True)
    )
    blend = replace(
        linear,
        description=f"a blend of {other.description} ({weight:.0%}) and {linear.description}",
        head=head,
        fold_heads=fold_heads,
        held_out=(1 - weight) * linear.held_out + weight * other.held_out,
    )
    return parts.calibrated(blend)


def _with_class_names(learnt: CrossFit, parts: _Parts) -> CrossFit:
    names = ClassNames().fit(learnt.data, learnt.folds)
    fit = learnt
    if earn_their_place(names, learnt):
        fit = _blend(learnt, names, _weight_for_classes(learnt, names, NAMES_UNDER_SHIFT), parts)
    note = (
        f"The class names alone reach {balanced_accuracy(names):.0%} balanced accuracy on the "
        f"source, against {balanced_accuracy(learnt):.0%} for a model of its labels, so they are "
        f"{'left out' if fit is learnt else 'joined to it'}."
    )
    return replace(fit, note=note)


def _best(fits: list[CrossFit], parts: _Parts) -> CrossFit:
    """Each held-out group counts once, as the target is one more of them."""
    if (groups := fits[0].data.groups) is None:
        return fits[0]
    return min(fits, key=lambda f: pd.Series(parts.losses(f)).groupby(groups[f.held]).mean().mean())


def _blend_of_best(data: FeatureSet, linear: list[Learner], trees: list[Learner]) -> CrossFit:
    folds, parts = data.folds(), _BY_TASK[data.task.name]
    fit = _best([one.fit(data, folds) for one in linear if one.suits(data)], parts)
    if fits := [parts.calibrated(one.fit(fit.data, folds)) for one in trees if one.suits(data)]:
        best = _best(fits, parts)
        fit = _blend(fit, best, parts.tree_weight(fit, best), parts)
    return _with_class_names(fit, parts) if ClassNames().suits(data) else fit


def fit_source_only(data: FeatureSet) -> CrossFit:
    """The target's features only weigh in how much each kind of model counts.

    Some learners give up a little on familiar items to carry over better. Only held-out groups can
    show that, so only there are they tried.
    """
    linear = _BY_TASK[data.task.name].linear
    if data.groups is None:
        return _blend_of_best(data, [linear], [Boosting()]).unweighted()
    trees: list[Learner] = [Boosting(), Boosting(is_randomised=True)]
    return _blend_of_best(data, [linear, OnLogScale(linear)], trees).unweighted()


def fit_again(data: FeatureSet) -> CrossFit:
    """For a fit's own `data` with other features or folds. The two fits' scores mean the same."""
    return _blend_of_best(data, [_BY_TASK[data.task.name].linear], [Boosting()])
