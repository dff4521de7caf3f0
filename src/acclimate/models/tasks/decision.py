"""What the user asked to be good at, checked against the classes."""

from collections.abc import Sequence

import numpy as np

from acclimate.data.inputs import class_name
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.models.tasks.metrics import TITLES, Decision, Metric

# What the user asked to be good at, checked against the classes.

AFFIRMATIVE = ("1", "true", "yes")
RARE = 0.4
"""Of an even share: 20% of the items with two classes."""


def checked_metric(name: str) -> Metric:
    spelling = str(name).lower().replace("_", "-")
    if spelling not in TITLES:
        raise AcclimateError(f"Unknown metric {name!r}. Choose from: {', '.join(TITLES)}.")
    return spelling


def checked_positive(name: object, classes: Sequence[str]) -> int:
    if class_name(name) not in classes:
        raise AcclimateError(
            f"--positive names {str(name)!r}, but the classes are {listing(classes, 50)}."
        )
    return classes.index(class_name(name))


def usual_positive(classes: Sequence[str], priors: np.ndarray) -> int | None:
    """Of two classes, the one that says yes, or else the rarer. More classes have none."""
    if len(classes) != 2:
        return None
    return int(classes[1].lower() in AFFIRMATIVE or priors[1] <= priors[0])


def rare_class(priors: np.ndarray) -> int | None:
    """The class that accuracy would most overlook, if it would overlook any."""
    rarest = int(np.where(priors > 0, priors, 1).argmin())
    return rarest if priors[rarest] * np.count_nonzero(priors) < RARE else None


def aim(
    metric: str | None, positive: object, classes: Sequence[str], priors: np.ndarray
) -> Decision:
    """A decision that has no threshold yet. `priors` are the source's."""
    chosen = checked_metric(metric or "accuracy")
    if positive is not None:
        return Decision(metric=chosen, positive=checked_positive(positive, classes))
    if chosen == "accuracy":
        return Decision()
    return Decision(metric=chosen, positive=usual_positive(classes, priors))


# The rule that serves a metric best, if a model's probabilities mean what they say.
#
# It needs no labels, so it can be set on the target itself, and for any model. It is also steadier
# than the best cut of a few held-out positives.

IMAGINED_ITEMS = 20
"""With the source's class shares. They keep a handful of items from setting an extreme rule."""


def _f1_threshold(chances: np.ndarray, share: float) -> float:
    """Half of the best expected F1 (Lipton, Elkan and Naryanaswamy 2014)."""
    found = np.sort(chances)[::-1].cumsum(dtype=np.float64)
    expected = 2 * found / (np.arange(1, len(found) + 1) + found[-1])
    trust = len(chances) / (len(chances) + IMAGINED_ITEMS)
    return float(trust * expected.max() / 2 + (1 - trust) * share / (1 + share))


def settled(aim: Decision, probabilities: np.ndarray, priors: np.ndarray) -> Decision:
    """`aim` with its threshold or weights, for items like these. `priors` are the source's.

    A ranking metric needs no labels, so they follow its counterpart: balanced accuracy for AUC,
    and F1 for average precision.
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
    # One that the source lacks has no share to be rare by, and is favoured no more than the usual.
    cuts = np.where(priors > 0, cuts, np.maximum(cuts, cuts[priors > 0].mean()))
    # A class that the target seems to lack must not win on a trace of probability.
    cuts = np.maximum(cuts, np.maximum(priors / 10, 1e-6))
    if aim.positive is None or (aim.metric == "balanced-accuracy" and classes > 2):
        return plain.model_copy(update={"weights": tuple(map(_rounded, cuts.min() / cuts))})
    return plain.model_copy(update={"threshold": _rounded(cuts[aim.positive])})


def _rounded(value: float) -> float:
    """So that the number which is shown is the one which is used."""
    return float(f"{value:.3g}")


def accuracy_given_up(decision: Decision, probabilities: np.ndarray) -> float:
    """How much accuracy the model expects its rule to cost, against the likeliest class."""
    return float(np.mean(probabilities.max(1) - decision.confidence(probabilities)))
