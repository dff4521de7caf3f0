"""Per-domain scaling: the source-only model, with the target put into the source's units."""

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.domain_scaling import to_source_units
from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.learners.feature_set import FeatureSet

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
