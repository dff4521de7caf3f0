"""Which target items are most worth a label, when the labels are to train on."""

import numpy as np

CANDIDATES = 5_000
LEAST_DOUBT = 0.1
"""A shifted model is often sure and wrong, so no region is passed over for its confidence."""


def teaching_items(
    points: np.ndarray, doubt: np.ndarray, size: int, generator: np.random.Generator
) -> np.ndarray:
    """`size` rows of (N, D) `points`, each typical of a region; `doubt` draws more to a region.

    This is k-means weighted by uncertainty, as in CLUE (Prabhu et al. 2021). The most doubtful
    items alone would be near-copies of each other, or outliers.
    """
    from sklearn.cluster import kmeans_plusplus
    from sklearn.metrics import pairwise_distances

    if size >= len(points):
        return generator.permutation(len(points))
    pool = generator.permutation(len(points))[: max(CANDIDATES, 2 * size)]
    points, weights = points[pool].astype(np.float64), doubt[pool] + LEAST_DOUBT
    seed = int(generator.integers(2**31))
    centres, _ = kmeans_plusplus(points, size, sample_weight=weights, random_state=seed)
    for _ in range(10):
        nearest = pairwise_distances(points, centres).argmin(1)
        for number in np.unique(nearest):
            own = nearest == number
            centres[number] = np.average(points[own], 0, weights[own])
    chosen = []
    distances = pairwise_distances(centres, points)
    for row in distances:
        chosen.append(int(row.argmin()))
        distances[:, chosen[-1]] = np.inf
    return generator.permutation(pool[chosen])
