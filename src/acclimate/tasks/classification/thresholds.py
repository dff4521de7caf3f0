"""The rule that serves a metric best, if a model's probabilities mean what they say.

It needs no labels, so it can be set on the target itself, and for any model. It is also steadier
than the best cut of a few held-out positives.
"""

import numpy as np

from acclimate.tasks.classification.decision import Decision

IMAGINED_ITEMS = 20
"""With the source's class shares. They keep a handful of items from setting an extreme rule."""


def _f1_threshold(chances: np.ndarray, share: float) -> float:
    """Half of the best expected F1 (Lipton, Elkan and Naryanaswamy 2014)."""
    found = np.sort(chances)[::-1].cumsum(dtype=np.float64)
    expected = 2 * found / (np.arange(1, len(found) + 1) + found[-1])
    trust = len(chances) / (len(chances) + IMAGINED_ITEMS)
    return float(trust * expected.max() / 2 + (1 - trust) * share / (1 + share))


def settled(aim: Decision, probabilities: np.ndarray, priors: np.ndarray) -> Decision:
    """`aim` with its threshold or weights, for items like these. `priors` are the source's.

    A ranking metric needs no labels, so they follow its counterpart: balanced accuracy for AUC,
    and F1 for average precision.
    """
    plain = Decision(metric=aim.metric, positive=aim.positive)
    count, classes = probabilities.shape
    if aim.metric == "accuracy" or not count:
        return plain
    if aim.metric in ("f1", "average-precision"):
        wanted = range(classes) if aim.positive is None else [aim.positive]
        cuts = np.zeros(classes)
        cuts[wanted] = [_f1_threshold(probabilities[:, one], priors[one]) for one in wanted]
    else:
        total = probabilities.sum(0, dtype=np.float64) + IMAGINED_ITEMS * priors
        cuts = total / total.sum()
    # One that the source lacks has no share to be rare by, and is favoured no more than the usual.
    cuts = np.where(priors > 0, cuts, np.maximum(cuts, cuts[priors > 0].mean()))
    # A class that the target seems to lack must not win on a trace of probability.
    cuts = np.maximum(cuts, np.maximum(priors / 10, 1e-6))
    if aim.positive is None or (aim.metric == "balanced-accuracy" and classes > 2):
        return plain.model_copy(update={"weights": tuple(map(_rounded, cuts.min() / cuts))})
    return plain.model_copy(update={"threshold": _rounded(cuts[aim.positive])})


def _rounded(value: float) -> float:
    """So that the number which is shown is the one which is used."""
    return float(f"{value:.3g}")


def accuracy_given_up(decision: Decision, probabilities: np.ndarray) -> float:
    """How much accuracy the model expects its rule to cost, against the likeliest class."""
    return float(np.mean(probabilities.max(1) - decision.confidence(probabilities)))
