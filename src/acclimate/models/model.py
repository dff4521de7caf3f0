"""A model: an encoder that turns rows into features, a head that scores those, and their task.

It is all that passes between stages, and all that is saved or exported. Nothing here needs torch:
the encoder that runs a network is in `networks.embedder`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from acclimate.compute import gather_objects, rank, world_size
from acclimate.console import track
from acclimate.data.items import Items, Pool, blocks
from acclimate.models.formats import NO_NETWORK, Architecture, Columns, InputFormat
from acclimate.models.heads import BLOCK, Head, Linear
from acclimate.models.networks.hardware import EAGER, Runtime
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import Decision

if TYPE_CHECKING:
    from acclimate.models.user_estimator.estimator import FittedEstimator

Finish = Callable[[np.ndarray], np.ndarray]
"""Maps a block's features to what is kept of them, such as a head's predictions."""


class Use(Enum):
    """What features are wanted for, which decides the runtimes that may compute them."""

    IN_RUN = auto()
    """They are used together with the run's other features, and many may be in the cache."""
    FEATURES = auto()
    """They are returned to the caller, who may combine them with others."""
    PREDICTIONS = auto()
    """They are classified and dropped, so they need not have the run's precision."""


@dataclass(frozen=True)
class Block:
    """Some items of an input. Inputs of any length are encoded a block at a time."""

    positions: np.ndarray
    """The positions of its items in the whole input."""
    take: Callable[[np.ndarray], np.ndarray]
    """Gives its rows, by their places in the block."""
    keys: Callable[[], np.ndarray]
    """Gives a hash of each item. It may read files, so it is called only if there is a cache."""
    on_items: Callable[[Callable[[Items], np.ndarray]], np.ndarray] | None = None
    """As `Pool.on_items`."""


@dataclass(frozen=True)
class Results:
    """Features or predictions, for the items of an input that could be read."""

    positions: np.ndarray
    values: np.ndarray


@dataclass(eq=False)
class Encoder:
    """Turns rows into `width` features. A subclass overrides `encode`."""

    layout: InputFormat
    architecture: Architecture
    width: int
    columns: Columns | None = None
    """How the features divide into a table's columns, if they are those."""
    is_pretrained: bool = False
    is_cheap: bool = True
    """Whether its features are cheap to compute again: they are cached, or nothing was trained."""
    is_unlearnt: bool = False
    """Whether its features are generic statistics, not learned ones, so that many are noise."""
    runtime: Runtime = EAGER
    class_vectors: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By class: the direction of its name or description among the features, if that is known."""
    user_estimator: "FittedEstimator | None" = None
    """The user's estimator, if the features end in its scores."""

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each block's positions and features, which here are its rows as they are.

        The blocks hold up to `count` items in all. `done` may be told of progress within a block.
        """
        for block in parts:
            yield block.positions, block.take(np.arange(len(block.positions)))

    @property
    def inner(self) -> "Encoder":
        """This encoder without the scores of the user's estimator."""
        return self

    def weights(self) -> dict[str, np.ndarray]:
        """Return the arrays that are saved for it."""
        return {}

    def vectors_of(self, classes: Sequence[str]) -> np.ndarray | None:
        """Return the (classes, width) class vectors, or None unless every class has one."""
        if not classes or any(name not in self.class_vectors for name in classes):
            return None
        return np.stack([self.class_vectors[name] for name in classes])

    def same_as(self, other: "Encoder") -> bool:
        """Return whether the two have the same width and weights."""
        if other is self or other.width != self.width:
            return other is self
        ours, theirs = self.weights(), other.weights()
        are_equal = (np.array_equal(ours[name], theirs[name]) for name in ours)
        return ours.keys() == theirs.keys() and all(are_equal)

    def run(
        self, parts: Iterable[Block], count: int, title: str, use: Use, finish: Finish = np.asarray
    ) -> Results:
        """Encode and finish those of `count` items that the blocks hold, showing progress."""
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
        """Return float32 (N, width) features. The ranks share the work, so all must call it."""
        share = np.array_split(np.arange(len(pool)), world_size())[rank()]

        def block(index: np.ndarray) -> Block:
            part = pool.select(share[index])
            return Block(index, part.take, lambda: part.keys, part.on_items)

        parts = map(block, blocks(len(share), BLOCK))
        each = gather_objects(self.run(parts, len(share), title, Use.IN_RUN, finish).values)
        return np.concatenate(each) if len(each) > 1 else each[0]


class Identity(Encoder):
    """For rows that already are features: a table's columns, or `width` stored features."""

    def __init__(
        self, layout: InputFormat, width: int | None = None, columns: Columns | None = None
    ) -> None:
        columns = columns if width else layout.native_columns
        super().__init__(layout, NO_NETWORK, width or layout.shape[0], columns)


@dataclass(frozen=True, eq=False)
class Model:
    """Rows become features, features become scores, and the task says what those mean."""

    encoder: Encoder
    head: Head
    task: Task

    @classmethod
    def unfitted(cls, encoder: Encoder, task: Task) -> "Model":
        """Return a model whose head scores everything 0."""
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
        """Return float32 (N, outputs) predictions for (N, width) features."""
        return self.task.link(self.head.all_scores(features))

    def on_pool(self, pool: Pool, title: str = "Predicting") -> np.ndarray:
        """Return the predictions for a pool's rows. Every rank must call it."""
        return self.encoder.embed(pool, title, self.on_features)
