"""The one interface of a recipe's steps, whether trained on the loop or solved."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from acclimate.compute import ItemCost, Speed
from acclimate.data.dataset import Profile
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, stratified_sample
from acclimate.data.roles import weighted_sample
from acclimate.models.formats import Views
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.model import Model
from acclimate.models.view_embedding import Families, embed_views
from acclimate.selection.delivery import Candidate
from acclimate.selection.groups import GroupValidation
from acclimate.settings import Settings
from acclimate.store.run import Record
from acclimate.store.summary import ContrastiveFindings

# The one interface of a recipe's steps, whether trained on the loop or solved.


@dataclass(frozen=True)
class Habits:
    """What a kind of data, with its encoder, asks of training."""

    scratch_rate: float = 3e-3
    """AdamW's learning rate from random weights."""
    tuning_rate: float = 2e-3
    """And from pretrained ones."""
    large_items: bool = False
    """If so, batches are halved on a CPU."""
    local_crops: int = 0
    attack_radii: Mapping[str, float] | None = None
    """For each norm. None where inputs cannot be attacked."""


@dataclass(frozen=True)
class Situation:
    """All that a stage's defaults may depend on."""

    profile: Profile
    habits: Habits
    device_type: str
    pretrained: bool
    shares_stated: bool


class Stage(Settings):
    """Its fields are its recipe keys. A solver need only write `run`."""

    fits_classes: ClassVar[bool] = True
    takes_steps: ClassVar[bool] = False
    """Whether it trains on views of the items, for a length that the planner may set."""
    labels_target: ClassVar[bool] = False
    """Whether it adds model-labelled items to the source, for a student to learn from."""
    caveat: ClassVar[str | None] = None
    """What the verdict must add about a model whose last stage this is."""

    method: str
    name: str = ""

    @abstractmethod
    def run(self, state: "State", context: "Context") -> "State": ...

    @property
    def reads_target(self) -> bool:
        return False

    @property
    def needs_classes(self) -> bool:
        return True

    @property
    def discards_model(self) -> bool:
        """Whether nothing that earlier stages learnt about the classes outlives it."""
        return False

    def describe(self) -> str:
        return self.method

    # Defaults

    def with_defaults(self, situation: Situation) -> Self:
        """With every key set but its length."""
        return self

    @property
    def is_own_baseline(self) -> bool:
        """Whether, as a recipe's first stage, it already gives the source-only model."""
        return False

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        """The keys of a stage that takes the same care as this one but never sees the target."""
        return {"method": "logistic"}

    # Cost

    def extra_passes(self, profile: Profile) -> float:
        """Through the encoder, if it works there for a length that the planner does not set."""
        return 0

    def added_labels(self, profile: Profile) -> int:
        return 0

    @property
    def is_open(self) -> bool:
        """Whether the planner has yet to set its length."""
        return False

    @property
    def labelled_per_step(self) -> int:
        return 0

    def wanted_steps(self, profile: Profile, teaches: bool, accelerated: bool) -> int:
        """Its stated number of steps, or else a useful one for this much data."""
        return 0

    def with_steps(self, steps: int) -> Self:
        return self

    def step_seconds(self, speed: Speed, item: ItemCost) -> float:
        """Calculated, and so the same on every run."""
        return 0

    def time_step(self, state: "State", context: "Context", seconds: float) -> float:
        """Measured, from about `seconds` of real steps on a copy of the model."""
        return 0


# What passes from one stage to the next, and what a stage is told about its run.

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


# Every stage, by the `method` that recipes name it with. Each is imported when first named.

STAGES = {
    "erm": "training.methods.erm:ERMConfig",
    "probe": "training.methods.erm:ProbeConfig",
    "fixmatch": "training.methods.fixmatch:FixMatchConfig",
    "adversarial": "training.methods.adversarial:AdversarialConfig",
    "swav": "training.methods.swav:SwAVConfig",
    "simclr": "training.methods.simclr:SimCLRConfig",
    "barlow": "training.methods.barlow:BarlowConfig",
    "logistic": "training.solved_stages:LogisticConfig",
    "reference": "training.solved_stages:SourceOnlyConfig",
    "propagate": "training.solved_stages:PropagateConfig",
    "tune": "training.tuning:TuneConfig",
    "pseudo-label": "training.solved_stages:PseudoLabelConfig",
}


def stage_type(method: str) -> type[Stage]:
    return pkgutil.resolve_name(f"acclimate.{STAGES[method]}")
