"""The source-only model: the best that the source's labels give, chosen by cross-validation."""

from dataclasses import replace

import numpy as np

from acclimate.heads.mixture import Mixture
from acclimate.learners.base import CrossFit
from acclimate.learners.boosting import Boosting
from acclimate.learners.calibration import calibrated
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import Logistic

TREES_UNDER_SHIFT = 1 / 3
"""Where the target is far off, the source says little about which model will carry over. Trees
are flat beyond their last split, so they get the smaller part."""


def _tree_weight(linear: CrossFit, trees: CrossFit) -> float:
    labels, shift = linear.held_out_labels, linear.data.shift.size
    weights, own = np.linspace(0, 1, 11), (np.arange(len(labels)), labels)
    mixed = np.outer(weights, trees.held_out[own]) + np.outer(1 - weights, linear.held_out[own])
    on_source = weights[np.log(mixed.clip(1e-6)).mean(1).argmax()]
    return float((1 - shift) * on_source + shift * TREES_UNDER_SHIFT)


def _blend(linear: CrossFit, trees: CrossFit) -> CrossFit:
    weight = _tree_weight(linear, trees)
    if not 0.05 <= weight <= 0.95:
        return trees if weight > 0.5 else linear
    head, *fold_heads = (
        Mixture((1 - weight, weight), parts=pair)
        for pair in zip(*([fit.head, *fit.fold_heads] for fit in (linear, trees)), strict=True)
    )
    blend = replace(
        linear,
        description=f"a blend of boosted trees ({weight:.0%}) and a linear model",
        head=head,
        fold_heads=fold_heads,
        held_out=(1 - weight) * linear.held_out + weight * trees.held_out,
    )
    return calibrated(blend)


def fit_source_only(data: FeatureSet) -> CrossFit:
    """The target's features only weigh in the choice between trees and the linear model."""
    folds, boosting = data.folds(), Boosting()
    linear = Logistic().fit(data, folds)
    return _blend(linear, boosting.fit(data, folds)) if boosting.suits(data) else linear
