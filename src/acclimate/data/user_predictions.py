"""What the user's own model predicts for the target: the model to beat."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data import tables
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER, matched, read_sheet, same_class
from acclimate.data.labels import class_name, class_names, joined
from acclimate.data.numbers import read_numbers
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError

CLASSES_LISTED = 50


@dataclass(frozen=True)
class OwnPredictions:
    name: str
    ids: pd.Index
    labels: np.ndarray
    """Positions among the classes, or numbers if there are none."""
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


def _from_probabilities(given: np.ndarray, classes: Sequence[str], name: str) -> pd.DataFrame:
    """The columns of `predict_proba` are in the sorted order of the classes."""
    classes = [one for one in classes if one != OTHER]
    numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
    order = np.array(classes, object)[
        np.argsort(classes if numbers.hasnans else numbers.to_numpy())
    ]
    if given.ndim == 1:
        given = np.column_stack([1 - given, given])
    if given.shape[1] != len(classes) or not np.allclose(given.sum(1), 1, atol=0.01):
        raise AcclimateError(
            f"{name} must have a column for each of {tables.listing(order, CLASSES_LISTED)}, and "
            f"rows that add up to 1, as predict_proba gives. Its shape is {given.shape}."
        )
    frame = pd.DataFrame(given, columns=[f"p_{one}" for one in order])
    return frame.assign(label=order[given.argmax(1)])


def _are_probabilities(given: Any, classes: Sequence[str]) -> bool:
    """Of all the classes, or of the second of two."""
    if isinstance(given, Mapping) or not classes or (array := np.asarray(given)).dtype.kind != "f":
        return False
    is_pair = len(set(classes) - {OTHER}) == 2 and set(map(class_name, array.flat)) - set(classes)
    return (array.ndim == 2 and array.shape[1] > 1) or (array.ndim == 1 and bool(is_pair))


def _frame(
    given: Any, target: Items, classes: Sequence[str], reading: Reading
) -> tuple[pd.DataFrame, str]:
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
    if _are_probabilities(given, classes):
        if len(given) != len(target):
            raise AcclimateError(f"{name} has {len(given):,} rows, for {len(target):,} items.")
        return _from_probabilities(np.asarray(given), classes, name).assign(id=target.ids), name
    labels = class_names(given, len(target), f"the target, for {name},")
    return pd.DataFrame({"id": target.ids, "label": labels}), name


def _encoded(typed: pd.Series, classes: Sequence[str], name: str) -> np.ndarray:
    if not classes:
        read = read_numbers(typed)
        if len(bad := typed[~np.isfinite(read.values)]):
            raise AcclimateError(f"{bad.iloc[0]!r} in {name} is not a number.")
        return read.values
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


def _renamed(frame: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Apply --rename-label to the columns p_CLASS. Classes that it joins add up."""
    names = {f"p_{old}": f"p_{new}" for old, new in (reading.rename_label or {}).items()}
    frame = frame.rename(columns=names)
    for name in frame.columns[frame.columns.duplicated()].intersection(list(names.values())):
        total = frame[name].apply(pd.to_numeric, errors="coerce").sum(axis=1, skipna=False)
        frame = frame.drop(columns=name).assign(**{name: total.clip(upper=1)})
    return frame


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
    """`given` is a table of ids and labels, or labels or probabilities in the order of `target`."""
    if target is None:
        raise AcclimateError("--baseline-predictions are for the items of a TARGET. Give one.")
    frame, name = _frame(given, target, classes, reading)
    ids = list(map(str, target.ids))
    rows = matched(read_sheet(frame, reading.id_column, name), ids).rows.reset_index(drop=True)
    rows = rows[rows["label"] != ""]
    is_wanted = rows["id"].isin(ids)
    if is_wanted.any() and len(strays := rows["id"][~is_wanted]):
        warn(f"Ignoring ids in {name} that {target.name} lacks: {tables.listing(strays, 3)}.")
    rows = rows[is_wanted]
    labels = _encoded(rows["label"].map(reading.renamed), classes, name)
    rows = rows.assign(label=labels).drop_duplicates()
    if len(repeated := rows["id"][rows["id"].duplicated()]):
        raise AcclimateError(f"{name} gives different labels to {tables.listing(repeated, 3)}.")
    probabilities = _probabilities(_renamed(frame.iloc[rows.index], reading), classes, name)
    return OwnPredictions(name, pd.Index(rows["id"]), rows["label"].to_numpy(), probabilities)
