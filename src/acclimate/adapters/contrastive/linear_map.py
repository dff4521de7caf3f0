"""The contrastive map in closed form, with its views and strength chosen from the data.

A linear map that keeps views of an item together and items apart is given by the generalised
eigenvectors of the features' covariance against that between views (Garg et al. 2023).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from acclimate.geometry.neighbours import unit
from acclimate.geometry.space import Space, class_means
from acclimate.heads.kernel import signed_root
from acclimate.models.view_pairs import Families, ViewPairs

STRENGTHS = (1 / 3, 1, 3)
"""The weight of the views' covariance against a ridge of the same trace. At 0 nothing is mapped."""
TRIAL_STRENGTH = 3
"""Each family is tried alone at the most that it could be given."""


@dataclass(frozen=True)
class Trial:
    """What a map does, as far as can be told without the target's labels."""

    right: np.ndarray
    """For each labelled item, whether the nearest class mean is its own."""
    weights: np.ndarray
    """They sum to 1, and give each class the same."""
    gap: float
    """The squared distance between the domains' means, over the variance within a domain."""

    @property
    def accuracy(self) -> float:
        return float(self.weights @ self.right)

    def trails(self, other: "Trial") -> bool:
        """By more than a standard error."""
        error = np.linalg.norm(self.weights[self.right != other.right])
        return bool(self.accuracy < other.accuracy - error)


@dataclass(frozen=True)
class MapChoice:
    unmapped: Trial
    trials: dict[str, Trial]
    """Of each family by itself."""
    kept: tuple[str, ...] = ()
    strength: float = 0


def displacements(space: Space, pairs: ViewPairs) -> np.ndarray:
    """(N, components): how far each view lies from its item."""
    plain, viewed = (signed_root(rows, space.rooted) for rows in (pairs.plain, pairs.viewed))
    return np.asarray((viewed - plain) @ space.axes)


def mapped(space: Space, pairs: list[ViewPairs], strength: float, components: int) -> Space:
    """Directions along which views move an item are shrunk, and the leading ones left are kept."""
    width = len(space.variances)
    ridged = np.eye(width)
    if pairs and (moves := displacements(space, ViewPairs.join(pairs))).any():
        within = moves.T @ moves
        ridged += strength * width / np.trace(within) * within
    variances, axes = linalg.eigh(np.diag(space.variances), ridged)
    axes = axes[:, -components:].astype(np.float32)
    return replace(
        space,
        axes=space.axes @ axes,
        variances=variances[-components:].clip(0).astype(np.float32),
        labelled=space.labelled @ axes,
        target=space.target @ axes,
        means=space.means @ axes,
    )


def _trial(space: Space) -> Trial:
    """Class means weigh directions as distances do. A fitted head would undo any linear map."""
    _, labels, counts = np.unique(space.labels, return_inverse=True, return_counts=True)
    points = unit(space.labelled)
    means = class_means(points, labels)
    distances = np.square(points).sum(1)[:, None] - 2 * points @ means.T + np.square(means).sum(1)
    # As if each item had been left out of its own class's mean.
    distances[np.arange(len(labels)), labels] *= np.square(counts / (counts - 1).clip(1))[labels]
    gap = np.square(space.shift).sum() / (space.variances.sum() / 2 + 1e-12)
    return Trial(distances.argmin(1) == labels, 1 / counts[labels] / len(counts), float(gap))


def choose_map(space: Space, families: Families, components: int) -> MapChoice:
    """A family is kept if it brings the domains closer and leaves the source's classes apart.

    The strength is the weakest that is as good as any on the source, since a map that the labels
    do not ask for may remove what tells the classes apart in the target.
    """

    def tried(names: tuple[str, ...], strength: float) -> Trial:
        return _trial(mapped(space, [families[name] for name in names], strength, components))

    unmapped = tried((), 0)
    trials = {name: tried((name,), TRIAL_STRENGTH) for name in families}
    kept = tuple(
        name
        for name, trial in trials.items()
        if trial.gap < unmapped.gap and not trial.trails(unmapped)
    )
    if not kept:
        return MapChoice(unmapped, trials)
    together = {strength: tried(kept, strength) for strength in STRENGTHS}
    best = max(together.values(), key=lambda trial: trial.accuracy)
    strength = min(strength for strength, trial in together.items() if not trial.trails(best))
    return MapChoice(unmapped, trials, kept, strength)
