"""Turning the ensemble's labels for one sample into a head that labels any item."""

import numpy as np
from scipy import linalg
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.neighbours import nearest_in
from acclimate.geometry.space import Space, plane_height
from acclimate.heads.base import on_sphere
from acclimate.heads.kernel import KernelHead, kernel_basis
from acclimate.runtime.seeding import numpy_generator

HEAD_WHITENING = 0.5
HEAD_RIDGE = 1e-5
SOURCE_SHARE_IN_HEAD = 0.05


def distil(space: Space, probabilities: np.ndarray, landmarks: int, seed: int) -> KernelHead:
    """Kernel ridge regression onto the ensemble's probabilities.

    Source items, moved onto the target, take a small part: they keep a class that this sample
    of the target lacks available to later items.
    """
    count, classes = probabilities.shape
    labels, from_target = space.labels, space.sample_domain == FROM_TARGET
    offset = probabilities.mean(0) @ space.means
    factors = space.whitening(HEAD_WHITENING)
    rows = np.concatenate([space.target, space.labelled - offset * ~from_target[:, None]]) * factors
    height = plane_height(rows)
    points = on_sphere(rows, height).astype(np.float32)
    chosen, sharpness = (
        points[numpy_generator(seed, "landmarks").permutation(count)[:landmarks]],
        1.0,
    )
    if len(chosen) > 1:
        # A landmark's influence fades over the distance to its tenth neighbour.
        sharpness = 1 / max(float(np.median(nearest_in(chosen, None, 10)[1][:, -1])) ** 2 / 2, 0.01)

    wanted = np.concatenate([probabilities, np.eye(classes)[labels]])
    labelled_weights = np.where(from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(labels))
    roots = np.sqrt(np.concatenate([np.full(count, 1 / count), labelled_weights]))[:, None]
    basis = kernel_basis(points, chosen, sharpness)
    weighted = basis * roots
    gram = weighted.T @ weighted + HEAD_RIDGE * np.eye(basis.shape[1])
    solution = linalg.solve(gram, weighted.T @ (roots * (wanted - 1 / classes)), assume_a="pos")
    scores = basis[:count] @ solution
    scale = minimize_scalar(
        lambda scale: -(probabilities * log_softmax(scale * scores, 1)).sum(), bounds=(1, 30)
    ).x
    return KernelHead(
        rooted=space.rooted,
        centre=space.target_centre,
        projection=space.axes * factors / height,
        landmarks=chosen,
        sharpness=sharpness,
        weight=scale * solution.T,
        bias=np.zeros(classes),
    )
