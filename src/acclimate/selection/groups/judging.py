"""The verdict and the estimates, once the held-out groups have had their say."""

from dataclasses import replace

import numpy as np

from acclimate.adapters.base import Adapter
from acclimate.runs.summary import Estimate, Groups, GroupScore
from acclimate.runtime.wording import counted
from acclimate.selection.delivery import Candidate, GroupGains
from acclimate.selection.groups.estimate import forecast, item_scores
from acclimate.selection.groups.validation import GroupValidation
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.selector import Judged
from acclimate.selection.verdict import FEWEST_ITEMS, LEAST_CHANGE, Verdict
from acclimate.tasks.base import Task
from acclimate.tasks.regression.conformal import conformal_reach
from acclimate.tasks.regression.task import Regression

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
