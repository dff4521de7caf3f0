"""What the held-out groups can say about one target, which they must resemble to say it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from acclimate.adapters.base import Adapter
from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.scaling import sample
from acclimate.geometry.shift import Shift, measure_shift
from acclimate.learners.feature_set import FeatureSet
from acclimate.selection.delivery import GroupGains
from acclimate.selection.groups.held_out import GroupScenario, HeldOutGroups
from acclimate.selection.outputs import HeldOut

FEWEST_GROUPS = 3
"""With fewer, nothing shows how much one group differs from the next."""
FURTHER_SIZE, FURTHER_GAP = 0.25, 1.5
"""How far beyond all the held-out groups a target's shift may lie, and be one of their kind."""
DISTINCT_GAP, NEARER_GAP = 1.1, 0.25
WIDER = 1.3
"""No mixture of groups varies this much more than the whole source. Other units do."""


def _variance(data: FeatureSet, rows: np.ndarray) -> float:
    """Of the typical feature, against the source's."""
    own, usual = (sample(some).var(0, dtype=np.float64) for some in (rows, data.source))
    return float(np.mean(np.minimum(own / (usual + 1e-30), 2)))


def _groups_within(source: HeldOutGroups, target: np.ndarray) -> float:
    """About how many groups a target holds. M of them show 1 - 1/M of the variance among groups."""
    data = source.fit.data
    single = [_variance(data, one.data.target) for one in source.singly]
    own, whole = _variance(data, target), _variance(data, data.source)
    most = np.median([len(one.groups) for one in source.pooled])
    if min(own, whole) <= max(single) or own > WIDER * whole:
        return 1
    share = (own - np.median(single)) / (whole - np.median(single))
    count = 1 / max(1 - share, 1 / max(2, most))
    return float(count) if round(count) > 1 else 1


@dataclass(frozen=True)
class GroupValidation:
    source: HeldOutGroups
    shift: Shift
    """The target's."""
    scenarios: list[GroupScenario]
    count: float
    """Of the groups in the target."""

    @classmethod
    def of(cls, source: HeldOutGroups, target: np.ndarray, is_one: bool = False) -> Self:
        """Groups that are adapted to together gain less than singly, so they are tried that way."""
        data = source.fit.data
        count = 1 if is_one or not len(target) else _groups_within(source, target)
        scenarios = source.pooled if count > 1 or source.have_one_class else source.singly
        return cls(source, measure_shift(data.source, target, data.measured), scenarios, count)

    def for_one_group(self, rows: np.ndarray) -> Self:
        """For a group of this target, which was adapted to with the others."""
        data = self.source.fit.data
        return replace(self, shift=measure_shift(data.source, rows, data.measured), count=1)

    @cached_property
    def _shifts(self) -> list[Shift]:
        return [one.data.shift for one in self.source.singly]

    @property
    def is_further(self) -> bool:
        is_plainer = self.shift.size > max(one.size for one in self._shifts) + FURTHER_SIZE
        is_remote = self.shift.gap > FURTHER_GAP * max(one.gap for one in self._shifts)
        return self.shift.significant and (is_plainer or is_remote)

    @property
    def is_nearer(self) -> bool:
        """As when the target is more items of the source's own groups."""
        least = min(one.gap for one in self._shifts)
        if least > DISTINCT_GAP:
            return 0 < self.shift.gap < 1 + NEARER_GAP * (least - 1)
        is_alike = self.shift.gap > 0 and not self.shift.significant and self.count > 1
        return is_alike and all(one.significant for one in self._shifts)

    @property
    def can_tell(self) -> bool:
        """A model that has labels from the target does better there than on a new group."""
        is_taught = FROM_TARGET in self.source.fit.data.sample_domain
        return len(self.scenarios) >= FEWEST_GROUPS and not is_taught

    @property
    def can_choose(self) -> bool:
        return self.can_tell and not self.is_nearer

    def can_try(self, adapter: Adapter | None) -> bool:
        return adapter is not None and adapter.suits(self.scenarios[0].data)

    def gains(self, adapter: Adapter) -> GroupGains | None:
        if not self.can_try(adapter):
            return None
        return GroupGains(tuple(one.gain(adapter) for one in self.scenarios), self.is_further)

    def by_group(self, adapter: Adapter | None) -> list[HeldOut]:
        return [own for one in self.scenarios for own in one.by_group(adapter)]
