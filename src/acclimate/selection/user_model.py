"""How acclimate's model compares with the user's model, without target labels.

Nothing without labels shows which of the two is better. So acclimate's model replaces the user's
estimator only where adapting repaired a flaw that it has too, and never replaces bare predictions.
"""

import numpy as np

from acclimate.console import amount
from acclimate.models.learners.base import HeldOut
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.metrics import TITLES, Metric
from acclimate.selection.delivery import STANDARD_ERRORS, Evidence, deliver
from acclimate.store.summary import Summary

RESAMPLES = 30
UNKNOWN = "Only target labels can show whether your original model or the new one is better."


def shares_the_flaw(theirs: np.ndarray, old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether their predictions are nearer to the source-only model's than the adapted."""
    if theirs.dtype.kind == "f":
        return bool(np.abs(theirs - old).sum() < np.abs(theirs - new).sum())
    return bool((theirs == old).sum() > (theirs == new).sum())


def disagreement(theirs: np.ndarray, ours: np.ndarray, where: str) -> tuple[float, str]:
    """Return the share of labels that differ, or the mean gap between numbers, and a sentence."""
    if ours.dtype.kind == "f":
        gap = float(np.abs(theirs.astype(float) - ours).mean())
        return gap, (
            f"On {where}, the predictions of your model and of acclimate's differ by "
            f"{amount(gap)} on average."
        )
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


def estimator_obstacle(likely_gain: float, clear_lead: float, has_flaw: bool) -> str | None:
    """Return why the adapted model must not replace the user's estimator, or None if it may.

    `clear_lead` is the estimator's lead on the source, less what chance could explain.
    """
    if clear_lead > max(0, likely_gain):
        return "on the source it beats acclimate's model by more than adapting is likely to add"
    return None if has_flaw else "it does not seem to make the mistakes that adapting corrects"


# A model that lives elsewhere, of which there are only its predictions for the target.


def understated(metric: Metric) -> str:
    return (
        f"Your model's {TITLES[metric]} is too low here, because your file has its labels but not "
        "its probabilities. For a fair comparison, add a column p_CLASS for each class."
    )


def against_user_predictions(summary: Summary) -> Summary:
    """Return the summary with the delivery that its verdict on the user's predictions calls for."""
    delivery = deliver(Evidence(against_predictions=summary.verdict))
    choice = f"You get acclimate's model, because {delivery.reason}."
    if delivery.role == "baseline":
        choice = (
            f"Keep your own model, because {delivery.reason}. predictions.csv has its predictions. "
            "The figures here are for acclimate's model, whose predictions are in "
            "adapted_predictions.csv. The run does not contain your model, so predict, export and "
            "serve also use acclimate's."
        )
    return summary.changed(delivered=delivery.role, choice=choice)
