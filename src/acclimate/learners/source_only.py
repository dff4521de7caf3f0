"""The source-only model: the best that the source's labels give, chosen by cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from acclimate.heads.blend import Blend
from acclimate.heads.mixture import Mixture
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.boosting import Boosting
from acclimate.learners.calibration import calibrated
from acclimate.learners.class_names import ClassNames, balanced_accuracy, earn_their_place
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import Logistic
from acclimate.learners.regression.ridge import Ridge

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


@dataclass(frozen=True)
class _Parts:
    linear: Learner
    tree_weight: Callable[[CrossFit, CrossFit], float]
    blend: type[Mixture | Blend]
    calibrated: Callable[[CrossFit], CrossFit] = lambda fit: fit


_BY_TASK = {
    "classification": _Parts(Logistic(), _tree_weight_for_classes, Mixture, calibrated),
    "regression": _Parts(Ridge(), _tree_weight_for_numbers, Blend),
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


def fit_source_only(data: FeatureSet) -> CrossFit:
    """The target's features only weigh in how much each kind of model counts."""
    folds, boosting, parts = data.folds(), Boosting(), _BY_TASK[data.task.name]
    fit = parts.linear.fit(data, folds)
    if boosting.suits(data):
        trees = parts.calibrated(boosting.fit(fit.data, folds))
        fit = _blend(fit, trees, parts.tree_weight(fit, trees), parts)
    return _with_class_names(fit, parts) if ClassNames().suits(data) else fit
