"""`monitor`: examining a batch, weighing any labels for it, and adding it to the run's history."""

import os
import stat
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import numpy_generator
from acclimate.console import amount, command, counted, warn, warning_only_if
from acclimate.data import tables
from acclimate.data.faults import described
from acclimate.data.inputs import Input
from acclimate.data.items import LABEL, Items
from acclimate.data.label_files import OTHER, read_label_file, same_class
from acclimate.data.options import Reading
from acclimate.errors import AcclimateError
from acclimate.labels.label_files import Given, LabelFiles
from acclimate.labels.scoring import Scorer
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.evaluation import score_table
from acclimate.monitoring.drift import Examined, examine, metric_entry
from acclimate.monitoring.harm import Judge
from acclimate.report.headline import AUDIT_SIZE
from acclimate.report.page import render_report
from acclimate.selection.user_model import disagreement
from acclimate.store import migrate
from acclimate.store.features import LoadedRun, StoredFeatures, load_models, prepare_for
from acclimate.store.history import Entry, History
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.run import Run
from acclimate.store.target import GivenPredictions, read_like, with_ids

TOLERANCE = 0.05
MOST_ITEMS = 10_000
"""A larger batch is sampled at random, which is enough to find any shift that matters."""
UNLABELLED = ("", "-1")
"""scikit-learn marks an unlabelled row with -1, which is accepted unless it is a class."""


@dataclass(frozen=True)
class Batch:
    """New items that are checked against a finished run."""

    run: Run
    items: Items
    data: str
    """Its fingerprint."""
    order: np.ndarray
    """The random order in which its items are sampled, and offered for labelling."""
    ids: np.ndarray
    """As text, in that order."""
    path: Path | None

    @classmethod
    def read(cls, run: Run, given: Input) -> "Batch":
        items = read_like(run, given)
        if not pd.Index(items.ids).is_unique:
            warn(f"Ids repeat in {items.name}, so its row numbers, from 0, are used as the ids.")
            items = replace(items, ids=np.arange(len(items)))
        data = items.fingerprint()
        # Each batch has its own order, so that one's label file is not taken for another's.
        order = numpy_generator("batch", data).permutation(len(items))
        path = Path(given).resolve() if isinstance(given, str | os.PathLike) else None
        if isinstance(given, Items) and Path(given.name).is_absolute():
            # The server gives its batches as items, named after their file.
            path = Path(given.name)
        return cls(run, items, data, order, items.ids.astype(str).astype(object)[order], path)

    def examine(self) -> Examined:
        """Load the run, and compare the batch with its data, without labels."""
        run, summary = self.run, self.run.summary()
        stored = StoredFeatures.of(run) or StoredFeatures.of_arrays(*migrate.features(run.folder))
        loaded = LoadedRun(load_models(run, summary), stored, summary, run.record()["recipe"])
        some = self.items.select(np.sort(self.order[:MOST_ITEMS]))
        return examine(run, loaded, some, len(self.items))

    def label_files(self, history: History, labels: Labels) -> LabelFiles:
        """Return the batch's label file, under the name that `labels` are stored for."""
        run, name = self.run, str(labels.batch)
        arguments = run.folder.resolve(), self.path or "BATCH", "--name", name, "--labels"
        stems = {"batch": history.stem(history.place(name, self.data))}
        return LabelFiles(run, labels, self.ids, stems, command("monitor", *arguments))


def monitor_batch(
    run: Run,
    given: Input,
    name: str | None = None,
    label_file: Given | None = None,
    tolerance: float = TOLERANCE,
    user_predictions: Any = None,
) -> Entry:
    """Check a batch for shift and harm, add it to the run's history, and return its entry."""
    if not 0 <= tolerance < 1:
        raise AcclimateError(
            f"--tolerance must be between 0 and 1, such as 0.05 for 5 points, not {tolerance:g}."
        )
    run.summary()  # Raises an error if the folder is not a finished run.
    batch, users = Batch.read(run, given), None
    if user_predictions is not None:
        users = GivenPredictions.read(run, user_predictions, batch.items).table
    found = batch.examine()
    brought = _labels_with(run, given, batch.items, found.loaded.task)
    return record_batch(batch, found, name, tolerance, label_file, brought, users)


def record_batch(
    batch: Batch,
    found: Examined,
    name: str | None,
    tolerance: float,
    label_file: Given | None = None,
    brought: Mapping[str, str] = {},
    users: pd.DataFrame | None = None,
) -> Entry:
    """Store the batch's labels and then its result, and return its entry in the history.

    `brought` are the labels in the batch itself, and `users` the user's predictions for it.
    """
    run = batch.run
    # A deployed run may well be read-only. Saving then fails, and says so.
    with run.locked(wait=True) if os.access(run.folder, os.W_OK) else nullcontext():
        history, record = History(run), LabelRecord(run)
        usual = Path(batch.items.name).resolve().name
        name = name or history.name_for(batch.data, batch.path, usual, label_file is not None)
        place, labels = history.place(name, batch.data), record.of(batch.data, name)
        files = batch.label_files(history, labels)
        # Labels in the batch itself never undo a correction that a label file has made.
        sampled = [item for item in batch.ids[:MOST_ITEMS] if item in brought]
        uncorrected = [item for item in sampled if labels.sampling.get(item, "batch") == "batch"]
        labels.label({item: brought[item] for item in uncorrected}, name, "batch")
        files.take_back(label_file)
        earlier = history.entries[place] if place < len(history.entries) else {}
        is_same = earlier.get("tolerance") == tolerance and users is None and not record.has_changed
        if is_same and earlier["labelled"] == len(labels.given):
            files.refuse_idle_file(label_file)

        judge = Judge(history, place, found, tolerance)
        entry, losses, wants_labels = judged(judge, batch, labels, record.of(batch.data).trained)
        theirs = _users_predictions(found, files) if users is None else users
        if theirs is not None:
            entry["own_model"], reason = _against_user(found, theirs, labels)
            entry["reasons"] = [*entry["reasons"], reason]
        asks = wants_labels and _extend_sample(labels, batch.ids, found)
        outcome = "Its labels were not stored, so give them again"
        try:
            # The file is written first. After a crash, an outdated one would undo a correction.
            if labels.drawn:
                _hand_out(files, batch)
            record.save()
            if users is not None:
                tables.write_csv(files.path("batch", "-own.csv"), users)
            outcome = "Its labels are stored, so repeat the command"
            if len(losses):
                judge.keep(losses, entry)
            asked = str(files.path("batch").resolve()) if asks else None
            history.save(place, entry | {"sheet": asked, "in_history": True})
        except AcclimateError as error:
            failure = "The batch's result was not added to the history."
            if label_file is not None:
                raise AcclimateError(f"{failure} {outcome}. {error}") from error
            warn(f"{failure} {error}")
            return entry
        render_report(run, run.summary())
    return history.entries[place]


def judged(
    judge: Judge, batch: Batch, labels: Labels, trained: set[str]
) -> tuple[Entry, np.ndarray, bool]:
    """Return the batch's entry, the losses of its labelled items, and whether it needs more."""
    found, loaded, scorer = judge.found, judge.found.loaded, Scorer.of(judge.found.loaded)
    entry: Entry = {
        "name": labels.batch,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "data": batch.data,
        "path": batch.path and str(batch.path),
        "sheet": None,
        "in_history": False,
        "harm": "unknown",
        "tolerance": judge.tolerance,
        "labelled": 0,
        "more_labels": None,
        "more_run_labels": None,
        f"measured_{scorer.name}": None,
        "measured_metric": None,
    } | found.entry
    rows = _predicted(batch, found, labels.answers.keys() - trained)
    answers = np.array([labels.answers[item] for item in rows["id"]], object)
    losses = scorer.losses(rows["label"].to_numpy(object), answers)
    if (rows := rows[~np.isnan(losses)]).empty:
        losses = losses[:0]
    if len(losses):
        unreadable = min(len(batch.ids), MOST_ITEMS) - len(found.table)
        is_random = all(labels.sampling[item] != "chosen" for item in rows["id"])
        fields, wants_labels = judge.by_labels(losses, len(batch.ids) - unreadable, is_random)
        if not scorer.is_by_loss:
            fields["measured_metric"] = metric_entry(loaded, _score(loaded, rows, labels))
    else:
        fields, wants_labels = judge.by_earlier_labels()
    entry |= fields
    if found.faults:  # Faulty data gets no estimate and no advice to update. Labels still count.
        by_labels = entry["reasons"][len(found.changes) :] if len(losses) else []
        entry |= {key: None for key in entry if key.startswith("estimated_")}
        entry |= {"status": "audit", "reasons": described(found.faults) + by_labels}
    return entry, losses, wants_labels or bool(found.faults and not len(losses))


def _predicted(batch: Batch, found: Examined, ids: set[str]) -> pd.DataFrame:
    """Return the predictions for those of `ids` that can be read, in the batch's random order."""
    model, table = found.loaded.model, found.table
    # A file may label items beyond the sample that was examined.
    if beyond := [item for item in batch.ids[MOST_ITEMS:] if item in ids][:MOST_ITEMS]:
        more = prepare_for(model, with_ids(batch.items, np.array(beyond)))
        rows = model.task.table(more.ids.astype(str), model.on_pool(more.pool), None)
        table = pd.concat([table, rows])
    places = pd.Index(table["id"]).get_indexer([item for item in batch.ids if item in ids])
    return table.iloc[places[places >= 0]]


def _score(loaded: LoadedRun, rows: pd.DataFrame, labels: Labels) -> float | None:
    """Return the run's metric for rows of predictions that all have a label."""
    task, truth = loaded.model.task, rows["id"].map(labels.given).to_numpy(object)
    return score_table(task, rows, task.encode(truth)) if len(rows) else None


# The user's model beside the delivered one


def _users_predictions(found: Examined, files: LabelFiles) -> pd.DataFrame | None:
    """Return the predictions of the user's model for the batch, if there are any to compare with.

    They were given with this batch before, or come from a stored model that is not delivered.
    """
    if (path := files.path("batch", "-own.csv")).exists():
        return tables.read_predictions(path)
    if not found.loaded.summary.holds_users_model or found.loaded.delivered == "baseline":
        return None
    model, features = found.loaded.models["baseline"], found.sample.features["baseline"]
    return model.task.table(found.table["id"].to_numpy(), model.on_features(features), None)


def _against_user(found: Examined, theirs: pd.DataFrame, labels: Labels) -> tuple[Entry, str]:
    """Compare the user's predictions with ours. Returns the figures, and a sentence."""
    loaded, ours = found.loaded, found.table
    theirs = theirs.astype({"id": str}).set_index("id").loc[ours["id"]].reset_index()
    differ, reason = disagreement(theirs["label"].to_numpy(), ours["label"].to_numpy(), "the batch")
    metric, labelled = loaded.summary.decision.metric, ours["id"].isin(labels.given)
    score, delivered = (_score(loaded, rows[labelled], labels) for rows in (theirs, ours))
    if score is not None and delivered is not None:
        reason += (
            f" On {counted(int(labelled.sum()), 'labelled item')}, your model's {metric} is "
            f"{amount(score)}, and acclimate's is {amount(delivered)}."
        )
    facts = {"disagreement": differ, "metric": metric, "score": score, "delivered_score": delivered}
    return facts, reason


# The batch's label file


def _extend_sample(labels: Labels, ids: np.ndarray, found: Examined) -> bool:
    """Draw more items once those drawn are labelled. Returns whether any are waiting for labels."""
    drawn = labels.samples.get("batch", [])
    if not labels.drawn <= labels.answers.keys():
        return True
    unlabelled = set(found.table["id"]) - labels.answers.keys()
    labels.draw("batch", drawn + [item for item in ids if item in unlabelled][:AUDIT_SIZE])
    return bool(unlabelled)


def _hand_out(files: LabelFiles, batch: Batch) -> None:
    """Write the label file and its page, with no wider permissions than the batch's file has."""
    files.write("batch")
    files.write_page("batch", lambda: batch.items)
    if batch.path and batch.path.is_file():
        for file in (files.path("batch"), files.path("batch", ".html")):
            with suppress(OSError):
                file.chmod(file.stat().st_mode & (batch.path.stat().st_mode | stat.S_IRWXU))


# The labels that come with a batch


def _labels_with(run: Run, given: Input, items: Items, task: Task) -> dict[str, str]:
    """Return the labels in a batch's label column or class folders, by id.

    Labels that do not fit the run are ignored. Only a table gets a warning for that, since the
    names of folders may not be meant as classes.
    """
    if (typed := _typed_labels(run, given, items)) is None:
        return {}
    try:
        if task.classes:
            return _as_classes(items, typed, [*task.classes, OTHER])
        frame = pd.DataFrame({"id": items.ids, "label": typed})
        return task.labels_in_file(read_label_file(frame, name=items.name))
    except AcclimateError as error:
        if items.metadata.roles:
            warn(f"Ignoring the labels of {items.name}. {error}")
        return {}


def _as_classes(items: Items, typed: np.ndarray, classes: list[str]) -> dict[str, str]:
    """Return each labelled id's class, and refuse labels of which most are not `classes`."""
    spelt = {label: same_class(label, classes) for label in pd.unique(typed)}
    by_id = zip(map(str, items.ids), typed, strict=True)
    filled = {item: label for item, label in by_id if spelt[label] or label not in UNLABELLED}
    strange = [label for label in filled.values() if not spelt[label]]
    names = tables.listing(dict.fromkeys(strange), 3)
    if len(strange) > len(filled) / 2:
        raise AcclimateError(f"They are not the run's classes: {names}.")
    if strange:
        warn(f"The run lacks these classes of {items.name}, so they count as errors: {names}.")
    return {item: spelt[label] or label for item, label in filled.items()}


def _typed_labels(run: Run, given: Input, items: Items) -> np.ndarray | None:
    """Return a label or a blank for each item, or None if the batch has no labels."""
    roles, reading = items.metadata.roles, Reading.of_run(run.record())
    if roles and LABEL not in roles.values() and not isinstance(given, tuple):
        return None
    with suppress(AcclimateError), warning_only_if(lambda _: False):  # It has been read once.
        labelled = read_like(run, given, labelled=True)
        if len(labelled) == len(items):
            return labelled.labels
        # A row of totals has no label, and comes either first or last.
        place = 0 if labelled.keys[0] != items.keys[0] else len(labelled)
        return np.insert(labelled.known_labels, place, [""] * (len(items) - len(labelled)))
    # A table's column may have blanks, which the readers of labelled data refuse.
    is_file = isinstance(given, str | Path) and Path(given).is_file() and roles
    frame = tables.read_table(Path(str(given)), reading) if is_file else given
    if not isinstance(frame, pd.DataFrame) or len(frame) != len(items):
        return None
    if not (column := tables.find_column(frame, reading.label_column)):
        return None
    typed = pd.DataFrame({"id": range(len(frame)), "label": frame[column].to_numpy()})
    return read_label_file(typed).renamed(reading).rows["label"].to_numpy(object)
