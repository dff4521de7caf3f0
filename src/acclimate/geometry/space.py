"""The common space in which source and target features are compared."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.priors import mixing_priors
from acclimate.heads.kernel import signed_root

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
