"""How many steps each stage takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

from acclimate.data.dataset import Profile
from acclimate.recipe.schema import Recipe, build_recipe
from acclimate.stages.base import Stage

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
