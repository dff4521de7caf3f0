"""Valid intervals for the gain and the accuracy from a few target labels.

Two models differ in accuracy only where they disagree, so the sample is split between the items
they disagree on and the rest, at random within each part.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri

CONFIDENCE = 0.95
DISAGREEMENT_SHARE = 0.6
GRID = 120


@dataclass(frozen=True)
class Stratum:
    population: int
    delivered_right: np.ndarray
    """One bool for each labelled item."""


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


def allocate(size: int, disagreeing: int, agreeing: int) -> tuple[int, int]:
    """How many to label from each part. The disagreements get more than their share."""
    size, share = min(size, disagreeing + agreeing), disagreeing / (disagreeing + agreeing)
    # A handful of disagreements bounds the gain anyway, and the accuracy needs the labels more.
    wanted = max(share, min(DISAGREEMENT_SHARE, 1.5 * np.sqrt(share)))
    first = int(np.clip(round(wanted * size), 1, size - (agreeing > 0)))
    first = min(disagreeing, max(first, size - agreeing))
    return first, size - first


def draw(disagree: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
    """Positions to label, shuffled so that their order does not tell the parts apart."""
    parts = np.flatnonzero(disagree), np.flatnonzero(~disagree)
    counts = allocate(size, *map(len, parts))
    chosen = [
        generator.permutation(part)[:count] for part, count in zip(parts, counts, strict=True)
    ]
    return generator.permutation(np.concatenate(chosen))


def _unlabelled_hits(hits: int, labelled: int, unlabelled: int, upper: bool) -> np.ndarray:
    """Quantiles of the number of hits among the unlabelled items.

    One imagined hit for the upper end and one imagined miss for the lower give Clopper and
    Pearson's bounds, which hold at any true rate. Jeffreys' half counts undercover near 0 and 1.
    """
    alpha, beta = hits + upper, labelled - hits + (not upper)
    if not (alpha and beta and unlabelled):
        return np.full(GRID, float(unlabelled * bool(alpha)))
    levels = (np.arange(GRID) + 0.5) / GRID
    rates = betaincinv(alpha, beta, levels)
    # The unlabelled items are themselves a finite draw at that rate, which widens the spread.
    mean = alpha / (alpha + beta)
    widened = mean + (rates - mean) * np.sqrt(1 + (alpha + beta) / unlabelled)
    return np.asarray(unlabelled * widened.clip(0, 1))


def accuracy_interval(strata: list[Stratum]) -> Interval:
    total, tail = sum(stratum.population for stratum in strata), (1 - CONFIDENCE) / 2
    estimate, ends = 0.0, [np.zeros(1), np.zeros(1)]
    for stratum in strata:
        hits, labelled = int(stratum.delivered_right.sum()), len(stratum.delivered_right)
        estimate += stratum.population * (hits / labelled if labelled else 0.5)
        for upper in (False, True):
            unseen = _unlabelled_hits(hits, labelled, stratum.population - labelled, upper)
            ends[upper] = np.add.outer(ends[upper], hits + unseen).ravel()
    low, high = np.quantile(ends[0], tail), np.quantile(ends[1], 1 - tail)
    return Interval(
        estimate / total, float(min(low, estimate) / total), float(max(high, estimate) / total)
    )


def gain_interval(differences: np.ndarray, population: int, total: int) -> Interval:
    """`differences` holds +1, 0 or -1 for labelled items drawn from `population` of `total`.

    Outside that population the models agree. The interval inverts Tango's score test for paired
    proportions, with a continuity correction and the finite-population factor.
    """
    labelled, wins, losses = (
        len(differences),
        int((differences > 0).sum()),
        int((differences < 0).sum()),
    )
    share = population / total
    if labelled == population:
        exact = (wins - losses) / total
        return Interval(exact, exact, exact)
    if not labelled:
        return Interval(0, -share, share)
    unseen = population - labelled
    candidates = np.linspace(wins - losses - unseen, wins - losses + unseen, 2001) / population
    linear = (2 * labelled - wins + losses) * candidates - wins - losses
    constant = -losses * candidates * (1 - candidates)
    loss_rate = (np.sqrt((linear**2 - 8 * labelled * constant).clip(0)) - linear) / (4 * labelled)
    variance = (
        labelled * (2 * loss_rate + candidates * (1 - candidates)) * unseen / (population - 1)
    )
    distance = np.abs(wins - losses - labelled * candidates) - 0.5
    kept = candidates[distance <= ndtri((1 + CONFIDENCE) / 2) * np.sqrt(variance.clip(0))]
    return Interval(
        share * (wins - losses) / labelled, share * float(kept.min()), share * float(kept.max())
    )


def intervals(
    baseline: np.ndarray,
    adapted: np.ndarray,
    delivered: np.ndarray,
    positions: np.ndarray,
    truth: np.ndarray,
) -> tuple[Interval, Interval]:
    """The gain of `adapted` over `baseline`, and the accuracy of `delivered`, on the whole target.

    The first three hold a label for every target item, `truth` one for each of `positions`.
    """
    disagree = baseline != adapted
    sampled = disagree[positions]
    differences = (adapted[positions] == truth).astype(int) - (baseline[positions] == truth)
    right = delivered[positions] == truth
    strata = [
        Stratum(int(disagree.sum()), right[sampled]),
        Stratum(int((~disagree).sum()), right[~sampled]),
    ]
    gain = gain_interval(differences[sampled], int(disagree.sum()), len(disagree))
    return gain, accuracy_interval(strata)
