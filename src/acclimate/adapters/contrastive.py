"""Contrastive learning on fixed features, in closed form.

A linear map that keeps views of an item together and items apart is given by the generalised
eigenvectors of the features' covariance against that between views (Garg et al. 2023).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

from acclimate.adapters.space import Space, usual_components
from acclimate.models.feature_space import class_means, squared_distances, unit
from acclimate.models.heads import signed_root
from acclimate.models.learners.base import FeatureSet
from acclimate.models.view_embedding import Families, ViewPairs
from acclimate.store.summary import ViewFamily

STRENGTH = 3
"""The weight of the views' covariance, relative to a ridge penalty with the same trace."""


def _mapped(space: Space, families: Families, components: int) -> Space:
    """Shrink the directions along which views move an item, and keep the leading ones left."""
    ridged = np.eye(len(space.variances))
    if families:
        pairs = ViewPairs.join(families.values())
        plain, viewed = (signed_root(rows, space.rooted) for rows in (pairs.plain, pairs.viewed))
        moves = (viewed - plain) @ space.axes
        within = moves.T @ moves
        ridged += STRENGTH * len(within) / (np.trace(within) + 1e-30) * within
    variances, axes = linalg.eigh(np.diag(space.variances), ridged)
    variances, axes = variances[-components:].clip(0), axes[:, -components:]
    return space.projected(axes.astype(np.float32), variances.astype(np.float32))


def _source_accuracy(space: Space) -> float:
    """Return the balanced accuracy of the nearest class mean. A fitted head would undo any map."""
    _, labels, counts = np.unique(space.labels, return_inverse=True, return_counts=True)
    points = unit(space.labelled)
    distances = squared_distances(points, class_means(points, labels))
    # As if each item had been left out of its own class's mean.
    distances[np.arange(len(labels)), labels] *= ((counts / (counts - 1).clip(1)) ** 2)[labels]
    return float(class_means(distances.argmin(1) == labels, labels).mean())


def _gap(space: Space) -> float:
    """Return the squared distance between the domains' means, over the variance within them."""
    shift = (space.target_centre - space.source_centre) @ space.axes
    return float(np.square(shift).sum() / (space.variances.sum() + 1e-12)) + 1e-12


def _is_useful(source_gain: float, gap_left: float) -> bool:
    """Return whether a map separates the classes better, or brings the domains closer.

    A source-only model may rely on the very thing that differs between the domains, such as which
    way up a sensor is worn. So a family that narrows the gap may lower the source accuracy.
    """
    return source_gain > 0 or gap_left < 1


@dataclass(frozen=True)
class Spaces:
    """Both domains, without the contrastive map and with it."""

    plain: Space
    mapped: Space
    """The plain space itself, if there are no views to learn from."""
    families: list[ViewFamily]
    """What a map from each family alone would do, and whether the family was kept."""

    @classmethod
    def of(cls, data: FeatureSet, components: int | None = None) -> Self:
        components = components or usual_components(data.labels)
        if not data.views:
            return cls(plain := Space.of(data, components), plain, [])
        wide = Space.of(data, 2 * components)  # The map needs spare directions to choose from.
        plain, families, kept = _mapped(wide, {}, components), [], {}
        accuracy = _source_accuracy(plain)
        for name, pairs in data.views.items():
            alone = _mapped(wide, {name: pairs}, components)
            gain, left = _source_accuracy(alone) - accuracy, _gap(alone) / _gap(plain)
            if is_kept := _is_useful(gain, left):
                kept[name] = pairs
            families.append(ViewFamily(name=name, kept=is_kept, source_gain=gain, gap_left=left))
        return cls(plain, _mapped(wide, kept, components) if kept else plain, families)
