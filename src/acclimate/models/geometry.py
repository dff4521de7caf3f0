"""Nearest neighbours, and the graph that they form."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from acclimate.models.feature_space import FURTHEST

# Nearest neighbours, and the graph that they form.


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


# How far the target lies from the source, judged by their features alone.

SAMPLE = 1000
FEWEST = 10
WIDEST = 256
USUAL = 0.9
SIGNIFICANT = 3
"""Standard errors by which the domains must be told apart better than by chance."""


@dataclass(frozen=True)
class Shift:
    size: float = 0
    """From 0, where no classifier tells the domains apart, to 1, where one always does."""
    outside: float = 0
    """The share of the target that is further from the source than source items are."""
    significant: bool = False
    gap: float = 0
    """A typical target item's distance to the source's items, over that of one of their own."""


def _scaled(
    source: np.ndarray, target: np.ndarray, measured: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Both domains in one array, in the source's deviations."""
    rows = np.concatenate([source, target]).astype(np.float64)
    spread = source.std(0, dtype=np.float64)
    spread = np.where(spread > 0, spread, rows.std(0) / FURTHEST)
    spread = np.where(measured & (spread > 0), spread, 1)
    rows = ((rows - source.mean(0, dtype=np.float64)) / spread).clip(-FURTHEST, FURTHEST)
    if rows.shape[1] > WIDEST:  # A random projection keeps distances, at a fraction of the cost.
        rows = rows @ generator.normal(0, rows.shape[1] ** -0.5, (rows.shape[1], WIDEST))
    return rows


def _separation(rows: np.ndarray, in_target: np.ndarray) -> float:
    """Of a ridge classifier on held-out halves. Absolute values expose a change in spread."""
    rows = np.concatenate([rows, np.abs(rows)], 1)
    areas = []
    for half in (0, 1):
        held = np.arange(len(rows)) % 2 == half
        known = rows[~held] - rows[~held].mean(0)
        gram = known.T @ known + 0.05 * len(known) * np.eye(rows.shape[1])
        direction = linalg.solve(gram, known.T @ in_target[~held], assume_a="pos")
        areas.append(roc_auc_score(in_target[held], rows[held] @ direction))
    return float(np.mean(areas))


def measure_shift(source: np.ndarray, target: np.ndarray, measured: np.ndarray) -> Shift:
    """`measured` marks the features that are quantities; the others are 0 or 1."""
    if min(len(source), len(target)) < FEWEST:
        return Shift()
    generator = np.random.default_rng(0)
    source, target = (rows[generator.permutation(len(rows))[:SAMPLE]] for rows in (source, target))
    rows, count = _scaled(source, target, measured, generator), len(source)
    area = _separation(rows, np.arange(len(rows)) >= count)
    chance_error = np.sqrt((1 / count + 1 / len(target)) / 12)

    lengths = np.square(rows).sum(1)
    squares = lengths[:, None] + lengths[:count] - 2 * rows @ rows[:count].T
    np.fill_diagonal(squares, np.inf)
    # The third neighbour, so that duplicates do not make the source look dense.
    gaps = np.sqrt(np.partition(squares, 2, axis=1)[:, 2].clip(0)) + 1e-3
    beyond = np.mean(gaps[count:] > np.quantile(gaps[:count], USUAL))
    return Shift(
        size=max(0, 2 * area - 1),
        outside=float(max(0, beyond - (1 - USUAL)) / USUAL),
        significant=bool(area - 0.5 > SIGNIFICANT * chance_error),
        gap=float(np.median(gaps[count:]) / np.median(gaps[:count])),
    )
