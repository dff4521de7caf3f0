"""Planning: from a recipe's name and overrides to a resolved recipe that reproduces the run.

`make_plan` picks the recipe and fills in every key but the lengths of trained stages.
`Plan.with_lengths` then shares the time out among those.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any

from acclimate.console import duration, warn
from acclimate.data.dataset import Dataset
from acclimate.data.labels import check_descriptions
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.modalities.base import Choices, with_views
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK, InputFormat
from acclimate.models.learners.boosting import MOST_CLASSES, WIDEST
from acclimate.models.model import Model
from acclimate.models.networks import hardware
from acclimate.models.tasks.choice import check_metric
from acclimate.models.view_embedding import view_count
from acclimate.selection.verdict import SAMPLE_ITEMS
from acclimate.settings import filled, suggestion, validate
from acclimate.training.recipe import (
    Draft,
    Recipe,
    build_recipe,
    build_stage,
    read_draft,
    without_network,
)
from acclimate.training.solved_stages import PseudoLabelConfig
from acclimate.training.stage import STAGES, Situation, Stage, Supervised, Training

if TYPE_CHECKING:
    import torch

LEAST_HELD_OUT = 30
LEAST_BFLOAT16_FLOPS = 3e6
"""The least cost of one item for which bfloat16 pays. Below it, a step is mostly overhead."""
SLOWER_MACHINE = 2
"""With --minutes the speed is measured, and may be this much below the typical one."""


def make_plan(
    name: str | Draft,
    overrides: Mapping[str, Any],
    dataset: Dataset,
    device: "torch.device | None" = None,
    minutes: float | None = None,
    start: Model | None = None,
    is_users: bool = False,
) -> "Plan":
    """Resolve all of a recipe but its lengths.

    `start` is a model to continue from. `is_users` says that it is the user's network, and so is
    also the baseline.
    """
    if minutes is not None and not 0 < minutes < math.inf:
        raise AcclimateError(f"--minutes must be a positive number, not {minutes:g}.")
    modality = modality_of(dataset.kind)
    planner, reasons = modality.planner, list[str]()
    usual = NETWORK_SECONDS if is_users else planner.default_seconds
    budget = hardware.Budget(60 * minutes if minutes else usual, bool(minutes), device)
    if name == "auto":
        chosen, reason = NETWORK_RECIPE if is_users else _auto(overrides, dataset, start)
        recipe = build_recipe(read_draft(chosen) | {"fallback": True}, overrides)
        reasons = [f"The training recipe is {chosen!r}, because {reason}."]
    else:
        recipe = build_recipe(read_draft(name) if is_users else without_network(name), overrides)
    _check_fits_data(recipe, dataset, is_users)
    if is_users:  # It may never have seen a mirrored image.
        recipe = with_views(recipe, flip=False)
    if start:
        settled = {"backbone": start.encoder.architecture.name, **start.layout.recipe_keys}
        recipe = filled(recipe, pretrained=True, **settled)
        if recipe.model_dump(include=set(settled)) != settled:
            kept = " and ".join(settled)
            raise AcclimateError(f"The encoder comes from a run, so you cannot change its {kept}.")
    recipe, notes = planner.fill_choices(recipe, dataset, budget, recipe.trains, bool(start))
    if recipe.backbone != NO_NETWORK.name:
        require("torch", f"The backbone {recipe.backbone!r}")
    architecture = start.encoder.architecture if start else planner.architecture(recipe)
    layout = start.layout if start else planner.layout(recipe, dataset)
    cost = modality.encoders.cost(architecture, layout)
    if recipe.trains and cost.flops >= LEAST_BFLOAT16_FLOPS:
        recipe = filled(recipe, bfloat16=hardware.has_bfloat16(budget.speed.device) or None)
    recipe = _with_stage_defaults(recipe, dataset, budget, start if is_users else None)
    plan = Plan(recipe, (*reasons, *notes), dataset, budget, layout, cost)
    if is_users:
        return _without_too_short_training(_with_teacher(plan))
    may_tune = name == "auto" and recipe.name == "frozen" and planner.can_tune(recipe)
    return _with_tuning(plan) if may_tune and dataset.classes else plan


def _auto(overrides: Mapping[str, Any], dataset: Dataset, start: Model | None) -> tuple[str, str]:
    """Return the named recipe that `auto` stands for, and the reason."""
    wishes = validate(Choices, {k: v for k, v in overrides.items() if k in Choices.model_fields})
    if start:
        chosen, reason = "frozen", "the run's encoder is already trained"
    elif wishes.pretrained is False:
        chosen, reason = "balanced-stoc", "you asked for training from scratch"
    else:
        chosen, reason = modality_of(dataset.kind).planner.choose_recipe(wishes, dataset)
        if not dataset.classes and chosen != "frozen":
            chosen, reason = "frozen", "regression always uses fixed features"
    if dataset.target is None:
        return "reference" if chosen == "frozen" else "erm", "there is no TARGET to adapt to"
    return chosen, reason


def _check_fits_data(recipe: Recipe, dataset: Dataset, has_network: bool) -> None:
    """Refuse a recipe that asks for what the inputs lack, before any of them is loaded."""
    if has_network:
        _check_network_stages(recipe, dataset)
    elif recipe.needs_network:
        raise AcclimateError(
            f"The recipe {recipe.name!r} adapts a trained classifier. Give yours with --network."
        )
    if recipe.reads_target and dataset.target is None:
        raise AcclimateError(f"The recipe {recipe.name!r} needs an unlabelled TARGET.")
    stages = recipe.stages + recipe.baseline
    for_classes = {
        f"The recipe {recipe.name!r}": any(stage.needs_classes for stage in stages),
        "--unknown": recipe.unknown,
        "--target-shares": recipe.target_shares,
        "--class-descriptions": recipe.class_descriptions,
    }
    for what, is_asked in for_classes.items():
        if is_asked and not dataset.classes:
            raise AcclimateError(
                f"{what} needs classes, and the labels are numbers. Leave it out. For regression, "
                "use the recipe auto or frozen, which learn from fixed features."
            )
    dataset.stated_priors(recipe.target_shares)
    if recipe.class_descriptions:
        check_descriptions(recipe.class_descriptions, dataset.classes)
    check_metric(recipe.metric, dataset.task)
    dataset.task.aimed(recipe.metric, recipe.positive, dataset.labels, recipe.level)


def _source_only_stages(recipe: Recipe) -> tuple[Stage, ...]:
    """Return the stages of the source-only model. By default they mirror the recipe's last."""
    if recipe.baseline or not recipe.reads_target:
        return recipe.baseline
    first, last = recipe.stages[0], recipe.stages[-1]
    if first.method == "erm" and not first.reads_target:
        return (first,)  # Such as a teacher, which is then trained only once.
    keys: dict[str, Any] = {"method": "reference" if last.reads_target else "logistic"}
    if isinstance(last, Training):
        frozen = last.freeze_encoder and bool(recipe.pretrained)
        keys = last.model_dump(include=set(Supervised.model_fields) - {"epochs_of"})
        keys |= {"method": "erm", "target_norm": False, "freeze_encoder": frozen}
    return (build_stage(keys | {"name": "baseline"}),)


def _with_stage_defaults(
    recipe: Recipe, dataset: Dataset, budget: hardware.Budget, network: Model | None
) -> Recipe:
    """Fill in the held-out share, the source-only model, and the keys of trained stages.

    The user's `network` needs neither of the first two.
    """

    def completed(stage: Stage) -> Stage:
        if not isinstance(stage, Training):
            return stage
        traits, device = modality_of(dataset.kind).planner.traits(recipe), budget.speed.device
        if network:
            traits = replace(traits, tuning_rate=_tuning_rate(network))
        return stage.with_defaults(Situation(recipe, dataset.profile, traits, device.type))

    share = 0.0  # Solvers cross-validate instead, and small sources need every label.
    if recipe.trains and not network:
        share = min(0.2, max(0.05, round(LEAST_HELD_OUT / dataset.profile.source_count, 3)))
    recipe = filled(recipe, validation=share)
    parts = {"stages": recipe.stages, "baseline": () if network else _source_only_stages(recipe)}
    return recipe.model_copy(update={key: tuple(map(completed, parts[key])) for key in parts})


def _with_tuning(plan: "Plan") -> "Plan":
    """Add tuning if the user gave the time for it or has a GPU, or else say what it would take."""
    tuning, budget = build_stage({"method": "tune"}), plan.budget
    deeper = plan.with_keys(name="tuned", stages=(*plan.recipe.stages, tuning))
    seconds = deeper.closing_seconds()
    if seconds <= budget.seconds and (budget.is_stated or budget.speed.device.type != "cpu"):
        return deeper.noting("There is enough time to fine-tune the encoder as well.")
    return plan.noting(
        f"With --minutes {math.ceil(SLOWER_MACHINE * seconds / 60)} or a GPU, acclimate would add "
        f"one more step, {tuning.describe()}, and include that model in the average."
    )


# What a plan needs for the user's network: a teacher, a learning rate, and a shorter budget.

NETWORK_RECIPE = "network", "it adapts your network and keeps its architecture"
NETWORK_SECONDS = 300
TEACHER_SHARE = 1 / 3
"""The share of the time budget that the teacher may use."""
TEACHER_FLOPS = 17e9
"""What the usual teacher needs for one item."""
FEWEST_TEACHER_ITEMS, MOST_TEACHER_ITEMS = 300, 10_000
BATCH_NORM_RATE, RATE_TIMES_WIDTH = 1e-3, 0.05


def _check_network_stages(recipe: Recipe, dataset: Dataset) -> None:
    """Refuse stages that would change the user's architecture, or that need a missing source."""
    has_labels = bool(dataset.sources)
    for stage in recipe.stages:
        has_labels |= stage.method == "refine"
        if not isinstance(stage, Training) and not STAGES[stage.method].startswith("teaching:"):
            raise AcclimateError(
                f"The recipe {recipe.name!r} makes a head that your network does not have. With "
                "--network, use auto, batch-norm, shot, tent, or a recipe that trains, such as st."
            )
        if isinstance(stage, Training) and "labelled" in stage.streams() and not has_labels:
            raise AcclimateError(f"The recipe {recipe.name!r} needs a labelled SOURCE.")


def _tuning_rate(network: Model) -> float:
    """Return AdamW's learning rate. Batch norm allows a high one. Else it falls with the width."""
    from acclimate.training.loop import has_batch_norm

    if has_batch_norm(network):
        return BATCH_NORM_RATE
    return min(BATCH_NORM_RATE, float(f"{RATE_TIMES_WIDTH / network.encoder.width:.2g}"))


def _teacher_encoder(plan: "Plan", wishes: Choices, sample: Dataset) -> Choices:
    """Fill in the teacher's encoder. If none can be downloaded, the run goes on without one."""
    if wishes.backbone == NO_NETWORK.name:
        return wishes
    share = replace(plan.budget, seconds=TEACHER_SHARE * plan.budget.seconds)
    try:
        return modality_of(sample.kind).planner.choose_teacher(wishes, sample, share)
    except AcclimateError as error:
        if wishes.backbone:
            raise
        warn(
            "Your network is being adapted without a pretrained encoder to correct its "
            f"pseudo-labels, so expect a smaller gain. {error}"
        )
        return Choices(backbone=NO_NETWORK.name)


def _with_teacher(plan: "Plan") -> "Plan":
    """Choose the encoder that corrects the network's pseudo-labels, and how many items it sees."""
    from acclimate.training.teaching import RefineConfig

    stages, dataset, seconds = list(plan.recipe.stages), plan.dataset, 0.0
    for place, stage in enumerate(stages):
        if isinstance(stage, RefineConfig):
            each = plan.budget.speed.inference_seconds(TEACHER_FLOPS, 1)
            affordable = int(TEACHER_SHARE * plan.budget.seconds / each / len(dataset.by_role))
            count = stage.items or min(max(affordable, FEWEST_TEACHER_ITEMS), MOST_TEACHER_ITEMS)
            sample = dataset.sampled(count).without_unread(plan.layout.columns_read)
            words = plan.recipe.model_dump(include={"class_names", "class_descriptions"})
            wishes = filled(stage.teacher, source_limit=count, **words)
            if (teacher := _teacher_encoder(plan, wishes, sample)).backbone != NO_NETWORK.name:
                seconds += each * sum(map(len, sample.by_role.values()))
            stages[place] = stage.model_copy(update={"items": count, "teacher": teacher})
    return replace(plan.with_keys(stages=tuple(stages)), teacher_seconds=seconds)


def _without_too_short_training(plan: "Plan") -> "Plan":
    """Drop the stage that trains every layer, if there is no time for one pass over its items."""
    stages, sized = plan.recipe.stages, plan.with_lengths().recipe.stages
    for place, (before, stage) in enumerate(pairwise(sized[:-1]), 1):
        items = before.labelled_after(0, plan.dataset.profile)
        is_too_short = isinstance(stage, Training) and stage.length * stage.batch < items
        if is_too_short and stages[place].is_open:
            return plan.with_keys(stages=stages[:place] + stages[place + 1 :]).noting(
                "There is not enough time to train every layer, so only the last one is trained. "
                "With more --minutes or a GPU all are trained, which does better on new items."
            )
    return plan


# Lengths and times

USEFUL_STEPS = 400
"""A stage wants at least this many steps, however little data there is."""
FEWEST_STEPS = 10
"""A stage gets at least this many steps, however little time there is."""
TEACHER_EPOCHS = 200
"""A teacher trains for long, because its student repeats its mistakes and costs far more."""
ACCELERATOR_EPOCHS = 5
"""The epochs planned on a GPU for each epoch that is planned on a CPU."""
CLOSING_SECONDS = 5

TABLE_START_SECONDS = 2
TABLE_SECONDS = {"cells": 6e-7, "trees": 9e-6, "adapters": 6e-3}
"""The seconds for a unit of each kind of work. They were fitted to timings on synthetic and real
tables, and raised by half since the machine was fast. `benchmarks/plan_times.py` checks them."""
WITH_GROUPS = {"cells": 1, "trees": 6.6, "adapters": 1.4}
"""The factors by which groups slow each kind of work, with more folds and more kinds of model."""


@dataclass(frozen=True)
class Plan:
    """A recipe for a dataset, with what is needed to estimate how long it takes."""

    recipe: Recipe
    reasons: tuple[str, ...]
    dataset: Dataset
    budget: hardware.Budget
    layout: InputFormat
    cost: hardware.ItemCost
    seconds: float = 0
    """The expected time, once lengths are set."""
    teacher_seconds: float = 0

    @property
    def has_network(self) -> bool:
        return self.recipe.trains or self.recipe.backbone != NO_NETWORK.name

    @property
    def needs_lengths(self) -> bool:
        return any(stage.is_open for stage in self.recipe.stages + self.recipe.baseline)

    def with_keys(self, **keys: Any) -> "Plan":
        """Return the plan with other values for these keys of its recipe."""
        return replace(self, recipe=self.recipe.model_copy(update=keys))

    def noting(self, reason: str) -> "Plan":
        """Return the plan with one more line for the user."""
        return replace(self, reasons=(*self.reasons, reason))

    def describe(self) -> list[str]:
        """Return the lines that tell the user what will be done, and why."""
        model = modality_of(self.dataset.kind).planner.traits(self.recipe).description
        stages = ", then ".join(stage.describe() for stage in self.recipe.stages)
        device = "GPU" if self.has_network and self.budget.speed.device.type != "cpu" else "CPU"
        time = f"This should take about {duration(self.seconds)} on the {device}."
        return [*self.reasons, f"Plan: {stages}. The model is built on {model}. {time}"]

    def with_lengths(
        self,
        measure: Callable[[Training], float] | None = None,
        spent: Callable[[], float] = lambda: 0,
        fill: bool = False,
    ) -> "Plan":
        """Set the length of every trained stage.

        A stage with no stated length gets as many steps as are useful, within the time that is not
        yet `spent`. With `fill`, such stages use all of that time. `measure` times one step.
        Without it, a step's time is calculated from the hardware's typical speed.
        """
        recipe, closing, count = self.recipe, self.closing_seconds(), len(self.recipe.stages)
        baseline = () if recipe.baseline == recipe.stages[:1] else recipe.baseline
        stages = [*recipe.stages, *baseline]
        steps = self._wanted_steps(recipe.stages) + self._wanted_steps(baseline)
        trained = {n: stage for n, stage in enumerate(stages) if isinstance(stage, Training)}
        last, rival = trained.get(count - 1), trained.get(len(stages) - 1)
        if baseline and last and rival and rival.is_open:
            # The source-only model sees as many labelled views as the adapted one.
            steps[-1] = math.ceil(steps[count - 1] * last.batch / rival.batch)
        costs = {n: (measure or self._step_seconds)(stage) for n, stage in trained.items()}
        if free := [n for n in trained if stages[n].is_open]:
            stated = sum(steps[n] * costs[n] for n in trained if n not in free)
            left = self.budget.seconds - spent() - closing - stated
            scale = left / sum(steps[n] * costs[n] for n in free)
            for n in free:
                steps[n] = max(FEWEST_STEPS, int(steps[n] * (scale if fill else min(1, scale))))
        for n, stage in trained.items():
            stages[n] = stage.model_copy(update={"steps": steps[n]})
        sized_baseline = stages[count:] if baseline else stages[: len(recipe.baseline)]
        sized = self.with_keys(stages=tuple(stages[:count]), baseline=tuple(sized_baseline))
        seconds = closing + sum(steps[n] * costs[n] for n in trained)
        # Read back from its stored form, so that a resumed run sees exactly the same values.
        return replace(self, recipe=build_recipe(sized.recipe.draft()), seconds=seconds)

    def _wanted_steps(self, stages: tuple[Stage, ...]) -> list[int]:
        """Return each stage's stated number of steps, or else a useful one for this much data."""
        profile, wanted = self.dataset.profile, [0] * len(stages)
        source, target = profile.source_count, profile.target_count
        for place, (stage, following) in enumerate(zip_longest(stages, stages[1:])):
            source = stage.labelled_after(source, profile)
            if isinstance(stage, Training):
                streams = stage.streams()
                if (counted := stage.epochs_of or list(streams)[-1]) not in streams:
                    hint = suggestion(counted, streams)
                    raise AcclimateError(f"{stage.name}.epochs_of names no stream. {hint}")
                stream = streams[counted]
                items = {"source": source, "target": target, "pooled": source + target}[stream.pool]
                teaches = isinstance(following, PseudoLabelConfig) and isinstance(stage, Supervised)
                useful = TEACHER_EPOCHS if teaches else stage.useful_epochs
                useful *= 1 if self.budget.speed.device.type == "cpu" else ACCELERATOR_EPOCHS
                steps = math.ceil((stage.epochs or useful) * (items / stream.size))
                wanted[place] = stage.steps or (steps if stage.epochs else max(USEFUL_STEPS, steps))
                if stage.most_epochs and stage.is_open:
                    wanted[place] = math.ceil(stage.most_epochs * items / stream.size)
        return wanted

    def _step_seconds(self, stage: Training) -> float:
        learning = 1 if stage.freeze_encoder else 3  # A backward pass counts as two.
        return self.budget.speed.step_seconds(stage.batch * stage.passes(learning), self.cost)

    def closing_seconds(self) -> float:
        """Return the time of all but training steps: solvers, predictions, verdict and report."""
        if not self.has_network:
            return table_seconds(self.dataset, len(self.layout.groups))
        profile, recipe, speed = self.dataset.profile, self.recipe, self.budget.speed
        source = min(profile.source_count, recipe.source_limit or profile.source_count)
        if recipe.trains:  # Two models predict the target, and a sample of the source.
            items = 2 * (profile.target_count + min(source, SAMPLE_ITEMS))
        else:
            views = view_count(self.layout, profile) * recipe.reads_target
            items = profile.target_count + source + views
        is_frozen, flops = recipe.pretrained and not recipe.trains, self.cost.flops
        passes = speed.embedding_seconds if is_frozen else speed.inference_seconds
        extra = sum(stage.extra_passes(profile) for stage in recipe.stages)
        others = CLOSING_SECONDS + self.teacher_seconds
        return others + passes(flops, items) + speed.inference_seconds(flops, extra)


def table_seconds(dataset: Dataset, columns: int) -> float:
    """Estimate how long a table takes, from its shape alone."""
    rows, classes = dataset.profile.source_count, dataset.profile.classes
    outputs = min(classes, 10) if classes > 2 else 1  # With more, trees get fewer rounds.
    has_trees = columns <= WIDEST and classes <= MOST_CLASSES
    work = {
        "cells": (rows + dataset.profile.target_count) / 2 * columns,
        "trees": has_trees * rows * outputs * columns**0.5,
        # The adapters are tried on a sample, and on its principal components.
        "adapters": bool(dataset.target) * (min(rows, 5000) * min(columns, 200) * outputs) ** 0.5,
    }
    return TABLE_START_SECONDS + sum(
        amount * TABLE_SECONDS[part] * (WITH_GROUPS[part] if dataset.grouping else 1)
        for part, amount in work.items()
    )
