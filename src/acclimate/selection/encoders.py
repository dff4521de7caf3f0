"""Choosing among encoders by a sample's features, without the target's labels.

Their features are not joined: that was no more accurate than the best alone, and costs them all.
"""

from collections.abc import Callable, Sequence

import numpy as np

from acclimate.models.feature_space import FEWEST_TARGET, standardised
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import labelled_features, linear_path
from acclimate.models.learners.source_only import fit_source_only

TRIAL_ITEMS = 300
"""Of each domain."""
REGULARISATION = 10


def _carried(known: np.ndarray, labels: np.ndarray, rows: np.ndarray, classes: int) -> np.ndarray:
    """Return the probabilities for `rows` of a linear model of the `known` items."""
    (head,) = linear_path(labelled_features(known, labels, classes), (REGULARISATION,))
    return head.probabilities(rows)


def encoder_score(data: FeatureSet) -> float:
    """Return the mean of its cross-validated score on the source and its reverse validation.

    In reverse validation the source's labels go to the target by one model, and come back by
    another. They return whole only if the classes lie alike in both domains.
    """
    fit = fit_source_only(data)
    on_source = data.score(fit.held_out, fit.held_out_labels)
    if len(data.target) < FEWEST_TARGET or not data.task.classes:
        return on_source
    source, target = (standardised(rows, data.measured) for rows in (data.source, data.target))
    guesses = _carried(source, data.labels, target, data.classes).argmax(1)
    returned = _carried(target, guesses, source, data.classes)
    return (on_source + data.score(returned, data.labels)) / 2


def best_encoder(names: Sequence[str], sample_by: Callable[[str], FeatureSet]) -> tuple[str, str]:
    """Return the first of the best, and a sentence on the choice."""
    scores = {name: encoder_score(sample_by(name)) for name in names}
    best = max(scores, key=scores.__getitem__)
    each = ", ".join(f"{name} {score:.2f}" for name, score in scores.items())
    return best, f"{best} suits a sample best. The scores, where 1 is perfect: {each}."
