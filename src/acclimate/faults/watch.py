"""Noticing a broken feed while predicting.

The search for faults takes many times as long as predicting a small batch does. So it runs only
for a batch that is unlike those which it has lately found sound.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from acclimate.data.items import Items
from acclimate.faults.feed import Feed
from acclimate.faults.search import described
from acclimate.modalities.raw_columns import sampled_columns
from acclimate.models.formats import Columns
from acclimate.models.model import Model
from acclimate.runtime.progress import warn, warning_only_if

FEWEST_ITEMS, MOST_ITEMS = 30, 500
MOST_CORRELATED, REMEMBERED = 100, 8
STANDARD_ERRORS, MOST_GROWTH = 4.5, 2


@dataclass(frozen=True)
class _Moments:
    """Of a batch's features. Every kind of fault changes some of them."""

    count: int
    mean: np.ndarray
    spread: np.ndarray
    correlations: np.ndarray
    is_dense: np.ndarray
    """A mask of the quantities that seldom repeat one value. Only their spread is steady."""

    @classmethod
    def of(cls, features: np.ndarray, measured: np.ndarray) -> "_Moments":
        rows = features[:: 1 + len(features) // MOST_ITEMS].astype(np.float64)
        mean, spread = rows.mean(0), rows.std(0)
        some = np.flatnonzero(measured)[:MOST_CORRELATED]
        signs = np.sign(rows[:, some] - mean[some])  # A few large values would swing Pearson's.
        is_dense = measured & (np.mean(rows == np.median(rows, 0), 0) < 0.5)
        return cls(len(rows), mean, spread, signs.T @ signs / len(rows), is_dense)

    def covers(self, batch: "_Moments") -> bool:
        """Return whether `batch` differs only by chance, and is not much larger than this one."""
        chance = STANDARD_ERRORS * np.sqrt(1 / self.count + 1 / batch.count)
        spread = np.sqrt((np.square(self.spread) + np.square(batch.spread)) / 2)
        narrow, wide = np.sort([self.spread, batch.spread], 0)[:, self.is_dense]
        return bool(
            2 * self.count >= batch.count
            and (np.abs(batch.mean - self.mean) <= chance * spread).all()
            and (np.abs(batch.correlations - self.correlations) <= chance).all()
            and (wide <= MOST_GROWTH * narrow).all()
        )


@dataclass(frozen=True)
class FeedWatch:
    feed: Feed
    _sound: deque[_Moments] = field(default_factory=lambda: deque(maxlen=REMEMBERED))

    def check(self, items: Items, features: np.ndarray, model: Model) -> None:
        """Warn of the batch's faults. `features` are the model's, for some of its items."""
        if len(items) < FEWEST_ITEMS or not self.feed.source:
            return
        moments = _Moments.of(
            features, (model.encoder.columns or Columns()).measured(features.shape[1])
        )
        if any(sound.covers(moments) for sound in tuple(self._sound)):
            return
        with warning_only_if(lambda _: False):  # Predicting has read the same cells.
            faults = self.feed.faults_of(sampled_columns([items], model.layout, MOST_ITEMS))
        if faults:
            warn(" ".join(described(faults)))
        else:
            self._sound.appendleft(moments)
