"""The one interface of a recipe's steps, whether trained on the loop or solved."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from acclimate.data.dataset import Profile
from acclimate.runtime.settings import Settings
from acclimate.runtime.speed import ItemCost, Speed

if TYPE_CHECKING:  # It brings in the solvers, which predicting does without.
    from acclimate.stages.state import Context, State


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
