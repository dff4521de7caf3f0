"""How a model wants its inputs: the half of a kind of data that travels with the model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.models.architecture import Architecture
from acclimate.models.views import View, Views, stacked_views
from acclimate.runtime.settings import Settings

if TYPE_CHECKING:  # Rows that go to no network never need it.
    import torch
    from torch import Tensor

SHRINK_MISUSED = "--shrink takes a size in pixels, up to the run's own image size."


@dataclass(frozen=True)
class Columns:
    """How a table's columns lie among the features. An encoder's features have none."""

    categories: Sequence[tuple[int, int]] = ()
    """The start and stop of each one-hot block."""
    gaps: Sequence[tuple[int, int]] = ()
    """Each number that may be missing, and the feature that flags it."""

    def measured(self, width: int) -> np.ndarray:
        """A mask of the features that are quantities, not indicators of a category or a gap."""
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
    """Whether inputs are levels in [0, 1], as `deep.attacks` needs."""

    kind: str

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one row."""

    @abstractmethod
    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        """One view of each item, drawn separately from torch's global generator."""

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        return stacked_views(self.make_view, inputs, names, views)

    @property
    def view_families(self) -> tuple[str, ...]:
        """The ways in which `vary` can change an item, each of which domains may differ in."""
        return ()

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        """A view of each row as a row, drawn from torch's global generator."""
        raise NotImplementedError

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        import torch

        tensor = torch.from_numpy(rows)
        if device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=device.type == "cuda")

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        """Of the model's `mean` and `deviation`."""
        return self.shape

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        """The deviation and mean of a sample, or None for inputs that are not scaled."""
        import torch

        return torch.std_mean(inputs, (0,), correction=0)

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        """What the encoder is called with."""
        return (inputs - mean) / deviation

    def batch_size(self, device: torch.device) -> int:
        """For inference."""
        return 4096

    def in_batch_order(
        self, positions: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Padded rows are cheaper sorted by length. `take` gives the rows at some positions."""
        return positions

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
        """For rows that are a table's columns, which suit trees."""
        return None

    @property
    def recipe_keys(self) -> dict[str, Any]:
        """Those that this format settles for a run that goes on from its model."""
        return {"image_size": None}

    def shrunk(self, size: int) -> Self:
        """The format for `transfer --shrink`."""
        raise AcclimateError(SHRINK_MISUSED)
