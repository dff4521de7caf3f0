"""From which probability on to flag an item, for a given capacity or recall."""

import numpy as np
from scipy.special import betaincinv

from acclimate.tasks.classification.decision import Decision
from acclimate.tasks.classification.triage import CONFIDENCE

ROUNDING = 1e-6
"""Saved probabilities have six digits, and runtimes differ by about as much."""
SATURATED = 1e-4
"""Within this of 0 or 1, six digits no longer tell items apart, though their odds still do."""


def against_runner_up(probabilities: np.ndarray, positive: int) -> np.ndarray:
    """Return the probability of `positive` as if the likeliest other class were the only other.

    Where float32 rounds a probability to 1, it still holds the small probability of that class.
    """
    own = probabilities[:, positive].astype(np.float64)
    return np.asarray(own / (own + np.delete(probabilities, positive, 1).max(1)))


def decision_at(threshold: float, positive: int, classes: int) -> Decision:
    """Return the rule for `threshold`, which near 1 is compared with `against_runner_up`.

    A weight on the positive class does that, and holds in an exported file's float32 too.
    """
    if not 1 - SATURATED < threshold < 1:
        return Decision(positive=positive, threshold=threshold)
    weights = np.where(np.arange(classes) == positive, (1 - threshold) / threshold, 1)
    return Decision(positive=positive, weights=tuple(weights.tolist()))


def _noise(score: float) -> float:
    """Return how far another score may be and still be a tie. Near 0 and 1 that is relative."""
    distance = min(score, 1 - score, SATURATED)
    return max(ROUNDING / 2 * distance / SATURATED, 1e-15 * score, 1e-30)


def _just_below(scores: np.ndarray, lowest: float) -> float:
    """A short number that flags the same of these items as `lowest` does, however they round."""
    following = scores[scores < lowest - _noise(lowest)].max(initial=0)
    middle, room = (lowest + following) / 2, (lowest - following) / 4
    shortened = (float(f"{middle:.{digits}g}") for digits in range(2, 18))
    return next(one for one in shortened if abs(one - middle) <= room)


def threshold_for_share(scores: np.ndarray, share: float) -> float:
    """Return the threshold that flags as many as fit in `share`, and at least the highest score."""
    first_left_out = np.sort(scores)[::-1][min(int(share * len(scores) + 1e-9), len(scores) - 1)]
    flagged = scores[scores > first_left_out + _noise(first_left_out)]
    return _just_below(scores, flagged.min(initial=scores.max()))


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
