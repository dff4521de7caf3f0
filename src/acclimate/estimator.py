"""What the estimators share: reading X, marking the target, fitting and predicting."""

import inspect
import os
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.types import is_extension_array_dtype
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from acclimate.compute import with_gradients
from acclimate.console import silenced, warn
from acclimate.data.dataset import Dataset
from acclimate.data.faults import described
from acclimate.data.in_memory import as_plain
from acclimate.data.inputs import Manifest, Table, class_name, open_input
from acclimate.data.items import Items, Margins, set_aside
from acclimate.data.labels import class_names, in_row_order, one_each
from acclimate.data.options import DEFAULT_READING, Names, Reading
from acclimate.data.roles import check_stated_columns, checked_weights, without_weightless
from acclimate.data.splitters import group_names
from acclimate.data.tables import is_among, listing, with_id_column
from acclimate.errors import AcclimateError
from acclimate.modalities.prediction import predictions_of
from acclimate.modalities.reading import read, recognise, with_grouping
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.decision import aim
from acclimate.models.tasks.metrics import weighted_scores
from acclimate.models.tasks.regression import USUAL_LEVEL, Regression
from acclimate.models.user_estimator.estimator import Usage, check_estimator, rows_of
from acclimate.pipeline.baselines import scored
from acclimate.pipeline.dead_columns import doubted_estimate, doubted_word
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve
from acclimate.pipeline.outcome import Outcome
from acclimate.store.feed import FeedWatch
from acclimate.store.summary import Estimate

# What the estimators share: reading X, marking the target, fitting and predicting.


def labels_of(y: Any, X: Any, warn: bool = False) -> np.ndarray:
    y = in_row_order(y, X)
    if isinstance(y, pd.Series | pd.DataFrame | pd.Index | ExtensionArray) and any(
        map(is_extension_array_dtype, pd.DataFrame(y).dtypes)
    ):
        # scikit-learn would make floats of nullable integers and booleans.
        y = np.asarray(y.astype(object))
    labels = column_or_1d(y, warn=warn)
    return one_each(labels, "y") if labels.dtype == object else np.asarray(labels)


def _is_beyond_tables(X: np.ndarray | pd.DataFrame) -> bool:
    """Whether each item is a file, or an array with a shape of its own."""
    if isinstance(X, pd.DataFrame):
        return any(isinstance(cell, pd.Series) for cell in X.head(1).to_numpy(object).flat)
    if X.ndim != 1 or X.dtype.kind not in "OU" or not len(X):
        return X.ndim > 2
    if isinstance(X[0], bytes | Mapping) or np.ndim(X[0]) > 0:
        return True
    return isinstance(open_input(X, False, DEFAULT_READING, ()), Manifest)


class AdaptiveEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    __metadata_request__fit: ClassVar[dict[str, bool | None]] = {
        "sample_domain": True,
        "sample_weight": None,
    }
    __metadata_request__score: ClassVar[dict[str, bool]] = {"sample_domain": True}

    _task_type: ClassVar[type[Task]]

    @abstractmethod
    def _in_target(
        self, labels: np.ndarray, sample_domain: np.ndarray, is_marked: bool
    ) -> np.ndarray:
        """A mask. `is_marked` is whether the user gave `sample_domain`."""

    @abstractmethod
    def _label_texts(self, labels: np.ndarray) -> np.ndarray:
        """The source's labels as `Items` holds them."""

    @abstractmethod
    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]: ...

    def _own_labels(self) -> tuple[Any, ...]:
        """As `Usage.labels`."""
        return ()

    @abstractmethod
    def _note(self, estimate: Estimate) -> None:
        """Sets the fitted attributes that only this task has."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.input_tags.three_d_array = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Text columns are kept, and a list of strings becomes one."""
        if X.ndim == 1 and pd.api.types.infer_dtype(X) == "string":
            return pd.DataFrame({"text": X})
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = with_id_column(X, self._reading.id_column)
            return frame.rename(columns=str).reset_index(drop=True)
        array = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite="allow-nan")
        frame = pd.DataFrame(array).infer_objects().rename(columns=str)
        return frame.set_axis(getattr(self, "feature_names_in_", frame.columns), axis=1)

    def _for_estimator(self, X: Any) -> Any:
        """`X` in the user's own form, without the id and the dropped columns."""
        unwanted = [*self._reading.dropped, *filter(None, [self._reading.id_column])]
        if not unwanted:
            is_known = (
                isinstance(X, list | pd.Series) or sparse.issparse(X) or hasattr(X, "columns")
            )
            return X if is_known else as_plain(X, "X")
        X = as_plain(X, "X")
        names = getattr(self, "feature_names_in_", getattr(X, "columns", range(X.shape[1])))
        kept = [place for place, name in enumerate(names) if not is_among(name, unwanted)]
        return X.iloc[:, kept] if isinstance(X, pd.DataFrame) else X[:, kept]

    def fit(
        self, X: Any, y: Any, sample_domain: Any = None, groups: Any = None, **options: Any
    ) -> Self:
        """Rows labelled None or NaN are the target, and for a classifier those labelled -1 too.

        `X` is a table, texts, series, images, or a list of image or sound files.

        `sample_domain` numbers source domains from 0 and marks target rows with a negative
        number. The labels of those rows are never read. `groups` names each row's site or subject,
        which is held out whole. `sample_weight` says how much each source row counts.
        """
        weights = options.pop("sample_weight", None)
        if options:
            raise TypeError(f"fit() got an unexpected keyword argument {min(options)!r}")
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        if not isinstance(self.recipe, str | os.PathLike):
            raise AcclimateError("recipe is a name or a file. Give your model as estimator=.")
        if self.estimator is not None:
            check_estimator(self.estimator, is_classifier(self))
        self._reading = reading = Reading.of_options(
            label_column="",
            id_column=self.id_column,
            text_column=self.text_column,
            drop=self.drop,
            categorical=self.categorical,
        )
        given, X = X, as_plain(X, "X")
        items = read(X, labelled=False) if _is_beyond_tables(X) else None
        frame = self._frame(X, reset=True) if items is None else items.ids
        labels = labels_of(y, given, warn=True)
        is_marked = sample_domain is not None
        sample_domain = column_or_1d(sample_domain) if is_marked else np.zeros(len(labels))
        check_consistent_length(frame, labels, sample_domain)
        in_target = self._in_target(labels, sample_domain, is_marked)
        if in_target.all():
            raise AcclimateError("There are no labelled source rows.")
        names = self._label_texts(labels[~in_target])

        self._takes_table = items is None
        if items is None:
            frame, margins = set_aside(frame, reading)
            table = Table("X", names, frame[~in_target])
            kind = recognise(table, reading).kind
            items = Items(
                "X", np.arange(len(frame)), frame, kind=kind, margins=Margins(margins.roles)
            )
        check_stated_columns(reading, items, None)
        if groups is not None:
            check_consistent_length(labels, groups := labels_of(groups, given))
            items = replace(items, groups=group_names(groups))
        rows = np.flatnonzero(~in_target)
        source = replace(items.select(rows), labels=names)
        if weights is not None:
            check_consistent_length(labels, weights := labels_of(weights, given))
            weights = checked_weights(weights[rows], "sample_weight")
            source, rows = without_weightless(replace(source, weights=weights)), rows[weights > 0]
            source = source if weights.all() else replace(source, name="X where sample_weight > 0")
        sources = tuple(
            source.select(np.flatnonzero(sample_domain[rows] == origin))
            for origin in np.unique(sample_domain[rows])
        )
        unlabelled = items.select(np.flatnonzero(in_target))
        dataset = Dataset(
            sources,
            unlabelled if in_target.any() else None,
            reading=reading,
            task=self._task_type.of([source]),
        )
        rows = rows[np.argsort(sample_domain[rows], kind="stable")]
        if groups is not None:
            dataset = with_grouping(dataset, are_given=True)
        with silenced(), with_gradients():
            outcome = self._adapt(dataset, given, rows, in_target)
        self._model, self.delivered_ = outcome.model, outcome.delivered
        faults, is_users = self._watch.feed.faults, bool(outcome.model.encoder.own)
        self.verdict_ = doubted_word(outcome.verdict.word, faults)
        self.reasons_ = [*described(faults), *outcome.verdict.reasons]
        estimate = outcome.verdict.estimates[outcome.delivered]
        estimate = doubted_estimate(estimate, faults, np.ptp(dataset.labels), is_users)
        self.estimated_interval_ = estimate.interval
        self._note(estimate)
        return self

    def _adapt(self, dataset: Dataset, X: Any, rows: np.ndarray, in_target: np.ndarray) -> Outcome:
        """`rows` are those of `X` that the sources hold, in turn."""
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        keys = {"seed": int(seed), **self._recipe_keys(dataset), **dict(self.overrides or {})}
        self._own = None
        if self.estimator is not None:
            X, usage = self._for_estimator(X), Usage(labels=self._own_labels())
            dataset, self._own = scored(dataset, self.estimator, usage, rows_of(X, rows), int(seed))
            self.estimator_ = self._own.fitted
            if dataset.target:
                theirs = self._own.scores(rows_of(X, np.flatnonzero(in_target)))
                dataset = replace(dataset, target=replace(dataset.target, own_scores=theirs))
        recipe, _, data, model = resolve(Job(dataset, os.fspath(self.recipe), keys, self.minutes))
        assert data.feed
        self._watch = FeedWatch(data.feed)
        data.feed.warn()
        return fit(recipe, model, data.domains, own=self._own, faults=data.feed.faults)

    def _predictions(self, X: Any) -> np.ndarray:
        """As the task has them."""
        check_is_fitted(self)
        given, X, kind = X, as_plain(X, "X"), self._model.layout.kind
        if self._takes_table:
            frame, _ = set_aside(self._frame(X, reset=False), self._reading)
            items = Items("X", np.arange(len(frame)), frame, kind=kind)
        else:
            items = read(X, labelled=False, like=kind)
        if own := self._model.encoder.own:
            items = replace(items, own_scores=own.scores(self._for_estimator(given)))
        with silenced():
            results = predictions_of(self._model, items, watch=self._watch)
        if len(unread := np.delete(items.ids, results.positions)):
            raise AcclimateError(f"Every item needs a prediction. Remove {listing(unread)} from X.")
        return results.values


# AdaptiveClassifier.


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


# AdaptiveRegressor.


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


# Adaptation on arrays and DataFrames, with scikit-learn's and SKADA's conventions.

__all__ = ["AdaptiveClassifier", "AdaptiveRegressor"]
