"""The figures that users get from labels: the results of `evaluate`, and `check`'s summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from acclimate.console import say, warn
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.models.heads import padded
from acclimate.models.tasks import metrics, regression
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import Decision, score
from acclimate.models.tasks.regression import as_regression

CURVE_POINTS = 100
CALIBRATION_BINS, RARE_CLASS_BINS = 10, 8
LARGEST_CONFUSION = 1000
"""With more classes the confusion matrix is left out."""
BANDS = 5
"""The items of a regression are also scored in this many groups, by the size of the prediction."""
SCATTER_POINTS = 500

Figures = dict[str, Any]


def evaluate(
    task: Task,
    predictions: np.ndarray,
    items: Items,
    metric: str | None = None,
    positive: object = None,
    by: tuple[str, Mapping[str, np.ndarray]] | None = None,
) -> Figures:
    """Return what `evaluate --json` prints for labelled `items`.

    `metric` and `positive` change what is scored, but not how the model chooses its labels. `by`
    is a column's name, and a mask of the items for each of its values.
    """
    if isinstance(task, Classification):
        asked, truth = _asked(task, metric, positive), _true_classes(task, items)
        found = _evaluate_classes(task, asked, predictions, truth)
    else:
        truth = task.encode(items)
        found = evaluate_numbers(task.aimed(metric, positive, truth), predictions, truth)
    if by is None:
        return found
    groups = []
    for value, mask in by[1].items():
        if task.classes:
            scores = _class_subgroup(task, predictions[mask], truth[mask], found.get("positive"))
        else:
            scores = _number_subgroup(task, predictions[mask], truth[mask])
        groups.append({"value": value, "count": int(mask.sum())} | scores)
    return found | {"by": {"column": by[0], "groups": groups}}


def describe_labels(task: Task, labels: np.ndarray) -> Figures:
    """Return what `check` says of the source's labels."""
    if not task.classes:
        return {"classes": {}, "labels": quartiles(labels)}
    counts = np.bincount(labels, minlength=task.outputs).tolist()
    return {"classes": dict(zip(task.classes, counts, strict=True))}


def user_table(
    task: Task, ids: np.ndarray, labels: np.ndarray, probabilities: np.ndarray | None
) -> pd.DataFrame:
    """Return the predictions of the user's external model, in the columns of `Task.table`."""
    if not task.classes:
        return pd.DataFrame({"id": ids, "label": labels, "low": np.nan, "high": np.nan})
    if probabilities is None:
        probabilities = np.eye(task.outputs, dtype=np.float32)[labels]
    return task.table(ids, padded(probabilities, task.outputs), None).assign(
        label=np.array(task.classes, object)[labels],
        confidence=probabilities[np.arange(len(labels)), labels],
    )


def score_table(task: Task, table: pd.DataFrame, labels: np.ndarray) -> float | None:
    """Return the task's metric for any model's `Task.table`, or None if it is undefined."""
    chosen = task.encode(table["label"].to_numpy(object))
    if not isinstance(task, Classification):
        return regression.scores(chosen, labels)[task.metric]
    each = table.reindex(columns=[f"p_{name}" for name in task.classes], fill_value=0)
    return score(task.metric, task.decision.positive, each.to_numpy(float), chosen, labels)


# Classes.


def _asked(task: Classification, metric: str | None, positive: object) -> Decision:
    usual = task.decision.positive
    chosen = usual if positive is None else metrics.checked_positive(positive, task.classes)
    return Decision(metric=metrics.checked_metric(metric or task.metric), positive=chosen)


def _true_classes(task: Task, items: Items) -> np.ndarray:
    """Return the items' classes, and tell the user of any that the model does not know."""
    truth = task.encode(items)
    if unknown := sorted(set(items.known_labels[truth < 0])):
        message = f"Classes of {items.name} that the model does not know: {listing(unknown)}."
        if OTHER in task.classes:
            say(f"{message} For their {(truth < 0).sum()} items, {OTHER} is the right answer.")
            return np.where(truth < 0, task.classes.index(OTHER), truth)
        if (truth < 0).all():
            raise AcclimateError(f"{message} It knows {listing(task.classes, 10)}.")
        warn(f"{message} Their {(truth < 0).sum()} items count as mistakes.")
    return truth


def _always_guessing(classes: Sequence[str], truth: np.ndarray) -> Figures:
    counts = np.bincount(truth[truth >= 0], minlength=len(classes))
    share = float(counts.max() / len(truth))
    return {"commonest_class": classes[int(counts.argmax())], "commonest_accuracy": share}


def _binned(bins: np.ndarray, **columns: np.ndarray) -> list[Any]:
    """Return the mean of each column and the count, for each bin that has items."""
    groups = pd.DataFrame(columns, dtype=float).groupby(bins)
    return groups.mean().assign(count=groups.size()).to_dict("records")


def _curves(chances: np.ndarray, members: np.ndarray) -> Figures:
    """Return the precision-recall curve and the calibration of one class."""
    hits, misses = np.cumsum(metrics.by_score(chances, members, np.ones((1, 1))), 2)[:, 0]
    curve = {"threshold": np.unique(chances)[::-1], "recall": hits / hits[-1]}
    points = pd.DataFrame(curve | {"precision": hits / (hits + misses)})
    places = np.unique(np.searchsorted(hits, np.linspace(1, hits[-1], CURVE_POINTS)))
    # Bins of equal width would leave a rare class one full bin and many empty ones.
    ordered = np.sort(chances)
    mass = np.sqrt(ordered + 1e-4).cumsum()
    cuts = mass[-1] * np.arange(1, RARE_CLASS_BINS) / RARE_CLASS_BINS
    edges = ordered[np.searchsorted(mass, cuts)]
    return {
        "share": float(members.mean()),
        "precision_recall": points.iloc[places].to_dict("records"),
        "calibration": _binned(np.searchsorted(edges, chances), probability=chances, share=members),
    }


def findings(
    aim: Decision, chances: np.ndarray, truth: np.ndarray, classes: Sequence[str], rule: Decision
) -> Figures:
    """Return how well the labels of `rule` find the positive class of `aim`.

    Without a positive class, the scores are means over the classes.
    """
    scored = aim.positive, chances, rule.choose(chances), truth
    found: Figures = {
        "metric": aim.metric,
        "score": score(aim.metric, *scored),
        "positive": None if aim.positive is None else classes[aim.positive],
        "threshold": rule.threshold if rule.positive == aim.positive else None,
    }
    for name in ("precision", "recall", "f1", *metrics.RANKING):
        found[name.replace("-", "_")] = score(name, *scored)
    if aim.positive is not None and (members := truth == aim.positive).any():
        found["curves"] = _curves(chances[:, aim.positive], members)
    return found


def _evaluate_classes(
    task: Classification, asked: Decision, probabilities: np.ndarray, truth: np.ndarray
) -> Figures:
    """Return a classifier's figures. `confusion[i][j]` counts class i predicted as class j."""
    from sklearn.metrics import confusion_matrix  # Slow to import, and predict does without it.

    classes, rule = task.classes, task.decision
    predicted, confidence = rule.choose(probabilities), rule.confidence(probabilities)
    right = predicted == truth
    by_class = pd.Series(right).groupby(truth).mean().drop(-1, errors="ignore")
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    calibration = _binned(bins, confidence=confidence, accuracy=right)
    gaps = sum(abs(one["confidence"] - one["accuracy"]) * one["count"] for one in calibration)
    found = {
        "accuracy": float(right.mean()),
        "count": len(truth),
        **_always_guessing(classes, truth),
        "balanced_accuracy": float(by_class.mean()),
        "per_class_accuracy": {classes[n]: float(by_class[n]) for n in by_class.index},
        "classes": list(classes),
        "confusion": [],
        "calibration_error": gaps / len(truth),
        "calibration": calibration,
    }
    if len(classes) <= LARGEST_CONFUSION:
        found["confusion"] = confusion_matrix(truth, predicted, labels=range(len(classes))).tolist()
    if asked.positive is None:
        counts = np.bincount(truth[truth >= 0], minlength=len(classes))
        asked = Decision(metric=asked.metric, positive=metrics.usual_positive(classes, counts))
    if asked != Decision():  # Ranking many classes one by one takes a while, so only on request.
        found |= findings(asked, probabilities, truth, classes, rule)
    if OTHER in classes:
        known = truth != classes.index(OTHER)
        scored = classes.index(OTHER), probabilities, predicted, truth
        found["unknown_share"] = float(np.mean(~known))
        found["unknown_recall"] = score("recall", *scored)
        found["novelty_auroc"] = score("auc", *scored)
        found["known_accuracy"] = float(right[known].mean()) if known.any() else None
    return found


def _class_subgroup(
    task: Task, probabilities: np.ndarray, truth: np.ndarray, positive: str | None
) -> Figures:
    from scipy.stats import binomtest  # Slow to import.

    chosen = task.labels(probabilities)
    right = binomtest(int(np.sum(chosen == truth)), len(truth))
    found = {"accuracy": right.statistic, "interval": list(map(float, right.proportion_ci()))}
    found |= _always_guessing(task.classes, truth)
    if positive:
        scored = task.classes.index(positive), probabilities, chosen, truth
        found |= {name: score(name, *scored) for name in ("recall", "precision", "auc")}
    return found


# Numbers.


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


def evaluate_numbers(task: Task, predictions: np.ndarray, truth: np.ndarray) -> Figures:
    """Return the errors and the intervals' coverage, overall and by the size of the prediction."""
    rows = pd.DataFrame(task.exported(predictions.astype(np.float64))).assign(truth=truth)
    found, whole = regression.scores(rows["label"].to_numpy(), truth), _band(rows)
    bands = np.ceil(BANDS * rows["label"].rank(pct=True))
    return {
        "task": task.name,
        "metric": task.metric,
        "score": found[task.metric],
        **found,
        "median_mae": float(np.abs(truth - np.median(truth)).mean()),
        "level": as_regression(task).level,
        **{key: whole[key] for key in ("count", "bias", "coverage", "width")},
        "bands": [_band(part) for _, part in rows.groupby(bands)],
        "sample": rows.sample(min(SCATTER_POINTS, len(rows)), random_state=0).to_dict("list"),
    }


def _number_subgroup(task: Task, predictions: np.ndarray, truth: np.ndarray) -> Figures:
    found = evaluate_numbers(task, predictions, truth)
    kept = {key: found[key] for key in ("mae", "median_mae", "bias", "coverage")}
    return kept | {"interval": list(regression.error_interval(task.losses(predictions, truth)))}
