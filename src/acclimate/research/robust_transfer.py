"""The experiment of Deng et al. 2021: how well does each kind of encoder transfer to new tasks?

An encoder is trained with and without attacks, for each amount of pseudo-labels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.compute import on_writer
from acclimate.console import track
from acclimate.data.items import Items
from acclimate.data.splitters import stratified_sample
from acclimate.deploy.evaluate import score
from acclimate.errors import AcclimateError
from acclimate.modalities.images import reader as images
from acclimate.modalities.reading import read, read_dataset
from acclimate.models.model import Model
from acclimate.pipeline.job import Job, for_new_task, plan_only
from acclimate.research import experiment
from acclimate.research.experiment import Cell, Experiment, StudyFolder
from acclimate.training.methods.adversarial import Adversarial
from acclimate.training.recipe import Recipe, from_user
from acclimate.training.solved_stages import PseudoLabelConfig
from acclimate.training.stage import Stage, Training

SHRUNK_SIDE = 32
LABELS = "labels a class"
TORCHVISION_TASKS = {
    "cifar10": ("CIFAR10", "train", True, False),
    "cifar100": ("CIFAR100", "train", True, False),
    "aircraft": ("FGVCAircraft", "split", "trainval", "test"),
    "flowers": ("Flowers102", "split", "train", "test"),
    "food": ("Food101", "split", "train", "test"),
    "pets": ("OxfordIIITPet", "split", "trainval", "test"),
}
"""Each one's class, the keyword that picks a split, and its values for training and testing."""


def _from_torchvision(name: str, root: Path, split: object) -> Items:
    import torchvision

    loader, keyword, *_ = TORCHVISION_TASKS[name]
    try:
        dataset = getattr(torchvision.datasets, loader)(root, download=False, **{keyword: split})
    except (RuntimeError, OSError) as error:
        raise AcclimateError(
            f"The task {name} is not in {root}. Download it with "
            f"torchvision.datasets.{loader}({str(root)!r}, download=True)."
        ) from error
    pixels, labels = np.empty((len(dataset), SHRUNK_SIDE, SHRUNK_SIDE, 3), np.uint8), []
    with track(f"Reading {name}", len(dataset)) as done:
        for place in range(len(dataset)):
            image, label = dataset[place]
            pixels[place] = images.conform(images.visible_pixels(image)[None], SHRUNK_SIDE, 3)[0]
            labels.append(label)
            done(place + 1)
    return read((pixels, labels), labelled=True)


def read_task(name: str, root: Path | None) -> tuple[Items, Items]:
    """Read a task's training and test items, from train/ and test/ or through torchvision."""
    for folder in (Path(name), *([root / name] if root else [])):
        if (folder / "train").is_dir():
            return read(folder / "train", labelled=True), read(folder / "test", labelled=True)
    if name not in TORCHVISION_TASKS or root is None:
        raise AcclimateError(
            f"Cannot find the task {name!r}. Give --task a folder that holds train/ and test/, or "
            f"give --root and one of these names: {', '.join(TORCHVISION_TASKS)}."
        )
    train, test = (_from_torchvision(name, root, split) for split in TORCHVISION_TASKS[name][2:])
    return train, test


@dataclass(frozen=True)
class Grid:
    """The grid's settings. Without `source` it is the paper's: ImageNet under `root`."""

    root: Path | None = None
    source: Path | None = None
    tasks: Sequence[str] = ()
    recipe: str | None = None
    percents: Sequence[float] = (0, 200, 500, 900)
    label_fraction: float = 0.1
    scale: float = 1
    seeds: int = 1
    shots: Sequence[float] = ()
    """Numbers of labels per class to learn each task from, in addition to using all its labels."""


def _source(grid: Grid) -> Items:
    if grid.source:
        return read(grid.source, labelled=True)
    if grid.root is None or not (grid.root / "imagenet" / "train").is_dir():
        raise AcclimateError(
            "--root should hold imagenet/train/<wnid>/ (ILSVRC 2012, from image-net.org) and the "
            "new tasks as torchvision downloads them. For other data, give --source and --task."
        )
    return read(grid.root / "imagenet" / "train", labelled=True)


def _scaled(stage: Stage, scale: float) -> Stage:
    """Multiply a trained stage's steps by `scale`. Other stages are returned unchanged."""
    if not isinstance(stage, Training):
        return stage
    return stage.model_copy(update={"steps": math.ceil(scale * stage.length)})


def _cell_stages(recipe: Recipe, training: str, percent: float, grid: Grid) -> tuple[Stage, ...]:
    """Return the stages of one cell, from a `recipe` resolved for the largest percent."""
    match recipe.stages:
        case (*teacher, PseudoLabelConfig() as label, Adversarial.Config() as student):
            pass
        case _:
            raise AcclimateError("--recipe must end with pseudo-label, and then adversarial.")
    if training == "plain":
        student = student.model_copy(update={"epsilon": 0.0})
    # A length in epochs shrinks with the data; one in steps is the same for every cell.
    share = (100 + percent) / (100 + max(grid.percents)) if student.epochs else 1
    stages = (*teacher, label.model_copy(update={"percent": percent}), _scaled(student, share))
    return tuple(_scaled(stage, grid.scale) for stage in stages)


def _transfer(encoder: Model, train: Items, test: Items, grid: Grid) -> Cell:
    """Fit a new task on the encoder, and score it on `test`."""
    dataset, side = read_dataset(train, None), encoder.layout.shape[0]
    model = for_new_task(encoder, dataset, SHRUNK_SIDE if side > SHRUNK_SIDE else None)
    job = Job(dataset, "transfer" if grid.source else "transfer-sgd", start=model)
    recipe = plan_only(job)
    stages = tuple(_scaled(stage, grid.scale) for stage in recipe.stages)
    return {"accuracy": score(Experiment(job, recipe).trained(stages), test)["accuracy"]}


def _few(train: Items, shots: int, seed: int) -> Items:
    """Draw `shots` items of each class.

    For one seed, every encoder gets the same items, and a larger draw contains the smaller ones.
    """
    classes = pd.factorize(train.known_labels)[0]
    return train.select(np.flatnonzero(stratified_sample(classes, 0, "shots", seed, least=shots)))


def gains_of(results: pd.DataFrame) -> pd.DataFrame:
    """Return the paper's comparisons, on each seed's mean over the tasks."""
    least, most = (f"+{p:g}%" for p in results["pseudo-labels %"].agg(["min", "max"]))
    claims = [(f"adversarial {p}", f"plain {p}") for p in dict.fromkeys((least, most))]
    if least != most:
        claims += [(f"{how} {most}", f"plain {least}") for how in ("plain", "adversarial")]
    setting = results["training"] + results["pseudo-labels %"].map(" +{:g}%".format)
    tables = []
    for labels, part in results.groupby(LABELS, sort=False):
        by_seed = part.assign(setting=setting).pivot_table("accuracy", "seed", "setting")
        tables.append(experiment.paired_gains(by_seed, claims).assign(**{LABELS: labels}))
    return pd.concat(tables, ignore_index=True)


def run_grid(
    grid: Grid, out: Path, overrides: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run the grid, and return the accuracies and the paired gains."""
    experiment.require_seeds(grid.seeds)
    if min(grid.percents) < 0:
        raise AcclimateError("--percents must be zero or more.")
    if not all(shots >= 1 and shots % 1 == 0 for shots in grid.shots):
        raise AcclimateError("--shots takes whole numbers from 1 up, as in 5,10,20.")
    labelled, pool = experiment.split_labelled(_source(grid), grid.label_fraction, "labels")
    names = grid.tasks or TORCHVISION_TASKS
    tasks = {Path(name).name: read_task(name, grid.root) for name in names}
    recipe = grid.recipe or ("pseudo-robust" if grid.source else "robust-imagenet")
    stated = {"validation": 0, **overrides, "pseudo-label.percent": max(grid.percents)}
    job = Job(read_dataset(labelled, pool if len(pool) else None), *from_user(recipe, stated))
    planned = plan_only(job)
    _cell_stages(planned, "plain", 0, grid)  # Refuse an unfit recipe before the folder is made.
    folder = StudyFolder(out)
    with folder.claimed(job.settings() | {"scale": grid.scale}, job.dataset.by_role):
        planned = folder.kept_plan(planned)

        @lru_cache(1)
        def loaded(seed: int) -> Experiment:
            seeded = planned.model_copy(update={"seed": planned.seed + seed})
            return Experiment(job, seeded, out / "checkpoints")

        @lru_cache(1)
        def encoder(seed: int, training: str, percent: float) -> Model:
            return loaded(seed).trained(_cell_stages(planned, training, percent, grid))

        def compute(task: str, shots: int, seed: int, *setting: Any) -> Cell:
            train, test = tasks[task]
            train = _few(train, shots, seed) if shots else train
            return _transfer(encoder(seed, *setting), train, test, grid)

        rows, sizes = [], dict.fromkeys([0, *map(int, grid.shots)])
        contents = {task: "".join(part.fingerprint()[:4] for part in tasks[task]) for task in tasks}
        for seed, training, percent, task, shots in product(
            range(grid.seeds), ("plain", "adversarial"), grid.percents, tasks, sizes
        ):
            name = f"{training} +{percent:g}%, seed {seed}, {task} {contents[task]}"
            name += f", {shots} a class" if shots else ""
            scores = folder.cell(name, partial(compute, task, shots, seed, training, percent))
            rows.append((task, training, percent, str(shots or "all"), seed, scores["accuracy"]))
        keys = ["task", "training", "pseudo-labels %", LABELS]
        results = pd.DataFrame(rows, columns=[*keys, "seed", "accuracy"])
        table = experiment.summarise(results.sort_values("task", kind="stable"), keys)
        table["published"] = [
            experiment.published(task, f"{percent:g}", training) if labels == "all" else ""
            for task, training, percent, labels in table[keys].to_numpy()
        ]
        gains = gains_of(results)
        if not grid.shots:
            results, table, gains = (part.drop(columns=LABELS) for part in (results, table, gains))
        on_writer(lambda: folder.write_tables(results, table=table, gains=gains))
    return table, gains
