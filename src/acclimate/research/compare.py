"""Recipes side by side over several seeds, each as a finished run. Equal stages train only once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.model_selection import ParameterGrid

from acclimate.compute import is_writer, on_writer
from acclimate.console import warn
from acclimate.data.domains import class_numbers
from acclimate.data.items import Items
from acclimate.data.tables import write_csv
from acclimate.deploy.evaluate import score
from acclimate.errors import AcclimateError, CollapseError
from acclimate.files import atomic_path, write_text
from acclimate.modalities.prediction import features_of
from acclimate.modalities.reading import modality_of
from acclimate.models.learners.linear import cross_validated, labelled_features
from acclimate.pipeline.job import Job, load_job_data, plan_only, run_job
from acclimate.research.contenders import (
    ablations,
    digest_of,
    each_planned,
    on_one_budget,
    papers_four,
    stated_recipe,
    with_keys,
)
from acclimate.research.curves import ORACLE, Oracle, curve, draw_curves
from acclimate.research.experiment import (
    Cell,
    Experiment,
    cell,
    claimed_folder,
    kept_plan,
    paired_gains,
    require_seeds,
    saved,
    summarise,
    write_tables,
)
from acclimate.settings import suggestion
from acclimate.store.model_files import load_model
from acclimate.store.run import Run
from acclimate.training.recipe import Draft
from acclimate.training.solved_stages import fit_logistic
from acclimate.training.stage import SOLVER_SOURCE_SAMPLE, Training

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
    recipes: Mapping[str, str | Draft] = field(default_factory=dict)
    """Without any, the paper's four are cut from the job's recipe."""


def view_keys(views: str, kind: str) -> dict[str, Any]:
    """Return the recipe keys that --views stands for."""
    if views not in VIEWS:
        raise AcclimateError(f"Unknown views {views!r}. {suggestion(views, VIEWS)}")
    return dict(modality_of(kind).planner.paper_views) if views == "paper" else {}


def tabulate(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the "table" of each recipe's scores over the seeds, and the paired "gains"."""
    by_seed = results.pivot(index="seed", columns="recipe", values="accuracy")
    names, pairs = list(dict.fromkeys(results["recipe"])), list(CLAIMS)
    if not {"ERM", "ST", "CL", "STOC"} <= set(names) <= {name for pair in CLAIMS for name in pair}:
        pairs = [(later, earlier) for earlier, later in combinations(names, 2)]
    return {"table": summarise(results, ["recipe"]), "gains": paired_gains(by_seed, pairs)}


def _probes(job: Job, run: Run, test: Items) -> Cell:
    """Fit a source head and an oracle head on the frozen encoder, and score both on `test`."""
    model = load_model(run.model_folder("delivered"))
    domains = load_job_data(job, stated_recipe(job))[0].domains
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


def _trained(job: Job, run: Run, oracle: Oracle) -> Cell:
    """Finish a run and score it. One that collapses has no figures."""
    try:
        run_job(job, run, oracle)
    except CollapseError as error:
        warn(str(error))
        return {}
    return {
        "accuracy": score(load_model(run.model_folder("delivered")), oracle.test)["accuracy"],
        "curve": curve(run.metrics(), stated_recipe(job)),
    }


def _searched(study: Comparison, name: str, job: Job, out: Path, oracle: Oracle) -> Job:
    """Find the last stage's best settings on the first seed, by held-out source accuracy alone."""
    grid = {"learning_rate": study.learning_rates, "weight_decay": study.weight_decays}
    trials = list(ParameterGrid({key: values for key, values in grid.items() if values}))
    experiment = Experiment(job, stated_recipe(job), out, oracle)
    *first, last = experiment.recipe.stages
    if not (trials[0] and isinstance(last, Training)):
        return job

    def held_out_accuracy(keys: dict[str, float]) -> float:
        try:
            model, domains = experiment.trained((*first, last.model_copy(update=keys)), 0)
        except CollapseError as error:
            warn(str(error))
            return -1
        if study.holdout:
            return float(score(model, study.holdout)["accuracy"])
        if not len(held := domains.validation):
            raise AcclimateError(
                "The search needs held-out source items. Raise --set validation=0.2."
            )
        return float(np.mean(model.on_pool(held.pool).argmax(1) == held.labels))

    def search() -> Cell:
        scores = list(map(held_out_accuracy, trials))
        return {"best": trials[int(np.argmax(scores))], "trials": trials, "held_out": scores}

    best = cell(out, f"{name}, search" + f" {digest_of(job)}" * bool(study.recipes), search)["best"]
    return with_keys(job, {f"{len(first)}.{key}": value for key, value in best.items()})


def _measured(study: Comparison, name: str, job: Job, seed: int, out: Path, oracle: Oracle) -> Cell:
    """Return one run's figures. They are kept in its folder, so deleting that trains it anew."""
    job = with_keys(job, {"seed": stated_recipe(job).seed + seed})
    job = replace(job, store=out / "checkpoints", began=time.monotonic())
    run, title = Run(out / "runs" / name / f"seed-{seed}"), f"{name}, seed {seed}"
    on_writer(lambda: run.holds(job.settings(), job.dataset.fingerprints()))
    found = saved(run / "test_scores.json", title, partial(_trained, job, run, oracle))
    if study.probes and "accuracy" in found:
        found |= saved(
            run / "probes.json", f"{title}, probes", partial(_probes, job, run, study.test)
        )
    return {"recipe": name, "seed": seed} | found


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

    A later call on the same folder can add recipes, seeds, the probes or the ablation.
    """
    require_seeds(study.seeds)
    if min([*study.learning_rates, 1]) <= 0 or min([*study.weight_decays, 0]) < 0:
        raise AcclimateError("Learning rates must be positive, and weight decays zero or more.")
    if not (job := study.job).dataset.classes:
        raise AcclimateError(
            "compare scores accuracy, so it needs classes, and the labels are numbers."
        )
    if (study.learning_rates or study.weight_decays) and not study.holdout:
        job = replace(job, overrides={"validation": 0.2, **job.overrides})
    # Everything is planned first, so that a mistake is refused before the folder is made.
    if not (planned := each_planned(job, study.recipes)):
        job = job.with_backbone_run()
        papers_four(job, stoc := plan_only(job))
    settings = job.settings() | {"search": [study.learning_rates, study.weight_decays]}
    settings |= {"recipe": None, "options": None} if planned else {}  # Each run checks its own.
    with claimed_folder(out, settings, job.dataset.by_role | {"test": study.test}):
        if planned:
            jobs = on_one_budget(planned, out)
        else:
            jobs = papers_four(job, stoc := kept_plan(out, stoc))
            on_writer(lambda: write_text(out / "recipe.toml", stoc.to_toml()))
        jobs |= ablations(jobs) if study.ablation else {}
        oracle = Oracle(study.test)
        jobs = {name: _searched(study, name, one, out, oracle) for name, one in jobs.items()}
        cells = product(range(study.seeds), jobs)
        rows = [_measured(study, name, jobs[name], seed, out, oracle) for seed, name in cells]
        probes = ["source probe", "oracle probe"] if study.probes else []
        results = pd.DataFrame(rows, columns=["recipe", "seed", "accuracy", *probes])
        if is_writer():
            points = [
                (one["recipe"], one["seed"], *x) for one in rows for x in one.get("curve", ())
            ]
            curves = pd.DataFrame(points, columns=["recipe", "seed", "step", ORACLE])
            write_tables(out, results, **tabulate(results))
            write_csv(out / "curves.csv", curves)
            _draw(results, out / "figure.png")
            draw_curves(curves, results, out / "curves.png")
    return results
