"""How far intervals reach either side of a prediction, from errors that no fitting has seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from acclimate.data.items import Items
from acclimate.data.label_files import Sheet
from acclimate.data.numbers import Numbers, decimal_mark_of, read_numbers
from acclimate.data.splitters import as_strata
from acclimate.errors import AcclimateError
from acclimate.models.heads import Array, library
from acclimate.models.tasks.base import Task
from acclimate.settings import Settings

# How far intervals reach either side of a prediction, from errors that no fitting has seen.


def conformal_reach(errors: np.ndarray, level: float, weights: np.ndarray | None = None) -> float:
    """The split-conformal quantile of the absolute `errors`.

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
    return int(np.ceil(level / (1 - level) - 1e-9))


# How numeric predictions are scored.

Metric = Literal["mae", "rmse", "r2"]
TITLES: dict[Metric, str] = {
    "mae": "mean absolute error",
    "rmse": "root mean squared error",
    "r2": "R²",
}


def checked_metric(name: str) -> Metric:
    spelling = str(name).lower()
    if spelling not in TITLES:
        raise AcclimateError(
            f"The labels are numbers, so --metric takes {', '.join(TITLES)}, not {name!r}."
        )
    return spelling


def losses(metric: Metric, errors: np.ndarray) -> np.ndarray:
    """Each item's share of the metric. Less is better."""
    return np.abs(errors) if metric == "mae" else np.square(errors)


def scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    """R² is None if the true values are all the same."""
    squares, variance = np.mean(np.square(predicted - truth)), np.var(truth)
    return {
        "mae": float(np.mean(np.abs(predicted - truth))),
        "rmse": float(np.sqrt(squares)),
        "r2": float(1 - squares / variance) if np.ptp(truth) else None,
    }


def margin(values: np.ndarray, total: float = np.inf) -> float:
    """Of a 95% interval for the mean of `total` items. Half an item is always in doubt."""
    if (count := len(values)) < 2:
        return float(np.abs(values).sum())
    error = values.std(ddof=1) * np.sqrt(max(1 / count - 1 / total, 0))
    return float(max(stdtrit(count - 1, 0.975) * error, np.abs(values).mean() / total / 2))


def error_interval(sizes: np.ndarray) -> tuple[float, float]:
    """For the mean of absolute errors. It is taken on the log scale, as they are skewed."""
    mean = float(sizes.mean())
    factor = float(np.exp(margin(sizes) / (mean or 1)))
    return mean / factor, mean * factor


def skill(metric: Metric, predicted: np.ndarray, truth: np.ndarray, known: np.ndarray) -> float:
    """1 if perfect, and 0 at the error that the best constant has on the labels `known`."""
    constant = np.median(known) if metric == "mae" else np.mean(known)
    ratio = losses(metric, predicted - truth).mean() / losses(metric, known - constant).mean()
    return float(1 - (ratio if metric == "mae" else np.sqrt(ratio)))


# What `evaluate` says of a model of a number.

BANDS = 5
POINTS = 500


def quartiles(values: ArrayLike) -> dict[str, float]:
    names = "lowest", "lower_quartile", "median", "upper_quartile", "highest"
    found = np.quantile(np.asarray(values), np.linspace(0, 1, len(names)))
    return dict(zip(names, found.tolist(), strict=True))


def _band(rows: pd.DataFrame) -> dict[str, float]:
    errors = rows["label"] - rows["truth"]
    return {
        "from": float(rows["label"].min()),
        "to": float(rows["label"].max()),
        "count": len(rows),
        "mae": float(errors.abs().mean()),
        "bias": float(errors.mean()),
        "coverage": float(rows["truth"].between(rows["low"], rows["high"]).mean()),
        "width": float((rows["high"] - rows["low"]).mean()),
    }


def evaluation(
    table: pd.DataFrame, truth: np.ndarray, metric: Metric, level: float
) -> dict[str, Any]:
    """`table` has label, low and high. `bands` part the items by the size of their prediction."""
    rows = table[["label", "low", "high"]].assign(truth=truth)
    found, whole = scores(rows["label"].to_numpy(), truth), _band(rows)
    band = np.ceil(BANDS * rows["label"].rank(pct=True))
    return {
        "task": "regression",
        "metric": metric,
        "score": found[metric],
        **found,
        "median_mae": float(np.abs(truth - np.median(truth)).mean()),
        "level": level,
        **{key: whole[key] for key in ("count", "bias", "coverage", "width")},
        "bands": [_band(part) for _, part in rows.groupby(band)],
        "sample": rows.sample(min(POINTS, len(rows)), random_state=0).to_dict("list"),
    }


# Labels as numbers, however they are written, or a message that names the cell.

LARGEST = 1e30
"""An exported model computes in float32."""


def _unit_of(cell: str) -> tuple[str, ...]:
    return read_numbers(pd.Series([cell], dtype=object)).units


def _faults(cells: pd.Series, found: Numbers) -> list[tuple[np.ndarray, str]]:
    """The rows of each kind of fault, and what is wrong with them."""
    gaps, rows = np.isnan(found.values) & ~found.is_word, np.flatnonzero
    faults = [
        (rows(found.is_word), "is not a number"),
        (rows(gaps), "stands for a gap. Label or remove such rows"),
        (rows(np.abs(found.values) > LARGEST), "is not a finite number of a usable size"),
        (found.guessed, "may have a decimal comma or a thousands separator. Write it without one"),
    ]
    if found.has_bounds:
        faults.append((rows(cells.str.contains(r"^[<>≤≥~]|\+$")), "is a bound, not a value"))
    if len(found.units) > 1:
        units = cells.map({cell: _unit_of(cell) for cell in cells.unique()[:1000]}).dropna()
        usual = units.mode()[0]
        other = units.index[[unit != usual for unit in units]].to_numpy()
        faults.append((other, f"is in another unit than the rest ({', '.join(found.units)})"))
    return faults


def checked_numbers(
    labels: np.ndarray, place: Callable[[int], str], mark: str = "", unit: str = ""
) -> Numbers:
    """`place` names a position for the user. `unit` is that of the labels which were learnt."""
    cells = pd.Series(labels, dtype=object)
    found = read_numbers(cells, mark)
    for rows, problem in _faults(cells, found):
        if len(rows):
            others = f" {len(rows):,} labels are like that." * (len(rows) > 1)
            raise AcclimateError(
                f"The label {cells.iloc[rows[0]]!r} {place(int(rows[0]))} {problem}.{others}"
            )
    if unit and found.units and found.units != (unit,):
        raise AcclimateError(
            f"The label {cells.iloc[0]!r} {place(0)} is in {found.units[0]}, but the source's "
            f"labels are in {unit}. Convert them."
        )
    return found


def numbers_of(items: Items, unit: str = "") -> Numbers:
    """A table's other columns tell what a comma in its labels means."""
    mark = decimal_mark_of(items.content) if isinstance(items.content, pd.DataFrame) else ""
    return checked_numbers(
        items.known_labels, lambda row: f"in data row {row + 1} of {items.name}", mark, unit
    )


# The scale on which a numeric label is learnt.

Shape = Literal["identity", "root", "log"]
LARGEST_EXPONENT = 40
"""Keeps a wild score finite, in float32 too."""
TAIL, MARGIN = 0.01, 3


def reined_in(values: np.ndarray) -> np.ndarray:
    """With none further than MARGIN deviations beyond the bulk."""
    low, high = (
        np.quantile(values, TAIL, method="higher"),
        np.quantile(values, 1 - TAIL, method="lower"),
    )
    margin = MARGIN * values.clip(low, high).std()
    return values.clip(low - margin, high + margin) if margin else values


class Transform(Settings):
    """Labels to standardised scores and back.

    The root keeps its sign and the logarithm is an arcsinh, so that zeros and negative labels
    need no special case, even if they first appear in the target.
    """

    shape: Shape = "identity"
    unit: float = 1
    """Where the logarithm turns linear."""
    centre: float = 0
    spread: float = 1

    @classmethod
    def fitted(cls, shape: Shape, labels: np.ndarray) -> "Transform":
        unit = float(np.quantile(np.abs(labels[labels != 0]), 0.05) / 2)
        bent = reined_in(cls(shape=shape, unit=unit).scores(labels))
        return cls(shape=shape, unit=unit, centre=float(bent.mean()), spread=float(bent.std()))

    def scores(self, labels: np.ndarray) -> np.ndarray:
        bent = np.asarray(labels, np.float64)
        if self.shape == "root":
            bent = np.sign(bent) * np.sqrt(np.abs(bent))
        elif self.shape == "log":
            bent = np.arcsinh(bent / self.unit)
        return np.asarray((bent - self.centre) / self.spread)

    def labels(self, scores: Array) -> Array:
        """For arrays or tensors, in their own precision."""
        bent = scores * self.spread + self.centre
        if self.shape == "root":
            return bent * abs(bent)
        if self.shape == "log":
            growth = library(bent).exp(bent.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT))
            return self.unit / 2 * (growth - 1 / growth)
        return bent


# Regression: a label is a number, and a prediction is its score on the transformed scale.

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
