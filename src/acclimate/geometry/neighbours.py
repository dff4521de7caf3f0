"""Nearest neighbours, and the graph that they form."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors


def unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12), np.float32)


def nearest_in(
    known: np.ndarray, rows: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """(N, count) positions in `known` of each row's neighbours, and their distances.

    Without `rows`, they are those of the known rows themselves, each one left out of its own.
    """
    count = min(count, len(known) - (rows is None))
    distances, positions = NearestNeighbors(algorithm="brute").fit(known).kneighbors(rows, count)
    return positions, distances


def neighbour_graph(points: np.ndarray, count: int) -> sparse.csr_array:
    """Row-stochastic (N, N). Mutual neighbours weigh most, so hubs do not bridge classes."""
    size = len(points)
    if size < 2 or not count:
        return sparse.eye_array(size, dtype=np.float32, format="csr")
    index = nearest_in(points, None, count)[0]
    starts = np.arange(size + 1) * index.shape[1]
    links = sparse.csr_array((np.ones(index.size, np.float32), index.ravel(), starts), (size, size))
    weights = links * links.T + 0.1 * (links + links.T)
    return (sparse.diags_array(1 / weights.sum(1)) @ weights).tocsr()


def coherence(graph: sparse.csr_array, labels: np.ndarray) -> float:
    """How much more often than by chance neighbours share a label, from 0 to 1."""
    links = graph.tocoo()
    same = links.data[labels[links.row] == labels[links.col]].sum() / len(labels)
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    return float((same - chance) / max(1 - chance, 0.05))
