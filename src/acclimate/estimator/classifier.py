"""AdaptiveClassifier."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from acclimate.data.dataset import Dataset
from acclimate.data.inputs import class_name
from acclimate.data.reading_options import Names
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.estimator.base import AdaptiveEstimator, labels_of
from acclimate.runs.summary import Estimate
from acclimate.runtime.progress import warn
from acclimate.tasks.classification.aim import aim
from acclimate.tasks.classification.metrics import weighted_scores
from acclimate.tasks.classification.task import Classification


def _is_minus_one(labels: np.ndarray) -> np.ndarray:
    return np.asarray(pd.Series(labels, dtype=object).isin([-1, "-1"]))


def _warn_if_renumbered() -> None:
    """For probabilities, `cross_val_predict` numbers the labels from 0 before any fit, the mark of
    an unlabelled row among them. Nothing in `y` then shows it, so only the caller can tell."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_fit_and_predict" and frame.f_locals.get("method") != "predict":
            warn(
                "cross_val_predict renumbers y, so any rows labelled -1 or NaN are learnt as a "
                "class. Mark the target's rows with params={'sample_domain': ...}: negative for "
                "the target, and 0 for the source."
            )


def _uniform_type(labels: np.ndarray) -> np.ndarray:
    """Numbers that shared an array with None are objects, which scikit-learn does not take."""
    is_text = labels.dtype != object or not len(labels) or isinstance(labels[0], str)
    return labels if is_text else np.array(labels.tolist())


class AdaptiveClassifier(ClassifierMixin, AdaptiveEstimator):  # type: ignore[misc]
    """A classifier for the target domain, fitted on labelled source rows and unlabelled ones.

    Parameters are those of `acclimate.adapt`. After fitting, `verdict_` is "helped", "hurt" or
    "unsure", with `reasons_`, `estimated_accuracy_` and `estimated_interval_`. `threshold_` is the
    probability from which the positive class is predicted, if the metric sets one. With `unknown`,
    the last of `classes_` is "(other)", and its probability is the novelty.

    `estimator` is any scikit-learn classifier or pipeline, to serve as the source-only model. A
    clone is fitted on the source rows of `X` as given, and kept as `estimator_`. `delivered_` is
    "baseline" where the source-only model is the one that predicts, and otherwise "adapted".
    """

    _task_type = Classification

    def __init__(
        self,
        recipe: str = "auto",
        *,
        estimator: Any = None,
        target_shares: Mapping[Any, float] | None = None,
        minutes: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        text_column: Names = None,
        id_column: str | int | None = None,
        drop: Names = None,
        categorical: Names = None,
        metric: str = "accuracy",
        positive: Any = None,
        unknown: bool = False,
    ) -> None:
        self.recipe = recipe
        self.estimator = estimator
        self.target_shares = target_shares
        self.minutes = minutes
        self.overrides = overrides
        self.random_state = random_state
        self.text_column = text_column
        self.id_column = id_column
        self.drop = drop
        self.categorical = categorical
        self.metric = metric
        self.positive = positive
        self.unknown = unknown

    def _in_target(
        self, labels: np.ndarray, sample_domain: np.ndarray, is_marked: bool
    ) -> np.ndarray:
        if not is_marked:
            _warn_if_renumbered()
        in_target = (sample_domain < 0) | pd.isna(labels)
        marked = _is_minus_one(labels) & ~in_target
        if len(pd.unique(labels[~marked & ~in_target])) == 1:
            return in_target  # With one other label, -1 is the second class of a binary problem.
        if marked.any() and in_target.any():
            warn(
                f"{marked.sum()} rows labelled -1 are taken as unlabelled, though other rows mark "
                "the target. If -1 is a class, give it another name."
            )
        return in_target | marked

    def _label_texts(self, labels: np.ndarray) -> np.ndarray:
        check_classification_targets(known := _uniform_type(labels))
        self.classes_, numbers = np.unique(known, return_inverse=True)
        return numbers.astype(str).astype(object)

    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        if self.target_shares is not None:
            numbers = {label: str(number) for number, label in enumerate(self.classes_.tolist())}
            if unknown := set(self.target_shares) - set(numbers):
                raise AcclimateError(f"target_shares names classes that y lacks: {unknown}.")
            keys["target_shares"] = {numbers[label]: s for label, s in self.target_shares.items()}
        return keys | {
            "metric": self.metric,
            "positive": self._positive(dataset),
            "unknown": self.unknown or None,
        }

    def _own_labels(self) -> tuple[Any, ...]:
        return tuple(self.classes_.tolist())

    def _note(self, estimate: Estimate) -> None:
        self.estimated_accuracy_, self.threshold_ = (
            estimate.accuracy,
            self._model.decision.threshold,
        )
        if added := self._model.classes[len(self.classes_) :]:
            self.classes_ = np.array([*self.classes_.tolist(), *added], object)

    def _defers(self) -> bool:
        """Whether the user's estimator is delivered with nothing added, and so answers itself."""
        check_is_fitted(self)
        rule = self._model.decision
        is_plain = rule.threshold is None and not rule.weights and not self.unknown
        return self._own is not None and self.delivered_ == "baseline" and is_plain

    def _positive(self, dataset: Dataset) -> int | None:
        """The task's classes are numbers, so a name is looked up here."""
        numbers = np.concatenate([source.known_labels for source in dataset.sources]).astype(int)
        names = list(map(class_name, self.classes_.tolist()))
        return aim(self.metric, self.positive, names, np.bincount(numbers)).positive

    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """`sample_domain` is accepted as SKADA's estimators do; all rows are taken as target."""
        if self._defers() and hasattr(self.estimator_, "predict_proba"):
            probabilities = self.estimator_.predict_proba(self._for_estimator(X)).astype(np.float64)
        else:
            probabilities = self._predictions(X).astype(np.float64)
        # float32 misses 1 by more than scikit-learn's metrics allow of float64.
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True))

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        if self._defers():
            return np.ravel(self.estimator_.predict(self._for_estimator(X)))
        probabilities = self.predict_proba(X)
        return np.asarray(self.classes_[self._model.decision.choose(probabilities)])

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """The metric, on the rows that have a label."""
        probabilities, labels = self.predict_proba(X), labels_of(y, X)
        check_consistent_length(probabilities, labels, sample_weight)
        known = ~pd.isna(labels)
        if not _is_minus_one(self.classes_).any():
            known &= ~_is_minus_one(labels)
        if not known.any():
            raise AcclimateError("There are no labelled rows to score.")
        weights = np.ones(len(labels)) if sample_weight is None else column_or_1d(sample_weight)
        rule, probabilities = self._model.decision, probabilities[known]
        truth = pd.Index(self.classes_, dtype=object).get_indexer(labels[known].astype(object))
        if self.unknown:
            truth[truth < 0] = len(self.classes_) - 1
        elif (truth < 0).all():
            raise AcclimateError(f"y has none of the classes, which are {listing(self.classes_)}.")
        predicted = rule.choose(probabilities)
        if self._defers():  # It may have a threshold of its own.
            predicted = pd.Index(self.classes_).get_indexer(self.predict(X))[known]
        (value,) = weighted_scores(
            rule.metric, rule.positive, probabilities, predicted, truth, weights[None, known]
        )
        return float(value)
