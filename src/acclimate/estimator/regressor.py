"""AdaptiveRegressor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from acclimate.data.dataset import Dataset
from acclimate.data.labels import class_names
from acclimate.data.reading_options import Names
from acclimate.errors import AcclimateError
from acclimate.estimator.base import AdaptiveEstimator, labels_of
from acclimate.runs.summary import Estimate
from acclimate.tasks.regression.task import USUAL_LEVEL, Regression


class AdaptiveRegressor(RegressorMixin, AdaptiveEstimator):  # type: ignore[misc]
    """A regressor for the target domain, fitted on labelled source rows and unlabelled ones.

    Parameters are those of `acclimate.adapt`. After fitting, `verdict_` is "helped", "hurt" or
    "unsure", with `reasons_`. `estimated_error_` is the mean absolute error that is expected on the
    target, and `estimated_interval_` bounds it.

    `estimator` is any scikit-learn regressor or pipeline, to serve as the source-only model. A
    clone is fitted on the source rows of `X` as given, and kept as `estimator_`. `delivered_` is
    "baseline" where the source-only model is the one that predicts, and otherwise "adapted".
    """

    _task_type = Regression

    def __init__(
        self,
        recipe: str = "auto",
        *,
        estimator: Any = None,
        minutes: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        random_state: Any = 0,
        text_column: Names = None,
        id_column: str | int | None = None,
        drop: Names = None,
        categorical: Names = None,
        metric: str = "mae",
        level: float = USUAL_LEVEL,
    ) -> None:
        self.recipe = recipe
        self.estimator = estimator
        self.minutes = minutes
        self.overrides = overrides
        self.random_state = random_state
        self.text_column = text_column
        self.id_column = id_column
        self.drop = drop
        self.categorical = categorical
        self.metric = metric
        self.level = level

    def _in_target(
        self, labels: np.ndarray, sample_domain: np.ndarray, is_marked: bool
    ) -> np.ndarray:
        return np.asarray((sample_domain < 0) | pd.isna(labels))

    def _label_texts(self, labels: np.ndarray) -> np.ndarray:
        return class_names(labels, len(labels), "y")

    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]:
        return {"metric": self.metric, "level": self.level}

    def _note(self, estimate: Estimate) -> None:
        self.estimated_error_ = estimate.error

    def _table(self, X: Any) -> pd.DataFrame:
        predictions = self._predictions(X)
        return self._model.task.table(np.arange(len(predictions)), predictions, None)

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """`sample_domain` is accepted as SKADA's estimators do; all rows are taken as target."""
        check_is_fitted(self)
        if self._own and self.delivered_ == "baseline":
            return np.ravel(self.estimator_.predict(self._for_estimator(X))).astype(np.float64)
        return np.array(self._table(X)["label"])

    def predict_interval(self, X: Any) -> np.ndarray:
        """(N, 2): the low and high ends, meant to hold the share `level` of the true values."""
        return np.array(self._table(X)[["low", "high"]])

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """R², as for any scikit-learn regressor, on the rows that have a label."""
        predicted, labels = self.predict(X), labels_of(y, X)
        check_consistent_length(predicted, labels, sample_weight)
        if not (known := ~pd.isna(labels)).any():
            raise AcclimateError("There are no labelled rows to score.")
        weights = None if sample_weight is None else column_or_1d(sample_weight)[known]
        return float(r2_score(labels[known].astype(float), predicted[known], sample_weight=weights))
