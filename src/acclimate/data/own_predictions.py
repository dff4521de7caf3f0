"""What the user's own model predicts for the target: the model to beat."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.items import Items
from acclimate.data.joining import joined
from acclimate.data.labels import class_names
from acclimate.data.reading_options import Reading
from acclimate.data.sheets import matched, read_sheet, same_class
from acclimate.errors import AcclimateError
from acclimate.runtime.progress import warn

CLASSES_LISTED = 50


@dataclass(frozen=True)
class OwnPredictions:
    name: str
    ids: pd.Index
    labels: np.ndarray
    """Positions among the classes."""
    probabilities: np.ndarray | None
    """(N, classes), if the user gave any."""

    def fingerprint(self) -> str:
        rows = pd.DataFrame(self.probabilities, self.ids).assign(label=self.labels)
        hashes = np.sort(pd.util.hash_pandas_object(rows).to_numpy())
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]

    def of(self, target: Items) -> "OwnPredictions":
        """In the order of `target`. A model that skipped the hard items would compare unfairly."""
        wanted = pd.Index(target.ids).astype(str)
        places = self.ids.get_indexer(wanted)
        if len(missing := wanted[places < 0]):
            advice = (
                "Its ids must be those of predictions.csv, such as these."
                if target.ids.dtype == object
                else "Ids are row numbers from 0, unless --id-column names your own."
            )
            raise AcclimateError(
                f"{self.name} has no label for {len(missing):,} of the {len(wanted):,} items of "
                f"{target.name}: {tables.listing(missing, 3)}. {advice}"
            )
        probabilities = None if self.probabilities is None else self.probabilities[places]
        return replace(self, ids=wanted, labels=self.labels[places], probabilities=probabilities)


def _frame(given: Any, target: Items, reading: Reading) -> tuple[pd.DataFrame, str]:
    if isinstance(given, str | os.PathLike):
        if not os.path.isfile(given):
            raise AcclimateError(f"{given} does not exist.")
        return tables.read_table(Path(given), reading), os.fspath(given)
    name = "baseline_predictions"
    if isinstance(given, pd.DataFrame):
        return given, name
    index = pd.RangeIndex(len(target)) if target.margins.index is None else target.margins.index
    ids = pd.Index(target.ids, name=getattr(target.margins.ids, "name", None))
    given = joined(given, [index, ids], reading, target.name)
    labels = class_names(given, len(target), f"the target, for {name},")
    return pd.DataFrame({"id": target.ids, "label": labels}), name


def _class_numbers(typed: pd.Series, classes: Sequence[str], name: str) -> np.ndarray:
    known, numbers = list(classes), {}
    for label in typed.unique():
        found = same_class(label, known) or same_class(re.sub(r"\.0+$", "", label), known)
        if found is None:
            raise AcclimateError(
                f"{label!r} in {name} is not a class of the source, which has "
                f"{tables.listing(classes, CLASSES_LISTED)}. Put class names under 'label', and "
                "any probabilities in columns named p_CLASS."
            )
        numbers[label] = known.index(found)
    return typed.map(numbers).to_numpy(np.int64)


def _probabilities(frame: pd.DataFrame, classes: Sequence[str], name: str) -> np.ndarray | None:
    """From the columns p_CLASS, of which one may be left out."""
    columns = {label: tables.find_column(frame, f"p_{label}") for label in classes}
    absent = [place for place, label in enumerate(classes) if columns[label] is None]
    if len(absent) == len(classes):
        return None
    if len(absent) > 1:
        wanted = tables.listing(f"p_{classes[place]}" for place in absent)
        raise AcclimateError(f"{name} has probabilities for some classes, but lacks {wanted}.")
    values = np.zeros((len(frame), len(classes)))
    for place, column in enumerate(columns.values()):
        if column is not None:
            cells = frame[column].astype("string").str.replace(",", ".")
            values[:, place] = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=-1)
            if len(bad := np.flatnonzero((values[:, place] < 0) | (values[:, place] > 1))):
                raise AcclimateError(
                    f"Column {column!r} of {name} must hold probabilities from 0 to 1, but has "
                    f"{frame[column].iloc[bad[0]]!r}."
                )
    values[:, absent] = (1 - values.sum(1, keepdims=True)).clip(0)
    return values.astype(np.float32)


def read_own_predictions(
    given: Any, target: Items | None, classes: Sequence[str], reading: Reading
) -> OwnPredictions:
    """`given` is a table of ids and labels, or labels in the order of `target`."""
    if target is None:
        raise AcclimateError("--baseline-predictions are for the items of a TARGET. Give one.")
    frame, name = _frame(given, target, reading)
    ids = list(map(str, target.ids))
    rows = matched(read_sheet(frame, reading.id_column, name), ids).rows.reset_index(drop=True)
    rows = rows[rows["label"] != ""]
    is_wanted = rows["id"].isin(ids)
    if is_wanted.any() and len(strays := rows["id"][~is_wanted]):
        warn(f"Ignoring ids in {name} that {target.name} lacks: {tables.listing(strays, 3)}.")
    rows = rows[is_wanted]
    rows = rows.assign(label=_class_numbers(rows["label"], classes, name)).drop_duplicates()
    if len(repeated := rows["id"][rows["id"].duplicated()]):
        raise AcclimateError(f"{name} gives different labels to {tables.listing(repeated, 3)}.")
    probabilities = _probabilities(frame.iloc[rows.index], classes, name)
    return OwnPredictions(name, pd.Index(rows["id"]), rows["label"].to_numpy(), probabilities)
