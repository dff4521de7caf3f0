"""A recipe's stages, and the state that passes from one to the next.

A `Stage` is either solved on fixed features (`solved_stages`), or is a `Training`: the settings of
a `Method` that the one loop trains. Nothing here needs torch, so planning does not load it.
"""

from __future__ import annotations

import math
import pkgutil
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from acclimate.compute import world_size
from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains, Labelled
from acclimate.data.roles import weighted_sample
from acclimate.extras import require
from acclimate.modalities.base import Traits
from acclimate.models.formats import View
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.model import Model
from acclimate.selection.delivery import Candidate
from acclimate.settings import Settings, filled
from acclimate.store.run import Record
from acclimate.store.summary import ContrastiveFindings
from acclimate.training import outside

if TYPE_CHECKING:
    from acclimate.training.recipe import Recipe, Runner

STAGES = {
    "erm": "methods.erm:ERM",
    "probe": "methods.erm:Probe",
    "fixmatch": "methods.fixmatch:FixMatch",
    "adversarial": "methods.adversarial:Adversarial",
    "swav": "methods.swav:SwAV",
    "simclr": "methods.simclr:SimCLR",
    "barlow": "methods.barlow:BarlowTwins",
    "dann": "methods.dann:DANN",
    "cdan": "methods.cdan:CDAN",
    "coral": "methods.coral:DeepCORAL",
    "noisy-student": "methods.noisy_student:NoisyStudent",
    "shot": "methods.shot:SHOT",
    "tent": "methods.tent:TENT",
    "batch-norm": "teaching:BatchNormConfig",
    "refine": "teaching:RefineConfig",
    "last-layer": "teaching:LastLayerConfig",
    "logistic": "solved_stages:LogisticConfig",
    "reference": "solved_stages:SourceOnlyConfig",
    "propagate": "solved_stages:PropagateConfig",
    "tune": "tuning:TuneConfig",
    "pseudo-label": "solved_stages:PseudoLabelConfig",
}
"""The `Method` or `Stage` that a recipe's `method` names. Each is imported when first named."""


def implementation(method: str) -> Any:
    """Import and return the class that a recipe's `method` names."""
    if outside.is_outside(method):
        return outside.admitted(method).kind
    if not STAGES[method].startswith("solved_stages:"):
        require("torch", f"The method {method!r}")
    return pkgutil.resolve_name(f"acclimate.training.{STAGES[method]}")


def stage_type(method: str) -> type[Stage]:
    """Return the class whose fields are the recipe keys of `method`."""
    found = implementation(method)
    kind: type[Stage] = found if issubclass(found, Stage) else found.Config
    return kind


# What passes between stages

SOLVER_SOURCE_SAMPLE, SOLVER_TARGET_SAMPLE = 20_000, 10_000
MOST_CELLS = 20_000_000
"""Of a table: its rows cost nothing to embed, and trees gain from many."""


@dataclass(frozen=True)
class PseudoLabels:
    positions: np.ndarray
    """In `Domains.target`."""
    labels: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class Teaching:
    """Refined labels for the start of the target."""

    chances: np.ndarray
    """(items, classes)."""
    held: int
    """The first so many are not trained on."""
    student: Model
    """The network before it was taught."""
    lost: float | None = None
    """By how much it is less accurate on the held-out items than their labels, once it is known."""


@dataclass(frozen=True)
class State:
    """A model and its data, with what the stages so far have found."""

    model: Model
    domains: Domains
    records: list[Record] = field(default_factory=list)
    untaught: Model | None = None
    """The model as it was before it first saw a label: what a fresh student starts from.
    For the user's network, it is that network as it was given."""
    pseudo_labels: PseudoLabels | None = None
    source_only: CrossFit | None = None
    """Left by the stage that fitted one on the model's features."""
    candidates: list[Candidate] = field(default_factory=list)
    """Left by the stage that validated them. The model's head is the best one's."""
    contrastive: ContrastiveFindings | None = None
    teaching: Teaching | None = None

    def with_head(self, head: Head) -> State:
        return replace(self, model=replace(self.model, head=head))

    def solver_source(self, seed: int) -> Labelled:
        """Return as much of the source as a solver can use."""
        rows = MOST_CELLS // self.model.encoder.width if self.model.encoder.columns else 0
        return self.domains.source.sampled(max(SOLVER_SOURCE_SAMPLE, rows), seed)

    def embed_target(self, most: int) -> np.ndarray:
        """Embed the start of the target. It is in content order, so that is a random sample."""
        target = self.domains.target
        sample = target.select(np.arange(min(most, len(target))))
        return self.model.encoder.embed(sample, "Embedding the target")

    def features(self, seed: int, most_target: int = SOLVER_TARGET_SAMPLE) -> FeatureSet:
        """Embed both domains for a solver."""
        source, encoder, draws = self.solver_source(seed), self.model.encoder, None
        if source.weights is not None:
            draws = np.bincount(weighted_sample(source.weights, source.labels), None, len(source))
        return FeatureSet(
            encoder.embed(source.pool, "Embedding the source"),
            source.labels,
            source.sample_domain,
            self.embed_target(most_target),
            self.model.task,
            encoder.columns,
            seed,
            encoder.is_unlearnt,
            self.domains.splitter,
            groups=source.groups,
            class_vectors=encoder.vectors_of(self.model.classes),
            copies=None if self.domains.repeats_by_nature else source.pool.keys,
            weights=source.weights,
            draws=draws,
        )


# Stages


class Stage(Settings):
    """One step of a recipe. Its fields are its recipe keys, and it need only write `run`."""

    fits_classes: ClassVar[bool] = True
    """Whether it leaves a head that can predict."""
    caveat: ClassVar[str | None] = None
    """What the verdict must add about a model whose last stage this is."""

    method: str
    name: str = ""

    @abstractmethod
    def run(self, state: State, runner: Runner) -> State: ...

    @property
    def reads_target(self) -> bool:
        return False

    @property
    def needs_classes(self) -> bool:
        """Whether it cannot learn a number."""
        return True

    @property
    def is_open(self) -> bool:
        """Whether its length is for the planner to set."""
        return False

    def describe(self) -> str:
        """Return its name in the plan."""
        return self.method

    def labelled_after(self, labelled: int, profile: Profile) -> int:
        """Return how many labelled items it leaves for the next stage, if it is given so many."""
        return labelled

    def extra_passes(self, profile: Profile) -> float:
        """Return the passes through the encoder that it needs, besides embedding and `steps`."""
        return 0


@dataclass(frozen=True)
class Situation:
    """All that the defaults of a `Training` may depend on."""

    recipe: Recipe
    profile: Profile
    traits: Traits
    device_type: str


PoolName = Literal["source", "target", "pooled"]


@dataclass(frozen=True)
class Stream:
    """`size` items a step over all ranks, each seen through every one of `views`.

    `pool` is "source", "target" or "pooled". A view is "plain", "weak", "strong", "contrastive" or
    "local".
    """

    pool: PoolName
    size: int
    views: tuple[View, ...]


WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 5e-4, "lars": 1e-6}


class Training(Stage):
    """The settings of a trained method. Keys left unset are chosen from the data and hardware.

    A subclass writes `streams()`, which returns a `Stream` for each name in a batch's `views`.
    """

    usual_batch: ClassVar[int] = 64
    useful_epochs: ClassVar[int] = 40
    """Over the pool of its last stream, on a CPU."""
    keeps_head: ClassVar[bool] = False
    has_teacher: ClassVar[bool] = False
    """Whether the model so far only teaches, and one that has seen no label is trained."""

    steps: int | None = Field(None, ge=1)
    epochs: float | None = Field(None, gt=0)
    epochs_of: str | None = None
    """The stream over which epochs are counted. By default it is the last."""
    most_epochs: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=2)
    optimizer: Literal["adamw", "sgd", "lars"] = "adamw"
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float | None = Field(None, ge=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    schedule: Literal["cosine", "thirds", "constant"] = "cosine"
    warmup: float = Field(0.05, ge=0, lt=1)
    ema: float = Field(0, ge=0, lt=1)
    freeze_encoder: bool = False
    patience: int = Field(0, ge=0)
    target_norm: bool = False

    @abstractmethod
    def streams(self) -> dict[str, Stream]:
        """Return the data of one step. Only the stream named "labelled" comes with labels."""

    def passes(self, learning: int) -> float:
        """Return a step's forward passes for each item of `batch`, if learning costs `learning`."""
        return learning * sum(len(stream.views) for stream in self.streams().values())

    def with_defaults(self, situation: Situation) -> Self:
        """Return it with every key set but its length."""
        traits, ranks = situation.traits, world_size()
        usual = self.usual_batch // 2 if traits.large_items else self.usual_batch
        on_cuda = situation.device_type == "cuda"
        per_rank = 2 * self.usual_batch if on_cuda else max(2, math.ceil(usual / ranks))
        batch = self.batch_size or ranks * per_rank
        gentle = situation.recipe.pretrained and not self.freeze_encoder
        for_encoder = traits.tuning_rate if gentle else traits.scratch_rate
        rates = {
            "adamw": 1e-2 if self.freeze_encoder else for_encoder,
            "sgd": (0.001 if gentle else 0.03) * batch / 64,
            "lars": 0.6 * batch / 256,
        }
        rate, decay = rates[self.optimizer], WEIGHT_DECAYS[self.optimizer]
        return filled(self, batch_size=batch, learning_rate=rate, weight_decay=decay)

    @property
    def batch(self) -> int:
        return self.batch_size or self.usual_batch

    @property
    def is_open(self) -> bool:
        return not (self.steps or self.epochs)

    @property
    def length(self) -> int:
        assert self.steps is not None, "the recipe is not resolved"
        return self.steps

    @property
    def reads_target(self) -> bool:
        return self.target_norm or any(one.pool != "source" for one in self.streams().values())

    def describe(self) -> str:
        return f"{self.method} for {self.steps:,} steps"

    def run(self, state: State, runner: Runner) -> State:
        from acclimate.training.loop import run_stage

        return run_stage(self, state, runner)

    def time_step(self, state: State, runner: Runner, seconds: float) -> float:
        """Return the time of a step, measured over about `seconds` on a copy of the model."""
        from acclimate.training.loop import time_step

        return time_step(self, state, runner, seconds)


class Supervised(Training):
    """Training on one view of each labelled item."""

    view: View = "strong"

    def streams(self) -> dict[str, Stream]:
        return {"labelled": Stream("source", self.batch, (self.view,))}


class BothDomains(Training):
    """Training on one view of a batch of labelled items, and of as many from the target."""

    usual_batch: ClassVar[int] = 32

    view: View = "strong"

    def streams(self) -> dict[str, Stream]:
        return {
            "labelled": Stream("source", self.batch, (self.view,)),
            "unlabelled": Stream("target", self.batch, (self.view,)),
        }


class OnTarget(Training):
    """Training a classifier's encoder on one view of each target item, without labels."""

    keeps_head: ClassVar[bool] = True

    view: View = "weak"

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream("target", self.batch, (self.view,))}


class Contrastive(Training):
    """Pretraining on two views of each item, without labels."""

    fits_classes: ClassVar[bool] = False
    usual_batch: ClassVar[int] = 96
    useful_epochs: ClassVar[int] = 5

    pool: PoolName = "pooled"
    """"source" is the ablation in which pretraining sees no target items."""

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream(self.pool, self.batch, ("contrastive", "contrastive"))}
