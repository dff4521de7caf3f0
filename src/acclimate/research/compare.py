"""ERM, ST, CL and STOC over several seeds, on one shared pretraining (Garg et al. 2023)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.model_selection import ParameterGrid

from acclimate.compute import is_writer
from acclimate.console import warn
from acclimate.data.domains import Domains, class_numbers
from acclimate.data.items import Items
from acclimate.deploy.evaluate import score
from acclimate.errors import AcclimateError, CollapseError
from acclimate.files import atomic_path, write_text
from acclimate.modalities.prediction import features_of
from acclimate.modalities.reading import modality_of
from acclimate.models.learners.linear import cross_validated, labelled_features
from acclimate.models.model import Model
from acclimate.pipeline.job import Job, plan_only
from acclimate.research.experiment import (
    Cell,
    Experiment,
    claimed_folder,
    paired_gains,
    require_seeds,
    summarise,
    write_tables,
)
from acclimate.settings import suggestion
from acclimate.training.methods.fixmatch import FixMatch
from acclimate.training.recipe import Recipe
from acclimate.training.solved_stages import fit_logistic
from acclimate.training.stage import SOLVER_SOURCE_SAMPLE, Contrastive, Stage

ORACLE_FOLDS = 5
VIEWS = ("tuned", "paper")
CLAIMS = (
    ("ST", "ERM"),
    ("CL", "ERM"),
    ("STOC", "ST"),
    ("STOC", "CL"),
    ("CL", "CL (source only)"),
    ("STOC", "STOC (source only)"),
)
"""Under shift, the paper finds the first of each pair the better."""
Stages = tuple[Stage, ...]
Measure = Callable[..., Cell]


@dataclass(frozen=True)
class Comparison:
    job: Job
    test: Items
    seeds: int = 3
    ablation: bool = False
    probes: bool = False
    learning_rates: Sequence[float] = ()
    weight_decays: Sequence[float] = ()
    holdout: Items | None = None
    """Labelled source items for the search, in place of the recipe's own validation split."""


def view_keys(views: str, kind: str) -> dict[str, Any]:
    """Return the recipe keys that --views stands for."""
    if views not in VIEWS:
        raise AcclimateError(f"Unknown views {views!r}. {suggestion(views, VIEWS)}")
    return dict(modality_of(kind).planner.paper_views) if views == "paper" else {}


def tabulate(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the "table" of each recipe's scores over the seeds, and the paired "gains"."""
    by_seed = results.pivot(index="seed", columns="recipe", values="accuracy")
    return {"table": summarise(results, ["recipe"]), "gains": paired_gains(by_seed, CLAIMS)}


def variants(recipe: Recipe, ablation: bool) -> dict[str, Stages]:
    """Return the stages of ERM, ST, CL and STOC, and of the ablation if it is wanted.

    All are cut from one STOC recipe, so they share its network, views and lengths.
    """
    match recipe.stages:
        case (Contrastive() as pretrain, FixMatch.Config() as self_train):
            # The same labelled batches, so that only the unlabelled loss tells the two apart.
            shared = self_train.model_dump(include={"steps", "batch_size", "learning_rate"})
            supervised = recipe.baseline[-1].model_copy(update=shared | {"name": "train"})
        case _:
            raise AcclimateError("compare needs a recipe of one contrastive stage, then fixmatch.")
    found: dict[str, Stages] = {"ERM": (supervised,), "ST": (self_train,)}
    found |= {"CL": (pretrain, supervised), "STOC": (pretrain, self_train)}
    if ablation:
        blind = pretrain.model_copy(update={"pool": "source"})
        found["CL (source only)"] = blind, supervised
        found["STOC (source only)"] = blind, self_train
    return found


def _tuned(stages: Stages, settings: dict[str, float]) -> Stages:
    """Return the stages with `settings` applied to the last one."""
    return (*stages[:-1], stages[-1].model_copy(update=settings))


def _probes(model: Model, domains: Domains, test: Items) -> Cell:
    """Fit a source head and an oracle head on the frozen encoder, and score both on `test`."""
    source, classes = domains.source.sampled(SOLVER_SOURCE_SAMPLE, 0), len(model.classes)
    head = fit_logistic(labelled_features(model.encoder.embed(source.pool), source.labels, classes))
    seen = features_of(model, test)
    truth = class_numbers(test.known_labels[seen.positions], model.classes)
    known = truth >= 0
    oracle = cross_validated(seen.values[known], truth[known], classes, ORACLE_FOLDS)
    return {
        "source probe": float(np.mean(head.probabilities(seen.values).argmax(1) == truth)),
        "oracle probe": float(np.sum(oracle.argmax(1) == truth[known]) / len(truth)),
    }


def _accuracy(model: Model, domains: Domains, test: Items | None) -> Cell:
    """Score the model on `test`, or else on the source items that the recipe holds out."""
    if test:
        return {"accuracy": score(model, test)["accuracy"]}
    if not len(domains.validation):
        raise AcclimateError("The search needs held-out source items. Raise --set validation=0.2.")
    guesses = model.on_pool(domains.validation.pool).argmax(1)
    return {"accuracy": float(np.mean(guesses == domains.validation.labels))}


def _measured(
    experiment: Experiment, stages: Stages, seed: int, measure: Measure, test: Items | None
) -> Cell:
    """Train and measure a model. One that collapses has no figures."""
    try:
        return measure(*experiment.trained(stages, seed), test)
    except CollapseError as error:
        warn(str(error))
        return {}


def _search(study: Comparison, experiment: Experiment, stages: Stages) -> Cell:
    """Find the last stage's best settings on the first seed, by held-out source accuracy alone."""
    grid = {"learning_rate": study.learning_rates, "weight_decay": study.weight_decays}
    trials = list(ParameterGrid({key: values for key, values in grid.items() if values}))
    cells = [_measured(experiment, _tuned(stages, t), 0, _accuracy, study.holdout) for t in trials]
    scores = [cell.get("accuracy", -1) for cell in cells]
    return {"best": trials[int(np.argmax(scores))], "trials": trials, "held_out": scores}


def _draw(results: pd.DataFrame, path: Path) -> None:
    """Draw each recipe's mean and deviation over the seeds."""
    scores = results.drop(columns="seed").set_index("recipe").astype(float) * 100
    names = list(dict.fromkeys(scores.index))
    figure = Figure((1.5 + 1.1 * len(names), 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (column, marker) in enumerate(zip(scores, "os^", strict=False)):
        groups = scores[column].groupby(level=0)
        x = np.arange(len(names)) + 0.2 * (place - (scores.shape[1] - 1) / 2)
        spreads = groups.std()[names].fillna(0)
        axes.errorbar(x, groups.mean()[names], spreads, fmt=marker, capsize=3, label=column)
    axes.set_xticks(range(len(names)), [name.replace(" (", "\n(") for name in names])
    axes.set(ylabel="Test accuracy (%), mean ± deviation", xlim=(-0.5, len(names) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)


def run_comparison(study: Comparison, out: Path) -> pd.DataFrame:
    """Run the comparison, and return a row for each recipe and seed.

    A later call on the same folder can add seeds, the probes or the ablation.
    """
    require_seeds(study.seeds)
    if min([*study.learning_rates, 1]) <= 0 or min([*study.weight_decays, 0]) < 0:
        raise AcclimateError("Learning rates must be positive, and weight decays zero or more.")
    searching = bool(study.learning_rates or study.weight_decays)
    job = study.job
    if searching and not study.holdout:
        job = replace(job, overrides={"validation": 0.2, **job.overrides})
    planned = plan_only(job)
    variants(planned, study.ablation)  # Refuse an unfit recipe before the folder is made.
    settings = job.settings() | {"search": [study.learning_rates, study.weight_decays]}
    with claimed_folder(out, settings, job.dataset.by_role | {"test": study.test}):
        experiment, rows = Experiment(study.job, planned, out), []
        compared = variants(experiment.recipe, study.ablation)
        for seed, (name, stages) in product(range(study.seeds), compared.items()):
            if searching:
                search = partial(_search, study, experiment, stages)
                stages = _tuned(stages, experiment.cell(f"{name}, search", search)["best"])
            title = f"{name}, seed {seed}"
            measured = partial(_measured, experiment, stages, seed, test=study.test)
            cell = experiment.cell(title, partial(measured, _accuracy))
            if study.probes:
                cell |= experiment.cell(f"{title}, probes", partial(measured, _probes))
            rows.append({"recipe": name, "seed": seed} | cell)
        probes = ["source probe", "oracle probe"] if study.probes else []
        results = pd.DataFrame(rows, columns=["recipe", "seed", "accuracy", *probes])
        if is_writer():
            write_text(out / "recipe.toml", experiment.recipe.to_toml())
            write_tables(out, results, **tabulate(results))
            _draw(results, out / "figure.png")
    return results
