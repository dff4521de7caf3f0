"""STOC on fixed features: the contrastive map, then self-training in the space that it gives."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from acclimate.adapters.base import Adapter, Diagnosis, structure_obstacle
from acclimate.adapters.centring import CentredLogistic
from acclimate.adapters.contrastive.linear_map import MapChoice, choose_map, displacements, mapped
from acclimate.adapters.ensemble.adapter import SelfTrainingEnsemble, first_priors, space_of
from acclimate.adapters.ensemble.distil import distil
from acclimate.adapters.ensemble.self_trainer import FIRST_SHARE, confident_weights, propagated
from acclimate.adapters.ensemble.voting import GRAPH_WHITENING, NEIGHBOURS, neighbour_count
from acclimate.geometry.neighbours import neighbour_graph, unit
from acclimate.geometry.priors import balance, supported_priors
from acclimate.geometry.space import Space, usual_components
from acclimate.heads.base import Head
from acclimate.learners.feature_set import FeatureSet
from acclimate.models.view_pairs import ViewPairs
from acclimate.runtime.seeding import numpy_generator

ROUNDS = 5
SPARE_COMPONENTS = 2
"""The map picks its components from this many times as many principal ones."""


@dataclass(frozen=True)
class Mapped:
    space: Space
    choice: MapChoice
    moves: np.ndarray
    """(N, components): how the kept views move items. With none kept, one row of zeros."""


def contrastive_space(
    data: FeatureSet, components: int | None = None, quick: bool = False
) -> Mapped:
    components = components or usual_components(data.labels)
    wide = space_of(data, SPARE_COMPONENTS * components, quick)
    choice = choose_map(wide, data.views, components)
    pairs = [data.views[name] for name in choice.kept]
    space = mapped(wide, pairs, choice.strength, components)
    moves = displacements(space, ViewPairs.join(pairs)) if pairs else 0 * space.target[:1]
    return Mapped(space, choice, moves)


def target_graph(space: Space, neighbours: int = NEIGHBOURS) -> sparse.csr_array:
    points = unit(space.target * space.whitening(GRAPH_WHITENING))
    return neighbour_graph(points, neighbour_count(space, neighbours))


def _weak_teaches_strong(head: CentredLogistic, moves: np.ndarray, seed: int) -> None:
    """The plain item gives the label, and the item as a view would move it learns that label."""
    target, generator = head.space.target, numpy_generator(seed, "strong views")
    # What a family does to every item alike would only put the target off its centre.
    moves = moves - moves.mean(0)
    for share in np.linspace(FIRST_SHARE, 1, ROUNDS):
        probabilities = head.on_target()
        sure = np.flatnonzero(confident_weights(probabilities, share))
        strong = target[sure] + generator.choice(moves, len(sure))
        head.refit(strong, probabilities[sure].argmax(1))


@dataclass(frozen=True)
class ContrastiveSelfTraining(Adapter):
    description = "contrastive learning on views, then self-training"

    ensemble: SelfTrainingEnsemble = field(default_factory=SelfTrainingEnsemble)

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return structure_obstacle(diagnosis)

    def label(self, found: Mapped, data: FeatureSet, quick: bool = False) -> np.ndarray:
        """The ensemble wins where classes form clusters, and can go far astray where they do not.

        So half of the say goes to two self-trainers that stay close to the centred head.
        """
        space, priors = found.space, first_priors(data)
        vote = self.ensemble.vote_in(space, data, quick)
        if data.stated_priors is None:
            priors = supported_priors(vote.probabilities, priors, vote.agreement)
        head = CentredLogistic(space, priors)
        smoothed = propagated(target_graph(space, self.ensemble.neighbours), head.on_target())
        _weak_teaches_strong(head, found.moves, data.seed)
        mixed = (2 * vote.probabilities + smoothed + head.on_target()) / 4
        return balance(mixed, priors, data.stated_priors is not None)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        found = contrastive_space(data, self.ensemble.components)
        return distil(found.space, self.label(found, data), self.ensemble.landmarks, data.seed)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        found = contrastive_space(data, self.ensemble.components, quick=True)
        return self.label(found, data, quick=True)
