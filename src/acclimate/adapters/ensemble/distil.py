"""Turning the committee's labels for one sample into a head that labels any item."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.space import Space, lift, plane_height
from acclimate.heads.registry import SphereHead
from acclimate.runtime.seeding import numpy_generator

HEAD_WHITENING = 0.5
HEAD_RIDGE = 1e-5
SOURCE_SHARE_IN_HEAD = 0.05


@torch.no_grad()
def distil(
    space: Space,
    probabilities: np.ndarray,
    landmarks: int,
    seed: int,
) -> SphereHead:
    """Kernel ridge regression onto the committee's probabilities.

    Source items, moved onto the target, take a small part: they keep a class that this sample
    of the target lacks available to later items.
    """
    count, classes = probabilities.shape
    labels, from_target = space.labels, space.sample_domain == FROM_TARGET
    offset = probabilities.mean(0) @ space.means
    factors = space.whitening(HEAD_WHITENING)
    rows = np.concatenate([space.target, space.labelled - offset * ~from_target[:, None]]) * factors
    height = plane_height(rows)
    points = torch.from_numpy(lift(rows, height))

    head = SphereHead(len(space.axes), len(factors), min(landmarks, count), classes)
    head.rooted.copy_(torch.from_numpy(space.rooted))
    head.centre.copy_(torch.from_numpy(space.target_centre))
    head.projection.copy_(torch.from_numpy(space.axes * factors / height))
    head.landmarks.copy_(points[numpy_generator(seed, "landmarks").permutation(count)[:landmarks]])
    if len(head.landmarks) > 1:
        # A landmark's influence fades over the distance to its tenth neighbour.
        similarity = (head.landmarks @ head.landmarks.T).topk(min(11, len(head.landmarks))).values
        head.sharpness.copy_(1 / (1 - similarity[:, -1].median()).clamp_min(0.01))

    wanted = torch.from_numpy(
        np.concatenate([probabilities, np.eye(classes, dtype=np.float32)[labels]])
    )
    labelled_weights = np.where(from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(labels))
    weights = torch.from_numpy(np.concatenate([np.full(count, 1 / count), labelled_weights]))
    basis = head.basis(points).double()
    weighted = basis * weights[:, None]
    gram = weighted.T @ basis + HEAD_RIDGE * torch.eye(basis.shape[1])
    solution = torch.linalg.solve(gram, weighted.T @ (wanted - 1 / classes).double())

    scores = basis[:count] @ solution
    scale = minimize_scalar(
        lambda scale: -float((wanted[:count] * (scale * scores).log_softmax(1)).sum()),
        bounds=(1, 30),
    ).x
    head.weight.copy_(scale * solution.T)
    return head
