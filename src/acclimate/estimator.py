"""Adaptation as scikit-learn estimators, with SKADA's convention for marking the target.

They work in memory, and write no run folder. Pickles refer to this module, so it cannot be renamed.
"""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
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
from acclimate.data.inputs import Manifest, Table, open_input
from acclimate.data.items import Items, RowMetadata, set_aside
from acclimate.data.labels import class_name, class_names, in_row_order, one_each
from acclimate.data.options import DEFAULT_READING, Names, Reading
from acclimate.data.roles import check_stated_columns, checked_weights, without_weightless
from acclimate.data.splitters import group_names
from acclimate.data.tables import is_among, listing, renamed, with_index_columns
from acclimate.errors import AcclimateError
from acclimate.modalities.prediction import predictions_of
from acclimate.modalities.reading import read, recognise, with_grouping
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import aim, weighted_scores
from acclimate.models.tasks.regression import USUAL_LEVEL, Regression
from acclimate.models.user_estimator.estimator import Usage, check_estimator, rows_of
from acclimate.pipeline.baselines import scored
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve
from acclimate.store import migrate
from acclimate.store.feed import FeedWatch, doubted_estimate, doubted_word
from acclimate.store.model_files import model_from_parts, model_parts
from acclimate.store.summary import Estimate
from acclimate.training.recipe import from_user

ROLES = ("id_column", "text_column", "drop", "categorical")
migrate.accept_pickles()


def _vector(y: Any, X: Any, warn: bool = False) -> np.ndarray:
    """Return labels, groups or weights as an array, with one for each row of `X`."""
    y = in_row_order(y, X)
    if isinstance(y, pd.Series | pd.DataFrame | pd.Index | ExtensionArray) and any(
        map(is_extension_array_dtype, pd.DataFrame(y).dtypes)
    ):
        # scikit-learn would make floats of nullable integers and booleans.
        y = np.asarray(y.astype(object))
    labels = column_or_1d(y, warn=warn)
    return one_each(labels, "y") if labels.dtype == object else np.asarray(labels)


def _scored_rows(known: np.ndarray, predicted: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check the arguments of `score`. Return the mask of labelled rows, and their weights."""
    check_consistent_length(predicted, known, weights)
    if not known.any():
        raise AcclimateError("There are no labelled rows to score.")
    return known, (np.ones(len(known)) if weights is None else column_or_1d(weights))[known]


def _warn_if_maybe_renumbered(labels: np.ndarray) -> None:
    """Warn if `cross_val_predict` may have turned the mark of the target rows into a class.

    When asked for probabilities, it renumbers all labels from 0 before fitting, including -1 and
    NaN. Two classes and that mark then become 0, 1 and 2, which look like three real classes.
    """
    if labels.dtype.kind == "i" and labels.max() >= 2:
        warn(
            "No row is marked as the target, so every label is learned as a class and nothing is "
            "adapted. If you marked rows with -1 or NaN, cross_val_predict has renumbered them. "
            "Give it params={'sample_domain': ...}, with -1 for target rows and 0 for source rows. "
            "If you have no target, pass a sample_domain of zeros to turn off this warning."
        )


def _holds_files_or_arrays(X: np.ndarray | pd.DataFrame) -> bool:
    """Return whether each item is a file, or an array with a shape of its own."""
    if isinstance(X, pd.DataFrame):
        return any(isinstance(cell, pd.Series) for cell in X.head(1).to_numpy(object).flat)
    if X.ndim != 1 or X.dtype.kind not in "OU" or not len(X):
        return X.ndim > 2
    if isinstance(X[0], bytes | Mapping) or np.ndim(X[0]) > 0:
        return True
    return isinstance(open_input(X, False, DEFAULT_READING, ()), Manifest)


@dataclass(repr=False, eq=False)
class AdaptiveEstimator(BaseEstimator):  # type: ignore[misc]
    """What the two estimators share: reading X, marking the target, fitting and predicting."""

    __metadata_request__fit: ClassVar[Any] = {"sample_domain": True, "sample_weight": None}
    __metadata_request__score: ClassVar[Any] = {"sample_domain": True}
    _task_type: ClassVar[type[Task]]

    recipe: str = "auto"
    _: KW_ONLY
    estimator: Any = None
    minutes: float | None = None
    overrides: Mapping[str, Any] | None = None
    random_state: Any = 0
    text_column: Names = None
    id_column: str | int | None = None
    drop: Names = None
    categorical: Names = None

    def _in_target(self, labels: np.ndarray, sample_domain: np.ndarray) -> np.ndarray:
        """Return a mask of the target's rows."""
        return np.asarray((sample_domain < 0) | pd.isna(labels))

    def _label_texts(self, labels: np.ndarray) -> np.ndarray:
        """Return the source's labels as `Items` holds them."""
        return class_names(labels, len(labels), "y")

    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]:
        """Return the recipe keys that this task's parameters set."""
        raise NotImplementedError

    def _set_results(self, estimate: Estimate) -> None:
        """Set the fitted attributes that only this task has."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the model in its stored format, and none of the rows that it was fitted on."""
        state = {name: value for name, value in vars(self).items() if name != "_watch"}
        if "_model" in state:
            state |= {"_model": model_parts(self._model), "_reading": self._reading.model_dump()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state := migrate.estimator_state(state), _watch=None)
        if "_model" in state:
            self._model = model_from_parts(state["_model"])
            self._reading = Reading(**state["_reading"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.input_tags.three_d_array = True
        return tags

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return `X` as a table. Text columns are kept, and a list of strings becomes one."""
        if X.ndim == 1 and pd.api.types.infer_dtype(X) == "string":
            return pd.DataFrame({"text": X})
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = with_index_columns(X, list(filter(None, [self._reading.id_column])))
            return renamed(frame).reset_index(drop=True)
        array = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite="allow-nan")
        frame = renamed(pd.DataFrame(array).infer_objects())
        return frame.set_axis(getattr(self, "feature_names_in_", frame.columns), axis=1)

    def _for_estimator(self, X: Any) -> Any:
        """Return `X` in the form that the user gave it, without the id and the dropped columns."""
        unwanted = [*self._reading.dropped, *filter(None, [self._reading.id_column])]
        if not unwanted:
            is_known = isinstance(X, list | pd.Series) or sparse.issparse(X)
            return X if is_known or hasattr(X, "columns") else as_plain(X, "X")
        X = as_plain(X, "X")
        names = getattr(self, "feature_names_in_", getattr(X, "columns", range(X.shape[1])))
        kept = [place for place, name in enumerate(names) if not is_among(name, unwanted)]
        return X.iloc[:, kept] if isinstance(X, pd.DataFrame) else X[:, kept]

    def fit(
        self, X: Any, y: Any, sample_domain: Any = None, groups: Any = None, **options: Any
    ) -> Self:
        """Fit on the labelled rows (the source), and adapt to the unlabelled rows (the target).

        A row belongs to the target if its label is None or NaN. For a classifier, -1 also marks a
        target row. `X` is a table, texts, series, images, or a list of image or sound files.

        `sample_domain` is another way to mark rows. Give each source domain a number from 0 up,
        and give target rows a negative number. The labels of target rows are never read. `groups`
        names each row's site or subject, and the rows of one group are always held out together.
        `sample_weight` says how much each source row counts.

        Unless its method is "predict", `cross_val_predict` renumbers `y`, which turns -1 or NaN
        into a class. With that function, mark the target with `params={"sample_domain": ...}`.
        """
        weights = options.pop("sample_weight", None)
        if options:
            raise TypeError(f"fit() got an unexpected keyword argument {min(options)!r}")
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        if not isinstance(self.recipe, str | os.PathLike | dict | type):
            raise AcclimateError("recipe= takes a recipe, not a model. Pass yours as estimator=.")
        if self.estimator is not None:
            check_estimator(self.estimator, is_classifier(self))
        roles: Any = {name: getattr(self, name) for name in ROLES}
        self._reading = Reading.of_options(label_column="", **roles)
        dataset, rows, in_target = self._dataset(X, y, sample_domain, groups, weights)
        with silenced(), with_gradients():
            self._adapt(dataset, X, rows, in_target)
        return self

    def _dataset(
        self, given: Any, y: Any, sample_domain: Any, groups: Any, weights: Any
    ) -> tuple[Dataset, np.ndarray, np.ndarray]:
        """Return the dataset, the positions in X of its source rows, and a mask of the target."""
        X, reading = as_plain(given, "X"), self._reading
        items = read(X, labelled=False) if _holds_files_or_arrays(X) else None
        frame = self._frame(X, reset=True) if items is None else items.ids
        labels = _vector(y, given, warn=True)
        domains = np.zeros(len(labels)) if sample_domain is None else column_or_1d(sample_domain)
        groups, weights = (one if one is None else _vector(one, given) for one in (groups, weights))
        check_consistent_length(frame, labels, domains, groups, weights)
        in_target = self._in_target(labels, domains)
        if not len(rows := np.flatnonzero(~in_target)):
            raise AcclimateError("There are no labelled source rows.")
        names = self._label_texts(labels[rows])
        if is_classifier(self) and sample_domain is None and not in_target.any():
            _warn_if_maybe_renumbered(labels)

        self._takes_table = items is None
        if items is None:
            frame, metadata = set_aside(frame, reading)
            kind = recognise(Table("X", names, frame[~in_target]), reading).kind
            ids, metadata = np.arange(len(frame)), RowMetadata(metadata.roles)
            items = Items("X", ids, frame, kind=kind, metadata=metadata)
        check_stated_columns(reading, items, None)
        if groups is not None:
            items = replace(items, groups=group_names(groups))
        source = replace(items.select(rows), labels=names)
        if weights is not None:
            weights = checked_weights(weights[rows], "sample_weight")
            source, rows = without_weightless(replace(source, weights=weights)), rows[weights > 0]
            source = source if weights.all() else replace(source, name="X where sample_weight > 0")
        parts = [np.flatnonzero(domains[rows] == domain) for domain in np.unique(domains[rows])]
        target = items.select(np.flatnonzero(in_target)) if in_target.any() else None
        sources, task = tuple(map(source.select, parts)), self._task_type.of([source])
        dataset = Dataset(sources, target, reading=reading, task=task)
        if groups is not None:
            dataset = with_grouping(dataset, are_given=True)
        return dataset, rows[np.concatenate(parts)], in_target

    def _adapt(self, dataset: Dataset, X: Any, rows: np.ndarray, in_target: np.ndarray) -> None:
        """Fit the models, and set the fitted attributes."""
        seed, baseline = self.random_state, None
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        keys = {"seed": int(seed), **self._recipe_keys(dataset), **dict(self.overrides or {})}
        if self.estimator is not None:
            X = self._for_estimator(X)
            usage = Usage(labels=tuple(self.classes_.tolist()) if is_classifier(self) else ())
            dataset, baseline = scored(dataset, self.estimator, usage, rows_of(X, rows), int(seed))
            self.estimator_ = baseline.fitted
            if dataset.target:
                theirs = baseline.scores(rows_of(X, np.flatnonzero(in_target)))
                dataset = replace(dataset, target=replace(dataset.target, estimator_scores=theirs))
        job = Job(dataset, *from_user(self.recipe, keys), self.minutes, estimator=baseline)
        recipe, _, data, model = resolve(job.with_backbone_run())
        assert data.feed
        self._watch, faults = FeedWatch(data.feed), data.feed.faults
        data.feed.warn()
        outcome = fit(recipe, model, data.domains, baseline=job.baseline(data))
        self._model, self.delivered_ = outcome.model, outcome.delivered
        self.verdict_ = doubted_word(outcome.verdict.word, faults)
        self.chance_helped_ = outcome.verdict.chance_helped
        self.reasons_ = [*described(faults), *outcome.verdict.reasons]
        is_users = bool(self._model.encoder.user_estimator)
        estimate = doubted_estimate(outcome.estimate, faults, np.ptp(dataset.labels), is_users)
        self.estimated_interval_ = estimate.interval
        self._set_results(estimate)

    def _defers(self) -> bool:
        """Return whether to call the user's estimator directly, as it is delivered unchanged."""
        check_is_fitted(self)
        return bool(self._model.encoder.user_estimator) and self.delivered_ == "baseline"

    def _predictions(self, X: Any) -> np.ndarray:
        """Return the model's (N, outputs) predictions."""
        check_is_fitted(self)
        given, X, kind = X, as_plain(X, "X"), self._model.layout.kind
        if self._takes_table:
            frame, _ = set_aside(self._frame(X, reset=False), self._reading)
            items = Items("X", np.arange(len(frame)), frame, kind=kind)
        else:
            items = read(X, labelled=False, like=kind)
        if baseline := self._model.encoder.user_estimator:
            items = replace(items, estimator_scores=baseline.scores(self._for_estimator(given)))
        with silenced():
            results = predictions_of(self._model, items, watch=self._watch)
        if len(unread := np.delete(items.ids, results.positions)):
            raise AcclimateError(f"Some items of X cannot be read: {listing(unread)}. Remove them.")
        return results.values


def _is_minus_one(labels: np.ndarray) -> np.ndarray:
    return np.asarray(pd.Series(labels, dtype=object).isin([-1, "-1"]))


@dataclass(repr=False, eq=False, kw_only=True)
class AdaptiveClassifier(ClassifierMixin, AdaptiveEstimator):  # type: ignore[misc]
    """A classifier for the target domain, fitted on labelled source and unlabelled target rows.

    The parameters are those of `acclimate.adapt`. After fitting, `verdict_` says whether adapting
    helped: it is "helped", "hurt" or "unsure". `reasons_` explains the verdict, and
    `chance_helped_` is the probability that adapting helped. `estimated_accuracy_` is the expected
    accuracy on the target, and `estimated_interval_` is the range in which it probably lies.

    If the metric needs a threshold, the positive class is predicted when its probability is at
    least `threshold_`. With `unknown=True`, the last of `classes_` is "(other)", for items that
    resemble no source class.

    `estimator` is any scikit-learn classifier or pipeline. It becomes the baseline, which is the
    model to beat. A clone of it is fitted on the unchanged source rows of `X`, and kept as
    `estimator_`. Without it, the baseline is acclimate's own source-only model. `delivered_` says
    which model makes the predictions: "baseline" or "adapted".
    """

    _task_type = Classification

    target_shares: Mapping[Any, float] | None = None
    metric: str = "accuracy"
    positive: Any = None
    unknown: bool = False

    def _in_target(self, labels: np.ndarray, sample_domain: np.ndarray) -> np.ndarray:
        in_target = super()._in_target(labels, sample_domain)
        marked = _is_minus_one(labels) & ~in_target
        if len(pd.unique(labels[~marked & ~in_target])) == 1:
            return in_target  # With one other label, -1 is the second class of a binary problem.
        if marked.any() and in_target.any():
            warn(
                f"{marked.sum()} rows labelled -1 are treated as unlabelled, although the target "
                "is already marked in another way. If -1 is a class, give it another name."
            )
        return in_target | marked

    def _label_texts(self, labels: np.ndarray) -> np.ndarray:
        """Set `classes_`, and return each label's number among them."""
        if labels.dtype == object and not isinstance(labels[0], str):
            labels = np.array(labels.tolist())  # Numbers that shared an array with None.
        check_classification_targets(labels)
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        return numbers.astype(str).astype(object)

    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]:
        """Return the recipe keys, with the user's names for classes turned into their numbers."""
        labels = self.classes_.tolist()
        names = list(map(class_name, labels))
        numbers = np.concatenate([source.known_labels for source in dataset.sources]).astype(int)
        wanted = aim(self.metric, self.positive, names, np.bincount(numbers))
        keys = {"metric": self.metric, "positive": wanted.positive, "unknown": self.unknown or None}
        if (shares := self.target_shares) is None:
            return keys
        if unknown := set(shares) - set(labels):
            raise AcclimateError(f"target_shares names classes that are not in y: {unknown}.")
        return keys | {"target_shares": {str(labels.index(one)): shares[one] for one in shares}}

    def _set_results(self, estimate: Estimate) -> None:
        self.estimated_accuracy_ = estimate.accuracy
        self.threshold_ = self._model.decision.threshold
        if added := self._model.classes[len(self.classes_) :]:
            self.classes_ = np.array([*self.classes_.tolist(), *added], object)

    def _defers(self) -> bool:
        """Also require that acclimate has not added a threshold, class weights or "(other)"."""
        if not super()._defers() or self.unknown:
            return False
        return self.threshold_ is None and not self._model.decision.weights

    def predict_proba(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return (N, classes) probabilities. SKADA passes `sample_domain`, which is ignored."""
        if self._defers() and hasattr(self.estimator_, "predict_proba"):
            probabilities = self.estimator_.predict_proba(self._for_estimator(X)).astype(np.float64)
        else:
            probabilities = self._predictions(X).astype(np.float64)
        # scikit-learn's metrics need float64 rows to sum to 1 more exactly than float32 rows do.
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True))

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return a label for each row, in the type of the labels that were given to `fit`."""
        if self._defers():
            return np.ravel(self.estimator_.predict(self._for_estimator(X)))
        probabilities = self.predict_proba(X)
        return np.asarray(self.classes_[self._model.decision.choose(probabilities)])

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """Return the score by `metric`. Rows without a label are left out."""
        probabilities, labels = self.predict_proba(X), _vector(y, X)
        is_marked = _is_minus_one(labels) & ~_is_minus_one(self.classes_).any()
        known, weights = _scored_rows(~pd.isna(labels) & ~is_marked, probabilities, sample_weight)
        rule, probabilities = self._model.decision, probabilities[known]
        truth = pd.Index(self.classes_, dtype=object).get_indexer(labels[known].astype(object))
        if self.unknown:
            truth[truth < 0] = len(self.classes_) - 1
        elif (truth < 0).all():
            raise AcclimateError(f"y has none of the model's classes: {listing(self.classes_)}.")
        predicted = rule.choose(probabilities)
        if self._defers():  # It may have a threshold of its own.
            predicted = pd.Index(self.classes_).get_indexer(self.predict(X))[known]
        (value,) = weighted_scores(
            rule.metric, rule.positive, probabilities, predicted, truth, weights[None]
        )
        return float(value)


@dataclass(repr=False, eq=False, kw_only=True)
class AdaptiveRegressor(RegressorMixin, AdaptiveEstimator):  # type: ignore[misc]
    """A regressor for the target domain, fitted on labelled source and unlabelled target rows.

    The parameters are those of `acclimate.adapt`. After fitting, `verdict_` says whether adapting
    helped: it is "helped", "hurt" or "unsure". `reasons_` explains the verdict. `estimated_error_`
    is the expected mean absolute error on the target, and `estimated_interval_` is the range in
    which it probably lies.

    `estimator` is any scikit-learn regressor or pipeline. It becomes the baseline, which is the
    model to beat. A clone of it is fitted on the unchanged source rows of `X`, and kept as
    `estimator_`. Without it, the baseline is acclimate's own source-only model. `delivered_` says
    which model makes the predictions: "baseline" or "adapted".
    """

    _task_type = Regression

    metric: str = "mae"
    level: float = USUAL_LEVEL

    def _recipe_keys(self, dataset: Dataset) -> dict[str, Any]:
        return {"metric": self.metric, "level": self.level}

    def _set_results(self, estimate: Estimate) -> None:
        self.estimated_error_ = estimate.error

    def _table(self, X: Any) -> pd.DataFrame:
        predictions = self._predictions(X)
        return self._model.task.table(np.arange(len(predictions)), predictions, None)

    def predict(self, X: Any, sample_domain: Any = None) -> np.ndarray:
        """Return a number for each row. SKADA passes `sample_domain`, which is ignored."""
        if self._defers():
            return np.ravel(self.estimator_.predict(self._for_estimator(X))).astype(np.float64)
        return np.array(self._table(X)["label"])

    def predict_interval(self, X: Any) -> np.ndarray:
        """Return the low and high end of each row's prediction interval, as an (N, 2) array.

        The intervals are meant to contain the true value for the share `level` of the rows.
        """
        return np.array(self._table(X)[["low", "high"]])

    def score(self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None) -> float:
        """Return R², as for any scikit-learn regressor, on the rows that have a label."""
        predicted, labels = self.predict(X), _vector(y, X)
        known, weights = _scored_rows(~pd.isna(labels), predicted, sample_weight)
        return float(r2_score(labels[known].astype(float), predicted[known], sample_weight=weights))
