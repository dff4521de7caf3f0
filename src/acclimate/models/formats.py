"""What model.json says about a model's inputs and its encoder.

An `InputFormat` is saved with the model, and says how a row becomes a tensor, is scaled, and is
augmented. An `Architecture` is enough to build the encoder again.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from acclimate.errors import AcclimateError
from acclimate.settings import Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor


View = Literal["plain", "weak", "strong", "contrastive", "local"]
"""The augmentations that methods ask for by name. Each kind of data makes them in its own way."""


class Views(Settings):
    """How strongly views change an item. Keys left unset are chosen from the data."""

    flip: bool | None = None
    recolour: bool | None = None
    zoom: float | None = Field(None, ge=1, le=3)
    crop_area: float | None = Field(None, gt=0, le=1)
    shift: float | None = Field(None, ge=0, le=0.5)
    levels: float | None = Field(None, ge=0, le=0.6)
    magnitude: float | None = Field(None, ge=0, le=1)
    tones: float | None = Field(None, ge=0, le=1)
    scratch: float | None = Field(None, ge=0, le=1)
    jitter: float = Field(0.5, ge=0, le=1.25)
    cutout: float | None = Field(None, ge=0, le=1)
    swap: float = Field(0.2, ge=0, le=1)
    noise: float = Field(0.2, ge=0)
    shrink: float = Field(0, ge=0, le=1)


VECTOR_ENCODERS = ("mlp", "none")
Pooling = Literal["pooler", "trained", "patches", "class-and-patches"]
"""For transformers' models: their pooler as it is, only what pretraining has trained, the mean of
the patches, or the class token joined to that mean."""
_LOADS = re.compile(r"auto_map|_implementation|checkpoint_path|pretrained_(cfg|backbone)")


class Checkpoint(Settings):
    """Where the head of a user's classifier is, and the form that its weights came in."""

    head: str | None = None
    """The name of its last layer, if that is a linear one."""
    outputs: int = 0
    file: str | None = None
    """None for a folder of transformers, which names and splits the weights itself."""
    nesting: str | None = None
    """The key that the state dict is under, in that file."""
    prefix: str = ""


class Architecture(Settings):
    """Enough to rebuild an encoder with no download."""

    library: Literal["acclimate", "timm", "transformers", "torchvision", "traced"]
    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    small_stem: bool = False
    fixed_size: bool = False
    pooling: Pooling = Field("pooler", repr=False)
    revision: str | None = Field(None, repr=False)
    """The commit on the hub that its first weights came from."""
    checkpoint: Checkpoint | None = Field(None, repr=False)
    """Set for a classifier of the user's, which is kept whole so that it can be given back."""

    @property
    def has_fixed_head(self) -> bool:
        """Whether the features are a classifier's logits, so that no other head can be exported."""
        return self.checkpoint is not None and self.checkpoint.head is None

    @property
    def plain_options(self) -> dict[str, Any]:
        """The options, except those that load other files or code. A run may be a stranger's."""
        return {key: value for key, value in self.options.items() if not _LOADS.search(key)}


NO_NETWORK = Architecture(library="acclimate", name="none")


def vector_flops(architecture: Architecture, features: int) -> float:
    """Count the operations that one of VECTOR_ENCODERS takes for one item."""
    if architecture.name == "none":
        return 0
    width, depth = architecture.options["width"], architecture.options["depth"]
    return 2.0 * width * (features + (depth - 1) * width)


SHRINK_MISUSED = "--shrink takes a size in pixels, up to the run's own image size."


@dataclass(frozen=True)
class Columns:
    """How a table's columns lie among the features. An encoder's features have none."""

    categories: Sequence[tuple[int, int]] = ()
    """The start and stop of each one-hot block."""
    gaps: Sequence[tuple[int, int]] = ()
    """Each number that may be missing, and the feature that flags it."""

    def measured(self, width: int) -> np.ndarray:
        """Return a mask of the features that are quantities, not flags of a category or a gap."""
        mask = np.ones(width, bool)
        for start, stop in self.categories:
            mask[start:stop] = False
        mask[[flag for _, flag in self.gaps]] = False
        return mask


class InputFormat(Settings):
    """Stored in model.json, where `kind` tells which subclass reads it back.

    A *row* is one item as a `Pool` keeps it. *Inputs* are a batch of rows as a tensor on the
    device, which views and `Network` take. The defaults suit float32 vectors. `repr` keys the
    caches, so a new field makes them miss.
    """

    row_type: ClassVar[type[np.generic]] = np.float32
    attackable: ClassVar[bool] = False
    """Whether inputs are levels in [0, 1], as `training.attacks` needs."""
    viewed_items: ClassVar[int] = 32
    """How many items of each domain are embedded under each family of views. A few are enough,
    because the contrastive map needs only their main directions."""

    kind: str

    # From rows to what the encoder is called with

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return the rows as an unscaled tensor on the device."""
        import torch

        tensor = torch.from_numpy(rows)
        if device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=device.type == "cuda")

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        """The shape of the model's `mean` and `deviation`."""
        return self.shape

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the deviation and mean of a sample, or None for inputs that are not scaled."""
        import torch

        return torch.std_mean(inputs, (0,), correction=0)

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        """Return what the encoder is called with."""
        return (inputs - mean) / deviation

    def batch_size(self, device: torch.device) -> int:
        """Return how many items to encode at once for inference."""
        return 4096

    def in_batch_order(
        self, positions: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return the positions in the cheapest order to encode, such as by length if padded.

        `take` gives the rows at some positions.
        """
        return positions

    # Augmentation

    @abstractmethod
    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        """Return one view of each item, drawn separately from torch's global generator."""

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Return a view of the inputs for each name. Repeats of a name are made in one call."""
        import torch

        made: list[Tensor] = []
        with torch.inference_mode():  # Views are many small operations, and each gets cheaper.
            for name, repeats in groupby(names):
                count = len(list(repeats))
                stacked = torch.cat([inputs] * count) if count > 1 else inputs
                made += self.make_view(stacked, name, views).chunk(count)
        return made

    @property
    def view_families(self) -> tuple[str, ...]:
        """The ways in which `vary` can change an item, each of which domains may differ in."""
        return ()

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        """Return a view of each row as a row, drawn from torch's global generator."""
        raise NotImplementedError

    # Named columns

    @property
    def groups(self) -> dict[str, slice]:
        """The parts of a row that the user knows by name, such as a table's columns."""
        return {}

    def columns_read(self, names: Sequence[str]) -> list[str]:
        """Return those of an input table's columns that the model reads."""
        return list(names)

    def without_columns(self, names: Collection[str]) -> Self:
        """Return the format in which these columns are unused too."""
        return self

    @property
    def native_columns(self) -> Columns | None:
        """Where categories and gaps lie, if the rows are a table's columns, which suit trees."""
        return None

    # Going on from a model

    @property
    def recipe_keys(self) -> dict[str, Any]:
        """The recipe keys that this format fixes for a run that continues from its model."""
        return {"image_size": None}

    def shrunk(self, size: int) -> Self:
        """Return the format for `transfer --shrink`."""
        raise AcclimateError(SHRINK_MISUSED)
