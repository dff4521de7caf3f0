"""`compare`: trains recipes over several seeds, each as a finished run, and tabulates the scores.

A stage that several recipes have in common is trained only once.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.model_selection import ParameterGrid

from acclimate.compute import is_writer, on_writer
from acclimate.console import warn
from acclimate.data.domains import Labelled, class_numbers
from acclimate.data.items import Items, blocks
from acclimate.data.tables import write_csv
from acclimate.deploy.evaluate import score
from acclimate.errors import AcclimateError, CollapseError
from acclimate.files import atomic_path, write_text
from acclimate.modalities.prediction import features_of
from acclimate.modalities.reading import modality_of
from acclimate.models.learners.linear import cross_validated, labelled_features
from acclimate.models.networks.network import Network, evaluating
from acclimate.pipeline.job import Job, load_job_data, plan_only, run_job
from acclimate.research import contenders, experiment
from acclimate.research.contenders import stated_recipe, with_keys
from acclimate.research.experiment import Cell, Experiment, StudyFolder, saved, summarise
from acclimate.settings import suggestion
from acclimate.store.model_files import load_model
from acclimate.store.run import Record, Run
from acclimate.training.recipe import Draft, Recipe
from acclimate.training.solved_stages import fit_logistic
from acclimate.training.stage import SOLVER_SOURCE_SAMPLE, Stage, Training

ORACLE, ORACLE_FOLDS, WATCHED_ITEMS = "oracle_accuracy", 5, 1000
VIEWS = ("tuned", "paper")
CLAIMS = (
    ("ST", "ERM"),
    ("CL", "ERM"),
    ("STOC", "ST"),
    ("STOC", "CL"),
    ("CL", "CL (source only)"),
    ("STOC", "STOC (source only)"),
)
"""Garg et al. find that, under shift, the first of each pair is better than the second."""


@dataclass(frozen=True)
class Comparison:
    """The data and the options of one call of `compare`."""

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
    """If it is empty, the paper's four methods are derived from the job's recipe."""


def view_keys(views: str, kind: str) -> dict[str, Any]:
    """Return the recipe keys that --views stands for."""
    if views not in VIEWS:
        raise AcclimateError(f"Unknown views {views!r}. {suggestion(views, VIEWS)}")
    return dict(modality_of(kind).planner.paper_views) if views == "paper" else {}


def tabulate(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the "table" of each recipe's scores over the seeds, and the paired "gains".

    For the paper's four methods, the gains are those of `CLAIMS`. Otherwise each recipe is compared
    with every earlier one.
    """
    by_seed = results.pivot(index="seed", columns="recipe", values="accuracy")
    names, pairs = list(dict.fromkeys(results["recipe"])), list(CLAIMS)
    if not {"ERM", "ST", "CL", "STOC"} <= set(names) <= {name for pair in CLAIMS for name in pair}:
        pairs = [(later, earlier) for earlier, later in combinations(names, 2)]
    gains = experiment.paired_gains(by_seed, pairs)
    return {"table": summarise(results, ["recipe"]), "gains": gains}


# Measuring the runs


@dataclass(frozen=True)
class Oracle:
    """Scores a network during training, on a fixed sample of the test items.

    It uses the test labels, so its scores are only drawn, and nothing is selected by them.
    """

    test: Items
    _prepared: dict[str, Labelled] = field(default_factory=dict)

    def __call__(self, network: Network) -> Record:
        layout = network.layout
        if repr(layout) not in self._prepared:
            chosen = np.sort(np.argsort(self.test.keys, kind="stable")[:WATCHED_ITEMS])
            found = modality_of(layout.kind).prepare(self.test.select(chosen), layout)
            truth = class_numbers(found.items.known_labels, network.classes)
            self._prepared[repr(layout)] = Labelled(found.pool, truth, 0 * truth)
        sample = self._prepared[repr(layout)]
        parts = map(sample.pool.take, blocks(len(sample), layout.batch_size(network.device)))
        with torch.no_grad(), evaluating(network):
            guesses = torch.cat([network(network.to_inputs(part)).argmax(1) for part in parts])
        return {ORACLE: float(np.mean(guesses.numpy(force=True) == sample.labels))}


def _curve(records: list[Record], recipe: Recipe) -> list[tuple[int, float]]:
    """Return a run's steps and accuracies. Steps are counted across all of its stages."""
    stages: list[list[Record]] = []
    for record in records:
        last = stages[-1][-1] if stages else None
        if not last or record["step"] <= last["step"] or record["stage"] != last["stage"]:
            stages.append([])
        stages[-1].append(record)
    points, done = [], 0
    # The source-only model's stages are logged first.
    for history in stages[len(stages) - sum(isinstance(s, Training) for s in recipe.stages) :]:
        points += [(done + one["step"], one[ORACLE]) for one in history if ORACLE in one]
        done += history[-1]["step"]
    return points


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
    """Finish a run and score it. If its training collapses, the result is empty."""
    try:
        run_job(job, run, oracle)
    except CollapseError as error:
        warn(str(error))
        return {}
    accuracy = score(load_model(run.model_folder("delivered")), oracle.test)["accuracy"]
    return {"accuracy": accuracy, "curve": _curve(run.metrics(), stated_recipe(job))}


def _held_out_accuracy(on: Experiment, stages: tuple[Stage, ...], holdout: Items | None) -> float:
    """Train the stages, and score them on held-out source items. A collapse scores -1."""
    try:
        model, held = on.trained(stages), on.domains.validation
    except CollapseError as error:
        warn(str(error))
        return -1
    if holdout:
        return float(score(model, holdout)["accuracy"])
    if not len(held):
        raise AcclimateError("The search needs held-out source items. Use --set validation=0.2.")
    return float(np.mean(model.on_pool(held.pool).argmax(1) == held.labels))


def _searched(study: Comparison, name: str, job: Job, out: StudyFolder, oracle: Oracle) -> Job:
    """Find the last stage's best settings on the first seed, by held-out source accuracy alone."""
    grid = {"learning_rate": study.learning_rates, "weight_decay": study.weight_decays}
    trials = list(ParameterGrid({key: values for key, values in grid.items() if values}))
    *first, last = stated_recipe(job).stages
    if not (trials[0] and isinstance(last, Training)):
        return job

    def search() -> Cell:
        loaded = Experiment(job, stated_recipe(job), out / "checkpoints", oracle)
        variants = [(*first, last.model_copy(update=keys)) for keys in trials]
        scores = [_held_out_accuracy(loaded, stages, study.holdout) for stages in variants]
        return {"best": trials[int(np.argmax(scores))], "trials": trials, "held_out": scores}

    title = f"{name}, search {contenders.digest_of(job)}" if study.recipes else f"{name}, search"
    best = out.cell(title, search)["best"]
    return with_keys(job, {f"{len(first)}.{key}": value for key, value in best.items()})


def _measured(study: Comparison, name: str, job: Job, seed: int, out: Path, oracle: Oracle) -> Cell:
    """Return one run's scores. They are saved in its folder, so deleting that trains it again."""
    job = with_keys(job, {"seed": stated_recipe(job).seed + seed})
    job = replace(job, store=out / "checkpoints", began=time.monotonic())
    run, title = Run(out / "runs" / name / f"seed-{seed}"), f"{name}, seed {seed}"
    on_writer(lambda: run.holds(job.settings(), job.dataset.fingerprints()))
    found = saved(run / "test_scores.json", title, partial(_trained, job, run, oracle))
    if study.probes and "accuracy" in found:
        probes = partial(_probes, job, run, study.test)
        found |= saved(run / "probes.json", f"{title}, probes", probes)
    return {"recipe": name, "seed": seed} | found


def run_comparison(study: Comparison, out: Path) -> pd.DataFrame:
    """Run the comparison, and return a row for each recipe and seed.

    A later call on the same folder can add recipes, seeds, the probes or the ablation.
    """
    experiment.require_seeds(study.seeds)
    if min([*study.learning_rates, 1]) <= 0 or min([*study.weight_decays, 0]) < 0:
        raise AcclimateError("Learning rates must be positive, and weight decays zero or more.")
    if not (job := study.job).dataset.classes:
        raise AcclimateError("compare needs classes to measure accuracy. These labels are numbers.")
    if (study.learning_rates or study.weight_decays) and not study.holdout:
        job = replace(job, overrides={"validation": 0.2, **job.overrides})
    # Everything is planned first, so that a mistake is refused before the folder is made.
    if not (planned := contenders.each_planned(job, study.recipes)):
        job = job.with_backbone_run()
        contenders.papers_four(job, stoc := plan_only(job))
    settings = job.settings() | {"search": [study.learning_rates, study.weight_decays]}
    settings |= {"recipe": None, "options": None} if planned else {}  # Each run checks its own.
    folder, oracle = StudyFolder(out), Oracle(study.test)
    with folder.claimed(settings, job.dataset.by_role | {"test": study.test}):
        if planned:
            jobs = contenders.on_one_budget(planned, folder)
        else:
            jobs = contenders.papers_four(job, stoc := folder.kept_plan(stoc))
            on_writer(lambda: write_text(out / "recipe.toml", stoc.to_toml()))
        jobs |= contenders.ablations(jobs) if study.ablation else {}
        jobs = {name: _searched(study, name, one, folder, oracle) for name, one in jobs.items()}
        cells = product(range(study.seeds), jobs)
        rows = [_measured(study, name, jobs[name], seed, out, oracle) for seed, name in cells]
        probes = ["source probe", "oracle probe"] if study.probes else []
        results = pd.DataFrame(rows, columns=["recipe", "seed", "accuracy", *probes])
        points = [(row["recipe"], row["seed"], *x) for row in rows for x in row.get("curve", ())]
        curves = pd.DataFrame(points, columns=["recipe", "seed", "step", ORACLE])
        if is_writer():
            folder.write_tables(results, **tabulate(results))
            write_csv(out / "curves.csv", curves)
            _save_figures(results, curves, out)
    return results


# The figures


def _save_figures(results: pd.DataFrame, curves: pd.DataFrame, out: Path) -> None:
    figures = {"figure.png": _draw_scores(results), "curves.png": _draw_curves(curves, results)}
    for name, figure in figures.items():
        with atomic_path(out / name) as scratch:
            figure.savefig(scratch, dpi=110)


def _draw_scores(results: pd.DataFrame) -> Figure:
    """Draw each recipe's mean and standard deviation over the seeds."""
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
    axes.set(ylabel="Test accuracy (%), mean ± SD", xlim=(-0.5, len(names) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    return figure


def _draw_curves(curves: pd.DataFrame, results: pd.DataFrame) -> Figure:
    """Draw each recipe's mean and range over the seeds. One that takes no steps is a flat line."""
    figure = Figure((9, 5), layout="constrained")
    axes, colours = figure.subplots(), colormaps["tab10"]
    finals = 100 * results.groupby("recipe", sort=False)["accuracy"].mean()
    for place, (name, final) in enumerate(finals.items()):
        style: dict[str, Any] = {"color": colours(place % 10), "label": f"{name}: {final:.1f}"}
        scores = (100 * curves[ORACLE])[curves["recipe"] == name].groupby(curves["step"])
        if not scores.ngroups:
            axes.axhline(final, linestyle=":", **style)
            continue
        # Earlier recipes lie on top, since a later one may begin with the same stage.
        axes.plot(scores.mean(), ".-" if place < 10 else ".--", zorder=3 + 1 / (1 + place), **style)
        band = scores.mean().index, scores.min(), scores.max()
        axes.fill_between(*band, color=style["color"], alpha=0.1, linewidth=0)
    axes.set_title("Measured with the test labels, which are not used to select any model")
    axes.set(xlabel="Training steps, including pretraining", xlim=(0, None))
    axes.set_ylabel("Target accuracy (%): mean and range over the seeds")
    axes.grid(alpha=0.3)
    figure.legend(title="Final accuracy", loc="outside right upper")
    return figure
