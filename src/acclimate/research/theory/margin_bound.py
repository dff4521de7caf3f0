"""The Rademacher margin bound on the error of a linear classifier, without shift."""

import numpy as np

from acclimate.research.theory.arrays import Array

FAILURE_PROBABILITY = 0.05


def margin_bound(head: Array, signed_features: Array) -> float:
    """Bound the error of a unit head (k,) from its n labelled rows y·z (n, k).

    For every margin ξ at once, with probability 1 - δ, the error is at most

        share(y·hᵀz < ξ) + 4R/(ξ√n) + √(log log₂(4R/ξ) / n) + √(log(1/δ) / 2n),

    where R bounds ‖z‖. Gaussian inputs are unbounded, so R is the sample's largest norm. The
    result is the least value over ξ, and says nothing once it reaches 1.
    """
    n = len(signed_features)
    radius = np.linalg.norm(signed_features, axis=1).max()
    margins = np.sort(signed_features @ head)
    # Between two observed margins the first term is constant and the others fall.
    candidates = margins[margins > 0]
    bounds = (
        np.searchsorted(margins, candidates) / n
        + 4 * radius / (candidates * np.sqrt(n))
        + np.sqrt(np.log(np.log2(4 * radius / candidates)) / n)
        + np.sqrt(np.log(1 / FAILURE_PROBABILITY) / (2 * n))
    )
    return float(bounds.min(initial=1.0))
