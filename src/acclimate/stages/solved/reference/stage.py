"""The reference as a step of a recipe."""

import copy
from dataclasses import replace

from acclimate.engine.hardware import release_memory
from acclimate.stages.base import Stage
from acclimate.stages.solved.reference.blend import fit_reference
from acclimate.stages.state import Context, State


class ReferenceConfig(Stage):
    def run(self, state: State, context: Context) -> State:
        reference = fit_reference(state.problem(context.seed))
        release_memory()
        state.model.head = copy.deepcopy(reference.head).to(state.model.device)
        return replace(state, reference=reference)
