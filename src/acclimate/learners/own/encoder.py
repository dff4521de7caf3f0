"""Features that end in the scores of the user's estimator.

It reads their own columns, not our rows. As features, its scores are stored, monitored and built
on by `update` like any others.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from acclimate.data.items import Items
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.encoder import Block, Encoder, Use


class WithOwnScores(Encoder):
    own: OwnEstimator

    def __init__(self, inner: Encoder, own: OwnEstimator) -> None:
        super().__init__(
            inner.layout,
            inner.architecture,
            inner.width + own.outputs,
            inner.columns,
            inner.is_pretrained,
            inner.is_cheap,
            inner.is_unlearnt,
            inner.runtime,
        )
        self._inner, self.own = inner, own

    @property
    def inner(self) -> Encoder:
        return self._inner

    def weights(self) -> dict[str, np.ndarray]:
        return self.inner.weights()

    def _scores(self, items: Items) -> np.ndarray:
        return self.own.score_items(items) if items.own_scores is None else items.own_scores

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waiting: deque[np.ndarray] = deque()

        def scored() -> Iterator[Block]:
            for block in parts:
                assert block.on_items
                waiting.append(block.on_items(self._scores))
                yield block

        for positions, features in self.inner.encode(scored(), count, use, done):
            yield positions, np.hstack([features, waiting.popleft()], dtype=np.float32)
