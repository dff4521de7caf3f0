"""A classifier from the words for each class, where the encoder reads words too."""

from collections.abc import Sequence

import numpy as np

from acclimate.geometry.space import class_means
from acclimate.heads.linear import Linear
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.calibration import calibrated
from acclimate.learners.feature_set import FeatureSet

STARTING_SPREAD = 2
"""Of the logits. Calibration rescales them."""
LEAST_SHARE_OF_GAIN = 0.9
"""Of the linear model's gain over guessing. Weaker names are wrong about whole classes."""


def _zero_shot(data: FeatureSet) -> Linear:
    """Some words lie closer to every item than others do, so each score is centred on the source.

    That is all that it takes from there, besides the class priors.
    """
    assert data.class_vectors is not None
    directions = data.class_vectors - data.class_vectors.mean(0)
    centre = class_means(data.source, data.labels).mean(0)
    spread = np.std((data.source[:1000] - centre) @ directions.T) + 1e-12
    weight = directions * STARTING_SPREAD / spread
    return Linear(weight, np.log(data.source_priors.clip(1e-9)) - weight @ centre)


class ClassNames(Learner):
    def suits(self, data: FeatureSet) -> bool:
        return data.class_vectors is not None

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        fold_heads = [_zero_shot(data.without(held)) for held in folds]
        return calibrated(CrossFit.of("the class names", data, _zero_shot(data), folds, fold_heads))


def balanced_accuracy(fit: CrossFit) -> float:
    """Without the class priors, which would get a lopsided source mostly right by themselves."""
    labels = fit.held_out_labels
    right = (fit.held_out / fit.data.source_priors.clip(1e-9)).argmax(1) == labels
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))


def earn_their_place(names: CrossFit, linear: CrossFit) -> bool:
    """They must beat guessing beyond doubt, and know the source nearly as well as its labels do."""
    counts = np.unique(names.held_out_labels, return_counts=True)[1]
    chance = 1 / names.data.classes
    noise = np.sqrt(chance * (1 - chance) * np.sum(1 / counts)) / len(counts)
    own, rival = (balanced_accuracy(fit) - chance for fit in (names, linear))
    return bool(own >= max(2 * noise, LEAST_SHARE_OF_GAIN * rival))
