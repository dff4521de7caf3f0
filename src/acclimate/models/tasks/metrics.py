"""The metrics of a classifier, and the rule from probabilities to labels that serves each best.

The metrics are written here because an interval needs one under hundreds of weightings of the
items at once. The tests compare them with scikit-learn's.
"""

import json
from collections.abc import Collection, Sequence
from typing import Literal, cast

import numpy as np

from acclimate.data.labels import class_name
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.settings import Settings

Metric = Literal["accuracy", "balanced-accuracy", "f1", "auc", "average-precision"]
TITLES: dict[Metric, str] = {
    "accuracy": "accuracy",
    "balanced-accuracy": "balanced accuracy",
    "f1": "F1",
    "auc": "AUC",
    "average-precision": "average precision",
}
RANKING = ("auc", "average-precision")
"""These metrics score the order of the probabilities, not the predicted labels."""
RARE = 0.4
"""A class is rare below this part of an even share: 20% of the items with two classes."""
IMAGINED_ITEMS = 20
"""Pseudo-counts with the source's class priors, so that a few items cannot set an extreme rule."""


# The metrics.


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.nan)


def by_score(scores: np.ndarray, members: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return the weight of the members and of the rest at each distinct score, highest first."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    return [np.add.reduceat((weights * part)[:, order], starts, 1) for part in (members, ~members)]


def _one_against_rest(
    metric: str, scores: np.ndarray, called: np.ndarray, members: np.ndarray, weights: np.ndarray
) -> np.ndarray:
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
    """Return a score for each row of `weights`, or NaN where a class that it needs is missing.

    `metric` may also be "recall" or "precision". A `truth` of -1 is none of the classes.
    """
    if metric == "accuracy":
        return _ratio(weights @ (predicted == truth), weights.sum(1))
    is_mean = positive is None or metric == "balanced-accuracy"
    by_class = [
        _one_against_rest(metric, probabilities[:, one], predicted == one, truth == one, weights)
        for one in (np.unique(truth[truth >= 0]) if is_mean else [positive])
    ]
    each = np.reshape(by_class, (-1, len(weights)))
    return _ratio(np.nansum(each, 0), np.isfinite(each).sum(0))


def score(
    metric: str, positive: int | None, chances: np.ndarray, predicted: np.ndarray, truth: np.ndarray
) -> float | None:
    """Return the metric with equal weights, or None where it is undefined."""
    weights = np.ones((1, len(truth)))
    (value,) = weighted_scores(metric, positive, chances, predicted, truth, weights)
    return None if np.isnan(value) else float(value)


# From probabilities to labels.


class Decision(Settings):
    """The user's metric, and the rule that serves it. By default the likeliest class wins."""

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
        """Turn (N, classes) probabilities into N positions among the classes."""
        if self.threshold is not None:
            is_positive = probabilities[:, self.positive] >= self.threshold
            probabilities = probabilities.copy()
            probabilities[:, self.positive] = np.where(is_positive, 2, -1)
        elif self.weights:
            probabilities = probabilities * self.weights
        return probabilities.argmax(1)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of each chosen label."""
        return probabilities[np.arange(len(probabilities)), self.choose(probabilities)]

    def notes(self, classes: Sequence[str]) -> dict[str, str]:
        """Return the rule as an exported file's metadata."""
        stated = self.model_dump(exclude_defaults=True).items()
        notes = {key: one if isinstance(one, str) else json.dumps(one) for key, one in stated}
        return notes | ({} if self.positive is None else {"positive": classes[self.positive]})


LIKELIEST = Decision()


def checked_metric(name: str, known: Collection[str] = TITLES) -> Metric:
    """Return the metric's canonical spelling, or refuse a name that is not among the `known`."""
    if (spelling := str(name).lower().replace("_", "-")) not in known:
        raise AcclimateError(f"Unknown metric {name!r}. Choose from: {', '.join(known)}.")
    return cast(Metric, spelling)


def checked_positive(name: object, classes: Sequence[str]) -> int:
    """Return the position of the class that --positive names."""
    if class_name(name) not in classes:
        raise AcclimateError(
            f"--positive names {str(name)!r}, but the classes are {listing(classes, 50)}."
        )
    return classes.index(class_name(name))


def usual_positive(classes: Sequence[str], priors: np.ndarray) -> int | None:
    """Return the default positive class of two: one named 1, true or yes, or else the rarer.

    With more than two classes, return None.
    """
    if len(classes) != 2:
        return None
    return int(classes[1].lower() in ("1", "true", "yes") or priors[1] <= priors[0])


def rare_class(priors: np.ndarray) -> int | None:
    """Return the rarest class if it is so rare that accuracy hides its errors, or else None."""
    rarest = int(np.where(priors > 0, priors, 1).argmin())
    return rarest if priors[rarest] * np.count_nonzero(priors) < RARE else None


def aim(
    metric: str | None, positive: object, classes: Sequence[str], priors: np.ndarray
) -> Decision:
    """Return a decision that has no threshold yet. `priors` are the source's."""
    chosen = checked_metric(metric or "accuracy")
    usual = None if chosen == "accuracy" else usual_positive(classes, priors)
    place = usual if positive is None else checked_positive(positive, classes)
    return Decision(metric=chosen, positive=place)


def _f1_threshold(chances: np.ndarray, prior: float) -> float:
    """Return half of the best expected F1 (Lipton, Elkan and Naryanaswamy 2014)."""
    found = np.sort(chances)[::-1].cumsum(dtype=np.float64)
    expected = 2 * found / (np.arange(1, len(found) + 1) + found[-1])
    trust = len(chances) / (len(chances) + IMAGINED_ITEMS)
    return float(trust * expected.max() / 2 + (1 - trust) * prior / (1 + prior))


def settled(aim: Decision, probabilities: np.ndarray, priors: np.ndarray) -> Decision:
    """Return `aim` with the threshold or weights that are best if the probabilities are right.

    This needs no labels, so it can be set on the target itself, and it is steadier than the best
    cut of a few held-out positives. Under AUC the labels serve balanced accuracy, and under
    average precision F1. `priors` are the source's. The numbers are rounded, so that those which
    are shown are those which are used.
    """
    plain = Decision(metric=aim.metric, positive=aim.positive)
    count, classes = probabilities.shape
    if aim.metric == "accuracy" or not count:
        return plain
    if aim.metric in ("f1", "average-precision"):
        wanted = range(classes) if aim.positive is None else [aim.positive]
        cuts = np.zeros(classes)
        cuts[wanted] = [_f1_threshold(probabilities[:, one], priors[one]) for one in wanted]
    else:
        total = probabilities.sum(0, dtype=np.float64) + IMAGINED_ITEMS * priors
        cuts = total / total.sum()
    # A class that the source lacks has no prior, so its cut is at least the mean of the others.
    cuts = np.where(priors > 0, cuts, np.maximum(cuts, cuts[priors > 0].mean()))
    # A class that the target seems to lack must not win on a trace of probability.
    cuts = np.maximum(cuts, np.maximum(priors / 10, 1e-6))
    if aim.positive is None or (aim.metric == "balanced-accuracy" and classes > 2):
        weights = tuple(float(f"{weight:.3g}") for weight in cuts.min() / cuts)
        return plain.model_copy(update={"weights": weights})
    return plain.model_copy(update={"threshold": float(f"{cuts[aim.positive]:.3g}")})
