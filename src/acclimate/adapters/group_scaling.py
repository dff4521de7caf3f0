"""Per-group scaling: a model learnt with each of the source's groups put into the same units.

Scaling the target alone cannot repair a model that has learnt its sites' own offsets.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from acclimate.adapters.base import Adapter, Diagnosis, needs_groups
from acclimate.adapters.domain_scaling import SAMPLE, matching_units, moments, to_source_units
from acclimate.geometry.scaling import sample
from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.source_only import fit_again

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
