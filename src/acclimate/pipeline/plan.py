"""From a recipe's name and overrides to a resolved recipe that reproduces the run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from acclimate import compute as distributed
from acclimate.compute import Budget, ItemCost, Speed
from acclimate.console import duration
from acclimate.data.class_descriptions import check_descriptions
from acclimate.data.dataset import Dataset, Profile
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK
from acclimate.models.learners.boosting import MOST_CLASSES, WIDEST
from acclimate.models.model import Model
from acclimate.models.tasks.choice import check_metric
from acclimate.models.view_embedding import ITEMS_PER_FAMILY
from acclimate.selection.verdict import SAMPLE_ITEMS
from acclimate.settings import filled, validate
from acclimate.training.recipe import Recipe, build_recipe, build_stage, read_draft
from acclimate.training.stage import Situation, Stage

if TYPE_CHECKING:
    import torch


# Values for the keys a recipe leaves unset. The kind of data and each stage choose their own.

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


# How many steps each stage takes.

FEWEST_STEPS = 10


def _wanted_steps(stages: tuple[Stage, ...], profile: Profile, accelerated: bool) -> list[int]:
    grown, wanted = profile, []
    for stage, following in zip_longest(stages, stages[1:]):
        grown = replace(grown, source_count=grown.source_count + stage.added_labels(profile))
        teaches = following is not None and following.labels_target
        wanted.append(stage.wanted_steps(grown, teaches, accelerated))
    return wanted


def share_time(
    recipe: Recipe,
    profile: Profile,
    accelerated: bool,
    step_seconds: Callable[[Stage], float],
    seconds_left: Callable[[], float],
    fill: bool,
) -> tuple[Recipe, float]:
    """The recipe with every length set, and the seconds that its steps will take.

    Stages with no stated length get what is useful within the time left, or with `fill` all of it.
    """
    baseline_is_first_stage = recipe.baseline == recipe.stages[:1]
    baseline = () if baseline_is_first_stage else recipe.baseline
    stages, count = recipe.stages + baseline, len(recipe.stages)
    steps = [
        n for part in (recipe.stages, baseline) for n in _wanted_steps(part, profile, accelerated)
    ]
    last, rival = recipe.stages[-1], stages[-1]
    if baseline and last.takes_steps and rival.is_open:
        # The source-only model sees as many labelled views as the adapted one.
        steps[-1] = math.ceil(steps[count - 1] * last.labelled_per_step / rival.labelled_per_step)

    costs = {n: step_seconds(s) for n, s in enumerate(stages) if s.takes_steps}
    free = [n for n in costs if stages[n].is_open]
    if free:
        stated = sum(steps[n] * costs[n] for n in costs if n not in free)
        scale = (seconds_left() - stated) / sum(steps[n] * costs[n] for n in free)
        for n in free:
            steps[n] = max(FEWEST_STEPS, int(steps[n] * (scale if fill else min(1, scale))))
    sized = tuple(stage.with_steps(n) for stage, n in zip(stages, steps, strict=True))
    parts = {
        "stages": sized[:count],
        "baseline": sized[:1] if baseline_is_first_stage else sized[count:],
    }
    # Read back from its stored form, so that a resumed run sees exactly the same values.
    resolved = build_recipe(recipe.model_copy(update=parts).draft())
    return resolved, sum(steps[n] * costs[n] for n in costs)


# About how long a table takes, from its shape alone.
#
# The constants were fitted to timings on made-up and real tables, and then raised by half, since
# the machine was a fast one. `benchmarks/plan_times.py` checks them on other shapes.

START_SECONDS = 2
SECONDS = {"cells": 6e-7, "trees": 9e-6, "adapters": 6e-3}
WITH_GROUPS = {"cells": 1, "trees": 6.6, "adapters": 1.4}
"""Held-out groups call for more folds and more kinds of model."""


def table_seconds(dataset: Dataset, columns: int) -> float:
    rows, classes = dataset.profile.source_count, dataset.profile.classes
    outputs = min(classes, 10) if classes > 2 else 1  # With more, trees get fewer rounds.
    has_trees = columns <= WIDEST and classes <= MOST_CLASSES
    work = {
        "cells": (rows + dataset.profile.target_count) / 2 * columns,
        "trees": has_trees * rows * outputs * columns**0.5,
        # The adapters are tried on a sample, and on its principal components.
        "adapters": bool(dataset.target) * (min(rows, 5000) * min(columns, 200) * outputs) ** 0.5,
    }
    return START_SECONDS + sum(
        amount * SECONDS[part] * (WITH_GROUPS[part] if dataset.grouping else 1)
        for part, amount in work.items()
    )


# From a recipe's name and overrides to a resolved recipe that reproduces the run.

CLOSING_SECONDS = 5
SLOWER_MACHINE = 2
"""With --minutes the speed is measured, and may be this much below the typical one."""
LEAST_BFLOAT16_FLOPS = 3e6
"""For one item. A smaller network's step is mostly overhead, which converting only adds to."""
SOURCE_ONLY = {"balanced-stoc": "erm", "frozen": "reference"}


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    reasons: tuple[str, ...]
    dataset: Dataset
    budget: Budget
    cost: ItemCost
    views: int = 0
    """How many a frozen encoder embeds."""
    columns: int = 0
    """How many a table has."""
    seconds: float = 0
    """The expected time, once lengths are set."""

    @property
    def speed(self) -> Speed:
        return self.budget.speed

    @property
    def has_network(self) -> bool:
        return self.recipe.trains or self.recipe.backbone != NO_NETWORK.name

    @property
    def needs_lengths(self) -> bool:
        return any(stage.is_open for stage in self.recipe.stages + self.recipe.baseline)

    def closing_seconds(self) -> float:
        """Everything but training steps: solvers, predictions, the verdict and the report."""
        profile, recipe = self.dataset.profile, self.recipe
        if not self.has_network:
            return table_seconds(self.dataset, self.columns)
        source = min(profile.source_count, recipe.source_limit or profile.source_count)
        items = profile.target_count + source
        if recipe.trains:
            items = 2 * (profile.target_count + min(source, SAMPLE_ITEMS))
        else:
            items += self.views
        is_frozen = recipe.pretrained and not recipe.trains
        extra = sum(stage.extra_passes(profile) for stage in recipe.stages)
        passes = self.speed.embedding_seconds if is_frozen else self.speed.inference_seconds
        flops = self.cost.flops
        return CLOSING_SECONDS + passes(flops, items) + self.speed.inference_seconds(flops, extra)

    def with_lengths(
        self,
        measure: Callable[[Stage], float] | None = None,
        spent: Callable[[], float] = lambda: 0,
        fill: bool = False,
    ) -> "Plan":
        """`measure` times a step; without it the time is calculated. See `share_time`."""
        recipe, seconds = share_time(
            self.recipe,
            self.dataset.profile,
            self.recipe.trains and self.speed.device.type != "cpu",
            measure or (lambda stage: stage.step_seconds(self.speed, self.cost)),
            lambda: self.budget.seconds - spent() - self.closing_seconds(),
            fill,
        )
        return replace(self, recipe=recipe, seconds=seconds + self.closing_seconds())

    def describe(self) -> list[str]:
        recipe = self.recipe
        model = modality_of(self.dataset.kind).describe(recipe)
        stages = ", then ".join(stage.describe() for stage in recipe.stages)
        device = self.speed.device.type if self.has_network else "cpu"
        return [
            *self.reasons,
            f"Plan: {stages}, on {model}. About {duration(self.seconds)} on {device}.",
        ]


def _auto(overrides: Mapping[str, Any], dataset: Dataset, budget: Budget) -> tuple[str, str]:
    """A named recipe, and the reason for it."""
    wishes = validate(Choices, {k: v for k, v in overrides.items() if k in Choices.model_fields})
    if wishes.pretrained is False:
        chosen, reason = "balanced-stoc", "training from scratch was asked for"
    else:
        chosen, reason = modality_of(dataset.kind).choose_recipe(wishes, dataset, budget)
    if not dataset.classes and wishes.pretrained is not False and chosen != "frozen":
        chosen, reason = "frozen", "a number is learnt from fixed features"
    if dataset.target is None:
        return SOURCE_ONLY[chosen], "there is no TARGET to adapt to"
    return chosen, reason


def _check_fits_labels(recipe: Recipe, dataset: Dataset) -> None:
    for_classes = {
        f"The recipe {recipe.name!r}": any(
            s.needs_classes for s in recipe.stages + recipe.baseline
        ),
        "--unknown": recipe.unknown,
        "--target-shares": recipe.target_shares,
        "--class-descriptions": recipe.class_descriptions,
    }
    for what, is_asked in for_classes.items():
        if is_asked and not dataset.classes:
            raise AcclimateError(
                f"{what} needs classes, and the labels are numbers. Leave it out: regression "
                "learns from fixed features, by the recipe auto or frozen."
            )
    dataset.stated_priors(recipe.target_shares)
    if recipe.class_descriptions:
        check_descriptions(recipe.class_descriptions, dataset.classes)
    check_metric(recipe.metric, dataset.task)
    dataset.task.aimed(recipe.metric, recipe.positive, dataset.labels, recipe.level)


def _speed(device: "torch.device | None", measured: bool) -> Speed:
    from acclimate.models.networks.hardware import pick_device

    chosen = device or pick_device()
    return distributed.on_writer(lambda: (Speed.measured if measured else Speed.typical)(chosen))


def _deeper(plan: Plan, has_minutes: bool) -> Plan:
    """With tuning, if the user gave the time for it or has a GPU. Else it says what that takes."""
    stages = build_recipe(read_draft("tuned")).stages[1:]
    recipe = plan.recipe.model_copy(update={"name": "tuned", "stages": plan.recipe.stages + stages})
    seconds = (deeper := replace(plan, recipe=recipe)).closing_seconds()
    if seconds <= plan.budget.seconds and (has_minutes or plan.speed.device.type != "cpu"):
        return replace(deeper, reasons=(*plan.reasons, "There is time to go on to tuning."))
    offer = (
        f"With --minutes {math.ceil(SLOWER_MACHINE * seconds / 60)} or a GPU, it would go on to "
        f"{stages[0].describe()}, and keep that only if the checks favour it."
    )
    return replace(plan, reasons=(*plan.reasons, offer))


def make_plan(
    name: str,
    overrides: Mapping[str, Any],
    dataset: Dataset,
    device: "torch.device | None" = None,
    minutes: float | None = None,
    start: Model | None = None,
) -> Plan:
    """Resolve all but the lengths, which `Plan.with_lengths` sets."""
    if minutes is not None and not 0 < minutes < math.inf:
        raise AcclimateError(f"--minutes must be a positive number, not {minutes:g}.")
    modality = modality_of(dataset.kind)
    seconds = 60 * minutes if minutes else modality.default_seconds
    budget = Budget(partial(_speed, device, bool(minutes)), seconds)
    reasons = []
    if name == "auto":
        chosen, reason = _auto(overrides, dataset, budget)
        draft = read_draft(chosen) | {"fallback": True}
        reasons.append(f"auto picked the {chosen} recipe: {reason}.")
    else:
        draft = read_draft(name)
    recipe = build_recipe(draft, overrides)
    if recipe.reads_target and dataset.target is None:
        raise AcclimateError(f"The recipe {recipe.name!r} needs an unlabelled TARGET.")
    _check_fits_labels(recipe, dataset)
    recipe, notes = fill_defaults(recipe, dataset, budget, start)
    cost = modality.cost(
        start.encoder.architecture if start else modality.architecture(recipe),
        layout := start.layout if start else modality.layout(recipe, dataset),
    )
    if recipe.trains and cost.flops >= LEAST_BFLOAT16_FLOPS:
        from acclimate.models.networks.hardware import has_bfloat16

        recipe = filled(recipe, bfloat16=has_bfloat16(budget.speed.device) or None)
    views = 2 * ITEMS_PER_FAMILY * len(layout.view_families) * recipe.reads_target
    plan = Plan(recipe, (*reasons, *notes), dataset, budget, cost, views, len(layout.groups))
    may_tune = name == "auto" and recipe.name == "frozen" and modality.can_tune(recipe)
    return _deeper(plan, bool(minutes)) if may_tune and dataset.classes else plan
