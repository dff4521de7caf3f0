"""Each task's selector, and the trial of its adapters."""

from collections.abc import Mapping

from acclimate.adapters.base import Adapter
from acclimate.learners.base import CrossFit
from acclimate.selection.classification import ClassificationSelector
from acclimate.selection.delivery import Candidate, failure, is_doubtful, nothing_to_adapt
from acclimate.selection.groups.validation import GroupValidation
from acclimate.selection.regression.selector import RegressionSelector
from acclimate.selection.selector import Selector
from acclimate.tasks.base import Task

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
