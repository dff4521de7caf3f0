"""A monitored batch's labels: those that come with it, and the sheet that asks for some."""

import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import amount, command, counted, warn, warning_only_if
from acclimate.data import tables
from acclimate.data.inputs import Input
from acclimate.data.items import LABEL, Items
from acclimate.data.label_files import OTHER, read_sheet, same_class, target_mark
from acclimate.data.options import Reading
from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.labels.label_files import (
    Given,
    check_known,
    choices,
    read_labels,
    take_in,
    write_audit_page,
    write_sheet,
)
from acclimate.models.tasks.base import Task
from acclimate.monitoring.drift import Examined
from acclimate.selection.user_model import disagreement
from acclimate.store.features import LoadedRun
from acclimate.store.history import Entry
from acclimate.store.labels import Labels
from acclimate.store.model_files import load_task
from acclimate.store.run import Run
from acclimate.store.target import read_like, with_ids

# A monitored batch's labels: those that come with it, and the sheet that asks for some.

SHEET_SIZE = 50
UNLABELLED = ("", "-1")
"""The second is scikit-learn's mark, unless it is a class."""


def random_order(count: int, data: str) -> np.ndarray:
    """Each batch has its own, so that one's sheet is not taken for another's."""
    return numpy_generator("batch", data).permutation(count)


def _own_labels(run: Run, batch: Input, items: Items) -> np.ndarray | None:
    """A table's column may have blanks, which the readers of labelled data refuse."""
    roles, reading = items.margins.roles, Reading.of_run(run.record())
    if roles and LABEL not in roles.values() and not isinstance(batch, tuple):
        return None
    try:
        with warning_only_if(lambda _: False):  # Reading it once has said all that.
            labelled = read_like(run, batch, labelled=True)
        if len(labelled) == len(items):
            return labelled.labels
        is_first = labelled.keys[0] != items.keys[0]  # The row of totals, which has no label.
        return np.insert(
            labelled.known_labels,
            0 if is_first else len(labelled),
            [""] * (len(items) - len(labelled)),
        )
    except AcclimateError:
        is_file = isinstance(batch, str | Path) and Path(batch).is_file() and roles
        frame = tables.read_table(Path(str(batch)), reading) if is_file else batch
    if not isinstance(frame, pd.DataFrame) or len(frame) != len(items):
        return None
    column = tables.find_column(frame, reading.label_column)
    typed = column and pd.DataFrame({"id": range(len(frame)), "label": frame[column].to_numpy()})
    return read_sheet(typed).renamed(reading).rows["label"].to_numpy(object) if column else None


def _numbers_with(run: Run, items: Items, typed: np.ndarray) -> dict[str, str]:
    sheet = read_sheet(pd.DataFrame({"id": items.ids, "label": typed}), name=items.name)
    try:
        return load_task(run.model_folder("delivered")).sheet_labels(sheet)
    except AcclimateError as error:
        if items.margins.roles:
            warn(f"Ignoring the labels of {items.name}. {error}")
        return {}


def labels_with(run: Run, batch: Input, items: Items, classes: Sequence[str]) -> dict[str, str]:
    """By id, from its label column or class folders. Folders that name no classes are no labels."""
    if (typed := _own_labels(run, batch, items)) is None:
        return {}
    if not classes:
        return _numbers_with(run, items, typed)
    known = [*classes, OTHER]
    spelt = {label: same_class(label, known) for label in pd.unique(typed)}
    filled = [
        (str(item), label)
        for item, label in zip(items.ids, typed, strict=True)
        if spelt[label] or label not in UNLABELLED
    ]
    strange = [label for _, label in filled if not spelt[label]]
    names = tables.listing(dict.fromkeys(strange), 3)
    if len(strange) > len(filled) / 2:
        if items.margins.roles:
            warn(f"Ignoring the labels of {items.name}, which are not the run's classes: {names}.")
        return {}
    if strange:
        warn(f"Labels in {items.name} that are not the run's classes count as mistakes: {names}.")
    return {item: spelt[label] or label for item, label in filled}


def take_in_sheet(run: Run, labels: Labels, given: Given, ids: np.ndarray) -> int:
    """Returns how many labels it has."""
    sheet = read_labels(run, given, ids)
    listed = set(sheet.rows["id"])
    is_anothers = (
        listed != set(ids)
        and listed != labels.drawn
        and any(
            event.event == "drawn" and event.data != labels.data and set(event.ids or ()) == listed
            for event in labels.events
        )
    )
    if is_anothers or sheet.targets - {target_mark(labels.data)}:
        raise AcclimateError(
            f"{sheet.name} was drawn from other data than the batch {labels.batch!r}. "
            "Give it with its own batch."
        )
    check_known(
        sheet, ids, f"the batch {labels.batch!r}", "Use the batch's own ids, as its sheet has them."
    )
    return take_in(run, labels, sheet)


def draw(labels: Labels, ordered: np.ndarray) -> list[str]:
    """The sheet grows once it is filled in. It is empty when there is nothing left to ask for."""
    own = labels.sheets.get("batch", [])
    if all(item in labels.given for item in own):
        more = [item for item in ordered if item not in labels.given][:SHEET_SIZE]
        own = [*own, *more] if more else []
    if own:
        labels.draw("batch", own)
    return own


def _keep_as_private_as(batch: Path, files: list[Path]) -> None:
    """Deny others any access to `files` that they lack to `batch`, whose items those show."""
    for file in files:
        with suppress(OSError):
            file.chmod(file.stat().st_mode & (batch.stat().st_mode | stat.S_IRWXU))


def write_sheet_and_page(
    run: Run, stem: str, labels: Labels, items: Items, path: Path | None, classes: Sequence[str]
) -> None:
    ids = labels.sheets["batch"]
    write_sheet(run / f"{stem}.csv", ids, labels)
    scoring = command(
        "monitor", run.folder.resolve(), path or "BATCH", "--name", labels.batch, "--labels"
    )
    shown, given = (
        replace(with_ids(items, np.array(ids, object)), labels=None),
        list(map(labels.given.get, ids)),
    )
    try:
        write_audit_page(
            run, stem, shown, given, choices(labels, classes), batch=(labels.data, scoring)
        )
    except AcclimateError as error:
        warn(f"No labelling page was written; fill in the sheet directly. {error}")
    if path and path.is_file():
        _keep_as_private_as(path, [run / f"{stem}.csv", run / f"{stem}.html"])


# The user's own model beside the delivered one, on a monitored batch.


def _known_predictions(loaded: LoadedRun, found: Examined, kept: Path) -> pd.DataFrame | None:
    """Those given with the batch before, or else those of an estimator that is not delivered."""
    if kept.exists():
        table = read_predictions(kept)
        return table if loaded.summary.classes else table.astype({"label": float})
    if not loaded.summary.own_estimator or loaded.delivered == "baseline":
        return None
    model = loaded.models["baseline"]
    return model.task.table(found.ids, model.on_features(found.sample.features["baseline"]), None)


def _score(task: Task, table: pd.DataFrame, given: Mapping[str, str]) -> float | None:
    labels = table["id"].map(given).to_numpy(object)
    return task.score_table(table, task.encode_stored(labels))


def with_own_model(
    entry: Entry,
    loaded: LoadedRun,
    found: Examined,
    theirs: pd.DataFrame | None,
    kept: Path,
    given: Mapping[str, str],
) -> Entry:
    """`theirs` has the columns of predictions.csv, and `given` the batch's labels by id."""
    if theirs is None and (theirs := _known_predictions(loaded, found, kept)) is None:
        return entry
    model, rule = loaded.models[loaded.delivered], loaded.summary.decision
    predictions = model.on_features(found.sample.features[loaded.delivered])
    ours = model.task.table(found.ids, predictions, None)
    theirs = theirs.set_axis(theirs["id"].astype(str)).loc[found.ids].assign(id=found.ids)
    differ, said = disagreement(theirs["label"].to_numpy(), ours["label"].to_numpy(), "the batch")
    facts: dict[str, Any] = {"disagreement": differ, "metric": rule.metric}
    facts |= {"score": None, "delivered_score": None}
    if (is_labelled := np.asarray(pd.Index(found.ids).isin(given))).any():
        own, delivered = (_score(model.task, one[is_labelled], given) for one in (theirs, ours))
        facts |= {"score": own, "delivered_score": delivered}
        if own is not None and delivered is not None:
            said += (
                f" By {counted(int(is_labelled.sum()), 'label')}, your model's {rule.metric} is "
                f"{amount(own)}, and acclimate's {amount(delivered)}."
            )
    return entry | {"own_model": facts, "reasons": [*entry["reasons"], said]}
