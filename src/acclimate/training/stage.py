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
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.modalities.base import Traits
from acclimate.models.formats import View
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.model import Model
from acclimate.selection.delivery import Candidate
from acclimate.settings import Settings, filled, suggestion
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
    "cdan": "methods.dann:CDAN",
    "coral": "methods.coral:DeepCORAL",
    "noisy-student": "methods.noisy_student:NoisyStudent",
    "shot": "methods.shot:SHOT",
    "tent": "methods.shot:TENT",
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


def implementation(method: Any) -> Any:
    """Import and return the class that a recipe's `method` names."""
    if outside.is_outside(method):
        return outside.admitted(method).kind
    if not (isinstance(method, str) and method in STAGES):
        raise AcclimateError(f"Unknown method {method!r}. {suggestion(str(method), STAGES)}")
    if not STAGES[method].startswith("solved_stages:"):
        require("torch", f"The method {method!r}")
    return pkgutil.resolve_name(f"acclimate.training.{STAGES[method]}")


def stage_type(method: Any) -> type[Stage]:
    """Return the class whose fields are the recipe keys of `method`."""
    found = implementation(method)
    return found if issubclass(found, Stage) else found.Config


# What passes between stages

SOLVER_SOURCE_SAMPLE, SOLVER_TARGET_SAMPLE = 20_000, 10_000
MOST_CELLS = 20_000_000
"""A table's source sample may grow to this size. Its rows are free to embed, and trees use many."""


@dataclass(frozen=True)
class PseudoLabels:
    positions: np.ndarray
    """In `Domains.target`."""
    labels: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class Teaching:
    """The refined pseudo-labels of the target's first items, for the user's network to train on."""

    chances: np.ndarray
    """Probabilities, of shape (items, classes)."""
    held: int
    """How many items at the start are held out of training."""
    student: Model
    """The network before it was trained on these labels."""
    lost: float | None = None
    """The pseudo-labels' expected accuracy on the held-out items, minus the trained network's."""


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
    """Whether the model has a head that can predict after this stage."""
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
        """Whether it works only for classification, and not for regression."""
        return True

    @property
    def is_open(self) -> bool:
        """Whether the recipe leaves its number of steps for the planner to choose."""
        return False

    def describe(self) -> str:
        """Return its name in the plan."""
        return self.method

    def labelled_after(self, labelled: int, profile: Profile) -> int:
        """Return the number of labelled items after this stage, given the number before it."""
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
    """One part of a batch: where its items come from, how many there are, and their views.

    Attributes:
        pool: "source", "target", or "pooled" for both together.
        size: The number of items in one step, in total over all devices.
        views: The augmented copies that are made of each item. Each is "plain" (unchanged), "weak",
            "strong", "contrastive" or "local" (a small crop).
    """

    pool: PoolName
    size: int
    views: tuple[View, ...]


WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 5e-4, "lars": 1e-6}


class Training(Stage):
    """The base class of every method's `Config`. Its fields are the keys of a trained stage.

    Keys that a recipe leaves unset are chosen from the data and the hardware. A subclass implements
    `streams()`, which returns a dict with a `Stream` for each key of a batch's `views`.
    """

    usual_batch: ClassVar[int] = 64
    useful_epochs: ClassVar[int] = 40
    """The most epochs that are planned on a CPU, counted over the pool of its last stream."""
    keeps_head: ClassVar[bool] = False
    """Whether the head of an earlier stage is used, and stays frozen."""
    has_teacher: ClassVar[bool] = False
    """Whether the model so far becomes a teacher, and a model that has seen no label is trained."""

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
        """Return a step's cost in forward passes per item, if a trained view costs `learning`."""
        return learning * sum(len(stream.views) for stream in self.streams().values())

    def with_defaults(self, situation: Situation) -> Self:
        """Return a copy in which every key is set, except for the number of steps."""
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
    """The config of a method that trains on one view of each labelled item."""

    view: View = "strong"

    def streams(self) -> dict[str, Stream]:
        return {"labelled": Stream("source", self.batch, (self.view,))}


class BothDomains(Training):
    """The config of a method that trains on labelled items and on equally many target items.

    A batch has one view of each, in the streams "labelled" and "unlabelled".
    """

    usual_batch: ClassVar[int] = 32

    view: View = "strong"

    def streams(self) -> dict[str, Stream]:
        return {
            "labelled": Stream("source", self.batch, (self.view,)),
            "unlabelled": Stream("target", self.batch, (self.view,)),
        }


class OnTarget(Training):
    """The config of a method that adapts a trained classifier on target items, without labels.

    A batch has one view of each item, in the stream "unlabelled". The head is frozen.
    """

    keeps_head: ClassVar[bool] = True

    view: View = "weak"

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream("target", self.batch, (self.view,))}


class Contrastive(Training):
    """The config of a method that pretrains the encoder without labels.

    A batch has two views of each item, in the stream "unlabelled".
    """

    fits_classes: ClassVar[bool] = False
    usual_batch: ClassVar[int] = 96
    useful_epochs: ClassVar[int] = 5

    pool: PoolName = "pooled"
    """"source" is the ablation in which pretraining sees no target items."""

    def streams(self) -> dict[str, Stream]:
        return {"unlabelled": Stream(self.pool, self.batch, ("contrastive", "contrastive"))}
