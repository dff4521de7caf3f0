"""`--max-error`: a threshold that the run's audit bounds if it has one, else an estimated one."""

from dataclasses import dataclass

import numpy as np

from acclimate.data.sheets import OTHER
from acclimate.predicting.evidence import Audited, Evidence
from acclimate.runtime.settings import Settings
from acclimate.runtime.shell import command
from acclimate.runtime.wording import counted
from acclimate.saved.predictions import Predicted
from acclimate.tasks.classification import triage
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.flagging import ROUNDING, SATURATED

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
