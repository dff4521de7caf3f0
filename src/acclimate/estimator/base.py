"""What the estimators share: reading X, marking the target, fitting and predicting."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.types import is_extension_array_dtype
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from acclimate.adapting.fit import fit
from acclimate.adapting.job import Job, resolve
from acclimate.adapting.outcome import Outcome
from acclimate.adapting.own_scores import scored
from acclimate.data.dataset import Dataset
from acclimate.data.groups import group_names
from acclimate.data.in_memory import as_plain
from acclimate.data.inputs import Manifest, Table, open_input
from acclimate.data.items import Items
from acclimate.data.joining import in_row_order
from acclimate.data.labels import one_each
from acclimate.data.margins import Margins, set_aside
from acclimate.data.reading_options import DEFAULT_READING, Reading
from acclimate.data.stated_columns import check_stated_columns
from acclimate.data.tables import is_among, listing, with_id_column
from acclimate.data.weights import checked_weights, without_weightless
from acclimate.errors import AcclimateError
from acclimate.faults.doubt import doubted_estimate, doubted_word
from acclimate.faults.search import described
from acclimate.faults.watch import FeedWatch
from acclimate.learners.own.estimator import Usage, check_estimator, rows_of
from acclimate.modalities.reading import read, recognise, with_grouping
from acclimate.predicting.prediction import predictions_of
from acclimate.runs.summary import Estimate
from acclimate.runtime.distributed import with_gradients
from acclimate.runtime.progress import silenced
from acclimate.tasks.base import Task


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
