"""The user's rule for flagging and accepting, resolved to fixed thresholds on the run's target.

An item's answer therefore never depends on the others that come with it.
"""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.models.model import Model
from acclimate.predicting.evidence import Evidence
from acclimate.predicting.triage import Triage, triage_for
from acclimate.runs.run import Run, Which
from acclimate.runtime.progress import warn
from acclimate.runtime.settings import Settings
from acclimate.runtime.wording import counted
from acclimate.saved.predictions import positive_class
from acclimate.tasks.classification import flagging
from acclimate.tasks.classification.aim import checked_positive
from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.triage import CONFIDENCE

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
