"""The source-only model: the best that the source's labels give, chosen by cross-validation.

It is a linear model, blended with boosted trees for a table, or with the class names where the
encoder reads words.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from acclimate.models.feature_space import class_means, sample
from acclimate.models.heads import Blend, Linear, LogScale, Mixture, on_log_scale
from acclimate.models.learners.base import CrossFit, FeatureSet, Folds, calibrated, cross_entropy
from acclimate.models.learners.boosting import fit_trees, suits_trees
from acclimate.models.learners.linear import fit_linear

TREES_UNDER_SHIFT, NAMES_UNDER_SHIFT = 1 / 3, 1 / 2
"""The weights of the trees and of the class names in a classifier's blend, when the shift is so
large that source scores say little. Trees are constant beyond their last split, so they get less.
Names are used only if they do nearly as well as the labels, and they cannot learn the source's
shortcuts."""
LEAST_SHARE_OF_GAIN = 0.9
"""The class names must reach this share of the trained model's gain over guessing. Weaker names are
wrong about whole classes."""


def fit_source_only(data: FeatureSet) -> CrossFit:
    """Fit and blend the learners. The target's features affect only the weights of the blend."""
    return fit_again(data, with_robust=data.groups is not None).unweighted()


def fit_again(data: FeatureSet, with_robust: bool = False) -> CrossFit:
    """Fit the source-only model, also on an earlier fit's `data` with new features or folds.

    `with_robust` also tries learners that do slightly worse on familiar items but transfer better.
    Only held-out groups can show that.
    """
    folds = data.folds()
    fit = fit_linear(data, folds)
    if with_robust and data.columns is not None and data.measured.any():
        fit = _best_on_groups(fit, _fit_on_log_scale(data, folds))
    if suits_trees(data):
        trees = fit_trees(fit.data, folds)
        if with_robust:
            trees = _best_on_groups(trees, fit_trees(fit.data, folds, is_randomised=True))
        fit = _blend(fit, trees, _weight(fit, trees, TREES_UNDER_SHIFT))
    return fit if data.class_vectors is None else _with_class_names(fit)


def _fit_on_log_scale(data: FeatureSet, folds: Folds) -> CrossFit:
    """Fit a linear model on the logarithms of the quantities.

    A site's gain or unit multiplies them, which on this scale is only a small offset.
    """
    typical = np.ma.median(np.ma.masked_equal(np.abs(sample(data.source)), 0), 0).filled(0)
    units = (typical / 2 * data.measured).astype(np.float32)
    fit = fit_linear(replace(data, source=on_log_scale(data.source, units)), folds)
    return fit.wrapped(
        lambda head: LogScale(units, parts=(head,)),
        description=f"{fit.description} on a log scale",
        data=replace(data, task=fit.data.task),
    )


def _best_on_groups(*fits: CrossFit) -> CrossFit:
    """Return the fit with the lowest loss. Groups count equally: the target is one more."""

    def loss(fit: CrossFit) -> float:
        task, labels = fit.data.task, fit.held_out_labels
        if task.classes:
            losses = cross_entropy(np.log(fit.held_out.clip(1e-6)), labels)
        else:
            losses = task.losses(fit.held_out, labels) ** (1 if task.metric == "mae" else 2)
        assert fit.data.groups is not None
        return float(pd.Series(losses).groupby(fit.data.groups[fit.held]).mean().mean())

    return min(fits, key=loss)


def _weight(fit: CrossFit, other: CrossFit, under_shift: float) -> float:
    """Return the weight of `other` in a blend.

    It is the best weight on the source, and moves towards `under_shift` as the shift grows.
    """
    data, labels, weights = fit.data, fit.held_out_labels, np.linspace(0, 1, 11)
    blends = (weight * other.held_out + (1 - weight) * fit.held_out for weight in weights)
    if data.task.classes:
        of_label = np.arange(len(labels)), labels
        losses = [-np.log(blend[of_label].clip(1e-6)).mean() for blend in blends]
    else:
        # Under a shift each model of a number errs in a way of its own, about in proportion to its
        # error on the source. Independent errors are best weighted by the inverse of their squares.
        losses = [1 - data.score(blend, labels) for blend in blends]
        squares = np.square([losses[0], losses[-1]]) + 1e-12
        under_shift = squares[0] / squares.sum()
    return float((1 - data.shift.size) * weights[np.argmin(losses)] + data.shift.size * under_shift)


def _blend(fit: CrossFit, other: CrossFit, weight: float) -> CrossFit:
    if not 0.05 <= weight <= 0.95:
        return other if weight > 0.5 else fit
    mean = Mixture if fit.data.task.classes else Blend
    pairs = zip([fit.head, *fit.fold_heads], [other.head, *other.fold_heads], strict=True)
    head, *fold_heads = (mean((1 - weight, weight), parts=pair) for pair in pairs)
    name = f"a blend of {fit.description} and {other.description} (which count for {weight:.0%})"
    held_out = (1 - weight) * fit.held_out + weight * other.held_out
    return calibrated(CrossFit(name, fit.data, head, fit.folds, fold_heads, held_out))


# A classifier from the words for each class.


def _zero_shot(data: FeatureSet) -> Linear:
    """Score items by their likeness to each class's words. Calibration rescales the logits later.

    Some words lie closer to every item than others do, so each score is centred on the source.
    That is all that it takes from there, besides the class priors.
    """
    assert data.class_vectors is not None
    directions = data.class_vectors - data.class_vectors.mean(0)
    centre = class_means(data.source, data.labels).mean(0)
    weight = 2 * directions / (np.std((data.source[:1000] - centre) @ directions.T) + 1e-12)
    return Linear(weight, np.log(data.source_priors.clip(1e-9)) - weight @ centre)


def _balanced_accuracy(fit: CrossFit) -> float:
    """Return held-out balanced accuracy, without the help that uneven class priors give."""
    labels = fit.held_out_labels
    right = (fit.held_out / fit.data.source_priors.clip(1e-9)).argmax(1) == labels
    return float(class_means(right, labels).mean())


def _with_class_names(learnt: CrossFit) -> CrossFit:
    """Blend the names in if they clearly beat guessing, and do nearly as well as the labels."""
    data, folds, fit = learnt.data, learnt.folds, learnt
    heads = [_zero_shot(data.without(held)) for held in folds]
    names = calibrated(CrossFit.of("the class names", data, _zero_shot(data), folds, heads))
    by_names, by_labels = _balanced_accuracy(names), _balanced_accuracy(learnt)
    counts, chance = np.unique(names.held_out_labels, return_counts=True)[1], 1 / data.classes
    noise = np.sqrt(chance * (1 - chance) * np.sum(1 / counts)) / len(counts)
    if by_names - chance >= max(2 * noise, LEAST_SHARE_OF_GAIN * (by_labels - chance)):
        fit = _blend(learnt, names, _weight(learnt, names, NAMES_UNDER_SHIFT))
    note = (
        f"The class names alone, with no training, reach {by_names:.0%} balanced accuracy on the "
        f"source. A model trained on its labels reaches {by_labels:.0%}. So the names are "
        f"{'left out of' if fit is learnt else 'joined to'} the source-only model."
    )
    return replace(fit, note=note)
