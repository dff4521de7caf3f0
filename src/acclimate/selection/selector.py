"""What differs by task in trying and judging models. Every task ends in the one `deliver`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.models.learners.base import CrossFit
from acclimate.models.tasks.base import Task
from acclimate.selection.delivery import Candidate, Validation
from acclimate.selection.verdict import Comparison, HeldOut, Verdict


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    baseline: Task
    adapted: Task
    """Each model's task, with what it needs to answer for the target: a threshold, or intervals."""


class Selector(ABC):
    adapters: Mapping[str, Adapter]

    @abstractmethod
    def examine(self, fit: CrossFit) -> tuple[Diagnosis, Callable[[Adapter], Validation]]:
        """How the target differs, and a way to validate an adapter under shifts like that."""

    @abstractmethod
    def judge(
        self,
        comparison: Comparison,
        tasks: tuple[Task, Task],
        fit: CrossFit | None,
        candidate: Candidate | None,
    ) -> Judged:
        """The source-only model against the best `candidate`, without labels."""

    @abstractmethod
    def without_target(self, task: Task, held_out: HeldOut) -> Judged: ...
