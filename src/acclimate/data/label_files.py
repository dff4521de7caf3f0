"""Reading label files: tables of `id,label`, in which a person has labelled some items."""

import difflib
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data import tables
from acclimate.data.items import Items
from acclimate.data.labels import check_names, class_name, one_each
from acclimate.data.numbers import is_text
from acclimate.data.options import Reading, column_key
from acclimate.errors import AcclimateError
from acclimate.files import read_json
from acclimate.settings import suggestion

OTHER = "(other)"
"""The label for an item that belongs to none of the classes."""
CANNOT_TELL = "(cannot tell)"
"""The answer for an item that a person cannot label. Nothing is trained on it."""
TARGET_COLUMN, TIME_COLUMN = "target", "labelled_at"
"""The labelling page adds these: the marks of its data and run, and when each label was given."""
_NEW = re.compile(r"new:\s*(\S.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class LabelFile:
    """A label file as it was typed."""

    name: str
    rows: pd.DataFrame
    """Columns id and label as typed; the label is empty where there is none yet."""
    targets: frozenset[str]
    """The marks of the data and the run that it says it was drawn from."""
    times: Mapping[str, datetime] = field(default_factory=dict)
    """When the labels were given, by id, as far as the file shows."""

    @property
    def answered(self) -> pd.DataFrame:
        """The rows that have a label or `CANNOT_TELL`."""
        return self.rows[self.rows["label"] != ""]

    @property
    def filled(self) -> pd.DataFrame:
        """The rows that have a label."""
        return self.answered[self.answered["label"].str.casefold() != CANNOT_TELL]

    def check_filled(self) -> None:
        if self.answered.empty:
            raise AcclimateError(f"{self.name} has no labels. Fill in its label column.")

    def check_ids(self, ids: Iterable[str], owner: str, remedy: str = "") -> None:
        """Refuse labels for items that are not among `ids`, which are those of `owner`."""
        if unknown := sorted(set(self.answered["id"]).difference(ids)):
            listed = tables.listing(unknown, 3)
            raise AcclimateError(f"{self.name} labels ids that {owner} lacks: {listed}.{remedy}")

    def renamed(self, reading: Reading) -> "LabelFile":
        """Apply --rename-label. A name that is a class of the run stays, as the page offers it."""
        renames = reading.rename_label or {}
        renames = {old: new for old, new in renames.items() if old not in renames.values()}
        return replace(self, rows=self.rows.replace({"label": renames})) if renames else self

    def labels(self, classes: Sequence[str], may_add: bool = False) -> dict[str, str]:
        """Return the class of each labelled id. Without `may_add`, a new class needs `new:`."""
        counts, known = Counter(self.filled["label"]), list(dict.fromkeys([*classes, OTHER]))
        check_names([*classes, *counts], self.name)
        names = {}
        for typed in sorted(counts, key=lambda typed: (not _NEW.fullmatch(typed), -counts[typed])):
            declared = _NEW.fullmatch(typed)
            label = declared[1] if declared else typed
            if not (name := same_class(label, known)):
                if not (declared or (may_add and not _is_a_typo(label, known, counts))):
                    raise AcclimateError(
                        f"{label!r} in {self.name} is not one of the run's classes. "
                        f"{suggestion(label, known[:50])} Write {OTHER} for an item that belongs "
                        f"to none of them, or {f'new: {label}'!r} to add a class."
                    )
                known.append(name := label)
            names[typed] = name
        return self.by_id(self.filled["label"].map(names))

    def by_id(self, labels: pd.Series) -> dict[str, str]:
        """Key the `labels` of some of its rows by their id, and refuse two labels for one id."""
        filled = self.rows.loc[labels.index].assign(label=labels).drop_duplicates()
        if (repeated := filled["id"].duplicated()).any():
            raise AcclimateError(
                f"{self.name} gives different labels to {tables.listing(filled['id'][repeated])}."
            )
        return dict(zip(filled["id"], filled["label"], strict=True))


def same_class(label: str, classes: list[str]) -> str | None:
    """Return the one class that `label` means. Case aside, 007, 7 and 7.0 are alike."""

    def loose(text: str) -> str:
        whole = re.sub(r"\.0+$", "", text)
        return str(int(whole)) if whole.isdecimal() else text.casefold()

    matches = [label] if label in classes else [c for c in classes if loose(c) == loose(label)]
    return matches[0] if len(matches) == 1 else None


def _is_a_typo(label: str, classes: list[str], counts: Counter[str]) -> bool:
    """Return whether `label` is much like a class's name, and is used once or in its place.

    A name that differs only in its digits is not a typo.
    """
    for name in difflib.get_close_matches(label, classes, cutoff=0.65):
        numbered = re.sub(r"\d", "", name) == re.sub(r"\d", "", label)
        if not numbered and (counts[label] == 1 or not counts[name]):
            return True
    return False


def read_label_file(
    given: Path | pd.DataFrame,
    id_column: str | None = None,
    name: str = "the DataFrame of labels",
    encoding: str | None = None,
) -> LabelFile:
    """Read a label file. Its ids may also be under `id_column`, their name in the user's data."""
    frame = given
    if isinstance(frame, Path):
        name = str(given)
        frame = tables.read_table(frame, Reading(id_column=id_column, encoding=encoding))
    frame = tables.with_index_columns(frame, [id_column or "id", "id"])
    ids_in = id_column if id_column and tables.is_among(id_column, frame.columns) else "id"

    def cells(wanted: str) -> pd.Series | None:
        column = tables.find_column(frame, wanted)
        if column is None:
            return None
        typed = pd.Series(one_each(frame[column], name), frame.index, object)
        return typed.map(class_name, na_action="ignore").fillna("")

    ids, labels, targets = cells(ids_in), cells("label"), cells(TARGET_COLUMN)
    if ids is None or labels is None:
        raise AcclimateError(
            f"{name} needs the columns 'id' and 'label' on its first line, as in audit.csv; it has "
            f"{tables.listing(frame.columns)}."
        )
    if isinstance(given, pd.DataFrame):  # No spreadsheet has been here, so apostrophes are meant.
        written = frame[tables.find_column(frame, ids_in)]
        ids = written.where(written.str.startswith("'"), ids) if is_text(written) else ids
    marks = set() if targets is None else {one for one in targets if one.startswith("data-")}
    is_drawn_by_run = isinstance(given, Path) and given.stem in ("audit", "teach")
    if is_drawn_by_run and (home := Path(given).parent / "run.json").exists():
        marks.add(target_mark(read_json(home)["data"].get("target"), run_identity(home)))
    rows = pd.DataFrame({"id": ids, "label": labels}).reset_index(drop=True)
    times = {}
    if (when := cells(TIME_COLUMN)) is not None and marks:
        when = pd.to_datetime(when, errors="coerce", utc=True, format="ISO8601")
        times = {item: time for item, time in zip(ids, when, strict=True) if pd.notna(time)}
    return LabelFile(name, rows, frozenset(part for one in marks for part in one.split("/")), times)


def run_identity(record: Path) -> str:
    """Return a hash of a run.json's settings and data, which stays the same if the run is moved."""
    saved = read_json(record)
    text = json.dumps([saved["settings"], saved["data"]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def target_mark(fingerprint: str, run: str) -> str:
    """Return the mark of a run's data. Its prefix keeps a spreadsheet from reading it as a number.

    It names the run too, since another may ask a different question of the same items.
    """
    return f"data-{fingerprint}/run-{run}"


def matched(file: LabelFile, ids: Sequence[str]) -> LabelFile:
    """Spell each id as it is in `ids`, despite Windows slashes, accents and dropped zeros."""

    def loose(text: str) -> str:
        text = class_name(text)
        return str(int(text)) if text.isdecimal() else text.replace("\\", "/")

    exact, typed = set(ids), file.rows["id"]
    if exact.issuperset(typed):
        return file
    counts = Counter(map(loose, exact))
    spelling = {loose(name): name for name in exact if counts[loose(name)] == 1}
    spelt = [name if name in exact else spelling.get(loose(name), name) for name in typed]
    return replace(file, rows=file.rows.assign(id=spelt))


def label_file_if_any(given: Any, reading: Reading) -> LabelFile | None:
    """Read `given` as a label file if it is a table of nothing but ids and labels."""
    given = Path(given) if isinstance(given, str | os.PathLike) else given
    is_table = isinstance(given, Path) and given.suffix.lower() in (".csv", ".tsv")
    if not (isinstance(given, pd.DataFrame) or (is_table and given.is_file())):
        return None
    frame = tables.read_table(given, reading) if isinstance(given, Path) else given
    columns = set(map(column_key, frame.columns)) - {TARGET_COLUMN, column_key(TIME_COLUMN)}
    if columns not in ({"id", "label"}, {column_key(reading.id_column or "id"), "label"}):
        return None
    return read_label_file(given, reading.id_column, encoding=reading.encoding).renamed(reading)


def labelled_by(
    file: LabelFile, target: Items | None, read: Callable[[LabelFile], dict[str, str]]
) -> Items:
    """Return the items of `target` that the file labels. `read` gives the label of each id."""
    if target is None:
        raise AcclimateError(f"{file.name} labels items by their ids, so you must give a TARGET.")
    saved = (mark.removeprefix("data-") for mark in file.targets if mark.startswith("data-"))
    if any(target.fingerprint(one) != one for one in saved):
        raise AcclimateError(f"{file.name} was drawn from other data than {target.name}.")
    ids = list(map(str, target.ids))
    file = matched(file, ids)
    file.check_filled()
    file.check_ids(ids, target.name)
    labels = read(file)
    positions = np.flatnonzero(pd.Index(ids).isin(labels))
    names = np.array([labels[ids[position]] for position in positions], object)
    return replace(target.select(positions), name=file.name, labels=names)
