"""Turning the user's rule for flagging and accepting items into fixed thresholds.

The thresholds are set once, on the run's target, so an item's answer never depends on the other
items in its batch. Without an audit, the recall or error rate at a threshold is an estimate. With
one it is a confidence bound, which messages call a guarantee. The statistics are in
`models.tasks.thresholds`. This module gathers their inputs and explains the result to the user.
"""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np

from acclimate.console import command, counted, say, warn, warning_only_if
from acclimate.data.label_files import OTHER
from acclimate.errors import AcclimateError
from acclimate.labels.intervals import stands_for
from acclimate.modalities.prediction import predictions_of
from acclimate.models.model import Model
from acclimate.models.tasks import thresholds
from acclimate.models.tasks.metrics import checked_positive
from acclimate.models.tasks.thresholds import CONFIDENCE, ROUNDING, SATURATED
from acclimate.settings import Settings
from acclimate.store import target
from acclimate.store.features import StoredFeatures
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run, Which
from acclimate.store.target import Predicted

ACCEPT, REVIEW = "accept", "review"
FLAGGING = {"--threshold", "--flag-share", "--min-recall"}
EXAMPLES = {
    "threshold": "a probability between 0 and 1, such as 0.3",
    "flag_share": "a share between 0 and 1, such as 0.1 for 10%",
    "min_recall": "a share between 0 and 1, such as 0.9 for 90%",
    "max_error": "a share between 0 and 1, such as 0.05 for 5%",
}
SAME_CONFIDENCE = 1e-3
ROUND_RATES = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
"""The error rates to suggest when an audit cannot guarantee the one that the user asked for."""


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _percent(rate: float) -> str:
    return f"{100 * rate:g}%"


def check_has_classes(model: Model, run: Run, request: str) -> None:
    """Raise an error if the model predicts a number. `request` names the option or the method."""
    if not model.classes:
        raise AcclimateError(
            f"{request} needs classes, and {run.folder} is a regression: it predicts a number."
        )


@dataclass(frozen=True)
class Rule:
    """What the user asks for. `Predictor.predict` describes the fields."""

    threshold: float | None = None
    flag_share: float | None = None
    min_recall: float | None = None
    max_error: float | None = None
    positive: object = None
    estimate: bool = False

    def __post_init__(self) -> None:
        for keyword, wanted in EXAMPLES.items():
            value = getattr(self, keyword)
            is_share = isinstance(value, Real) and 0 < float(value) < 1
            if not (value is None or is_share or (keyword == "threshold" and value in (0, 1))):
                shown = f"{value:g}" if isinstance(value, Real) else repr(value)
                raise AcclimateError(f"{_flag(keyword)} must be {wanted}, not {shown}.")
        if len(stated := [flag for flag in self.flags if flag in FLAGGING]) > 1:
            raise AcclimateError(f"{' and '.join(stated)} each set the threshold. Give only one.")
        if self.positive is not None and not stated:
            raise AcclimateError("--positive needs --threshold, --flag-share or --min-recall.")
        if self.estimate and self.max_error is None and self.min_recall is None:
            raise AcclimateError("--estimate needs --max-error or --min-recall.")

    @property
    def flags(self) -> list[str]:
        """The options that were given."""
        stated = (one.name for one in fields(self) if getattr(self, one.name) is not one.default)
        return list(map(_flag, stated))


class Flagging(Settings):
    """An item gets the `positive` class if its probability of it is at least `threshold`."""

    positive: str
    threshold: float
    is_bound: bool = False
    """Whether an audit guarantees the recall."""
    note: str


class Triage(Settings):
    """A prediction is accepted without review if its confidence is at least `threshold`."""

    threshold: float | None
    """None if nothing is accepted."""
    is_bound: bool
    """Whether an audit guarantees the error rate. If not, that rate is an estimate."""
    note: str

    @property
    def least(self) -> float:
        """The lowest confidence that is accepted: the threshold minus a margin for rounding.

        The margin is smaller near 1, where many items have almost the same confidence.
        """
        if self.threshold is None:
            return np.inf
        return self.threshold - (ROUNDING / 2 if self.threshold > 1 - SATURATED else ROUNDING)

    def actions(self, labels: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        return np.where((confidence >= self.least) & (labels != OTHER), ACCEPT, REVIEW)


class OperatingPoint(Settings):
    flagging: Flagging | None = None
    triage: Triage | None = None

    @classmethod
    def resolved(cls, rule: Rule, run: Run, which: Which, model: Model) -> Self:
        """Set the thresholds that `rule` asks for, and explain them to the user."""
        if not rule.flags:
            return cls()
        check_has_classes(model, run, rule.flags[0])
        evidence, point = _Evidence(run, which, model), cls()
        if FLAGGING.intersection(rule.flags):
            point = cls(flagging=_flagging(rule, evidence))
        if rule.max_error is not None:
            predicted = evidence.predicted
            if point.flagging:  # That changes the labels whose errors are counted.
                decision, every = point.applied_to(model).decision, evidence.probabilities()
                predicted = Predicted.of(model.classes, every, decision, predicted.shares)
            triage = _triage(evidence, predicted, rule.max_error, rule.estimate)
            point = cls(flagging=point.flagging, triage=triage)
        for note in point.notes:
            say(note)
        return point

    @property
    def notes(self) -> list[str]:
        return [part.note for part in (self.flagging, self.triage) if part]

    def applied_to(self, model: Model) -> Model:
        """Return a copy of the model that chooses its labels by the flagging threshold."""
        if not self.flagging:
            return model
        positive = model.classes.index(self.flagging.positive)
        decision = thresholds.decision_at(self.flagging.threshold, positive, len(model.classes))
        decision = decision.model_copy(update={"metric": model.decision.metric})
        return replace(model, task=replace(model.task, decision=decision))  # type: ignore[type-var]


class _Evidence:
    """The data on which thresholds are set: the model's predictions for the target, and any audit.

    A run without a target uses held-out source items instead. Each part is read on first use.
    """

    def __init__(self, run: Run, which: Which, model: Model) -> None:
        self.run, self.model, self.summary = run, model, (summary := run.summary())
        self.role = summary.delivered if which == "delivered" else which
        self.called = "the run's target" if summary.counts.target else "the held-out source items"
        self.accuracy = self.accuracy_before_audit = None
        if summary.counts.target:
            self.accuracy = target.best_known_accuracy(summary, self.role)
            self.accuracy_before_audit = summary.estimates[self.role].accuracy

    @cached_property
    def predicted(self) -> Predicted:
        classes, shares = self.model.classes, target.usual_shares(self.summary, self.role)
        if self.role == "baseline" and self.summary.own_model:
            raise AcclimateError(
                f"The baseline in {self.run.folder} is a file of your own model's predictions, so "
                "acclimate cannot set a threshold for it. Use --model adapted."
            )
        if self.summary.counts.target:
            return Predicted.of_run(self.run, classes, self.role, shares)
        stored = StoredFeatures.of(self.run)
        if stored is None or not len(known := stored.held_out.probabilities):
            raise AcclimateError(
                f"{self.run.folder} has no target and no held-out source items, so there is no "
                "data on which to set a threshold. Run adapt again with a target."
            )
        every = np.pad(known, [(0, 0), (0, len(classes) - known.shape[1])])
        return Predicted.of(classes, every, self.model.decision, shares)

    def _recomputed(self) -> np.ndarray:
        """Predict the target again, from its stored features if those give the saved results."""
        stored, saved = StoredFeatures.of(self.run), self.predicted.confidence
        if stored and len(stored.positions) == len(saved):
            again = self.model.on_features(stored.target.features[self.summary.models[self.role]])
            if np.abs(self.model.decision.confidence(again) - saved).max() < SAME_CONFIDENCE:
                return again
        try:
            with warning_only_if(lambda _: False):  # The run has given them already.
                return predictions_of(self.model, target.read_target(self.run)).values
        except AcclimateError as error:
            raise AcclimateError(
                "This rule needs the probability of every class for the run's target. The run did "
                f"not store them, and its target cannot be read again. {error} Use only "
                "--threshold, or run adapt again with --metric f1 and --positive."
            ) from error

    def probabilities(self, in_full: bool = False) -> np.ndarray:
        """Return every class's probability. `in_full` asks for more than the saved six digits."""
        saved = self.predicted.probabilities
        if saved is None or (in_full and self.summary.counts.target):
            self.predicted = replace(self.predicted, probabilities=(saved := self._recomputed()))
        return saved

    @cached_property
    def audit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The items that the audit sampled from, their strata, the labelled ones, and labels."""
        from acclimate.labels.sampling import audit_plan  # It is slow to load.

        labels = LabelRecord(self.run).target
        plan = audit_plan(self.run, labels)
        return plan.positions, plan.strata, *plan.answered(labels)

    @property
    def caveat(self) -> str:
        """Two sentences that say that a figure is an estimate, and where it comes from."""
        warning = "This is an estimate, not a guarantee."
        if self.summary.measured:
            labels = f"your {counted(self.summary.measured.labelled, 'audit label')}"
        elif self.summary.cross_validated:
            labels = f"the {counted(self.summary.cross_validated, 'target label')} in this run"
        else:
            return f"{warning} It was made without target labels, so it can be far off."
        return f"{warning} It uses the model's confidence, adjusted to its accuracy on {labels}."


# --threshold, --flag-share and --min-recall.


def _bounded_recall(
    evidence: _Evidence, name: str, scores: np.ndarray, recall: float
) -> tuple[float | None, str]:
    """Return the threshold at which the audit guarantees the recall, or None, and a remark."""
    fewest = thresholds.fewest_labels(1 - recall)
    if not evidence.summary.measured:
        return None, f" A guarantee needs an audit with at least {fewest} items labelled {name!r}."
    kept, strata, drawn, truth = evidence.audit
    weights = stands_for(strata, drawn)
    is_positive = truth == name
    found = is_positive.sum()
    threshold = thresholds.bounded_recall_threshold(
        scores[kept], drawn[is_positive], weights[is_positive], recall
    )
    labels = f" Your audit has {counted(len(drawn), 'label')}, including {found:,} of {name!r}."
    if threshold is None:
        more = max(fewest - found, found // 2, 1)
        return None, f"{labels} A guarantee needs at least {more:,} more of that class."
    return threshold, (
        f"{labels} They guarantee, with {CONFIDENCE:.0%} confidence, that at least "
        f"{_percent(recall)} of the items of that class are flagged, in data like the run's target."
    )


def _threshold(
    rule: Rule, evidence: _Evidence, name: str, scores: np.ndarray, chances: np.ndarray
) -> tuple[float, bool, str]:
    """Return the threshold on `scores`, whether an audit guarantees its recall, and a remark."""
    if rule.threshold is not None:
        return rule.threshold, False, ""
    if rule.flag_share is not None:
        return thresholds.threshold_for_share(scores, rule.flag_share), False, ""
    recall = rule.min_recall
    assert recall is not None
    bound, remark = (None, "") if rule.estimate else _bounded_recall(evidence, name, scores, recall)
    if bound is None:
        return thresholds.threshold_for_recall(scores, chances, recall), False, remark
    return bound, True, remark


def _flagging(rule: Rule, evidence: _Evidence, in_full: bool = False) -> Flagging:
    """Set the threshold. `in_full` sets it on recomputed probabilities, with all their digits."""
    classes, positive = evidence.model.classes, target.positive_class(evidence.summary)
    if rule.positive is not None:
        positive = checked_positive(rule.positive, classes)
    elif positive is None:
        raise AcclimateError(
            f"With {len(classes)} classes, {rule.flags[0]} needs --positive: the class to flag."
        )
    name = classes[positive]
    try:
        probabilities = evidence.probabilities(in_full)
    except AcclimateError:
        if in_full or rule.threshold is None or rule.max_error is not None:
            raise
        note = f"Items with a probability of at least {rule.threshold} for {name!r} get that label."
        return Flagging(positive=name, threshold=rule.threshold, note=note)

    scores = probabilities[:, positive].astype(np.float64)
    chances = evidence.predicted.chances_of(positive, evidence.accuracy)
    threshold, is_bound, remark = _threshold(rule, evidence, name, scores, chances)
    cuts_near_one = scores[scores >= threshold].min(initial=1) > 1 - SATURATED
    cuts_near_zero = scores[scores < threshold].max(initial=0) < SATURATED
    if (cuts_near_one or cuts_near_zero) and not in_full:
        with suppress(AcclimateError):  # If the target is gone, use the saved six digits.
            return _flagging(rule, evidence, in_full=True)
    if cuts_near_one:
        scores = thresholds.against_runner_up(probabilities, positive)
        threshold, is_bound, remark = _threshold(rule, evidence, name, scores, chances)

    is_flagged = scores >= threshold
    flagged = f"{is_flagged.mean():.1%} of {evidence.called}"
    if rule.flag_share is not None and is_flagged.mean() > rule.flag_share + 1e-9:
        warn(
            f"The model gives the same highest probability of {name!r} to {flagged}, so it cannot "
            "rank those items. They are all flagged, which is more than the "
            f"{_percent(rule.flag_share)} that --flag-share asks for."
        )
    note = f"Items with a probability of at least {threshold} for {name!r} get that label."
    note += f" This flags {flagged}."
    if not is_bound and is_flagged.any():
        found = chances[is_flagged].sum()
        note += (
            f" The recall should be about {found / chances.sum():.0%} (the share of that class "
            f"that is flagged), and the precision about {found / is_flagged.sum():.0%} (the share "
            f"of flagged items that are correct). {evidence.caveat}"
        )
    return Flagging(positive=name, threshold=threshold, is_bound=is_bound, note=note + remark)


# --max-error.


def _triage(evidence: _Evidence, predicted: Predicted, max_error: float, estimate: bool) -> Triage:
    """Set the threshold for accepting, from any audit unless the user asks for the `estimate`."""
    summary, rate, sample = evidence.summary, _percent(max_error), None
    kept = np.arange(len(predicted.chosen))
    if summary.measured:
        kept, strata, drawn, truth = evidence.audit
        sample = thresholds.Sample(strata, drawn, predicted.labels[kept[drawn]] != truth)
        labels = counted(len(drawn), "audit label")
    # A flagging rule changes some labels. Lower the accuracy by the loss that the model expects.
    cost = predicted.error_chances(None).mean() - evidence.predicted.error_chances(None).mean()
    confidence = predicted.priority[kept]
    # A bound is valid only if the order of its tests does not depend on the audit's labels.
    chances, chances_before_audit = (
        predicted.error_chances(None if accuracy is None else accuracy - cost)[kept]
        for accuracy in (evidence.accuracy, evidence.accuracy_before_audit)
    )

    def share(threshold: float) -> str:
        return f"{np.mean(confidence >= threshold):.0%}"

    def bounded(rate: float) -> float | None:
        if sample is None:
            return None
        return thresholds.bounded_threshold(confidence, chances_before_audit, sample, rate)

    guess = thresholds.estimated_threshold(confidence, chances, max_error)
    bound, is_bound = bounded(max_error), sample is not None and not estimate
    if not is_bound and guess is None:
        said = [
            "Every item is marked for review, because no prediction seems confident enough for an "
            f"error rate of at most {rate}. {evidence.caveat}"
        ]
    elif not is_bound and guess is not None:
        said = [
            f"The most confident predictions are accepted: {share(guess)} of {evidence.called}. At "
            f"most {rate} of those are expected to be wrong. {evidence.caveat}"
        ]
        if sample:
            errors = thresholds.bound_for(confidence >= guess, sample)
            said.append(f"Those labels show that up to about {errors:.1%} could be wrong.")
    elif bound is not None:
        said = [
            f"Your {labels} guarantee, with {CONFIDENCE:.0%} confidence, that at most {rate} of "
            "the accepted predictions are wrong. This holds for data like the run's target, where "
            f"{share(bound)} of the predictions are accepted."
        ]
    else:
        said = [
            f"Your {labels} cannot guarantee an error rate of at most {rate} at any threshold, so "
            "every item is marked for review."
        ]
        for looser in (one for one in ROUND_RATES if one > max_error):
            if (threshold := bounded(looser)) is not None:
                said.append(f"With --max-error {looser}, {share(threshold)} would be accepted.")
                break
            if looser == ROUND_RATES[-1]:
                said.append(f"They cannot guarantee even {_percent(looser)}.")
        if guess is not None:
            said.append(f"With --estimate, {share(guess)} would be accepted, without a guarantee.")
    if bound is None:
        more = thresholds.more_labels_needed(confidence, chances, sample, max_error)
        said.append(_labels_needed(evidence, more, rate))
    return Triage(threshold=bound if is_bound else guess, is_bound=is_bound, note=" ".join(said))


def _labels_needed(evidence: _Evidence, more: int | None, rate: str) -> str:
    """Return a sentence on how to get the `more` labels that would guarantee the error `rate`."""
    summary = evidence.summary
    if not summary.counts.target:
        return "For a guarantee, run adapt with a target, and then audit that run."
    if more is None:
        return f"Even labelling all of the target is unlikely to guarantee at most {rate} errors."
    size = more + (summary.audit.labelled if summary.audit else 0)
    labels = counted(more, "more label" if summary.measured else "new label")
    again = command("audit", evidence.run.folder, "--size", size)
    return f"To guarantee at most {rate} errors, you need about {labels}. Run: {again}"
