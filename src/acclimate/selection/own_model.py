"""The verdict against the user's own predictions, of whose model nothing else is known."""

from dataclasses import replace

import numpy as np

from acclimate.runs.summary import Word
from acclimate.selection.outputs import Comparison
from acclimate.selection.verdict import judge
from acclimate.tasks.classification.decision import Decision, Metric
from acclimate.tasks.classification.metrics import RANKING, TITLES


def understated(metric: Metric) -> str:
    return (
        f"Your model's {TITLES[metric]} is understated, since it comes from labels alone. "
        "For a fair comparison, add columns p_CLASS to its predictions."
    )


def _shares_the_flaw(comparison: Comparison, decision: Decision, own: np.ndarray) -> bool:
    """Whether, where adapting changed a label, theirs is more often the old one than the new."""
    old, new = (
        decision.choose(outputs.probabilities)
        for outputs in (comparison.baseline, comparison.adapted)
    )
    return bool((own == old).sum() > (own == new).sum())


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
    if word == adapting == "helped" and _shares_the_flaw(comparison, decision, labels):
        return word, [
            "Adapting helped acclimate's source-only model, and where it changed a label, your "
            "model mostly gives the old one.",
            "The checks without labels favour acclimate's model over yours.",
        ]
    return "unsure", ["Without labels, nothing shows reliably which of the two is better."]
