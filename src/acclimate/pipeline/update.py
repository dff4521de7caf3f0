"""A new run from a finished one, with the labels it was given, a new target, or both."""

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

from acclimate.console import command, counted, say, warn
from acclimate.data.domains import (
    FROM_TARGET,
    Domains,
    Labelled,
    class_numbers,
    repeat_by_nature,
    training_order,
)
from acclimate.data.inputs import Input
from acclimate.data.items import Items, Pool, Prepared, row_keys
from acclimate.data.label_files import OTHER
from acclimate.data.options import Reading
from acclimate.data.roles import check_ids, without_weightless
from acclimate.data.tables import listing, read_predictions, write_csv
from acclimate.data.user_predictions import read_own_predictions
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes, write_json
from acclimate.labels.label_files import take_in, take_in_own, target_sheet
from acclimate.labels.registry import labelling_of
from acclimate.labels.sampling import plan_of
from acclimate.modalities.prediction import leaned_on
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import sample
from acclimate.models.formats import Columns, InputFormat, View, Views
from acclimate.models.model import Identity, Model
from acclimate.models.user_estimator.estimator import OwnEstimator
from acclimate.models.view_embedding import embed_views
from acclimate.monitoring.drift import drift, seen
from acclimate.pipeline.baselines import own_table, with_own
from acclimate.pipeline.dead_columns import with_faults
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import claimed
from acclimate.pipeline.learning import LabelledItems
from acclimate.pipeline.outcome import Outcome
from acclimate.pipeline.results import judgement
from acclimate.report.html import dispensable
from acclimate.report.page import render_report, shifted_columns, target_content
from acclimate.selection.delivery import deliver
from acclimate.selection.user_model import UNKNOWN
from acclimate.selection.verdict import Comparison, HeldOut
from acclimate.store import features as stored_features
from acclimate.store.features import LoadedRun, Sample, Stored, load_models, sample_of
from acclimate.store.feed import Feed
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.model_files import load_model, save_model
from acclimate.store.run import Run
from acclimate.store.summary import Estimate, Role, Summary, Update
from acclimate.store.target import read_like, read_target, save_target, with_ids
from acclimate.training.recipe import build_recipe

# Adapting again on a run's stored features, for a new target or source.

ON_FEATURES = {
    "baseline": [{"name": "head", "method": "reference"}],
    "stages": [{"name": "adapt", "method": "propagate", "rehearse": True}],
    "fallback": True,
    "target_shares": None,
}
ROLES = {"baseline": "baseline", "adapted": "adapted"}
FEWEST_OF_A_CLASS = 10


class _Features(InputFormat):
    """Rows that an encoder has already made."""

    kind: str = "features"
    width: int
    columns: Columns | None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def native_columns(self) -> Columns | None:
        return self.columns

    def make_view(self, inputs: Any, view: View, views: Views) -> Any:
        return inputs


def _pool(features: np.ndarray) -> Pool:
    return Pool.of(features, row_keys(pd.DataFrame(features, copy=False)))


def _apart(pool: Pool, own: OwnEstimator) -> Pool:
    """As `adapt` has them: rows of acclimate's features, whose items carry the user's scores."""
    rows, scores = np.split(pool.take(slice(None)), [-own.outputs], 1)
    items = Items("the stored features", np.arange(len(rows)), rows, own_scores=scores)
    return _pool(rows).made_from(items)


def _fitted(
    loaded: LoadedRun,
    known: Labelled,
    to_beat: Model | None = None,
    own: OwnEstimator | None = None,
) -> tuple[Outcome, Domains]:
    """What `adapt` does with a frozen encoder, which here is the delivered model's.

    The labels of `known` are positions among the summary's classes.
    """
    encoder = loaded.model.encoder
    target = _pool(loaded.stored.target.features[loaded.delivered])
    task, labels = loaded.task.for_refit(known.labels)
    classes, source, head = task.classes, replace(known, labels=labels), None
    if to_beat and to_beat.classes == classes:
        task, head = to_beat.task, to_beat.head
    if own:
        source, target = replace(source, pool=_apart(source.pool, own)), _apart(target, own)
    domains = Domains(
        classes, source, source.select(np.arange(0)), target.select(training_order(target))
    )
    blocks = encoder.columns.categories if encoder.columns else None
    domains = replace(
        domains, repeats_by_nature=repeat_by_nature(source.pool, source.labels, target.keys, blocks)
    )
    layout = _Features(width=encoder.width - (own.outputs if own else 0), columns=encoder.columns)
    bare = Model.unfitted(Identity(layout), task)
    recipe = build_recipe(loaded.recipe | ON_FEATURES)
    return fit(recipe, bare, domains, own=own, to_beat=head, views=loaded.views), domains


def _with_outcome(loaded: LoadedRun, outcome: Outcome, fields: dict[str, Any]) -> LoadedRun:
    assert outcome.adapted, "only training can collapse"
    name, stored = loaded.delivered, loaded.stored
    whole = loaded.models[name].encoder
    models = {
        role: replace(one, encoder=whole if one.encoder.width == whole.width else whole.inner)
        for role, one in (("baseline", outcome.baseline), ("adapted", outcome.adapted))
    }

    def on(part: Sample) -> Sample:
        rows = part.features[name]
        by_width = {one.encoder.width: rows[:, : one.encoder.width] for one in models.values()}
        return replace(part, features={k: by_width[one.encoder.width] for k, one in models.items()})

    stored = replace(stored, source=on(stored.source), target=on(stored.target))
    if classes := loaded.summary.classes:
        names = np.array(classes, object)[stored.labels]
        stored = replace(stored, labels=class_numbers(names, outcome.model.classes))
    summary = loaded.summary.changed(**fields, cross_validated=None, on_labels=None)
    return replace(loaded, models=models, stored=stored, summary=summary)


def _source(loaded: LoadedRun) -> Labelled:
    stored = loaded.stored
    return Labelled(
        _pool(stored.source.features[loaded.delivered]), stored.labels, stored.sample_domain
    )


def readapted(loaded: LoadedRun, to_beat: Model | None = None) -> LoadedRun:
    """From the stored source. `to_beat` is a source-only model that need not be fitted again."""
    theirs = loaded.models["baseline"]
    knows_all = set(loaded.summary.classes) - {OTHER} <= set(theirs.classes)
    if own := theirs.encoder.own if knows_all and loaded.summary.own_estimator else None:
        loaded, to_beat = (
            replace(loaded, summary=loaded.summary.changed(delivered="baseline")),
            None,
        )
    outcome, domains = _fitted(loaded, _source(loaded), to_beat, own)
    fields = judgement(outcome, domains, ROLES) | {"baseline_is_earlier": None}
    loaded = _with_outcome(loaded, outcome, fields)
    return replace(loaded, stored=replace(loaded.stored, held_out=outcome.held_out))


def _as_source(loaded: LoadedRun, old_target: Sample) -> Labelled:
    """The old target with the model's own labels, as in gradual self-training (Kumar et al. 2020).

    They are drawn by its probabilities, so that classes which overlap still seem to. The source
    supplies the classes that it has too few of.
    """
    model, source = loaded.model, _source(loaded)
    features = sample(old_target.features[loaded.delivered])
    labels = model.task.drawn(model.on_features(features), np.random.default_rng(0))
    if not model.classes:
        return Labelled(_pool(features), labels, np.zeros(len(labels), int))
    is_known = np.isin(labels, source.labels)
    counts = np.bincount(labels, minlength=len(loaded.summary.classes))
    is_first = (
        pd.Series(source.labels).groupby(source.labels).cumcount().to_numpy() < FEWEST_OF_A_CLASS
    )
    added = is_first & (counts[source.labels] < FEWEST_OF_A_CLASS)
    features = np.concatenate(
        [features[is_known], loaded.stored.source.features[loaded.delivered][added]]
    )
    labels = np.concatenate([labels[is_known], source.labels[added]])
    return Labelled(_pool(features), labels, np.zeros(len(labels), int))


def _anchored(estimate: Estimate, held_out: float, before: Summary) -> Estimate:
    """The model's own labels say how much it loses, but not how accurate it was before."""
    if not before.classes:  # Numbers were drawn with the errors that it was known to have.
        return estimate
    accuracy, (low, high) = before.estimated_accuracy, before.estimated_interval
    moved = float(np.clip(estimate.accuracy + accuracy - held_out, 0, 1))
    below = float(np.hypot(estimate.accuracy - estimate.interval[0], accuracy - low))
    above = float(np.hypot(estimate.interval[1] - estimate.accuracy, high - accuracy))
    return Estimate(accuracy=moved, interval=(max(0, moved - below), min(1, moved + above)))


def _from_the_old_target(loaded: LoadedRun, old_target: Sample) -> LoadedRun:
    """The delivered model is adapted further, and is itself the one to beat."""
    current, before = loaded.model, loaded.summary
    outcome, domains = _fitted(loaded, _as_source(loaded, old_target), current)
    if current.classes and outcome.baseline.classes == current.classes:
        outcome = replace(outcome, baseline=current)
    fields = judgement(outcome, domains, ROLES)
    estimates = {
        role: _anchored(one, outcome.held_out.accuracy, before)
        for role, one in fields["estimates"].items()
    }
    kept = f"You keep the earlier model, because {deliver(outcome.evidence).reason}."
    choice = kept if outcome.delivered == "baseline" else outcome.explanation
    shares = dict(zip(before.classes, before.source_shares, strict=False))
    fields |= {
        "baseline_is_earlier": True,
        "own_estimator": None,
        "estimates": estimates,
        **estimates[outcome.delivered].stated,
        "reasons": list(map(_about_the_earlier, fields["reasons"])),
        "choice": _about_the_earlier(choice),
        "source_accuracy": before.source_accuracy,
        "source_error": before.source_error,
        "source_shares": [shares.get(name, 0.0) for name in outcome.model.classes],
        "decision": fields["decision"].changed(held_out=None),
    }
    return _with_outcome(loaded, outcome, fields)


def _about_the_earlier(sentence: str) -> str:
    return (
        sentence.replace("source-only", "earlier")
        .replace("the source", "the earlier target")
        .replace("source items", "earlier items")
    )


def _absorbed(loaded: LoadedRun, items: LabelledItems) -> LoadedRun:
    """With the labelled items of the old target in the stored source."""
    stored, summary = loaded.stored, loaded.summary
    task, count = loaded.task.extended(items.labels), len(items.labels)
    stored = replace(
        stored,
        source=stored.source.extended(items.features),
        labels=np.concatenate([stored.labels, task.encode_stored(items.labels)]),
        sample_domain=np.concatenate([stored.sample_domain, np.full(count, FROM_TARGET)]),
    )
    counts = summary.counts.changed(source=summary.counts.source + count)
    summary = summary.changed(classes=task.classes, counts=counts)
    return replace(loaded, stored=stored, summary=summary)


def with_labels(loaded: LoadedRun, items: LabelledItems, learns: bool) -> LoadedRun:
    """Before the run leaves the target that `items` are of. They join its source."""
    if learns and items.fresh.any():
        loaded, owner = labelling_of(loaded.summary).learnt(loaded, items)
        if owner:
            features = {"baseline": items.features["baseline"], "adapted": items.features[owner]}
            items = replace(items, features=features)
    return _absorbed(loaded, items)


def moved_on(
    loaded: LoadedRun, target: Sample, positions: np.ndarray, afresh: bool, may_keep: bool
) -> LoadedRun:
    """For a new `target`. Unless it starts `afresh`, the delivered model is the one to beat."""
    stored, summary = loaded.stored, loaded.summary
    old, had_target = stored.target, len(stored.positions) > 0
    loaded = replace(loaded, stored=replace(stored, target=target, positions=positions))
    if may_keep and had_target and not drift(seen(loaded, old), seen(loaded, target)).distance:
        say("The new target looks like the old one, so there is nothing to adapt to again.")
        return loaded
    domain = np.where(
        stored.sample_domain == FROM_TARGET,
        max(0, stored.sample_domain.max()) + 1,
        stored.sample_domain,
    )
    loaded = replace(loaded, stored=replace(loaded.stored, sample_domain=domain))
    # What counts as unknown was learnt from the old target, so it must be learnt again.
    if afresh or loaded.recipe.get("unknown"):
        return readapted(loaded)
    if not had_target or (loaded.delivered == "baseline" and not summary.baseline_is_earlier):
        return readapted(loaded, loaded.model)
    return _from_the_old_target(loaded, old)


# The user's own predictions stay the ones to beat in an updated run.


def given_predictions(run: Run, given: Any, items: Items) -> tuple[pd.DataFrame, bool]:
    """As rows of predictions.csv, and whether they came with probabilities."""
    if run.summary().own_estimator:
        raise AcclimateError(
            f"{run.folder} holds your estimator, so it needs no --baseline-predictions."
        )
    model, reading = load_model(run.model_folder("delivered")), Reading.of_run(run.record())
    own = read_own_predictions(given, items, model.classes, reading).of(items)
    return own_table(own, items.ids.astype(str), model), own.probabilities is not None


def carried_predictions(
    old: Run, given: Any, target: Items | None, is_new: bool
) -> tuple[pd.DataFrame, bool] | None:
    """Those for the new run's target: the old run's, unless others are `given`."""
    if given is not None:
        if target is None:
            raise AcclimateError("--baseline-predictions are for the items of --target. Give it.")
        return given_predictions(old, given, target)
    if (own := old.summary().own_model) and is_new:
        warn(
            "Your model's predictions were for the old target, so the new run is not compared with "
            "it. Give those for the new one with --baseline-predictions."
        )
    elif own:
        table = read_predictions(old / "baseline_predictions.csv")
        if not old.summary().classes:
            table = table.assign(label=table["label"].astype(float), low=np.nan, high=np.nan)
        return table, own.has_probabilities
    return None


def against_predictions(
    summary: Summary, tables: dict[str, pd.DataFrame], has_probabilities: bool
) -> Summary:
    """As after `adapt`: they take the source-only model's role, and ours the other."""
    if not summary.cross_validated:
        estimates = summary.estimates | {"adapted": summary.estimates[summary.delivered]}
        summary = summary.changed(verdict="unsure", reasons=[UNKNOWN], estimates=estimates)
    models = {"baseline": "baseline", "adapted": summary.delivered_name}
    return with_own(summary.changed(delivered="adapted", models=models), has_probabilities, tables)


# A new run from a finished one, with the labels it was given, a new target, or both.
#
# The old run is only read, and the new one is marked finished last, so a kill loses nothing.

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
