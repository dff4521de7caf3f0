"""What planning adds for the user's network: a teacher, a learning rate, and a shorter budget."""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from acclimate.console import warn
from acclimate.data.dataset import Dataset
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK
from acclimate.models.model import Model
from acclimate.settings import filled
from acclimate.training.recipe import Recipe
from acclimate.training.stage import STAGES, Stage, Training

if TYPE_CHECKING:
    from acclimate.pipeline.plan import Plan

RECIPE = "network", "it adapts your network and keeps its architecture"
SECONDS = 300
TEACHER_SHARE, TEACHER_FLOPS = 1 / 3, 17e9
"""Of the time; and what the usual teacher takes for one item."""
FEWEST_TAUGHT, MOST_TAUGHT = 300, 10_000
NORMALISED_RATE, RATE_TIMES_WIDTH = 1e-3, 0.05


def check_stages(recipe: Recipe, dataset: Dataset) -> None:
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


def tuning_rate(network: Model) -> float:
    """Return AdamW's rate. Batch norm bears a high one, and a wider network needs a lower one."""
    from acclimate.training.loop import has_batch_norm

    if has_batch_norm(network):
        return NORMALISED_RATE
    return min(NORMALISED_RATE, float(f"{RATE_TIMES_WIDTH / network.encoder.width:.2g}"))


def _with_stages(plan: "Plan", stages: list[Stage]) -> "Plan":
    return replace(plan, recipe=plan.recipe.model_copy(update={"stages": tuple(stages)}))


def _teacher(plan: "Plan", wishes: Choices, sample: Dataset) -> Choices:
    """Fill in the teacher's encoder. Where none can be downloaded, the run goes on without."""
    if wishes.backbone == NO_NETWORK.name:
        return wishes
    share = replace(plan.budget, seconds=TEACHER_SHARE * plan.budget.seconds)
    try:
        return modality_of(sample.kind).planner.choose_teacher(wishes, sample, share)
    except AcclimateError as error:
        if wishes.backbone:
            raise
        warn(f"Refining the labels without a pretrained encoder, which gains less. {error}")
        return Choices(backbone=NO_NETWORK.name)


def with_teacher(plan: "Plan") -> "Plan":
    """Choose the encoder that refines the network's labels, and how many items it sees."""
    from acclimate.training.teaching import RefineConfig

    stages, dataset, seconds = list(plan.recipe.stages), plan.dataset, 0.0
    for place, stage in enumerate(stages):
        if isinstance(stage, RefineConfig):
            each = plan.budget.speed.inference_seconds(TEACHER_FLOPS, 1)
            affordable = int(TEACHER_SHARE * plan.budget.seconds / each / len(dataset.by_role))
            count = stage.items or min(max(affordable, FEWEST_TAUGHT), MOST_TAUGHT)
            sample = dataset.sampled(count).without_unread(plan.layout.columns_read)
            words = plan.recipe.model_dump(include={"class_names", "class_descriptions"})
            teacher = _teacher(plan, filled(stage.teacher, source_limit=count, **words), sample)
            if teacher.backbone != NO_NETWORK.name:
                seconds += each * sum(map(len, sample.by_role.values()))
            stages[place] = stage.model_copy(update={"items": count, "teacher": teacher})
    return replace(_with_stages(plan, stages), teacher_seconds=seconds)


def without_brief_teaching(plan: "Plan") -> "Plan":
    """Leave the refined labels to the last layer alone, if there is no time for one pass."""
    stages, sized = list(plan.recipe.stages), plan.with_lengths().recipe.stages
    for place, (before, stage) in enumerate(pairwise(sized[:-1]), 1):
        items = before.labelled_after(0, plan.dataset.profile)
        is_brief = isinstance(stage, Training) and stage.length * stage.batch < items
        if is_brief and stages[place].is_open:
            del stages[place]
            note = (
                "There is no time to train every layer, so only the last one learns. More "
                "--minutes or a GPU would allow that, which does better on new items."
            )
            return replace(_with_stages(plan, stages), reasons=(*plan.reasons, note))
    return plan
