"""Passing a model through a recipe's stages."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from acclimate.data.domains import Domains
from acclimate.deep.network import Network
from acclimate.deep.training.collapse import Record
from acclimate.learners.source_only import SourceOnly
from acclimate.recipe.schema import Recipe
from acclimate.stages.base import Stage
from acclimate.stages.state import Context, State


@dataclass(frozen=True)
class Runner:
    """Trained stages are filed under all that led to them, so runs can share a `store`."""

    recipe: Recipe
    store: Path | None = None
    on_records: Callable[[list[Record]], None] = lambda _: None
    reference: SourceOnly | None = None
    """One already fitted on the starting model's features."""

    def context(self, place: int = 0) -> Context:
        recipe = self.recipe
        reference = None if place else self.reference
        return Context(
            recipe.seed,
            place,
            recipe.views,
            recipe.compile,
            self.store,
            self.on_records,
            reference,
            recipe.bfloat16,
        )

    def run(self, model: Network, stages: tuple[Stage, ...], domains: Domains) -> State:
        state = State(copy.deepcopy(model), domains)
        needs_student = any(stage.labels_target for stage in stages)
        # A teacher that labels nothing and is then replaced need not be trained.
        restart = next((place for place, stage in enumerate(stages) if stage.discards_model), 0)
        for place, stage in enumerate(stages):
            if place < restart and stage.fits_classes:
                continue
            if needs_student and stage.fits_classes and state.untaught is None:
                state = replace(state, untaught=copy.deepcopy(state.model))
            state = stage.run(state, self.context(place))
        return state
