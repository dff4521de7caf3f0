"""The user's rule for flagging and accepting, resolved to fixed thresholds on the run's target."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np

from acclimate.console import command, counted, warn, warning_only_if
from acclimate.data.label_files import OTHER
from acclimate.errors import AcclimateError
from acclimate.modalities.prediction import predictions_of
from acclimate.models.model import Model
from acclimate.models.tasks import thresholds as flagging
from acclimate.models.tasks import thresholds as triage
from acclimate.models.tasks.decision import checked_positive
from acclimate.models.tasks.metrics import Decision
from acclimate.models.tasks.thresholds import CONFIDENCE, ROUNDING, SATURATED
from acclimate.settings import Settings
from acclimate.store.features import Stored
from acclimate.store.labels import LabelRecord
from acclimate.store.run import Run, Which
from acclimate.store.summary import Role
from acclimate.store.target import (
    Predicted,
    best_known_accuracy,
    positive_class,
    read_target,
    usual_shares,
)

# What a run has to set a threshold by: its model's predictions for the target, and any audit.

SAME_CONFIDENCE = 1e-3


@dataclass(frozen=True)
class Audited:
    kept: np.ndarray
    """The positions of the items that the audit speaks for."""
    strata: np.ndarray
    """One for each of those."""
    drawn: np.ndarray
    """The labelled ones, as positions among them."""
    truth: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """How many items each label stands for."""
        own = self.strata[self.drawn]
        return np.asarray(np.bincount(self.strata)[own] / np.bincount(own)[own])


class Evidence:
    """Each part is read when first needed. Without a target, held-out source items stand in."""

    def __init__(self, run: Run, which: Which, model: Model) -> None:
        self.run, self.summary, self._model = run, run.summary(), model
        self.classes, self.has_target = model.classes, self.summary.counts.target > 0
        self.called = "the run's target" if self.has_target else "the held-out source items"
        self._role: Role = self.summary.delivered if which == "delivered" else which
        self.shares = usual_shares(self.summary, self._role)

    @cached_property
    def predicted(self) -> Predicted:
        if self._role == "baseline" and self.summary.own_model:
            raise AcclimateError(
                f"The baseline's predictions in {self.run.folder} are your own model's, so there "
                "is nothing to set a threshold by for --model baseline."
            )
        if self.has_target:
            return Predicted.of_run(self.run, self.classes, self._role, self.shares)
        stored = Stored.of(self.run)
        if stored is None or not len(known := stored.held_out.probabilities):
            raise AcclimateError(
                f"{self.run.folder} has neither a target nor held-out items to set a threshold "
                "by. Adapt again, with a target."
            )
        every = np.pad(known, [(0, 0), (0, len(self.classes) - known.shape[1])])
        return Predicted.of(self.classes, every, self._model.decision, self.shares)

    def _recomputed(self) -> np.ndarray:
        """From the stored features if they give the saved predictions, or else from the target."""
        stored, saved = Stored.of(self.run), self.predicted.confidence
        if stored and len(stored.positions) == len(saved):
            again = self._model.on_features(stored.target.features[self.summary.models[self._role]])
            if np.abs(self._model.decision.confidence(again) - saved).max() < SAME_CONFIDENCE:
                return again
        try:
            with warning_only_if(lambda _: False):  # The run has given them already.
                return predictions_of(self._model, read_target(self.run)).values
        except AcclimateError as error:
            raise AcclimateError(
                f"The run did not keep every class's probability for its target. {error} Give "
                "--threshold alone, or adapt again with --metric f1 and --positive."
            ) from error

    @cached_property
    def in_full(self) -> Predicted:
        if self.predicted.probabilities is not None:
            return self.predicted
        return Predicted.of(self.classes, self._recomputed(), self._model.decision, self.shares)

    def recompute_probabilities(self) -> bool:
        """Replace the saved probabilities, which have six digits. Return whether they changed."""
        if not self.has_target or self.in_full is not self.predicted:
            return False
        with suppress(AcclimateError):  # The target is gone, so the saved ones must do.
            self.in_full = replace(self.predicted, probabilities=self._recomputed())
        return self.in_full is not self.predicted

    @property
    def probabilities(self) -> np.ndarray:
        assert self.in_full.probabilities is not None
        return self.in_full.probabilities

    @property
    def has_probabilities(self) -> bool:
        try:
            return self.in_full is not None
        except AcclimateError:
            return False

    @property
    def accuracy_before_audit(self) -> float | None:
        """An audit leaves it as it was, which a bound relies on."""
        return self.summary.estimates[self._role].accuracy if self.has_target else None

    @property
    def best_known_accuracy(self) -> float | None:
        return best_known_accuracy(self.summary, self._role) if self.has_target else None

    @cached_property
    def audit(self) -> Audited | None:
        if not self.summary.measured:
            return None
        from acclimate.labels.sampling import plan_of  # It is slow to load.

        labels = LabelRecord(self.run).target
        plan = plan_of(self.run, labels)
        return Audited(plan.positions, plan.strata, *plan.labelled(labels))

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


# `--max-error`: a threshold that the run's audit bounds if it has one, else an estimated one.

ACCEPT, REVIEW = "accept", "review"
ROUND_RATES = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
"""What is suggested in the place of a rate that cannot be bounded."""


class Triage(Settings):
    threshold: float | None
    """The least confidence that is accepted. None if nothing is."""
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


def _percent(rate: float) -> str:
    return f"{100 * rate:g}%"


@dataclass(frozen=True)
class _Items:
    """Of the target, or of the part of it that an audit speaks for."""

    confidence: np.ndarray
    chances: np.ndarray
    """Of an error, by all that is known."""
    chances_before_audit: np.ndarray
    sample: triage.Sample | None

    def share(self, threshold: float) -> str:
        return f"{np.mean(self.confidence >= threshold):.0%}"

    def bounded(self, max_error: float) -> float | None:
        assert self.sample
        return triage.bounded_threshold(
            self.confidence, self.chances_before_audit, self.sample, max_error
        )


def _sample(audit: Audited, predicted: Predicted) -> triage.Sample:
    labels = np.array(predicted.classes, object)[predicted.chosen[audit.kept[audit.drawn]]]
    return triage.Sample(audit.strata, audit.drawn, labels != audit.truth)


def _items(evidence: Evidence, decision: Decision | None) -> _Items:
    usual = predicted = evidence.predicted
    if decision:
        predicted = Predicted.of(
            evidence.classes, evidence.probabilities, decision, evidence.shares
        )
    # Other labels cost the accuracy that the model expects them to.
    cost = float(predicted.error_chances(None).mean() - usual.error_chances(None).mean())
    audit = evidence.audit
    kept = audit.kept if audit else slice(None)
    chances, before = (
        predicted.error_chances(None if accuracy is None else accuracy - cost)[kept]
        for accuracy in (evidence.best_known_accuracy, evidence.accuracy_before_audit)
    )
    sample = _sample(audit, predicted) if audit else None
    return _Items(predicted.priority[kept], chances, before, sample)


def _labels_needed(evidence: Evidence, items: _Items, max_error: float) -> str:
    if not evidence.has_target:
        return "A bound takes a run with a target, and an audit."
    more = triage.more_labels_needed(items.confidence, items.chances, items.sample, max_error)
    if more is None:
        return f"Even labelling all of the target is not expected to bound {_percent(max_error)}."
    size = more + (evidence.summary.audit.labelled if evidence.summary.audit else 0)
    labels = counted(more, "more label" if items.sample else "new label")
    return (
        f"A bound of {_percent(max_error)} should take about {labels}: "
        f"{command('audit', evidence.run.folder, '--size', size)}"
    )


def _estimated(evidence: Evidence, items: _Items, max_error: float) -> Triage:
    threshold = triage.estimated_threshold(items.confidence, items.chances, max_error)
    if threshold is None:
        said = [f"No prediction seems sure enough for at most {_percent(max_error)} errors."]
    else:
        said = [
            f"The accepted predictions, {items.share(threshold)} of {evidence.called}, are "
            f"estimated to hold at most {_percent(max_error)} errors."
        ]
    said.append(evidence.caveat)
    if items.sample and threshold is not None:
        bound = triage.bound_for(items.confidence >= threshold, items.sample)
        said.append(f"Those labels bound this group's errors by about {bound:.1%}.")
    if not (items.sample and items.bounded(max_error) is not None):
        said.append(_labels_needed(evidence, items, max_error))
    return Triage(threshold=threshold, is_bound=False, note=" ".join(said))


def _what_can_be_bounded(items: _Items, above: float) -> str:
    for rate in ROUND_RATES:
        if rate > above and (threshold := items.bounded(rate)) is not None:
            return f"They can bound {_percent(rate)}, which accepts {items.share(threshold)}."
    return f"Nor can they bound {_percent(ROUND_RATES[-1])}." if above < ROUND_RATES[-1] else ""


def _bounded(evidence: Evidence, items: _Items, max_error: float) -> Triage:
    assert items.sample
    labels, rate = counted(len(items.sample.positions), "audit label"), _percent(max_error)
    if (threshold := items.bounded(max_error)) is not None:
        note = (
            f"By your {labels}, at most {rate} of the accepted predictions are wrong, with "
            f"{triage.CONFIDENCE:.0%} confidence. That is a bound, and holds for data like the "
            f"run's target, of which it accepts {items.share(threshold)}."
        )
        return Triage(threshold=threshold, is_bound=True, note=note)
    guess = triage.estimated_threshold(items.confidence, items.chances, max_error)
    said = [
        f"Your {labels} cannot bound the errors of any group of predictions by {rate}, so all are "
        "for review.",
        _what_can_be_bounded(items, max_error),
        "" if guess is None else f"With --estimate, which is no bound, {items.share(guess)} pass.",
        _labels_needed(evidence, items, max_error),
    ]
    return Triage(threshold=None, is_bound=True, note=" ".join(filter(None, said)))


def triage_for(
    evidence: Evidence, decision: Decision | None, max_error: float, estimate: bool
) -> Triage:
    """`decision` gives the labels, if not the model's own. `estimate` passes over a bound."""
    items = _items(evidence, decision)
    return (_bounded if items.sample and not estimate else _estimated)(evidence, items, max_error)


# The user's rule for flagging and accepting, resolved to fixed thresholds on the run's target.
#
# An item's answer therefore never depends on the others that come with it.

FLAGGING = ("threshold", "flag_share", "min_recall")
EXAMPLES = {
    "threshold": "a probability between 0 and 1, such as 0.3",
    "flag_share": "a share between 0 and 1, such as 0.1 for 10%",
    "min_recall": "a share between 0 and 1, such as 0.9 for 90%",
    "max_error": "a share between 0 and 1, such as 0.05 for 5%",
}


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def check_has_classes(model: Model, run: Run, request: str) -> None:
    """Refuse `request`, an option or a method, if the model predicts a number."""
    if not model.classes:
        raise AcclimateError(
            f"{request} needs classes, and {run.folder} is a regression: it predicts a number."
        )


@dataclass(frozen=True)
class Rule:
    """As the user states it. `Classifier.predict` describes the fields."""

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
        stated = [_flag(keyword) for keyword in FLAGGING if getattr(self, keyword) is not None]
        if len(stated) > 1:
            raise AcclimateError(f"{' and '.join(stated)} each set the threshold. Give one.")
        if self.positive is not None and not stated:
            raise AcclimateError("--positive goes with --threshold, --flag-share or --min-recall.")
        if self.estimate and self.max_error is None and self.min_recall is None:
            raise AcclimateError("--estimate goes with --max-error or --min-recall.")

    @property
    def flags(self) -> list[str]:
        stated = (one.name for one in fields(self) if getattr(self, one.name) is not one.default)
        return list(map(_flag, stated))

    @property
    def sets_threshold(self) -> bool:
        return any(getattr(self, keyword) is not None for keyword in FLAGGING)


class Flagging(Settings):
    positive: str
    threshold: float
    is_bound: bool = False
    """Whether an audit bounds the recall."""
    note: str

    def applied_to(self, decision: Decision, classes: tuple[str, ...]) -> Decision:
        rule = flagging.decision_at(self.threshold, classes.index(self.positive), len(classes))
        return rule.model_copy(update={"metric": decision.metric})


def _positive(rule: Rule, evidence: Evidence) -> int:
    if rule.positive is not None:
        return checked_positive(rule.positive, evidence.classes)
    if (usual := positive_class(evidence.summary)) is None:
        raise AcclimateError(
            f"With {len(evidence.classes)} classes, {rule.flags[0]} needs --positive to name the "
            "class to flag."
        )
    return usual


def _bounded_recall(
    evidence: Evidence, positive: int, scores: np.ndarray, recall: float
) -> tuple[float | None, str]:
    """The threshold if the audit gives one, and what is to be said either way."""
    fewest, name = flagging.fewest_positives(recall), evidence.classes[positive]
    if (audit := evidence.audit) is None:
        return None, f" A bound takes an audit that finds at least {fewest} items of {name!r}."
    is_positive = audit.truth == name
    threshold = flagging.bounded_recall_threshold(
        scores[audit.kept], audit.drawn[is_positive], audit.weights[is_positive], recall
    )
    labels = f"{counted(len(audit.drawn), 'audit label')}, {is_positive.sum():,} of them {name!r},"
    if threshold is None:
        more = max(fewest - is_positive.sum(), is_positive.sum() // 2, 1)
        return None, f" Your {labels} cannot bound it. That takes at least {more:,} more such."
    return threshold, (
        f" That is a bound: by your {labels} it finds at least {100 * recall:g}% of them, with "
        f"{CONFIDENCE:.0%} confidence, in data like the run's target."
    )


def _threshold(
    rule: Rule, evidence: Evidence, positive: int, scores: np.ndarray, chances: np.ndarray
) -> tuple[float, bool, str]:
    """Return the threshold on `scores`, whether an audit bounds its recall, and a remark on it."""
    if rule.threshold is not None:
        return rule.threshold, False, ""
    if rule.flag_share is not None:
        return flagging.threshold_for_share(scores, rule.flag_share), False, ""
    assert rule.min_recall is not None
    remark = ""
    if not rule.estimate:
        bounded, remark = _bounded_recall(evidence, positive, scores, rule.min_recall)
        if bounded is not None:
            return bounded, True, remark
    return flagging.threshold_for_recall(scores, chances, rule.min_recall), False, remark


def _flagging(rule: Rule, evidence: Evidence) -> Flagging:
    positive = _positive(rule, evidence)
    name = evidence.classes[positive]
    if rule.threshold is not None and not evidence.has_probabilities:
        note = f"An item is labelled {name!r} from a probability of {rule.threshold}."
        return Flagging(positive=name, threshold=rule.threshold, note=note)
    scores = evidence.probabilities[:, positive].astype(np.float64)
    chances = evidence.in_full.chances_of(positive, evidence.best_known_accuracy)
    threshold, is_bound, remark = _threshold(rule, evidence, positive, scores, chances)
    cuts_near_one = scores[scores >= threshold].min(initial=1) > 1 - flagging.SATURATED
    cuts_near_zero = scores[scores < threshold].max(initial=0) < flagging.SATURATED
    if (cuts_near_one or cuts_near_zero) and evidence.recompute_probabilities():
        return _flagging(rule, evidence)
    if cuts_near_one:
        scores = flagging.against_runner_up(evidence.probabilities, positive)
        threshold, is_bound, remark = _threshold(rule, evidence, positive, scores, chances)
    is_flagged = scores >= threshold
    if rule.flag_share is not None and is_flagged.mean() > rule.flag_share + 1e-9:
        warn(
            f"The model gives its highest probability of {name!r} to {is_flagged.mean():.1%} of "
            f"{evidence.called}, and cannot rank those items. They are all flagged, which is more "
            f"than the {100 * rule.flag_share:g}% that --flag-share asks for."
        )
    note = (
        f"An item is labelled {name!r} from a probability of {threshold}, which flags "
        f"{is_flagged.mean():.1%} of {evidence.called}."
    )
    if not is_bound and is_flagged.any():
        found = chances[is_flagged].sum()
        note += (
            f" Its recall is about {found / chances.sum():.0%} and its precision about "
            f"{found / is_flagged.sum():.0%}. {evidence.caveat}"
        )
    return Flagging(positive=name, threshold=threshold, is_bound=is_bound, note=note + remark)


class OperatingPoint(Settings):
    flagging: Flagging | None = None
    triage: Triage | None = None

    @classmethod
    def resolved(cls, rule: Rule, run: Run, which: Which, model: Model) -> Self:
        if not rule.flags:
            return cls()
        check_has_classes(model, run, rule.flags[0])
        evidence, decision = Evidence(run, which, model), None
        if flagged := _flagging(rule, evidence) if rule.sets_threshold else None:
            decision = flagged.applied_to(model.decision, model.classes)
        if rule.max_error is None:
            return cls(flagging=flagged)
        return cls(
            flagging=flagged, triage=triage_for(evidence, decision, rule.max_error, rule.estimate)
        )

    @property
    def notes(self) -> list[str]:
        return [part.note for part in (self.flagging, self.triage) if part]

    def applied_to(self, model: Model) -> Model:
        if not self.flagging:
            return model
        decision = self.flagging.applied_to(model.decision, model.classes)
        return replace(model, task=replace(model.task, decision=decision))  # type: ignore[type-var]
