"""Thresholds for an operating point: which predictions need no review, and which items to flag.

Each can be estimated from the model's own probabilities, or bounded by an audit's labels.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import betaincinv, expit, logit

from acclimate.models.tasks.metrics import Decision

CONFIDENCE = 0.9
"""The confidence level of every bound."""
CANDIDATES = 100
"""The number of thresholds that are tried."""
SURPRISES = 0.1
"""The share of the allowed error rate that is expected however sure the model is."""
NEVER = -1.0
"""The confidence that is given to an item which always needs review."""
ROUNDING = 1e-6
"""Saved probabilities have six digits, and runtimes differ by about as much."""
SATURATED = 1e-4
"""Within this of 0 or 1, six digits no longer separate items, though their odds still do."""


# The lowest confidence at which predictions need no review, for a given error rate.


@dataclass(frozen=True)
class Sample:
    """An audit's labelled items, which are drawn at random within each part (stratum)."""

    parts: np.ndarray
    """The part of every item."""
    positions: np.ndarray
    wrong: np.ndarray
    """One for each of `positions`."""


def error_chances(confidence: np.ndarray, accuracy: float | None) -> np.ndarray:
    """Return each prediction's chance of being wrong.

    A shifted model is too sure, so all its odds are scaled to fit the estimated `accuracy`.
    """
    odds = logit(confidence.astype(np.float64).clip(1e-6, 1 - 1e-6))
    if accuracy is not None:
        wanted = np.clip(accuracy, 1e-4, 1 - 1e-4)
        odds = odds + brentq(lambda shift: expit(odds + shift).mean() - wanted, -30, 30)
    return expit(-odds)


def _candidates(confidence: np.ndarray) -> np.ndarray:
    """Return candidate thresholds, from the highest to the lowest."""
    if not len(usable := confidence[confidence > NEVER]):
        return usable
    return np.unique(np.quantile(usable, np.linspace(0, 1, CANDIDATES + 1), method="lower"))[::-1]


def _totals(thresholds: np.ndarray, confidence: np.ndarray, values: ArrayLike = 1.0) -> np.ndarray:
    """Return the sum of `values` over the items that each threshold accepts."""
    first = np.searchsorted(-thresholds, -confidence)
    each = np.bincount(first, np.broadcast_to(values, first.shape), len(thresholds) + 1)
    return np.asarray(each.cumsum()[:-1], np.float64)


def estimated_threshold(
    confidence: np.ndarray, chances: np.ndarray, max_error: float
) -> float | None:
    """Return the lowest threshold whose expected rate of errors is within `max_error`, if any."""
    thresholds = _candidates(confidence)
    fits = _totals(thresholds, confidence, chances) <= max_error * _totals(thresholds, confidence)
    return float(thresholds[fits][-1]) if fits.any() else None


def _counts(thresholds: np.ndarray, confidence: np.ndarray, sample: Sample) -> np.ndarray:
    """Return (3, parts, thresholds): the items accepted, the labelled ones and their errors."""
    counts, labelled = [], confidence[sample.positions]
    for part in np.unique(sample.parts):
        drawn = sample.parts[sample.positions] == part
        sizes = _totals(thresholds, confidence[sample.parts == part])
        errors = _totals(thresholds, labelled[drawn], sample.wrong[drawn])
        counts.append([sizes, _totals(thresholds, labelled[drawn]), errors])
    return np.stack(counts, 1)


def _upper_bounds(sizes: np.ndarray, labelled: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return a bound on the error rate at each threshold, from (parts, thresholds) counts.

    With one part it is Clopper-Pearson's. One error is imagined where a label stands for the most
    items (after Fay and Feuer 1997), and a part without labels counts as all errors.
    """
    shares = sizes / sizes.sum(0).clip(1)
    heaviest = np.where(labelled > 0, sizes / labelled.clip(1), 0).argmax(0)
    imagined = (np.arange(len(sizes))[:, None] == heaviest) | (labelled == 0)
    rates = (errors + imagined) / (labelled + imagined)
    mean = (shares * rates).sum(0).clip(1e-9, 1 - 1e-9)
    variance = (shares**2 * rates * (1 - rates) / (labelled + imagined + 1)).sum(0).clip(1e-12)
    weight = (mean * (1 - mean) / variance - 1).clip(1e-3)
    return betaincinv(mean * weight, (1 - mean) * weight, CONFIDENCE)


def _likeliest_pass(
    sizes: np.ndarray, labelled: np.ndarray, expected: np.ndarray, max_error: float
) -> int:
    """Return the position of the threshold that passes even with the most unexpected errors."""
    expected, start = expected + SURPRISES * max_error * labelled, len(sizes[0]) - 1
    for factor in np.geomspace(0.01, 1 / SURPRISES, 30):
        bounds = _upper_bounds(sizes, labelled, np.minimum(factor * expected, labelled))
        if bounds.min() > max_error:
            break
        start = int(bounds.argmin())
    return start


def bounded_threshold(
    confidence: np.ndarray, chances: np.ndarray, sample: Sample, max_error: float
) -> float | None:
    """Return the lowest threshold at which the audit bounds the errors by `max_error`, if any.

    Thresholds are tested in a fixed order up to the first failure, which needs no correction for
    their number (Learn then Test; Angelopoulos et al. 2021). The order starts where a pass is
    likeliest by `chances`, which must therefore not depend on the audit's labels.
    """
    if not len(thresholds := _candidates(confidence)):
        return None
    sizes, labelled, errors = _counts(thresholds, confidence, sample)
    expected = _counts(thresholds, confidence, replace(sample, wrong=chances[sample.positions]))[2]
    start = _likeliest_pass(sizes, labelled, expected, max_error)
    passed = np.logical_and.accumulate(_upper_bounds(sizes, labelled, errors)[start:] <= max_error)
    return float(thresholds[start:][passed][-1]) if passed.any() else None


def fewest_labels(max_error: float) -> int:
    """Return the fewest labels that bound the error rate by `max_error`, if all are right."""
    return int(np.ceil(np.log(1 - CONFIDENCE) / np.log(1 - max_error)))


def bound_for(accepted: np.ndarray, sample: Sample) -> float:
    """Return a bound on the errors of items that were chosen without seeing the audit's labels."""
    return float(_upper_bounds(*_counts(np.ones(1), accepted * 1.0, sample))[0])


def more_labels_needed(
    confidence: np.ndarray, chances: np.ndarray, sample: Sample | None, max_error: float
) -> int | None:
    """Return how many more labels would bound the errors at some threshold, or None if none would.

    The new labels are taken to go a little worse than `chances` expect.
    """
    if not len(thresholds := _candidates(confidence)):
        return None
    drawn, wrong = (sample.positions, sample.wrong) if sample else (np.arange(0), np.zeros(0))
    sizes = _totals(thresholds, confidence)
    rates = _totals(thresholds, confidence, chances) / sizes + SURPRISES * max_error
    labelled, errors = (_totals(thresholds, confidence[drawn], each) for each in (1.0, wrong))
    left = len(confidence) - len(drawn)
    for more in np.unique(np.geomspace(10, max(10, left), 40).round(-1).clip(max=left)):
        new = more * sizes / len(confidence)
        all_labelled = labelled + new
        all_errors = np.minimum(errors + new * rates + np.sqrt(new * rates), all_labelled)
        if _upper_bounds(sizes[None], all_labelled[None], all_errors[None]).min() <= max_error:
            return int(more) or None
    return None


# The lowest probability at which an item is flagged, for a given capacity or recall.


def against_runner_up(probabilities: np.ndarray, positive: int) -> np.ndarray:
    """Return the probability of `positive` as if the likeliest other class were the only other.

    Where float32 rounds a probability to 1, it still holds the small probability of that class.
    """
    chances = probabilities[:, positive].astype(np.float64)
    return chances / (chances + np.delete(probabilities, positive, 1).max(1))


def decision_at(threshold: float, positive: int, classes: int) -> Decision:
    """Return the rule for `threshold`, which near 1 is compared with `against_runner_up`.

    A weight on the positive class does that, and holds in an exported file's float32 too.
    """
    if not 1 - SATURATED < threshold < 1:
        return Decision(positive=positive, threshold=threshold)
    weights = np.where(np.arange(classes) == positive, (1 - threshold) / threshold, 1)
    return Decision(positive=positive, weights=tuple(weights.tolist()))


def _noise(score: float) -> float:
    """Return the largest gap between scores that counts as a tie. Near 0 and 1 it is relative."""
    distance = min(score, 1 - score, SATURATED)
    return max(ROUNDING / 2 * distance / SATURATED, 1e-15 * score, 1e-30)


def _just_below(scores: np.ndarray, lowest: float) -> float:
    """Return a short number that flags the same items as `lowest` does, however they round."""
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
    """Return the highest threshold that is expected to find this share of the positives."""
    order = np.argsort(-scores)
    found = chances[order].cumsum()
    return _just_below(scores, scores[order[np.searchsorted(found, recall * found[-1])]])


def bounded_recall_threshold(
    scores: np.ndarray, positives: np.ndarray, weights: np.ndarray, recall: float
) -> float | None:
    """Return the highest threshold at which an audit's `positives` bound the recall, if any.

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
