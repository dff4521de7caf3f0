"""How acclimate's model compares with the user's model, without target labels.

The label-free checks see only acclimate's features, so they favour its model over one that knows
more. Their support therefore counts only where adapting repaired a flaw that the user's model has.
"""

from dataclasses import replace

import numpy as np

from acclimate.console import amount
from acclimate.models.learners.base import HeldOut
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import RANKING, TITLES, Decision, Metric
from acclimate.selection.delivery import Candidate, Evidence, deliver
from acclimate.selection.validation import STANDARD_ERRORS
from acclimate.selection.verdict import Comparison, judge
from acclimate.store.summary import Summary, Word

RESAMPLES = 30
UNKNOWN = "Without labels, nothing shows reliably which of the two is better."


def shares_the_flaw(theirs: np.ndarray, old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether their labels are nearer to those that adapting replaced than to the new."""
    if theirs.dtype.kind == "f":
        return bool(np.abs(theirs - old).sum() < np.abs(theirs - new).sum())
    return bool((theirs == old).sum() > (theirs == new).sum())


def disagreement(theirs: np.ndarray, ours: np.ndarray, where: str) -> tuple[float, str]:
    """Return the share of labels that differ, or the mean gap between numbers, and a sentence."""
    if ours.dtype.kind == "f":
        gap = float(np.abs(theirs.astype(float) - ours).mean())
        return gap, f"On {where}, your model and acclimate's differ by {amount(gap)} on average."
    share = float(np.mean(theirs != ours))
    return share, f"Your model and acclimate's give different labels to {share:.0%} of {where}."


# The user's estimator, which can be scored on the source.


def source_lead(theirs: tuple[Task, HeldOut], ours: tuple[Task, HeldOut]) -> tuple[float, float]:
    """Return how far their model leads ours on the same items, and how far it might by chance."""
    labels, generator = ours[1].labels, np.random.default_rng(0)

    def lead_on(rows: np.ndarray) -> float:
        their, our = (
            task.score(held.probabilities[rows], labels[rows], labels)
            for task, held in (theirs, ours)
        )
        return their - our

    resampled = list(map(lead_on, generator.integers(len(labels), size=(RESAMPLES, len(labels)))))
    return lead_on(np.arange(len(labels))), STANDARD_ERRORS * float(np.std(resampled))


def estimator_obstacle(candidate: Candidate, clear_lead: float, has_flaw: bool) -> str | None:
    """Return why the candidate must not replace the user's estimator, or None if it may.

    `clear_lead` is the estimator's lead on the source, less what chance could explain.
    """
    found = candidate.on_groups or candidate.validation
    if clear_lead > max(0, found.mean if found else 0):
        return "it beats acclimate's on the source by more than adapting is likely to gain"
    return None if has_flaw else "it does not have the flaw that adapting would repair"


# A model that lives elsewhere, of which there are only its predictions for the target.


def understated(metric: Metric) -> str:
    return (
        f"Your model's {TITLES[metric]} is understated, since it comes from labels alone. "
        "For a fair comparison, add columns p_CLASS to its predictions."
    )


def judge_against_predictions(
    comparison: Comparison,
    task: Task,
    adapting: Word,
    labels: np.ndarray,
    probabilities: np.ndarray | None,
) -> tuple[Word, list[str]]:
    """Judge acclimate's best model, `comparison.adapted`, against the user's predictions.

    `adapting` is the verdict on that model against the source-only one.
    """
    before, after = comparison.baseline.probabilities, comparison.adapted.probabilities
    has_flaw = shares_the_flaw(labels, task.labels(before), task.labels(after))
    if not isinstance(task, Classification):
        reason = "Adapting helped acclimate's source-only model, which yours is near to."
        return ("helped", [reason]) if adapting == "helped" and has_flaw else ("unsure", [UNKNOWN])

    decision, theirs = task.decision, np.eye(before.shape[1], dtype=np.float32)[labels]
    if decision.metric in RANKING and probabilities is not None:
        theirs = probabilities
    contest = replace(comparison, baseline=replace(comparison.baseline, probabilities=theirs))
    plain = Decision(metric=decision.metric, positive=decision.positive)
    word = judge(contest, (plain, decision)).word
    if word == "hurt":
        return word, ["The checks without labels clearly favour your model."]
    if decision.metric in RANKING and probabilities is None:
        return "unsure", [understated(decision.metric)]
    if word == adapting == "helped" and has_flaw:
        return word, [
            "Adapting helped acclimate's source-only model, and where it changed a label, your "
            "model mostly gives the old one.",
            "The checks without labels favour acclimate's model over yours.",
        ]
    return "unsure", [UNKNOWN]


def against_user_predictions(summary: Summary) -> Summary:
    """Return the summary with the delivery that its verdict on the user's predictions calls for."""
    delivery = deliver(Evidence(against_predictions=summary.verdict))
    choice = f"You get acclimate's model, because {delivery.reason}."
    if delivery.role == "baseline":
        choice = (
            f"Keep your own model, because {delivery.reason}. predictions.csv has its predictions. "
            "The figures here are for acclimate's model, whose predictions are in "
            "adapted_predictions.csv."
        )
    return summary.changed(delivered=delivery.role, choice=choice)
