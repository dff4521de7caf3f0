"""Values for the keys a recipe leaves unset. The kind of data and each stage choose their own."""

from acclimate.data.dataset import Dataset
from acclimate.errors import AcclimateError
from acclimate.modalities.registry import modality_of
from acclimate.models.model import Model
from acclimate.recipe.schema import Recipe, build_stage
from acclimate.runtime.settings import filled
from acclimate.runtime.speed import Budget
from acclimate.stages.base import Situation, Stage

LEAST_HELD_OUT = 30


def _baseline(recipe: Recipe) -> tuple[Stage, ...]:
    """Source-only training with the same care as the recipe's own last stage."""
    if recipe.baseline or not recipe.reads_target:
        return recipe.baseline
    if recipe.stages[0].is_own_baseline:
        return recipe.stages[:1]  # Such as a teacher, which is then trained only once.
    keys = recipe.stages[-1].source_only(bool(recipe.pretrained))
    return (build_stage(keys | {"name": "baseline"}),)


def _takes_steps(recipe: Recipe) -> bool:
    return any(stage.takes_steps for stage in recipe.stages + recipe.baseline)


def _going_on_from(recipe: Recipe, start: Model) -> Recipe:
    settled = {"backbone": start.encoder.architecture.name, **start.layout.recipe_keys}
    recipe = filled(recipe, pretrained=True, **settled)
    if recipe.model_dump(include=set(settled)) != settled:
        raise AcclimateError(f"transfer keeps the run's {' and '.join(settled)}; leave them unset.")
    return recipe


def fill_defaults(
    recipe: Recipe, dataset: Dataset, budget: Budget, start: Model | None = None
) -> tuple[Recipe, list[str]]:
    """Everything but the stages' lengths, with notes on any compromise."""
    modality = modality_of(dataset.kind)
    if start:
        recipe = _going_on_from(recipe, start)
    recipe, notes = modality.fill_choices(recipe, dataset, budget, recipe.trains, start is not None)
    # Solvers cross-validate instead, and small sources need every label.
    share = min(0.2, max(0.05, round(LEAST_HELD_OUT / dataset.profile.source_count, 3)))
    recipe = filled(recipe, validation=share if recipe.trains else 0.0)
    situation = Situation(
        dataset.profile,
        modality.habits(recipe),
        budget.speed.device.type if _takes_steps(recipe) else "cpu",
        bool(recipe.pretrained),
        bool(recipe.target_shares),
    )
    stages, baseline = (
        tuple(stage.with_defaults(situation) for stage in part)
        for part in (recipe.stages, _baseline(recipe))
    )
    return recipe.model_copy(update={"stages": stages, "baseline": baseline}), notes
