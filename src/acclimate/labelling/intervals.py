"""Valid intervals for the gain and the accuracy from a few target labels.

Two models differ in accuracy only where they disagree, so the sample is split between the items
they disagree on and the rest, at random within each part.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaln, ndtri

from acclimate.runs.summary import Estimate, Range, Word

CONFIDENCE = 0.95
DISAGREEMENT_SHARE = 0.6
ENDLESS = 100_000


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

    @property
    def range(self) -> Range:
        return self.low, self.high

    def as_accuracy(self) -> Estimate:
        return Estimate(accuracy=self.estimate, interval=self.range)


def allocate(size: int, disagreeing: int, agreeing: int) -> tuple[int, int]:
    """How many to label from each part. The disagreements get more than their share."""
    size, share = min(size, disagreeing + agreeing), disagreeing / (disagreeing + agreeing)
    # A handful of disagreements bounds the gain anyway, and the accuracy needs the labels more.
    wanted = max(share, min(DISAGREEMENT_SHARE, 1.5 * np.sqrt(share)))
    first = int(np.clip(round(wanted * size), 1, size - (agreeing > 0)))
    first = min(disagreeing, max(first, size - agreeing))
    return first, size - first


def draw(parts: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
    """Positions to label, shuffled so that their order does not tell the parts apart.

    Part 1 is where the models disagree. If there are several others, they take turns.
    """
    disputed, agreed = (
        generator.permutation(np.flatnonzero(side)) for side in (parts == 1, parts != 1)
    )
    turns = np.zeros(len(agreed))
    for part in np.unique(parts[agreed]):
        turns[parts[agreed] == part] = np.arange(np.sum(parts == part))
    agreed = agreed[np.argsort(turns, kind="stable")]
    first, second = allocate(size, len(disputed), len(agreed))
    return generator.permutation(np.concatenate([disputed[:first], agreed[:second]]))


def _unlabelled_hits(hits: int, labelled: int, unlabelled: int, upper: bool) -> np.ndarray:
    """The chance of each number of hits among the unlabelled items: a beta-binomial.

    One imagined hit for the upper end and one imagined miss for the lower give Clopper and
    Pearson's bounds, which hold at any true rate. Jeffreys' half counts undercover near 0 and 1.
    """
    alpha, beta = hits + upper, labelled - hits + (not upper)
    counts = np.arange(unlabelled + 1)
    if not (alpha and beta):
        return (counts == unlabelled * bool(alpha)).astype(float)
    ways = -np.log(unlabelled + 1) - betaln(counts + 1, unlabelled - counts + 1)
    return np.exp(ways + betaln(counts + alpha, unlabelled - counts + beta) - betaln(alpha, beta))


def _bound(strata: list[Stratum], upper: bool) -> int:
    """On the number of hits. The strata's distributions are added exactly, not on a grid."""
    length = 1 + sum(stratum.population - len(stratum.delivered_right) for stratum in strata)
    padded = 1 << length.bit_length()
    seen, spectrum = 0, np.ones(1, complex)
    for stratum in strata:
        hits, labelled = int(stratum.delivered_right.sum()), len(stratum.delivered_right)
        chances = _unlabelled_hits(hits, labelled, stratum.population - labelled, upper)
        seen, spectrum = seen + hits, spectrum * np.fft.rfft(chances, padded)
    below = np.fft.irfft(spectrum, padded)[:length].cumsum()
    return seen + int(np.argmax(below >= (1 + (CONFIDENCE if upper else -CONFIDENCE)) / 2))


def accuracy_interval(strata: list[Stratum]) -> Interval:
    total = sum(stratum.population for stratum in strata)
    estimate = sum(
        stratum.population * (right.mean() if len(right := stratum.delivered_right) else 0.5)
        for stratum in strata
    )
    low, high = min(_bound(strata, False), estimate), max(_bound(strata, True), estimate)
    return Interval(float(estimate / total), float(low / total), float(high / total))


def share_interval(parts: np.ndarray, positions: np.ndarray, hits: np.ndarray) -> Interval:
    """The share of the target that has some property; `hits` says which of `positions` do."""
    return accuracy_interval(
        [
            Stratum(int(np.sum(parts == part)), hits[parts[positions] == part])
            for part in np.unique(parts)
        ]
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
    differences = (adapted[positions] == truth).astype(int) - (baseline[positions] == truth)
    gain = gain_interval(differences[disagree[positions]], int(disagree.sum()), len(disagree))
    return gain, share_interval(disagree, positions, delivered[positions] == truth)


def widest_margins(size: int, disagreeing: int, total: int) -> tuple[float, float]:
    """The half-widths of the gain's and the accuracy's intervals, were the labels evenly split."""
    first, second = allocate(size, disagreeing, total - disagreeing)
    gain = gain_interval(np.resize([1, -1], first), disagreeing, total)
    accuracy = accuracy_interval(
        [
            Stratum(disagreeing, np.resize([True, False], first)),
            Stratum(total - disagreeing, np.resize([True, False], second)),
        ]
    )
    return (gain.high - gain.low) / 2, (accuracy.high - accuracy.low) / 2


def gain_word(gain: Interval) -> Word:
    return "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "unsure"


@dataclass(frozen=True)
class Strata:
    """A stratified sample that scores cross-fitted predictions.

    Those are not the final model's own, so the labelled items count as no part of the population.
    """

    parts: np.ndarray
    """Each item's stratum, or -1 if it was not drawn at random."""
    sizes: np.ndarray

    @classmethod
    def single(cls, count: int) -> "Strata":
        return cls(np.zeros(count, int), np.ones(1))

    @property
    def members(self) -> np.ndarray:
        return np.flatnonzero(self.parts >= 0)

    def select(self, index: np.ndarray) -> "Strata":
        return Strata(self.parts[index], self.sizes)

    def population(self) -> tuple[np.ndarray, np.ndarray]:
        """Items repeated to fill each stratum in proportion, and where each one first stands."""
        weights = self.sizes[self.parts] / np.bincount(self.parts)[self.parts]
        copies = np.ceil(ENDLESS * weights / weights.sum() / 10).astype(int)
        return np.repeat(np.arange(len(self.parts)), copies), copies.cumsum() - copies

    def share(self, hits: np.ndarray) -> Interval:
        populations = np.ceil(ENDLESS * self.sizes / self.sizes.sum()).astype(int).tolist()
        own = [hits[self.parts == part] for part in range(len(self.sizes))]
        return accuracy_interval(
            [Stratum(size + len(one), one) for size, one in zip(populations, own, strict=True)]
        )

    def gain(self, differences: np.ndarray) -> Interval:
        """Tango's interval at Kish's effective sample size, for items that are all members."""
        weights = self.sizes[self.parts] / np.bincount(self.parts)[self.parts]
        weights = weights / weights.sum()
        size = round(1 / np.square(weights).sum())
        wins = round(size * weights[differences > 0].sum())
        losses = min(size - wins, round(size * weights[differences < 0].sum()))
        alike = np.repeat([1, -1, 0], [wins, losses, size - wins - losses])
        found = gain_interval(alike, ENDLESS, ENDLESS)
        return replace(found, estimate=float(weights @ differences))
