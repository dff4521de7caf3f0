"""The contrastive map in closed form, with its views and strength chosen from the data.

A linear map that keeps views of an item together and items apart is given by the generalised
eigenvectors of the features' covariance against that between views (Garg et al. 2023).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from acclimate.adapters.ensemble.adapter import space_of
from acclimate.geometry.neighbours import unit
from acclimate.geometry.space import Space, class_means, usual_components
from acclimate.heads.kernel import signed_root
from acclimate.learners.feature_set import FeatureSet
from acclimate.models.view_pairs import Families, ViewPairs

STRENGTHS = (1 / 3, 1, 3)
"""The weight of the views' covariance against a ridge of the same trace. At 0 nothing is mapped."""
TRIAL_STRENGTH = 3
"""Each family is tried alone at the most that it could be given."""
MOST_LOSS = 0.1
SPARE_COMPONENTS = 2
"""The map picks its components from this many times as many principal ones."""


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


def _displacements(space: Space, pairs: ViewPairs) -> np.ndarray:
    """(N, components): how far each view lies from its item."""
    plain, viewed = (signed_root(rows, space.rooted) for rows in (pairs.plain, pairs.viewed))
    return np.asarray((viewed - plain) @ space.axes)


def _mapped(space: Space, pairs: list[ViewPairs], strength: float, components: int) -> Space:
    """Directions along which views move an item are shrunk, and the leading ones left are kept."""
    width = len(space.variances)
    ridged = np.eye(width)
    if pairs and (moves := _displacements(space, ViewPairs.join(pairs))).any():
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


def _is_useful(trial: Trial, unmapped: Trial) -> bool:
    """It brings the domains closer or parts the source's classes, and keeps the classes.

    The source may lean on the very thing that differs between the domains, such as which way up a
    sensor is worn. So a family that closes most of the gap may cost it a little.
    """
    if trial.trails(unmapped):
        is_mild = trial.accuracy >= unmapped.accuracy - MOST_LOSS
        return is_mild and trial.gap < unmapped.gap / 2
    return trial.gap < unmapped.gap or unmapped.trails(trial)


@dataclass(frozen=True)
class ContrastiveMap:
    unmapped: Space
    components: int
    trials: dict[str, Trial]
    """Of each family by itself."""
    without_map: Trial
    kept: Families
    strength: float

    @classmethod
    def of(
        cls, data: FeatureSet, components: int | None = None, quick: bool = False
    ) -> "ContrastiveMap":
        """The useful families, at the weakest strength that is as good as any on the source.

        A map that the labels do not ask for may remove what parts the classes in the target.
        """
        components = components or usual_components(data.labels)
        space = space_of(data, SPARE_COMPONENTS * components, quick)

        def tried(pairs: list[ViewPairs], strength: float) -> Trial:
            return _trial(_mapped(space, pairs, strength, components))

        without = tried([], 0)
        trials = {name: tried([pairs], TRIAL_STRENGTH) for name, pairs in data.views.items()}
        kept = {name: data.views[name] for name in trials if _is_useful(trials[name], without)}
        if not kept:
            return cls(space, components, trials, without, kept, 0)
        together = {strength: tried(list(kept.values()), strength) for strength in STRENGTHS}
        best = max(together.values(), key=lambda trial: trial.accuracy)
        strength = min(strength for strength, trial in together.items() if not trial.trails(best))
        return cls(space, components, trials, without, kept, strength)

    def space(self, multiple: float = 1) -> Space:
        """At that multiple of the chosen strength."""
        pairs = list(self.kept.values())
        return _mapped(self.unmapped, pairs, multiple * self.strength, self.components)

    def moves(self, space: Space) -> np.ndarray:
        """How the kept views move items in `space`. With none kept, one row of zeros."""
        if not self.kept:
            return np.zeros_like(space.target[:1])
        return _displacements(space, ViewPairs.join(self.kept.values()))
