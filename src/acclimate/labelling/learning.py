"""Correcting a run's models with the user's labels, and measuring the result without them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.domains import class_numbers
from acclimate.data.tables import listing
from acclimate.geometry.scaling import sample
from acclimate.heads.base import Head, padded
from acclimate.heads.gaussian_process import GaussianProcessHead
from acclimate.labelling.by_metric import aim_of, described
from acclimate.labelling.candidates import other_candidates
from acclimate.labelling.intervals import Interval, difference_interval, gain_word, share_interval
from acclimate.labelling.measuring import FEWEST_LABELS, FEWEST_POSITIVES
from acclimate.labelling.metric_intervals import Predictions, metric_intervals
from acclimate.learners.gaussian_process import MOST_LABELS, EncoderFeatures, teach
from acclimate.models.model import Model
from acclimate.report.deciding import metric_title
from acclimate.runs.summary import Role, Summary, Word
from acclimate.runtime.progress import say, warn
from acclimate.runtime.wording import counted
from acclimate.saved.features import Sample
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.delivery import Delivery, Evidence, deliver
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.metrics import RANKING
from acclimate.tasks.classification.task import Classification
from acclimate.tasks.classification.thresholds import settled

ASSUMPTIONS = (
    "These are 95% intervals. Each label was scored by a model fitted without it. They assume "
    "that your labels are right"
)
NOT_AT_RANDOM = (
    ", and that the labelled items are typical of the target. An audit of this run needs no such "
    "assumption."
)
POPULATION = 10_000
"""Cross-validated predictions are not the final model's own, so they stand for this many others."""
ENOUGH_POSITIVES = 20


@dataclass(frozen=True)
class LabelledItems:
    features: dict[str, np.ndarray]
    """For each model, as in `Sample`."""
    labels: np.ndarray
    """Class names."""
    weights: np.ndarray
    """The inverse of each one's chance to be drawn, or 0 if it was not drawn at random."""
    fresh: np.ndarray
    """A mask of those that the run's models did not train on."""
    own: pd.DataFrame | None = None
    """The predictions of the user's model, if those are the ones to beat."""

    def select(self, index: np.ndarray) -> "LabelledItems":
        features = {name: rows[index] for name, rows in self.features.items()}
        own = None if self.own is None else self.own.iloc[index]
        parts = self.labels[index], self.weights[index], self.fresh[index]
        return LabelledItems(features, *parts, own)


@dataclass(frozen=True)
class _Test:
    """Labelled items that none of the predictions scored on them has seen."""

    items: LabelledItems
    classes: list[str]
    aim: Decision

    @property
    def truth(self) -> np.ndarray:
        return class_numbers(self.items.labels, self.classes)

    @property
    def positives(self) -> int:
        return (
            len(self.truth)
            if self.aim.positive is None
            else int(np.sum(self.truth == self.aim.positive))
        )

    def of(self, loaded: LoadedRun, name: str) -> Predictions:
        chances = loaded.models[name].on_features(self.items.features[name])
        return Predictions(
            padded(chances, len(self.classes)), loaded.models[name].decision.choose(chances)
        )

    def accuracy(self, one: Predictions) -> Interval:
        return share_interval(one.predicted == self.truth, self.items.weights)

    def gain(self, before: Predictions, after: Predictions) -> Interval | None:
        """In the user's metric. None if the labels have too few of a class that it needs."""
        weights, truth = self.items.weights, self.truth
        if self.aim.metric == "accuracy":
            return difference_interval(after.predicted == truth, before.predicted == truth, weights)
        if self.positives < FEWEST_POSITIVES:
            return None
        copies = np.ceil(POPULATION * weights / weights.sum()).astype(int)
        models = {
            role: Predictions(one.probabilities.repeat(copies, 0), one.predicted.repeat(copies))
            for role, one in (("baseline", before), ("adapted", after))
        }
        strata = np.unique(weights, return_inverse=True)[1].repeat(copies)
        found = metric_intervals(self.aim, models, strata, copies.cumsum() - copies, truth)
        return found["gain"] if found else None


def _by_encoder(loaded: LoadedRun, items: LabelledItems) -> dict[str, EncoderFeatures]:
    """Every candidate's head, with the others on its encoder, under the name of a model on it."""
    stored, heads = loaded.stored, dict[str, list[Head]]()
    features, owners = stored.source.features, stored.source.owners
    for name in sorted(loaded.models, key=lambda name: name != loaded.delivered):
        heads.setdefault(owners[name], []).append(loaded.models[name].head)
    heads[owners["baseline"]] += [one.head for one in other_candidates(loaded).values()]
    for owner, own in heads.items():
        # A head fitted to these very items would make them look easy. Its parts never saw them.
        fitted = [head for head in own if isinstance(head, GaussianProcessHead)]
        if fitted and not items.fresh.all():
            heads[owner] = list(fitted[0].parts)
    return {
        name: EncoderFeatures(
            own, features[name], stored.labels, stored.target.features[name], items.features[name]
        )
        for name, own in heads.items()
    }


def _word(gain: Interval | None) -> Word:
    return gain_word(gain) if gain else "unsure"


def _compared(summary: Summary, test: _Test, gain: Interval | None, own: str, other: str) -> str:
    title, count = metric_title(test.aim.metric, summary.decision.positive), len(test.truth)
    if gain is None:
        return f"Your {count:,} labels have too few of a class that {title} needs."
    return (
        f"Cross-validated on {count:,} labels, the {own} model's {title} differs from {other} "
        f"model's by {gain.in_points()}."
    )


def _judgement(
    loaded: LoadedRun, test: _Test, adapted: Predictions, own: str, usual: Role
) -> dict[str, Any]:
    """The summary's fields. The role `usual` is delivered unless the labels show it to be worse."""
    models = {"baseline": test.of(loaded, "baseline"), "adapted": adapted}
    gain = test.gain(*models.values())
    evidence = Evidence(by_labels=_word(gain), needs_proof=usual == "baseline")
    delivered = deliver(evidence).role
    accuracy, other = test.accuracy(models[delivered]), loaded.summary.baseline_title
    if (theirs := test.items.own) is not None:
        models = {"baseline": Predictions.of(theirs, test.classes), "adapted": models[delivered]}
        gain, own, other = test.gain(*models.values()), "delivered", "your"
    return {
        "verdict": _word(gain),
        "reasons": [_compared(loaded.summary, test, gain, own, other)],
        "delivered": delivered,
        "estimates": {role: test.accuracy(one).as_accuracy() for role, one in models.items()},
        "estimated_accuracy": accuracy.estimate,
        "estimated_interval": accuracy.range,
        "cross_validated": len(test.truth),
    }


def _kept(loaded: LoadedRun, test: _Test, delivery: Delivery, reason: str) -> LoadedRun:
    """With the run's own models, which the labels still measure."""
    summary = loaded.summary
    summary = summary.changed(choice=f"You keep the earlier model, because {delivery.reason}.")
    if len(test.truth):
        adapted = test.of(loaded, summary.models.get("adapted", "baseline"))
        fields = _judgement(loaded, test, adapted, "adapted", summary.delivered)
        fields["estimates"] = {role: fields["estimates"][role] for role in summary.models}
        if fields["delivered"] != summary.delivered:
            fields["choice"] = "You get the run's other model, which your labels show to be better."
        summary = summary.changed(**fields)
    against_own = summary.reasons if test.items.own is not None and len(test.truth) else []
    return replace(loaded, summary=summary.changed(reasons=[*against_own, reason]))


def with_model(loaded: LoadedRun, model: Model, owner: str) -> LoadedRun:
    """`model` has the encoder of the model `owner`, and takes the adapted one's place."""

    def on(part: Sample) -> Sample:
        return replace(
            part, features={"baseline": part.features["baseline"], "adapted": part.features[owner]}
        )

    stored = replace(
        loaded.stored, source=on(loaded.stored.source), target=on(loaded.stored.target)
    )
    models = {"baseline": loaded.models["baseline"], "adapted": model}
    summary = loaded.summary
    summary = summary.changed(
        classes=model.classes,
        source_shares=padded(np.array([summary.source_shares]), len(model.classes))[0].tolist(),
        models={role: role for role in models},
    )
    return replace(loaded, models=models, stored=stored, summary=summary)


def measuring(items: LabelledItems) -> tuple[LabelledItems, str]:
    """With a weight for just those that measure, and the assumptions that this takes."""
    if np.count_nonzero(weights := items.weights * items.fresh) >= FEWEST_LABELS:
        return replace(items, weights=weights), ASSUMPTIONS + "."
    weights = items.fresh * float(items.fresh.sum() >= FEWEST_LABELS)
    return replace(items, weights=weights), ASSUMPTIONS + NOT_AT_RANDOM


def learnt(loaded: LoadedRun, items: LabelledItems) -> tuple[LoadedRun, str | None]:
    """Also names the model whose encoder the updated one has, or None if that was dropped."""
    if len(items.labels) > MOST_LABELS:
        warn(
            f"Learning from {MOST_LABELS:,} of the {len(items.labels):,} labels. To use them "
            "all, give them to acclimate adapt as --labelled-target."
        )
        items = items.select(sample(np.arange(len(items.labels)), MOST_LABELS))
    summary, yours = loaded.summary, f"your {counted(len(items.labels), 'label')}"
    classes, aim = list(loaded.task.extended(items.labels).classes), aim_of(summary)
    if added := classes[len(summary.classes) :]:
        say(f"Learning new classes: {listing(added)}.")
    (items, assumptions), by_encoder = measuring(items), _by_encoder(loaded, items)
    numbers = class_numbers(items.labels, classes)
    result = teach(list(by_encoder.values()), numbers, len(classes), np.flatnonzero(items.weights))
    owner = list(by_encoder)[result.encoder]
    on_target = result.head.probabilities(sample(by_encoder[owner].target))
    decision = settled(aim, on_target, np.pad(summary.source_shares, (0, len(added))))

    test = _Test(items.select(result.tested), classes, aim)
    updated = Predictions(result.guesses, decision.choose(result.guesses))
    gain, reason = None, f"The figures are the earlier run's: {yours} are too few to measure by."
    if len(result.tested):
        loaded = replace(loaded, summary=summary.changed(assumptions=assumptions))
        gain = test.gain(test.of(loaded, loaded.delivered), updated)
        reason = _compared(summary, test, gain, "updated", "the earlier")
    # A few labels seldom improve an order, or a class that they hardly contain.
    is_rare = aim.metric != "accuracy" and test.positives < ENOUGH_POSITIVES
    needs_proof = (is_rare or aim.metric in RANKING) and not added
    delivery = deliver(Evidence(by_labels=_word(gain), needs_proof=needs_proof))
    if delivery.role == "baseline":
        return _kept(loaded, test, delivery, reason), None

    fields: dict[str, Any] = {"verdict": "unsure", "reasons": [reason], "delivered": "adapted"}
    fields["estimates"] = summary.estimates | {"adapted": summary.estimates[summary.delivered]}
    if len(result.tested):
        fields = _judgement(loaded, test, updated, "updated", "adapted")
        fields["reasons"] += [reason] * (loaded.delivered != "baseline")
    choice = f"You get the updated model: the best candidates, weighed and corrected by {yours}."
    if fields["delivered"] == "baseline":
        choice = f"You get {summary.baseline_title} model, which {yours} show to be the better one."
    task = Classification(tuple(classes), decision)
    loaded = with_model(loaded, Model(loaded.models[owner].encoder, result.head, task), owner)
    rule = described(
        loaded.models[fields["delivered"]].decision, classes, summary.decision.held_out
    )
    return replace(
        loaded, summary=loaded.summary.changed(**fields, choice=choice, decision=rule)
    ), owner
