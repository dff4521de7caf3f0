"""Learning from a few labelled target items, on top of the heads that a run already has.

Both tasks use a Gaussian process whose prior mean is those heads. Its leave-one-out predictions
have a closed form (Rasmussen and Williams, eq. 5.12).

For classes, many processes on the one-hot labels are averaged by how well those predictions score.
Each has a kernel, a noise level and a prior mean: one head, a cautious blend, or ignorance.

For numbers there is one process, on the residuals. Each kind of correction is a kernel whose size
the labels decide, so with few labels the result is little more than a slope and a bias.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg, optimize

from acclimate.models import heads
from acclimate.models.feature_space import (
    INDICATOR_SPREAD,
    SMALL_SAMPLE,
    Axes,
    Scaler,
    class_means,
    divisors,
    sample,
    squared_distances,
)
from acclimate.models.heads import KERNELS, Blend, GaussianProcessHead, Head, ResidualHead

MOST_LABELS = 2000
"""The most labels that are fitted. The cost grows with the cube of their number."""


# Classes.

NOISES = (0.03, 0.3, 1.5, 8)
SHARED_VARIANCE = 0.5
"""Added to every kernel, so that every candidate can correct the class priors."""
WIDE, NARROW_QUANTILE = 1.5, 0.1
"""One radial kernel has a fixed width, and the other fades over this quantile of the distances."""
EVEN_ODDS = 3
"""With this many labels, the unchanged delivered head has the prior weight of all the
candidates."""
CAUTION = 40
"""Where classes overlap, a few labels can mislead by chance. So the unchanged delivered head also
gets the weight of this many labels, times the error rate that the overlap causes."""
SHARPNESSES = np.geomspace(0.7, 2.5, 12)
FOLDS, ENOUGH_TO_MEASURE = 10, 400


@dataclass(frozen=True)
class EncoderFeatures:
    """One encoder's features, and the heads that read them, the delivered one first."""

    heads: Sequence[Head]
    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    """Unlabelled: any sample of the target."""
    labelled: np.ndarray
    overlap: float = 0
    """The share of errors that even a model fitted to this very domain would make."""


@dataclass(frozen=True)
class FitResult:
    encoder: int
    """The position, among the encoders, of the one whose features the head reads."""
    head: Head
    tested: np.ndarray
    """The positions of the labels that were cross-validated."""
    guesses: np.ndarray
    """Their probabilities when everything was fitted again without them."""


def _relevance(source: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a positive weight for each feature, by how well it separates the source's classes."""
    points, counts = Scaler.of(source).place(source), np.unique(labels, return_counts=True)[1]
    between = counts @ class_means(points - points.mean(0), labels) ** 2 / len(labels)
    explained = between / (points.var(0) + 0.1)
    return np.sqrt(explained / (explained.mean() + 1e-12) + 0.02)


def _brier(scores: np.ndarray, wanted: np.ndarray) -> float:
    scores = scores.clip(1e-3)
    return float(np.square(scores / scores.sum(1, keepdims=True) - wanted).sum())


class _Ensemble:
    """The candidate processes on one encoder's features, with the kernels between all labels."""

    def __init__(self, features: EncoderFeatures, labels: np.ndarray, classes: int) -> None:
        scaler, target = Scaler.of(features.target), sample(features.target)
        points, parts = scaler.place(target), tuple(features.heads)
        relevance = _relevance(features.source, features.source_labels)
        plain, weighted = Axes.of(points), Axes.of(points * relevance).whitened(0)
        axes = np.stack([plain.whitened(0.5), plain.whitened(1), relevance[:, None] * weighted])
        anchors = scaler.place(features.labelled) @ axes
        distances = map(squared_distances, points[:500] @ axes, anchors)
        widths = [[WIDE, max(np.quantile(one, NARROW_QUANTILE), 1e-3) / WIDE] for one in distances]
        votes = heads.votes(parts, features.labelled, classes)
        usual = heads.votes(parts, target, classes).reshape(len(target), -1).mean(0)
        kernels = axes, anchors, 1 / np.array(widths), usual, votes.reshape(len(votes), -1) - usual
        self.head = GaussianProcessHead(scaler.centre, scaler.scale, *kernels, parts=parts)
        self.grams = np.stack(list(self.head.kernels(features.labelled, votes)))
        self.votes, self.wanted = votes.astype(np.float64), np.eye(classes)[labels]
        count, self.caution = len(parts), CAUTION * features.overlap
        self.trusts = np.vstack([np.eye(count), np.full(count, 0.5 / count), np.zeros(count)])

    def _prior(self, trust: np.ndarray, index: np.ndarray) -> np.ndarray:
        return trust @ self.votes[index] + (1 - trust.sum()) / self.wanted.shape[1]

    def _candidates(self, index: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Yield each one's kernel, trust in the heads, coefficients and leave-one-out scores."""
        wanted = self.wanted[index]
        residuals = [wanted - self._prior(trust, index) for trust in self.trusts]
        grams = [*self.grams[:, index[:, None], index], np.zeros((len(index), len(index)))]
        for kernel, gram in enumerate(grams):
            sizes, vectors = np.linalg.eigh(gram.astype(np.float64) + SHARED_VARIANCE)
            for noise in NOISES:
                shrunk = vectors / (sizes.clip(0) + noise)
                diagonal = (shrunk * vectors).sum(1, keepdims=True)
                for trust, residual in zip(self.trusts, residuals, strict=True):
                    coefficients = shrunk @ (vectors.T @ residual)
                    yield kernel, trust, coefficients, wanted - coefficients / diagonal

    def fit(self, index: np.ndarray) -> tuple[float, GaussianProcessHead]:
        """Average the candidates on these labels. Returns the leave-one-out loss, and the head."""
        # The rate grows with the root of their number, as in Hedge: few cannot single out a winner.
        wanted, rate = self.wanted[index], np.sqrt(len(index))
        unchanged = self._prior(self.trusts[0], index)
        others = (KERNELS + 1) * len(NOISES) * len(self.trusts)

        def merit(scores: np.ndarray) -> float:
            return float(((_brier(scores, wanted) + 0.5) / (len(index) + 0.5)) ** -rate)

        total = merit(unchanged) * others * (EVEN_ODDS / len(index)) ** 2
        trusted, left_out = total * self.trusts[0], total * unchanged
        corrections = np.zeros((KERNELS + 1, *self.wanted.shape))
        for kernel, trust, coefficients, scores in self._candidates(index):
            total += (weight := merit(scores))
            trusted += weight * trust
            left_out += weight * scores
            corrections[kernel, index] += weight * coefficients
        hedge = total * self.caution / len(index)
        trusted, left_out = trusted + hedge * self.trusts[0], left_out + hedge * unchanged
        total += hedge
        trusted, left_out, corrections = trusted / total, left_out / total, corrections / total

        def loss(sharpness: float) -> float:
            # Few labels seldom show a mistake, so the sharpness is held towards 1.
            of_label = (heads.softmax(sharpness * heads.as_logits(left_out)) * wanted).sum(1)
            return float(8 * np.log(sharpness) ** 2 - np.log(of_label + 0.01).sum())

        return _brier(left_out, wanted), replace(
            self.head,
            trust=trusted[:, None],
            corrections=corrections[:KERNELS],
            bias=SHARED_VARIANCE * corrections.sum((0, 1)) + (1 - trusted.sum()) / wanted.shape[1],
            sharpness=min(SHARPNESSES, key=loss),
        )


def teach(
    by_encoder: Sequence[EncoderFeatures],
    labels: np.ndarray,
    classes: int,
    measuring: np.ndarray,
    as_linear: bool = False,
) -> FitResult:
    """Fit a head to at most MOST_LABELS `labels`, and cross-validate it on those at `measuring`.

    Every choice that labels inform is made again inside each fold. With `as_linear`, the result
    is the linear head that comes nearest, for a network that must keep its architecture.
    """
    ensembles = [_Ensemble(features, labels, classes) for features in by_encoder]
    everything = np.arange(len(labels))

    def best(index: np.ndarray) -> tuple[int, Head]:
        losses, fitted = zip(*(ensemble.fit(index) for ensemble in ensembles), strict=True)
        head, features = fitted[chosen := int(np.argmin(losses))], by_encoder[chosen]
        if not as_linear:
            return chosen, head
        from acclimate.models.learners.linear import imitating  # It imports scikit-learn.

        rows = np.concatenate([sample(features.target, SMALL_SAMPLE), features.labelled[index]])
        return chosen, imitating(head.probabilities(rows), rows, features.heads[0])

    tested = sample(measuring, ENOUGH_TO_MEASURE if len(labels) > 1 else 0)
    guesses = np.zeros((len(tested), classes))
    folds = int(np.ceil(FOLDS * len(tested) / len(labels)))
    for fold in np.array_split(np.arange(len(tested)), min(folds, len(tested))) if folds else ():
        chosen, head = best(np.setdiff1d(everything, tested[fold]))
        guesses[fold] = head.probabilities(by_encoder[chosen].labelled[tested[fold]])
    return FitResult(*best(everything), tested, guesses)


# Numbers.

MOST_FOR_SIZES = 200
"""The kernels' sizes are fitted on this many of the labels."""
BIAS, SLOPE, REBALANCE = 0.4, 0.2, 0.3
"""The prior sizes of three corrections, in the label's standard deviations: an offset, a slope, and
new weights for the heads."""
FEATURES, NOISE = 0.3, 0.7
"""The prior sizes of each feature kernel and of the noise, in the residuals' standard
deviations."""
WHITENED_FLOOR = 3e-4
"""Directions with less than this share of the total variance are not magnified further."""
OUTLYING = 1.5
"""A label whose error is beyond this many medians is trusted less, in proportion."""


@dataclass(frozen=True)
class Correction:
    head: ResidualHead
    held_out: np.ndarray
    """(labels, 1) scores, each as if that label had not been given."""


def _terms(head: Head) -> tuple[np.ndarray, tuple[Head, ...]]:
    """Return the weights and the heads that it is the sum of, before any earlier correction."""
    if isinstance(head, ResidualHead):
        return head.prior, head.parts
    if not isinstance(head, Blend):
        return np.ones(1), (head,)
    weights, parts = [], list[Head]()
    for weight, part in zip(head.weights, head.parts, strict=True):
        inner, terms = _terms(part)
        weights += list(weight * inner)
        parts += [replace(head, weights=(1.0,), parts=(term,)) for term in terms]
    return np.array(weights), tuple(parts)


def _kernel_variances(kernels: np.ndarray, residuals: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """Return the kernels' most probable variances. Sizes have a log-normal prior at `likely`."""
    kernels, residuals = kernels[:, :MOST_FOR_SIZES, :MOST_FOR_SIZES], residuals[:MOST_FOR_SIZES]

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        variances = (likely * np.exp(logs)) ** 2
        covariance = np.tensordot(variances, kernels, 1)
        inverse = np.linalg.inv(covariance)
        dual = inverse @ residuals
        value = residuals @ dual + np.linalg.slogdet(covariance)[1] + logs @ logs
        slopes = variances * ((inverse - np.outer(dual, dual)) * kernels).sum((1, 2))
        return value / 2, slopes + logs

    bounds = [(-4, 12)] * len(likely)
    found = optimize.minimize(loss, np.zeros(len(likely)), jac=True, bounds=bounds, tol=1e-4)
    return (likely * np.exp(found.x)) ** 2


def _robust_inverse(covariance: np.ndarray, noise: float, residuals: np.ndarray) -> np.ndarray:
    """Invert the covariance, adding noise for labels that the others predict badly."""
    inverse = np.linalg.inv(covariance)
    for _ in range(3):
        errors = np.abs(inverse @ residuals / np.diag(inverse))
        doubts = np.maximum(1, errors / (OUTLYING * np.median(errors) + 1e-9))
        inverse = np.linalg.inv(covariance + np.diag(noise * (doubts - 1)))
    return inverse


def _whitening(points: np.ndarray) -> np.ndarray:
    """Return a (D, components) whitening map. In spectra, the label is in faint directions."""
    _, lengths, axes = linalg.svd(points - points.mean(0), full_matrices=False)
    axes = axes.T / np.sqrt(lengths**2 + WHITENED_FLOOR * np.sum(lengths**2) + 1e-12)
    return axes / (np.linalg.norm(points @ axes) / len(points) ** 0.5 + 1e-12)


def fit_correction(
    head: Head, features: np.ndarray, scores: np.ndarray, target: np.ndarray, measured: np.ndarray
) -> Correction:
    """Correct `head` by `features` that are labelled with `scores`, and come in random order."""
    features, scores = features[:MOST_LABELS], scores[:MOST_LABELS]
    target = sample(target, SMALL_SAMPLE)
    prior, parts = _terms(head)
    votes = np.hstack([part.all_scores(features) for part in parts], dtype=np.float64)
    usual = np.array([part.all_scores(target).mean(dtype=np.float64) for part in parts])
    residuals = scores - votes @ prior
    centre, spread = target.mean(0, np.float64), target.std(0, np.float64)
    scale = 1 / divisors(np.where(measured, spread, INDICATOR_SPREAD), centre)
    points, others = heads.placed(features, centre, scale), heads.placed(target, centre, scale)
    whitening, length = _whitening(others), np.square(others).sum(1).mean() + 1e-12

    # Each of the first five kernels is linear: in a constant, the votes or the features.
    contrasts = (np.eye(len(prior)) - 1 / len(prior)) * 2**0.5
    maps = [prior[:, None], contrasts, np.eye(len(centre)) / length**0.5, whitening]
    inputs = [votes - usual, votes - usual, points, points]
    bases = [rows @ mapping for rows, mapping in zip(inputs, maps, strict=True)]
    sharpness, count = 0.75 / length, len(scores)
    linear, radial = [basis @ basis.T for basis in bases], heads.radial(points, points, sharpness)
    kernels = np.array([np.ones((count, count)), *linear, radial, np.eye(count)])
    # A deviation of the label counts as one more residual, for when there are hardly any.
    size = np.sqrt((residuals.var() * count + BIAS**2 / count) / count)
    likely = np.array([BIAS, SLOPE, REBALANCE, *[FEATURES * size] * 3, NOISE * size])
    variances = _kernel_variances(kernels, residuals, likely)
    inverse = _robust_inverse(np.tensordot(variances, kernels, 1), variances[-1], residuals)
    dual = inverse @ residuals

    slope, rebalance, plain, whitened = (
        variance * mapping @ (basis.T @ dual)
        for variance, mapping, basis in zip(variances[1:5], maps, bases, strict=True)
    )
    corrected = ResidualHead(
        prior=prior,
        slopes=prior + slope + rebalance,
        bias=variances[0] * dual.sum() - usual @ (slope + rebalance),
        centre=centre,
        scale=scale,
        linear=plain + whitened,
        anchors=points,
        sharpness=sharpness,
        corrections=variances[5] * dual,
        parts=parts,
    )
    return Correction(corrected, (scores - dual / np.diag(inverse))[:, None])
