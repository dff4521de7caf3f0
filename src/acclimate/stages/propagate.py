"""Adapting on frozen features: by committee, or by whichever candidate a rehearsal allows."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from acclimate.adapters.ensemble.voting import NEIGHBOURS, ROUNDS
from acclimate.adapters.registry import Committee
from acclimate.learners.feature_set import probabilities
from acclimate.learners.source_only import fit_source_only
from acclimate.selection.validation import choose
from acclimate.stages.base import Stage
from acclimate.stages.state import SOLVER_TARGET_SAMPLE, Context, State


class PropagateConfig(Stage):
    neighbours: int = Field(NEIGHBOURS, ge=0)
    rounds: int = Field(ROUNDS, ge=0)
    components: int | None = Field(None, ge=1)
    landmarks: int = Field(1000, ge=0)
    sample: int = Field(SOLVER_TARGET_SAMPLE, ge=10)
    rehearse: bool = False

    @property
    def reads_target(self) -> bool:
        return True

    def describe(self) -> str:
        return "a rehearsal of several ways to adapt" if self.rehearse else self.method

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        return {"method": "reference"}

    def run(self, state: State, context: Context) -> State:
        committee = Committee(self.neighbours, self.rounds, self.components, self.landmarks)
        if context.reference:
            problem = replace(context.reference.problem, target=state.embed_target(self.sample))
        else:
            problem = state.problem(context.seed, self.sample)
        choice = None
        if self.rehearse:
            reference = context.reference or fit_source_only(problem)
            choice = choose(replace(reference, problem=problem), committee)
        head = choice.head if choice else committee.alone(problem)
        guesses = probabilities(head, problem.target).argmax(1)
        priors = np.bincount(guesses, minlength=problem.classes) / len(guesses)
        state.model.head = copy.deepcopy(head).to(state.model.device)
        domains = replace(state.domains, estimated_priors=priors)
        return replace(state, domains=domains, choice=choice)
