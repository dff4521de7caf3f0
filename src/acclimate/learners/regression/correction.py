"""Learning from a few target labels: slope and bias first, then what the features say of the rest.

It is one Gaussian process on the residuals. Each kind of correction is a kernel whose size the
labels decide, so with few labels the result is little more than a slope and a bias.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize

from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.heads.residual import ResidualHead, placed, radial

MOST_LABELS, MOST_FOR_SIZES, SAMPLE = 2000, 200, 1000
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
    features, scores = features[:MOST_LABELS], scores[:MOST_LABELS]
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
