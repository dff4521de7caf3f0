"""`update`: a new run from a finished one, with labels, a new target or a new source.

It is the same pipeline with other inputs. The run's stored features take the place of reading and
embedding, its current model is the baseline, and labels are evidence. The old run is only read.
"""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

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
from acclimate.pipeline.baselines import (
    SOURCE_ONLY,
    Baseline,
    EarlierModel,
    StoredModel,
    UserEstimator,
)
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

LabelFile: TypeAlias = Path | pd.DataFrame | None
MEASUREMENTS = ("audit", "own_model", "before_audit", "cross_validated", "on_labels")
"""The fields of a summary that hold only for the run that they were measured on."""


def update_run(
    old: Run,
    out: Run,
    label_file: LabelFile = None,
    target: Input | None = None,
    source: Input | None = None,
    user_predictions: Any = None,
) -> None:
    """Write the updated run to `out`. The ids in `label_file` are those of the old target."""
    began, before = time.monotonic(), old.summary()
    if out.folder.resolve() == old.folder.resolve():
        raise AcclimateError("--out must be a new folder, since update never changes the old run.")
    updater = _Updater(old, label_file, target, source)
    updater.read_user_predictions(user_predictions)
    notes, record, fingerprints = old.record(), updater.record, updater.fingerprints
    parent = hashlib.sha256((old / "predictions.csv").read_bytes()).hexdigest()
    labels = hashlib.sha256(json.dumps(record.target.given, sort_keys=True).encode()).hexdigest()
    settings = notes["settings"] | {"parent": parent, "labels": labels}
    with claimed(out, settings, fingerprints):
        if is_finished(out):
            return
        changes = " and ".join(updater.changed.values())
        say(f"Updating {old.folder} with {changes}.")
        loaded, final = updater.on_new_target() if updater.moves else updater.on_same_target()
        say(f"Writing the new run and its report into {out.folder}.")
        new_items = final.items if updater.moves else None
        feed = Feed.updated(old, loaded.model.layout, updater.source, new_items)
        feed.warn()

        targets = {record.target.data, fingerprints.get("target", "")}
        count, name = sum(len(record.of(one).given) for one in targets), old.folder.resolve().name
        about, seconds = Update(parent=name, labels=count), round(time.monotonic() - began, 1)
        loaded = loaded.with_summary(update=about, seconds=seconds)
        if updater.theirs and not loaded.summary.cross_validated:
            loaded = loaded.with_summary(verdict="unsure", reasons=[UNKNOWN])
        if list(updater.changed) == ["labels"]:
            loaded = _with_earlier_verdict(loaded, before)

        notes = {k: v for k, v in notes.items() if k not in ("format_version", "settings", "data")}
        notes["plan"] = [f"Updated from {name}, with {changes}."]
        if given := updater.target:
            notes["target"] = os.path.abspath(given.name) if os.path.exists(given.name) else None
        out.begin(settings, fingerprints, **notes)
        record.save(out)
        out.write_metrics([])
        for file in ("recipe.toml", "examples.safetensors"):
            write_bytes(out / file, (old / file).read_bytes())
        out.keep_network_files(old.network_files())
        write_run(out, _with_lost_columns(loaded, before, feed), final, feed, Details())


def _with_reason(loaded: LoadedRun, reason: str) -> LoadedRun:
    return loaded.with_summary(reasons=[*loaded.summary.reasons, reason])


def _with_earlier_verdict(loaded: LoadedRun, before: Summary) -> LoadedRun:
    """Mention the verdict that labels gave the old run, if the new run's is only "unsure"."""
    if not before.measured or before.verdict == "unsure" or loaded.summary.verdict != "unsure":
        return loaded
    recalled = (
        f"Before this update, the verdict was {before.verdict!r}. {before.reasons[0]} The same "
        "labels measure the updated model less precisely, because their items were sampled to "
        "compare the two earlier models."
    )
    return _with_reason(loaded, recalled)


def _with_lost_columns(loaded: LoadedRun, before: Summary, feed: Feed) -> LoadedRun:
    """Warn of columns that were left out for a fault that has gone. An update cannot add them."""
    lost = [one.column for one in before.data_faults if one.left_out and one not in feed.faults]
    if not lost:
        return loaded
    notice = (
        f"The model does not use {listing(lost)}, because that data looked faulty when the run was "
        "first made. If the fault has been fixed, run acclimate adapt again to learn from it."
    )
    warn(notice)
    return loaded.with_summary(notices=[*(loaded.summary.notices or ()), notice])


class _Updater:
    """Reads and checks the inputs of one update, and makes the new run in memory.

    With the same target or a new one, the steps are the same: load the old run, adapt again if
    the data has changed, and last of all learn from the target's labels.

    Attributes:
        target, source: The inputs that were given. Either may be the old run's own data, where
            the run needs that again.
        fingerprints: Those of the new run's data.
        changed: Whichever of "labels", "target" and "source" are new, with the words for each.
        moves: Whether the target is new.
        theirs: The user's predictions for the new run's target, if those are the baseline.
    """

    def __init__(
        self, old: Run, label_file: LabelFile, target: Input | None, source: Input | None
    ) -> None:
        self.old, self.before, notes = old, old.summary(), old.record()
        self.has_features = (old / features.FILE).exists()
        if not self.has_features and source is None:
            has_target = target is not None or (notes["target"] and os.path.exists(notes["target"]))
            more = "" if has_target else ", and its target with --target"
            raise AcclimateError(
                f"{old.folder} lacks {features.FILE}, the stored features that update needs. "
                f"Give the run's labelled data with --source{more}."
            )
        self.record = LabelRecord(old)
        labels, known = self.record.target, dict(self.record.target.given)
        files = LabelFiles.of_target(old, labels)
        if not len(files.ids) and (label_file is not None or target is None):
            raise AcclimateError(
                f"The run in {old.folder} had no TARGET, so it has no items to label. Give one "
                "with --target, then audit the new run."
            )
        files.take_back(label_file, to_learn=True)
        self.old_ids, self.changed = files.ids, dict[str, str]()
        if labels.given != known or labels.fresh:
            self.changed["labels"] = counted(len(labels.given), "label")

        self.target = None if target is None else read_like(old, target)
        self.source = None
        if source is not None:
            self.source = read_like(old, source, labelled=True, is_source=True)
        self.fingerprints = dict(notes["data"])
        for role, items in (("target", self.target), ("source", self.source)):
            if items and (found := items.fingerprint()) != notes["data"].get(role):
                self.fingerprints[role], self.changed[role] = found, f"a new {role}"
        if not self.changed:
            unsaved = "If you labelled items in audit.html, press Save there, and give that file. "
            raise AcclimateError(
                f"There is nothing new for {old.folder}. {unsaved * (old / 'audit.html').exists()}"
                "Give --labels, --target or --source, or "
                f"first label some items: {command('label', old.folder)}"
            )
        self.moves = "target" in self.changed
        if self.has_features and "source" not in self.changed and not self.before.own_network:
            self.source = None

    def read_user_predictions(self, given: Any) -> None:
        """Set `theirs` to the predictions that were `given`, or else to any of the old run."""
        self.theirs: GivenPredictions | None = None
        if given is not None:
            if self.target is None:
                raise AcclimateError(
                    "--baseline-predictions needs --target, the items that they were made for."
                )
            self.theirs = GivenPredictions.read(self.old, given, self.target)
        elif not self.moves:
            self.theirs = GivenPredictions.of_run(self.old)
        elif self.before.own_model:
            warn(
                "The new run is not compared with your model, because its predictions were for the "
                "old target. Give its predictions for the new one with --baseline-predictions."
            )

    def on_same_target(self) -> tuple[LoadedRun, Target]:
        """Return the new run and its target, for an update with labels, a new source or both."""
        models, labels = features.load_models(self.old, self.before), self.record.target
        weights = sampling_weights(self.old, labels)
        target = replace(self._old_target(self.target, models["baseline"]), theirs=self.theirs)
        loaded = self._load(models, target)
        if "source" in self.changed:
            loaded = self._adapted(loaded, target, afresh=True)
            labels.train(labels.in_source & set(labels.given))  # The new source lacks them.
        labels.begin_anew()
        return _with_labels(loaded, target, labels, weights), target

    def on_new_target(self) -> tuple[LoadedRun, Target]:
        """Return the new run and its target, for an update that moves to other unlabelled data."""
        assert self.target
        models, labels = features.load_models(self.old, self.before), self.record.target
        weights = sampling_weights(self.old, labels)
        check_ids(self.target)
        prepared = prepare_for(models["baseline"], self.target)
        earlier = target = Target(prepared.ids, prepared.items, lambda: prepared.pool, self.theirs)
        if self.has_features or labels.given:
            earlier = self._old_target(None, models["baseline"])
        loaded, afresh = self._load(models, earlier), "source" in self.changed or earlier is target

        # The old target's labels correct the model, and then join the source.
        if items := _labelled_items(loaded, earlier, labels, weights):
            loaded = _added_to_source(loaded, items, learns=not afresh)
            labels.train(labels.given, in_source=True)

        # A verdict against the user's predictions does not hold for items that they do not cover.
        may_keep = not afresh and (items is not None or not self.before.own_model)
        old = loaded.stored.target if len(loaded.stored.positions) else None
        new, positions = features.sample_target(loaded.models, prepared.pool)
        loaded = loaded.with_stored(target=new, positions=positions)
        if may_keep and old and not drift(seen(loaded, old), seen(loaded, new)).distance:
            say("The new target looks like the old one, so there is nothing to adapt to again.")
        else:
            loaded = self._adapted(loaded, target, afresh, old)
        counts = loaded.summary.counts.changed(target=len(target.ids))
        skipped = {self.target.name: prepared.skipped} if prepared.skipped else {}
        loaded = loaded.with_summary(counts=counts, skipped=skipped)

        # The new target may repeat items that the model was trained on. Those cannot measure it.
        labels, weights = self.record.as_new_target(self.fingerprints["target"])
        trained = set(map(bytes, items.features["baseline"])) if items else set()
        is_repeated = [bytes(row) in trained for row in loaded.stored.target.features["baseline"]]
        labels.train(map(str, target.ids[loaded.stored.positions[is_repeated]]), in_source=True)
        loaded = _with_labels(loaded, target, labels, weights)
        if items and items.fresh.any() and loaded.summary.baseline_is_earlier:
            count = counted(items.fresh.sum(), "label")
            said = f"The earlier model in these figures was trained on the old target's {count}."
            loaded = _with_reason(loaded, said)
        return loaded, target

    def _old_target(self, given: Items | None, model: Model) -> Target:
        """Read the old target again. If it has gone, that is an error only once it is needed."""
        items, problem = None, ""
        try:
            items = with_ids(given or read_target(self.old), self.old_ids)
        except AcclimateError as error:
            problem = str(error)

        def pool() -> Pool:
            if items is None:
                raise AcclimateError(
                    f"{self.old.folder} does not hold the features of its whole target, and cannot "
                    f"read it again. {problem} Give the same data with --target."
                )
            return prepare_for(model, items).pool

        return Target(self.old_ids, items, cache(pool))

    def _load(self, models: dict[str, Model], target: Target) -> LoadedRun:
        """Return the old run in memory. A source that was given replaces the stored one."""
        stored, source = StoredFeatures.of(self.old), self.source
        summary = self.before.changed(**dict.fromkeys(MEASUREMENTS), delivered=self.before.runnable)
        if source and not (stored and summary.own_network):  # Adapting a network reads it anew.
            model = models["baseline"]
            prepared = prepare_for(model, without_weightless(source))
            items, count = prepared.items, len(prepared.items)
            task = model.task.extended(np.array(summary.classes, object))
            task = task.extended(items.known_labels)
            labels, domain = task.encode(items), np.zeros(count, int)
            labelled = Labelled(prepared.pool, labels, domain, weights=items.weights)
            counts = summary.counts.changed(source=count)
            summary = summary.changed(classes=task.classes, counts=counts)
            # A run with no evidence had no target. It is about to be adapted, which fills this in.
            held_out = HeldOut(np.zeros((0, 1), np.float32), np.zeros(0, np.int64))
            if (evidence := self.old / "evidence.safetensors").exists():
                held_out = Comparison.load(evidence).held_out
            kept = stored and (stored.target, stored.positions)
            kept = kept or features.sample_target(models, target.pool())
            stored = StoredFeatures(*features.sample_source(models, labelled), held_out, *kept)
        assert stored
        return LoadedRun(models, stored, summary, self.old.record()["recipe"])

    def _adapted(
        self, loaded: LoadedRun, target: Target, afresh: bool, old_target: Sample | None = None
    ) -> LoadedRun:
        """Adapt to the target. Unless that starts `afresh`, the current model is the baseline.

        `old_target` is the stored sample of the target that the run moves away from, if it had one.
        """
        if loaded.summary.own_network:
            return self._adapted_network(loaded, target, "baseline" if afresh else loaded.delivered)
        # The old target's labelled items become one more source domain.
        domains = loaded.stored.sample_domain
        domains = np.where(domains == FROM_TARGET, max(0, domains.max()) + 1, domains)
        loaded, summary = loaded.with_stored(sample_domain=domains), loaded.summary
        views = embed_views(loaded.model.encoder.inner, target.pool()) if self.moves else None
        # What counts as unknown was learned from the old target, so it must be learned again.
        if afresh or loaded.recipe.get("unknown"):
            return _from_the_source(loaded, SOURCE_ONLY, views)
        if not old_target or (loaded.delivered == "baseline" and not summary.baseline_is_earlier):
            return _from_the_source(loaded, StoredModel(loaded.model), views)
        source = _old_target_as_source(loaded, old_target)
        return _fit_on_features(loaded, source, EarlierModel(loaded.model, summary), views)

    def _adapted_network(self, loaded: LoadedRun, target: Target, start: str) -> LoadedRun:
        """Adapt the user's network as `adapt` does, starting from the run's model named `start`.

        Stored features are not enough, since the weights change and the teacher needs the items.
        """
        from acclimate.modalities.user_network import UserNetwork

        target.pool()  # It raises, with the reason, if the old target cannot be read again.
        notes, theirs = self.old.record(), UserNetwork(loaded.models["baseline"], {})
        sources, task = (self.source,) if self.source else (), theirs.model.task
        dataset = Dataset(sources, target.items, None, Reading.of_run(notes), task=task)
        recipe, options, minutes = (notes["settings"][k] for k in ("recipe", "options", "minutes"))
        if not isinstance(recipe, str):  # The user's file may be gone, and the run has its own.
            recipe, options = str(self.old / "recipe.toml"), {}
        if not (sources or loaded.recipe.get("needs_network")):
            recipe, options = "auto", {}
        dataset, options = theirs.matched(dataset), options | {"target_shares": None}
        job = Job(dataset, recipe, options, minutes, start=loaded.models[start], network=theirs)
        resolved, plan, data, model = resolve(job)
        say("\n".join(plan))
        with with_gradients():
            outcome = fit(resolved, model, data.domains, baseline=(baseline := job.baseline(data)))
        return replace(as_run(outcome, baseline, data, 0), recipe=loaded.recipe)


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


def _from_the_source(loaded: LoadedRun, baseline: Baseline, views: Families | None) -> LoadedRun:
    """Adapt from the stored source. An estimator stays the baseline if it has every class."""
    theirs, stored, summary = loaded.models["baseline"], loaded.stored, loaded.summary
    knows_all = set(summary.classes) - {OTHER} <= set(theirs.classes)
    if knows_all and summary.own_estimator and theirs.encoder.user_estimator:
        baseline = UserEstimator(theirs.encoder.user_estimator)
        loaded = loaded.with_summary(delivered="baseline")
    source = stored.source.features[loaded.delivered], stored.labels, stored.sample_domain
    return _fit_on_features(loaded, source, baseline, views)


def _old_target_as_source(loaded: LoadedRun, old_target: Sample) -> Source:
    """Label the old target with the model, as in gradual self-training (Kumar et al. 2020).

    The labels are sampled from its probabilities, so that overlapping classes still overlap. Items
    of the stored source are added for any class that is then too rare.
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


def _fit_on_features(
    loaded: LoadedRun, source: Source, baseline: Baseline, views: Families | None
) -> LoadedRun:
    """Run `fit` on the delivered model's stored features, and return the run that results."""
    name, encoder, before = loaded.delivered, loaded.model.encoder, loaded.summary
    rows, labels, sample_domain = source
    task, labels = loaded.task.for_refit(labels)
    if isinstance(baseline, StoredModel) and baseline.model.classes == task.classes:
        task = baseline.model.task
    # An estimator's scores are the last stored features. As in `adapt`, the items must hold them.
    width = (encoder.inner if isinstance(baseline, UserEstimator) else encoder).width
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
    if loaded.summary.own_network and (unknown := set(labels.given.values()) - set(classes)):
        names = listing(sorted(unknown))
        warn(f"Your network has no output for {names}, so it cannot learn from those labels.")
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
    """Correct the models with the target's labels, which also choose the delivered model."""
    if items := _labelled_items(loaded, target, labels, weights):
        loaded, owner = learn(loaded, items)
        labels.train(labels.fresh if owner else ())
    return loaded


def _added_to_source(loaded: LoadedRun, items: LabelledItems, learns: bool) -> LoadedRun:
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
