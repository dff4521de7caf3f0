"""What passes from one stage to the next, and what a stage is told about its run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from acclimate.data.domains import FROM_TARGET, Domains, Labelled, stratified_sample
from acclimate.data.weights import weighted_sample
from acclimate.heads.base import Head
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet
from acclimate.models.model import Model
from acclimate.models.view_embedding import embed_views
from acclimate.models.view_pairs import Families
from acclimate.models.views import Views
from acclimate.runs.run import Record
from acclimate.runs.summary import ContrastiveFindings
from acclimate.selection.delivery import Candidate
from acclimate.selection.groups.validation import GroupValidation

SOLVER_SOURCE_SAMPLE, SOLVER_TARGET_SAMPLE = 20_000, 10_000
MOST_CELLS = 20_000_000
"""Of a table: its rows cost nothing to embed, and trees gain from many."""


@dataclass(frozen=True)
class PseudoLabels:
    positions: np.ndarray
    """In `Domains.target`."""
    labels: np.ndarray
    confidence: np.ndarray


def source_sample(source: Labelled, most: int, seed: int) -> Labelled:
    chosen = stratified_sample(source.labels, min(1, most / len(source)), seed, "sample", least=5)
    return source.select(chosen | (source.sample_domain == FROM_TARGET))


@dataclass(frozen=True)
class State:
    model: Model
    domains: Domains
    records: list[Record] = field(default_factory=list)
    untaught: Model | None = None
    """The model as it was before it first saw a label: what a fresh student starts from."""
    pseudo_labels: PseudoLabels | None = None
    source_only: CrossFit | None = None
    """Left by the stage that fitted one on the model's features."""
    candidates: list[Candidate] = field(default_factory=list)
    """Left by the stage that validated them. The model's head is the best one's."""
    contrastive: ContrastiveFindings | None = None

    def with_head(self, head: Head) -> "State":
        return replace(self, model=replace(self.model, head=head))

    def features(self, seed: int, most_target: int = SOLVER_TARGET_SAMPLE) -> FeatureSet:
        features, source = self.embed_source(seed)
        draws = None
        if source.weights is not None:
            draws = np.bincount(weighted_sample(source.weights, source.labels), None, len(source))
        return FeatureSet(
            features,
            source.labels,
            source.sample_domain,
            self.embed_target(most_target),
            self.model.task,
            self.model.encoder.columns,
            self.domains.target_shares,
            seed,
            self.model.encoder.is_unlearnt,
            self.domains.splitter,
            groups=source.groups,
            class_vectors=self.model.encoder.vectors_of(self.model.classes),
            copies=None if self.domains.repeats_by_nature else source.pool.keys,
            weights=source.weights,
            draws=draws,
        )

    def solver_source(self, seed: int) -> Labelled:
        """As much of the source as a solver can use."""
        rows = MOST_CELLS // self.model.encoder.width if self.model.encoder.columns else 0
        return source_sample(self.domains.source, max(SOLVER_SOURCE_SAMPLE, rows), seed)

    def embed_source(self, seed: int) -> tuple[np.ndarray, Labelled]:
        source = self.solver_source(seed)
        return self.model.encoder.embed(source.pool, "Embedding the source"), source

    def embed_target(self, most: int) -> np.ndarray:
        """The target is in content order, so its start is as good as a random sample."""
        target = self.domains.target
        sample = target.select(np.arange(min(most, len(target))))
        return self.model.encoder.embed(sample, "Embedding the target")

    def embed_views(self) -> Families:
        return embed_views(self.model.encoder, self.domains.target, self.domains.source.pool)


@dataclass(frozen=True)
class Context:
    seed: int
    place: int
    """The stage's position in its list."""
    views: Views
    compiled: bool = False
    store: Path | None = None
    """Where results are kept, so that a run can resume or share them."""
    on_records: Callable[[list[Record]], None] = lambda _: None
    source_only: CrossFit | None = None
    """Only while the features are still those that it was fitted on."""
    bfloat16: bool | None = None
    groups: GroupValidation | None = None
    """On the folds of `source_only`."""
