"""Trying and judging classifiers."""

from collections.abc import Callable

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.registry import ADAPTERS
from acclimate.learners.base import CrossFit
from acclimate.selection.delivery import Candidate, Validation
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.scenarios import simulate_shifts
from acclimate.selection.selector import Judged, Selector
from acclimate.selection.validation import diagnose, validate
from acclimate.selection.verdict import judge, without_target
from acclimate.tasks.base import Task
from acclimate.tasks.classification.task import Classification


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
