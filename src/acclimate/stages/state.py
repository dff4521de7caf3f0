"""What passes from one stage to the next, and what a stage is told about its run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.domains import FROM_TARGET, Domains, Labelled, stratified_sample
from acclimate.engine import inference
from acclimate.engine.collapse import Record
from acclimate.models.model import Model
from acclimate.models.views import Views

SOLVER_SOURCE_SAMPLE = 20_000


@dataclass(frozen=True)
class PseudoLabels:
    positions: np.ndarray
    """In `Domains.target`."""
    labels: np.ndarray
    confidence: np.ndarray


def source_sample(source: Labelled, most: int, seed: int) -> Labelled:
    chosen = stratified_sample(source.labels, min(1, most / len(source)), seed, "sample", least=5)
    return source.select(chosen | (source.origins == FROM_TARGET))


@dataclass(frozen=True)
class State:
    model: Model
    """The runner's own copy, which a stage may change in place."""
    domains: Domains
    records: list[Record] = field(default_factory=list)
    untaught: Model | None = None
    """The model as it was before it first saw a label: what a fresh student starts from."""
    pseudo_labels: PseudoLabels | None = None
    agreement: float | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    """Small JSON values that stages leave for later stages, the verdict and the summary."""
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """As `notes`, for results such as out-of-fold probabilities."""

    def embed_source(self, seed: int) -> tuple[np.ndarray, Labelled]:
        """The features of as much of the source as a solver can use, and those items."""
        source = source_sample(self.domains.source, SOLVER_SOURCE_SAMPLE, seed)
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
