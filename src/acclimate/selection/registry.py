"""Each task's selector, and the trial of its adapters."""

from collections.abc import Mapping

from acclimate.adapters.base import Adapter
from acclimate.learners.base import CrossFit
from acclimate.selection.classification import ClassificationSelector
from acclimate.selection.delivery import Candidate, nothing_to_adapt
from acclimate.selection.regression.selector import RegressionSelector
from acclimate.selection.selector import Selector
from acclimate.tasks.base import Task

_SELECTORS = {"classification": ClassificationSelector(), "regression": RegressionSelector()}


def selector_of(task: Task) -> Selector:
    return _SELECTORS[task.name]


def assess(fit: CrossFit, adapters: Mapping[str, Adapter]) -> list[Candidate]:
    """A candidate for each adapter. Those worth trying are validated under simulated shifts."""
    diagnosis, validate = selector_of(fit.data.task).examine(fit)
    candidates = []
    for name, adapter in adapters.items():
        if adapter.suits(fit.data):
            obstacle = nothing_to_adapt(diagnosis) or adapter.obstacle(diagnosis)
            validation = None if obstacle else validate(adapter)
            candidates.append(Candidate(name, adapter.description, obstacle, validation))
    return candidates
