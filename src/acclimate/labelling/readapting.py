"""Adapting again on a run's stored features, for a new target or source."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapting.fit import fit
from acclimate.adapting.results import judgement
from acclimate.data.domains import FROM_TARGET, Domains, Labelled, class_numbers, training_order
from acclimate.data.items import row_keys
from acclimate.data.pool import Pool
from acclimate.labelling.learning import Answers, taught, with_new_classes
from acclimate.models.encoder import Identity
from acclimate.models.formats import Columns, InputFormat
from acclimate.models.model import Model
from acclimate.models.views import View, Views
from acclimate.monitoring.drift import drift, seen
from acclimate.recipe.schema import build_recipe
from acclimate.runtime.progress import say
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.tasks.classification.task import Classification

ON_FEATURES = {
    "baseline": [{"name": "head", "method": "reference"}],
    "stages": [{"name": "adapt", "method": "propagate", "rehearse": True}],
    "fallback": True,
    "target_shares": None,
}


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


def _shared(sample: Sample, name: str) -> Sample:
    return replace(sample, features=dict.fromkeys(("baseline", "adapted"), sample.features[name]))


def readapted(loaded: LoadedRun) -> LoadedRun:
    """What `adapt` does with a frozen encoder, which here is the delivered model's."""
    name, stored = loaded.delivered, loaded.stored
    model = loaded.models[name]
    present, labels = np.unique(stored.labels, return_inverse=True)
    classes = [loaded.summary.classes[number] for number in present]
    source = Labelled(_pool(stored.source.features[name]), labels, stored.sample_domain)
    target = _pool(stored.target.features[name])
    domains = Domains(
        tuple(classes), source, source.select(np.arange(0)), target.select(training_order(target))
    )
    layout = _Features(width=model.encoder.width, columns=model.encoder.columns)
    bare = Model.unfitted(Identity(layout), Classification(domains.classes))
    outcome = fit(build_recipe(loaded.recipe | ON_FEATURES), bare, domains)
    assert outcome.adapted, "only training can collapse"
    fitted = {"baseline": outcome.baseline, "adapted": outcome.adapted}
    stored = replace(
        stored,
        source=_shared(stored.source, name),
        target=_shared(stored.target, name),
        labels=labels,
        held_out=outcome.held_out,
    )
    fields = judgement(outcome, domains, {role: role for role in fitted})
    summary = loaded.summary.changed(**fields, cross_validated=None)
    models = {role: replace(one, encoder=model.encoder) for role, one in fitted.items()}
    return replace(loaded, models=models, stored=stored, summary=summary)


def _absorbed(loaded: LoadedRun, answers: Answers | None, origin: int) -> LoadedRun:
    """With the labelled items of the old target in the source, under `origin`."""
    stored, summary = loaded.stored, loaded.summary
    stored = replace(
        stored,
        sample_domain=np.where(stored.sample_domain == FROM_TARGET, origin, stored.sample_domain),
    )
    if answers is None:
        return replace(loaded, stored=stored)
    classes, count = with_new_classes(summary.classes, answers.labels), len(answers.labels)
    stored = replace(
        stored,
        source=stored.source.extended(answers.features),
        labels=np.concatenate([stored.labels, class_numbers(answers.labels, classes)]),
        sample_domain=np.concatenate([stored.sample_domain, np.full(count, origin)]),
    )
    counts = summary.counts.changed(source=summary.counts.source + count)
    return replace(loaded, stored=stored, summary=summary.changed(classes=classes, counts=counts))


def moved_on(
    loaded: LoadedRun,
    answers: Answers | None,
    again: bool,
    target: tuple[Sample, np.ndarray],
    may_keep: bool,
) -> LoadedRun:
    """For a new `target`, as `stored_target` gives it. `answers` are about the old one."""
    old, (sample, positions) = loaded.stored.target, target
    is_the_same = (
        may_keep
        and len(loaded.stored.positions) > 0
        and not drift(seen(loaded, old), seen(loaded, sample)).distance
    )
    loaded = replace(loaded, stored=replace(loaded.stored, target=sample, positions=positions))
    if not is_the_same:
        origin = max(0, loaded.stored.sample_domain.max()) + 1
        return readapted(_absorbed(loaded, answers, origin))
    say("The new target looks like the old one, so there is nothing to adapt to again.")
    if answers is None:
        return loaded
    loaded, owner = taught(loaded, answers, again)
    features = {"baseline": answers.features["baseline"], "adapted": answers.features[owner]}
    return _absorbed(loaded, replace(answers, features=features), FROM_TARGET)
