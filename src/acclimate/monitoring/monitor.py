"""`monitor`: examining a batch, weighing any labels for it, and adding it to the history."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.faults import described
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.tables import write_csv
from acclimate.errors import AcclimateError
from acclimate.labels.label_files import Given
from acclimate.modalities.reading import modality_of
from acclimate.monitoring import batch_labels
from acclimate.monitoring.batch_labels import with_own_model
from acclimate.monitoring.drift import Examined, examine
from acclimate.monitoring.scores import Scored
from acclimate.monitoring.status import Judged, judged
from acclimate.pipeline.update import given_predictions
from acclimate.report.page import render_report
from acclimate.selection.verdict import Comparison
from acclimate.store.features import LoadedRun, Sample, Stored, load_models
from acclimate.store.history import Entry, History
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.run import Run
from acclimate.store.summary import DataFault, Summary
from acclimate.store.target import read_like, with_ids

MOST_ITEMS = 10_000
"""A random sample of a larger batch tells as much."""


def _stored(run: Run, summary: Summary) -> Stored:
    """An older run has only the sample that its verdict was drawn from, without the columns."""
    if stored := Stored.of(run):
        return stored
    if not (run / "evidence.safetensors").exists():
        raise AcclimateError(
            f"{run.folder} was saved by an earlier acclimate, without the features that a batch "
            "is compared with. Run acclimate adapt again, or acclimate update with --source and "
            "--target."
        )
    comparison = Comparison.load(run / "evidence.safetensors")
    by_model = {name: getattr(comparison, name) for name in summary.models.values()}
    source, target = (
        Sample(
            {name: getattr(outputs, side) for name, outputs in by_model.items()}, np.zeros((0, 1))
        )
        for side in ("source", "target")
    )
    labels, positions = comparison.source_labels, np.arange(len(comparison.baseline.target))
    return Stored(source, labels, 0 * labels, comparison.held_out, target, positions)


@dataclass(frozen=True)
class _Batch:
    items: Items
    ordered: np.ndarray
    """All of its ids, in the random order in which they are sampled and offered for labelling."""
    data: str
    path: Path | None
    labels: dict[str, str]
    """Those that came with its sample."""


def _read(run: Run, given: Input, classes: list[str]) -> _Batch:
    items = read_like(run, given)
    if not pd.Index(items.ids).is_unique:
        warn(f"Ids repeat in {items.name}, so labels for it go by row number, from 0.")
        items = replace(items, ids=np.arange(len(items)))
    data = items.fingerprint()
    ordered = items.ids.astype(str).astype(object)[batch_labels.random_order(len(items), data)]
    own = batch_labels.labels_with(run, given, items, classes)
    path = Path(given).resolve() if isinstance(given, str | os.PathLike) else None
    if isinstance(given, Items) and Path(given.name).is_absolute():
        path = Path(given.name)  # The server gives its batches as items, named after their file.
    return _Batch(
        items,
        ordered,
        data,
        path,
        {item: own[item] for item in ordered[:MOST_ITEMS] if item in own},
    )


def _scored(
    loaded: LoadedRun, batch: _Batch, found: Examined, labels: Labels, trained: set[str]
) -> Scored:
    """A file may label items beyond the sample that was examined."""
    model, ids = loaded.models[loaded.delivered], found.ids
    predictions = model.on_features(found.sample.features[loaded.delivered])
    if beyond := [item for item in batch.ordered[MOST_ITEMS:] if item in labels.given][:MOST_ITEMS]:
        more = modality_of(model.layout.kind).prepare(
            with_ids(batch.items, np.array(beyond)), model.layout
        )
        ids = np.concatenate([ids, more.ids.astype(str)])
        predictions = np.concatenate([predictions, model.on_pool(more.pool)])
    labelled = [item for item in batch.ordered if item in labels.given and item not in trained]
    places = pd.Index(ids).get_indexer(labelled)
    truth = np.array([labels.given[item] for item in labelled], object)
    is_random = all(labels.sampling[item] != "chosen" for item in labelled)
    unreadable = min(len(batch.items), MOST_ITEMS) - len(found.ids)
    return Scored(
        predictions[places[places >= 0]],
        truth[places >= 0],
        len(batch.items) - unreadable,
        is_random,
    )


def _take_in(run: Run, batch: _Batch, labels: Labels, sheet: Path, given: Given | None) -> None:
    """The batch's own labels, then any typed into its sheet, then those that are given."""
    is_corrected = {item for item, how in labels.sampling.items() if how != "batch"}
    own = {item: label for item, label in batch.labels.items() if item not in is_corrected}
    labels.label(own, labels.batch or "", "batch")
    if sheet.exists() and labels.drawn:
        batch_labels.take_in_sheet(run, labels, sheet, batch.ordered)
    if given is not None and not batch_labels.take_in_sheet(run, labels, given, batch.ordered):
        name = given if isinstance(given, Path) else "The DataFrame of labels"
        raise AcclimateError(f"{name} has no labels. Fill in its label column.")


def _despite_faults(judgement: Judged, found: Examined) -> Judged:
    """A broken feed can be neither estimated nor adapted to. Labels still measure it."""
    entry = judgement.entry
    if not (faults := [DataFault(**fault) for fault in entry["data_faults"]]):
        return judgement
    by_labels = entry["reasons"][len(found.changes) :] if entry["labelled"] else []
    entry = entry | {key: None for key in entry if key.startswith("estimated_")}
    entry |= {"status": "audit", "reasons": described(faults) + by_labels}
    return replace(
        judgement, entry=entry, wants_labels=judgement.wants_labels or not entry["labelled"]
    )


@contextmanager
def _locked_if_writable(run: Run) -> Iterator[None]:
    """A deployed run may well be read-only. Saving then fails, and says so."""
    with ExitStack() as stack:
        if os.access(run.folder, os.W_OK):
            stack.enter_context(run.locked(wait=True))
        yield


def monitor_batch(
    run: Run,
    given: Input,
    name: str | None,
    sheet: Given | None,
    tolerance: float,
    own_predictions: Any = None,
) -> Entry:
    if not 0 <= tolerance < 1:
        raise AcclimateError(
            f"--tolerance is a loss between 0 and 1, such as 0.05 for 5 points, not {tolerance:g}."
        )
    summary = run.summary()
    batch = _read(run, given, summary.classes)
    theirs = None
    if own_predictions is not None:
        theirs, _ = given_predictions(run, own_predictions, batch.items)
    loaded = LoadedRun(
        load_models(run, summary), _stored(run, summary), summary, run.record()["recipe"]
    )
    some = np.sort(batch_labels.random_order(len(batch.items), batch.data)[:MOST_ITEMS])
    found = examine(run, loaded, batch.items.select(some), len(batch.items))
    with _locked_if_writable(run):
        history, record = History(run), LabelRecord(run)
        usual = Path(batch.items.name).resolve().name
        name = name or history.name_for(batch.data, batch.path, usual, sheet is not None)
        place, labels = history.place(name, batch.data), record.of(batch.data, name)
        stem = history.stem(place)
        _take_in(run, batch, labels, run / f"{stem}.csv", sheet)
        scored = _scored(loaded, batch, found, labels, record.of(batch.data).trained)
        judgement = _despite_faults(judged(loaded, history, place, found, scored, tolerance), found)
        entry = {
            "name": name,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "data": batch.data,
            "path": batch.path and str(batch.path),
            "sheet": None,
            "in_history": False,
        } | judgement.entry
        entry = with_own_model(entry, loaded, found, theirs, run / f"{stem}-own.csv", labels.given)
        usable = batch.ordered[pd.Index(batch.ordered).isin(found.ids)]
        asks = judgement.wants_labels and batch_labels.draw(labels, usable)
        outcome = "Its labels were not stored, so give them again"
        try:
            if labels.drawn:  # Left behind by a kill, an old sheet would undo a correction.
                shown = batch.items.without_unread(loaded.model.layout.columns_read)
                batch_labels.write_sheet_and_page(
                    run, stem, labels, shown, batch.path, summary.classes
                )
            record.save()
            if theirs is not None:
                write_csv(run / f"{stem}-own.csv", theirs)
            outcome = "Its labels are stored, so repeat the command"
            if judgement.kept:
                history.keep(place, judgement.kept)
            asked = str(run.folder.resolve() / f"{stem}.csv") if asks else None
            saved = entry | {"sheet": asked, "in_history": True}
            history.save(place, saved)
        except AcclimateError as error:
            failure = "The batch's result was not added to the history."
            if sheet is not None:
                raise AcclimateError(f"{failure} {outcome}. {error}") from error
            warn(f"{failure} {error}")
            return entry
        render_report(run, run.summary())
    return saved
