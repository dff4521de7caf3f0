"""The random order in which items are offered for labelling. Any start of it is a sample.

Models differ in accuracy only where they disagree, so those items have a larger chance. The order
is also spread over clusters of look-alike items, since a label teaches little beside another.
"""

import warnings

import numpy as np
import pandas as pd

from acclimate.geometry.scaling import Axes, Scaler, sample

DISPUTED = 1
"""The stratum of the items on which the run's own two models disagree."""
MOST_DISPUTED = 0.6
CONTESTED_WEIGHT = 2
"""For an item on which only some other candidate disagrees."""
CLUSTERS, COMPONENTS = 50, 30


def with_disputes(disputed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each item's chance, as a multiple of an even one. `weights` are relative, for the rest."""
    share = disputed.mean()
    if share == 1:
        return np.ones(len(disputed))
    # A handful of disagreements bounds the gain anyway, and the accuracy needs the labels more.
    wanted = max(share, min(MOST_DISPUTED, 1.5 * np.sqrt(share)))
    weights = (1 - wanted) * len(weights) * weights / weights[~disputed].sum()
    return np.where(disputed, wanted / max(share, 1e-12), weights)


def clusters_of(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each lies within one stratum, and has about an equal chance."""
    from sklearn.cluster import KMeans  # Slow to import.

    scaler = Scaler.of(features)
    axes = Axes.of(scaler.place(sample(features))).whitened(0.5)[:, :COMPONENTS]
    points, clusters = scaler.place(features) @ axes, np.zeros(len(weights), int)
    for weight in np.unique(weights):
        own = weights == weight
        count = int(np.clip(round(CLUSTERS * weights[own].sum() / weights.sum()), 1, own.sum()))
        with warnings.catch_warnings(action="ignore"):  # That copies make fewer clusters.
            means = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(sample(points[own]))
        clusters[own] = clusters.max() + 1 + means.predict(points[own])
    return clusters


def random_order(
    weights: np.ndarray, clusters: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Each item waits an exponential time, at the rate of its weight (Efraimidis and Spirakis).

    The times within a cluster are evenly spaced quantiles, dealt at random. That leaves each
    item's chance as it is, and only lowers the variance that the intervals allow for.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    sizes = np.bincount(clusters)
    ranks = pd.Series(generator.random(len(weights))).groupby(clusters).rank().to_numpy() - 1
    quantiles = (ranks + generator.random(len(sizes))[clusters]) / sizes[clusters]
    return np.argsort(-np.log1p(-quantiles) / weights, kind="stable")
