"""From which probability on to flag an item, for a given capacity or recall."""

import numpy as np
from scipy.special import betaincinv

from acclimate.tasks.classification.triage import CONFIDENCE

ROUNDING = 1e-6
"""Saved probabilities have six digits, and runtimes differ by about as much."""


def _just_below(scores: np.ndarray, lowest: float) -> float:
    """A short number that flags the same of these items as `lowest` does, however they round."""
    following = scores[scores < lowest - ROUNDING / 2].max(initial=0)
    middle, room = (lowest + following) / 2, (lowest - following) / 4
    shortened = (float(f"{middle:.{digits}g}") for digits in range(2, 18))
    return next(one for one in shortened if abs(one - middle) <= room)


def threshold_for_share(scores: np.ndarray, share: float) -> float | None:
    """It flags as many as fit in `share`. None if even those of the highest score are too many."""
    first_left_out = np.sort(scores)[::-1][min(int(share * len(scores) + 1e-9), len(scores) - 1)]
    flagged = scores[scores > first_left_out + ROUNDING / 2]
    return _just_below(scores, flagged.min()) if len(flagged) else None


def threshold_for_recall(scores: np.ndarray, chances: np.ndarray, recall: float) -> float:
    """The highest that is expected to find this share of the positives."""
    order = np.argsort(-scores)
    found = chances[order].cumsum()
    return _just_below(scores, scores[order[np.searchsorted(found, recall * found[-1])]])


def bounded_recall_threshold(
    scores: np.ndarray, positives: np.ndarray, weights: np.ndarray, recall: float
) -> float | None:
    """The highest at which an audit's `positives` bound the recall from below, if there is one.

    Each stands for `weights` items, and together they count as their effective number (Kish 1965).
    With equal weights this is Clopper-Pearson's bound. Recall only falls as the threshold rises, so
    trying them all needs no correction.
    """
    if not len(positives):
        return None
    order, count = np.argsort(-scores[positives]), weights.sum() ** 2 / (weights**2).sum()
    found = count * weights[order].cumsum() / weights.sum()
    passes = betaincinv(found, (count - found).clip(0) + 1, 1 - CONFIDENCE) >= recall
    return _just_below(scores, scores[positives[order[passes.argmax()]]]) if passes.any() else None


def fewest_positives(recall: float) -> int:
    """This many, all of them flagged, are the least that can show `recall`."""
    return int(np.ceil(np.log(1 - CONFIDENCE) / np.log(recall)))
