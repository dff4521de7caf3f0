"""What a kind of data must provide. Code outside `modalities` treats all kinds alike.

A `Reader` turns an input into `Items`. A `Modality` turns those into a model's rows, and holds the
kind's three other jobs: its `Planner`, its `Encoders` and its `NamedColumns`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import pandas as pd
from pydantic import Field

from acclimate.data.dataset import Dataset
from acclimate.data.inputs import Array, Table
from acclimate.data.items import Failures, Items, Pool, Prepared, blocks, report_unreadable
from acclimate.data.options import Reading
from acclimate.data.table_files import CELLS_AT_ONCE
from acclimate.errors import AcclimateError
from acclimate.models.formats import Architecture, InputFormat, Views
from acclimate.models.model import Encoder
from acclimate.settings import Settings, filled

if TYPE_CHECKING:
    from torch import Tensor, nn

    from acclimate.modalities.tables.cells import TableFormat
    from acclimate.models.networks.hardware import Budget, ItemCost
    from acclimate.models.networks.network import Backbone, Network

STREAM_BLOCK = 4096
FLOPS_PER_VALUE = 3000
"""The cost of augmenting and normalising one pixel or reading, for `ItemCost.traffic`."""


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
class Traits:
    """What the plan says about a chosen encoder, and what that encoder asks of training."""

    description: str = ""
    """Completes "The model is built on ..."."""
    scratch_rate: float = 3e-3
    """AdamW's learning rate from random weights."""
    tuning_rate: float = 2e-3
    """AdamW's learning rate from pretrained weights."""
    large_items: bool = False
    """If so, batches are halved on a CPU."""
    local_crops: int = 0
    """How many small views SwAV takes of each item."""
    attack_radii: Mapping[str, float] | None = None
    """The default radius of an attack, for each norm. None if inputs cannot be attacked."""
    name_scale: float = 100
    """The factor that turns the cosine between an item and a class's name into a logit."""


@dataclass(frozen=True)
class Shown:
    """One item for a person to look at. A page shows whichever parts are set."""

    picture: np.ndarray | None = None
    """uint8 (H, W, 1) or (H, W, 3)."""
    lanes: list[tuple[str, np.ndarray]] | None = None
    """Captions and wide images, to be set one under another."""
    cells: list[tuple[str, str]] | None = None
    """Names and values."""
    text: str | None = None
    audio: bytes | None = None
    """A WAV file."""


@dataclass(frozen=True)
class Export:
    """A network wrapped to take what the user has at hand, and how to trace and check it."""

    module: nn.Module
    inputs: Mapping[str, Tensor]
    """Real arguments for `module`, under their names in the file."""
    rows: np.ndarray
    """The same items as the model takes them. The file must agree with it on these."""
    traced: tuple[Tensor, ...]
    """Arguments to trace with: no free axis has length 1, or the length of a fixed one."""
    free_axes: Mapping[int, str] = field(default_factory=dict)
    """The axes of the arguments that may have any length, besides the batch axis."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Entries for the file's metadata."""
    beside: Mapping[str, bytes] = field(default_factory=dict)
    """Files to write next to it, by suffix, such as ".tokenizer.json"."""
    table: TableFormat | None = None
    """The format of the encoded columns that are the module's last argument, if it has one."""


Stream = Iterator[tuple[np.ndarray, np.ndarray, Failures]]
"""Block by block: the positions of some items, their rows, and which of them are unreadable."""
C = TypeVar("C", bound=Choices)
F = TypeVar("F", bound=InputFormat)


def with_views(choices: C, **defaults: Any) -> C:
    """Return the choices with these values for the views that are still unset."""
    return choices.model_copy(update={"views": filled(choices.views, **defaults)})


def rows_at_once(layout: InputFormat) -> int:
    """Return how many rows to lay out together, so that long ones take bounded memory."""
    return int(np.clip(CELLS_AT_ONCE // np.prod(layout.shape), 1, STREAM_BLOCK))


class Reader(ABC):
    """Reads one kind of data from a table or an array. Folders are read alike for all kinds.

    Every reader is imported to decide what an input holds, so none may import torch.
    """

    kind: ClassVar[str]
    """As in `Format.kind` and `Items.kind`."""
    called: ClassVar[str]
    """Completes "the input holds ..."."""
    noun: ClassVar[str]
    """The plural word for its items."""
    suffixes: ClassVar[frozenset[str]] = frozenset()
    """The suffixes of files that each hold one item."""
    array_key: ClassVar[str | None] = None
    """Its array's name in an .npz file."""
    item_in_each_row: ClassVar[bool] = False
    """If so, a long table can be read a part at a time."""

    @abstractmethod
    def read(self, container: Table | Array, reading: Reading) -> Items | None:
        """Return the items, or None if this kind cannot come in that form."""

    def listed_in(self, table: Table) -> Items | None:
        """Return the files of this kind that a column of the table names, if one does."""
        manifest = table.listed_files(self.suffixes)
        return manifest.listed(self.kind) if manifest else None

    @abstractmethod
    def show(self, items: Items, position: int) -> Shown:
        """Return an item as the user gave it."""

    @abstractmethod
    def modality(self) -> Modality[Any]:
        """Import and return the rest of this kind, which may need torch."""


class Planner(ABC, Generic[F]):
    """Chooses the recipe, the encoder and the format, where the user leaves them open.

    Most kinds set the attributes below and define `choose_model`, `layout` and `traits`. Images
    choose their recipe and views from the data, so they override the rest instead.
    """

    called: ClassVar[str]
    """Completes "--image-size does not apply to ..."."""
    fixed_backbone: ClassVar[str]
    """The built-in backbone that needs no training."""
    trained_backbone: ClassVar[str]
    """The built-in backbone that is trained from scratch."""
    why_frozen: ClassVar[str]
    """Completes "The training recipe is 'frozen', because ..."."""
    default_seconds: ClassVar[float] = 500
    default_views: ClassVar[Views] = Views()
    """The defaults for the keys of `Views`, in a recipe that trains a network."""
    paper_views: ClassVar[Mapping[str, Any]] = {}
    """Recipe keys that give the views of Garg et al., without ours that imitate a shift."""

    def choose_recipe(self, wishes: Choices, dataset: Dataset) -> tuple[str, str]:
        """Return the named recipe that `auto` uses, and the reason."""
        if wishes.backbone == self.trained_backbone:
            return "balanced-stoc", f"{wishes.backbone} has no pretrained weights"
        return "frozen", self.why_frozen

    def fill_choices(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool, has_model: bool
    ) -> tuple[C, list[str]]:
        """Return the choices with none of this kind's keys left open, and notes for the user.

        With `has_model` the encoder and format are given, and only views are left to choose.
        """
        if trains:
            choices = with_views(choices, **self.default_views.model_dump(exclude_unset=True))
        if has_model:
            return choices, []
        if choices.image_size:
            raise AcclimateError(f"--image-size does not apply to {self.called}.")
        return self.choose_model(choices, dataset, budget, trains)

    def choose_model(
        self, choices: C, dataset: Dataset, budget: Budget, trains: bool
    ) -> tuple[C, list[str]]:
        """Fill in the backbone and its sizes. This is the step of `fill_choices` that differs."""
        return self.with_backbone(choices, trains), []

    def with_backbone(self, choices: C, trains: bool) -> C:
        """Fill in a built-in backbone if none is named, and whether the backbone is pretrained."""
        backbone = choices.backbone or (self.trained_backbone if trains else self.fixed_backbone)
        is_built_in = backbone in (self.trained_backbone, self.fixed_backbone)
        pretrained = not is_built_in and choices.pretrained is not False
        return choices.model_copy(update={"backbone": backbone, "pretrained": pretrained})

    @abstractmethod
    def layout(self, choices: Choices, dataset: Dataset) -> F:
        """Return the format in which the chosen encoder takes these items."""

    def architecture(self, choices: Choices) -> Architecture:
        """Return the chosen encoder's description. By default it is a built-in one."""
        assert choices.backbone, "the recipe is not resolved"
        keys = {"width", "depth"} if choices.backbone == self.trained_backbone else set()
        options = choices.model_dump(include=keys, exclude_none=True)
        return Architecture(library="acclimate", name=choices.backbone, options=options)

    @abstractmethod
    def traits(self, choices: Choices) -> Traits:
        """Describe the chosen encoder, without opening its files: after `transfer` it has none."""

    def choose_teacher(self, choices: C, dataset: Dataset, budget: Budget) -> C:
        """Fill in the frozen encoder that gives a second opinion on the user's network."""
        return self.fill_choices(filled(choices, pretrained=True), dataset, budget, False, False)[0]

    def can_tune(self, choices: Choices) -> bool:
        """Return whether `auto` may go on from frozen features to the encoder's last blocks."""
        return False


class Encoders(ABC, Generic[F]):
    """Makes the networks of one kind of data."""

    @abstractmethod
    def build(self, architecture: Architecture, layout: F) -> nn.Module:
        """Return an encoder with random weights. Nothing is downloaded."""

    def build_classifier(self, architecture: Architecture, layout: F) -> nn.Module:
        """Do what `build` does, for an architecture that has a `checkpoint`."""
        from acclimate.modalities.user_network import build_trunk

        return build_trunk(architecture, layout)

    def load(self, name: str, architecture: Architecture, layout: F) -> Backbone:
        """Return the pretrained encoder of a folder, or of a hub name with any @revision."""
        raise AcclimateError(f"The backbone {name!r} has no pretrained weights.")

    @abstractmethod
    def cost(self, architecture: Architecture, layout: F) -> ItemCost:
        """Estimate the work of encoding one item."""

    def embed_texts(self, encoder: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        """Return the texts as (N, width) vectors in the encoder's feature space, if it can."""
        return None

    def export(self, model: Network, layout: F, rows: np.ndarray) -> Export:
        """Wrap a network so that it takes what the user has. `rows` are a few real ones."""
        raise NotImplementedError


class NamedColumns(Generic[F]):
    """The parts of items that have names: a table's columns, or the channels of series.

    They are compared between inputs, to find shifts and data faults. By default there are none.
    """

    def layout(self, dataset: Dataset) -> F | None:
        """Return a format that will do for `values`, found without choosing an encoder."""
        return None

    def roles(self, dataset: Dataset) -> dict[str, str]:
        """Return how each column of the source is used, in the words that `check` prints."""
        return {}

    def values(self, items: Items, layout: F, positions: np.ndarray) -> dict[str, pd.Series]:
        """Return the columns of the items at `positions`, as they came.

        Each holds floats or is categorical, with NaN for a gap. A categorical one also lists the
        values that only the other items have.
        """
        return {}

    def from_rows(self, rows: np.ndarray, layout: F) -> dict[str, pd.Series]:
        """Recover the columns from a model's rows, where only those are stored. Gaps are filled."""
        return {}


class Modality(ABC, Generic[F]):
    """Turns one kind of items into a model's rows, and shows them to a person.

    It holds no state: facts about one task are kept with `Dataset.once`. What a model needs at run
    time (tensors, scaling, views, batching) is on `Format`.
    """

    reader: ClassVar[Reader]
    Format: type[F]
    planner: Planner[F]
    encoders: Encoders[F]
    named_columns: NamedColumns[F] = NamedColumns()

    @abstractmethod
    def load(self, items: Items, layout: F) -> tuple[Pool, Failures]:
        """Return a row for every item, blank where it cannot be read."""

    def stream(self, items: Items, layout: F) -> Stream:
        """Yield the rows in blocks. Override it where loading keeps much in memory."""
        pool, failures = self.load(items, layout)
        for index in blocks(len(items), rows_at_once(layout)):
            yield index, pool.take(index), failures

    def prepare(self, items: Items, layout: F) -> Prepared:
        """Load the items, and leave out those that cannot be read, unless they are too many."""
        pool, failures = self.load(items, layout)
        report_unreadable(items, failures, self.reader.noun, strict=True)
        return Prepared.of(items, pool, failures)

    @abstractmethod
    def sketch(self, dataset: Dataset, items: Items) -> tuple[Pool, Failures]:
        """Return a cheap vector for each item, with equal keys for equal content, for `check`."""

    def show_row(self, row: np.ndarray, layout: F) -> Shown:
        """Return an item as a model takes it. Only kinds with `view_families` are asked."""
        raise NotImplementedError

    @abstractmethod
    def example(self, layout: F, reading: Reading) -> pd.DataFrame:
        """Return an example item, as a request gives it: rows, or a cell with a file or array."""
