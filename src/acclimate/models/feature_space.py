"""Distances between items' features: coordinates, neighbours, and the size of a shift.

scikit-learn is imported only where it is used, since it is slow to load and `predict` does without.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg, sparse

from acclimate.models.heads import compressed

LARGE_SAMPLE = 4000
"""Enough items to measure the spread of each of a domain's features."""
SAMPLE_ITEMS, QUICK_SAMPLE = 3000, 1500
"""How many of a domain's items an adapter is fitted to, or a model is scored on. The smaller is for
work that is repeated many times: previews of an adapter, and the checks on the target."""
SMALL_SAMPLE = 1000
"""Enough for a mean, and few enough for work that grows with the square of the items."""
FEWEST = 10
"""The fewest items from which a domain's statistics are estimated."""
FEWEST_TARGET = 20
"""Fewer items form no clusters to adapt to, and are too few to test an adapter on."""
TAIL = 0.005
"""The share of a column's values at each end that does not count towards its spread."""
FURTHEST = 5
"""Standardised values are clipped at this many standard deviations."""
COMPONENTS = 128
INDICATOR_SPREAD = 0.5
"""The spread used for a 0/1 feature. Its true spread would put a rare category's items far away."""
NOISE_FLOOR = 0.003
"""Directions that hold less than this share of the variance are not magnified by whitening."""
NEIGHBOURS = 10


def sample(rows: np.ndarray, most: int = LARGE_SAMPLE) -> np.ndarray:
    """Return at most `most` rows, in random order because files are often sorted."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:most]]


def class_means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one row for each class that occurs."""
    return np.stack([rows[labels == label].mean(0) for label in np.unique(labels)])


# Coordinates in which distances mean something, whatever the features' units.


def divisors(spread: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the spreads, with infinity for a feature that varies only by rounding."""
    return np.where(spread > 1e-7 * np.abs(centre), spread, np.inf)


def without_tails(rows: np.ndarray) -> np.ndarray:
    """Clip each column's extreme values, so that one outlier cannot decide its spread."""
    return rows.clip(*np.quantile(rows, [TAIL, 1 - TAIL], axis=0, method="nearest"))


def standardised(
    rows: np.ndarray, measured: np.ndarray, like: np.ndarray | None = None
) -> np.ndarray:
    """Standardise the `measured` features by the statistics of `like`, or else by their own.

    The other features are 0/1 flags, and stay as they are.
    """
    like = without_tails(rows if like is None else like)
    centre = like.mean(0, dtype=np.float64)
    scaled = (rows - centre) / divisors(like.std(0, dtype=np.float64), centre)
    return np.where(measured, scaled.clip(-FURTHEST, FURTHEST), rows).astype(np.float32)


@dataclass(frozen=True)
class Scaler:
    """One domain's means and spreads, in the form that a head stores."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        rows = sample(rows)
        centre, spread = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
        spread = np.where(spread > 1e-7 * np.abs(centre), spread, np.abs(centre).clip(1))
        spread = np.where(np.isin(rows, (0, 1)).all(0), INDICATOR_SPREAD, spread)
        return cls(centre.astype(np.float32), (1 / spread).astype(np.float32))

    def place(self, rows: np.ndarray) -> np.ndarray:
        return compressed((rows - self.centre) * self.scale)


def whitening(variances: np.ndarray, strength: float) -> np.ndarray:
    """Return a factor for each principal component that evens out the large variances.

    At strength 1 it does so fully, and at 0 not at all.
    """
    floor = NOISE_FLOOR * variances.sum() + 1e-12
    return np.asarray((1 + variances / floor) ** (-strength / 2), np.float32)


@dataclass(frozen=True)
class Axes:
    """The leading principal axes of some points."""

    directions: np.ndarray
    """(features, components)."""
    variances: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> Self:
        from sklearn.utils.extmath import randomized_svd

        _, sizes, rows = randomized_svd(points, COMPONENTS, n_iter=2, random_state=0)
        return cls(rows[:COMPONENTS].T, sizes[:COMPONENTS] ** 2 / len(points))

    def whitened(self, strength: float) -> np.ndarray:
        """Return a projection with that `whitening`, under which a point's typical length is 1."""
        factors = whitening(self.variances, strength)
        length = np.sqrt(self.variances @ factors**2) + 1e-6
        return (self.directions * factors / length).astype(np.float32)


def unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12), np.float32)


def typical_length(rows: np.ndarray) -> float:
    return float(np.sqrt(np.square(rows).sum(1).mean())) + 1e-12


def plane_height(rows: np.ndarray) -> float:
    """Return the height from which `on_sphere` should project these rows.

    Direction alone separates classes in many dimensions. In few, length matters too.
    """
    return typical_length(rows) * min(1, 8 / rows.shape[1])


# Nearest neighbours, and the graph that they form.


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    lengths = np.square(rows).sum(1)[:, None] + np.square(others).sum(1)
    squares = 2 * rows @ others.T  # In place from here, since fresh memory costs more than sums do.
    return np.maximum(np.subtract(lengths, squares, out=squares), 0, out=squares)


def nearest_in(known: np.ndarray, rows: np.ndarray | None, count: int) -> tuple[np.ndarray, ...]:
    """Return the (N, count) positions in `known` of each row's neighbours, and their distances.

    Without `rows`, they are those of the known rows themselves, each one left out of its own.
    """
    from sklearn.neighbors import NearestNeighbors

    count = min(count, len(known) - (rows is None))
    return NearestNeighbors(algorithm="brute").fit(known).kneighbors(rows, count)[::-1]


def neighbour_graph(points: np.ndarray, classes: int, count: int = NEIGHBOURS) -> sparse.csr_array:
    """Return a row-stochastic (N, N) graph.

    Mutual neighbours weigh most, so that hubs do not bridge classes. With few items for each of
    the `classes` it takes fewer neighbours, since the others would belong to other classes.
    """
    size = len(points)
    if not (count := min(count, int(size / classes / 1.5))):
        return sparse.eye_array(size, dtype=np.float32, format="csr")
    index = nearest_in(points, None, count)[0]
    starts = np.arange(size + 1) * index.shape[1]
    links = sparse.csr_array((np.ones(index.size, np.float32), index.ravel(), starts), (size, size))
    weights = links * links.T + 0.1 * (links + links.T)
    return (sparse.diags_array(1 / weights.sum(1)) @ weights).tocsr()


def propagated(graph: sparse.csr_array, values: np.ndarray, share: float, steps: int) -> np.ndarray:
    """Smooth values by label propagation. Each item takes that `share` from its neighbours."""
    smoothed = values
    for _ in range(steps):
        smoothed = (1 - share) * values + share * (graph @ smoothed)
    return smoothed


def coherence(graph: sparse.csr_array, labels: np.ndarray) -> float:
    """Return how much more often than by chance neighbours share a label, from 0 to 1."""
    links = graph.tocoo()
    same = links.data[labels[links.row] == labels[links.col]].sum() / len(labels)
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    return float((same - chance) / max(1 - chance, 0.05))


# How far the target lies from the source, judged by their features alone.

USUAL = 0.9
"""An item is outside the source if it lies further from it than this share of its own items do."""
SIGNIFICANT = 3
"""A shift is significant if the domains' AUC is this many standard errors above chance."""


@dataclass(frozen=True)
class Shift:
    size: float = 0
    """From 0, where no classifier can separate the domains, to 1, where one always can."""
    outside: float = 0
    """The share of the target that is further from the source than source items are."""
    significant: bool = False
    gap: float = 0
    """A typical target item's distance to the source's items, over that of a source item."""


def _separation(rows: np.ndarray, in_target: np.ndarray) -> float:
    """Return a ridge classifier's AUC on held-out halves. Absolute values expose a new spread."""
    from sklearn.metrics import roc_auc_score

    rows, areas = np.hstack([rows, np.abs(rows)]), []
    for half in (0, 1):  # cross_val_score would take twice as long.
        held = np.arange(len(rows)) % 2 == half
        known = rows[~held] - rows[~held].mean(0)
        gram = known.T @ known + 0.05 * len(known) * np.eye(rows.shape[1])
        direction = linalg.solve(gram, known.T @ in_target[~held], assume_a="pos")
        areas.append(roc_auc_score(in_target[held], rows[held] @ direction))
    return float(np.mean(areas))


def measure_shift(source: np.ndarray, target: np.ndarray, measured: np.ndarray) -> Shift:
    """Compare samples of the two domains. `measured` marks the features that are not 0/1 flags."""
    if min(len(source), len(target)) < FEWEST:
        return Shift()
    generator = np.random.default_rng(0)
    source = source[generator.permutation(len(source))[:SMALL_SAMPLE]]
    target = target[generator.permutation(len(target))[:SMALL_SAMPLE]]
    rows, count = np.concatenate([source, target]).astype(np.float64), len(source)
    spread = rows[:count].std(0)
    spread = np.where(spread > 0, spread, rows.std(0) / FURTHEST)
    spread = np.where(measured & (spread > 0), spread, 1)
    rows = ((rows - rows[:count].mean(0)) / spread).clip(-FURTHEST, FURTHEST)
    if (width := rows.shape[1]) > 2 * COMPONENTS:
        # A random projection keeps distances, at a fraction of the cost.
        rows = rows @ generator.normal(0, width**-0.5, (width, 2 * COMPONENTS))
    area = _separation(rows, np.arange(len(rows)) >= count)
    chance_error = np.sqrt((1 / count + 1 / len(target)) / 12)

    squares = squared_distances(rows, rows[:count])
    np.fill_diagonal(squares, np.inf)
    # The third neighbour, so that duplicates do not make the source look dense.
    gaps = np.sqrt(np.partition(squares, 2, axis=1)[:, 2]) + 1e-3
    beyond = np.mean(gaps[count:] > np.quantile(gaps[:count], USUAL))
    return Shift(
        size=max(0, 2 * area - 1),
        outside=float(max(0, beyond - (1 - USUAL)) / USUAL),
        significant=bool(area - 0.5 > SIGNIFICANT * chance_error),
        gap=float(np.median(gaps[count:]) / np.median(gaps[:count])),
    )
