"""Adapters that change units: each domain, or each group, is normalised by itself."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import FEWEST, SAMPLE_ITEMS, sample, without_tails
from acclimate.models.heads import Blend, Head, Mixture
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.learners.source_only import fit_again

MOST_DOUBT = 1
"""The `Diagnosis.doubt` from which the target is centred. Centring removes any true change in the
mean label, but that is seldom over one standard deviation. So it helps only where the shift could
mislead a model by more."""
WIDEST_SPREAD = 1.5
"""Scaling assumes that the label has the same spread in both domains. If the spread of the
predictions then differs from the source's by more than this factor, some shift remains."""

Pair = tuple[np.ndarray, np.ndarray]


def _moments(data: FeatureSet, rows: np.ndarray) -> Pair:
    """Return the means and deviations of the cells that are not missing."""
    rows = without_tails(rows)
    cells = np.ones(rows.shape)
    for value, flag in data.columns.gaps if data.columns else ():
        cells[:, value] *= np.where(rows[:, flag] > 0, 1e-9, 1)  # All of them may be missing.
    mean = np.average(rows, 0, cells)
    return mean, np.sqrt(np.average(np.square(rows - mean), 0, cells))


def _matching_units(data: FeatureSet, rows: np.ndarray, wanted: Pair) -> Pair:
    """Return (2, D) scales and offsets. Row 0 matches the wanted means; row 1 also the spreads."""
    (wanted_mean, wanted_spread), (mean, spread) = wanted, _moments(data, rows)
    # A column that is constant in either domain has no scale to compare.
    varies = (wanted_spread > 1e-6 * abs(wanted_mean)) & (spread > 1e-6 * abs(mean))
    ratio = np.where(varies & data.measured, wanted_spread / (spread + 1e-30), 1)
    scales = np.stack([np.ones(len(ratio)), ratio])
    return scales, (wanted_mean - scales * mean) * data.measured


def to_source_units(data: FeatureSet) -> Pair:
    """Return the `_matching_units` that map the target onto the source."""
    from_source = np.flatnonzero(data.sample_domain != FROM_TARGET)
    chosen = np.random.default_rng(data.seed).permutation(from_source)[:SAMPLE_ITEMS]
    wanted = _moments(data, data.source[chosen])
    return _matching_units(data, data.target[:SAMPLE_ITEMS], wanted)


class DomainScaling(Adapter):
    """Gives a classifier the target in the source's units.

    A change in spread may be real or not, so it averages predictions with and without rescaling it.
    """

    description = "rescaling the target's features to match the source's"

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        scales, offsets = to_source_units(data)
        return Mixture(scales=scales, offsets=offsets, parts=(source_only,))


def centring_obstacle(diagnosis: Diagnosis) -> str | None:
    """Return why the target should not be centred for a regression model, or None if it may be."""
    erased = "the target's labels may really be higher or lower, and adapting would undo that"
    return erased if diagnosis.doubt < MOST_DOUBT else None


class RescaledTarget(DomainScaling):
    """Gives a regression model the target with the source's means and spreads."""

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        is_repaired = 1 / WIDEST_SPREAD <= diagnosis.scaled_spread <= WIDEST_SPREAD
        unrepaired = "rescaling the target's features does not undo the shift"
        return centring_obstacle(diagnosis) or (None if is_repaired else unrepaired)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        scales, offsets = to_source_units(data)
        return Blend(scales=scales[-1], offsets=offsets[-1], parts=(source_only,))


# Adapters that are used only if they win on held-out groups.


@dataclass(frozen=True, eq=False)
class GroupScaling(Adapter):
    """Learns the model again with each of the source's groups in the same units.

    Scaling the target alone cannot repair a model that has learnt each site's offsets.
    """

    description = "rescaling each group's features to a common scale"

    source_only: CrossFit

    @cached_property
    def _scaled(self) -> CrossFit:
        """The model refitted on the same folds. The scaling uses no labels, so none can leak."""
        data = self.source_only.data
        rows, usual = data.source.copy(), _moments(data, sample(data.source, SAMPLE_ITEMS))
        for group in pd.Series(data.groups).groupby(data.groups).indices.values():
            if len(group) >= FEWEST:  # A smaller group's mean mostly reflects its labels.
                scales, offsets = _matching_units(data, sample(rows[group], SAMPLE_ITEMS), usual)
                rows[group] = rows[group] * scales[-1] + offsets[-1]
        return fit_again(replace(data, source=rows, target=rows[:0]))

    def suits(self, data: FeatureSet) -> bool:
        return not data.views and bool(data.measured.any())

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        """Rescale the target for the model that learnt from the same items as `source_only`."""
        plain, scaled = ([fit.head, *fit.fold_heads] for fit in (self.source_only, self._scaled))
        domains = replace(self._scaled.data, target=data.target)
        return RescaledTarget().fit(domains, scaled[plain.index(source_only)])


class Halfway(Adapter):
    """Averages an adapter with the source-only model, for a correction that suits only some sites.

    Where the two disagree, the more confident one decides.
    """

    def __init__(self, whole: Adapter) -> None:
        self.whole, self.description = whole, f"{whole.description}, at half strength"

    def suits(self, data: FeatureSet) -> bool:
        return not data.views and self.whole.suits(data)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        mean = Mixture if data.task.classes else Blend
        return mean((0.5, 0.5), parts=(source_only, self.whole.fit(data, source_only)))
