"""What a kind of data must answer. Nothing outside `modalities` knows one kind from another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import pandas as pd
from pydantic import Field

from acclimate.compute import Budget, ItemCost
from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Container
from acclimate.data.items import Failures, Items, Pool, Prepared, blocks, report_unreadable
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.models.formats import Architecture, Front, InputFormat, Views
from acclimate.models.model import Encoder
from acclimate.settings import Settings
from acclimate.training.stage import Habits

if TYPE_CHECKING:
    from torch import Tensor, nn

    from acclimate.models.networks.backbones import Backbone
    from acclimate.models.networks.network import Network

STREAM_BLOCK = 4096


class Choices(Settings):
    """The keys of a recipe that a modality fills in. Each kind leaves the others' unset."""

    backbone: str | None = None
    pretrained: bool | None = None
    small_stem: bool | None = None
    width: int | None = Field(None, ge=2, le=8192)
    depth: int | None = Field(None, ge=1, le=16)
    even_contrast: bool | None = None
    grid_features: bool | None = None
    image_size: int | None = Field(None, ge=8, le=2048)
    channels: Literal[1, 3] | None = None
    max_tokens: int | None = Field(None, ge=1)
    tfidf_width: int | None = Field(None, ge=0, le=4096)
    source_limit: int | None = Field(None, ge=2)
    class_names: bool | None = None
    """False keeps an encoder that reads words from using the classes' names or descriptions."""
    class_descriptions: dict[str, str] | None = None
    views: Views = Views()


@dataclass(frozen=True)
class Shown:
    """One item for a person to look at. A page shows whichever parts are set."""

    picture: np.ndarray | None = None
    """uint8 (H, W, 1) or (H, W, 3)."""
    lanes: list[tuple[str, np.ndarray]] | None = None
    """Captions and wide pictures, to be set one under another."""
    cells: list[tuple[str, str]] | None = None
    """Names and values."""
    text: str | None = None
    audio: bytes | None = None
    """A WAV file."""


@dataclass(frozen=True)
class Export:
    module: nn.Module
    """From what the user has at hand to (N, classes) probabilities."""
    inputs: Mapping[str, Tensor]
    """Real arguments for `module`, under their names in the file."""
    rows: np.ndarray
    """The same items as the model takes them. The file must agree with it on these."""
    traced: tuple[Tensor, ...]
    """Arguments to trace with: no free axis has length 1, or the length of a fixed one."""
    free_axes: Mapping[int, str] = field(default_factory=dict)
    """Of every argument, besides the batch."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """For the file's metadata."""
    beside: Mapping[str, bytes] = field(default_factory=dict)
    """Files to write next to it, by suffix, such as ".tokenizer.json"."""
    front: Front | None = None
    """For an argument that is computed inside the file. Only its batch axis is free."""


C = TypeVar("C", bound=Choices)
F = TypeVar("F", bound=InputFormat)


class Reader(ABC):
    """Recognises and reads a kind of data. All see every source, so none may import torch."""

    kind: ClassVar[str]
    """As in `Format.kind` and `Items.kind`."""
    called: ClassVar[str]
    """Completes "the input holds ..."."""
    noun: ClassVar[str]
    """For its items, in the plural."""
    suffixes: ClassVar[frozenset[str]] = frozenset()
    """Of files that each hold one item."""
    array_key: ClassVar[str | None] = None
    """Its array's name in an .npz file."""
    item_in_each_row: ClassVar[bool] = False
    """If so, a long table can be read a part at a time."""
    cuts_windows: ClassVar[bool] = False
    """Whether it heeds `Reading.window`."""

    @abstractmethod
    def claim(self, container: Container, reading: Reading) -> float:
        """From 0, not mine, to 1, surely mine. The highest claim on a source settles its kind."""

    @abstractmethod
    def read(self, container: Container, reading: Reading) -> Items | None:
        """None if this kind cannot come in that form. A target is read whatever the claim on it."""

    @abstractmethod
    def modality(self) -> Modality[Any]:
        """The rest of this kind, imported only now."""


class Modality(ABC, Generic[F]):
    """Holds no state: facts about one task are kept with `Dataset.once`.

    What a model needs at run time (tensors, scaling, views, batching) is on `Format`.
    """

    reader: ClassVar[Reader]
    Format: type[F]
    default_seconds: ClassVar[float] = 500
    paper_views: ClassVar[Mapping[str, Any]] = {}
    """Recipe keys that give the views of Garg et al., without ours that imitate a shift."""

    @property
    def called(self) -> str:
        return self.reader.called

    @property
    def noun(self) -> str:
        return self.reader.noun

    # Loading

    @abstractmethod
    def load(self, items: Items, layout: F) -> tuple[Pool, Failures]:
        """A row for every item, blank where it cannot be read."""

    def stream(self, items: Items, layout: F) -> Iterator[tuple[np.ndarray, np.ndarray, Failures]]:
        """Positions, rows and failures, block by block. Override it if rows outweigh the input."""
        pool, failures = self.load(items, layout)
        for index in blocks(len(items), STREAM_BLOCK):
            yield index, pool.take(index), failures

    def prepare(self, items: Items, layout: F) -> Prepared:
        pool, failures = self.load(items, layout)
        report_unreadable(items, failures, self.noun, strict=True)
        return Prepared.of(items, pool, failures)

    @abstractmethod
    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """For `check`: a cheap vector for each item, with equal keys for equal content."""

    @abstractmethod
    def show(self, items: Items, position: int) -> Shown: ...

    def show_row(self, row: np.ndarray, layout: F) -> Shown:
        """As a model takes it. Only kinds with `view_families` are asked."""
        raise NotImplementedError

    def column_layout(self, dataset: Dataset) -> InputFormat | None:
        """For `check`: a format that will do for `raw_columns`, found with no encoder."""
        return None

    def raw_columns(self, items: Items, layout: F, positions: np.ndarray) -> dict[str, pd.Series]:
        """The named parts of the items at `positions`, as they came.

        Each holds floats or is categorical, with NaN for a gap. A categorical one also lists the
        values that only the other items have.
        """
        return {}

    def columns(self, rows: np.ndarray, layout: F) -> dict[str, pd.Series]:
        """The same from a model's rows, whose gaps are filled, for runs that kept nothing else."""
        return {}

    def roles(self, dataset: Dataset) -> dict[str, str]:
        """For `check`: what is made of each column of the source that this kind was given."""
        return {}

    # Planning

    @abstractmethod
    def choose_recipe(self, wishes: Choices, dataset: Dataset, budget: Budget) -> tuple[str, str]:
        """The named recipe that `auto` uses, and the reason."""

    @abstractmethod
    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        """The choices with none of this kind's keys left open, and notes for the user.

        With `has_model` the encoder and format are given, and only views are left to choose.
        """

    @abstractmethod
    def layout(self, choices: Choices, dataset: Dataset) -> F: ...

    @abstractmethod
    def architecture(self, choices: Choices) -> Architecture: ...

    @abstractmethod
    def cost(self, architecture: Architecture, layout: F) -> ItemCost: ...

    def can_tune(self, choices: Choices) -> bool:
        """Whether `auto` may go on from frozen features to the encoder's last blocks."""
        return False

    def habits(self, choices: Choices) -> Habits:
        return Habits()

    @abstractmethod
    def describe(self, choices: Choices) -> str:
        """Completes "Plan: erm for 100 steps, on ..."."""

    # Encoders and export

    @abstractmethod
    def build_encoder(self, architecture: Architecture, layout: F) -> nn.Module:
        """With random weights, and no download."""

    def load_encoder(self, name: str, architecture: Architecture, layout: F) -> Backbone:
        """With the pretrained weights of a hub name or a folder."""
        raise AcclimateError(f"There are no pretrained backbones for {self.called}.")

    def embed_texts(self, pretrained: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        """(N, width) directions among a pretrained encoder's features, if it can read words."""
        return None

    @abstractmethod
    def example(self, layout: F, reading: Reading) -> pd.DataFrame:
        """One made-up item, as a request gives it: rows, or a cell with a file or an array."""

    @abstractmethod
    def export(self, model: Network, layout: F, rows: np.ndarray) -> Export:
        """`rows` are a few real ones, saved with the run."""
