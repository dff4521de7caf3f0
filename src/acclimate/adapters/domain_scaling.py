"""Per-domain scaling: the source-only model, with the target put into the source's units."""

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis, structure_obstacle
from acclimate.data.domains import FROM_TARGET
from acclimate.heads.base import Head
from acclimate.heads.mixture import Mixture
from acclimate.learners.feature_set import FeatureSet

SAMPLE = 3000
TAIL = 0.01
MOSTLY_OUTSIDE = 0.9
"""Only then can the target not be another selection from the source's own population."""


def moments(data: FeatureSet, rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """(2, D) means and deviations of the cells that are not missing. Outliers are reined in."""
    rows = rows.clip(*np.quantile(rows, [TAIL, 1 - TAIL], axis=0, method="nearest"))
    cells = np.ones(rows.shape) * (1 if weights is None else weights[:, None])
    for value, flag in data.columns.gaps if data.columns else ():
        cells[:, value] *= np.where(rows[:, flag] > 0, 1e-9, 1)  # All of them may be missing.
    mean = np.average(rows, 0, cells)
    return np.stack([mean, np.sqrt(np.average(np.square(rows - mean), 0, cells))])


def matching_units(
    wanted: np.ndarray, own: np.ndarray, measured: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(2, D) scales and offsets from `own` moments to the `wanted`: by means, and spreads too."""
    (wanted_mean, wanted_spread), (mean, spread) = wanted, own
    # A column that is constant in either domain has no scale to compare.
    varies = (wanted_spread > 1e-6 * abs(wanted_mean)) & (spread > 1e-6 * abs(mean))
    ratio = np.where(varies & measured, wanted_spread / (spread + 1e-30), 1)
    scales = np.stack([np.ones(len(ratio)), ratio])
    return scales, (wanted_mean - scales * mean) * measured


def to_source_units(data: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """The `matching_units` that map the target onto the source."""
    generator, priors = np.random.default_rng(data.seed), data.stated_priors
    chosen = generator.permutation(np.flatnonzero(data.sample_domain != FROM_TARGET))[:SAMPLE]
    weights = None
    if priors is not None:
        weights = (priors / data.source_priors.clip(1e-9))[data.labels[chosen]] + 1e-9
    wanted, own = moments(data, data.source[chosen], weights), moments(data, data.target[:SAMPLE])
    return matching_units(wanted, own, data.measured)


class DomainScaling(Adapter):
    """A change in spread may be real or not, so it averages the predictions under both views."""

    description = "normalising each domain by itself"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        inside = "the target may be just another selection from the source's population"
        return structure_obstacle(diagnosis) or (
            inside if diagnosis.outside < MOSTLY_OUTSIDE else None
        )

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        scales, offsets = to_source_units(data)
        return Mixture(scales=scales, offsets=offsets, parts=(source_only,))
