"""Nearest neighbours by cosine, a block of rows at a time."""

import numpy as np
import torch
from scipy import sparse

from acclimate.data.pool import blocks

TAIL = 0.005
FURTHEST = 5
"""Deviations. Past that a cell is simply far off."""


def unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12), np.float32)


def nearest(points: np.ndarray, count: int) -> np.ndarray:
    """(N, count) positions of each unit-length row's nearest other rows."""
    rows, found = torch.from_numpy(points), []
    for index in blocks(len(rows), 512):
        similarity = rows[index] @ rows.T
        similarity[np.arange(len(index)), index] = -torch.inf
        found.append(similarity.topk(min(count, len(rows) - 1)).indices)
    return torch.cat(found).numpy()


def neighbour_graph(points: np.ndarray, count: int) -> sparse.csr_array:
    """Row-stochastic (N, N). Mutual neighbours weigh most, so hubs do not bridge classes."""
    size = len(points)
    if size < 2 or not count:
        return sparse.eye_array(size, dtype=np.float32, format="csr")
    index = nearest(points, count)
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


def standardised(
    rows: np.ndarray, measured: np.ndarray, like: np.ndarray | None = None
) -> np.ndarray:
    """`measured` features in deviations of `like`, or else their own. The rest are 0 or 1."""
    like = rows if like is None else like
    # Or one wild cell would squash its whole column.
    like = like.clip(*np.quantile(like, [TAIL, 1 - TAIL], axis=0, method="nearest"))
    centre, spread = like.mean(0, dtype=np.float64), like.std(0, dtype=np.float64)
    scaled = (rows - centre) / np.where(spread > 1e-7 * np.abs(centre), spread, np.inf)
    return np.where(measured, scaled.clip(-FURTHEST, FURTHEST), rows).astype(np.float32)


def nearest_in(known: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(N, count) positions in `known` of each row's Euclidean neighbours, and their distances."""
    distances = torch.cdist(torch.from_numpy(rows), torch.from_numpy(known))
    found = distances.topk(min(count, len(known)), largest=False)
    return found.indices.numpy(), found.values.numpy()
