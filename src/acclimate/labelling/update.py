"""A new run from a finished one, with the labels it was given, a new target, or both.

The old run is only read, and the new one is marked finished last, so a kill loses nothing.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from acclimate.adapting.job import claimed
from acclimate.data.domains import Labelled
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.pool import Pool
from acclimate.data.prepare import Prepared
from acclimate.data.stated_columns import check_ids
from acclimate.data.tables import listing, read_predictions, write_csv
from acclimate.data.weights import without_weightless
from acclimate.errors import AcclimateError
from acclimate.faults.doubt import with_faults
from acclimate.faults.feed import Feed
from acclimate.labelling.learning import LabelledItems
from acclimate.labelling.own_predictions import against_predictions, carried_predictions
from acclimate.labelling.plan import plan_of
from acclimate.labelling.readapting import moved_on, readapted, with_labels
from acclimate.labelling.registry import labelling_of
from acclimate.labelling.sheets import take_in, take_in_own, target_sheet
from acclimate.modalities.registry import modality_of
from acclimate.models.model import Model
from acclimate.models.view_embedding import embed_views
from acclimate.predicting.reliance import leaned_on
from acclimate.report.html import dispensable
from acclimate.report.page import render_report, shifted_columns, target_content
from acclimate.runs.files import write_bytes, write_json
from acclimate.runs.run import Run
from acclimate.runs.summary import Role, Summary, Update
from acclimate.runtime.progress import say, warn
from acclimate.runtime.shell import command
from acclimate.runtime.wording import counted
from acclimate.saved import features as stored_features
from acclimate.saved.features import Stored, sample_of
from acclimate.saved.inputs import read_like, read_target, with_ids
from acclimate.saved.labels import LabelRecord, Labels
from acclimate.saved.loaded_run import LoadedRun, load_models
from acclimate.saved.model_files import save_model
from acclimate.saved.target_copy import save_target
from acclimate.selection.outputs import Comparison, HeldOut

COPIED = ("recipe.toml", "examples.safetensors")
MEASUREMENTS = ("audit", "own_model", "before_audit", "cross_validated", "on_labels")


@dataclass(frozen=True)
class _Target:
    """A target's ids and, if they can be had, its items."""

    ids: np.ndarray
    items: Items | None
    model: Model
    absence: str = ""
    """Why there are no items."""
    prepared: Prepared | None = None
    own: pd.DataFrame | None = None
    """As `LabelledItems.own`."""

    @cached_property
    def pool(self) -> Pool:
        if self.items is None:
            raise AcclimateError(self.absence)
        return (self.prepared or _prepared(self.model, self.items)).pool


def _prepared(model: Model, items: Items) -> Prepared:
    return modality_of(model.layout.kind).prepare(items, model.layout)


def _old_target(run: Run, ids: np.ndarray, given: Items | None, model: Model) -> _Target:
    try:
        return _Target(ids, with_ids(given or read_target(run), ids), model)
    except AcclimateError as error:
        absence = (
            f"{run.folder} does not hold the features of its whole target, and cannot read it "
            f"again. {error} Give the same data with --target."
        )
        return _Target(ids, None, model, absence)


def _labelled(
    loaded: LoadedRun, target: _Target, labels: Labels, weights: Mapping[str, float]
) -> LabelledItems | None:
    """Those that are not yet part of the source. `weights` are of the items drawn at random."""
    ids, stored = pd.Index(target.ids.astype(str)), loaded.stored
    positions = np.flatnonzero(ids.isin(set(labels.given) - labels.in_source))
    if not len(positions):
        return None
    if np.isin(positions, stored.positions).all():
        places = np.searchsorted(stored.positions, positions)
        features = {name: rows[places] for name, rows in stored.target.features.items()}
    else:
        pool = target.pool.select(positions)
        features = dict(sample_of(loaded.models, pool, "Embedding the labelled items").features)
    own = ids[positions]
    names = np.array([labels.given[item] for item in own], object)
    return LabelledItems(
        features,
        names,
        np.array([weights.get(item, 0.0) for item in own]),
        ~own.isin(labels.trained),
        None if target.own is None else target.own.set_index("id").loc[own],
    )


def _audit_weights(run: Run, labels: Labels) -> dict[str, float]:
    if not labels.drawn & labels.fresh:
        return {}
    plan = plan_of(run, labels)
    drawn, _ = plan.labelled(labels)
    return dict(zip(plan.ids[drawn], 1 / plan.weights[drawn], strict=True))


def _learning(loaded: LoadedRun, items: LabelledItems | None, labels: Labels) -> LoadedRun:
    if items:
        loaded, owner = labelling_of(loaded.summary).learnt(loaded, items)
        labels.train(labels.fresh if owner else ())
    return loaded


def _write(
    run: Run, old: Run, loaded: LoadedRun, target: _Target, own_has_probabilities: bool
) -> None:
    models, stored, summary = loaded.models, loaded.stored, loaded.summary
    if len(stored.positions) < len(target.ids):
        each = stored_features.target_predictions(models, stored, target.pool)
    else:
        each = {name: one.on_features(stored.target.features[name]) for name, one in models.items()}
    tables = {
        name: model.task.table(target.ids, each[name], None) for name, model in models.items()
    }
    for name, model in models.items():
        save_model(model, run / "models" / name)
    by_role, delivered = (
        {role: tables[name] for role, name in summary.models.items()},
        loaded.delivered,
    )
    if target.own is not None:
        theirs = target.own.set_index("id").loc[target.ids.astype(str)].reset_index()
        tables = {"baseline": theirs, "adapted": tables[delivered]}
        by_role, delivered = cast(dict[Role, pd.DataFrame], tables), "adapted"
        summary = against_predictions(summary, tables, own_has_probabilities)
    write_csv(run / "predictions.csv", by_role[summary.delivered])
    for role, table in by_role.items():
        write_csv(run / f"{role}_predictions.csv", table)
    for name in COPIED:
        write_bytes(run / name, (old / name).read_bytes())
    run.write_metrics([])
    stored.save(run)
    shown = target.items and target.items.without_unread(target.model.layout.columns_read)
    if shown and not run.record()["target"]:
        save_target(run, shown)
    content = target_content(shown, tables, delivered)
    content |= shifted_columns(run, target.model.layout, stored)
    reliance = []
    with dispensable("columns that the model leans on"):
        reliance = leaned_on(loaded.model, stored.target.rows, target.items)
    write_json(run / "report.json", {"curves": [], "target": content, "reliance": reliance})
    render_report(run, summary)
    run.write_summary(summary)


def _held_out(run: Run) -> HeldOut:
    """An older run without a target has none, but is about to be adapted again."""
    if (path := run / "evidence.safetensors").exists():
        return Comparison.load(path).held_out
    return HeldOut(np.zeros((0, 1), np.float32), np.zeros(0, np.int64))


def _loaded(run: Run, models: dict[str, Model], source: Items | None, target: _Target) -> LoadedRun:
    """The run in memory, with `source` in place of whatever it stored of its own."""
    stored, recipe = Stored.of(run), run.record()["recipe"]
    summary = run.summary()
    summary = summary.changed(**dict.fromkeys(MEASUREMENTS), delivered=summary.runnable)
    if source is None:
        assert stored
        return LoadedRun(models, stored, summary, recipe)
    if stored:
        sampled = stored.target, stored.positions
    else:
        sampled = stored_features.stored_target(models, target.pool)
    prepared = _prepared(target.model, without_weightless(source))
    names = prepared.items.known_labels
    task = target.model.task.extended(np.array(summary.classes, object)).extended(names)
    labelled = Labelled(prepared.pool, task.encode(prepared.items), np.zeros(len(names), int))
    labelled = replace(labelled, weights=prepared.items.weights)
    sample, kept = stored_features.stored_source(models, labelled)
    summary = summary.changed(
        classes=task.classes, counts=summary.counts.changed(source=len(names))
    )
    stored = Stored(sample, kept.labels, kept.sample_domain, _held_out(run), *sampled)
    return LoadedRun(models, stored, summary, recipe)


@dataclass(frozen=True)
class _News:
    """What there is to update with. The old run's own data is no news, but may be needed."""

    ids: np.ndarray
    """Of the old target."""
    record: LabelRecord
    target: Items | None
    source: Items | None
    data: dict[str, str]
    """The new run's fingerprints."""
    changed: set[str]
    """Among "labels", "target" and "source"."""
    own: pd.DataFrame | None = None
    """The user's own predictions for the new run's target."""


def _news(
    old: Run, sheet: Path | pd.DataFrame | None, target: Input | None, source: Input | None
) -> _News:
    record, is_stored = old.record(), (old / stored_features.FILE).exists()
    if not is_stored and source is None:
        is_there = record["target"] and os.path.exists(record["target"])
        raise AcclimateError(
            f"{old.folder} lacks {stored_features.FILE}, the features of its data, which update "
            "needs and earlier releases did not save. Give its labelled data with --source"
            + ("." if is_there or target is not None else ", and its target with --target.")
        )
    ids = read_predictions(old / "predictions.csv")["id"].to_numpy(object)
    if not len(ids) and (sheet is not None or target is None):
        raise AcclimateError(
            f"The run in {old.folder} had no TARGET, so it has no items to label. Give one with "
            "--target, then audit the new run."
        )
    kept = LabelRecord(old)
    labels, before = kept.target, dict(kept.target.given)
    given = None if sheet is None else target_sheet(old, labels, sheet, ids, any_items=True)
    take_in_own(old, labels, ids, may_add=True)
    if given and not take_in(old, labels, given, may_add=True):
        raise AcclimateError(f"{given.name} has no labels. Fill in its label column.")
    inputs = {
        "target": None if target is None else read_like(old, target),
        "source": None if source is None else read_like(old, source, labelled=True, is_source=True),
    }
    data = record["data"] | {role: items.fingerprint() for role, items in inputs.items() if items}
    changed = {role for role in inputs if data.get(role) != record["data"].get(role)}
    if labels.given != before or labels.fresh:
        changed.add("labels")
    if not changed:
        raise AcclimateError(
            f"There is nothing new for {old.folder}. Give --labels, --target or --source, or "
            f"first label some items: {command('audit', old.folder, '--size', 50)}"
        )
    if is_stored and "source" not in changed:
        inputs["source"] = None
    return _News(ids, kept, inputs["target"], inputs["source"], data, changed)


def _for_the_same_target(
    old: Run, news: _News, models: dict[str, Model]
) -> tuple[LoadedRun, _Target]:
    target, labels = _old_target(old, news.ids, news.target, models["baseline"]), news.record.target
    target = replace(target, own=news.own)
    loaded, weights = _loaded(old, models, news.source, target), _audit_weights(old, labels)
    if "source" in news.changed:
        loaded = readapted(loaded)
        labels.train(labels.in_source & set(labels.given))  # The new source lacks them.
    items = _labelled(loaded, target, labels, weights)
    labels.begin_anew()
    return _learning(loaded, items, labels), target


def _from_monitoring(record: LabelRecord, data: str) -> tuple[Labels, dict[str, float]]:
    """The labels for a new target, with those that it was last given as a monitored batch."""
    labels = record.of(data)
    labels.begin_anew()
    names = [
        event.batch
        for event in record.events
        if event.data == data and event.batch and event.labels
    ]
    if not names:
        return labels, {}
    batch = record.of(data, names[-1])
    say(f"Using the {counted(len(batch.given), 'label')} of the monitored batch {names[-1]!r}.")
    for how in dict.fromkeys(batch.sampling.values()):
        labels.label(
            {item: batch.given[item] for item in batch.given if batch.sampling[item] == how},
            names[-1],
            how,
        )
    return labels, {item: 1.0 for item, how in batch.sampling.items() if how != "chosen"}


def _for_a_new_target(old: Run, news: _News, models: dict[str, Model]) -> tuple[LoadedRun, _Target]:
    assert news.target
    check_ids(news.target)
    model, labels = models["baseline"], news.record.target
    prepared = _prepared(model, news.target)
    earlier = target = _Target(prepared.ids, prepared.items, model, prepared=prepared, own=news.own)
    if (old / stored_features.FILE).exists() or labels.given:
        earlier = _old_target(old, news.ids, None, model)
    loaded, afresh = (
        _loaded(old, models, news.source, earlier),
        "source" in news.changed or earlier is target,
    )
    if items := _labelled(loaded, earlier, labels, _audit_weights(old, labels)):
        loaded = with_labels(loaded, items, learns=not afresh)
        labels.train(labels.given, in_source=True)
    sample, positions = stored_features.stored_target(loaded.models, target.pool)
    # A verdict against the user's own predictions cannot be carried to items that they lack.
    may_keep = not afresh and (items is not None or not old.summary().own_model)
    views = embed_views(loaded.model.encoder.inner, target.pool)
    loaded = moved_on(replace(loaded, views=views), sample, positions, afresh, may_keep)
    summary = loaded.summary.changed(
        counts=loaded.summary.counts.changed(target=len(target.ids)),
        skipped={news.target.name: prepared.skipped} if prepared.skipped else {},
    )
    loaded = replace(loaded, summary=summary)

    labels, weights = _from_monitoring(news.record, news.data["target"])
    # A new target may be the old one with rows added, and those that taught can measure nothing.
    known = set(map(bytes, items.features["baseline"])) if items else set()
    repeated = [bytes(row) in known for row in sample.features["baseline"]]
    labels.train(map(str, target.ids[positions[repeated]]), in_source=True)
    return _learning(loaded, _labelled(loaded, target, labels, weights), labels), target


def _notes(old: Run, news: _News) -> dict[str, Any]:
    """For run.json, beside the settings and fingerprints."""
    notes = {
        k: v for k, v in old.record().items() if k not in ("format_version", "settings", "data")
    }
    if news.target:
        name = news.target.name
        notes["target"] = os.path.abspath(name) if os.path.exists(name) else None
    said = {
        "labels": counted(len(news.record.target.given), "label"),
        "target": "a new target",
        "source": "a new source",
    }
    given = " and ".join(words for key, words in said.items() if key in news.changed)
    return notes | {"plan": [f"Updated from {old.folder.resolve().name}, with {given}."]}


def _with_lost_columns(summary: Summary, before: Summary) -> Summary:
    """An update has only the columns that the run kept, even if the others have been mended."""
    lost = [f.column for f in before.data_faults if f.left_out and f not in summary.data_faults]
    if not lost:
        return summary
    notice = (
        f"The model does not use {listing(lost)}, which looked broken when the run was first made. "
        "If the feed has been mended, run acclimate adapt again to learn from it."
    )
    warn(notice)
    return summary.changed(notices=[*(summary.notices or ()), notice])


def update_run(
    old: Run,
    out: Run,
    sheet: Path | pd.DataFrame | None,
    target: Input | None,
    source: Input | None,
    own_predictions: Any = None,
) -> None:
    """The ids of `sheet` are those of the old run's target."""
    began, summary = time.monotonic(), old.summary()
    if out.folder.resolve() == old.folder.resolve():
        raise AcclimateError("--out must be a new folder: update leaves the old run as it is.")
    news = _news(old, sheet, target, source)
    carried = carried_predictions(old, own_predictions, news.target, "target" in news.changed)
    news = replace(news, own=carried[0] if carried else None)
    parent = hashlib.sha256((old / "predictions.csv").read_bytes()).hexdigest()
    given = news.record.target.given
    digest = hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()
    settings = old.record()["settings"] | {"parent": parent, "labels": digest}
    with claimed(out, settings, news.data):
        if out.finished:
            say(f"{out.folder} already holds this run, finished. Nothing was changed.")
            return
        work = _for_a_new_target if "target" in news.changed else _for_the_same_target
        loaded, final_target = work(old, news, load_models(old, summary))
        new_target = final_target.items if "target" in news.changed else None
        feed = Feed.updated(old, final_target.model.layout, news.source, new_target)
        feed.warn()
        targets = {news.record.target.data, news.data.get("target", "")}
        count = sum(len(news.record.of(data).given) for data in targets)
        about = Update(parent=old.folder.resolve().name, labels=count)
        summary = loaded.summary.changed(update=about, seconds=round(time.monotonic() - began, 1))
        summary = _with_lost_columns(with_faults(summary, feed.faults), old.summary())
        out.begin(settings, news.data, **_notes(old, news))
        news.record.save(out)
        feed.save(out)
        _write(
            out, old, replace(loaded, summary=summary), final_target, bool(carried and carried[1])
        )
