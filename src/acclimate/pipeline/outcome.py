"""What fitting gives, before anything is written."""

from dataclasses import dataclass, field

import numpy as np

from acclimate.data.domains import Domains, Labelled
from acclimate.models.learners.linear import cross_validated
from acclimate.models.model import Model
from acclimate.models.user_estimator.estimator import OwnEstimator
from acclimate.selection.delivery import Evidence
from acclimate.selection.verdict import SAMPLE_ITEMS, Comparison, HeldOut, ModelOutputs, Verdict
from acclimate.store.run import Record
from acclimate.store.summary import ContrastiveFindings, Groups, Role
from acclimate.training.stage import PseudoLabels, State, source_sample

# What fitting gives, before anything is written.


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


# What the models make of one fixed sample of each domain.

FEWEST_HELD_OUT = 10


class Samples:
    def __init__(self, domains: Domains, seed: int) -> None:
        self.domains, self.seed = domains, seed
        self.source = source_sample(domains.source.unweighted(), SAMPLE_ITEMS, seed)
        self.target = domains.target.select(np.arange(min(SAMPLE_ITEMS, len(domains.target))))

    def within(self, positions: np.ndarray) -> "Samples":
        """For a part of the target."""
        return Samples(self.domains.with_target(positions), self.seed)

    def outputs(self, model: Model, source: np.ndarray | None = None) -> ModelOutputs:
        """`source` is its features of the source, if they are known."""
        if source is None:
            source = model.encoder.embed(self.source.pool, "Embedding the source")
        target = model.encoder.embed(self.target, "Embedding the target")
        return ModelOutputs(source, target, model.on_features(target))

    def held_out_items(self, base: State) -> Labelled:
        """Those of `held_out`, in its order."""
        if base.source_only:
            return base.solver_source(self.seed).unweighted().select(base.source_only.held)
        validation = self.domains.validation.unweighted()
        return validation if len(validation) >= FEWEST_HELD_OUT else self.source

    def held_out(self, start: Model, base: State) -> HeldOut:
        validation = self.domains.validation.unweighted()
        if base.source_only:
            return HeldOut(base.source_only.held_out, base.source_only.held_out_labels)
        if len(validation) >= FEWEST_HELD_OUT:
            return HeldOut(base.model.on_pool(validation.pool), validation.labels)
        # A trained encoder has learnt these very labels, so only the untrained one is a fair test.
        features, labels = start.encoder.embed(self.source.pool), self.source.labels
        return HeldOut(cross_validated(features, labels, len(start.classes)), labels)
