"""Coordinates in which distances between one domain's items mean something, whatever the units."""

from dataclasses import dataclass

import numpy as np

from acclimate.heads.base import compressed

SAMPLE = 4000
TAIL = 0.005
FURTHEST = 5
"""Deviations. Past that a cell is simply far off."""
COMPONENTS = 128
INDICATOR_SPREAD = 0.5
"""Standardising a rare category would make its few items remote from all others."""
NOISE_FLOOR = 0.003
"""Directions holding less than this share of the variance are not magnified by whitening."""


@dataclass(frozen=True)
class Scaler:
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaler":
        rows = sample(rows)
        centre, spread = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
        spread = np.where(spread > 1e-7 * np.abs(centre), spread, np.abs(centre).clip(1))
        spread = np.where(np.isin(rows, (0, 1)).all(0), INDICATOR_SPREAD, spread)
        return cls(centre.astype(np.float32), (1 / spread).astype(np.float32))

    def place(self, rows: np.ndarray) -> np.ndarray:
        return compressed((rows - self.centre) * self.scale)


def sample(rows: np.ndarray, most: int = SAMPLE) -> np.ndarray:
    """In random order, since files are often sorted."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:most]]


@dataclass(frozen=True)
class Axes:
    """The leading principal axes of some points."""

    directions: np.ndarray
    """(D, components)."""
    variances: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray) -> "Axes":
        from sklearn.utils.extmath import randomized_svd  # Slow to import.

        _, sizes, rows = randomized_svd(points, COMPONENTS, n_iter=2, random_state=0)
        return cls(rows[:COMPONENTS].T, sizes[:COMPONENTS] ** 2 / len(points))

    def whitened(self, strength: float) -> np.ndarray:
        """A projection, fully white at strength 1, under which the points' typical length is 1."""
        floor = NOISE_FLOOR * self.variances.sum() + 1e-12
        factors = (1 + self.variances / floor) ** (-strength / 2)
        length = np.sqrt(self.variances @ factors**2) + 1e-6
        return (self.directions * factors / length).astype(np.float32)


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    lengths = np.square(rows).sum(1)[:, None] + np.square(others).sum(1)
    return (lengths - 2 * rows @ others.T).clip(0)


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
