"""The user's rule for flagging and accepting items, resolved to fixed thresholds.

The thresholds are set on the run's target, so an item's answer never depends on the others that
come with it. An audit of the run makes them bounds, and without one they are estimates. The
statistics are in `models.tasks.thresholds`. This module gathers their inputs and explains them.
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
"""What is suggested in the place of a rate of errors that cannot be bounded."""


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _percent(rate: float) -> str:
    return f"{100 * rate:g}%"


def check_has_classes(model: Model, run: Run, request: str) -> None:
    """Refuse `request`, an option or a method, if the model predicts a number."""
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
                raise AcclimateError(f"{_flag(keyword)} is {wanted}, not {shown}.")
        if len(stated := [flag for flag in self.flags if flag in FLAGGING]) > 1:
            raise AcclimateError(f"{' and '.join(stated)} each set the threshold. Give one.")
        if self.positive is not None and not stated:
            raise AcclimateError("--positive goes with --threshold, --flag-share or --min-recall.")
        if self.estimate and self.max_error is None and self.min_recall is None:
            raise AcclimateError("--estimate goes with --max-error or --min-recall.")

    @property
    def flags(self) -> list[str]:
        """The options that were given."""
        stated = (one.name for one in fields(self) if getattr(self, one.name) is not one.default)
        return list(map(_flag, stated))


class Flagging(Settings):
    """From which probability on an item gets the positive class."""

    positive: str
    threshold: float
    is_bound: bool = False
    """Whether an audit bounds the recall."""
    note: str


class Triage(Settings):
    """From which confidence on a prediction is accepted without review."""

    threshold: float | None
    """None if nothing is accepted."""
    is_bound: bool
    """Whether an audit bounds the errors. If not, their rate is an estimate."""
    note: str

    @property
    def least(self) -> float:
        """The threshold with room for rounding. Near 1, more would let in a crowd of others."""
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
        """Set the thresholds that `rule` asks for, and tell the user what they rest on."""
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
        """Return the model with the flagging threshold as its way of choosing a label."""
        if not self.flagging:
            return model
        positive = model.classes.index(self.flagging.positive)
        decision = thresholds.decision_at(self.flagging.threshold, positive, len(model.classes))
        decision = decision.model_copy(update={"metric": model.decision.metric})
        return replace(model, task=replace(model.task, decision=decision))  # type: ignore[type-var]


class _Evidence:
    """What a run has to set a threshold by: its model's predictions for the target, and any audit.

    Without a target, held-out source items stand in. Each part is read when it is first needed.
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
                f"The baseline's predictions in {self.run.folder} are your own model's, so there "
                "is nothing to set a threshold by for --model baseline."
            )
        if self.summary.counts.target:
            return Predicted.of_run(self.run, classes, self.role, shares)
        stored = StoredFeatures.of(self.run)
        if stored is None or not len(known := stored.held_out.probabilities):
            raise AcclimateError(
                f"{self.run.folder} has neither a target nor held-out items to set a threshold "
                "by. Adapt again, with a target."
            )
        every = np.pad(known, [(0, 0), (0, len(classes) - known.shape[1])])
        return Predicted.of(classes, every, self.model.decision, shares)

    def _recomputed(self) -> np.ndarray:
        """Predict the target again: from its stored features if they fit, or else from itself."""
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
                f"The run did not keep every class's probability for its target. {error} Give "
                "--threshold alone, or adapt again with --metric f1 and --positive."
            ) from error

    def probabilities(self, in_full: bool = False) -> np.ndarray:
        """Return every class's probability. The saved ones may lack classes, or digits."""
        saved = self.predicted.probabilities
        if saved is None or (in_full and self.summary.counts.target):
            self.predicted = replace(self.predicted, probabilities=(saved := self._recomputed()))
        return saved

    @cached_property
    def audit(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The items that it speaks for, their strata, the labelled among them, and the labels."""
        from acclimate.labels.sampling import audit_plan  # It is slow to load.

        labels = LabelRecord(self.run).target
        plan = audit_plan(self.run, labels)
        return plan.positions, plan.strata, *plan.answered(labels)

    @property
    def caveat(self) -> str:
        """What an estimate rests on."""
        if self.summary.measured:
            labels = counted(self.summary.measured.labelled, "audit label")
        elif self.summary.cross_validated:
            labels = f"{counted(self.summary.cross_validated, 'label')} that the run has learnt"
        else:
            return "That is an estimate, made without target labels, and can be far off."
        return f"That is an estimate and no bound, fitted to the accuracy on your {labels}."


# --threshold, --flag-share and --min-recall.


def _bounded_recall(
    evidence: _Evidence, name: str, scores: np.ndarray, recall: float
) -> tuple[float | None, str]:
    """Return the threshold at which the audit bounds the recall, if there is one, and a remark."""
    fewest = thresholds.fewest_labels(1 - recall)
    if not evidence.summary.measured:
        return None, f" A bound takes an audit that finds at least {fewest} items of {name!r}."
    kept, strata, drawn, truth = evidence.audit
    weights = stands_for(strata, drawn)
    is_positive = truth == name
    found = is_positive.sum()
    threshold = thresholds.bounded_recall_threshold(
        scores[kept], drawn[is_positive], weights[is_positive], recall
    )
    labels = f"{counted(len(drawn), 'audit label')}, {found:,} of them {name!r},"
    if threshold is None:
        more = max(fewest - found, found // 2, 1)
        return None, f" Your {labels} cannot bound it. That takes at least {more:,} more such."
    return threshold, (
        f" That is a bound: by your {labels} it finds at least {_percent(recall)} of them, with "
        f"{CONFIDENCE:.0%} confidence, in data like the run's target."
    )


def _threshold(
    rule: Rule, evidence: _Evidence, name: str, scores: np.ndarray, chances: np.ndarray
) -> tuple[float, bool, str]:
    """Return the threshold on `scores`, whether an audit bounds its recall, and a remark on it."""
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
            f"With {len(classes)} classes, {rule.flags[0]} needs --positive to name the class to "
            "flag."
        )
    name = classes[positive]
    try:
        probabilities = evidence.probabilities(in_full)
    except AcclimateError:
        if in_full or rule.threshold is None or rule.max_error is not None:
            raise
        note = f"An item is labelled {name!r} from a probability of {rule.threshold}."
        return Flagging(positive=name, threshold=rule.threshold, note=note)

    scores = probabilities[:, positive].astype(np.float64)
    chances = evidence.predicted.chances_of(positive, evidence.accuracy)
    threshold, is_bound, remark = _threshold(rule, evidence, name, scores, chances)
    cuts_near_one = scores[scores >= threshold].min(initial=1) > 1 - SATURATED
    cuts_near_zero = scores[scores < threshold].max(initial=0) < SATURATED
    if (cuts_near_one or cuts_near_zero) and not in_full:
        with suppress(AcclimateError):  # If the target is gone, six digits must do.
            return _flagging(rule, evidence, in_full=True)
    if cuts_near_one:
        scores = thresholds.against_runner_up(probabilities, positive)
        threshold, is_bound, remark = _threshold(rule, evidence, name, scores, chances)

    is_flagged = scores >= threshold
    flagged = f"{is_flagged.mean():.1%} of {evidence.called}"
    if rule.flag_share is not None and is_flagged.mean() > rule.flag_share + 1e-9:
        warn(
            f"The model gives its highest probability of {name!r} to {flagged}, and cannot rank "
            "those items. They are all flagged, which is more than the "
            f"{_percent(rule.flag_share)} that --flag-share asks for."
        )
    note = f"An item is labelled {name!r} from a probability of {threshold}, which flags {flagged}."
    if not is_bound and is_flagged.any():
        found = chances[is_flagged].sum()
        note += (
            f" Its recall is about {found / chances.sum():.0%} and its precision about "
            f"{found / is_flagged.sum():.0%}. {evidence.caveat}"
        )
    return Flagging(positive=name, threshold=threshold, is_bound=is_bound, note=note + remark)


# --max-error.


def _triage(evidence: _Evidence, predicted: Predicted, max_error: float, estimate: bool) -> Triage:
    """Set the threshold by the audit if there is one, unless the user asks for the `estimate`."""
    summary, rate, sample = evidence.summary, _percent(max_error), None
    kept = np.arange(len(predicted.chosen))
    if summary.measured:
        kept, strata, drawn, truth = evidence.audit
        sample = thresholds.Sample(strata, drawn, predicted.labels[kept[drawn]] != truth)
        labels = counted(len(drawn), "audit label")
    # Labels other than the model's usual ones cost the accuracy that it expects them to.
    cost = predicted.error_chances(None).mean() - evidence.predicted.error_chances(None).mean()
    confidence = predicted.priority[kept]
    # A bound must order its tests by chances that the audit's labels had no part in.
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
        said = [f"No prediction seems sure enough for at most {rate} errors.", evidence.caveat]
    elif not is_bound and guess is not None:
        said = [
            f"The accepted predictions, {share(guess)} of {evidence.called}, are estimated to hold "
            f"at most {rate} errors. {evidence.caveat}"
        ]
        if sample:
            errors = thresholds.bound_for(confidence >= guess, sample)
            said.append(f"Those labels bound this group's errors by about {errors:.1%}.")
    elif bound is not None:
        said = [
            f"By your {labels}, at most {rate} of the accepted predictions are wrong, with "
            f"{CONFIDENCE:.0%} confidence. That is a bound, and holds for data like the run's "
            f"target, of which it accepts {share(bound)}."
        ]
    else:
        said = [
            f"Your {labels} cannot bound the errors of any group of predictions by {rate}, so all "
            "are for review."
        ]
        for looser in (one for one in ROUND_RATES if one > max_error):
            if (threshold := bounded(looser)) is not None:
                said.append(f"They can bound {_percent(looser)}, which accepts {share(threshold)}.")
                break
            if looser == ROUND_RATES[-1]:
                said.append(f"Nor can they bound {_percent(looser)}.")
        if guess is not None:
            said.append(f"With --estimate, which is no bound, {share(guess)} pass.")
    if bound is None:
        more = thresholds.more_labels_needed(confidence, chances, sample, max_error)
        said.append(_labels_needed(evidence, more, rate))
    return Triage(threshold=bound if is_bound else guess, is_bound=is_bound, note=" ".join(said))


def _labels_needed(evidence: _Evidence, more: int | None, rate: str) -> str:
    """Say how to get the `more` labels that a bound of `rate` should take."""
    summary = evidence.summary
    if not summary.counts.target:
        return "A bound takes a run with a target, and an audit."
    if more is None:
        return f"Even labelling all of the target is not expected to bound {rate}."
    size = more + (summary.audit.labelled if summary.audit else 0)
    labels = counted(more, "more label" if summary.measured else "new label")
    again = command("audit", evidence.run.folder, "--size", size)
    return f"A bound of {rate} should take about {labels}: {again}"
