"""The ways to adapt on fixed features, from gentle to bold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from torch import nn

from acclimate.adapters.corrections import correct_shares, normalise
from acclimate.adapters.ensemble.distil import distil
from acclimate.adapters.ensemble.voting import NEIGHBOURS, ROUNDS, Vote, starting_priors, vote
from acclimate.geometry.space import Space, common_space
from acclimate.learners.feature_set import FeatureSet, mixture, probabilities

COMMITTEE_SOURCE, REHEARSAL_SOURCE = 20_000, 1500
REHEARSAL_ROUNDS = 5
COMMITTEE_WEIGHT = 0.7
"""The normalised reference has the rest, and so decides where the committee is divided."""


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    def fit(self, problem: FeatureSet, reference: nn.Module) -> nn.Module: ...

    def rehearse(self, problem: FeatureSet, reference: nn.Module) -> np.ndarray:
        """Its probabilities for the problem's target, by a shorter way if it has one."""
        ...


@dataclass(frozen=True)
class Correction:
    name: str
    correct: Callable[[FeatureSet, nn.Module], nn.Module]

    def fit(self, problem: FeatureSet, reference: nn.Module) -> nn.Module:
        return self.correct(problem, reference)

    def rehearse(self, problem: FeatureSet, reference: nn.Module) -> np.ndarray:
        return probabilities(self.fit(problem, reference), problem.target)


SHARES = Correction("correcting the class shares", correct_shares)
NORMALISING = Correction("normalising each domain by itself", normalise)


@dataclass(frozen=True)
class Committee:
    name: ClassVar[str] = "self-training on the target's clusters"
    neighbours: int = NEIGHBOURS
    rounds: int = ROUNDS
    components: int | None = None
    landmarks: int = 1000

    def convene(self, problem: FeatureSet, quick: bool = False) -> tuple[Space, Vote]:
        stated = problem.stated_priors
        priors = starting_priors(problem.source_priors) if stated is None else stated
        part = problem.sampled(REHEARSAL_SOURCE if quick else COMMITTEE_SOURCE)
        space = common_space(
            part.source,
            part.labels,
            part.sample_domain,
            part.target,
            self.components,
            part.unlearnt,
        )
        rounds = min(self.rounds, REHEARSAL_ROUNDS) if quick else self.rounds
        return space, vote(space, priors, stated is not None, self.neighbours, rounds, quick)

    def alone(self, problem: FeatureSet) -> nn.Module:
        space, result = self.convene(problem)
        return distil(space, result.probabilities, self.landmarks, problem.seed)

    def fit(self, problem: FeatureSet, reference: nn.Module) -> nn.Module:
        parts = [self.alone(problem), normalise(problem, reference)]
        return mixture(problem, parts, weights=np.array([COMMITTEE_WEIGHT, 1 - COMMITTEE_WEIGHT]))

    def rehearse(self, problem: FeatureSet, reference: nn.Module) -> np.ndarray:
        own = self.convene(problem, quick=True)[1].probabilities
        other = NORMALISING.rehearse(problem, reference)
        return COMMITTEE_WEIGHT * own + (1 - COMMITTEE_WEIGHT) * other
