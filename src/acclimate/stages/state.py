"""What passes from one stage to the next, and what a stage is told about its run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from acclimate.data.domains import FROM_TARGET, Domains, Labelled, stratified_sample
from acclimate.deep.inference import embedder as inference
from acclimate.deep.network import Network
from acclimate.deep.training.collapse import Record
from acclimate.heads.parts import UnlearntFeatures
from acclimate.learners.feature_set import FeatureSet, accuracy
from acclimate.learners.source_only import SourceOnly
from acclimate.models.views import Views
from acclimate.selection.validation import Choice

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
    model: Network
    """The runner's own copy, which a stage may change in place."""
    domains: Domains
    records: list[Record] = field(default_factory=list)
    untaught: Network | None = None
    """The model as it was before it first saw a label: what a fresh student starts from."""
    pseudo_labels: PseudoLabels | None = None
    reference: SourceOnly | None = None
    """Left by the stage that fitted one on the model's features."""
    choice: Choice | None = None
    """Left by the stage that rehearsed candidates against it."""

    def problem(self, seed: int, most_target: int = SOLVER_TARGET_SAMPLE) -> FeatureSet:
        features, source = self.embed_source(seed)
        return FeatureSet(
            features,
            source.labels,
            source.sample_domain,
            self.embed_target(most_target),
            len(self.domains.classes),
            self.model.columns,
            self.domains.target_shares,
            seed,
            self.domains.score or accuracy,
            isinstance(self.model.encoder, UnlearntFeatures),
        )

    def embed_source(self, seed: int) -> tuple[np.ndarray, Labelled]:
        """The features of as much of the source as a solver can use, and those items."""
        rows = MOST_CELLS // self.model.width if self.model.columns else 0
        source = source_sample(self.domains.source, max(SOLVER_SOURCE_SAMPLE, rows), seed)
        return inference.embed(self.model, source.pool, "Embedding the source"), source

    def embed_target(self, most: int) -> np.ndarray:
        """The target is in content order, so its start is as good as a random sample."""
        target = self.domains.target
        sample = target.select(np.arange(min(most, len(target))))
        return inference.embed(self.model, sample, "Embedding the target")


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
    reference: SourceOnly | None = None
    """The source-only model's, while the features are still those that it was fitted on."""
    bfloat16: bool | None = None
