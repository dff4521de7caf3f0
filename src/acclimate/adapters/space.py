"""The space in which source and target features are compared, and where the target sits in it.

A gap between the domains' means has two causes: the features have moved, or some classes have
become more common. Centring each domain removes both, which is right only for the first. Centring
by density mostly leaves the second alone.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import (
    COMPONENTS,
    SMALL_SAMPLE,
    class_means,
    neighbour_graph,
    plane_height,
    sample,
    squared_distances,
    typical_length,
    whitening,
)
from acclimate.models.heads import on_sphere, signed_root
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.linear import enough_for_linear, ridge_weights

SKEWED = 0.5
"""Above this median skew, features are compared by their square roots. That suits counts, energies
and ReLU outputs."""
DOMINANT = (1 / 3, 1 / 2)
"""The source's priors are ignored if its largest class has less than the first share, and used in
full above the second."""
USUAL_WHITENING = 0.5
RIDGE = 0.008
"""The penalty of ridge classifiers, for rows of about unit length whose weights add up to 1."""
BANDWIDTH = 0.25
"""The width of the density kernel, as a share of the mean squared distance between items."""


def usual_components(labels: np.ndarray) -> int:
    return int(np.clip(2 * (labels.max() + 1), COMPONENTS, 4 * COMPONENTS))


def first_priors(data: FeatureSet) -> np.ndarray:
    """Return the class priors to start from: the source's if one class dominates, otherwise even.

    A class with half of the items is usually a property of the task. Mild imbalance among many
    classes is mostly an accident of collection, and starting from it leaves small classes empty.
    """
    tempered = data.source_priors ** np.interp(data.source_priors.max(), DOMINANT, (0, 1))
    return np.asarray(tempered / tempered.sum(), np.float32)


def density_centre(rows: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of the rows, each weighed by one over the density around its `scores`."""
    some = sample(np.arange(len(rows)), SMALL_SAMPLE)
    distances, weights = squared_distances(scores[some], scores[some]), weights[some]
    weights = weights / weights.sum()
    kernel = np.exp(-distances / (BANDWIDTH * weights @ distances @ weights + 1e-9))
    return np.average(rows[some], 0, weights / (kernel @ weights + 1e-12))


def density_offset(
    source: np.ndarray,
    labels: np.ndarray,
    target: np.ndarray,
    priors: np.ndarray,
    to_scores: np.ndarray,
) -> np.ndarray:
    """Return the offset that moves the target onto the source, whatever its class priors are.

    Each item counts by one over the density around it, so a common class does not pull the centre
    its way. Density is measured among the class scores, `rows @ to_scores`, because in the many
    dimensions of the features it hardly varies. The source is centred in the same way, with the
    class `priors`, so that a class which is merely compact moves both centres alike.
    """
    weights = (priors / np.bincount(labels, minlength=len(priors)).clip(1))[labels]
    wanted = density_centre(source, source @ to_scores, weights)
    found = density_centre(target, target @ to_scores, np.ones(len(target)))
    return np.asarray(wanted - found, np.float32)


@dataclass(frozen=True, eq=False)
class Space:
    """Both domains along their common principal axes."""

    rooted: np.ndarray
    """For `signed_root`, which is applied to the features first."""
    source_centre: np.ndarray
    target_centre: np.ndarray
    axes: np.ndarray
    """(features, components)."""
    variances: np.ndarray
    labelled: np.ndarray
    """(N, components): each source about its own centre, and target items about the target's."""
    labels: np.ndarray
    from_target: np.ndarray
    """A mask of the labelled items that belong to the target."""
    target: np.ndarray
    means: np.ndarray
    """(classes, components), about the source's centre."""
    _graphs: dict[int, sparse.csr_array] = field(default_factory=dict, init=False)
    """Several candidates use the same graph. A projected space starts without any."""

    @classmethod
    def of(cls, data: FeatureSet, components: int) -> Self:
        data = enough_for_linear(data)
        labels, from_source = data.labels, data.sample_domain != FROM_TARGET
        deviations = data.source - data.source.mean(0)
        skew = np.abs((deviations**3).mean(0)) / (deviations.std(0) ** 3 + 1e-30)
        rooted = (np.median(skew) > SKEWED) * (1e-3 * np.abs(data.source).mean(0) + 1e-6)
        rows, target = signed_root(data.source, rooted), signed_root(data.target, rooted)

        # Centres weigh the classes equally, so that an imbalanced source is not taken for a shift.
        means = np.zeros((labels.max() + 1, rows.shape[1]), np.float32)
        means[np.unique(labels)] = class_means(rows, labels)
        means[np.unique(labels[from_source])] = class_means(rows[from_source], labels[from_source])
        centres = means[np.unique(labels)].mean(0), target.mean(0)
        centred = rows - centres[1]
        for origin in np.unique(data.sample_domain[from_source]):
            some = data.sample_domain == origin
            centred[some] = rows[some] - centres[0] - (rows[some] - means[labels[some]]).mean(0)

        spread = np.sqrt((centred[from_source].var(0) + target.var(0)) / 2)
        scale = 1 / np.where(spread > 1e-6 * np.abs(centres[0]), spread, np.inf)
        if data.unlearnt:  # Each feature counts only as far as it correlates with the class.
            signal = means[labels[from_source]].std(0) / (centred[from_source].std(0) + 1e-30)
            scale *= signal.clip(1e-3, 1)
        rows, target = centred * scale, (target - centres[1]) * scale
        covariance = rows.T @ rows / len(rows) + target.T @ target / len(target)
        kept = max(0, len(scale) - components), len(scale) - 1
        variances, axes = linalg.eigh(covariance, subset_by_index=kept)
        return cls(
            rooted,
            *centres,
            axes=scale[:, None] * axes,
            variances=variances.clip(0),
            labelled=rows @ axes,
            labels=labels,
            from_target=~from_source,
            target=target @ axes,
            means=(means - centres[0]) * scale @ axes,
        )

    def projected(self, mapping: np.ndarray, variances: np.ndarray) -> Self:
        """Return the space times a matrix, or a factor for each axis, with its new `variances`."""
        times = np.matmul if mapping.ndim == 2 else np.multiply
        names = "axes", "labelled", "target", "means"
        parts = {name: times(getattr(self, name), mapping) for name in names}
        return replace(self, variances=variances, **parts)

    def whitened(self, strength: float) -> Self:
        factors = whitening(self.variances, strength)
        return self.projected(factors, self.variances * factors**2)

    @cached_property
    def discriminant(self) -> np.ndarray:
        """The (components, classes) weights of a ridge classifier that weighs classes equally."""
        classes, counts = len(self.means), np.bincount(self.labels)
        roots = (classes * counts[self.labels, None]) ** -0.5
        rows = self.labelled / typical_length(self.labelled)
        codes = np.eye(classes)[self.labels] - 1 / classes
        return ridge_weights(rows * roots, codes * roots, [RIDGE])[0].astype(np.float32)

    def offset_by_density(self, priors: np.ndarray) -> np.ndarray:
        source, labels = self.labelled[~self.from_target], self.labels[~self.from_target]
        return density_offset(source, labels, self.target, priors, self.discriminant)

    def graph(self, neighbours: int) -> sparse.csr_array:
        """Return the graph that links each target item to those most like it."""
        if neighbours not in self._graphs:
            rows = self.whitened(USUAL_WHITENING).target
            points = on_sphere(rows, plane_height(rows))
            self._graphs[neighbours] = neighbour_graph(points, len(self.means), neighbours)
        return self._graphs[neighbours]
