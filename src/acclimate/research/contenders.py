"""Turns the recipes given to `compare` into jobs, with resolved recipes and a common budget."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.files import section
from acclimate.pipeline.job import Job, plan_only
from acclimate.research.experiment import StudyFolder
from acclimate.training.methods.fixmatch import FixMatch
from acclimate.training.recipe import (
    Draft,
    Recipe,
    UnknownKeyError,
    build_recipe,
    from_user,
    without_network,
)
from acclimate.training.stage import Contrastive, Stage, Training


def by_name(recipes: Any) -> dict[str, str | Draft]:
    """Read the user's recipes, and give each the name of its row and of its folder."""
    if isinstance(recipes, str):
        recipes = [part.strip() for part in recipes.split(",") if part.strip()]
    elif isinstance(recipes, type | os.PathLike):
        recipes = [recipes]
    given = recipes.items() if isinstance(recipes, Mapping) else [(None, one) for one in recipes]
    found: dict[str, str | Draft] = {}
    for name, one in given:
        recipe = from_user(one, {})[0]
        if isinstance(one, str | os.PathLike) and os.path.isfile(one):
            name = name or Path(one).stem
        name = name or (recipe if isinstance(recipe, str) else recipe.get("name", "custom"))
        name = re.sub(r"[^\w ()+=.-]|^\.", "_", str(name))
        if name.casefold() in map(str.casefold, found):
            raise AcclimateError(f"Two of the recipes are called {name!r}. Rename one of them.")
        found[name] = recipe
    return found


def digest_of(job: Job) -> str:
    """Hash a job's settings, so that its saved results are never taken for another job's."""
    return hashlib.sha256(json.dumps(job.settings()).encode()).hexdigest()[:8]


def stated_recipe(job: Job) -> Recipe:
    """Return the job's recipe without planning it. A contender's is already resolved."""
    return build_recipe(without_network(job.recipe), job.overrides)


def _resolved(job: Job, recipe: Recipe) -> Job:
    """Return the job with a resolved recipe in place of its own recipe and overrides."""
    return replace(job, recipe=recipe.draft(), overrides={})


def with_keys(job: Job, keys: Mapping[str, Any]) -> Job:
    return replace(job, overrides={**job.overrides, **keys})


def papers_four(job: Job, recipe: Recipe) -> dict[str, Job]:
    """Derive ERM, ST, CL and STOC from one STOC recipe, so that they share its views and steps."""
    match recipe.stages:
        case (Contrastive() as pretrain, FixMatch.Config() as self_train):
            # The same labelled batches, so that the two differ only in the unlabelled loss.
            shared = self_train.model_dump(include={"steps", "batch_size", "learning_rate"})
            baseline = recipe.baseline[-1].model_copy(update=shared)
        case _:
            raise AcclimateError(
                "--recipe must have two stages: a contrastive one, then fixmatch. To compare other "
                "recipes, use --recipes A,B."
            )
    supervised = baseline.model_copy(update={"name": "train"})
    found: dict[str, tuple[Stage, ...]] = {"ERM": (supervised,), "ST": (self_train,)}
    found |= {"CL": (pretrain, supervised), "STOC": (pretrain, self_train)}
    jobs = {}
    for name, stages in found.items():
        keys = {"name": name, "stages": stages, "baseline": () if name == "ERM" else (baseline,)}
        jobs[name] = _resolved(job, recipe.model_copy(update=keys))
    return jobs


def ablations(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """Return a copy of each job that pretrains, in which pretraining sees only the source."""
    found = {}
    for name, job in jobs.items():
        stages = enumerate(stated_recipe(job).stages)
        if keys := {f"{n}.pool": "source" for n, one in stages if isinstance(one, Contrastive)}:
            found[f"{name} (source only)"] = with_keys(job, keys)
    return found


def each_planned(job: Job, recipes: Mapping[str, str | Draft]) -> dict[str, tuple[Job, Recipe]]:
    """Plan each recipe by itself, with those of the job's overrides that address it.

    A key that starts with a recipe's name is for that recipe alone.
    """
    found, unknown_to = {}, Counter[str]()
    scopes = tuple(f"{name}." for name in recipes)
    shared = {key: value for key, value in job.overrides.items() if not key.startswith(scopes)}
    for name, recipe in recipes.items():
        keys = section(job.overrides, f"{name}.")
        own = replace(job, recipe=recipe, overrides=shared | keys).with_backbone_run()
        while name not in found:
            try:
                found[name] = own, plan_only(own)
            except UnknownKeyError as error:
                unknown_to[error.key] += 1
                if error.key in keys or unknown_to[error.key] == len(recipes):
                    raise
                others = {key: value for key, value in own.overrides.items() if key != error.key}
                own = replace(own, overrides=others)
    return found


def _open_keys(job: Job) -> Iterator[tuple[int, str, str]]:
    """Yield each unset `steps` and `batch_size`: its stage's position, the key, and its group.

    All the keys in one group get the same value.
    """
    stated = () if job.recipe == "auto" else stated_recipe(job).stages
    for place, stage in enumerate(stated):
        if isinstance(stage, Training):
            work = "training" if stage.fits_classes else "pretraining"
            if stage.is_open and not stage.most_epochs:
                yield place, "steps", f"steps of {work}"
            if stage.batch_size is None:
                yield place, "batch_size", f"batch of {work}"


def on_one_budget(planned: Mapping[str, tuple[Job, Recipe]], out: StudyFolder) -> dict[str, Job]:
    """Set all unset steps and batch sizes to the smallest value that any of the recipes plans.

    The folder keeps those values, so a recipe that is added later gets them too.
    """
    wishes: dict[str, list[int]] = {}
    for job, recipe in planned.values():
        for place, key, group in _open_keys(job):
            wishes.setdefault(group, []).append(getattr(recipe.stages[place], key))
    budget = {group: out.kept(group, "value", min(values)) for group, values in wishes.items()}
    jobs = {}
    for name, (job, _) in planned.items():
        job = with_keys(job, {f"{n}.{key}": budget[group] for n, key, group in _open_keys(job)})
        jobs[name] = _resolved(job, out.kept_plan(plan_only(job), f"{name}, plan {digest_of(job)}"))
    return jobs
