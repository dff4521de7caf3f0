"""Regression: a label is a number, and a prediction is its score on the transformed scale."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, get_args

import numpy as np
import pandas as pd
from scipy.special import ndtri

from acclimate.data.items import Items
from acclimate.data.sheets import Sheet
from acclimate.data.strata import as_strata
from acclimate.errors import AcclimateError
from acclimate.heads.base import Array, library
from acclimate.tasks.base import Task
from acclimate.tasks.regression.conformal import conformal_reach
from acclimate.tasks.regression.evaluation import evaluation, quartiles
from acclimate.tasks.regression.labels import checked_numbers, numbers_of
from acclimate.tasks.regression.metrics import (
    TITLES,
    Metric,
    checked_metric,
    error_interval,
    scores,
    skill,
)
from acclimate.tasks.regression.transform import Shape, Transform, reined_in

USUAL_LEVEL = 0.9
FEWEST_ITEMS = 6
HUBER_WIDTH = 0.5
"""In deviations of the label. Beyond it an error counts by its size, as in the metric."""


@dataclass(frozen=True)
class Regression(Task):
    """Predictions stay scores until they are written, so that float32 costs a label no digits."""

    name: ClassVar[str] = "regression"
    metrics: ClassVar[tuple[str, ...]] = tuple(TITLES)
    classes: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]

    metric: Metric = "mae"
    level: float = USUAL_LEVEL
    transform: Transform = field(default_factory=Transform)
    has_transform: bool = False
    """Whether a fit has chosen it. Later fits keep it, so that their scores mean the same."""
    reach: float = 0
    """Of an interval, either side of the score."""
    is_signed: bool = True
    """If no label is negative, then neither is a prediction."""
    unit: str = ""
    """As the source's labels had it written."""

    @classmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        unit = "".join(numbers_of(sources[0]).units)
        labels = np.concatenate([numbers_of(items, unit).values for items in sources])
        where = sources[0].name
        if len(labels) < FEWEST_ITEMS:
            raise AcclimateError(
                f"{where} has {len(labels)} sample(s), and regression needs {FEWEST_ITEMS}."
            )
        if not np.ptp(labels):
            raise AcclimateError(
                f"Every label in {where} is {sources[0].known_labels[0]!r}, from data row 1 on, so "
                "there is nothing to learn. Name the right column with --label-column."
            )
        transform = Transform.fitted("identity", labels)
        return cls(transform=transform, is_signed=bool(labels.min() < 0), unit=unit)

    @property
    def outputs(self) -> int:
        return 1

    def saved(self) -> dict[str, Any]:
        return {"classes": (), "regression": self}

    def encode(self, items: Items) -> np.ndarray:
        return numbers_of(items, self.unit).values

    def encode_stored(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.float64)

    def extended(self, labels: np.ndarray) -> Self:
        is_negative = any(label.lstrip().startswith("-") for label in labels)
        return replace(self, is_signed=self.is_signed or is_negative)

    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        return replace(self, has_transform=False), labels

    @property
    def deviation(self) -> float:
        """Of the errors in score that its intervals allow for, if those are normal."""
        return float(self.reach / ndtri((1 + self.level) / 2))

    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return np.asarray(self.numbers(generator.normal(predictions[:, 0], self.deviation)))

    def sheet_labels(self, sheet: Sheet, may_add: bool = False) -> dict[str, str]:
        ids, typed = sheet.filled["id"], sheet.filled["label"]
        found = checked_numbers(
            typed.to_numpy(), lambda row: f"for id {ids.iloc[row]} in {sheet.name}", unit=self.unit
        )
        return sheet.by_id(pd.Series(map(repr, found.values.tolist()), typed.index, object))

    def described(self, labels: np.ndarray) -> dict[str, Any]:
        return {"classes": {}, "labels": quartiles(labels)}

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return as_strata(labels)

    def with_each_transform(self, labels: np.ndarray) -> list[Self]:
        if self.has_transform:
            return [self]
        transforms = (Transform.fitted(shape, labels) for shape in get_args(Shape))
        return [replace(self, transform=one, has_transform=True) for one in transforms]

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """The mean absolute error asks for a median, on which a wild label must have no pull."""
        scores = self.transform.scores(labels)
        return reined_in(scores) if self.metric == "mae" else scores

    @property
    def boosting(self) -> dict[str, Any]:
        if self.metric != "mae":
            return {"objective": "l2"}
        return {"objective": "huber", "alpha": HUBER_WIDTH, "metric": "l1", "learning_rate": 0.15}

    def link(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def numbers(self, scores: Array) -> Array:
        """In the label's units, for arrays or tensors."""
        if library(scores) is np:
            scores = scores.astype(np.float64)
        labels = self.transform.labels(scores)
        return labels if self.is_signed else labels.clip(0)

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        return np.asarray(self.numbers(predictions[:, 0]))

    def as_given(self, threshold: tuple[int, float] | None) -> Self:
        return replace(self, is_signed=True)

    def _possible(self, scores: Array) -> Array:
        """So that an interval lies around the number that is written."""
        return scores if self.is_signed else scores.clip(float(self.transform.scores(np.zeros(()))))

    def exported(self, scores: Array) -> dict[str, Array]:
        scores = scores[:, 0]
        low, high = (self.numbers(self._possible(scores) + way * self.reach) for way in (-1, 1))
        return {"label": self.numbers(scores), "low": low, "high": high}

    def notes(self) -> dict[str, str]:
        notes = {"task": self.name, "level": str(self.level)}
        return notes | ({"unit": self.unit} if self.unit else {})

    def errors(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """As scores, which is where intervals have one width."""
        return np.asarray(self.transform.scores(labels) - self._possible(predictions[:, 0]))

    def aimed(
        self,
        metric: str | None,
        positive: object,
        source_labels: np.ndarray,
        level: float | None = None,
    ) -> Self:
        if positive is not None:
            raise AcclimateError("--positive names a class, and the labels are numbers.")
        return replace(
            self, metric=checked_metric(metric or self.metric), level=level or self.level
        )

    def settled(self, predictions: np.ndarray, source_labels: np.ndarray) -> Self:
        return self

    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        return skill(self.metric, self.numbers(predictions[:, 0]), labels, source_labels)

    def table(self, ids: np.ndarray, predictions: np.ndarray, in_full: bool | None) -> pd.DataFrame:
        if in_full:
            raise AcclimateError("--probabilities are of classes, and this run predicts a number.")
        return pd.DataFrame({"id": ids, **self.exported(predictions.astype(np.float64))})

    def score_table(self, table: pd.DataFrame, labels: np.ndarray) -> float | None:
        return scores(table["label"].to_numpy(float), labels)[self.metric]

    def given_table(
        self, ids: np.ndarray, labels: np.ndarray, probabilities: np.ndarray | None
    ) -> pd.DataFrame:
        return pd.DataFrame({"id": ids, "label": labels, "low": np.nan, "high": np.nan})

    def subgroup(
        self, predictions: np.ndarray, labels: np.ndarray, overall: dict[str, Any]
    ) -> dict[str, Any]:
        found = self.against(predictions, labels)
        interval = error_interval(np.abs(self.labels(predictions) - labels))
        kept = {key: found[key] for key in ("mae", "median_mae", "bias", "coverage")}
        return kept | {"interval": list(interval)}

    def evaluate(
        self, predictions: np.ndarray, items: Items, metric: str | None, positive: object
    ) -> dict[str, Any]:
        truth = self.encode(items)
        return self.aimed(metric, positive, truth).against(predictions, truth)

    def against(self, predictions: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
        table = self.table(np.arange(len(truth)), predictions, None)
        return evaluation(table, truth, self.metric, self.level)

    def calibrated(
        self, predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray | None = None
    ) -> Self:
        """With intervals for items like these, which the model has not learnt from."""
        reach = conformal_reach(self.errors(predictions, truth), self.level, weights)
        return replace(self, reach=reach)


def as_regression(task: Task) -> Regression:
    assert isinstance(task, Regression)
    return task
