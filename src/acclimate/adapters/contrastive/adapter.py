"""STOC on fixed features: the contrastive map, then self-training in the space that it gives."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from acclimate.adapters.base import Adapter, Diagnosis, embedding_obstacle
from acclimate.adapters.centring import CentredLogistic
from acclimate.adapters.contrastive.linear_map import ContrastiveMap
from acclimate.adapters.ensemble.adapter import SelfTrainingEnsemble, first_priors
from acclimate.adapters.ensemble.distil import distil
from acclimate.adapters.ensemble.self_trainer import FIRST_SHARE, confident_weights, propagated
from acclimate.adapters.ensemble.voting import GRAPH_WHITENING, NEIGHBOURS, neighbour_count, vote
from acclimate.geometry.neighbours import neighbour_graph, unit
from acclimate.geometry.priors import balance, supported_priors
from acclimate.geometry.space import Space
from acclimate.heads.base import Head
from acclimate.learners.feature_set import FeatureSet
from acclimate.runtime.seeding import numpy_generator

ROUNDS = 5
MULTIPLES = (0, 1)
"""Of the chosen strength. A whole cluster can change class between the two, so their labels are
averaged, and the one without a map is a hedge against views that mislead."""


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
    """Its settings apply here too."""

    def suits(self, data: FeatureSet) -> bool:
        return bool(data.views)

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return embedding_obstacle(diagnosis)

    def self_train(self, data: FeatureSet, learnt: ContrastiveMap, multiple: float) -> np.ndarray:
        """The ensemble wins where classes form clusters, and can go far astray where they do not.

        So half of the say goes to two self-trainers that stay close to the centred head.
        """
        space, priors, settings = learnt.space(multiple), first_priors(data), self.ensemble
        is_stated = data.stated_priors is not None
        found = vote(space, priors, is_stated, settings.neighbours, settings.rounds, quick=True)
        if not is_stated:
            priors = supported_priors(found.probabilities, priors, found.agreement)
        head = CentredLogistic(space, priors)
        smoothed = propagated(target_graph(space, settings.neighbours), head.on_target())
        _weak_teaches_strong(head, learnt.moves(space), data.seed)
        mixed = (2 * found.probabilities + smoothed + head.on_target()) / 4
        return balance(mixed, priors, is_stated)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        learnt = ContrastiveMap.of(data, self.ensemble.components)
        multiples = MULTIPLES if learnt.strength else (0,)
        labels = np.mean([self.self_train(data, learnt, one) for one in multiples], 0)
        return distil(learnt.space(), labels, self.ensemble.landmarks, data.seed)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        learnt = ContrastiveMap.of(data, self.ensemble.components, quick=True)
        return self.self_train(data, learnt, 1)
