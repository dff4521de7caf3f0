"""How many steps each stage takes."""

import math
from collections.abc import Callable
from itertools import zip_longest

from acclimate.data.profile import Profile
from acclimate.recipe.schema import Recipe, build_recipe
from acclimate.stages.base import Stage, Training
from acclimate.stages.solved.pseudo_label import PseudoLabelConfig
from acclimate.stages.trained.fixmatch import FixMatchConfig

USEFUL_EPOCHS = {"contrastive": 5, "self-training": 80, "supervised": 40, "teaching": 200}
"""A teacher gets many, because a student makes its mistakes too and costs far more."""
ACCELERATOR_EPOCHS = 5
USEFUL_STEPS, FEWEST_STEPS = 400, 10


def is_open(stage: Stage) -> bool:
    return isinstance(stage, Training) and not (stage.steps or stage.epochs)


def _wanted_steps(stages: tuple[Stage, ...], profile: Profile, accelerated: bool) -> list[int]:
    """Each stage's stated number of steps, or else a useful one for this much data."""
    source, target, wanted = profile.source_count, profile.target_count, []
    for stage, following in zip_longest(stages, stages[1:]):
        if isinstance(stage, PseudoLabelConfig):
            source += stage.count(profile.source_count, target)
        if not isinstance(stage, Training):
            wanted.append(0)
            continue
        pools = {"source": source, "target": target, "pooled": source + target}
        epoch = pools[getattr(stage, "pool", "source")] / stage.batch
        kind = "supervised" if stage.fits_classes else "contrastive"
        if stage.fits_classes and isinstance(following, PseudoLabelConfig):
            kind = "teaching"
        if isinstance(stage, FixMatchConfig):
            kind, epoch = "self-training", epoch / (stage.unlabelled_ratio or 1)
        useful = max(
            USEFUL_STEPS, USEFUL_EPOCHS[kind] * epoch * (ACCELERATOR_EPOCHS if accelerated else 1)
        )
        wanted.append(stage.steps or math.ceil(stage.epochs * epoch if stage.epochs else useful))
    return wanted


def share_time(
    recipe: Recipe,
    profile: Profile,
    accelerated: bool,
    step_seconds: Callable[[Training], float],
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
    if baseline and isinstance(last, Training) and isinstance(rival, Training) and is_open(rival):
        # The source-only model sees as many labelled views as the adapted one.
        steps[-1] = math.ceil(steps[count - 1] * last.batch / rival.batch)

    costs = {n: step_seconds(s) for n, s in enumerate(stages) if isinstance(s, Training)}
    free = [n for n in costs if is_open(stages[n])]
    if free:
        stated = sum(steps[n] * costs[n] for n in costs if n not in free)
        scale = (seconds_left() - stated) / sum(steps[n] * costs[n] for n in free)
        for n in free:
            steps[n] = max(FEWEST_STEPS, int(steps[n] * (scale if fill else min(1, scale))))
    sized = tuple(
        s.model_copy(update={"steps": steps[n]}) if n in costs else s for n, s in enumerate(stages)
    )
    parts = {
        "stages": sized[:count],
        "baseline": sized[:1] if baseline_is_first_stage else sized[count:],
    }
    # Read back from its stored form, so that a resumed run sees exactly the same values.
    resolved = build_recipe(recipe.model_copy(update=parts).draft())
    return resolved, sum(steps[n] * costs[n] for n in costs)
