"""What is passed between stages, saved and exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from acclimate import compute as distributed
from acclimate.compute import EAGER, Runtime
from acclimate.console import track
from acclimate.data.items import Items, Pool, blocks
from acclimate.models.formats import NO_NETWORK, Architecture, Columns, InputFormat
from acclimate.models.heads import Head, Linear
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import Decision

if TYPE_CHECKING:
    from acclimate.models.user_estimator.estimator import OwnEstimator


# From rows to features, a block at a time. Only an encoder that is a network needs torch.

BLOCK = 4096
Finish = Callable[[np.ndarray], np.ndarray]
"""What is kept of a block's features, such as a head's predictions."""


class Use(Enum):
    IN_RUN = auto()
    """The features join others of the run, and many may be in the cache."""
    FEATURES = auto()
    """They go to the caller, who may join them to others."""
    PREDICTIONS = auto()
    """They are classified and dropped, so they need not have the run's precision."""


@dataclass(frozen=True)
class Block:
    positions: np.ndarray
    """Where its results belong."""
    take: Callable[[np.ndarray], np.ndarray]
    """Its rows, by their place in the block."""
    keys: Callable[[], np.ndarray]
    """Called only if there is a cache, since it may have to read files."""
    lengths: np.ndarray | None = None
    """In tokens, if batches are to be filled by those."""
    on_items: Callable[[Callable[[Items], np.ndarray]], np.ndarray] | None = None
    """As `Pool.on_items`."""


@dataclass(frozen=True)
class Results:
    positions: np.ndarray
    """Of the items that could be read."""
    values: np.ndarray


@dataclass(eq=False)
class Encoder(ABC):
    layout: InputFormat
    architecture: Architecture
    width: int
    columns: Columns | None = None
    """How the features divide into a table's columns, if they are those."""
    is_pretrained: bool = False
    is_cheap: bool = True
    """Whether its features cost little to have again: they are cached, or nothing was trained."""
    is_unlearnt: bool = False
    """Whether it measures whatever might matter, so that much of its output is noise."""
    runtime: Runtime = EAGER
    class_vectors: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By class: the direction of its name or description among the features, if that is known."""
    own: "OwnEstimator | None" = None
    """The user's estimator, if the features end in its scores."""

    @abstractmethod
    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block's positions and features. `done` may be told of progress within a block."""

    @property
    def inner(self) -> "Encoder":
        """Without the scores of `own`."""
        return self

    def weights(self) -> dict[str, np.ndarray]:
        return {}

    def vectors_of(self, classes: Sequence[str]) -> np.ndarray | None:
        """(classes, width), or None unless every one has a vector."""
        if not classes or any(name not in self.class_vectors for name in classes):
            return None
        return np.stack([self.class_vectors[name] for name in classes])

    def same_as(self, other: "Encoder") -> bool:
        if other is self:
            return True
        if other.width != self.width:
            return False
        ours, theirs = self.weights(), other.weights()
        return ours.keys() == theirs.keys() and all(
            np.array_equal(ours[k], theirs[k]) for k in ours
        )

    def run(
        self, parts: Iterable[Block], count: int, title: str, use: Use, finish: Finish = np.asarray
    ) -> Results:
        """For those of `count` items that `parts` has."""
        results, filled = None, np.zeros(count, bool)
        with track(title, count) as done:
            for positions, features in self.encode(parts, count, use, done):
                values = finish(features)
                if results is None:
                    # Results kept block by block would split the heap, which then keeps growing.
                    results = np.empty((count, values.shape[1]), np.float32)
                results[positions], filled[positions] = values, True
                done(int(positions[-1]) + 1)
        if results is None:
            results = finish(np.zeros((count, self.width), np.float32))
        return Results(np.flatnonzero(filled), results if filled.all() else results[filled])

    def embed(
        self, pool: Pool, title: str = "Embedding", finish: Finish = np.asarray
    ) -> np.ndarray:
        """float32 (N, width), shared out over the ranks. Every rank must call it."""
        own = np.array_split(np.arange(len(pool)), distributed.world_size())[distributed.rank()]

        def block(index: np.ndarray) -> Block:
            part = pool.select(own[index])
            return Block(index, part.take, lambda: part.keys, on_items=part.on_items)

        # Larger blocks, sorted by length, need less padding.
        parts = map(block, blocks(len(own), BLOCK))
        each = distributed.gather_objects(
            self.run(parts, len(own), title, Use.IN_RUN, finish).values
        )
        return np.concatenate(each) if len(each) > 1 else each[0]


class Identity(Encoder):
    """For rows that already are features, such as a table's columns."""

    def __init__(self, layout: InputFormat) -> None:
        super().__init__(layout, NO_NETWORK, layout.shape[0], layout.native_columns)

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for block in parts:
            yield block.positions, block.take(np.arange(len(block.positions)))


# What is passed between stages, saved and exported.


@dataclass(frozen=True, eq=False)
class Model:
    """Rows become features, features become scores, and the task says what those mean."""

    encoder: Encoder
    head: Head
    task: Task

    @classmethod
    def unfitted(cls, encoder: Encoder, task: Task) -> "Model":
        head = Linear(np.zeros((task.outputs, encoder.width)), np.zeros(task.outputs))
        return cls(encoder, head, task)

    @property
    def layout(self) -> InputFormat:
        return self.encoder.layout

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def decision(self) -> Decision:
        assert isinstance(self.task, Classification)
        return self.task.decision

    def on_features(self, features: np.ndarray) -> np.ndarray:
        """float32 (N, outputs) predictions."""
        return self.task.link(self.head.all_scores(features))

    def on_pool(self, pool: Pool, title: str = "Predicting") -> np.ndarray:
        return self.encoder.embed(pool, title, self.on_features)
