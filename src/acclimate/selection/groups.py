"""A model's accuracy or error on new groups, from how it varied over the held-out ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import stdtrit

from acclimate.adapters.base import Adapter
from acclimate.adapters.scaling import GroupScaling, Halfway
from acclimate.console import counted
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.data.splitters import BY_ROW, class_counts
from acclimate.models.feature_space import sample
from acclimate.models.geometry import Shift, measure_shift
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.learners.source_only import fit_again
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Regression, as_regression, conformal_reach
from acclimate.selection.delivery import FEWEST_TARGET, Candidate, GroupGains
from acclimate.selection.regression import absolute_errors
from acclimate.selection.selector import Judged
from acclimate.selection.validation import Scenario
from acclimate.selection.verdict import FEWEST_ITEMS, LEAST_CHANGE, Comparison, HeldOut, Verdict
from acclimate.store.summary import Estimate, Groups, GroupScore

# A model's accuracy or error on new groups, from how it varied over the held-out ones.
#
# It is a prediction interval of a line through the groups: how a model did on each, against how
# it expected to do by its own predictions. It assumes that the target is one more such group.

LEVEL = 0.9
SLOPE_DOUBT = 0.5
"""The slope is 1 for a calibrated model. A few groups may move it only by about this much."""
STEP = 0.1
"""In deviations of the label: a typical error, by which its size in the label's units is told."""


def item_scores(task: Task, held_out: HeldOut) -> np.ndarray:
    """1 or 0 for a right or wrong class, and for a number its absolute error."""
    if isinstance(task, Classification):
        return (task.decision.choose(held_out.probabilities) == held_out.labels).astype(float)
    return absolute_errors(as_regression(task), held_out)


def _expected(task: Task, predictions: np.ndarray) -> float:
    """Mean confidence. For a number, the logarithm of what a small error in score would cost."""
    if isinstance(task, Classification):
        return float(task.decision.confidence(predictions).mean())
    low, high = (as_regression(task).numbers(predictions + step) for step in (-STEP, STEP))
    return float(np.log(np.mean(high - low) + 1e-30))


def _measured(task: Task, held_out: HeldOut) -> tuple[float, float]:
    """Accuracy, or the logarithm of the error; and the variance that one item gives to that."""
    scores = item_scores(task, held_out)
    if task.classes:
        smoothed = (scores.sum() + 2) / (len(scores) + 4)
        return scores.mean(), smoothed * (1 - smoothed)
    mean = scores.mean() + 1e-30
    return np.log(mean), np.var(scores / mean)


def forecast(
    task: Task, groups: Sequence[HeldOut], predictions: np.ndarray | None, count: float = 1
) -> Estimate:
    """For a target of `count` groups with these `predictions`, or else for any one new group."""
    y, noises = np.transpose([_measured(task, one) for one in groups])
    sizes, number = np.array([len(one.labels) for one in groups]), len(groups)
    x, own, items = np.zeros(number), 0.0, np.inf
    if predictions is not None:
        x = np.array([_expected(task, one.probabilities) for one in groups])
        x, own, items = x - x.mean(), _expected(task, predictions) - x.mean(), len(predictions)

    # Groups that happen to agree are still no steadier than their own sampling noise.
    noise = float(np.mean(noises / sizes)) + 1e-12
    prior = max(np.var(y - x, ddof=1), noise) / SLOPE_DOUBT**2
    slope = np.clip((x @ y + prior) / (x @ x + prior), 0, 1.5)
    spread = max(np.var(y - slope * x, ddof=1), noise)
    among = max(spread - noise, noise)
    of_line = spread * (1 / number + own**2 / (x @ x + prior))
    variance = among / count + noises.mean() / items + of_line
    centre = y.mean() + slope * own
    if not task.classes:  # Several groups have the mean error, which lies above the median one.
        centre += among / 2 * (1 - 1 / count)
    three = centre + stdtrit(number - 1, (1 + LEVEL) / 2) * np.sqrt(variance) * np.arange(-1, 2)
    low, middle, high = (three.clip(0, 1) if task.classes else np.exp(three)).tolist()
    return Estimate(**{"accuracy" if task.classes else "error": middle}, interval=(low, high))


# Each held-out group as a target whose labels are known.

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


# What the held-out groups can say about one target, which they must resemble to say it.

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


# The verdict and the estimates, once the held-out groups have had their say.

ASSUMPTIONS = (
    "These are estimates made without any target labels, from how the models did on groups of the "
    "source that they had not seen. They assume that the target differs from those groups no more "
    "than they differ from each other, in its labels as well as in its features."
)
FURTHER = (
    "The target lies further from the source than any held-out group did, so the estimate cannot "
    "rest on them."
)
NEARER = (
    "The target lies nearer the source than any held-out group did, as more items of the same "
    "groups would. The estimate is for such items, and its interval reaches to that of a new group."
)


def _spanning(main: Estimate, other: Estimate) -> Estimate:
    ends = *main.interval, *other.interval
    return main.changed(interval=(min(ends), max(ends)))


def _with_reach(task: Task, groups: list[HeldOut]) -> Task:
    """A number's intervals, from errors that already are those of a new group."""
    if not isinstance(task, Regression):
        return task
    errors = np.concatenate([task.errors(one.probabilities, one.labels) for one in groups])
    sizes = np.array([len(one.labels) for one in groups])
    return replace(task, reach=conformal_reach(errors, task.level, np.repeat(1 / sizes, sizes)))


def _among_known_groups(validation: GroupValidation, task: Task, rows: np.ndarray) -> Estimate:
    fit = validation.source.by_row
    ends = np.cumsum(list(map(len, fit.folds)))[:-1]
    folds = map(HeldOut, np.split(fit.held_out, ends), np.split(fit.held_out_labels, ends))
    # One fold does for many rows, and its parts then show the noise.
    parts = [
        HeldOut(fold.probabilities[start::3], fold.labels[start::3])
        for fold in folds
        for start in range(min(3, len(fold.labels)))
    ]
    return forecast(task, parts, fit.data.predict(fit.head, rows))


def _weighed(verdict: Verdict, gains: GroupGains) -> Verdict:
    """The groups may prove a gain that the checks cannot see, or disprove one that they do."""
    better, worse = (int(np.sum(way * np.array(gains.each) > 0)) for way in (1, -1))
    said = (
        f"Of {counted(len(gains.each), 'trial')} on held-out groups, adapting did better in "
        f"{better} and worse in {worse}."
    )
    signals = verdict.signals
    is_claimable = signals["target_items"] >= FEWEST_ITEMS
    is_claimable &= signals.get("changed", 1) >= LEAST_CHANGE
    if verdict.word == "unsure" and gains.is_reliable and is_claimable:
        return replace(verdict, word="helped", reasons=[verdict.reasons[0], said])
    is_disproved = verdict.word == "helped" and gains.mean <= 0
    word = "unsure" if is_disproved else verdict.word
    return replace(verdict, word=word, reasons=[*verdict.reasons, said])


def on_groups(
    judged: Judged, comparison: Comparison, validation: GroupValidation, best: Candidate | None
) -> Judged:
    """`judged` is by the target's features alone, and stands where the groups cannot tell."""
    if not validation.can_tell:
        return judged
    verdict, tasks = judged.verdict, {"baseline": judged.baseline, "adapted": judged.adapted}
    adapters: dict[str, Adapter | None] = {"baseline": None}
    if best is None or validation.can_try(best.adapter):
        adapters["adapted"] = best.adapter if best else None
    estimates = dict(verdict.estimates)
    for role, adapter in adapters.items():
        groups, seen = validation.by_group(adapter), getattr(comparison, role)
        found = forecast(tasks[role], groups, seen.probabilities, validation.count)
        if validation.is_further:
            found = _spanning(estimates[role], found)
        elif validation.is_nearer:
            found = _spanning(_among_known_groups(validation, tasks[role], seen.target), found)
        else:
            tasks[role] = _with_reach(tasks[role], groups)
        estimates[role] = found

    if validation.is_further or validation.is_nearer:
        reasons = [*verdict.reasons, FURTHER if validation.is_further else NEARER]
        verdict = replace(verdict, reasons=reasons)
    elif "adapted" in adapters:
        verdict = replace(verdict, assumptions=ASSUMPTIONS)
        verdict = _weighed(verdict, best.on_groups) if best and best.on_groups else verdict
    return Judged(replace(verdict, estimates=estimates), *tasks.values())


def for_a_new_group(judged: Judged, validation: GroupValidation) -> Judged:
    """Without a target. Groups vary much more than their number of items would suggest."""
    if not validation.can_tell:
        return judged
    groups = validation.by_group(None)
    estimates = dict.fromkeys(judged.verdict.estimates, forecast(judged.baseline, groups, None))
    task = _with_reach(judged.baseline, groups)
    return Judged(replace(judged.verdict, estimates=estimates), task, task)


def group_findings(
    validation: GroupValidation | None, judged: Judged, best: Candidate | None
) -> Groups | None:
    """Both models' scores on each held-out group, in the source's order."""
    if not validation:
        return None
    names = validation.source.names
    adapter = best.adapter if best and validation.can_try(best.adapter) else None
    groups = [group for one in validation.scenarios for group in one.groups]

    def scores(task: Task, own: Adapter | None) -> list[float]:
        return [float(item_scores(task, one).mean()) for one in validation.by_group(own)]

    after = scores(judged.adapted, adapter) if adapter else [None] * len(groups)
    rows = zip(groups, scores(judged.baseline, None), after, strict=True)
    held_out = [
        GroupScore(
            name=joint_name([names[number] for number in group.numbers]),
            items=group.items,
            baseline=old,
            adapted=new,
        )
        for group, old, new in sorted(rows, key=lambda row: row[0].numbers[0])
    ]
    return Groups(held_out=held_out, adapter=adapter.description if adapter else None)


def joint_name(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {counted(len(names) - 1, 'other')}"
