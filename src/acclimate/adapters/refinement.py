"""Better labels for the target than a network's own, from the features of a pretrained encoder.

No source is needed. The network's logits lose part of their bias towards some classes, are added to
the scores of the class names, and are smoothed over the items that the encoder finds alike. The
network's own answers keep a vote, since on a lopsided target its bias may be right.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from acclimate.adapters.self_training import SMOOTHING, smoothed
from acclimate.adapters.space import USUAL_WHITENING, density_centre
from acclimate.models.feature_space import Axes, Scaler, neighbour_graph, propagated, unit

NETWORK_CENTRING, NAMES_CENTRING = 0.5, 0.75
"""How much of each one's bias is removed. All of it gains more, and harms twice as often."""
SURER, DEAF = 0.1, 0.2
"""A gain in mean confidence, and a ratio of the logits' spreads."""
NEIGHBOURS_SHARE = 0.5
OWN_WEIGHT = 0.3
SOURCE_WEIGHTS = {True: 0.5, False: 0.3}
"""Of acclimate's model of the source, by whether the class names bear the network out. If not, the
encoder may not understand these items."""
LEAST_AGREEMENT = 0.15
"""The correlation between the network's scores and the names', below which one must be wrong."""
CONTRADICTED = (
    "it and the meaning of the class names point to different labels, and nothing without labels "
    "tells which is right. If the names say little, give --class-descriptions, or --set "
    "class_names=false"
)


@dataclass(frozen=True)
class SecondOpinion:
    """What a pretrained encoder makes of the same target items."""

    features: np.ndarray
    by_names: np.ndarray | None = None
    """(items, classes) logits for how well each class's name fits, if it reads words."""
    by_source: np.ndarray | None = None
    """(items, classes) probabilities from acclimate's adapted model, if there is a source."""
    obstacle: str | None = None
    """Why the source shows that there is nothing to adapt to."""


def _centred(logits: np.ndarray, share: float = 1) -> np.ndarray:
    """Return the logits with that `share` of their bias towards some classes removed."""
    logits = logits - logits.mean(1, keepdims=True)
    return logits - share * density_centre(logits, logits, np.ones(len(logits)))


def _is_revived(own: np.ndarray, adapted: np.ndarray) -> bool:
    """Return whether the shift had left the network unsure, or deaf to the items, until adapted.

    New statistics for batch norm ruin a network on a target of one class, and then neither holds.
    """
    before, after = (softmax(one, 1).max(1).mean() for one in (own, adapted))
    return bool(after - before > SURER or _centred(own).std() < DEAF * _centred(adapted).std())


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
    own = adapted if _is_revived(own, adapted) else own
    logits = (own + adapted) / 2
    # A network is overconfident under a shift, but one that is surer is still more often right.
    temperature = np.sqrt(_centred(logits).std() + 1e-6)
    logits, own = _centred(logits, NETWORK_CENTRING) / temperature, own / temperature
    obstacle, names, are_borne_out = second.obstacle, second.by_names, False
    if names is not None:
        are_borne_out = _correlation(smoothed(graph, logits), names) > LEAST_AGREEMENT
        if second.by_source is None and not are_borne_out:
            obstacle = CONTRADICTED
        if second.by_source is None or are_borne_out:  # An audit may yet show the names right.
            logits += _centred(names, NAMES_CENTRING)
    found = propagated(graph, softmax(logits, 1), NEIGHBOURS_SHARE, SMOOTHING[1])
    found += OWN_WEIGHT * (softmax(own, 1) - found)
    if second.by_source is not None:
        found += SOURCE_WEIGHTS[are_borne_out] * (second.by_source - found)
    return found, obstacle
