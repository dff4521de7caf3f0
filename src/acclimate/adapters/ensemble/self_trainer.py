"""One member of the ensemble: ridge regression retrained on its own smoothed labels."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import softmax

from acclimate.geometry.priors import balance
from acclimate.geometry.space import plane_height, typical_length
from acclimate.heads.base import on_sphere

SOURCE_WEIGHT = 0.6
FIRST_SHARE = 0.3
SMOOTHING, SMOOTHING_STEPS = 0.8, 10
TEMPERATURE = 0.3


@dataclass(frozen=True)
class Inputs:
    labelled: np.ndarray
    labels: np.ndarray
    from_target: np.ndarray
    target: np.ndarray
    graph: sparse.csr_array
    shift: np.ndarray
    means: np.ndarray
    priors: np.ndarray
    rounds: int


@dataclass(frozen=True)
class Member:
    ridge: float
    on_sphere: bool
    balancing: float
    starts_centred: bool
    """Whether it begins by taking the whole difference in means for domain shift."""


def propagated(graph: sparse.csr_array, probabilities: np.ndarray) -> np.ndarray:
    """Label propagation: each item's probabilities give way to its neighbours'."""
    spread = probabilities
    for _ in range(SMOOTHING_STEPS):
        spread = (1 - SMOOTHING) * probabilities + SMOOTHING * (graph @ spread)
    return spread


def confident_weights(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Equal weight for each class, on its most confident `share` of items."""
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


def self_train(inputs: Inputs, member: Member) -> np.ndarray:
    classes, length = len(inputs.priors), typical_length(inputs.labelled)
    codes = np.eye(classes, dtype=np.float32) - 1 / classes
    height = plane_height(inputs.labelled)

    def place(rows: np.ndarray) -> np.ndarray:
        if member.on_sphere:
            return on_sphere(rows, height)
        return np.pad(rows, ((0, 0), (0, 1)), constant_values=height) / length

    def moments(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = 1 / np.bincount(labels, minlength=classes)[labels] / classes
        weighted = (rows * weights[:, None]).astype(np.float32)
        return weighted.T @ rows, weighted.T @ codes[labels]

    def smoothed(scores: np.ndarray) -> np.ndarray:
        own = softmax(scores / (TEMPERATURE * scores.std() + 1e-12), 1)
        return propagated(inputs.graph, balance(own, inputs.priors, member.balancing))

    known = inputs.from_target
    source = moments(place(inputs.labelled[~known]), inputs.labels[~known])
    offset = inputs.priors @ inputs.means if member.starts_centred else inputs.shift
    weights, guesses = np.zeros(len(inputs.target), np.float32), np.zeros((1, 1), np.float32)
    for done in range(inputs.rounds + 1):
        gram, cross = source
        if known.any():
            own = moments(place(inputs.labelled[known] + offset), inputs.labels[known])
            gram, cross = (gram + own[0]) / 2, (cross + own[1]) / 2
        target = place(inputs.target + offset)
        if done:
            weighted = target * weights[:, None]
            gram = SOURCE_WEIGHT * gram + weighted.T @ target
            cross = SOURCE_WEIGHT * cross + weighted.T @ guesses
        solved = target @ np.linalg.inv(gram + member.ridge * np.eye(len(gram), dtype=np.float32))
        # Leave-one-out scores: an item's own pseudo-label must not vote for itself.
        leverage = ((solved * target).sum(1) * weights)[:, None]
        probabilities = smoothed((solved @ cross - leverage * guesses) / (1 - leverage))

        share = FIRST_SHARE + (1 - FIRST_SHARE) * min(1, done / max(1, inputs.rounds - 1))
        weights = (1 - SOURCE_WEIGHT) * confident_weights(probabilities, share)
        guesses = codes[probabilities.argmax(1)]
        # The target's mean should sit where its estimated class mix puts it, not at the origin.
        offset = probabilities.mean(0) @ inputs.means
    return probabilities
