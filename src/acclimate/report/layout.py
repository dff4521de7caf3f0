"""A two-dimensional map of a few hundred points.

This is exact t-SNE. scikit-learn's takes, with its imports, a fifth of a cached run's time.
"""

import numpy as np

NEIGHBOURS, STEPS, EXAGGERATED_STEPS = 12, 220, 60


def _squared_distances(points: np.ndarray) -> np.ndarray:
    lengths = np.square(points).sum(1)
    distances = (lengths[:, None] + lengths - 2 * points @ points.T).clip(0)
    np.fill_diagonal(distances, np.inf)
    return distances


def map_points(points: np.ndarray) -> np.ndarray:
    """(N, D) to (N, 2), keeping near neighbours together."""
    points = (points - points.mean(0)) / (points.std(0) + 1e-9)
    if len(points) <= NEIGHBOURS or points.shape[1] <= 2:
        return np.pad(points, ((0, 0), (0, 1)))[:, :2]
    if points.shape[1] > 8:
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-9
    distances = _squared_distances(points)
    distances -= distances.min(1, keepdims=True)
    # Each point's bandwidth reaches its twelfth neighbour, in place of a search for a perplexity.
    affinity = np.exp(-2 * distances / (np.sort(distances)[:, [NEIGHBOURS - 1]] + 1e-9))
    affinity /= affinity.sum(1, keepdims=True)
    affinity = ((affinity + affinity.T) / 2).astype(np.float32)

    places = np.random.default_rng(0).normal(0, 0.01, (len(points), 2)).astype(np.float32)
    velocity = np.zeros_like(places)
    for step in range(STEPS):
        kernel = 1 / (1 + _squared_distances(places))
        pull = (4 if step < EXAGGERATED_STEPS else 1) * affinity
        forces = (pull - kernel * (len(points) / kernel.sum())) * kernel
        velocity = 0.8 * velocity + 0.5 * (forces @ places - forces.sum(1, keepdims=True) * places)
        places += velocity
    return places
