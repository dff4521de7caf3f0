"""The user's scikit-learn estimator as the model to beat: calling it, and testing it fairly.

It reads the user's columns, not acclimate's rows. Its scores are appended to the encoder's
features, so that they are stored, monitored and built on by `update` like any others.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, product
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from acclimate.console import say
from acclimate.data.dataset import Dataset
from acclimate.data.items import Items
from acclimate.data.label_files import same_class
from acclimate.data.labels import class_name
from acclimate.data.roles import weighted_sample
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.models.heads import logarithm, softmax
from acclimate.models.learners.base import best_sharpness
from acclimate.models.model import Block, Encoder, Use
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Transform, as_regression
from acclimate.models.user_estimator.columns import InputForm, library_of, likely_forms
from acclimate.models.user_estimator.storage import dumped, read_estimator
from acclimate.settings import Settings

HARD_LABEL_LOGIT = 2.0
"""For an estimator that gives only labels. Calibration rescales it."""
TIE_BREAK = 1e-6
"""Added to the top score, so that the estimator's label survives float32 and any order of
classes."""

Fold = tuple[np.ndarray, np.ndarray]
"""The positions to learn from, and those held out."""


def check_estimator(estimator: Any, for_classes: bool = True) -> None:
    """Refuse anything but an instance of a scikit-learn classifier, or of a regressor."""
    is_other_kind = is_regressor if for_classes else is_classifier
    # An unfitted StackingClassifier hides `predict`, which its class has.
    names = "fit", "predict", "get_params"
    is_model = all(hasattr(estimator, name) or hasattr(type(estimator), name) for name in names)
    is_model &= not isinstance(estimator, type)
    if not is_model or (hasattr(estimator, "__sklearn_tags__") and is_other_kind(estimator)):
        wanted = (
            "classifier, such as LogisticRegression" if for_classes else "regressor, such as Ridge"
        )
        raise AcclimateError(
            f"estimator must be a scikit-learn {wanted}(), and {estimator!r:.200} is not."
        )


def _last_step(estimator: Any) -> Any:
    return estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator


def _unfitted(part: Any) -> Any:
    """Return a clone, also of CatBoost, whose copying of `cat_features` scikit-learn objects to."""
    try:
        return clone(part, safe=False)
    except RuntimeError:
        if isinstance(part, list | tuple):
            return type(part)(map(_unfitted, part))
        settings = part.get_params(deep=False)
        return type(part)(**{key: _unfitted(one) for key, one in settings.items()})


def is_fitted(estimator: Any) -> bool:
    if library_of(last := _last_step(estimator)) == "catboost":
        return bool(last.is_fitted())  # scikit-learn takes every CatBoost model for fitted.
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def rows_of(X: Any, positions: np.ndarray) -> Any:
    """Return those rows of a DataFrame, array, sparse matrix or list."""
    return _safe_indexing(indexable(X)[0], positions)


# Calling the estimator.


class Usage(Settings):
    """How the estimator is called, and what its answers mean."""

    labels: tuple[Any, ...] = ()
    """Its own value for each of the task's classes. Empty for a number."""
    scale: Transform = Transform()
    """The transform from its predicted numbers to scores."""
    form: InputForm | None = None
    """None if the caller scores the items."""
    sharpness: float = 1
    """Calibrates an estimator that has no probabilities."""
    overrules: bool = False
    """Whether `predict` can differ from the class with the highest score, as with `SVC`."""
    was_fitted: bool = False


@dataclass(frozen=True)
class FittedEstimator:
    """A fitted estimator, wrapped so that it returns scores as a head does."""

    fitted: Any
    usage: Usage

    @property
    def name(self) -> str:
        return type(_last_step(self.fitted)).__name__

    @property
    def identity(self) -> str:
        """A hash that is the same when a command is repeated, even if fitting is random."""
        given = self.fitted if self.usage.was_fitted else _unfitted(self.fitted)
        try:
            return str(joblib.hash(given))
        except ValueError:  # Its shortcut for arrays fails on the masked ones that a search holds.
            return str(joblib.hashing.Hasher().hash(given))

    @property
    def outputs(self) -> int:
        return len(self.usage.labels) or 1

    @property
    def threshold(self) -> tuple[int, float] | None:
        """The class and probability of a `FixedThresholdClassifier` or a tuned one."""
        last = _last_step(self.fitted)
        value = getattr(last, "best_threshold_", getattr(last, "threshold", None))
        method = getattr(last, "response_method", None)
        is_of_probability = method in ("auto", "predict_proba") and hasattr(last, "predict_proba")
        if not (isinstance(value, float) and is_of_probability):
            return None
        positive = getattr(last, "pos_label", None)
        place = self._positions([last.classes_[1] if positive is None else positive])[0]
        return int(place), value - TIE_BREAK

    def adopt(self, task: Task) -> Task:
        """Return the task that keeps the estimator's own predictions and threshold."""
        if not isinstance(task, Classification):
            return replace(as_regression(task), is_signed=True)
        if self.threshold is None:
            return task
        chosen, value = self.threshold
        rule = {"positive": chosen, "threshold": value}
        if task.decision.positive not in (None, chosen):
            rule = {"threshold": 1 - value}
        return replace(task, decision=task.decision.model_copy(update=rule))

    def _positions(self, labels: Any) -> np.ndarray:
        """Return the position among the task's classes of each of the estimator's labels."""
        known = pd.Index(self.usage.labels, dtype=object)
        return known.get_indexer(np.ravel(labels).astype(object))

    def _logits(self, X: Any) -> np.ndarray:
        """Return logits from the estimator's probabilities, or else its margins or its labels."""
        fitted, found = self.fitted, None
        if hasattr(fitted, "classes_") and hasattr(fitted, "predict_proba"):
            found = logarithm(np.asarray(fitted.predict_proba(X), np.float64))
        elif hasattr(fitted, "classes_") and hasattr(fitted, "decision_function"):
            found = np.asarray(fitted.decision_function(X), np.float64)
            found = np.column_stack([np.zeros(len(found)), found]) if found.ndim == 1 else found
        # Some score each pair of classes, not each class.
        if found is None or found.shape[1] != len(fitted.classes_):
            return HARD_LABEL_LOGIT * np.eye(self.outputs)[self._positions(fitted.predict(X))]
        found = log_softmax(found, 1)
        found[np.arange(len(found)), found.argmax(1)] += TIE_BREAK
        logits = logarithm(np.zeros((len(found), self.outputs)))
        logits[:, self._positions(fitted.classes_)] = found
        return logits

    def scores(self, X: Any) -> np.ndarray:
        """Return (N, outputs) scores for inputs in the estimator's own form."""
        if not self.usage.labels:
            return self.usage.scale.scores(np.reshape(self.fitted.predict(X), (-1, 1)))
        logits = self._logits(X)
        if self.usage.overrules:
            rows, chosen = np.arange(len(logits)), self._positions(self.fitted.predict(X))
            logits[rows, chosen] = logits.max(1) + TIE_BREAK
        return log_softmax(self.usage.sharpness * logits, 1)

    def score_items(self, items: Items) -> np.ndarray:
        assert self.usage.form
        try:
            scores = self.scores(self.usage.form.of(items))
        except Exception as error:  # The user's code may raise anything.
            raise AcclimateError(f"Your estimator fails on {items.name}: {error}") from error
        if len(scores) != len(items) or not np.isfinite(scores).all():
            raise AcclimateError(
                f"Your estimator does not give a finite prediction for every row of {items.name}."
            )
        return scores


class WithEstimatorScores(Encoder):
    """An encoder whose features end in the estimator's scores."""

    user_estimator: FittedEstimator

    def __init__(self, inner: Encoder, estimator: FittedEstimator) -> None:
        super().__init__(**{field.name: getattr(inner, field.name) for field in fields(Encoder)})
        self._inner, self.user_estimator, self.class_vectors = inner, estimator, {}
        self.width += estimator.outputs

    @property
    def inner(self) -> Encoder:
        return self._inner

    def weights(self) -> dict[str, np.ndarray]:
        return self.inner.weights()

    def _scores(self, items: Items) -> np.ndarray:
        known = items.estimator_scores
        return self.user_estimator.score_items(items) if known is None else known

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waiting: deque[np.ndarray] = deque()  # The inner encoder may read blocks ahead.

        def scored() -> Iterator[Block]:
            for block in parts:
                assert block.on_items
                waiting.append(block.on_items(self._scores))
                yield block

        for positions, features in self.inner.encode(scored(), count, use, done):
            yield positions, np.hstack([features, waiting.popleft()], dtype=np.float32)


# Fitting it if need be, and scoring the source's items as if it had not learnt them.


@dataclass(frozen=True)
class _Source:
    """The source in the estimator's own form."""

    usage: Usage
    X: Any
    labels: np.ndarray
    weights: np.ndarray | None

    def select(self, rows: np.ndarray) -> "_Source":
        weights = None if self.weights is None else self.weights[rows]
        return _Source(self.usage, rows_of(self.X, rows), self.labels[rows], weights)

    def fit_clone(self, estimator: Any) -> Any:
        """Fit a clone. One that takes no weights gets a sample drawn in proportion to them."""
        fresh = _unfitted(estimator)
        y = np.array(self.usage.labels)[self.labels] if self.usage.labels else self.labels
        if self.weights is None:
            return fresh.fit(self.X, y)
        resamples = library_of(fresh) == "imblearn"  # It changes the rows, but not their weights.
        if has_fit_parameter(_last_step(fresh), "sample_weight") and not resamples:
            step = f"{fresh.steps[-1][0]}__" if hasattr(fresh, "steps") else ""
            return fresh.fit(self.X, y, **{f"{step}sample_weight": self.weights})
        drawn = weighted_sample(self.weights, y if y.dtype.kind == "f" else pd.factorize(y)[0])
        return fresh.fit(rows_of(self.X, drawn), y[drawn])

    def loss(self, scores: np.ndarray) -> float:
        """Return the Brier score for classes, or the mean absolute error for numbers."""
        if not self.usage.labels:
            return float(np.abs(scores[:, 0] - self.usage.scale.scores(self.labels)).mean())
        wanted = np.eye(scores.shape[1])[self.labels]
        return float(np.square(softmax(scores) - wanted).sum(1).mean())


def _held_out_scores(model: FittedEstimator, source: _Source, folds: Sequence[Fold]) -> np.ndarray:
    """Return fair scores for the source: from clones fitted without each fold, or the model's own.

    A model that came fitted may have been trained on these rows, so its own scores would be too
    good. That is assumed if its loss is near the clones' loss on their own training rows.
    """
    seen = model.scores(source.X)
    scores, on_learnt = seen.copy(), []
    try:
        for rest, held in folds:
            part = source.select(rest)
            if model.usage.labels and len(np.unique(part.labels)) < 2:
                scores[held] = logarithm(np.eye(model.outputs)[part.labels[0]])
                continue
            copy = replace(model, fitted=part.fit_clone(model.fitted))
            scores[held] = copy.scores(rows_of(source.X, held))
            on_learnt += [part.loss(copy.scores(part.X))] if model.usage.was_fitted else []
    except Exception:
        if not model.usage.was_fitted:
            raise
        return seen  # One that came fitted need not be able to learn again.
    usual = np.mean(on_learnt or 0)
    has_learnt = abs(source.loss(seen) - usual) < (source.loss(scores) - usual) / 2
    return scores if has_learnt or not model.usage.was_fitted else seen


def fit_and_test(
    estimator: Any,
    usage: Usage,
    X: Any,
    labels: np.ndarray,
    folds: Sequence[Fold],
    weights: np.ndarray | None = None,
) -> tuple[FittedEstimator, np.ndarray]:
    """Return the estimator, fitted, and its held-out scores. The user's object is never changed."""
    source = _Source(usage, X, labels, weights)
    model = FittedEstimator(estimator if usage.was_fitted else source.fit_clone(estimator), usage)
    if usage.labels and not model.threshold:
        differs = model.scores(X).argmax(1) != model._positions(model.fitted.predict(X))
        model = replace(model, usage=usage.model_copy(update={"overrules": bool(differs.any())}))
    scores = _held_out_scores(model, source, folds)
    if not usage.labels or hasattr(model.fitted, "predict_proba"):
        return model, scores
    sharpness = best_sharpness(softmax(scores), labels, np.ones(model.outputs), np.bincount(labels))
    usage = model.usage.model_copy(update={"sharpness": sharpness})
    return replace(model, usage=usage), log_softmax(sharpness * scores, 1)


def with_held_out_scores(
    dataset: Dataset, estimator: Any, usage: Usage, X: Any, folds: Sequence[Fold]
) -> tuple[Dataset, FittedEstimator]:
    """Return the dataset with the estimator's scores for its sources. `X` has their items."""
    if not dataset.classes:
        usage = usage.model_copy(update={"scale": as_regression(dataset.task).transform})
    stated = [items.weights for items in dataset.sources if items.weights is not None]
    weights = np.concatenate(stated) if stated else None
    model, scores = fit_and_test(estimator, usage, X, dataset.labels, folds, weights)
    parts = np.split(scores, np.cumsum([len(items) for items in dataset.sources])[:-1])
    pairs = zip(dataset.sources, parts, strict=True)
    sources = tuple(replace(items, estimator_scores=part) for items, part in pairs)
    return replace(dataset, sources=sources), model


def _label_spellings(estimator: Any, dataset: Dataset) -> list[tuple[Any, ...]]:
    """Return the ways in which the estimator may spell the classes, likeliest first.

    An unfitted one gets them as pandas would read them.
    """
    classes = dataset.classes
    if not classes or getattr(estimator, "classes_", None) is None:
        are_whole = all(name.lstrip("-").isdecimal() and str(int(name)) == name for name in classes)
        labels = tuple(map(int, classes) if are_whole else classes)
        # XGBoost learns only classes that are numbered from 0.
        numbered = labels if is_fitted(estimator) else tuple(range(len(classes)))
        return list(dict.fromkeys([labels, numbered]))
    theirs, renamed = np.asarray(estimator.classes_).tolist(), dataset.reading.renamed
    found = {same_class(renamed(class_name(label)), list(classes)): label for label in theirs}
    if None in found or len(found) < len(theirs):
        raise AcclimateError(
            f"Your estimator's classes are {listing(theirs, 10)}, but the source's are "
            f"{listing(classes, 10)}. Change the source's labels to match the estimator's."
        )
    return [tuple(found.get(name, name) for name in classes)]


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], pd.DataFrame):
        # Joining turns Categoricals into objects if one of them has a category of its own.
        categorical = dict.fromkeys(parts[0].select_dtypes("category"), "category")
        return pd.concat(parts, ignore_index=True).astype(categorical)
    return list(chain(*parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def fit_user_estimator(
    given: Any, dataset: Dataset, folds: Sequence[Fold]
) -> tuple[Dataset, FittedEstimator]:
    """Find the input form that the estimator accepts, and score it on the source.

    `given` is an estimator, or the path of a file that holds one.
    """
    estimator, errors = read_estimator(given), []
    check_estimator(estimator, bool(dataset.classes))
    was_fitted, namings = is_fitted(estimator), _label_spellings(estimator, dataset)
    say("Testing your estimator on the source.")
    for labels, form in product(namings, likely_forms(estimator, dataset.sources[0], was_fitted)):
        usage = Usage(labels=labels, form=form, was_fitted=was_fitted)
        try:
            X = _joined([*map(form.of, dataset.sources)])
            dataset, model = with_held_out_scores(dataset, estimator, usage, X, folds)
        except Exception as error:  # The user's code may raise anything.
            errors.append(error)
        else:
            dumped(model.fitted)  # Fail early if the run could not store it.
            return dataset, model
    raise AcclimateError(
        f"Your estimator fails on {dataset.sources[0].name}: {errors[0]}\nIt receives the table's "
        "columns unchanged. If it needs preprocessing, put both in a scikit-learn Pipeline. Or "
        "give its predictions with --baseline-predictions instead."
    ) from errors[0]
