"""Adapting again on a run's stored features, for a new target or source."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapting.fit import fit
from acclimate.adapting.judgement import judgement
from acclimate.adapting.outcome import Outcome
from acclimate.data.copies import repeat_by_nature
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, class_numbers, training_order
from acclimate.data.items import Items, row_keys
from acclimate.data.pool import Pool
from acclimate.data.sheets import OTHER
from acclimate.geometry.scaling import sample
from acclimate.labelling.learning import LabelledItems
from acclimate.labelling.registry import labelling_of
from acclimate.learners.own.estimator import OwnEstimator
from acclimate.models.encoder import Identity
from acclimate.models.formats import Columns, InputFormat
from acclimate.models.model import Model
from acclimate.models.views import View, Views
from acclimate.monitoring.drift import drift, seen
from acclimate.recipe.schema import build_recipe
from acclimate.runs.summary import Estimate, Summary
from acclimate.runtime.progress import say
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.delivery import deliver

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
