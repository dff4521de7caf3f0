"""How acclimate's model compares with the user's own, without target labels."""

from dataclasses import replace

import numpy as np

from acclimate.console import amount
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.metrics import RANKING, TITLES, Decision, Metric
from acclimate.selection.verdict import Comparison, HeldOut, judge
from acclimate.store.summary import Word

RESAMPLES = 30
UNKNOWN = "Without labels, nothing shows reliably which of the two is better."


def understated(metric: Metric) -> str:
    return (
        f"Your model's {TITLES[metric]} is understated, since it comes from labels alone. "
        "For a fair comparison, add columns p_CLASS to its predictions."
    )


def shares_the_flaw(own: np.ndarray, old: np.ndarray, new: np.ndarray) -> bool:
    """Whether their labels are nearer to those that adapting replaced than to the new ones."""
    if own.dtype.kind == "f":
        return bool(np.abs(own - old).sum() < np.abs(own - new).sum())
    return bool((own == old).sum() > (own == new).sum())


def disagreement(theirs: np.ndarray, ours: np.ndarray, where: str) -> tuple[float, str]:
    """A share of the labels, or a mean distance between numbers. With a sentence on it."""
    if ours.dtype.kind == "f":
        gap = float(np.abs(theirs.astype(float) - ours).mean())
        return gap, f"On {where}, your model and acclimate's differ by {amount(gap)} on average."
    share = float(np.mean(theirs != ours))
    return share, f"Your model and acclimate's give different labels to {share:.0%} of {where}."


def deficit(ours: tuple[Task, HeldOut], theirs: tuple[Task, HeldOut]) -> tuple[float, float]:
    """How far our model trails theirs on the same items, and twice its standard error."""
    labels, generator = ours[1].labels, np.random.default_rng(0)

    def on(rows: np.ndarray) -> float:
        our, their = (
            task.score(held.probabilities[rows], labels[rows], labels)
            for task, held in (ours, theirs)
        )
        return their - our

    resampled = map(on, generator.integers(len(labels), size=(RESAMPLES, len(labels))))
    return on(np.arange(len(labels))), 2 * float(np.std(list(resampled)))


def judge_against_own(
    comparison: Comparison,
    decision: Decision,
    adapting: Word,
    labels: np.ndarray,
    probabilities: np.ndarray | None,
) -> tuple[Word, list[str]]:
    """`comparison.adapted` is the delivered model's, and `adapting` the verdict on adapting it.

    The checks see only our features, so they favour our model over one that knows more. Their
    support therefore counts only where adapting repaired a flaw that the user's model shares.
    """
    is_ranked = decision.metric in RANKING
    theirs = np.eye(comparison.baseline.probabilities.shape[1], dtype=np.float32)[labels]
    if is_ranked and probabilities is not None:
        theirs = probabilities
    contest = replace(comparison, baseline=replace(comparison.baseline, probabilities=theirs))
    plain = Decision(metric=decision.metric, positive=decision.positive)
    word = judge(contest, (plain, decision)).word

    if word == "hurt":
        return word, ["The checks without labels clearly favour your model."]
    if is_ranked and probabilities is None:
        return "unsure", [understated(decision.metric)]
    old, new = (
        decision.choose(one.probabilities) for one in (comparison.baseline, comparison.adapted)
    )
    if word == adapting == "helped" and shares_the_flaw(labels, old, new):
        return word, [
            "Adapting helped acclimate's source-only model, and where it changed a label, your "
            "model mostly gives the old one.",
            "The checks without labels favour acclimate's model over yours.",
        ]
    return "unsure", [UNKNOWN]


def judge_own_numbers(
    adapting: Word, own: np.ndarray, old: np.ndarray, new: np.ndarray
) -> tuple[Word, list[str]]:
    if adapting == "helped" and shares_the_flaw(own, old, new):
        return "helped", ["Adapting helped acclimate's source-only model, which yours is near to."]
    return "unsure", [UNKNOWN]
