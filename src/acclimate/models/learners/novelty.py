"""Finding the target's items of classes that the source lacks.

Under a shift every item is far from the source, so distance alone says little. Two relative signals
are used instead. *Closeness* is how near an item is to a class mean, compared with that class's
typical target items. *Claims* is how many source items have it among their nearest target items.
Both are smoothed over the target's neighbour graph, because an unknown class is a cluster in which
both are low.
"""

import numpy as np

from acclimate.models import feature_space
from acclimate.models.feature_space import Axes, Scaler, class_means, nearest_in, plane_height, unit
from acclimate.models.heads import NEIGHBOURS, Novelty, gap, on_sphere

CLAIMS = 3
"""How many target items a source item claims, if the domains are of one size."""
INHERITED, SPREADING_STEPS = 0.9, 15
LEAST_FAMILIARITY, CLAIMS_WEIGHT = 0.56, 0.3
MOST_CLOSENESS = 0.7
"""Closeness is capped here. The cap is above LEAST_FAMILIARITY, so an item close to a class stays
in it even without claims, as happens where a table's target extends beyond the source."""
STEEPNESS = 15.0


def _familiarity(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the class means, scaled to a typical closeness of 1, and the target's signals."""
    means, sizes = unit(class_means(source, labels)), np.bincount(labels)
    claimed = nearest_in(target, source, max(CLAIMS, round(CLAIMS * len(target) / len(source))))[0]
    cosines, evenly = target @ means.T, 1 / sizes[labels] / len(sizes)
    means /= max(evenly @ cosines[claimed, labels[:, None]].mean(1), 1e-3)
    # The target's class shares are unknown, so each class has at least the weight of an even share.
    weights = np.maximum(evenly, 1 / len(source)).repeat(claimed.shape[1]) / claimed.shape[1]
    claims = np.bincount(claimed.ravel(), weights, len(target)) * len(target)
    signs = np.column_stack([(target @ means.T).max(1), np.sqrt(claims)])
    graph = feature_space.neighbour_graph(target, classes=len(means))
    return means, feature_space.propagated(graph, signs, INHERITED, SPREADING_STEPS)


def fit_novelty(source: np.ndarray, labels: np.ndarray, target: np.ndarray) -> Novelty:
    """Fit on a few thousand items of each domain. The target's become the landmarks."""
    # A tiny target has no clusters to go by, so the source stands in for it.
    target = target if len(target) >= feature_space.FEWEST_TARGET else source
    scalers = Scaler.of(source), Scaler.of(target)
    scale = 2**0.5 / np.hypot(1 / scalers[0].scale, 1 / scalers[1].scale)
    source = Scaler(scalers[0].centre, scale).place(source)
    target = Scaler(scalers[1].centre, scale).place(target)
    axes = Axes.of(np.concatenate([source, target])).directions
    height = plane_height(target @ axes)
    known, landmarks = on_sphere(source @ axes, height), on_sphere(target @ axes, height)
    means, signs = _familiarity(known, np.unique(labels, return_inverse=True)[1], landmarks)
    cosines = 1 - nearest_in(landmarks, None, NEIGHBOURS)[1] ** 2 / 2
    return Novelty(
        centre=scalers[1].centre,
        scale=scale,
        axes=axes,
        height=height,
        means=means,
        landmarks=landmarks,
        signs=signs,
        usual_gap=np.quantile(gap(cosines), 0.95),
        inherited=INHERITED,
        most_closeness=MOST_CLOSENESS,
        weights=[-STEEPNESS, -STEEPNESS * CLAIMS_WEIGHT],
        bias=STEEPNESS * LEAST_FAMILIARITY,
    )


def is_unknown(novelty: Novelty, features: np.ndarray) -> np.ndarray:
    return novelty.all_scores(features) > 0.5
