"""Regression: a label is a number, and a prediction is its score on a transformed scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from acclimate.data.items import Items
from acclimate.data.label_files import LabelFile
from acclimate.data.numbers import Numbers, decimal_mark_of, read_numbers
from acclimate.errors import AcclimateError
from acclimate.models.heads import Array, library
from acclimate.models.tasks.base import Task
from acclimate.settings import Settings

USUAL_LEVEL = 0.9
FEWEST_ITEMS = 6
LARGEST = 1e30
"""The largest label that is accepted, since an exported model computes in float32."""
LARGEST_EXPONENT = 40.0
"""Keeps an extreme score finite, in float32 too."""
TAIL, MARGIN = 0.01, 3
"""Labels are clipped MARGIN standard deviations beyond the quantiles TAIL and 1 - TAIL."""


# Reading labels as numbers, however they are written.


def _faults(cells: pd.Series, found: Numbers) -> list[tuple[np.ndarray, str]]:
    """Return the rows of each kind of fault, and what is wrong with them."""
    gaps, rows = np.isnan(found.values) & ~found.is_word, np.flatnonzero
    faults = [
        (rows(found.is_word), "is not a number"),
        (rows(gaps), "marks a missing value. Label or remove such rows"),
        (rows(np.abs(found.values) > LARGEST), f"is infinite or larger than {LARGEST:g}"),
        (found.guessed, "may have a decimal comma or a thousands separator. Write it without one"),
    ]
    if found.has_bounds:
        faults.append((rows(cells.str.contains(r"^[<>≤≥~]|\+$")), "is a bound, not an exact value"))
    if len(found.units) > 1:
        some = cells.unique()[:1000]
        units = cells.map({cell: read_numbers(pd.Series([cell])).units for cell in some}).dropna()
        usual = units.mode()[0]
        other = units.index[[unit != usual for unit in units]].to_numpy()
        faults.append((other, f"is in another unit than the rest ({', '.join(found.units)})"))
    return faults


def _checked_numbers(
    labels: np.ndarray, place: Callable[[int], str], mark: str = "", unit: str = ""
) -> Numbers:
    """Read labels, or refuse the first bad one by its `place`. `unit` is that of the source's."""
    cells = pd.Series(labels, dtype=object)
    found = read_numbers(cells, mark)
    for rows, problem in _faults(cells, found):
        if len(rows):
            others = f" {len(rows):,} labels have this problem." * (len(rows) > 1)
            raise AcclimateError(
                f"The label {cells.iloc[rows[0]]!r} {place(int(rows[0]))} {problem}.{others}"
            )
    if unit and found.units and found.units != (unit,):
        raise AcclimateError(
            f"The label {cells.iloc[0]!r} {place(0)} is in {found.units[0]}, but the source's "
            f"labels are in {unit}. Convert them."
        )
    return found


def _numbers_of(items: Items, unit: str = "") -> Numbers:
    """Read the items' labels. A table's other columns show whether a comma is a decimal mark."""
    mark = decimal_mark_of(items.content) if isinstance(items.content, pd.DataFrame) else ""
    return _checked_numbers(
        items.known_labels, lambda row: f"in data row {row + 1} of {items.name}", mark, unit
    )


# The scale on which a label is learnt.

Shape = Literal["identity", "root", "log"]


def _without_outliers(values: np.ndarray) -> np.ndarray:
    low = np.quantile(values, TAIL, method="higher")
    high = np.quantile(values, 1 - TAIL, method="lower")
    margin = MARGIN * values.clip(low, high).std()
    return values.clip(low - margin, high + margin) if margin else values


class Transform(Settings):
    """From labels to standardised scores, and back.

    The root keeps its sign and the logarithm is an arcsinh, so that zeros and negative labels
    need no special case, even if they first appear in the target.
    """

    shape: Shape = "identity"
    unit: float = 1
    """Where the logarithm turns linear."""
    centre: float = 0
    spread: float = 1

    @classmethod
    def fitted(cls, shape: Shape, labels: np.ndarray) -> Self:
        unit = float(np.quantile(np.abs(labels[labels != 0]), 0.05) / 2)
        transformed = _without_outliers(cls(shape=shape, unit=unit).scores(labels))
        return cls(
            shape=shape,
            unit=unit,
            centre=float(transformed.mean()),
            spread=float(transformed.std()),
        )

    def scores(self, labels: np.ndarray) -> np.ndarray:
        transformed = np.asarray(labels, np.float64)
        if self.shape == "root":
            transformed = np.sign(transformed) * np.sqrt(np.abs(transformed))
        elif self.shape == "log":
            transformed = np.arcsinh(transformed / self.unit)
        return np.asarray((transformed - self.centre) / self.spread)

    def labels(self, scores: Array) -> Array:
        """Undo `scores`, for any library's arrays and in their own precision."""
        transformed = scores * self.spread + self.centre
        if self.shape == "root":
            return transformed * abs(transformed)
        if self.shape == "log":
            xp = library(transformed)
            growth = xp.exp(xp.clip(transformed, -LARGEST_EXPONENT, LARGEST_EXPONENT))
            return self.unit / 2 * (growth - 1 / growth)
        return transformed


# Metrics and intervals.

Metric = Literal["mae", "rmse", "r2"]
TITLES: dict[Metric, str] = {
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "r2": "R²",
}


def losses(metric: Metric, errors: np.ndarray) -> np.ndarray:
    """Return each item's part in the metric: its absolute error, or its squared one."""
    return np.abs(errors) if metric == "mae" else np.square(errors)


def scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    """Return every metric. R² is None if the true values are all the same."""
    squares = np.mean(np.square(predicted - truth))
    return {
        "mae": float(np.mean(np.abs(predicted - truth))),
        "rmse": float(np.sqrt(squares)),
        "r2": float(1 - squares / np.var(truth)) if np.ptp(truth) else None,
    }


def margin(values: np.ndarray, total: float = np.inf) -> float:
    """Return half the width of a 95% interval for the mean of `total` items, from a sample.

    It is never less than half of what one typical item adds to that mean.
    """
    if (count := len(values)) < 2:
        return float(np.abs(values).sum())
    error = values.std(ddof=1) * np.sqrt(max(1 / count - 1 / total, 0))
    return float(max(stdtrit(count - 1, 0.975) * error, np.abs(values).mean() / total / 2))


def error_interval(sizes: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for the mean of absolute errors, on a log scale as they are skewed."""
    mean = float(sizes.mean())
    factor = float(np.exp(margin(sizes) / (mean or 1)))
    return mean / factor, mean * factor


def conformal_reach(errors: np.ndarray, level: float, weights: np.ndarray | None = None) -> float:
    """Return the split-conformal quantile of the absolute `errors`.

    With `weights` it is that of Tibshirani et al. (2019), for a new item of average weight. With
    too few errors to show the level, it is taken from Student's distribution if that is wider.
    """
    sizes = np.abs(errors)
    order = np.argsort(sizes)
    weights = np.ones(len(sizes)) if weights is None else weights / weights.mean()
    place = int(np.searchsorted(np.cumsum(weights[order]), level * (len(sizes) + 1) - 1e-9))
    if place < len(sizes):
        return float(sizes[order[place]])
    if_normal = stdtrit(len(sizes), (1 + level) / 2) * np.sqrt(np.square(sizes).mean())
    return float(max(sizes.max(), if_normal))


def fewest_to_calibrate(level: float) -> int:
    """Return how many errors `conformal_reach` needs for `level` without assuming normal errors."""
    return int(np.ceil(level / (1 - level) - 1e-9))


# The task.


@dataclass(frozen=True)
class Regression(Task):
    """Predictions stay standardised scores until they are written, so float32 loses no digits."""

    name: ClassVar[str] = "regression"
    metrics: ClassVar[tuple[str, ...]] = tuple(TITLES)
    score_name: ClassVar[str] = "error"
    classes: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]

    metric: Metric = "mae"
    level: float = USUAL_LEVEL
    """The share of the labels that the intervals are to hold."""
    transform: Transform = field(default_factory=Transform)
    has_transform: bool = False
    """Whether a fit has chosen it. Later fits keep it, so that their scores mean the same."""
    reach: float = 0
    """How far an interval extends on either side of the score."""
    is_signed: bool = True
    """If no label is negative, then neither is a prediction."""
    unit: str = ""
    """The unit that was written after the source's labels, if any."""

    @classmethod
    def of(cls, sources: Sequence[Items]) -> Self:
        unit, where = "".join(_numbers_of(sources[0]).units), sources[0].name
        labels = np.concatenate([_numbers_of(items, unit).values for items in sources])
        if len(labels) < FEWEST_ITEMS:
            raise AcclimateError(
                f"{where} has {len(labels)} sample(s). Regression needs at least {FEWEST_ITEMS}."
            )
        if not np.ptp(labels):
            raise AcclimateError(
                f"Every label in {where} is {sources[0].known_labels[0]!r}, from data row 1 on, so "
                "there is nothing to learn. Name the right column with --label-column."
            )
        transform = Transform.fitted("identity", labels)
        return cls(transform=transform, is_signed=bool(labels.min() < 0), unit=unit)

    def encode(self, given: Items | np.ndarray) -> np.ndarray:
        if isinstance(given, Items):
            return _numbers_of(given, self.unit).values
        return given.astype(np.float64)

    def labels_in_file(self, file: LabelFile, may_add: bool = False) -> dict[str, str]:
        ids, typed = file.filled["id"], file.filled["label"]
        found = _checked_numbers(
            typed.to_numpy(), lambda row: f"for id {ids.iloc[row]} in {file.name}", unit=self.unit
        )
        return file.by_id(pd.Series(map(repr, found.values.tolist()), typed.index, object))

    def extended(self, labels: np.ndarray) -> Self:
        is_negative = any(label.lstrip().startswith("-") for label in labels)
        return replace(self, is_signed=self.is_signed or is_negative)

    def for_refit(self, labels: np.ndarray) -> tuple[Self, np.ndarray]:
        return replace(self, has_transform=False), labels

    def with_each_transform(self, labels: np.ndarray) -> list[Self]:
        """Return the tasks among which a fit may choose."""
        transforms = (Transform.fitted(shape, labels) for shape in get_args(Shape))
        each = (replace(self, transform=one, has_transform=True) for one in transforms)
        return [self] if self.has_transform else list(each)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Return the scores that a learner is fitted to.

        The mean absolute error is lowest at the median, so for that metric outliers are clipped.
        """
        scores = self.transform.scores(labels)
        return _without_outliers(scores) if self.metric == "mae" else scores

    def aimed(
        self, metric: str | None, positive: object, labels: np.ndarray, level: float | None = None
    ) -> Self:
        if positive is not None:
            raise AcclimateError("--positive names a class, but the labels are numbers. Remove it.")
        if (chosen := str(metric or self.metric).lower()) not in TITLES:
            raise AcclimateError(
                f"The labels are numbers, so --metric takes {', '.join(TITLES)}, not {metric!r}."
            )
        return replace(self, metric=chosen, level=level or self.level)

    def numbers(self, scores: Array) -> Array:
        """Turn scores of any shape into the label's units, for any library's arrays."""
        if library(scores) is np:
            scores = scores.astype(np.float64)
        labels = self.transform.labels(scores)
        return labels if self.is_signed else library(labels).clip(labels, 0.0, None)

    def labels(self, predictions: np.ndarray) -> np.ndarray:
        return self.numbers(predictions[:, 0])

    def _clipped(self, scores: Array) -> Array:
        """Clip scores as `numbers` clips labels, so that an interval lies around its label."""
        lowest = float(self.transform.scores(np.zeros(())))
        return scores if self.is_signed else library(scores).clip(scores, lowest, None)

    def errors(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the signed errors as scores. On that scale all intervals have one width."""
        return self.transform.scores(labels) - self._clipped(predictions[:, 0])

    def calibrated(self, predictions: np.ndarray, truth: np.ndarray) -> Self:
        """Return the task with intervals for items like these, which the model has not learnt."""
        return replace(self, reach=conformal_reach(self.errors(predictions, truth), self.level))

    @property
    def deviation(self) -> float:
        """The standard deviation of the `errors` that the intervals allow for, if normal."""
        return float(self.reach / ndtri((1 + self.level) / 2))

    def drawn(self, predictions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return self.labels(generator.normal(predictions, self.deviation))

    def score(
        self, predictions: np.ndarray, labels: np.ndarray, source_labels: np.ndarray
    ) -> float:
        """Return 1 if perfect, and 0 at the error that the best constant has on the source."""
        constant = np.median(source_labels) if self.metric == "mae" else np.mean(source_labels)
        loss = losses(self.metric, self.labels(predictions) - labels).mean()
        ratio = loss / losses(self.metric, source_labels - constant).mean()
        return float(1 - (ratio if self.metric == "mae" else np.sqrt(ratio)))

    def columns(self, predictions: np.ndarray, in_full: bool | None) -> dict[str, np.ndarray]:
        if in_full:
            raise AcclimateError(
                "--probabilities is only for classes, but this run predicts a number."
            )
        return self.exported(predictions.astype(np.float64))

    def exported(self, scores: Array) -> dict[str, Array]:
        scores = scores[:, 0]
        low, high = (self.numbers(self._clipped(scores) + way * self.reach) for way in (-1, 1))
        return {"label": self.numbers(scores), "low": low, "high": high}

    def notes(self) -> dict[str, str]:
        notes = {"task": self.name, "level": str(self.level)}
        return notes | ({"unit": self.unit} if self.unit else {})

    def saved(self) -> dict[str, Any]:
        return {"classes": (), "regression": self}


def as_regression(task: Task) -> Regression:
    assert isinstance(task, Regression)
    return task
