"""Coordinates in which distances between one domain's items mean something, whatever the units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from acclimate.data.domains import FROM_TARGET
from acclimate.models.heads import compressed, signed_root
from acclimate.models.priors import mixing_priors

# Coordinates in which distances between one domain's items mean something, whatever the units.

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


# The common space in which source and target features are compared.

SKEWED = 0.5
WHITENING_FLOOR = 0.003
"""Directions holding less than this share of the variance are noise, and are not magnified."""


def typical_length(rows: np.ndarray) -> float:
    return float(np.sqrt(np.square(rows).sum(1).mean())) + 1e-12


def plane_height(rows: np.ndarray) -> float:
    """Direction alone separates classes in many dimensions; in few, length matters too."""
    return typical_length(rows) * min(1, 8 / rows.shape[1])


def class_means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One row for each class that occurs."""
    return np.stack([rows[labels == label].mean(0) for label in np.unique(labels)])


@dataclass(frozen=True)
class Space:
    rooted: np.ndarray
    source_centre: np.ndarray
    target_centre: np.ndarray
    axes: np.ndarray
    """(features, components): per-feature scaling, then the principal axes of both domains."""
    variances: np.ndarray
    labelled: np.ndarray
    """(N, components): each source about its own centre, target items about the target's."""
    target: np.ndarray
    labels: np.ndarray
    sample_domain: np.ndarray
    means: np.ndarray
    """(classes, components), about the source's centre."""

    @cached_property
    def drift(self) -> float:
        """The squared gap between the domains' means, in units of the gap between classes.

        What a change in class shares or sampling noise would explain is left out.
        """
        evened = self.whitening(1)
        means = self.means * evened
        _, gap = mixing_priors(means, self.shift * evened)
        noise = (self.target * evened).var(0).sum() * (1 / len(self.target) + 1 / len(self.labels))
        return float(max(0, gap - noise) / (np.square(means).sum(1).mean() + 1e-12))

    @property
    def shift(self) -> np.ndarray:
        return np.asarray((self.target_centre - self.source_centre) @ self.axes)

    def whitening(self, strength: float) -> np.ndarray:
        """Per-component factors that even out the large variances, fully at strength 1."""
        floor = WHITENING_FLOOR * self.variances.sum() + 1e-12
        return np.asarray((1 + self.variances / floor) ** (-strength / 2), np.float32)


def _rooted(source: np.ndarray) -> np.ndarray:
    """Counts, energies and ReLU outputs are skewed, and compare better after a square root."""
    deviations = source - source.mean(0)
    skew = np.abs((deviations**3).mean(0)) / (deviations.std(0) ** 3 + 1e-30)
    skewed = np.median(skew) > SKEWED
    return np.asarray(skewed * (1e-3 * np.abs(source).mean(0) + 1e-6), np.float32)


def _class_signal(rows: np.ndarray, class_centres: np.ndarray) -> np.ndarray:
    """Each feature's correlation with the class, from 0 to 1."""
    return np.asarray(class_centres.std(0) / (rows.std(0) + 1e-30)).clip(1e-3, 1)


def usual_components(labels: np.ndarray) -> int:
    return int(np.clip(2 * (labels.max() + 1), 128, 512))


def common_space(
    labelled: np.ndarray,
    labels: np.ndarray,
    sample_domain: np.ndarray,
    target: np.ndarray,
    components: int | None = None,
    by_signal: bool = False,
) -> Space:
    """Features count equally, or `by_signal` as far as they tell the source's classes apart."""
    components = components or usual_components(labels)
    rooted = _rooted(labelled)
    labelled, target = signed_root(labelled, rooted), signed_root(target, rooted)
    from_source = sample_domain != FROM_TARGET
    # Centres weigh the classes equally, so that an imbalanced source does not look like a shift.
    means = np.zeros((labels.max() + 1, labelled.shape[1]), np.float32)
    means[np.unique(labels)] = class_means(labelled, labels)
    means[np.unique(labels[from_source])] = class_means(labelled[from_source], labels[from_source])
    source_centre, target_centre = means[np.unique(labels)].mean(0), target.mean(0)
    centred = labelled - target_centre
    for origin in np.unique(sample_domain[from_source]):
        own = sample_domain == origin
        centred[own] = labelled[own] - source_centre - (labelled[own] - means[labels[own]]).mean(0)

    spread = np.sqrt((centred[from_source].var(0) + target.var(0)) / 2)
    scale = 1 / np.where(spread > 1e-6 * np.abs(source_centre), spread, np.inf)
    if by_signal:
        scale *= _class_signal(centred[from_source], means[labels[from_source]])
    parts = centred * scale, (target - target_centre) * scale
    covariance = sum(part.T @ part / len(part) for part in parts)
    kept = [max(0, len(scale) - components), len(scale) - 1]
    variances, axes = linalg.eigh(covariance, subset_by_index=kept)
    return Space(
        rooted,
        source_centre,
        target_centre,
        scale[:, None] * axes,
        variances.clip(0),
        parts[0] @ axes,
        parts[1] @ axes,
        labels,
        sample_domain,
        (means - source_centre) * scale @ axes,
    )
