"""Each task's selector, and the trial of its adapters."""

from collections.abc import Callable, Mapping

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.registry import ADAPTERS
from acclimate.models.learners.base import CrossFit
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.selection.delivery import (
    Candidate,
    Validation,
    failure,
    is_doubtful,
    nothing_to_adapt,
)
from acclimate.selection.groups import GroupValidation
from acclimate.selection.regression import RegressionSelector
from acclimate.selection.selector import Judged, Selector
from acclimate.selection.validation import diagnose, simulate_shifts, validate
from acclimate.selection.verdict import Comparison, HeldOut, judge, without_target

# Trying and judging classifiers.


class ClassificationSelector(Selector):
    adapters = ADAPTERS

    def examine(self, fit: CrossFit) -> tuple[Diagnosis, Callable[[Adapter], Validation]]:
        scenarios = simulate_shifts(fit)
        return diagnose(fit, scenarios), lambda adapter: validate(adapter, fit, scenarios)

    def judge(
        self,
        comparison: Comparison,
        tasks: tuple[Task, Task],
        fit: CrossFit | None,
        candidate: Candidate | None,
    ) -> Judged:
        old, new = tasks
        assert isinstance(old, Classification) and isinstance(new, Classification)
        return Judged(judge(comparison, (old.decision, new.decision)), old, new)

    def without_target(self, task: Task, held_out: HeldOut) -> Judged:
        assert isinstance(task, Classification)
        return Judged(without_target(held_out, task.decision), task, task)


# Each task's selector, and the trial of its adapters.

_SELECTORS = {"classification": ClassificationSelector(), "regression": RegressionSelector()}


def selector_of(task: Task) -> Selector:
    return _SELECTORS[task.name]


def assess(
    fit: CrossFit, adapters: Mapping[str, Adapter], groups: GroupValidation | None = None
) -> list[Candidate]:
    """The candidates up to the first that earns its place. With `groups` it is all, and more.

    Held-out groups are real shifts, so they speak first. Where they leave it open, the adapters
    that are worth trying are validated under simulated shifts.
    """
    diagnosis, validate = selector_of(fit.data.task).examine(fit)
    if nothing_to_adapt(diagnosis) or (groups and not groups.can_choose):
        groups = None
    if groups:
        *first, gentlest = adapters.items()
        adapters = dict([*first, *groups.source.own_adapters(adapters).items(), gentlest])
    candidates = []
    for name, adapter in adapters.items():
        if adapter.suits(fit.data):
            gains, obstacle, validation = groups.gains(adapter) if groups else None, None, None
            if not (gains and (gains.wins or gains.loses)):
                obstacle = nothing_to_adapt(diagnosis) or adapter.obstacle(diagnosis)
                validation = None if obstacle else validate(adapter)
            candidates.append(
                Candidate(name, adapter.description, obstacle, validation, gains, adapter)
            )
            if not (groups or failure(candidates[-1]) or is_doubtful(candidates[-1])):
                break  # It is preferred to all the rest.
    return candidates
