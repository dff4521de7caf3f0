"""What fitting gives, before anything is written."""

from dataclasses import dataclass, field

import numpy as np

from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.model import Model
from acclimate.runs.run import Record
from acclimate.runs.summary import ContrastiveFindings, Groups, Role
from acclimate.selection.delivery import Evidence
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.verdict import Verdict
from acclimate.stages.state import PseudoLabels


@dataclass(frozen=True)
class Outcome:
    baseline: Model
    adapted: Model | None
    """None after a collapse; the baseline itself if no stage reads the target."""
    delivered: Role
    explanation: str
    """One sentence on which model is delivered, and why."""
    verdict: Verdict
    held_out: HeldOut
    records: list[Record]
    comparison: Comparison | None = None
    evidence: Evidence = field(default_factory=Evidence)
    pseudo_labels: PseudoLabels | None = None
    unknown_share: float | None = None
    """Of the target: the items that resemble no class of the source."""
    learnt_from: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """The part of `Domains.target` that the models and the comparison have seen."""
    groups: Groups | None = None
    contrastive: ContrastiveFindings | None = None
    own: OwnEstimator | None = None
    """If the source-only model is the user's."""

    @property
    def model(self) -> Model:
        return self.adapted if self.adapted and self.delivered == "adapted" else self.baseline
