"""Improving a network's labels for the target, with the features of a pretrained encoder.

No source is needed. Part of the network's bias towards some classes is removed from its logits.
These are added to the scores of the class names, and smoothed over the items that the encoder finds
similar. The network's own predictions keep some weight, because its bias may be right if the
target's classes are imbalanced.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from acclimate.adapters.self_training import SMOOTHING, smoothed
from acclimate.adapters.space import USUAL_WHITENING, density_centre
from acclimate.models.feature_space import Axes, Scaler, neighbour_graph, propagated, unit

NETWORK_CENTRING, NAMES_CENTRING = 0.5, 0.75
"""The share of the class bias that is removed from the network's logits and from the names'.
Removing all of it gains more on average, but does harm twice as often."""
CONFIDENCE_GAIN, COLLAPSED_SPREAD = 0.1, 0.2
"""For `_has_recovered`: the least gain in mean confidence, and the largest ratio of logit
spreads."""
NEIGHBOURS_SHARE = 0.5
OWN_WEIGHT = 0.3
SOURCE_WEIGHTS = {True: 0.5, False: 0.3}
"""The weight of acclimate's model, by whether the class names agree with the network. If they do
not, the encoder may not understand these items."""
LEAST_AGREEMENT = 0.15
"""The correlation between the network's scores and the names', below which one must be wrong."""
CONTRADICTED = (
    "its predictions disagree with what the class names suggest, and only labels can show which is "
    "right. If the names do not describe the classes, give --class-descriptions, or turn them off "
    "with --set class_names=false"
)


@dataclass(frozen=True)
class SecondOpinion:
    """A pretrained encoder's features and predictions for the same target items."""

    features: np.ndarray
    by_names: np.ndarray | None = None
    """(items, classes) logits for how well each class's name fits, if it reads words."""
    by_source: np.ndarray | None = None
    """(items, classes) probabilities from acclimate's adapted model, if there is a source."""
    obstacle: str | None = None
    """A reason not to adapt that was found by comparing the target with the source."""


def _centred(logits: np.ndarray, share: float = 1) -> np.ndarray:
    """Return the logits with that `share` of their bias towards some classes removed."""
    logits = logits - logits.mean(1, keepdims=True)
    return logits - share * density_centre(logits, logits, np.ones(len(logits)))


def _has_recovered(own: np.ndarray, adapted: np.ndarray) -> bool:
    """Return whether earlier stages repaired a network that was unsure, or gave one answer for all.

    New batch-norm statistics ruin a network if the target has one class, and then this is false.
    """
    before, after = (softmax(one, 1).max(1).mean() for one in (own, adapted))
    had_collapsed = _centred(own).std() < COLLAPSED_SPREAD * _centred(adapted).std()
    return bool(after - before > CONFIDENCE_GAIN or had_collapsed)


def _correlation(scores: np.ndarray, others: np.ndarray) -> float:
    rows = (one - one.mean(1, keepdims=True) for one in (scores, others))
    first, second = unit(np.stack([(one - one.mean(0)).ravel() for one in rows]))
    return float(first @ second)


def refined(
    own: np.ndarray, adapted: np.ndarray, second: SecondOpinion
) -> tuple[np.ndarray, str | None]:
    """Return (items, classes) probabilities, and any reason not to trust them.

    `own` are the network's logits, and `adapted` those after earlier stages, such as batch norm's.
    """
    points = Scaler.of(second.features).place(second.features)
    points = unit(points @ Axes.of(points).whitened(USUAL_WHITENING))
    graph = neighbour_graph(points, own.shape[1])
    own = adapted if _has_recovered(own, adapted) else own
    logits = (own + adapted) / 2
    # A network is overconfident under a shift, but one that is surer is still more often right.
    temperature = np.sqrt(_centred(logits).std() + 1e-6)
    logits, own = _centred(logits, NETWORK_CENTRING) / temperature, own / temperature
    obstacle, names, names_agree = second.obstacle, second.by_names, False
    if names is not None:
        names_agree = _correlation(smoothed(graph, logits), names) > LEAST_AGREEMENT
        if second.by_source is None and not names_agree:
            obstacle = CONTRADICTED
        if second.by_source is None or names_agree:  # An audit may yet show the names right.
            logits += _centred(names, NAMES_CENTRING)
    found = propagated(graph, softmax(logits, 1), NEIGHBOURS_SHARE, SMOOTHING[1])
    found += OWN_WEIGHT * (softmax(own, 1) - found)
    if second.by_source is not None:
        found += SOURCE_WEIGHTS[names_agree] * (second.by_source - found)
    return found, obstacle
