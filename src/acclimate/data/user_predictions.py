"""Reading --baseline-predictions: what a model that runs elsewhere predicts for the target.

Whatever form they come in, they become a label file with optional columns p_CLASS, whose ids are
matched to the target's as those of any label file are.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.items import Items
from acclimate.data.label_files import OTHER, matched, read_label_file, same_class
from acclimate.data.labels import class_name, class_names, joined_by_index
from acclimate.data.numbers import read_numbers
from acclimate.data.options import Reading
from acclimate.data.tables import ALL_LISTED, listing, read_table
from acclimate.errors import AcclimateError


@dataclass(frozen=True)
class UserPredictions:
    """A prediction for each of `ids`."""

    name: str
    ids: pd.Index
    labels: np.ndarray
    """Positions among the classes, or numbers if there are none."""
    probabilities: np.ndarray | None
    """(N, classes), if the user gave any."""

    def fingerprint(self) -> str:
        """Return a hash that does not depend on the order of the rows."""
        rows = pd.DataFrame(self.probabilities, self.ids).assign(label=self.labels)
        hashes = np.sort(pd.util.hash_pandas_object(rows).to_numpy())
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]

    def of(self, target: Items) -> "UserPredictions":
        """Return the prediction for each item of `target`.

        All are required, since a model that skipped the hard items would look better than it is.
        """
        wanted = pd.Index(target.ids).astype(str)
        places = self.ids.get_indexer(wanted)
        if len(missing := wanted[places < 0]):
            advice = "Ids are row numbers from 0, unless --id-column names your own."
            if target.ids.dtype == object:
                advice = "Write the ids as they are shown here, and as in predictions.csv."
            raise AcclimateError(
                f"{self.name} has no label for {len(missing):,} of the {len(wanted):,} items of "
                f"{target.name}: {listing(missing, 3)}. {advice}"
            )
        probabilities = None if self.probabilities is None else self.probabilities[places]
        return replace(self, ids=wanted, labels=self.labels[places], probabilities=probabilities)


def read_user_predictions(
    given: Any, target: Items | None, classes: Sequence[str], reading: Reading
) -> UserPredictions:
    """Read a table of ids and labels, or the result of `predict` or `predict_proba`."""
    if target is None:
        raise AcclimateError("--baseline-predictions are for target items, so give a TARGET too.")
    name = "baseline_predictions"
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        given = read_table(Path(name), reading)
    elif not isinstance(given, pd.DataFrame):
        given = _as_table(given, target, classes, reading, name)
    ids = list(map(str, target.ids))
    file = matched(read_label_file(given, reading.id_column, name), ids)
    is_wanted = file.filled["id"].isin(ids)
    if is_wanted.any() and len(strays := file.filled["id"][~is_wanted]):
        warn(f"Ignoring ids in {name} that are not in {target.name}: {listing(strays, 3)}.")
    rows = file.filled[is_wanted]
    labels = _encoded(rows["label"].map(reading.renamed), classes, name)
    file.by_id(labels)  # Refuses an id that has two different labels.
    rows = rows.assign(label=labels).drop_duplicates()
    probabilities = _probabilities(given.iloc[rows.index], classes, reading, name)
    return UserPredictions(name, pd.Index(rows["id"]), rows["label"].to_numpy(), probabilities)


def _as_table(
    given: Any, target: Items, classes: Sequence[str], reading: Reading, name: str
) -> pd.DataFrame:
    """Put labels or probabilities, which have an index or the target's order, beside its ids."""
    index = pd.RangeIndex(len(target)) if target.metadata.index is None else target.metadata.index
    ids = pd.Index(target.ids, name=getattr(target.metadata.ids, "name", None))
    given = joined_by_index(given, [index, ids], reading, target.name)
    array, classes = np.asarray(given), [one for one in classes if one != OTHER]
    are_floats = bool(classes) and array.dtype.kind == "f"
    is_one_of_two = are_floats and array.ndim == 1 and len(classes) == 2
    if is_one_of_two and set(map(class_name, array)) - set(classes):
        array = np.column_stack([1 - array, array])  # They are the second class's probabilities.
    if not (are_floats and array.ndim == 2 and array.shape[1] > 1):
        labels = class_names(given, len(target), f"the target, for {name},")
        return pd.DataFrame({"id": target.ids, "label": labels})
    # The columns of `predict_proba` are in the sorted order of the classes.
    numbers = pd.to_numeric(pd.Series(classes), errors="coerce")
    order = np.array(classes, object)[np.argsort(classes if numbers.hasnans else numbers)]
    if array.shape != (len(target), len(order)) or not np.allclose(array.sum(1), 1, atol=0.01):
        raise AcclimateError(
            f"{name} must have a column for each of {listing(order, ALL_LISTED)}, and "
            f"{len(target):,} rows that add up to 1, as predict_proba gives. Its shape is "
            f"{array.shape}."
        )
    frame = pd.DataFrame(array, columns="p_" + order)
    return frame.assign(id=target.ids, label=order[array.argmax(1)])


def _encoded(typed: pd.Series, classes: Sequence[str], name: str) -> pd.Series:
    """Return each label's position among the classes, or its number if there are none."""
    if not classes:
        numbers = read_numbers(typed).values
        if len(bad := typed[~np.isfinite(numbers)]):
            raise AcclimateError(f"{bad.iloc[0]!r} in {name} is not a number.")
        return pd.Series(numbers, typed.index)
    known, positions = list(classes), {}
    for label in typed.unique():
        found = same_class(label, known) or same_class(re.sub(r"\.0+$", "", label), known)
        if found is None:
            raise AcclimateError(
                f"{label!r} in {name} is not a class of the source, which has "
                f"{listing(classes, ALL_LISTED)}. Put class names under 'label', and any "
                "probabilities in columns named p_CLASS."
            )
        positions[label] = known.index(found)
    return typed.map(positions).astype(np.int64)


def _probabilities(
    frame: pd.DataFrame, classes: Sequence[str], reading: Reading, name: str
) -> np.ndarray | None:
    """Read the columns p_CLASS, of which one may be left out. Those that are renamed add up."""
    found: dict[str, np.ndarray] = {}
    for column, cells in frame.filter(regex="^[pP]_").items():
        if label := same_class(reading.renamed(class_name(column[2:])), list(classes)):
            values = read_numbers(cells).values
            if bad := cells[~((values >= 0) & (values <= 1))].tolist():
                raise AcclimateError(
                    f"Column {column!r} of {name} must hold probabilities from 0 to 1, but has "
                    f"{bad[0]!r}."
                )
            found[label] = (found.get(label, 0) + values).clip(max=1)
    if not found:
        return None
    if len(absent := [f"p_{label}" for label in classes if label not in found]) > 1:
        raise AcclimateError(
            f"{name} has probabilities for some classes, but lacks {listing(absent)}."
        )
    rest = (1 - np.sum(list(found.values()), 0)).clip(0)
    return np.column_stack([found.get(label, rest) for label in classes]).astype(np.float32)
