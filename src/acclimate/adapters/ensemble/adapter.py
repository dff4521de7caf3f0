"""Self-training on the target's clusters, by an ensemble whose labels a small head then learns."""

from dataclasses import dataclass

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis, structure_obstacle
from acclimate.adapters.domain_scaling import DomainScaling
from acclimate.adapters.ensemble.distil import distil
from acclimate.adapters.ensemble.voting import NEIGHBOURS, ROUNDS, Vote, starting_priors, vote
from acclimate.geometry.space import Space, common_space
from acclimate.heads.base import Head
from acclimate.heads.mixture import Mixture
from acclimate.learners.feature_set import FeatureSet

MOST_SOURCE, PREVIEW_SOURCE = 20_000, 1500
PREVIEW_ROUNDS = 5
LANDMARKS = 1000
WEIGHT = 0.7
"""The rescaled source-only model has the rest, and so decides where the ensemble is divided."""


def space_of(data: FeatureSet, components: int | None = None, quick: bool = False) -> Space:
    part = data.sampled(PREVIEW_SOURCE if quick else MOST_SOURCE)
    return common_space(
        part.source, part.labels, part.sample_domain, part.target, components, part.unlearnt
    )


def first_priors(data: FeatureSet) -> np.ndarray:
    return starting_priors(data.source_priors) if data.stated_priors is None else data.stated_priors


@dataclass(frozen=True)
class SelfTrainingEnsemble(Adapter):
    description = "self-training on the target's clusters"

    neighbours: int = NEIGHBOURS
    rounds: int = ROUNDS
    components: int | None = None
    landmarks: int = LANDMARKS

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        return structure_obstacle(diagnosis)

    def label(self, data: FeatureSet, quick: bool = False) -> tuple[Space, Vote]:
        space = space_of(data, self.components, quick)
        rounds = min(self.rounds, PREVIEW_ROUNDS) if quick else self.rounds
        known = data.stated_priors is not None
        return space, vote(space, first_priors(data), known, self.neighbours, rounds, quick)

    def alone(self, data: FeatureSet) -> Head:
        space, result = self.label(data)
        return distil(space, result.probabilities, self.landmarks, data.seed)

    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        parts = self.alone(data), DomainScaling().fit(data, source_only)
        return Mixture((WEIGHT, 1 - WEIGHT), parts=parts)

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        own = self.label(data, quick=True)[1].probabilities
        return WEIGHT * own + (1 - WEIGHT) * DomainScaling().preview(data, source_only)
