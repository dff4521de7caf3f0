"""A scikit-learn estimator of the user's, fitted on their own form of the data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import _safe_indexing, indexable

from acclimate.data.splitters import BY_ROW
from acclimate.data.strata import as_strata
from acclimate.errors import AcclimateError
from acclimate.learners.calibration import best_sharpness, sharpened

HARD_LABEL_LEAD = 2.0
"""The logit of a bare label. Calibration rescales it."""


def check_estimator(estimator: Any, for_classes: bool = True) -> None:
    is_other_kind = is_regressor if for_classes else is_classifier
    wanted = (
        "classifier, such as LogisticRegression()" if for_classes else "regressor, such as Ridge()"
    )
    is_model = all(hasattr(estimator, name) for name in ("fit", "predict", "get_params"))
    if (
        isinstance(estimator, type)
        or not is_model
        or (hasattr(estimator, "__sklearn_tags__") and is_other_kind(estimator))
    ):
        raise AcclimateError(
            f"estimator must be a scikit-learn {wanted}, and {estimator!r} is not."
        )


def rows_of(X: Any, positions: np.ndarray) -> Any:
    return _safe_indexing(indexable(X)[0], positions)


def _stated(estimator: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """(N, classes) probabilities, from the most that the estimator tells."""
    known = pd.Index(classes)
    if hasattr(estimator, "classes_") and hasattr(estimator, "predict_proba"):
        own = np.asarray(estimator.predict_proba(X))
    elif hasattr(estimator, "classes_") and hasattr(estimator, "decision_function"):
        scores = np.asarray(estimator.decision_function(X))
        scores = np.column_stack([np.zeros(len(scores)), scores]) if scores.ndim == 1 else scores
        own = softmax(scores.astype(np.float64), 1)
    else:
        own = None
    # Some score each pair of classes, not each class.
    if own is None or own.shape[1] != len(estimator.classes_):
        predicted = known.get_indexer(np.ravel(estimator.predict(X)))
        return np.asarray(
            softmax(HARD_LABEL_LEAD * (predicted[:, None] == np.arange(len(known))), 1)
        )
    places = known.get_indexer(estimator.classes_)
    if (places < 0).any():
        raise AcclimateError(f"The estimator's classes, {estimator.classes_}, are not those of y.")
    values = np.zeros((len(own), len(classes)))
    values[:, places] = own
    return values


@dataclass(frozen=True)
class OwnEstimator:
    fitted: Any
    classes: np.ndarray
    sharpness: float

    def calibrated(self, stated: np.ndarray) -> np.ndarray:
        """By a temperature alone, which leaves the likeliest class as it was."""
        even = np.ones(len(self.classes))
        return np.exp(sharpened(stated, self.sharpness, even)).astype(np.float32)

    def stated(self, X: Any) -> np.ndarray:
        """Its own probabilities, if it has any."""
        stated = _stated(self.fitted, X, self.classes)
        return stated if hasattr(self.fitted, "predict_proba") else self.calibrated(stated)

    def probabilities(self, X: Any) -> np.ndarray:
        return self.calibrated(_stated(self.fitted, X, self.classes))


def fit_own(
    estimator: Any, X: Any, classes: np.ndarray, numbers: np.ndarray, keys: np.ndarray, seed: int
) -> tuple[OwnEstimator, np.ndarray]:
    """Returns too the out-of-fold probabilities of `X`. `keys` are equal for equal rows."""
    y = classes[numbers]
    fitted = clone(estimator).fit(X, y)
    held_out = np.zeros((len(y), len(classes)))
    for held in BY_ROW.split(numbers, keys, seed):
        rest = np.delete(np.arange(len(y)), held)
        if len(seen := np.unique(numbers[rest])) < 2:
            held_out[np.ix_(held, seen)] = 1
        else:
            partial = clone(estimator).fit(rows_of(X, rest), y[rest])
            held_out[held] = _stated(partial, rows_of(X, held), classes)
    sharpness = best_sharpness(held_out, numbers, np.ones(len(classes)), np.bincount(numbers))
    own = OwnEstimator(fitted, classes, sharpness)
    return own, own.calibrated(held_out)


def numbers_from(estimator: Any, X: Any) -> np.ndarray:
    """(N, 1)."""
    return np.asarray(estimator.predict(X), np.float64).reshape(-1, 1)


def fit_own_regressor(
    estimator: Any, X: Any, y: np.ndarray, keys: np.ndarray, seed: int
) -> tuple[Any, np.ndarray]:
    """As `fit_own`."""
    held_out = np.zeros((len(y), 1))
    for held in BY_ROW.split(as_strata(y), keys, seed):
        rest = np.delete(np.arange(len(y)), held)
        held_out[held] = numbers_from(
            clone(estimator).fit(rows_of(X, rest), y[rest]), rows_of(X, held)
        )
    return clone(estimator).fit(X, y), held_out
