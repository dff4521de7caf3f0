"""Per-domain scaling: the source-only model, with the target put into the source's units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from acclimate.adapters.base import Adapter, Diagnosis, needs_groups, structure_obstacle
from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import sample
from acclimate.models.heads import Blend, Head, Mixture
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.learners.source_only import fit_again

# Per-domain scaling: the source-only model, with the target put into the source's units.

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


# Per-group scaling: a model learnt with each of the source's groups put into the same units.
#
# Scaling the target alone cannot repair a model that has learnt its sites' own offsets.

FEWEST = 10
"""A smaller group's mean says more about its labels than about its units."""


@dataclass(frozen=True, eq=False)
class GroupScaling(Adapter):
    description = "normalising each group by itself"

    source_only: CrossFit

    @cached_property
    def _scaled(self) -> CrossFit:
        """On the same folds. No label goes into a group's units, so they leak nothing."""
        data = self.source_only.data
        rows, usual = data.source.copy(), moments(data, sample(data.source, SAMPLE))
        for own in pd.Series(data.groups).groupby(data.groups).indices.values():
            if len(own) >= FEWEST:
                found = moments(data, sample(rows[own], SAMPLE))
                scales, offsets = matching_units(usual, found, data.measured)
                rows[own] = rows[own] * scales[-1] + offsets[-1]
        return fit_again(replace(data, source=rows, target=rows[:0]))

    def suits(self, data: FeatureSet) -> bool:
        return not data.views and bool(data.measured.any())

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return needs_groups(diagnosis)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        """`source_only` is the fit's head or a fold's, which says what may be learnt from."""
        plain, scaled = ([fit.head, *fit.fold_heads] for fit in (self.source_only, self._scaled))
        scales, offsets = to_source_units(
            replace(self._scaled.data, target=data.target, stated_priors=data.stated_priors)
        )
        return Blend(
            scales=scales[-1], offsets=offsets[-1], parts=(scaled[plain.index(source_only)],)
        )


# Half of another adapter's correction.


@dataclass(frozen=True)
class Halfway(Adapter):
    """The mean with the source-only model, for a correction that suits some sites and not others.

    Where the two differ, the surer one decides.
    """

    whole: Adapter

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.whole.description}, at half strength"

    def suits(self, data: FeatureSet) -> bool:
        return not data.views and self.whole.suits(data)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return needs_groups(diagnosis)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        mean = Mixture if data.task.classes else Blend
        return mean((0.5, 0.5), parts=(source_only, self.whole.fit(data, source_only)))

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        before = data.predict(source_only, data.target)
        return np.asarray(before + self.whole.preview(data, source_only)) / 2


# Per-domain scaling: the source-only model, with the target put into the source's units.

MOST_DOUBT = 1
"""In standard deviations of the label. Centring the target erases any true change in its mean
label, which is seldom that large. So it pays only once the shift could mislead a model by more."""
WIDEST_SPREAD = 1.5
"""Scaling assumes that the label is spread alike in both domains. If the predictions then spread
much more than the source's, something is left in the target that the model takes for the label."""


def centring_obstacle(diagnosis: Diagnosis) -> str | None:
    if diagnosis.doubt < MOST_DOUBT:
        return "the shift may reflect a real change in the label, which adapting would erase"
    return None


class RescaledTarget(Adapter):
    description = "normalising each domain by itself"

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        is_repaired = 1 / WIDEST_SPREAD <= diagnosis.scaled_spread <= WIDEST_SPREAD
        return centring_obstacle(diagnosis) or (
            None if is_repaired else "a change of units does not account for the shift"
        )

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        scales, offsets = to_source_units(data)
        return Blend(scales=scales[-1], offsets=offsets[-1], parts=(source_only,))
