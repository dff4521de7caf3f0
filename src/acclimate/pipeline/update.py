"""`update`: a new run from a finished one, with labels, a new target or a new source.

It is the same pipeline with other inputs. The run's stored features take the place of reading and
embedding, its current model is the baseline, and labels are evidence. The old run is only read.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import with_gradients
from acclimate.console import command, counted, say, warn
from acclimate.data.dataset import Dataset
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, repeat_by_nature, training_order
from acclimate.data.inputs import Input
from acclimate.data.items import Items, Pool, row_keys
from acclimate.data.label_files import OTHER
from acclimate.data.options import Reading
from acclimate.data.roles import check_ids, without_weightless
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.labels.label_files import LabelFiles
from acclimate.labels.learning import LabelledItems, learn
from acclimate.labels.sampling import sampling_weights
from acclimate.models.feature_space import FEWEST, sample
from acclimate.models.learners.base import HeldOut
from acclimate.models.model import Identity, Model
from acclimate.models.view_embedding import Families, embed_views
from acclimate.monitoring.drift import drift, seen
from acclimate.pipeline import baselines
from acclimate.pipeline.baselines import SOURCE_ONLY, Baseline, EarlierModel, StoredModel
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, claimed, is_finished, resolve
from acclimate.pipeline.results import Target, as_run, summarise, write_run
from acclimate.report.page import Details
from acclimate.selection.user_model import UNKNOWN
from acclimate.selection.verdict import ROLES, Comparison
from acclimate.store import features
from acclimate.store.features import Features, LoadedRun, Sample, StoredFeatures, prepare_for
from acclimate.store.feed import Feed
from acclimate.store.labels import LabelRecord, Labels
from acclimate.store.run import Run
from acclimate.store.summary import Summary, Update
from acclimate.store.target import GivenPredictions, read_like, read_target, with_ids
from acclimate.training.recipe import build_recipe

MEASUREMENTS = ("audit", "own_model", "before_audit", "cross_validated", "on_labels")
"""The fields of a summary that hold only for the run that they were measured on."""


def update_run(
    old: Run,
    out: Run,
    label_file: Path | pd.DataFrame | None,
    target: Input | None,
    source: Input | None,
    user_predictions: Any = None,
) -> None:
    """Write to `out` the run that `old` becomes. The label file's ids are the old target's."""
    began, before = time.monotonic(), old.summary()
    if out.folder.resolve() == old.folder.resolve():
        raise AcclimateError("--out must be a new folder: update leaves the old run as it is.")
    inputs = _read_inputs(old, label_file, target, source)
    inputs = replace(inputs, theirs=_user_predictions(old, user_predictions, inputs))
    notes, record = old.record(), inputs.record
    parent = hashlib.sha256((old / "predictions.csv").read_bytes()).hexdigest()
    labels = hashlib.sha256(json.dumps(record.target.given, sort_keys=True).encode()).hexdigest()
    settings = notes["settings"] | {"parent": parent, "labels": labels}
    with claimed(out, settings, inputs.fingerprints):
        if is_finished(out):
            return
        say(f"Updating {old.folder} with {' and '.join(inputs.changed.values())}.")
        loaded, final = _updated(old, inputs)
        say(f"Writing the new run and its report into {out.folder}.")
        new_items = final.items if "target" in inputs.changed else None
        feed = Feed.updated(old, loaded.model.layout, inputs.source, new_items)
        feed.warn()

        targets = {record.target.data, inputs.fingerprints.get("target", "")}
        count, name = sum(len(record.of(one).given) for one in targets), old.folder.resolve().name
        about, seconds = Update(parent=name, labels=count), round(time.monotonic() - began, 1)
        loaded = loaded.with_summary(update=about, seconds=seconds)
        if inputs.theirs and not loaded.summary.cross_validated:
            loaded = loaded.with_summary(verdict="unsure", reasons=[UNKNOWN])
        if list(inputs.changed) == ["labels"]:
            loaded = _with_earlier_verdict(loaded, before)

        notes = {k: v for k, v in notes.items() if k not in ("format_version", "settings", "data")}
        notes["plan"] = [f"Updated from {name}, with {' and '.join(inputs.changed.values())}."]
        if given := inputs.target:
            notes["target"] = os.path.abspath(given.name) if os.path.exists(given.name) else None
        out.begin(settings, inputs.fingerprints, **notes)
        record.save(out)
        out.write_metrics([])
        for file in ("recipe.toml", "examples.safetensors"):
            write_bytes(out / file, (old / file).read_bytes())
        out.keep_network_files(old.network_files())
        write_run(out, _with_lost_columns(loaded, before, feed), final, feed, Details())


def _with_earlier_verdict(loaded: LoadedRun, before: Summary) -> LoadedRun:
    """Recall what the labels had settled, if they cannot say it of the updated model too."""
    if not before.measured or before.verdict == "unsure" or loaded.summary.verdict != "unsure":
        return loaded
    recalled = (
        f"Before this update, the verdict was {before.verdict!r}. {before.reasons[0]} The same "
        "labels tell less about the updated model, since they were drawn to compare the other two."
    )
    return loaded.with_summary(reasons=[*loaded.summary.reasons, recalled])


def _with_lost_columns(loaded: LoadedRun, before: Summary, feed: Feed) -> LoadedRun:
    """Say so if columns that the run left out have been mended, since it cannot take them back."""
    lost = [one.column for one in before.data_faults if one.left_out and one not in feed.faults]
    if not lost:
        return loaded
    notice = (
        f"The model does not use {listing(lost)}, which looked broken when the run was first made. "
        "If the feed has been mended, run acclimate adapt again to learn from it."
    )
    warn(notice)
    return loaded.with_summary(notices=[*(loaded.summary.notices or ()), notice])


# Reading what there is to update with.


@dataclass(frozen=True)
class _Inputs:
    old_ids: np.ndarray
    record: LabelRecord
    target: Items | None
    source: Items | None
    """Either may be the old run's own data, where the run needs that again."""
    fingerprints: dict[str, str]
    """Of the new run's data."""
    changed: dict[str, str]
    """Whichever of "labels", "target" and "source" are new, with the words for each."""
    theirs: GivenPredictions | None = None
    """The user's predictions for the new run's target, if those are the baseline."""


def _read_inputs(
    old: Run, label_file: Path | pd.DataFrame | None, target: Input | None, source: Input | None
) -> _Inputs:
    notes, has_features = old.record(), (old / features.FILE).exists()
    if not has_features and source is None:
        has_target = target is not None or (notes["target"] and os.path.exists(notes["target"]))
        more = "" if has_target else ", and its target with --target"
        raise AcclimateError(
            f"{old.folder} lacks {features.FILE}, the features of its data, which update needs. "
            f"Give its labelled data with --source{more}."
        )
    record = LabelRecord(old)
    labels, known = record.target, dict(record.target.given)
    files = LabelFiles.of_target(old, labels)
    if not len(files.ids) and (label_file is not None or target is None):
        raise AcclimateError(
            f"The run in {old.folder} had no TARGET, so it has no items to label. Give one with "
            "--target, then audit the new run."
        )
    files.take_back(label_file, to_learn=True)
    changed = {}
    if labels.given != known or labels.fresh:
        changed["labels"] = counted(len(labels.given), "label")

    items = {
        "target": None if target is None else read_like(old, target),
        "source": None if source is None else read_like(old, source, labelled=True, is_source=True),
    }
    data = notes["data"] | {role: one.fingerprint() for role, one in items.items() if one}
    changed |= {k: f"a new {k}" for k in items if data.get(k) != notes["data"].get(k)}
    if not changed:
        unsaved = "Labels given on audit.html count once you press Save there, and give that file. "
        raise AcclimateError(
            f"There is nothing new for {old.folder}. {unsaved * (old / 'audit.html').exists()}"
            "Give --labels, --target or --source, or "
            f"first label some items: {command('label', old.folder)}"
        )
    if has_features and "source" not in changed and not old.summary().own_network:
        items["source"] = None
    return _Inputs(files.ids, record, items["target"], items["source"], data, changed)


def _user_predictions(old: Run, given: Any, inputs: _Inputs) -> GivenPredictions | None:
    """Return the user's predictions for the new run's target: those `given`, or the old run's."""
    if given is not None:
        if inputs.target is None:
            raise AcclimateError("--baseline-predictions are for the items of --target. Give it.")
        return GivenPredictions.read(old, given, inputs.target)
    if "target" not in inputs.changed:
        return GivenPredictions.of_run(old)
    if old.summary().own_model:
        warn(
            "Your model's predictions were for the old target, so the new run is not compared with "
            "it. Give those for the new one with --baseline-predictions."
        )
    return None


def _old_target(old: Run, inputs: _Inputs, given: Items | None, model: Model) -> Target:
    """Read the run's target again. That it has gone is an error only once its items are needed."""
    items, problem = None, ""
    try:
        items = with_ids(given or read_target(old), inputs.old_ids)
    except AcclimateError as error:
        problem = str(error)

    def pool() -> Pool:
        if items is None:
            raise AcclimateError(
                f"{old.folder} does not hold the features of its whole target, and cannot read it "
                f"again. {problem} Give the same data with --target."
            )
        return prepare_for(model, items).pool

    return Target(inputs.old_ids, items, cache(pool), inputs.theirs)


def _load(old: Run, models: dict[str, Model], source: Items | None, target: Target) -> LoadedRun:
    """Return the run in memory, with `source` in place of whatever it stored of its own."""
    stored, summary = StoredFeatures.of(old), old.summary()
    summary = summary.changed(**dict.fromkeys(MEASUREMENTS), delivered=summary.runnable)
    if source and not (stored and summary.own_network):  # Adapting a network reads it anew.
        model = models["baseline"]
        prepared = prepare_for(model, without_weightless(source))
        items, count = prepared.items, len(prepared.items)
        task = model.task.extended(np.array(summary.classes, object)).extended(items.known_labels)
        labels, domain = task.encode(items), np.zeros(count, int)
        labelled = Labelled(prepared.pool, labels, domain, weights=items.weights)
        summary = summary.changed(classes=task.classes, counts=summary.counts.changed(source=count))
        # A run with no evidence had no target. It is about to be adapted, which fills this in.
        held_out = HeldOut(np.zeros((0, 1), np.float32), np.zeros(0, np.int64))
        if (evidence := old / "evidence.safetensors").exists():
            held_out = Comparison.load(evidence).held_out
        kept = stored and (stored.target, stored.positions)
        kept = kept or features.sample_target(models, target.pool())
        stored = StoredFeatures(*features.sample_source(models, labelled), held_out, *kept)
    assert stored
    return LoadedRun(models, stored, summary, old.record()["recipe"])


# From the old run to the new one, in memory.


def _updated(old: Run, inputs: _Inputs) -> tuple[LoadedRun, Target]:
    """Refit for a new source, move to a new target, and last learn from that target's labels."""
    models, labels = features.load_models(old, old.summary()), inputs.record.target
    model, weights = models["baseline"], sampling_weights(old, labels)
    if not inputs.target or "target" not in inputs.changed:
        target = _old_target(old, inputs, inputs.target, model)
        loaded = _load(old, models, inputs.source, target)
        if "source" in inputs.changed:
            if loaded.summary.own_network:
                target.pool()  # It says why, if the target cannot be read again.
                loaded = _network_again(old, loaded, inputs.source, target.items, "baseline")
            else:
                loaded = _from_the_source(loaded)
            labels.train(labels.in_source & set(labels.given))  # The new source lacks them.
        labels.begin_anew()
        return _with_labels(loaded, target, labels, weights), target

    check_ids(inputs.target)
    prepared = prepare_for(model, inputs.target)
    earlier = target = Target(prepared.ids, prepared.items, lambda: prepared.pool, inputs.theirs)
    if (old / features.FILE).exists() or labels.given:
        earlier = replace(_old_target(old, inputs, None, model), theirs=None)
    loaded = _load(old, models, inputs.source, earlier)
    afresh = "source" in inputs.changed or earlier is target

    # The old target's labels correct the model, and then join the source.
    if items := _labelled_items(loaded, earlier, labels, weights):
        loaded = _absorbed(loaded, items, learns=not afresh)
        labels.train(labels.given, in_source=True)

    # A verdict against the user's predictions cannot be carried to items that they lack.
    may_keep = not afresh and (items is not None or not old.summary().own_model)
    again = None
    if loaded.summary.own_network:
        start = "baseline" if afresh else loaded.delivered
        again = partial(_network_again, old, loaded, inputs.source, prepared.items, start)
    loaded = _moved(loaded, prepared.pool, afresh, may_keep, again)
    counts = loaded.summary.counts.changed(target=len(target.ids))
    skipped = {inputs.target.name: prepared.skipped} if prepared.skipped else {}
    loaded = loaded.with_summary(counts=counts, skipped=skipped)

    # The new target may be the old one with rows added, and those that taught can measure nothing.
    labels, weights = inputs.record.as_new_target(inputs.fingerprints["target"])
    taught = set(map(bytes, items.features["baseline"])) if items else set()
    is_repeated = [bytes(row) in taught for row in loaded.stored.target.features["baseline"]]
    labels.train(map(str, target.ids[loaded.stored.positions[is_repeated]]), in_source=True)
    loaded = _with_labels(loaded, target, labels, weights)
    if items and items.fresh.any() and loaded.summary.baseline_is_earlier:
        count = counted(items.fresh.sum(), "label")
        said = f"The earlier model in these figures has first learnt from the old target's {count}."
        loaded = loaded.with_summary(reasons=[*loaded.summary.reasons, said])
    return loaded, target


def _network_again(
    old: Run, loaded: LoadedRun, source: Items | None, target: Items | None, start: str
) -> LoadedRun:
    """Adapt the user's network as `adapt` does, going on from the run's model named `start`.

    Stored features will not do, since the network's weights change and the teacher needs items.
    """
    from acclimate.modalities.user_network import UserNetwork

    notes, theirs = old.record(), UserNetwork(loaded.models["baseline"], {})
    reading, task = Reading.of_run(notes), theirs.model.task
    dataset = theirs.matched(Dataset((source,) if source else (), target, None, reading, task=task))
    recipe, options, minutes = (notes["settings"][key] for key in ("recipe", "options", "minutes"))
    if not isinstance(recipe, str):  # The user's file may be gone, and the run has its own.
        recipe, options = str(old / "recipe.toml"), {}
    if not (source or loaded.recipe.get("needs_network")):
        recipe, options = "auto", {}
    options = options | {"target_shares": None}
    job = Job(dataset, recipe, options, minutes, start=loaded.models[start], network=theirs)
    resolved, plan, data, model = resolve(job)
    say("\n".join(plan))
    with with_gradients():
        outcome = fit(resolved, model, data.domains, baseline=(baseline := job.baseline(data)))
    return replace(as_run(outcome, baseline, data, 0), recipe=loaded.recipe)


def _moved(
    loaded: LoadedRun,
    target: Pool,
    afresh: bool,
    may_keep: bool,
    as_network: Callable[[], LoadedRun] | None,
) -> LoadedRun:
    """Adapt to a new target. Unless that starts `afresh`, the current model is the baseline.

    `as_network` does the adapting instead, for the user's network.
    """
    stored, summary, old = loaded.stored, loaded.summary, loaded.stored.target
    new, positions = features.sample_target(loaded.models, target)
    loaded = loaded.with_stored(target=new, positions=positions)
    had_target = len(stored.positions) > 0
    if may_keep and had_target and not drift(seen(loaded, old), seen(loaded, new)).distance:
        say("The new target looks like the old one, so there is nothing to adapt to again.")
        return loaded
    if as_network:
        return as_network()
    # The old target's labelled items become one more source domain.
    domains = stored.sample_domain
    domains = np.where(domains == FROM_TARGET, max(0, domains.max()) + 1, domains)
    loaded = loaded.with_stored(sample_domain=domains)
    views = embed_views(loaded.model.encoder.inner, target)
    # What counts as unknown was learnt from the old target, so it must be learnt again.
    if afresh or loaded.recipe.get("unknown"):
        return _from_the_source(loaded, SOURCE_ONLY, views)
    if not had_target or (loaded.delivered == "baseline" and not summary.baseline_is_earlier):
        return _from_the_source(loaded, StoredModel(loaded.model), views)
    source, baseline = _old_target_as_source(loaded, old), EarlierModel(loaded.model, summary)
    return _adapted_again(loaded, source, baseline, views)


# Adapting again, on the stored features.

ON_FEATURES = {
    "baseline": [{"name": "head", "method": "reference"}],
    "stages": [{"name": "adapt", "method": "propagate", "rehearse": True}],
    "fallback": True,
    "target_shares": None,
}
"""The encoder stays as it is, so the run's recipe becomes the one for fixed features."""
ABOUT_THE_RUN = ("counts", "skipped", "notices", "versions", "seconds")

Source = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Features, labels as the stored source has them, and each item's domain."""


def _from_the_source(
    loaded: LoadedRun, baseline: Baseline = SOURCE_ONLY, views: Families | None = None
) -> LoadedRun:
    """Adapt from the stored source. The user's estimator stays the baseline while it can."""
    theirs, stored, summary = loaded.models["baseline"], loaded.stored, loaded.summary
    knows_all = set(summary.classes) - {OTHER} <= set(theirs.classes)
    if knows_all and summary.own_estimator and theirs.encoder.user_estimator:
        baseline = baselines.UserEstimator(theirs.encoder.user_estimator)
        loaded = loaded.with_summary(delivered="baseline")
    source = stored.source.features[loaded.delivered], stored.labels, stored.sample_domain
    return _adapted_again(loaded, source, baseline, views)


def _old_target_as_source(loaded: LoadedRun, old_target: Sample) -> Source:
    """Label the old target by the model, as in gradual self-training (Kumar et al. 2020).

    The labels are drawn by its probabilities, so that classes which overlap still seem to. The
    stored source supplies the classes that are then too rare.
    """
    model, known = loaded.model, loaded.stored.labels
    rows = sample(old_target.features[loaded.delivered])
    labels = model.task.drawn(model.on_features(rows), np.random.default_rng(0))
    if model.classes:
        is_rare = np.bincount(labels, minlength=len(loaded.summary.classes)) < FEWEST
        is_first = pd.Series(known).groupby(known).cumcount().to_numpy() < FEWEST
        kept, added = np.isin(labels, known), is_first & is_rare[known]
        rows = np.concatenate([rows[kept], loaded.stored.source.features[loaded.delivered][added]])
        labels = np.concatenate([labels[kept], known[added]])
    return rows, labels, np.zeros(len(labels), int)


def _adapted_again(
    loaded: LoadedRun, source: Source, baseline: Baseline, views: Families | None
) -> LoadedRun:
    """Run `fit` on the features of the delivered model's encoder, and keep what it finds."""
    name, encoder, before = loaded.delivered, loaded.model.encoder, loaded.summary
    rows, labels, sample_domain = source
    task, labels = loaded.task.for_refit(labels)
    if isinstance(baseline, StoredModel) and baseline.model.classes == task.classes:
        task = baseline.model.task
    # An estimator's scores end the stored features. As in `adapt`, the items must carry them.
    width = (encoder.inner if isinstance(baseline, baselines.UserEstimator) else encoder).width
    labelled = Labelled(_as_pool(rows, width), labels, sample_domain)
    target = _as_pool(loaded.stored.target.features[name], width)
    blocks = encoder.columns.categories if encoder.columns else None
    repeats = repeat_by_nature(labelled.pool, labels, target.keys, blocks)
    none, target = labelled.select(np.arange(0)), target.select(training_order(target))
    domains = Domains(task.classes, labelled, none, target, repeats_by_nature=repeats)
    start = Model.unfitted(Identity(encoder.layout, width, encoder.columns), task)
    recipe = build_recipe(loaded.recipe | ON_FEATURES)
    outcome = fit(recipe, start, domains, baseline=baseline, views=views)

    # The new heads go back onto the real encoder.
    encoders = {one.width: one for one in (encoder.inner, encoder)}
    found = {"baseline": outcome.baseline, "adapted": outcome.adapted}
    models = {k: replace(one, encoder=encoders[one.encoder.width]) for k, one in found.items()}

    def of_the_models(old: Features) -> Features:
        by_width = {width: old[name][:, :width] for width in encoders}
        return {role: by_width[one.encoder.width] for role, one in models.items()}

    stored = loaded.stored.for_models(of_the_models)
    if before.classes:
        names = np.array(before.classes, object)[stored.labels]
        stored = replace(stored, labels=outcome.model.task.encode(names))
    if not isinstance(baseline, EarlierModel):
        stored = replace(stored, held_out=outcome.held_out)
    about = {key: getattr(before, key) for key in ABOUT_THE_RUN}
    summary = summarise(outcome, domains, {role: role for role in ROLES}, **about)
    return LoadedRun(models, stored, baseline.describe(summary), loaded.recipe)


def _as_pool(stored: np.ndarray, width: int) -> Pool:
    rows, scores = stored[:, :width], stored[:, width:]
    items = Items("the stored features", np.arange(len(rows)), rows, estimator_scores=scores)
    return Pool.of(rows, row_keys(pd.DataFrame(rows, copy=False))).made_from(items)


# Labels for a target.


def _labelled_items(
    loaded: LoadedRun, target: Target, labels: Labels, weights: Mapping[str, float]
) -> LabelledItems | None:
    """Return the target's labelled items that are not yet part of the source."""
    ids, stored = pd.Index(target.ids.astype(str)), loaded.stored
    usable, classes = set(labels.given) - labels.in_source, loaded.model.classes
    if loaded.summary.own_network and (strange := set(labels.given.values()) - set(classes)):
        warn(
            f"Your network has no output for {listing(sorted(strange))}, so it cannot learn those."
        )
        usable = {item for item in usable if labels.given[item] in classes}
    positions = np.flatnonzero(ids.isin(usable))
    if not len(positions):
        return None
    if np.isin(positions, stored.positions).all():
        places = np.searchsorted(stored.positions, positions)
        rows = {name: each[places] for name, each in stored.target.features.items()}
    else:
        pool = target.pool().select(positions)
        rows = {**features.sample_of(loaded.models, pool, "Embedding the labelled items").features}
    ids = ids[positions]
    return LabelledItems(
        rows,
        np.array([labels.given[item] for item in ids], object),
        np.array([weights.get(item, 0.0) for item in ids]),
        ~ids.isin(labels.trained),
        ids.isin([item for item, how in labels.sampling.items() if how == "typical"]),
        target.theirs.rows(ids.to_numpy()) if target.theirs else None,
    )


def _with_labels(
    loaded: LoadedRun, target: Target, labels: Labels, weights: Mapping[str, float]
) -> LoadedRun:
    """Correct the models by the target's labels, which also decide whether that is delivered."""
    if items := _labelled_items(loaded, target, labels, weights):
        loaded, owner = learn(loaded, items)
        labels.train(labels.fresh if owner else ())
    return loaded


def _absorbed(loaded: LoadedRun, items: LabelledItems, learns: bool) -> LoadedRun:
    """Add the labelled items to the stored source. If it `learns`, they first correct the model."""
    rows = items.features
    if learns and items.fresh.any():
        loaded, owner = learn(loaded, items)
        rows = {"baseline": rows["baseline"], "adapted": rows[owner]} if owner else rows
    stored, summary = loaded.stored, loaded.summary
    task, count = loaded.task.extended(items.labels), len(items.labels)
    loaded = loaded.with_stored(
        source=stored.source.extended(rows),
        labels=np.concatenate([stored.labels, task.encode(items.labels)]),
        sample_domain=np.concatenate([stored.sample_domain, np.full(count, FROM_TARGET)]),
    )
    counts = summary.counts.changed(source=summary.counts.source + count)
    return loaded.with_summary(classes=task.classes, counts=counts)
