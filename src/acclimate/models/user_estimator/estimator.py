"""A scikit-learn estimator of the user's, and its scores for items that it has not learnt from."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from acclimate.data.items import Items
from acclimate.data.roles import weighted_sample
from acclimate.errors import AcclimateError
from acclimate.models.heads import logarithm, softmax
from acclimate.models.learners.base import best_sharpness
from acclimate.models.model import Block, Encoder, Use
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.regression import Transform, as_regression
from acclimate.models.user_estimator.columns import InputForm, library_of
from acclimate.settings import Settings

# A scikit-learn estimator of the user's, and its scores for items that it has not learnt from.

HARD_LABEL_LOGIT = 2.0
"""Calibration rescales it."""
TIE_BREAK = 1e-6
"""Keeps the estimator's own label in float32, and whatever the order of the classes."""

Fold = tuple[np.ndarray, np.ndarray]
"""The positions to learn from, and those held out."""


def check_estimator(estimator: Any, for_classes: bool = True) -> None:
    is_other_kind = is_regressor if for_classes else is_classifier
    wanted = (
        "classifier, such as LogisticRegression()" if for_classes else "regressor, such as Ridge()"
    )
    # An unfitted StackingClassifier hides `predict`, which its class has.
    owners = estimator, type(estimator)
    is_model = all(
        any(hasattr(owner, name) for owner in owners) for name in ("fit", "predict", "get_params")
    )
    if (
        isinstance(estimator, type)
        or not is_model
        or (hasattr(estimator, "__sklearn_tags__") and is_other_kind(estimator))
    ):
        raise AcclimateError(
            f"estimator must be a scikit-learn {wanted}, and {estimator!r:.200} is not."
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
        return type(part)(
            **{key: _unfitted(one) for key, one in part.get_params(deep=False).items()}
        )


def is_fitted(estimator: Any) -> bool:
    if library_of(last := _last_step(estimator)) == "catboost":
        return bool(last.is_fitted())  # scikit-learn takes every CatBoost model for fitted.
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def rows_of(X: Any, positions: np.ndarray) -> Any:
    return _safe_indexing(indexable(X)[0], positions)


class Usage(Settings):
    """How the estimator is called, and what its answers mean."""

    labels: tuple[Any, ...] = ()
    """Its own value for each of the task's classes. Empty for a number."""
    scale: Transform = Transform()
    """From its numbers to scores."""
    form: InputForm | None = None
    """None if the caller scores the items."""
    sharpness: float = 1
    """Calibrates an estimator that has no probabilities."""
    overrules: bool = False
    """Whether its label is not always its likeliest class, as with `SVC`."""
    was_fitted: bool = False


@dataclass(frozen=True)
class OwnEstimator:
    fitted: Any
    usage: Usage

    @property
    def name(self) -> str:
        return type(_last_step(self.fitted)).__name__

    @property
    def identity(self) -> str:
        """Equal for a command that is run again, even if its fitting is random."""
        return str(joblib.hash(self.fitted if self.usage.was_fitted else _unfitted(self.fitted)))

    @property
    def outputs(self) -> int:
        return len(self.usage.labels) or 1

    @property
    def threshold(self) -> tuple[int, float] | None:
        """The class and probability of a `FixedThresholdClassifier` or a tuned one."""
        last = _last_step(self.fitted)
        value = getattr(last, "best_threshold_", getattr(last, "threshold", None))
        method = getattr(last, "response_method", None)
        if not (
            isinstance(value, float)
            and method in ("auto", "predict_proba")
            and hasattr(last, "predict_proba")
        ):
            return None
        positive = getattr(last, "pos_label", None)
        place = self._places([last.classes_[1] if positive is None else positive])[0]
        return int(place), value - TIE_BREAK

    def adopt(self, task: Task) -> Task:
        """Return the task that adds nothing to the estimator's answers but its own threshold."""
        return adopted(task, self.threshold)

    def _places(self, labels: Any) -> np.ndarray:
        return pd.Index(self.usage.labels, dtype=object).get_indexer(
            np.ravel(labels).astype(object)
        )

    def _logits(self, X: Any) -> np.ndarray:
        """From the most that the estimator tells."""
        fitted, own = self.fitted, None
        if hasattr(fitted, "classes_") and hasattr(fitted, "predict_proba"):
            own = logarithm(np.asarray(fitted.predict_proba(X), np.float64))
        elif hasattr(fitted, "classes_") and hasattr(fitted, "decision_function"):
            own = np.asarray(fitted.decision_function(X), np.float64)
            own = np.column_stack([np.zeros(len(own)), own]) if own.ndim == 1 else own
        # Some score each pair of classes, not each class.
        if own is None or own.shape[1] != len(fitted.classes_):
            return HARD_LABEL_LOGIT * np.eye(self.outputs)[self._places(fitted.predict(X))]
        own = log_softmax(own, 1)
        own[np.arange(len(own)), own.argmax(1)] += TIE_BREAK
        logits = logarithm(np.zeros((len(own), self.outputs)))
        logits[:, self._places(fitted.classes_)] = own
        return np.asarray(logits)

    def scores(self, X: Any) -> np.ndarray:
        """(N, outputs), as a head would give them."""
        if not self.usage.labels:
            return self.usage.scale.scores(np.reshape(self.fitted.predict(X), (-1, 1)))
        logits = self._logits(X)
        if self.usage.overrules:
            rows, chosen = np.arange(len(logits)), self._places(self.fitted.predict(X))
            logits[rows, chosen] = logits.max(1) + TIE_BREAK
        return np.asarray(log_softmax(self.usage.sharpness * logits, 1))

    def score_items(self, items: Items) -> np.ndarray:
        assert self.usage.form
        try:
            scores = self.scores(self.usage.form.of(items))
        except Exception as error:  # The user's code may raise anything.
            raise AcclimateError(f"Your estimator fails on {items.name}: {error}") from error
        if len(scores) != len(items) or not np.isfinite(scores).all():
            raise AcclimateError(f"Your estimator does not answer for every row of {items.name}.")
        return scores


def adopted(task: Task, threshold: tuple[int, float] | None) -> Task:
    if not isinstance(task, Classification):
        return replace(as_regression(task), is_signed=True)
    if threshold is None:
        return task
    chosen, value = threshold
    rule = {"positive": chosen, "threshold": value}
    if task.decision.positive not in (None, chosen):
        rule = {"threshold": 1 - value}
    return replace(task, decision=task.decision.model_copy(update=rule))


def _losses(own: OwnEstimator, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if own.usage.labels:
        return np.asarray(np.square(softmax(scores) - np.eye(own.outputs)[labels]).sum(1))
    return np.asarray(np.abs(scores[:, 0] - own.usage.scale.scores(labels)))


def _in_own_terms(usage: Usage, labels: np.ndarray) -> np.ndarray:
    return np.array(usage.labels)[labels] if usage.labels else labels


def _fitted_clone(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray | None) -> Any:
    """One that takes no weights learns from a sample that is drawn in proportion to them."""
    fresh = _unfitted(estimator)
    if weights is None:
        return fresh.fit(X, y)
    # A pipeline of imbalanced-learn changes the rows, but not their weights.
    if has_fit_parameter(_last_step(fresh), "sample_weight") and library_of(fresh) != "imblearn":
        step = f"{fresh.steps[-1][0]}__" if hasattr(fresh, "steps") else ""
        return fresh.fit(X, y, **{f"{step}sample_weight": weights})
    drawn = weighted_sample(weights, y if y.dtype.kind == "f" else pd.factorize(y)[0])
    return fresh.fit(rows_of(X, drawn), y[drawn])


def _cross_fitted(
    own: OwnEstimator,
    X: Any,
    labels: np.ndarray,
    folds: Sequence[Fold],
    seen: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, float]:
    """`seen` with clones' scores for the rows that they held out, and their loss on the others."""
    scores, on_learnt, y = seen.copy(), [], _in_own_terms(own.usage, labels)
    for rest, held in folds:
        if own.usage.labels and len(np.unique(labels[rest])) < 2:
            scores[held] = logarithm(np.eye(own.outputs)[labels[rest[0]]])
            continue
        some = None if weights is None else weights[rest]
        partial = replace(own, fitted=_fitted_clone(own.fitted, rows_of(X, rest), y[rest], some))
        scores[held] = partial.scores(rows_of(X, held))
        if own.usage.was_fitted:
            on_learnt.append(_losses(own, partial.scores(rows_of(X, rest)), labels[rest]).mean())
    return scores, float(np.mean(on_learnt or 0))


def _held_out(
    own: OwnEstimator,
    X: Any,
    labels: np.ndarray,
    folds: Sequence[Fold],
    seen: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    """A fitted estimator may have learnt from these rows, which flatters it, or from better ones.

    Clones tell which: it has learnt from them if it does about as they do on their own rows.
    """
    if not own.usage.was_fitted:
        return _cross_fitted(own, X, labels, folds, seen, weights)[0]
    try:
        scores, on_learnt = _cross_fitted(own, X, labels, folds, seen, weights)
    except Exception:  # It need not be able to learn again.
        return seen
    as_it_is, on_new = (_losses(own, each, labels).mean() for each in (seen, scores))
    return scores if abs(as_it_is - on_learnt) < (on_new - on_learnt) / 2 else seen


def fit_own(
    estimator: Any,
    usage: Usage,
    X: Any,
    labels: np.ndarray,
    folds: Sequence[Fold],
    weights: np.ndarray | None = None,
) -> tuple[OwnEstimator, np.ndarray]:
    """With its held-out scores for `X`. The user's object is never changed."""
    if not usage.was_fitted:
        estimator = _fitted_clone(estimator, X, _in_own_terms(usage, labels), weights)
    own = OwnEstimator(estimator, usage)
    if usage.labels and not own.threshold:
        differs = own.scores(X).argmax(1) != own._places(estimator.predict(X))
        own = replace(own, usage=usage.model_copy(update={"overrules": bool(differs.any())}))
    scores = _held_out(own, X, labels, folds, own.scores(X), weights)
    if not usage.labels or hasattr(estimator, "predict_proba"):
        return own, scores
    sharpness = best_sharpness(softmax(scores), labels, np.ones(own.outputs), np.bincount(labels))
    usage = own.usage.model_copy(update={"sharpness": sharpness})
    return replace(own, usage=usage), log_softmax(sharpness * scores, 1)


# Features that end in the scores of the user's estimator.
#
# It reads their own columns, not our rows. As features, its scores are stored, monitored and built
# on by `update` like any others.


class WithOwnScores(Encoder):
    own: OwnEstimator

    def __init__(self, inner: Encoder, own: OwnEstimator) -> None:
        super().__init__(
            inner.layout,
            inner.architecture,
            inner.width + own.outputs,
            inner.columns,
            inner.is_pretrained,
            inner.is_cheap,
            inner.is_unlearnt,
            inner.runtime,
        )
        self._inner, self.own = inner, own

    @property
    def inner(self) -> Encoder:
        return self._inner

    def weights(self) -> dict[str, np.ndarray]:
        return self.inner.weights()

    def _scores(self, items: Items) -> np.ndarray:
        return self.own.score_items(items) if items.own_scores is None else items.own_scores

    def encode(
        self, parts: Iterable[Block], count: int, use: Use, done: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waiting: deque[np.ndarray] = deque()

        def scored() -> Iterator[Block]:
            for block in parts:
                assert block.on_items
                waiting.append(block.on_items(self._scores))
                yield block

        for positions, features in self.inner.encode(scored(), count, use, done):
            yield positions, np.hstack([features, waiting.popleft()], dtype=np.float32)
