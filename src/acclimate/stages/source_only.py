"""The reference as a step of a recipe."""

import copy
from dataclasses import replace

from acclimate.learners.source_only import fit_source_only
from acclimate.runtime.process import release_memory
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State


class SourceOnlyConfig(Stage):
    def run(self, state: State, context: Context) -> State:
        reference = fit_source_only(state.problem(context.seed))
        release_memory()
        state.model.head = copy.deepcopy(reference.head).to(state.model.device)
        return replace(state, reference=reference)
