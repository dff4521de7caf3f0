"""Correcting a run's models with the user's labels, and measuring the result without them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import counted, say, warn
from acclimate.data.domains import class_numbers
from acclimate.data.tables import listing
from acclimate.labels.candidates import other_candidates
from acclimate.labels.intervals import (
    Interval,
    Predictions,
    aim_of,
    by_metric_described,
    difference_interval,
    error_estimate,
    fall,
    gain_word,
    largest_error,
    metric_intervals,
    share_interval,
)
from acclimate.labels.intervals import described as intervals_described
from acclimate.labels.measuring import FEWEST_LABELS, FEWEST_POSITIVES
from acclimate.models.feature_space import sample
from acclimate.models.formats import Columns
from acclimate.models.heads import Blend, GaussianProcessHead, Head, ResidualHead, padded
from acclimate.models.learners.few_labels import MOST_LABELS, EncoderFeatures, fit_correction, teach
from acclimate.models.learners.few_labels import REGRESSION_MOST_LABELS as correction_MOST_LABELS
from acclimate.models.model import Model
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.decision import settled
from acclimate.models.tasks.metrics import RANKING, Decision
from acclimate.models.tasks.regression import as_regression, fewest_to_calibrate
from acclimate.report.headline import metric_title
from acclimate.selection.delivery import Delivery, Evidence, deliver
from acclimate.store.features import LoadedRun, Sample
from acclimate.store.summary import Role, Summary, Word

# Correcting a run's models with the user's labels, and measuring the result without them.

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
    rule = by_metric_described(
        loaded.models[fields["delivered"]].decision, classes, summary.decision.held_out
    )
    return replace(
        loaded, summary=loaded.summary.changed(**fields, choice=choice, decision=rule)
    ), owner


# Correcting a run's model of a number with the user's labels, and measuring it without them.


def _start(loaded: LoadedRun) -> Head:
    """The delivered head. The other candidates stand by with no weight, which labels may give."""
    head, owners = loaded.model.head, loaded.stored.source.owners
    if isinstance(head, ResidualHead) or owners[loaded.delivered] != "baseline":
        return head
    others = [one for one in loaded.models.values() if one is not loaded.model]
    others += other_candidates(loaded).values()
    return Blend((1.0, *[0.0] * len(others)), parts=(head, *(one.head for one in others)))


def _regression_compared(count: int, gain: Interval, own: str, other: str) -> str:
    return (
        f"Cross-validated on {count:,} labels, the {own} model's mean absolute error is "
        f"{intervals_described(gain)} than {other} model's."
    )


def _measured(loaded: LoadedRun, tested: LabelledItems, scores: np.ndarray, own: str) -> LoadedRun:
    """`scores` are the delivered model's for the items, each made without its label."""
    summary, truth = loaded.summary, tested.labels.astype(float)
    by_name = {
        name: scores if name == loaded.delivered else model.on_features(tested.features[name])
        for name, model in loaded.models.items()
    }
    sizes: dict[Role, np.ndarray] = {
        role: np.abs(loaded.models[name].task.labels(by_name[name]) - truth)
        for role, name in summary.models.items()
    }
    largest = largest_error(loaded.models["baseline"].task, loaded.stored, *sizes.values())
    estimate = error_estimate(sizes[summary.delivered], largest)
    if tested.own is not None:
        theirs = np.abs(tested.own["label"].to_numpy(float) - truth)
        sizes, own = {"baseline": theirs, "adapted": sizes[summary.delivered]}, "delivered"
    gain = fall(sizes["baseline"], sizes["adapted"])
    other = summary.baseline_title if tested.own is None else "your"
    fields: dict[str, Any] = estimate.stated | {
        "verdict": gain_word(gain),
        "reasons": [_regression_compared(len(truth), gain, own, other)],
        "estimates": {
            role: error_estimate(one, max(largest, one.max())) for role, one in sizes.items()
        },
        "cross_validated": len(truth),
    }
    models = loaded.models
    if len(truth) >= fewest_to_calibrate(summary.level):
        models = {
            name: replace(one, task=as_regression(one.task).calibrated(by_name[name], truth))
            for name, one in models.items()
        }
    fields["on_labels"] = as_regression(models[loaded.delivered].task).against(scores, truth)
    return replace(loaded, models=models, summary=summary.changed(**fields))


def regression_learnt(loaded: LoadedRun, items: LabelledItems) -> tuple[LoadedRun, str | None]:
    """As `learning.learnt`."""
    items = items.select(
        np.random.default_rng(0).permutation(len(items.labels))[:correction_MOST_LABELS]
    )
    (items, assumptions), name, model = measuring(items), loaded.delivered, loaded.model
    task, truth = as_regression(model.task.extended(items.labels)), items.labels.astype(float)
    correction = fit_correction(
        _start(loaded),
        items.features[name],
        task.transform.scores(truth),
        loaded.stored.target.features[name],
        (model.encoder.columns or Columns()).measured(model.encoder.width),
    )
    yours, tested = f"your {counted(len(truth), 'label')}", np.flatnonzero(items.weights)
    updated = with_model(loaded, replace(model, head=correction.head, task=task), name)
    earlier = loaded.summary
    summary = updated.summary.changed(
        delivered="adapted",
        choice=f"You get the updated model: the run's own, corrected by {yours}.",
        verdict="unsure",
        reasons=[f"The figures are the earlier run's: {yours} are too few to measure by."],
        estimates=earlier.estimates | {"adapted": earlier.estimates[earlier.delivered]},
    )
    if not len(tested):
        return replace(updated, summary=summary), name

    test, after = items.select(tested), correction.held_out[tested]
    before = model.on_features(test.features[name])
    gain = fall(*(np.abs(task.labels(one) - truth[tested]) for one in (before, after)))
    delivery = deliver(Evidence(by_labels=gain_word(gain), needs_proof=gain.estimate < 0))
    reason, is_news = (
        _regression_compared(len(tested), gain, "updated", "the earlier"),
        name != "baseline",
    )
    if delivery.role == "baseline":
        choice = f"You keep the earlier model, because {delivery.reason}."
        kept = replace(loaded, summary=loaded.summary.changed(choice=choice))
        result, owner, is_news = _measured(kept, test, before, "adapted"), None, True
    else:
        result, owner = _measured(replace(updated, summary=summary), test, after, "updated"), name
    reasons = [*result.summary.reasons, *[reason] * is_news]
    summary = result.summary.changed(reasons=reasons, assumptions=assumptions)
    return replace(result, summary=summary), owner
