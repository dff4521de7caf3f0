"""Held-out groups of the source, such as sites or subjects, as trials of the shift to come.

Each group plays a target whose labels are known. That shows which adapters gain under a real
shift, and how much a model's score varies from one group to the next. Both carry over only to a
target that resembles those groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import stdtrit

from acclimate.adapters.base import NEGLIGIBLE, Adapter
from acclimate.adapters.scaling import GroupScaling, Halfway
from acclimate.console import counted
from acclimate.data.domains import FROM_TARGET
from acclimate.data.splitters import BY_ROW, as_strata, class_counts
from acclimate.models.feature_space import FEWEST_TARGET, SMALL_SAMPLE, Shift, measure_shift, sample
from acclimate.models.learners.base import CrossFit, FeatureSet, HeldOut
from acclimate.models.learners.source_only import fit_again
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import (
    USUAL_LEVEL,
    Regression,
    as_regression,
    conformal_reach,
)
from acclimate.selection.delivery import Candidate, GroupGains
from acclimate.selection.validation import Scenario
from acclimate.selection.verdict import Comparison, Verdict
from acclimate.store.summary import Estimate, Groups, GroupScore, Role, Word

# A model's accuracy or error on new groups, from how it varied over the held-out ones.

STEP = 0.1
"""In deviations of the label: a typical error, by which its size in the label's units is told."""


def _score(task: Task, group: HeldOut) -> float:
    """Return the accuracy, or for a number the mean absolute error."""
    loss = float(task.losses(group.probabilities, group.labels).mean())
    return 1 - loss if task.classes else loss


def _measured(task: Task, group: HeldOut) -> tuple[float, float]:
    """Return the accuracy or the logarithm of the error, and the variance that one item adds."""
    score, count = _score(task, group), len(group.labels)
    if task.classes:
        smoothed = (score * count + 2) / (count + 4)
        return score, smoothed * (1 - smoothed)
    errors = task.losses(group.probabilities, group.labels)
    return np.log(score + 1e-30), np.var(errors / (score + 1e-30))


def _expected(task: Task, predictions: np.ndarray) -> float:
    """Return the mean confidence. For a number, it is the logarithm of a small error's cost."""
    if isinstance(task, Classification):
        return float(task.decision.confidence(predictions).mean())
    low, high = (as_regression(task).numbers(predictions + step) for step in (-STEP, STEP))
    return float(np.log(np.mean(high - low) + 1e-30))


def forecast(
    task: Task, groups: Sequence[HeldOut], predictions: np.ndarray | None, count: float = 1
) -> Estimate:
    """Estimate the score on a target of `count` groups, or without `predictions` on any new group.

    The model's own predictions say how well it expects to do. The groups show how far off that
    expectation usually is, and this is Student's prediction interval for the next such gap.
    """
    gaps, noises = np.transpose([_measured(task, one) for one in groups])
    centre, items, number = 0.0, np.inf, len(groups)
    if predictions is not None:
        gaps = gaps - [_expected(task, one.probabilities) for one in groups]
        centre, items = _expected(task, predictions), len(predictions)
    # Groups that happen to agree are still no steadier than their own sampling noise.
    noise = float(np.mean(noises / [len(one.labels) for one in groups])) + 1e-12
    spread = max(float(np.var(gaps, ddof=1)), noise)
    among = max(spread - noise, noise)
    variance = among / count + noises.mean() / items + spread / number
    centre += gaps.mean()
    if not task.classes:  # Several groups have the mean error, which lies above the median one.
        centre += among / 2 * (1 - 1 / count)
    margin = stdtrit(number - 1, (1 + USUAL_LEVEL) / 2) * np.sqrt(variance)
    three = centre + margin * np.arange(-1, 2)
    low, middle, high = (three.clip(0, 1) if task.classes else np.exp(three)).tolist()
    return Estimate(**{"accuracy" if task.classes else "error": middle}, interval=(low, high))


# Each held-out group as a target whose labels are known.

MOST_GROUPS = 40
ONE_CLASS = 0.9
"""A group with this share of its items in one class has no class structure to adapt by."""


def joint_name(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {counted(len(names) - 1, 'other')}"


@dataclass(frozen=True)
class Group:
    numbers: np.ndarray
    """Its number, or those of several small groups that are taken together."""
    items: int
    positions: np.ndarray
    """Of a sample of its items, in the source."""


GroupScenarios = list[tuple[Scenario, list[Group]]]
"""Each scenario with the groups whose items, in turn, make up its target."""


@dataclass(frozen=True)
class HeldOutGroups:
    """The source's groups. Nothing here depends on the target, so it serves every part of that."""

    fit: CrossFit
    names: tuple[str, ...]

    def _groups_in(self, fold: np.ndarray) -> list[Group]:
        """Return the fold's largest groups, or its tiny ones as one if they hold most of it."""
        assert self.fit.data.groups is not None
        groups = self.fit.data.groups[fold]
        sizes = np.bincount(groups)
        largest = np.argsort(-sizes, kind="stable")[: MOST_GROUPS // len(self.fit.folds)]
        masks = [groups == one for one in largest if sizes[one] >= FEWEST_TARGET]
        if (is_small := sizes[groups] < FEWEST_TARGET).mean() > 0.5:
            masks = [is_small]
        return [Group(np.unique(groups[m]), int(m.sum()), sample(fold[m])) for m in masks]

    @cached_property
    def _rests(self) -> list[FeatureSet]:
        """What each fold's scenarios learn from. The real target's labels and views are no part."""
        rests = (replace(self.fit.data.without(fold), views={}) for fold in self.fit.folds)
        return [one.with_source(np.flatnonzero(one.sample_domain != FROM_TARGET)) for one in rests]

    def _scenarios(self, are_pooled: bool) -> GroupScenarios:
        fit, found = self.fit, GroupScenarios()
        for fold, head, rest in zip(fit.folds, fit.fold_heads, self._rests, strict=True):
            in_fold = self._groups_in(fold)
            for groups in [in_fold] if are_pooled else [[group] for group in in_fold]:
                most = SMALL_SAMPLE // len(groups)
                groups = [replace(group, positions=group.positions[:most]) for group in groups]
                held = np.concatenate([group.positions for group in groups])
                scenario = Scenario.of(rest, head, fit.data.source[held], fit.data.labels[held])
                found.append((scenario, groups))
        return found

    @cached_property
    def singly(self) -> GroupScenarios:
        return self._scenarios(are_pooled=False)

    @cached_property
    def pooled(self) -> GroupScenarios:
        """Each fold's groups together, like a target that has several."""
        return self._scenarios(are_pooled=True)

    @cached_property
    def have_one_class(self) -> bool:
        """Whether each group has a single class, as patients do who each have one diagnosis."""
        assert self.fit.data.groups is not None
        counts = class_counts(as_strata(self.fit.data.labels), self.fit.data.groups)
        overall, within = counts.sum(0).max() / counts.sum(), counts.max(1).sum() / counts.sum()
        return bool(within - overall >= ONE_CLASS * (1 - overall))

    @cached_property
    def by_row(self) -> CrossFit:
        """The source-only model, tested on further items of the groups that it learnt from."""
        return fit_again(replace(self.fit.data, groups=None, splitter=BY_ROW))

    @cached_property
    def _scaling(self) -> Adapter:
        return GroupScaling(self.fit)

    def with_group_adapters(self, usual: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """Add the adapters that only held-out groups can vouch for. The gentlest stays last."""
        added = {"group scaling": self._scaling, "half group scaling": Halfway(self._scaling)}
        *bolder, gentlest = usual.items()
        return dict([*bolder, *added.items(), gentlest])

    def count_within(self, target: np.ndarray) -> float:
        """Estimate how many groups a target holds. M show 1 - 1/M of the variance among groups."""
        usual = sample(self.fit.data.source).var(0, dtype=np.float64)

        def variance(rows: np.ndarray) -> float:
            ratios = sample(rows).var(0, dtype=np.float64) / (usual + 1e-30)
            return float(np.mean(np.minimum(ratios, 2)))

        single = [variance(scenario.data.target) for scenario, _ in self.singly]
        of_target, whole = variance(target), variance(self.fit.data.source)
        if min(of_target, whole) <= max(single):
            return 1
        most = np.median([len(groups) for _, groups in self.pooled])
        share = (of_target - np.median(single)) / (whole - np.median(single))
        count = 1 / max(1 - share, 1 / max(2, most))
        return float(count) if round(count) > 1 else 1


# What the held-out groups can say about one target.

FEWEST_GROUPS = 3
"""With fewer, nothing shows how much one group differs from the next."""
LEAST_CHANGE = 0.05
"""Of the predictions. With fewer changed, no gain is large enough to claim without labels."""
FURTHER_GAP = 1.5
"""A target whose `Shift.gap` is this many times that of any held-out group is not of their kind."""
ASSUMPTIONS = (
    "These figures are estimates, made without any target labels. They come from tests on groups "
    "of the source that were held out from training. They assume that the target differs from "
    "those groups no more than they differ from each other, in its labels and in its features."
)
FURTHER = (
    "The target differs from the source more than any held-out group does, so the results on those "
    "groups say little about the target."
)
NEARER = (
    "The target is closer to the source than any held-out group is, so it probably holds more "
    "items of the same groups. The estimate assumes that, but its range allows for a new group too."
)


def _spanning(main: Estimate, other: Estimate) -> Estimate:
    ends = *main.interval, *other.interval
    return main.changed(interval=(min(ends), max(ends)))


def _reach(task: Regression, groups: list[HeldOut]) -> float:
    """Return the reach of a number's intervals on a new group. Every group weighs the same."""
    errors = np.concatenate([task.errors(one.probabilities, one.labels) for one in groups])
    sizes = np.array([len(one.labels) for one in groups])
    return conformal_reach(errors, task.level, np.repeat(1 / sizes, sizes))


def _weighed(verdict: Verdict, gains: GroupGains) -> Verdict:
    """Let the groups say how likely a gain is, and claim it if they win and none lost."""
    better, worse = (int(np.sum(way * np.array(gains.each) > 0)) for way in (1, -1))
    result = f"did better in {better} and worse in {worse}"
    said = (
        f"In {counted(len(gains.each), 'test')} on held-out groups of the source, adapting "
        f"{result if better or worse else 'made no difference'}."
    )
    if verdict.chance_helped is None:
        return verdict.adding(said)
    # The same method gains nothing on a target that it leaves almost as it was.
    is_moved = verdict.signals.get("changed", 1) >= LEAST_CHANGE
    is_consistent = gains.wins and min(gains.each) > -NEGLIGIBLE
    word: Word = "helped" if is_consistent and is_moved else "unsure"
    return replace(verdict, word=word, chance_helped=gains.chance).adding(said)


@dataclass(frozen=True)
class GroupValidation:
    source: HeldOutGroups
    target: np.ndarray
    """The features of a sample of it."""
    scenarios: GroupScenarios
    count: float
    """Of the groups in the target."""

    @classmethod
    def of(cls, source: HeldOutGroups, target: np.ndarray, is_one_group: bool) -> Self:
        """Choose the scenarios that resemble this target.

        Groups that are adapted to together gain less than singly. So for a target that seems to
        hold several, the held-out ones are pooled too.
        """
        count = 1 if is_one_group or not len(target) else source.count_within(target)
        are_pooled = count > 1 or source.have_one_class
        return cls(source, target, source.pooled if are_pooled else source.singly, count)

    @cached_property
    def _shifts(self) -> tuple[Shift, list[Shift]]:
        """The target's shift from the source, and that of each held-out group."""
        data = self.source.fit.data
        usual = [scenario.data.shift for scenario, _ in self.source.singly]
        return measure_shift(data.source, self.target, data.measured), usual

    @property
    def is_further(self) -> bool:
        """Whether the target lies clearly further from the source than any held-out group."""
        shift, usual = self._shifts
        return shift.significant and shift.gap > FURTHER_GAP * max(one.gap for one in usual)

    @property
    def is_nearer(self) -> bool:
        """Whether it lies clearly nearer, as more items of the source's own groups would."""
        shift, usual = self._shifts
        is_alike = shift.gap > 0 and not shift.significant and self.count > 1
        return is_alike and all(one.significant for one in usual)

    @property
    def can_tell(self) -> bool:
        """Whether there are enough groups to go by, and the model has no labels from the target.

        With such labels it would beat its score on any new group.
        """
        is_taught = FROM_TARGET in self.source.fit.data.sample_domain
        return len(self.scenarios) >= FEWEST_GROUPS and not is_taught

    def _can_try(self, adapter: Adapter | None) -> bool:
        return adapter is not None and adapter.suits(self.scenarios[0][0].data)

    def gains(self, adapter: Adapter) -> GroupGains | None:
        if not self._can_try(adapter):
            return None
        return GroupGains(tuple(one.gain(adapter) for one, _ in self.scenarios), self.is_further)

    def _by_group(self, adapter: Adapter | None) -> list[HeldOut]:
        """Return an adapter's predictions for each group, or for None the source-only model's."""
        found: list[HeldOut] = []
        for scenario, groups in self.scenarios:
            ends = np.cumsum([len(group.positions) for group in groups])[:-1]
            predictions = np.split(scenario.predictions(adapter), ends)
            found += map(HeldOut, predictions, np.split(scenario.truth, ends))
        return found

    def _among_known_groups(self, task: Task) -> Estimate:
        """Estimate the score on further items of the source's groups, from slices of those."""
        fit = self.source.by_row
        count, labels = min(FEWEST_GROUPS * len(fit.folds), len(fit.held)), fit.held_out_labels
        parts = [HeldOut(fit.held_out[n::count], labels[n::count]) for n in range(count)]
        return forecast(task, parts, fit.data.predict(fit.head, self.target))

    def revised(
        self,
        verdict: Verdict,
        tasks: Mapping[Role, Task],
        comparison: Comparison | None,
        best: Candidate | None,
    ) -> Verdict:
        """Revise a verdict that went by the target's features alone, where the groups can tell.

        With no `comparison` there is no target, and the estimate is for any one new group.
        """
        if not self.can_tell:
            return verdict
        adapters: dict[Role, Adapter | None] = {"baseline": None}
        if best is None or self._can_try(best.adapter):
            adapters["adapted"] = best.adapter if best else None
        estimates, reaches = dict(verdict.estimates), dict(verdict.reaches)
        for role, adapter in adapters.items():
            task, groups = tasks[role], self._by_group(adapter)
            predictions = getattr(comparison, role).probabilities if comparison else None
            found = forecast(task, groups, predictions, self.count)
            if self.is_further:
                found = _spanning(estimates[role], found)
            elif self.is_nearer:
                found = _spanning(self._among_known_groups(task), found)
            elif isinstance(task, Regression):
                reaches[role] = _reach(task, groups)
            estimates[role] = found
        verdict = replace(verdict, estimates=estimates, reaches=reaches)
        if self.is_further or self.is_nearer:
            return verdict.adding(FURTHER if self.is_further else NEARER)
        if "adapted" in adapters and comparison:
            verdict = replace(verdict, assumptions=ASSUMPTIONS)
            return _weighed(verdict, best.on_groups) if best and best.on_groups else verdict
        return verdict

    def findings(self, old: Task, new: Task, best: Candidate | None) -> Groups:
        """Return both models' scores on each held-out group, in the source's order."""
        adapter = best.adapter if best and self._can_try(best.adapter) else None
        groups = [group for _, some in self.scenarios for group in some]
        rows = zip(groups, self._by_group(None), self._by_group(adapter), strict=True)
        held_out = [
            GroupScore(
                name=joint_name([self.source.names[number] for number in group.numbers]),
                items=group.items,
                baseline=_score(old, before),
                adapted=_score(new, after) if adapter else None,
            )
            for group, before, after in sorted(rows, key=lambda row: row[0].numbers[0])
        ]
        return Groups(held_out=held_out, adapter=adapter.description if adapter else None)
