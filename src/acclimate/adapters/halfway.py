"""Half of another adapter's correction."""

from dataclasses import dataclass

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis, needs_groups
from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.heads.mixture import Mixture
from acclimate.learners.feature_set import FeatureSet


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
