"""Passing a model through a recipe's stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from acclimate.data.domains import Domains
from acclimate.learners.base import CrossFit
from acclimate.models.model import Model
from acclimate.recipe.schema import Recipe
from acclimate.runs.run import Record
from acclimate.selection.groups.validation import GroupValidation
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State


@dataclass(frozen=True)
class Runner:
    """Trained stages are filed under all that led to them, so runs can share a `store`."""

    recipe: Recipe
    store: Path | None = None
    on_records: Callable[[list[Record]], None] = lambda _: None
    source_only: CrossFit | None = None
    """One already fitted on the starting model's features."""
    groups: GroupValidation | None = None

    def context(self, place: int = 0) -> Context:
        recipe = self.recipe
        source_only = None if place else self.source_only
        return Context(
            recipe.seed,
            place,
            recipe.views,
            recipe.compile,
            self.store,
            self.on_records,
            source_only,
            recipe.bfloat16,
            self.groups if source_only else None,
        )

    def run(self, model: Model, stages: tuple[Stage, ...], domains: Domains) -> State:
        state = State(model, domains)
        needs_student = any(stage.labels_target for stage in stages)
        # A teacher that labels nothing and is then replaced need not be trained.
        restart = next((place for place, stage in enumerate(stages) if stage.discards_model), 0)
        for place, stage in enumerate(stages):
            if place < restart and stage.fits_classes:
                continue
            if needs_student and stage.fits_classes and state.untaught is None:
                state = replace(state, untaught=state.model)
            state = stage.run(state, self.context(place))
        return state
