"""From a recipe's name and overrides to a resolved recipe that reproduces the run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from acclimate.data.prepare import InputFormat
from acclimate.data.task import Task
from acclimate.errors import AcclimateError
from acclimate.modalities.images.pixels import ImageFormat
from acclimate.models.backbones import Architecture, describe
from acclimate.models.model import Model
from acclimate.recipe.auto import choose_recipe
from acclimate.recipe.cost import Speed, forward_flops
from acclimate.recipe.defaults import fill_defaults
from acclimate.recipe.lengths import is_open, share_time
from acclimate.recipe.schema import Recipe, build_recipe, read_draft
from acclimate.runtime import distributed
from acclimate.runtime.progress import duration
from acclimate.runtime.settings import validate
from acclimate.stages.base import Training

DEFAULT_SECONDS = 500
DEFAULT_TABLE_SECONDS = 60
VERDICT_ITEMS = 3000
CLOSING_SECONDS = 5
OPTIONS = {
    "small-cnn": {"width", "depth", "even_contrast", "grid_features"},
    "mlp": {"width", "depth"},
}
SOURCE_ONLY = {"balanced-stoc": "erm", "frozen": "transfer", "fine-tuned": "transfer-full"}


def layout_of(recipe: Recipe, task: Task) -> InputFormat:
    if task.is_table:
        return task.table_format
    assert recipe.image_size and recipe.channels, "the recipe is not resolved"
    return ImageFormat(size=recipe.image_size, channels=recipe.channels)


def architecture_of(recipe: Recipe) -> Architecture:
    assert recipe.backbone, "the recipe is not resolved"
    architecture = describe(recipe.backbone).architecture
    options = recipe.model_dump(include=OPTIONS.get(recipe.backbone, set()), exclude_none=True)
    changes = {"small_stem": bool(recipe.small_stem), "options": architecture.options | options}
    return architecture.model_copy(update=changes)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    reasons: tuple[str, ...]
    task: Task
    speed: Speed
    budget: float
    shape: tuple[int, ...]
    flops: float
    seconds: float = 0
    """The expected time, once lengths are set."""

    @property
    def needs_lengths(self) -> bool:
        return any(map(is_open, self.recipe.stages + self.recipe.baseline))

    def closing_seconds(self) -> float:
        """Everything but training steps: predictions, the verdict and the report."""
        profile, recipe = self.task.profile, self.recipe
        source = min(profile.source_count, recipe.source_limit or profile.source_count)
        items = profile.target_count + source
        if any(isinstance(stage, Training) for stage in recipe.stages):
            items = 2 * (profile.target_count + min(source, VERDICT_ITEMS))
        return CLOSING_SECONDS + self.speed.inference_seconds(self.flops, items)

    def with_lengths(
        self,
        measure: Callable[[Training], float] | None = None,
        spent: Callable[[], float] = lambda: 0,
        fill: bool = False,
    ) -> "Plan":
        """`measure` times a step; without it the time is calculated. See `share_time`."""
        pixels = math.prod(self.shape[:2]) if len(self.shape) == 3 else self.shape[0] // 16
        recipe, seconds = share_time(
            self.recipe,
            self.task.profile,
            self.speed.device.type != "cpu",
            measure or (lambda stage: self.speed.step_seconds(stage, self.flops, pixels)),
            lambda: self.budget - spent() - self.closing_seconds(),
            fill,
        )
        return replace(self, recipe=recipe, seconds=seconds + self.closing_seconds())

    def describe(self) -> list[str]:
        recipe = self.recipe
        model = (
            "pretrained " * bool(recipe.pretrained) + f"{recipe.backbone} at {recipe.image_size} px"
        )
        if self.task.is_table:
            model = "an MLP" if recipe.backbone == "mlp" else "the table's own columns"
        stages = ", then ".join(
            f"{stage.method} for {stage.steps:,} steps"
            if isinstance(stage, Training)
            else stage.method
            for stage in recipe.stages
        )
        return [
            *self.reasons,
            f"Plan: {stages}, on {model}. About {duration(self.seconds)} on "
            f"{self.speed.device.type}.",
        ]


def make_plan(
    name: str,
    overrides: Mapping[str, Any],
    task: Task,
    device: torch.device,
    minutes: float | None = None,
    start: Model | None = None,
) -> Plan:
    """Resolve all but the lengths, which `Plan.with_lengths` sets."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise AcclimateError(f"--minutes must be a positive number, not {minutes:g}.")
    speed = distributed.on_writer(
        lambda: Speed.measured(device) if minutes else Speed.typical(device)
    )
    seconds = (
        60 * minutes if minutes else DEFAULT_TABLE_SECONDS if task.is_table else DEFAULT_SECONDS
    )
    reasons = []
    if name == "auto":
        given = {
            key: overrides[key]
            for key in ("backbone", "pretrained", "image_size")
            if key in overrides
        }
        wishes = validate(Recipe, {"stages": (), **given})
        chosen, reason = choose_recipe(
            task, wishes.backbone, wishes.pretrained, wishes.image_size, speed, seconds
        )
        if task.target is None:
            chosen, reason = SOURCE_ONLY[chosen], "there is no TARGET to adapt to"
        draft = read_draft(chosen) | {"fallback": True}
        reasons.append(f"auto picked the {chosen} recipe: {reason}.")
    else:
        draft = read_draft(name)
    recipe = build_recipe(draft, overrides)
    if recipe.reads_target and task.target is None:
        raise AcclimateError(f"The recipe {recipe.name!r} needs an unlabelled TARGET.")
    task.stated_shares(recipe.target_shares)
    recipe, notes = fill_defaults(recipe, task.profile, speed, seconds, start)
    if recipe.views.flip is False and task.profile.images and task.profile.images.handed:
        notes.append("Images are not mirrored: mirror images do not look like this data.")
    shape = (start.layout if start else layout_of(recipe, task)).shape
    flops = forward_flops(start.architecture if start else architecture_of(recipe), shape)
    return Plan(recipe, (*reasons, *notes), task, speed, seconds, shape, flops)
