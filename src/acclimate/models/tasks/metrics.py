"""The metrics. Each takes many weightings of the items at once, which is what an interval needs."""

import json
from collections.abc import Sequence
from typing import Literal

import numpy as np

from acclimate.settings import Settings

# How a model's probabilities become a label.

Metric = Literal["accuracy", "balanced-accuracy", "f1", "auc", "average-precision"]


class Decision(Settings):
    """With neither a threshold nor weights, the label is the likeliest class."""

    metric: Metric = "accuracy"
    positive: int | None = None
    """A position among the model's classes. Without one, a metric is a mean over the classes."""
    threshold: float | None = None
    """The positive class is chosen from this probability on, and otherwise the likeliest other."""
    weights: tuple[float, ...] | None = None
    """One for each class. The label is the class with the largest weighted probability."""

    @property
    def is_likeliest(self) -> bool:
        return self.threshold is None and not self.weights

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """(N, classes) to N positions among the classes."""
        if self.threshold is not None:
            is_positive = probabilities[:, self.positive] >= self.threshold
            probabilities = probabilities.copy()
            probabilities[:, self.positive] = np.where(is_positive, 2, -1)
        elif self.weights:
            probabilities = probabilities * self.weights
        return np.asarray(probabilities.argmax(1))

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """The probability of each chosen label."""
        return np.asarray(probabilities[np.arange(len(probabilities)), self.choose(probabilities)])

    def notes(self, classes: Sequence[str]) -> dict[str, str]:
        """For an exported file's metadata."""
        notes = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in self.model_dump(exclude_defaults=True).items()
        }
        return notes | ({} if self.positive is None else {"positive": classes[self.positive]})


LIKELIEST = Decision()


# The metrics. Each takes many weightings of the items at once, which is what an interval needs.

TITLES: dict[Metric, str] = {
    "accuracy": "accuracy",
    "balanced-accuracy": "balanced accuracy",
    "f1": "F1",
    "auc": "AUC",
    "average-precision": "average precision",
}
RANKING = ("auc", "average-precision")
"""These judge the order of the probabilities, and no label."""


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.asarray(above / np.where(below > 0, below, np.nan))


def by_score(
    scores: np.ndarray, members: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of members, and of the rest, at each distinct score from the highest down."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    hits, misses = (
        np.add.reduceat((weights * part)[:, order], starts, axis=1) for part in (members, ~members)
    )
    return hits, misses


def _of_class(
    metric: str, scores: np.ndarray, called: np.ndarray, members: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """One class against the rest."""
    if metric not in RANKING:
        found, size = weights @ (called & members), weights @ members
        if metric == "f1":
            return _ratio(2 * found, (size + weights @ called) * (size > 0))
        return _ratio(found, weights @ called if metric == "precision" else size)
    hits, misses = by_score(scores, members, weights)
    found, size = hits.cumsum(1), hits.sum(1)
    if metric == "auc":
        return _ratio((misses * (found - hits / 2)).sum(1), size * misses.sum(1))
    return _ratio((hits * found / (found + misses.cumsum(1)).clip(1e-12)).sum(1), size)


def weighted_scores(
    metric: str,
    positive: int | None,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """One score for each row of `weights`, or NaN where a class that it needs is missing.

    `metric` may also be "recall" or "precision". A `truth` of -1 is none of the classes.
    """
    if metric == "accuracy":
        return _ratio(weights @ (predicted == truth), weights.sum(1))
    is_mean = positive is None or metric == "balanced-accuracy"
    each = np.array(
        [
            _of_class(metric, probabilities[:, one], predicted == one, truth == one, weights)
            for one in (np.unique(truth[truth >= 0]) if is_mean else [positive])
        ]
    ).reshape(-1, len(weights))
    return _ratio(np.nansum(each, 0), np.isfinite(each).sum(0))


def score(
    metric: str,
    positive: int | None,
    probabilities: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray,
) -> float | None:
    """None where it is undefined."""
    weights = np.ones((1, len(truth)))
    (value,) = weighted_scores(metric, positive, probabilities, predicted, truth, weights)
    return None if np.isnan(value) else float(value)
