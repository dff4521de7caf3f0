"""Correcting a run's models with the user's labels, and measuring the result by cross-validation.

The corrections themselves are in `models.learners.few_labels`. This module decides whether the
corrected model is delivered, and says what the labels show.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from acclimate.adapters.registry import adapters_for
from acclimate.console import counted, say, warn
from acclimate.data.domains import class_numbers
from acclimate.data.label_files import OTHER
from acclimate.data.tables import listing
from acclimate.errors import AcclimateError
from acclimate.labels import intervals
from acclimate.labels.intervals import Interval
from acclimate.labels.scoring import FEWEST_LABELS, Predictions, Scorer, aim_of, metric_intervals
from acclimate.models.feature_space import sample
from acclimate.models.formats import Columns
from acclimate.models.heads import Blend, GaussianProcessHead, Head, ResidualHead, padded
from acclimate.models.learners.base import FeatureSet
from acclimate.models.learners.few_labels import MOST_LABELS, EncoderFeatures, fit_correction, teach
from acclimate.models.model import Model
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.evaluation import evaluate_numbers
from acclimate.models.tasks.metrics import RANKING, settled
from acclimate.models.tasks.regression import as_regression, fewest_to_calibrate
from acclimate.selection.delivery import FEWEST_TARGET, Delivery, Evidence, deliver
from acclimate.store.features import LoadedRun
from acclimate.store.summary import Estimate, Summary

ASSUMPTIONS = (
    "These are 95% intervals from cross-validation: each labelled item was predicted by a model "
    "that was not trained on it. They assume that your labels are right."
)
NOT_AT_RANDOM = (
    " They also assume that the labelled items are typical of the target, since too few were "
    "drawn at random. An audit of this run does not need that assumption."
)
TOO_FEW = "There are too few labels to measure the update, so the figures are the earlier run's."
POPULATION = 10_000
"""Cross-validated predictions are not the final model's, so they count as a sample of this many."""
ENOUGH_POSITIVES = 20
CANDIDATE_SAMPLE = 2000


@dataclass(frozen=True)
class LabelledItems:
    """Target items that the user has labelled."""

    features: dict[str, np.ndarray]
    """For each model, as in `Sample`."""
    labels: np.ndarray
    """As text."""
    weights: np.ndarray
    """How many items each one represents, or 0 if it was not drawn at random."""
    fresh: np.ndarray
    """A mask of those that the run's models did not train on."""
    typical: np.ndarray
    """A mask of those that were picked for being typical, and so are easier than the rest."""
    user_predictions: pd.DataFrame | None = None
    """Their rows of the user's predictions, if those are the baseline."""

    def select(self, index: np.ndarray) -> "LabelledItems":
        features = {name: rows[index] for name, rows in self.features.items()}
        users = None if self.user_predictions is None else self.user_predictions.iloc[index]
        parts = self.labels[index], self.weights[index], self.fresh[index], self.typical[index]
        return LabelledItems(features, *parts, users)


@dataclass(frozen=True)
class _Corrected:
    """A model that has learned from the labels."""

    model: Model
    owner: str
    """The run's model whose encoder it has."""
    tested: np.ndarray
    """The positions of the labelled items that it was cross-validated on."""
    held_out: np.ndarray
    """Its predictions for those, each made without that item's label."""


def learn(loaded: LoadedRun, items: LabelledItems) -> tuple[LoadedRun, str | None]:
    """Train on the labels, and return the run with whichever model should be delivered.

    The second value names the model whose encoder the updated model has. It is None if the earlier
    model is kept.
    """
    if len(items.labels) > MOST_LABELS:
        warn(
            f"Learning from {MOST_LABELS:,} of the {len(items.labels):,} labels. To use them "
            "all, give them to acclimate adapt as --labelled-target."
        )
    if len(items.labels) > MOST_LABELS or not loaded.summary.classes:  # Numbers must be shuffled.
        items = items.select(sample(np.arange(len(items.labels)), MOST_LABELS))
    items, assumptions = _weighted_to_measure(items)
    new = (_correct_classes if loaded.summary.classes else _correct_numbers)(loaded, items)
    test = _Test(items.select(new.tested), Scorer.of(loaded), list(new.model.classes))

    gain, reason = None, TOO_FEW
    if len(new.tested):
        loaded = loaded.with_summary(assumptions=assumptions)
        features = test.items.features
        before = {name: model.on_features(features[name]) for name, model in loaded.models.items()}
        earlier = _table(loaded.model, before[loaded.delivered])
        gain = test.gain(earlier, _table(new.model, new.held_out))
        reason = test.compared(gain, "the updated", "the earlier")

    delivery = _delivery(gain, test.needs_proof(gain))
    if delivery.role == "baseline":
        choice = f"You keep the earlier model, because {delivery.reason}."
        result, owner = loaded.with_summary(choice=choice), None
    else:
        result, owner = _with_model(loaded, new, len(items.labels)), new.owner
    # If the run's earlier models stay, their comparison is reported only if it shows a difference.
    reasons = [reason]
    if len(new.tested):
        predictions = before | {"adapted": new.held_out} if owner else before
        result = _measured(result, test, predictions, "the updated" if owner else "the adapted")
        if owner and loaded.delivered == "baseline":  # It is the very same comparison.
            reasons = result.summary.reasons
        elif owner or result.summary.verdict != "unsure" or items.user_predictions is not None:
            reasons = result.summary.reasons + reasons
    return result.with_summary(reasons=list(dict.fromkeys(reasons))), owner


def _weighted_to_measure(items: LabelledItems) -> tuple[LabelledItems, str]:
    """Give a weight only to the items that can measure, and return the assumptions behind that."""
    weights = items.weights * items.fresh
    if np.count_nonzero(weights) >= FEWEST_LABELS:
        return replace(items, weights=weights), ASSUMPTIONS
    usable = items.fresh & ~items.typical
    weights = usable * float(usable.sum() >= FEWEST_LABELS)
    return replace(items, weights=weights), ASSUMPTIONS + NOT_AT_RANDOM


def _delivery(gain: Interval | None, needs_proof: bool) -> Delivery:
    return deliver(Evidence(by_labels=gain.verdict if gain else "unsure", needs_proof=needs_proof))


def _with_model(loaded: LoadedRun, new: _Corrected, count: int) -> LoadedRun:
    """Put the corrected model in the adapted one's place, and deliver it."""
    summary, classes = loaded.summary, new.model.classes
    owners = {"baseline": "baseline", "adapted": new.owner}
    stored = loaded.stored.for_models(lambda held: {role: held[owners[role]] for role in owners})
    models = {"baseline": loaded.models["baseline"], "adapted": new.model}
    summary = summary.changed(
        classes=classes,
        source_shares=padded(np.array([summary.source_shares]), len(classes))[0].tolist(),
        models={role: role for role in models},
        delivered="adapted",
        choice=f"You get the updated model, which has learned from your {counted(count, 'label')}.",
        verdict="unsure",
        chance_helped=None,
        estimates=summary.estimates | {"adapted": summary.estimates[summary.delivered]},
    )
    return replace(loaded, models=models, stored=stored, summary=_with_rule(summary, new.model))


def _with_rule(summary: Summary, model: Model) -> Summary:
    """Record how `model`, which is now delivered, turns its probabilities into a class."""
    if not model.classes:
        return summary
    rule = model.decision
    positive = None if rule.positive is None else model.classes[rule.positive]
    fields = {"positive": positive, "threshold": rule.threshold, "weights": rule.weights}
    return summary.changed(decision=summary.decision.changed(**fields))


# Fitting


def other_candidates(loaded: LoadedRun) -> dict[str, Model]:
    """Fit the adapted models that the run did not keep, since labels may show one to be the best.

    They are named by how they adapt. One that predicts the same as another is left out. They are
    fitted on samples only, because the user is waiting and labels will correct them anyway.
    """
    baseline, stored = loaded.models["baseline"], loaded.stored
    if (
        any(isinstance(one.head, GaussianProcessHead) for one in loaded.models.values())
        or len(stored.positions) < FEWEST_TARGET
        # The adapters need a source-only model that knows just the classes of the stored source.
        or loaded.summary.baseline_is_earlier
        or loaded.summary.own_network  # It could not take their heads.
        or OTHER in baseline.classes
        or loaded.task.for_refit(stored.labels)[0].classes != baseline.classes
    ):
        return {}
    target = {name: sample(rows, CANDIDATE_SAMPLE) for name, rows in stored.target.features.items()}
    source = stored.source.features["baseline"], stored.labels, stored.sample_domain
    data = FeatureSet(*source, target["baseline"], baseline.task, baseline.encoder.columns)
    data = replace(data, unlearnt=baseline.encoder.is_unlearnt).sampled(CANDIDATE_SAMPLE)
    known = [one.task.labels(one.on_features(target[name])) for name, one in loaded.models.items()]
    found = {}
    for adapter in [one for one in adapters_for(data.task).values() if one.suits(data)]:
        model = replace(baseline, head=adapter.fit(data, baseline.head))
        chosen = model.task.labels(model.on_features(data.target))
        if not any(np.array_equal(chosen, other) for other in known):
            known.append(chosen)
            found[adapter.description] = model
    return found


def _correct_classes(loaded: LoadedRun, items: LabelledItems) -> _Corrected:
    """Let the labels weigh and correct the run's two heads, and choose among their encoders."""
    summary, stored = loaded.summary, loaded.stored
    classes = loaded.task.extended(items.labels).classes
    if added := classes[len(summary.classes) :]:
        say(f"Learning new classes: {listing(added)}.")
    heads, owners = dict[str, list[Head]](), stored.source.owners
    for name in sorted(loaded.models, key=lambda name: name != loaded.delivered):
        heads.setdefault(owners[name], []).append(loaded.models[name].head)
    encoders = []
    for name, parts in heads.items():
        # A head fitted to these very items would make them look easy. Its parts never saw them.
        fitted = [head for head in parts if isinstance(head, GaussianProcessHead)]
        unfitted = fitted[0].parts if fitted and not items.fresh.all() else parts
        source = stored.source.features[name], stored.labels
        target = stored.target.features[name], items.features[name]
        # For a table, errors on the source show how far the classes overlap, which no label fixes.
        overlap = 0 if loaded.models[name].encoder.columns is None else 1 - summary.source_accuracy
        encoders.append(EncoderFeatures(unfitted, *source, *target, overlap))
    truth = class_numbers(items.labels, classes)
    if summary.own_network and loaded.model.encoder.architecture.has_fixed_head:
        raise AcclimateError(
            "update needs a network whose last layer is linear and has a bias, and yours has no "
            "such layer. You can still measure it on your labels, with acclimate audit."
        )
    as_linear = bool(summary.own_network)
    result = teach(encoders, truth, len(classes), np.flatnonzero(items.weights), as_linear)
    owner = list(heads)[result.encoder]
    on_target = result.head.probabilities(sample(stored.target.features[owner]))
    rule = settled(aim_of(summary), on_target, np.pad(summary.source_shares, (0, len(added))))
    rule = loaded.model.decision if as_linear else rule  # A checkpoint holds no threshold.
    model = Model(loaded.models[owner].encoder, result.head, Classification(classes, rule))
    return _Corrected(model, owner, result.tested, result.guesses)


def _correct_numbers(loaded: LoadedRun, items: LabelledItems) -> _Corrected:
    """Correct the delivered head. The other candidates start with no weight, but may gain some."""
    name, model, head = loaded.delivered, loaded.model, loaded.model.head
    owners = loaded.stored.source.owners
    if not isinstance(head, ResidualHead) and owners[name] == "baseline":
        alike = [other for other in loaded.models if other != name and owners[other] == "baseline"]
        others = [*map(loaded.models.__getitem__, alike), *other_candidates(loaded).values()]
        head = Blend((1.0, *[0.0] * len(others)), parts=(head, *(one.head for one in others)))
    task = as_regression(model.task.extended(items.labels))
    scores, target = task.transform.scores(items.labels), loaded.stored.target.features[name]
    measured = (model.encoder.columns or Columns()).measured(model.encoder.width)
    result = fit_correction(head, items.features[name], scores, target, measured)
    corrected, tested = replace(model, head=result.head, task=task), np.flatnonzero(items.weights)
    return _Corrected(corrected, name, tested, result.held_out[tested])


# Measuring


def _table(model: Model, predictions: np.ndarray) -> pd.DataFrame:
    """Return `predictions` as rows of a predictions file, the form in which the user's are too."""
    return model.task.table(np.arange(len(predictions)), predictions, bool(model.classes))


@dataclass(frozen=True)
class _Test:
    """Labelled items on which to score tables of predictions that were made without them."""

    items: LabelledItems
    scorer: Scorer
    classes: list[str]
    """With those that only the labels have."""

    def losses(self, table: pd.DataFrame) -> np.ndarray:
        return self.scorer.task.losses(table["label"].to_numpy(object), self.items.labels)

    def score(self, table: pd.DataFrame, *others: pd.DataFrame) -> Estimate:
        if self.classes:
            return self.scorer.score(
                intervals.share_interval(self.losses(table), self.items.weights)
            )
        return self.scorer.score_of_sample(self.losses(table), *map(self.losses, others))

    def gain(self, before: pd.DataFrame, after: pd.DataFrame) -> Interval | None:
        """Return the gain, or None if the labels have too few of a class that the metric needs."""
        weights, falls = self.items.weights, self.losses(before) - self.losses(after)
        if not self.classes:
            return intervals.student_interval(falls)
        if self.scorer.is_by_loss:
            return intervals.share_difference(falls, weights)
        copies = np.ceil(POPULATION * weights / weights.sum()).astype(int)
        rows = np.arange(len(copies)).repeat(copies)
        tables = {"baseline": before.iloc[rows], "adapted": after.iloc[rows]}
        models = {role: Predictions.of(table, self.classes) for role, table in tables.items()}
        aim, truth = aim_of(self.scorer.summary), class_numbers(self.items.labels, self.classes)
        strata, firsts = intervals.strata_of(weights)[rows], copies.cumsum() - copies
        found = metric_intervals(aim, models, strata, firsts, truth)
        return found["gain"] if found else None

    def needs_proof(self, gain: Interval | None) -> bool:
        """Return whether the updated model is delivered only if its `gain` is clearly above 0."""
        summary, labels = self.scorer.summary, self.items.labels
        if not self.classes:
            return gain is not None and gain.estimate < 0
        if self.scorer.is_by_loss or len(self.classes) > len(summary.classes):
            return False
        # A few labels seldom improve a ranking, or a class that they hardly contain.
        rule = summary.decision
        positives = len(labels) if rule.positive is None else np.sum(labels == rule.positive)
        return bool(rule.metric in RANKING or positives < ENOUGH_POSITIVES)

    def compared(self, gain: Interval | None, model: str, other: str) -> str:
        count = len(self.items.labels)
        if gain is None:
            return self.scorer.lacks_a_class(count)
        return f"Cross-validated on {count:,} labels, {self.scorer.compared(gain, model, other)}."


def _measured(
    loaded: LoadedRun, test: _Test, predictions: dict[str, np.ndarray], title: str
) -> LoadedRun:
    """Judge the run's two models by their `predictions` for the test, and deliver the better.

    The model that was to be delivered stays unless the labels show it to be worse. `title` is what
    the adapted model is called.
    """
    summary, other = loaded.summary, loaded.summary.baseline_title
    models, names = loaded.models, summary.models
    tables = {role: _table(models[name], predictions[name]) for role, name in names.items()}
    gain = test.gain(tables["baseline"], tables.get("adapted", tables["baseline"]))
    chance = gain.chance if gain else None
    role = _delivery(gain, needs_proof=summary.delivered == "baseline").role
    if role != summary.delivered:
        better = other if role == "baseline" else title
        choice = f"You get {better} model, because your labels show that it is better."
        summary = summary.changed(delivered=role, choice=choice)
        summary = _with_rule(summary, models[names[role]])
    summary = summary.changed(**test.score(tables[role], *tables.values()).stated)
    if test.items.user_predictions is not None:
        tables = {"baseline": test.items.user_predictions, "adapted": tables[role]}
        gain, title, other = test.gain(*tables.values()), "the delivered", "your"
    summary = summary.changed(
        verdict=gain.verdict if gain else "unsure",
        chance_helped=chance,
        reasons=[test.compared(gain, title, other)] if len(tables) > 1 else [],
        estimates={role: test.score(table, *tables.values()) for role, table in tables.items()},
        cross_validated=len(test.items.labels),
    )
    loaded = replace(loaded, summary=summary)
    return loaded if summary.classes else _calibrated(loaded, predictions, test.items.labels)


def _calibrated(loaded: LoadedRun, scores: dict[str, np.ndarray], labels: np.ndarray) -> LoadedRun:
    """Calibrate a number's prediction intervals on the labels, if there are enough of them."""
    truth, models = labels.astype(float), dict(loaded.models)
    if len(truth) >= fewest_to_calibrate(loaded.summary.level):
        for name, model in models.items():
            task = as_regression(model.task).calibrated(scores[name], truth)
            models[name] = replace(model, task=task)
    on_labels = evaluate_numbers(models[loaded.delivered].task, scores[loaded.delivered], truth)
    return replace(loaded, models=models).with_summary(on_labels=on_labels)
