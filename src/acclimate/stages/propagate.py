"""Adapting on frozen features: by the ensemble, or by whichever adapter earns its place."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from acclimate.adapters.contrastive.adapter import ContrastiveSelfTraining
from acclimate.adapters.contrastive.findings import findings
from acclimate.adapters.ensemble.adapter import LANDMARKS, SelfTrainingEnsemble
from acclimate.adapters.ensemble.voting import NEIGHBOURS, ROUNDS
from acclimate.learners.source_only import fit_source_only
from acclimate.selection.delivery import best_candidate
from acclimate.selection.registry import assess, selector_of
from acclimate.stages.base import Stage
from acclimate.stages.state import SOLVER_TARGET_SAMPLE, Context, State


class PropagateConfig(Stage):
    neighbours: int = Field(NEIGHBOURS, ge=0)
    rounds: int = Field(ROUNDS, ge=0)
    components: int | None = Field(None, ge=1)
    landmarks: int = Field(LANDMARKS, ge=0)
    sample: int = Field(SOLVER_TARGET_SAMPLE, ge=10)
    rehearse: bool = False
    """Whether to validate every adapter under simulated shifts, and take the best."""

    @property
    def reads_target(self) -> bool:
        return True

    @property
    def needs_classes(self) -> bool:
        return not self.rehearse

    def describe(self) -> str:
        return "a trial of several ways to adapt" if self.rehearse else self.method

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        return {"method": "reference"}

    def run(self, state: State, context: Context) -> State:
        ensemble = SelfTrainingEnsemble(
            self.neighbours, self.rounds, self.components, self.landmarks
        )
        if fit := context.source_only:
            data = replace(fit.data, target=state.embed_target(self.sample))
        else:
            data = state.features(context.seed, self.sample)
        if self.rehearse:
            data = replace(data, views=data.views or state.embed_views())
            fit = replace(fit, data=data) if fit else fit_source_only(data)
            own = {"contrastive": ContrastiveSelfTraining(ensemble), "ensemble": ensemble}
            usual = selector_of(data.task).adapters
            adapters = {name: own.get(name, adapter) for name, adapter in usual.items()}
            state = replace(state, candidates=assess(fit, adapters, context.groups))
            data, best = fit.data, best_candidate(state.candidates).adapter
            assert best
            head = best.fit(data, fit.head)
            if isinstance(best, ContrastiveSelfTraining):
                state = replace(state, contrastive=findings(data, fit.head, head, self.components))
        else:
            head = ensemble.alone(data.unweighted())
        state = replace(state, model=replace(state.model, head=head, task=data.task))
        if not data.task.classes:
            return state
        guesses = head.all_scores(data.target).argmax(1)
        priors = np.bincount(guesses, minlength=data.classes) / len(guesses)
        return replace(state, domains=replace(state.domains, estimated_priors=priors))
