"""Each held-out group as a target whose labels are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from acclimate.adapters.base import Adapter
from acclimate.adapters.group_scaling import GroupScaling
from acclimate.adapters.halfway import Halfway
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.data.splitters import BY_ROW, class_counts
from acclimate.geometry.scaling import sample
from acclimate.heads.base import Head
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.source_only import fit_again
from acclimate.selection.delivery import FEWEST_TARGET
from acclimate.selection.outputs import HeldOut
from acclimate.selection.scenarios import Scenario

MOST_GROUPS, MOST_ITEMS = 40, 1000
ONE_CLASS = 0.9
"""A group with this share of its items in one class has no class structure to adapt by."""


@dataclass(frozen=True)
class Group:
    numbers: np.ndarray
    """Its number, or those of several small groups that are taken together."""
    items: int
    positions: np.ndarray
    """Of a sample of its items, in the source."""


@dataclass(frozen=True)
class GroupScenario(Scenario):
    groups: list[Group]
    """Those in its target, in turn."""
    _previews: dict[Adapter, np.ndarray] = field(default_factory=dict)

    def predictions(self, adapter: Adapter | None) -> np.ndarray:
        """None stands for the source-only model. So does any, if the rest lacks a class."""
        if adapter is None or (self.data.task.classes and not self.data.source_priors.all()):
            return self.before
        if isinstance(adapter, Halfway):
            return np.asarray(self.before + self.predictions(adapter.whole)) / 2
        if adapter not in self._previews:
            self._previews[adapter] = adapter.preview(self.data, self.source_only)
        return self._previews[adapter]

    def gain(self, adapter: Adapter) -> float:
        return self.score(self.predictions(adapter)) - self.score(self.before)

    def by_group(self, adapter: Adapter | None) -> list[HeldOut]:
        ends = np.cumsum([len(group.positions) for group in self.groups])[:-1]
        parts = np.split(self.predictions(adapter), ends), np.split(self.truth, ends)
        return list(map(HeldOut, *parts))


@dataclass(frozen=True)
class _Fold:
    rest: FeatureSet
    head: Head
    groups: list[Group]


@dataclass(frozen=True)
class HeldOutGroups:
    """Nothing here depends on the real target, so it serves each of the target's groups."""

    fit: CrossFit
    names: tuple[str, ...]

    @classmethod
    def of(cls, fit: CrossFit | None, domains: Domains) -> Self | None:
        """A trained network has no `fit` on folds."""
        grouping = domains.grouping if domains.has_sites else None
        return cls(fit, grouping.names) if fit and grouping else None

    def _groups(self, fold: np.ndarray) -> list[Group]:
        """The largest. Those too small to score count as one, if they are most of the fold."""
        data = self.fit.data
        assert data.groups is not None
        groups, sizes = data.groups[fold], np.bincount(data.groups[fold])
        largest = np.argsort(-sizes, kind="stable")[: MOST_GROUPS // len(self.fit.folds)]
        masks = [groups == one for one in largest if sizes[one] >= FEWEST_TARGET]
        if (is_small := sizes[groups] < FEWEST_TARGET).mean() > 0.5:
            masks = [is_small]
        return [
            Group(np.unique(groups[mask]), int(mask.sum()), sample(fold[mask], MOST_ITEMS))
            for mask in masks
        ]

    @cached_property
    def _folds(self) -> list[_Fold]:
        folds = []
        for fold, head in zip(self.fit.folds, self.fit.fold_heads, strict=True):
            rest = self.fit.data.without(fold)
            # The real target's labelled items and views have no part in another target.
            rest = rest.with_source(np.flatnonzero(rest.sample_domain != FROM_TARGET))
            folds.append(_Fold(replace(rest, views={}), head, self._groups(fold)))
        return folds

    def _scenario(self, fold: _Fold, groups: list[Group]) -> GroupScenario:
        whole, each = self.fit.data, MOST_ITEMS // len(groups)
        groups = [replace(group, positions=group.positions[:each]) for group in groups]
        held = np.concatenate([group.positions for group in groups])
        truth, priors = whole.labels[held], None
        if whole.stated_priors is not None:
            priors = np.bincount(truth, minlength=whole.classes) / len(truth)
        data = replace(fold.rest, target=whole.source[held], stated_priors=priors)
        return GroupScenario(data, fold.head, truth, groups)

    @cached_property
    def singly(self) -> list[GroupScenario]:
        return [self._scenario(fold, [group]) for fold in self._folds for group in fold.groups]

    @cached_property
    def pooled(self) -> list[GroupScenario]:
        """Each fold's groups together, like a target that has several."""
        return [self._scenario(fold, fold.groups) for fold in self._folds]

    @cached_property
    def have_one_class(self) -> bool:
        """As patients do, who each have one diagnosis."""
        data = self.fit.data
        assert data.groups is not None
        counts = class_counts(data.task.strata(data.labels), data.groups)
        usual, own = counts.sum(0).max() / counts.sum(), counts.max(1).sum() / counts.sum()
        return bool(own - usual >= ONE_CLASS * (1 - usual))

    @cached_property
    def by_row(self) -> CrossFit:
        """For a target that is more items of the source's own groups."""
        return fit_again(replace(self.fit.data, groups=None, splitter=BY_ROW))

    @cached_property
    def _scaling(self) -> Adapter:
        return GroupScaling(self.fit)

    def own_adapters(self, usual: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """Those that nothing but held-out groups could vouch for."""
        found = {"group scaling": self._scaling, "half group scaling": Halfway(self._scaling)}
        if "ensemble" in usual:
            found["half ensemble"] = Halfway(usual["ensemble"])
        return found
