"""From a recipe's name and overrides to a resolved recipe that reproduces the run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from acclimate import distributed
from acclimate.data.pixels import ImageFormat
from acclimate.data.prepare import InputFormat
from acclimate.data.task import Task
from acclimate.errors import AcclimateError
from acclimate.features.pseudo_label import PseudoLabelConfig
from acclimate.methods.base import Stage, Training
from acclimate.methods.fixmatch import FixMatchConfig
from acclimate.models.backbones import Architecture, describe
from acclimate.models.model import Model
from acclimate.progress import duration
from acclimate.recipe.auto import choose_recipe
from acclimate.recipe.cost import Speed, forward_flops
from acclimate.recipe.defaults import fill_defaults
from acclimate.recipe.schema import Recipe, build_recipe, read_draft
from acclimate.settings import validate

DEFAULT_SECONDS = 500
DEFAULT_TABLE_SECONDS = 60
USEFUL_EPOCHS = {"contrastive": 5, "self-training": 80, "supervised": 40}
ACCELERATOR_EPOCHS = 5
USEFUL_STEPS, FEWEST_STEPS = 400, 10
VERDICT_ITEMS = 3000
CLOSING_SECONDS = 10
SOURCE_ONLY = {"balanced-stoc": "erm", "frozen": "transfer", "fine-tuned": "transfer-full"}


def layout_of(recipe: Recipe, task: Task) -> InputFormat:
    if task.is_table:
        return task.table_format
    assert recipe.image_size and recipe.channels, "the recipe is not resolved"
    return ImageFormat(size=recipe.image_size, channels=recipe.channels)


def architecture_of(recipe: Recipe) -> Architecture:
    assert recipe.backbone, "the recipe is not resolved"
    architecture = describe(recipe.backbone).architecture
    keys = {"small-cnn": ("width", "depth", "even_contrast"), "mlp": ("width", "depth")}
    options = {key: getattr(recipe, key) for key in keys.get(recipe.backbone, ())}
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
        return any(map(_is_open, self.recipe.stages + self.recipe.baseline))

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
        """Share the time among the stages that have no length.

        They get what is useful for this much data, within the budget, or with `fill` the whole
        budget. `measure` times a step; without it the time is calculated.
        """
        pixels = math.prod(self.shape[:2]) if len(self.shape) == 3 else self.shape[0] // 16
        stages, baseline = self._sized(self.recipe.stages), self._sized(self.recipe.baseline)
        (last, steps), rival = stages[-1], baseline[-1][0] if baseline else None
        shared = self.recipe.baseline == self.recipe.stages[:1]
        if shared:
            baseline = []
        elif isinstance(last, Training) and isinstance(rival, Training) and _is_open(rival):
            # The source-only model sees as many labelled views as the adapted one.
            baseline[-1] = rival, math.ceil(steps * last.batch / rival.batch)
        stages += baseline
        timed = measure or (lambda stage: self.speed.step_seconds(stage, self.flops, pixels))
        open_, fixed, costs = 0.0, self.closing_seconds(), []
        for stage, steps in stages:
            costs.append(timed(stage) if isinstance(stage, Training) else 0)
            open_ += steps * costs[-1] * _is_open(stage)
            fixed += steps * costs[-1] * (not _is_open(stage))
        scale = (self.budget - spent() - fixed) / open_ if open_ else 1
        scale = scale if fill else min(1, scale)
        resolved, seconds = [], self.closing_seconds()
        for (stage, steps), cost in zip(stages, costs, strict=True):
            if isinstance(stage, Training):
                steps = max(FEWEST_STEPS, int(steps * scale)) if _is_open(stage) else steps
                stage, seconds = stage.model_copy(update={"steps": steps}), seconds + steps * cost
            resolved.append(stage)
        split = len(self.recipe.stages)
        lengths = {
            "stages": tuple(resolved[:split]),
            "baseline": tuple(resolved[:1] if shared else resolved[split:]),
        }
        # Read back from its stored form, so that a resumed run sees exactly the same values.
        recipe = build_recipe(self.recipe.model_copy(update=lengths).draft())
        return replace(self, recipe=recipe, seconds=seconds)

    def _sized(self, stages: tuple[Stage, ...]) -> list[tuple[Stage, int]]:
        """Each stage with its stated number of steps, or else a useful one."""
        profile, sized = self.task.profile, []
        source, target = profile.source_count, profile.target_count
        for stage in stages:
            steps = 0
            if isinstance(stage, PseudoLabelConfig):
                source += stage.count(profile.source_count, target)
            elif isinstance(stage, Training):
                pools = {"source": source, "target": target, "pooled": source + target}
                epoch = pools[getattr(stage, "pool", "source")] / stage.batch
                kind = "supervised" if stage.fits_classes else "contrastive"
                if isinstance(stage, FixMatchConfig):
                    kind, epoch = "self-training", epoch / (stage.unlabelled_ratio or 1)
                useful = USEFUL_EPOCHS[kind] * (
                    1 if self.speed.device.type == "cpu" else ACCELERATOR_EPOCHS
                )
                steps = stage.steps or math.ceil(
                    stage.epochs * epoch if stage.epochs else max(USEFUL_STEPS, useful * epoch)
                )
            sized.append((stage, steps))
        return sized

    def describe(self) -> list[str]:
        recipe = self.recipe
        model = "pretrained " * bool(recipe.pretrained) + f"{recipe.backbone} at {recipe.image_size} px"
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


def _is_open(stage: Stage) -> bool:
    return isinstance(stage, Training) and not (stage.steps or stage.epochs)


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
