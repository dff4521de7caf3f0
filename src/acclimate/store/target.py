"""A finished run's target: reading its items again, and what the run's models said about them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from acclimate.data.inputs import Input
from acclimate.data.items import Items, RowMetadata
from acclimate.data.label_files import OTHER
from acclimate.data.options import Reading
from acclimate.data.tables import from_text_cell, read_predictions
from acclimate.data.user_predictions import UserPredictions, read_user_predictions
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, atomic_path, check_version
from acclimate.modalities.reading import read
from acclimate.models.priors import balance
from acclimate.models.tasks import thresholds
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.evaluation import user_table
from acclimate.models.tasks.metrics import Decision, usual_positive
from acclimate.store.model_files import load_task
from acclimate.store.run import Run, reporting_damage
from acclimate.store.summary import Role, Summary

FILE = "target.arrow"
"""Holds a target that was given in memory, for the labelling page to show."""
MOST_CELLS = 50_000_000
Shares = np.ndarray | None


def write_arrow(path: Path, table: pa.Table) -> None:
    with atomic_path(path) as scratch:
        feather.write_feather(table, str(scratch))


def read_arrow(path: Path, key: bytes) -> tuple[pa.Table, Any]:
    """Return a run's Arrow file, which may be damaged, and the JSON in its metadata under `key`."""
    with reporting_damage(path):
        table = feather.read_table(str(path), memory_map=False)
        table.validate(full=True)
        return table, json.loads(table.schema.metadata[key])


def _column(cells: pd.Series) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, UnicodeError, OverflowError):  # Cells of several types.
        return pa.array(cells.map(lambda cell: ascii(cell).strip("'"), na_action="ignore"))


def save_target(run: Run, items: Items) -> None:
    """Keep a table, texts or a list of files. Anything larger is kept only as features."""
    content, aside = items.content, items.metadata.aside
    if isinstance(content, pd.DataFrame):
        form, frame = "table", content
    elif isinstance(content, list):
        form, frame = "files", pd.DataFrame({"path": [str(path.resolve()) for path in content]})
    elif content.ndim == 1 and isinstance(content[0], str):
        form, frame = "texts", pd.DataFrame({"text": content})
    else:
        return
    if frame.size > MOST_CELLS:
        return
    parts = [pd.DataFrame({"id": items.ids}), frame, *([] if aside is None else [aside])]
    names = [str(name) for part in parts for name in part]
    columns = [_column(cells) for part in parts for _, cells in part.items()]
    notes = {"version": FORMAT_VERSION, "kind": items.kind, "form": form, "width": frame.shape[1]}
    write_arrow(run / FILE, pa.table(columns, names, metadata={"acclimate": json.dumps(notes)}))


def _load_target(run: Run) -> Items:
    if not (path := run / FILE).exists():
        raise AcclimateError("The target was given in memory, and the run has no copy of it.")
    table, notes = read_arrow(path, b"acclimate")
    check_version(notes["version"], path)
    ids, end = table.column(0).to_numpy(), 1 + notes["width"]
    frame = table.select(range(1, end)).to_pandas()
    aside = table.select(range(end, table.num_columns)).to_pandas()
    content: pd.DataFrame | np.ndarray | list[Path] = frame
    if notes["form"] == "files":
        content = list(map(Path, frame["path"]))
    elif notes["form"] == "texts":
        content = frame["text"].to_numpy(object)
    metadata = RowMetadata(aside=aside if aside.shape[1] else None)
    return Items("the run's target", ids, content, kind=notes["kind"], metadata=metadata)


def read_like(run: Run, given: Input, labelled: bool = False, is_source: bool = False) -> Items:
    """Read another input in the way that the run read its own."""
    record = run.record()
    reading, kind = Reading.of_run(record), record["kind"]
    return read(given, labelled=labelled, reading=reading, like=kind, is_source=is_source)


def read_target(run: Run) -> Items:
    """Read the run's target again, and refuse it if it has changed."""
    record = run.record()
    if not record["target"]:
        return _load_target(run)
    items = read_like(run, record["target"])
    if items.fingerprint(saved := record["data"]["target"]) != saved:
        raise AcclimateError(f"{record['target']} has changed since the run was made.")
    return items


def with_ids(items: Items, ids: np.ndarray) -> Items:
    """Return the items that have those ids of predictions.csv, in that order."""
    place_of = {str(name): place for place, name in enumerate(items.ids)}
    if missing := [name for name in ids if name not in place_of]:
        raise AcclimateError(f"{items.name} no longer has the item {missing[0]!r}.")
    return items.select(np.array([place_of[name] for name in ids], np.int64))


@dataclass(frozen=True)
class Predicted:
    """A classifier's answers for its run's target, and how likely each is to be right."""

    classes: tuple[str, ...]
    chosen: np.ndarray
    """Positions among the classes."""
    confidence: np.ndarray
    probabilities: np.ndarray | None
    """(N, classes). A file gives them only with two classes, or a metric other than accuracy."""
    shares: Shares = None
    """The usual class shares, if the model may have been trained with class weights."""

    @classmethod
    def of(cls, classes: tuple[str, ...], each: np.ndarray, rule: Decision, shares: Shares) -> Self:
        """Choose labels by `rule` from `each` class's probability."""
        return cls(classes, rule.choose(each), rule.confidence(each), each, shares)

    @classmethod
    def of_run(cls, run: Run, classes: tuple[str, ...], role: Role, shares: Shares) -> Self:
        """Read a model's file of predictions, whose numbers have six digits."""
        path, columns = run / f"{role}_predictions.csv", [f"p_{name}" for name in classes]
        with reporting_damage(path):
            table = pd.read_csv(
                path, usecols=lambda name: name != "id", dtype={"label": str}, na_filter=False
            )
            codes, names = table["label"].factorize()
            chosen = np.array([classes.index(from_text_cell(name)) for name in names], int)[codes]
            confidence, probabilities = table["confidence"].to_numpy(float), None
        if set(columns) <= set(table.columns):
            probabilities = table[columns].to_numpy(float)
        elif len(classes) == 2:
            is_chosen = chosen[:, None] == np.arange(2)
            probabilities = np.where(is_chosen, confidence[:, None], 1 - confidence[:, None])
        return cls(classes, chosen, confidence, probabilities, shares)

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(np.array(self.classes, object)[self.chosen])

    @property
    def priority(self) -> np.ndarray:
        """The confidence by which items are accepted. An item of no known class never is."""
        return np.where(self.labels == OTHER, thresholds.NEVER, self.confidence)

    def error_chances(self, accuracy: float | None) -> np.ndarray:
        """Return each item's chance of a wrong label, scaled to fit `accuracy` if that is given."""
        confidence = self.confidence
        if self.shares is not None and self.probabilities is not None:
            balanced = balance(self.probabilities, self.shares, 1, iterations=100)
            confidence = balanced[np.arange(len(balanced)), self.chosen]
        return thresholds.error_chances(confidence, accuracy)

    def chances_of(self, positive: int, accuracy: float | None) -> np.ndarray:
        """Return each item's chance of being of that class. Errors are shared among the others."""
        assert self.probabilities is not None
        wrong = self.error_chances(accuracy)
        others = self.probabilities.clip(1e-9)
        others[np.arange(len(others)), self.chosen] = 0
        share = others[:, positive] / others.sum(1)
        return np.where(self.chosen == positive, 1 - wrong, wrong * share)


def usual_shares(summary: Summary, role: Role) -> np.ndarray | None:
    """Return the source's class shares for the user's estimator, which may weight its classes.

    acclimate's own models are calibrated, and need none.
    """
    is_theirs = summary.own_estimator and role == "baseline"
    return np.array(summary.source_shares) if is_theirs else None


def best_known_accuracy(summary: Summary, role: Role) -> float:
    """Return a model's accuracy by the audit if there is one, or else its estimate."""
    if audit := summary.measured:
        if role in audit.accuracies:
            return audit.accuracies[role].accuracy
        if role == summary.delivered:
            return audit.accuracy
    return summary.estimates[role].accuracy


def positive_class(summary: Summary) -> int | None:
    """Return the class that the user named, or else the usual one of two."""
    if summary.decision.positive is not None:
        return summary.classes.index(summary.decision.positive)
    known = [name for name in summary.classes if name != OTHER]
    if (usual := usual_positive(known, np.array(summary.source_shares))) is None:
        return None
    return summary.classes.index(known[usual])


# Whole files of predictions.
#
# For the run's own target, baseline_predictions.csv always has the baseline's answers. For other
# items the run's "baseline" model gives them, unless it runs elsewhere and the user must.


def stored_predictions(run: Run, role: Role) -> pd.DataFrame:
    """Return a model's rows for the run's target. The baseline stands in for a missing one."""
    summary = run.summary()
    role = role if role in summary.models else "baseline"
    table = read_predictions(run / f"{role}_predictions.csv")
    # The user's predictions of a number have no intervals, which leaves those cells blank.
    numbers = [] if summary.classes else ["label", "low", "high"]
    return table.assign(**{name: table[name].replace("", np.nan).astype(float) for name in numbers})


@dataclass(frozen=True)
class GivenPredictions:
    """The predictions of a model that runs elsewhere, as rows of predictions.csv."""

    table: pd.DataFrame
    has_probabilities: bool

    @classmethod
    def of(cls, given: UserPredictions, task: Task) -> Self:
        table = user_table(task, given.ids.to_numpy(), given.labels, given.probabilities)
        return cls(table, given.probabilities is not None)

    @classmethod
    def of_run(cls, run: Run) -> Self | None:
        """Return those for the run's own target, if they are its baseline."""
        user = run.summary().own_model
        return cls(stored_predictions(run, "baseline"), user.has_probabilities) if user else None

    @classmethod
    def read(cls, run: Run, given: Any, items: Items) -> Self:
        """Read what --baseline-predictions gives for new `items` of a finished run."""
        if (summary := run.summary()).holds_users_model:
            held = "network" if summary.own_network else "estimator"
            raise AcclimateError(
                f"{run.folder} holds your {held}, so it needs no --baseline-predictions."
            )
        task, reading = load_task(run.model_folder("delivered")), Reading.of_run(run.record())
        return cls.of(read_user_predictions(given, items, task.classes, reading).of(items), task)

    def rows(self, ids: np.ndarray) -> pd.DataFrame:
        return self.table.set_index("id").loc[ids.astype(str)].reset_index()
