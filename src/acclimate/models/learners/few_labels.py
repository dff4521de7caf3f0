"""Learning from a few labelled target items, on top of the heads that a run already has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize

from acclimate.models.feature_space import Axes, Scaler, sample, squared_distances
from acclimate.models.heads import (
    KERNELS,
    Blend,
    GaussianProcessHead,
    Head,
    ResidualHead,
    as_logits,
    placed,
    radial,
    softmax,
    votes,
)

# Learning from a few labelled target items, on top of the heads that a run already has.
#
# Each candidate is a Gaussian process on one-hot labels: a prior mean (one of the heads, a cautious
# blend, or ignorance), a kernel and a noise level. Its leave-one-out predictions have a closed form
# (Rasmussen and Williams, eq. 5.12), and the candidates are averaged by how well those score.

NOISES = (0.03, 0.3, 1.5, 8)
SHARED_VARIANCE = 0.5
"""Added to every kernel, so that every candidate can correct the class shares."""
WIDE, NARROW_QUANTILE = 1.5, 0.1
LEARNING_RATE = 1.5
"""Times the root of the number of labels, as in Hedge: few labels cannot single out a winner."""
EVEN_ODDS = 20
"""With this many labels the delivered head, unchanged, starts level with all the candidates."""
SHARPNESSES = np.geomspace(0.7, 2.5, 12)
FOLDS, ENOUGH_TO_MEASURE = 10, 400
MOST_LABELS = 2000


@dataclass(frozen=True)
class EncoderFeatures:
    """One encoder's features, and the heads that read them, the delivered one first."""

    heads: Sequence[Head]
    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    """Unlabelled: any sample of the target."""
    labelled: np.ndarray


@dataclass(frozen=True)
class FitResult:
    encoder: int
    """Whose features the head reads."""
    head: GaussianProcessHead
    tested: np.ndarray
    """Positions among the labels."""
    guesses: np.ndarray
    """Their probabilities when everything was fitted again without them."""


@dataclass(frozen=True)
class _Fit:
    trust: np.ndarray
    corrections: np.ndarray
    bias: np.ndarray
    sharpness: float
    loss: float


def _relevance(source: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each feature tells the source's classes apart. None is left out altogether."""
    points = Scaler.of(source).place(source)
    points -= points.mean(0)
    between = sum(np.mean(own := labels == c) * points[own].mean(0) ** 2 for c in np.unique(labels))
    explained = between / (points.var(0) + 0.1)
    return np.sqrt(explained / (explained.mean() + 1e-12) + 0.02)


def _unfitted(features: EncoderFeatures, classes: int) -> GaussianProcessHead:
    """With everything that needs no labels."""
    scaler, target = Scaler.of(features.target), sample(features.target)
    points, relevance = scaler.place(target), _relevance(features.source, features.source_labels)
    plain, weighted = Axes.of(points), Axes.of(points * relevance)
    axes = np.stack(
        [plain.whitened(0.5), plain.whitened(1), relevance[:, None] * weighted.whitened(0)]
    )
    anchors = scaler.place(features.labelled) @ axes
    near = [
        np.quantile(squared_distances(points[:500] @ projection, own), NARROW_QUANTILE)
        for projection, own in zip(axes, anchors, strict=True)
    ]
    usual = votes(features.heads, target, classes).reshape(len(target), -1).mean(0)
    on_anchors = votes(features.heads, features.labelled, classes).reshape(
        len(features.labelled), -1
    )
    sharpnesses = [[1 / WIDE, WIDE / max(gap, 1e-3)] for gap in near]
    return GaussianProcessHead(
        scaler.centre,
        scaler.scale,
        axes,
        anchors,
        sharpnesses,
        usual,
        on_anchors - usual,
        parts=tuple(features.heads),
    )


def _brier(scores: np.ndarray, wanted: np.ndarray) -> float:
    scores = scores.clip(1e-3)
    return float(np.square(scores / scores.sum(1, keepdims=True) - wanted).sum())


def _probabilities(scores: np.ndarray, sharpness: float) -> np.ndarray:
    return softmax(sharpness * as_logits(scores))


class _Ensemble:
    def __init__(self, features: EncoderFeatures, labels: np.ndarray, classes: int) -> None:
        self.head = _unfitted(features, classes)
        own = votes(features.heads, features.labelled, classes)
        self.grams = np.stack(list(self.head.kernels(features.labelled, own)))
        self.votes, self.wanted = own.astype(np.float64), np.eye(classes)[labels]
        parts = len(features.heads)
        self.trusts = np.vstack([np.eye(parts), np.full(parts, 0.5 / parts), np.zeros(parts)])

    def _prior(self, trust: np.ndarray, index: np.ndarray) -> np.ndarray:
        return trust @ self.votes[index] + (1 - trust.sum()) / self.wanted.shape[1]

    def _candidates(
        self, index: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Each one's kernel, trust, coefficients and leave-one-out scores."""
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

    def fit(self, index: np.ndarray) -> _Fit:
        wanted, rate = self.wanted[index], LEARNING_RATE * np.sqrt(len(index))
        unchanged = self._prior(self.trusts[0], index)
        others = (KERNELS + 1) * len(NOISES) * len(self.trusts)

        def merit(scores: np.ndarray) -> float:
            return float(((_brier(scores, wanted) + 0.5) / (len(index) + 0.5)) ** -rate)

        total = merit(unchanged) * others * (EVEN_ODDS / len(index)) ** 2
        trusted, left_out = total * self.trusts[0], total * unchanged
        corrections = np.zeros((KERNELS + 1, *wanted.shape))
        for kernel, trust, coefficients, scores in self._candidates(index):
            total += (weight := merit(scores))
            trusted += weight * trust
            left_out += weight * scores
            corrections[kernel] += weight * coefficients
        trusted, left_out, corrections = trusted / total, left_out / total, corrections / total
        bias = SHARED_VARIANCE * corrections.sum((0, 1)) + (1 - trusted.sum()) / wanted.shape[1]
        # Few labels seldom show a mistake, so the sharpness is held towards 1.
        losses = [
            np.log(sharpness) ** 2 * 8
            - np.log((_probabilities(left_out, sharpness) * wanted).sum(1) + 0.01).sum()
            for sharpness in SHARPNESSES
        ]
        sharpness = float(SHARPNESSES[np.argmin(losses)])
        return _Fit(trusted, corrections[:KERNELS], bias, sharpness, _brier(left_out, wanted))

    def guess(self, fit: _Fit, index: np.ndarray, held: np.ndarray) -> np.ndarray:
        corrected = (self.grams[:, held[:, None], index] @ fit.corrections).sum(0)
        return _probabilities(fit.trust @ self.votes[held] + fit.bias + corrected, fit.sharpness)


def teach(
    by_encoder: Sequence[EncoderFeatures], labels: np.ndarray, classes: int, measuring: np.ndarray
) -> FitResult:
    """Fit to at most MOST_LABELS `labels`, and cross-fit those at the positions `measuring`.

    Every choice that labels inform is made again inside each fold.
    """
    ensembles, everything = (
        [_Ensemble(f, labels, classes) for f in by_encoder],
        np.arange(len(labels)),
    )

    def best(index: np.ndarray) -> tuple[int, _Fit]:
        return min(
            enumerate(ensemble.fit(index) for ensemble in ensembles), key=lambda one: one[1].loss
        )

    tested = sample(measuring, ENOUGH_TO_MEASURE if len(labels) > 1 else 0)
    guesses = np.zeros((len(tested), classes))
    folds = int(np.ceil(FOLDS * len(tested) / len(labels)))
    for fold in np.array_split(np.arange(len(tested)), min(folds, len(tested))) if folds else ():
        chosen, fit = best(rest := np.setdiff1d(everything, tested[fold]))
        guesses[fold] = ensembles[chosen].guess(fit, rest, tested[fold])
    chosen, fit = best(everything)
    ensemble, heads = ensembles[chosen], by_encoder[chosen].heads
    if len(heads) > 2:  # Every part slows each prediction, and a third adds no accuracy.
        kept = heads[0], heads[1 + int(fit.trust[1:].argmax())]
        ensemble = _Ensemble(replace(by_encoder[chosen], heads=kept), labels, classes)
        fit = ensemble.fit(everything)
    head = replace(
        ensemble.head,
        trust=fit.trust[:, None],
        corrections=fit.corrections,
        bias=fit.bias,
        sharpness=fit.sharpness,
    )
    return FitResult(chosen, head, tested, guesses)


# Learning from a few target labels: slope and bias first, then what the features say of the rest.
#
# It is one Gaussian process on the residuals. Each kind of correction is a kernel whose size the
# labels decide, so with few labels the result is little more than a slope and a bias.

REGRESSION_MOST_LABELS, MOST_FOR_SIZES, SAMPLE = 2000, 200, 1000
BIAS, SLOPE, REBALANCE = 0.4, 0.2, 0.3
"""The likely sizes of the first corrections, in deviations of the label."""
FEATURES, NOISE = 0.3, 0.7
"""Those of each kernel on the features and of the noise, in deviations of the residuals."""
WHITENED_FLOOR = 3e-4
"""Of the total variance. Fainter directions are not magnified further."""
OUTLYING = 1.5
"""A label whose error is beyond this many medians is trusted less, in proportion."""


@dataclass(frozen=True)
class Correction:
    head: ResidualHead
    held_out: np.ndarray
    """(labels, 1) scores, each as if that label had not been given."""


def _terms(head: Head) -> tuple[np.ndarray, tuple[Head, ...]]:
    """The weights and heads that it is the sum of, before any earlier correction."""
    if isinstance(head, ResidualHead):
        return head.prior, head.parts
    if not isinstance(head, Blend):
        return np.ones(1), (head,)
    weights, parts = [], list[Head]()
    for weight, part in zip(head.weights, head.parts, strict=True):
        own, terms = _terms(part)
        weights += list(weight * own)
        parts += [replace(head, weights=(1.0,), parts=(term,)) for term in terms]
    return np.array(weights), tuple(parts)


def _sizes(kernels: np.ndarray, residuals: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """The kernels' most probable variances. Each size is within a factor e or so of `likely`."""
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
    return np.asarray((likely * np.exp(found.x)) ** 2)


def _robust_inverse(covariance: np.ndarray, noise: float, residuals: np.ndarray) -> np.ndarray:
    inverse = np.linalg.inv(covariance)
    for _ in range(3):
        errors = np.abs(inverse @ residuals / np.diag(inverse))
        doubts = np.maximum(1, errors / (OUTLYING * np.median(errors) + 1e-9))
        inverse = np.linalg.inv(covariance + np.diag(noise * (doubts - 1)))
    return inverse


def _whitening(points: np.ndarray) -> np.ndarray:
    """(D, components). In spectra the label lies in faint directions, which this brings out."""
    _, lengths, axes = linalg.svd(points - points.mean(0), full_matrices=False)
    axes = axes.T / np.sqrt(lengths**2 + WHITENED_FLOOR * np.sum(lengths**2) + 1e-12)
    return np.asarray(axes / (np.linalg.norm(points @ axes) / len(points) ** 0.5 + 1e-12))


def fit_correction(
    head: Head, features: np.ndarray, scores: np.ndarray, target: np.ndarray, measured: np.ndarray
) -> Correction:
    """`features` are labelled with `scores`, in random order. `target` is unlabelled."""
    features, scores = features[:REGRESSION_MOST_LABELS], scores[:REGRESSION_MOST_LABELS]
    target = target[np.random.default_rng(0).permutation(len(target))[:SAMPLE]]
    prior, parts = _terms(head)
    votes, usual = (
        np.hstack([part.all_scores(rows) for part in parts]).astype(np.float64)
        for rows in (features, target)
    )
    usual, residuals = usual.mean(0), scores - votes @ prior
    centre, spread = target.mean(0, np.float64), target.std(0, np.float64)
    spread = np.where(measured, spread, 0.5)
    scale = 1 / np.where(spread > 1e-7 * np.abs(centre), spread, np.inf)
    points, others = placed(features, centre, scale), placed(target, centre, scale)
    whitening, length = _whitening(others), np.square(others).sum(1).mean() + 1e-12

    # Each of the first five kernels is linear: in a constant, the votes or the features.
    contrasts = (np.eye(len(prior)) - 1 / len(prior)) * 2**0.5
    maps = [prior[:, None], contrasts, np.eye(len(centre)) / length**0.5, whitening]
    inputs = [votes - usual, votes - usual, points, points]
    bases = [rows @ mapping for rows, mapping in zip(inputs, maps, strict=True)]
    sharpness, count = 0.75 / length, len(scores)
    kernels = np.array(
        [
            np.ones((count, count)),
            *(basis @ basis.T for basis in bases),
            radial(points, points, sharpness),
            np.eye(count),
        ]
    )
    # A deviation of the label counts as one more residual, for when there are hardly any.
    size = np.sqrt((residuals.var() * count + BIAS**2 / count) / count)
    likely = np.array([BIAS, SLOPE, REBALANCE, *[FEATURES * size] * 3, NOISE * size])
    variances = _sizes(kernels, residuals, likely)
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
