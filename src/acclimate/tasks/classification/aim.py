"""What the user asked to be good at, checked against the classes."""

from collections.abc import Sequence

import numpy as np

from acclimate.data.inputs import class_name
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.tasks.classification.decision import Decision, Metric
from acclimate.tasks.classification.metrics import TITLES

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
