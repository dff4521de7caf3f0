"""The source-only model as a step of a recipe."""

from dataclasses import replace

from acclimate.learners.source_only import fit_source_only
from acclimate.runtime.process import release_memory
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State


class SourceOnlyConfig(Stage):
    def run(self, state: State, context: Context) -> State:
        fit = fit_source_only(state.features(context.seed))
        release_memory()
        return replace(state.with_head(fit.head), source_only=fit)
