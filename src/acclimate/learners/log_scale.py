"""A linear learner on the logarithms of the quantities.

A site's own gain or unit multiplies them. On this scale that is a small offset, where on theirs
it would grow with every value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from acclimate.geometry.scaling import sample
from acclimate.heads.log_scale import LogScale, on_log_scale
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.feature_set import FeatureSet


@dataclass(frozen=True)
class OnLogScale(Learner):
    linear: Learner

    def suits(self, data: FeatureSet) -> bool:
        """An encoder's features are no quantities."""
        return data.columns is not None and bool(data.measured.any())

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        typical = np.ma.median(np.ma.masked_equal(np.abs(sample(data.source)), 0), 0).filled(0)
        units = (typical / 2 * data.measured).astype(np.float32)
        fit = self.linear.fit(replace(data, source=on_log_scale(data.source, units)), folds)
        head, *fold_heads = (LogScale(units, parts=(one,)) for one in (fit.head, *fit.fold_heads))
        return replace(
            fit,
            description=f"{fit.description} on a log scale",
            data=replace(data, task=fit.data.task),
            head=head,
            fold_heads=fold_heads,
        )
