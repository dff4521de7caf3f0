"""The head that the self-training ensemble is distilled into."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, library, on_sphere


def signed_root(features: Array, rooted: Array) -> Array:
    """A square root where `rooted` is positive. Within that much of zero it stays linear."""
    xp = library(features)
    return features / xp.sqrt(xp.where(rooted > 0, abs(features) + rooted, 1))


def kernel_basis(points: Array, landmarks: Array, sharpness: Array) -> Array:
    xp = library(points)
    return xp.concatenate([points, xp.exp((points @ landmarks.T - 1) * sharpness)], 1)


@dataclass(eq=False)
class KernelHead(Head):
    """Project onto a unit sphere, then score linearly and by nearby landmarks.

    The landmarks let it follow class boundaries that a neighbour graph found, while still
    predicting each item on its own.
    """

    kind = "sphere"

    rooted: Array
    centre: Array
    projection: Array
    landmarks: Array
    sharpness: Array
    weight: Array
    bias: Array

    def scores(self, features: Array) -> Array:
        points = on_sphere((signed_root(features, self.rooted) - self.centre) @ self.projection)
        return kernel_basis(points, self.landmarks, self.sharpness) @ self.weight.T + self.bias
