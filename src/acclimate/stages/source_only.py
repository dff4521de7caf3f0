"""The source-only model as a step of a recipe."""

from dataclasses import replace

from acclimate.learners.source_only import fit_source_only
from acclimate.runtime.process import release_memory
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State


class SourceOnlyConfig(Stage):
    @property
    def needs_classes(self) -> bool:
        return False

    def run(self, state: State, context: Context) -> State:
        fit = fit_source_only(state.features(context.seed))
        release_memory()
        model = replace(state.model, head=fit.head, task=fit.data.task)
        return replace(state, model=model, source_only=fit)
