"""Self-training on the target, and the small head that then learns the resulting labels.

A ridge classifier labels the target, the labels are smoothed over the target's neighbour graph, and
the classifier is fitted again with the most confident of them. Each round uses more of them.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from acclimate.adapters.space import RIDGE, USUAL_WHITENING, Space
from acclimate.compute import numpy_generator
from acclimate.models import feature_space
from acclimate.models.feature_space import NEIGHBOURS, SMALL_SAMPLE, plane_height
from acclimate.models.heads import KernelHead, kernel_basis, on_sphere
from acclimate.models.learners.linear import ridge_weights
from acclimate.models.priors import balance

SOURCE_WEIGHT = 0.6
FIRST_SHARE = 0.3
"""The most confident share of each class that the first round trains on. The last round uses
all."""
SMOOTHING = (0.8, 10)
"""The share and the steps of label propagation."""
TEMPERATURE = 0.3
BALANCING = 0.5
"""How strongly labels are held to the class priors, from 0 to 1, where those are given."""
HEAD_RIDGE, SOURCE_SHARE_IN_HEAD = 1e-5, 0.05


def smoothed(graph: sparse.csr_array, probabilities: np.ndarray) -> np.ndarray:
    return feature_space.propagated(graph, probabilities, *SMOOTHING)


def confident_weights(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Return equal weight for each class, spread over its most confident `share` of items."""
    count, classes = probabilities.shape
    labels = probabilities.argmax(1)
    order = np.lexsort((-probabilities.max(1), labels))
    sizes = np.bincount(labels, minlength=classes)
    taken = np.ceil(share * sizes)
    place = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
    # A class with only a few strays may be absent, so they are not scaled up to a full share.
    each = 1 / np.maximum(taken, share * count / classes / 2) / classes
    weights = np.zeros(count, np.float32)
    weights[order] = (place < np.repeat(taken, sizes)) * np.repeat(each, sizes)
    return weights


def _offset_by_labels(space: Space, labels: np.ndarray) -> np.ndarray:
    """Return the offset that brings the target's classes onto the source's, on average.

    Every class counts the same, unless it has so few items that it may be absent.
    """
    present, counts = np.unique(labels, return_counts=True)
    gaps = space.means[present] - feature_space.class_means(space.target, labels)
    weights = counts / (counts + len(labels) / len(space.means) / 10)
    return np.average(gaps, 0, weights).astype(np.float32)


def self_train(
    space: Space,
    graph: sparse.csr_array,
    offset: np.ndarray,
    rounds: int,
    priors: np.ndarray | None = None,
) -> np.ndarray:
    """Return (target items, classes) probabilities, starting with the target moved by `offset`.

    With `priors`, the labels are pulled towards those class priors in every round.
    """
    classes, known, height = len(space.means), space.from_target, plane_height(space.labelled)
    codes = np.eye(classes, dtype=np.float32) - 1 / classes

    def moments(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, weights = on_sphere(rows, height), 1 / np.bincount(labels)[labels] / classes
        weighted = (points * weights[:, None]).astype(np.float32)
        return weighted.T @ points, weighted.T @ codes[labels]

    source = moments(space.labelled[~known], space.labels[~known])
    weights, guesses = np.zeros(len(space.target), np.float32), np.zeros((1, 1), np.float32)
    for done in range(rounds + 1):
        (gram, cross), target = source, on_sphere(space.target + offset, height)
        if known.any():
            given = moments(space.labelled[known] + offset, space.labels[known])
            gram, cross = (gram + given[0]) / 2, (cross + given[1]) / 2
        if done:
            weighted = target * weights[:, None]
            gram = SOURCE_WEIGHT * gram + weighted.T @ target
            cross = SOURCE_WEIGHT * cross + weighted.T @ guesses
        solved = target @ np.linalg.inv(gram + RIDGE * np.eye(len(gram), dtype=np.float32))
        # Leave-one-out scores: an item's own pseudo-label must not vote for itself.
        leverage = ((solved * target).sum(1) * weights)[:, None]
        scores = (solved @ cross - leverage * guesses) / (1 - leverage)
        probabilities = softmax(scores / (TEMPERATURE * scores.std() + 1e-12), 1)
        if priors is not None:
            probabilities = balance(probabilities, priors, BALANCING)
        probabilities = smoothed(graph, probabilities)

        share = FIRST_SHARE + (1 - FIRST_SHARE) * min(1, done / max(1, rounds - 1))
        weights = (1 - SOURCE_WEIGHT) * confident_weights(probabilities, share)
        labels = probabilities.argmax(1)
        guesses, offset = codes[labels], _offset_by_labels(space, labels)
    return probabilities


def distil(
    space: Space, probabilities: np.ndarray, seed: int, most: int = SMALL_SAMPLE
) -> KernelHead:
    """Fit a head that labels any item, by kernel ridge regression onto the `probabilities`.

    Source items, moved onto the target, take a small part. They keep a class that this sample
    of the target lacks available to later items. `most` limits the landmarks.
    """
    space, (count, classes) = space.whitened(USUAL_WHITENING), probabilities.shape
    offsets = probabilities.mean(0) @ space.means * ~space.from_target[:, None]
    rows = np.concatenate([space.target, space.labelled - offsets])
    height, sharpness = plane_height(rows), 1.0
    points = on_sphere(rows, height).astype(np.float32)
    landmarks = points[numpy_generator(seed, "landmarks").permutation(count)[:most]]
    if len(landmarks) > 1:  # A landmark's influence fades over the distance to its neighbours.
        distances = feature_space.nearest_in(landmarks, None, NEIGHBOURS)[1][:, -1]
        sharpness = 1 / max(float(np.median(distances)) ** 2 / 2, 0.01)

    wanted = np.concatenate([probabilities, np.eye(classes)[space.labels]]) - 1 / classes
    weights = np.where(space.from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(space.labels))
    roots = np.sqrt(np.concatenate([np.full(count, 1 / count), weights]))[:, None]
    basis = kernel_basis(points, landmarks, sharpness)
    (solution,) = ridge_weights(basis * roots, wanted * roots, [HEAD_RIDGE])
    scores = basis[:count] @ solution
    scale = minimize_scalar(
        lambda scale: -(probabilities * log_softmax(scale * scores, 1)).sum(), bounds=(1, 30)
    ).x
    placing = space.rooted, space.target_centre, space.axes / height
    return KernelHead(*placing, landmarks, sharpness, scale * solution.T, np.zeros(classes))
