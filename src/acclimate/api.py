"""The commands, as functions. Each imports its own machinery, so that `load` starts quickly."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import pandas as pd
from numpy.typing import ArrayLike

from acclimate.classifier import Predictor
from acclimate.compute import under_torchrun, with_gradients
from acclimate.console import silenced
from acclimate.data.inputs import Input
from acclimate.data.labels import ClassDescriptions, class_name, read_descriptions
from acclimate.data.options import Reading, ReadingOptions, with_reading_keywords
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.modalities.reading import read, read_dataset, settle_meaning_of_rows
from acclimate.models.tasks.choice import known_metric
from acclimate.store.model_files import load_model
from acclimate.store.run import Run, Which

if TYPE_CHECKING:
    from torch import nn

    from acclimate.pipeline.job import Job

PathLike = str | os.PathLike[str]
RecipeLike = PathLike | Mapping[str, Any] | type


def load(run: PathLike, model: Which = "delivered") -> Predictor:
    """Open a finished run. `model` may also be "adapted", or "baseline", the model to beat."""
    return Predictor(run, model)


def recipe_overrides(
    overrides: Mapping[str, Any] | None,
    backbone: PathLike | None = None,
    from_scratch: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Return the recipe keys that the dedicated options stand for, and then the `overrides`."""
    keys["backbone"] = backbone and os.fspath(backbone)
    keys["pretrained"] = False if from_scratch else None
    return {key: value for key, value in keys.items() if value is not None} | dict(overrides or {})


def _saved(out: PathLike | None, write: Callable[[Run], None]) -> Predictor:
    """Write a run and open it. Without `out`, its folder lasts as long as the result."""
    scratch = None
    if out is None:
        scratch = tempfile.TemporaryDirectory(prefix="acclimate-")
        out = scratch.name
    write(Run(Path(out)))
    predictor = load(out)
    predictor._scratch = scratch
    return predictor


def _run(job: "Job", out: PathLike | None, devices: int = 1) -> Predictor:
    from acclimate.pipeline.job import run_job

    if devices == 1 and not under_torchrun():
        with with_gradients():
            return _saved(out, partial(run_job, job))
    require("torch", "--devices")
    from acclimate.training.launch import launch

    return _saved(out, partial(launch, devices, run_job, job))


@with_reading_keywords
def adapt(
    source: Input | list[Input] | None,
    target: Input | None = None,
    out: PathLike | None = None,
    *,
    recipe: RecipeLike = "auto",
    backbone: PathLike | None = None,
    from_scratch: bool = False,
    image_size: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    devices: int = 1,
    groups: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    labelled_target: Input | None = None,
    target_shares: Mapping[Any, float] | None = None,
    estimator: Any = None,
    network: "PathLike | nn.Module | None" = None,
    classes: str | Sequence[object] | None = None,
    normalise: str | None = None,
    transform: Callable[..., Any] | None = None,
    baseline_predictions: PathLike | pd.DataFrame | ArrayLike | None = None,
    class_descriptions: ClassDescriptions | None = None,
    metric: str | None = None,
    positive: object = None,
    level: float | None = None,
    unknown: bool = False,
    overrides: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    **reading_options: Unpack[ReadingOptions],
) -> Predictor:
    """Train a model for `target` from the labelled `source`, or a list of sources.

    Each input is a path, an array, a DataFrame, or a pair (inputs, labels). The run is saved in
    `out`; without it, in a temporary folder that lasts as long as the result. `recipe` is a name,
    a TOML file, a dict with that file's keys, or a `Method` of your own. `overrides` holds
    recipe keys, as `--set` takes them. `estimator` is your own scikit-learn model, or a skops or
    joblib file of one: the model to beat, and the fallback. For a model that lives elsewhere,
    `baseline_predictions` are its predictions for the target: a table of id and label, or labels or
    probabilities in the target's order. `groups` names the site or
    subject of each source item, or is a pair: the source's groups, and the target's.
    `class_descriptions` puts the classes of images or texts into words, as a mapping or a table of
    label and description. Of several backbones, as "A,B,C", the one that suits a sample is used.

    `network` is your own classifier of images or texts, which is adapted, and is the model to beat
    and the fallback. `source` may then be None. `classes` names its outputs in order. `transform`
    is the preprocessing that you evaluate it with, or its tokenizer; or give `image_size` and
    `normalise`. A timm or transformers folder states all of these itself.
    """
    from acclimate.pipeline.baselines import with_estimator
    from acclimate.pipeline.job import Job
    from acclimate.training.recipe import from_user

    for_network: dict[str, Any] = {
        "classes": classes,
        "normalise": normalise,
        "transform": transform,
    }
    _check_network_options(
        network is not None,
        for_network,
        estimator=estimator,
        baseline_predictions=baseline_predictions,
        labelled_target=labelled_target,
        from_scratch=from_scratch or None,
        unknown=unknown or None,
    )
    if network is not None:
        for_network |= {"backbone": backbone and os.fspath(backbone), "image_size": image_size}
        backbone = image_size = None
    shares = target_shares and {str(name): share for name, share in target_shares.items()}
    keys = recipe_overrides(
        overrides,
        backbone,
        from_scratch,
        image_size=image_size,
        seed=seed,
        target_shares=shares,
        metric=metric and known_metric(metric),
        level=level,
        positive=None if positive is None else class_name(positive),
        unknown=unknown or None,
    )
    with silenced(quiet):
        began = time.monotonic()
        reading = Reading.of_options(**reading_options)
        if class_descriptions is not None:
            keys["class_descriptions"] = read_descriptions(class_descriptions, reading)
        settings = *from_user(recipe, keys), minutes, tensorboard
        sources = source if isinstance(source, list) else [] if source is None else [source]
        if network is not None:
            require("torch", "--network")
            from acclimate.modalities.user_network import read_network

            with with_gradients():
                theirs = read_network(network, **for_network)
            dataset = theirs.read(sources, target, reading, groups)
            job = Job(dataset, *settings, start=theirs.model, network=theirs, began=began)
            return _run(job, out, devices)
        inputs = sources, target, labelled_target
        dataset = read_dataset(
            *inputs, reading, user_predictions=baseline_predictions, groups=groups
        )
        if estimator is not None:
            dataset, estimator = with_estimator(dataset, estimator)
        job = Job(dataset, *settings, estimator=estimator, began=began)
        return _run(job.with_backbone_run(), out, devices)


def _check_network_options(has_network: bool, its_own: Mapping[str, Any], **others: Any) -> None:
    """Refuse the options that are only for a network, or else those that do not go with one."""
    for name, value in (others if has_network else its_own).items():
        if value is not None:
            problem = "cannot be used with" if has_network else "describes a"
            raise AcclimateError(f"--{name.replace('_', '-')} {problem} --network.")


@with_reading_keywords
def transfer(
    run: PathLike,
    labelled: Input,
    out: PathLike | None = None,
    *,
    fine_tune: bool = False,
    shrink: int | None = None,
    recipe: RecipeLike | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **reading_options: Unpack[ReadingOptions],
) -> Predictor:
    """Fit a new task on the encoder of `run`: its last layer, or with `fine_tune` all of it."""
    from acclimate.pipeline.job import Job, for_new_task
    from acclimate.training.recipe import from_user

    if recipe and fine_tune:
        raise AcclimateError("Give --recipe or --fine-tune, not both.")
    recipe = recipe or ("transfer-full" if fine_tune else "transfer")
    with silenced(quiet):
        model = load_model(Run(Path(run)).model_folder("delivered"))
        reading = Reading.of_options(**reading_options)
        dataset = read_dataset(labelled, None, reading=reading, like=model.layout.kind)
        keys, start = recipe_overrides(overrides, seed=seed), for_new_task(model, dataset, shrink)
        return _run(Job(dataset, *from_user(recipe, keys), minutes, start=start), out)


@with_reading_keywords
def check(
    source: Input,
    target: Input,
    *,
    groups: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    minutes: float | None = None,
    **reading_options: Unpack[ReadingOptions],
) -> dict[str, Any]:
    """Class counts, unreadable files, duplicates, how far the domains differ, and auto's plan."""
    from acclimate.pipeline.check import check_dataset

    reading = Reading.of_options(**reading_options)
    return check_dataset(read_dataset(source, target, reading=reading, groups=groups), minutes)


def audit(
    run: PathLike,
    *,
    size: int | None = None,
    labels: PathLike | pd.DataFrame | None = None,
    teach: bool = False,
    format: str = "csv",
) -> dict[str, Any]:
    """Draw `size` target items to label (50 at first), or store and score filled-in `labels`.

    The sample may be scored and extended as often as you like, and the run's `assumptions` say
    what its intervals rest on. "gain" is in the run's metric. `teach` puts further items on a
    second label file. With `format="label-studio"`, that tool's tasks and config are written too.
    """
    from acclimate.labels.audit import draw_sample, score_labels

    if (given := _label_file(labels)) is None:
        return draw_sample(Run(Path(run)), size, teach, format)
    if size is not None:
        raise AcclimateError("Give --size to draw a sample, or --labels to score one, not both.")
    return score_labels(Run(Path(run)), given)


def _label_file(labels: PathLike | pd.DataFrame | None) -> Path | pd.DataFrame | None:
    return labels if labels is None or isinstance(labels, pd.DataFrame) else Path(labels)


def update(
    run: PathLike,
    out: PathLike | None = None,
    *,
    labels: PathLike | pd.DataFrame | None = None,
    target: Input | None = None,
    source: Input | None = None,
    baseline_predictions: PathLike | pd.DataFrame | ArrayLike | None = None,
    quiet: bool = False,
) -> Predictor:
    """Make a new run from `run`, the labels it has stored, and whatever else is given.

    `labels` has the columns id and label, for items of the old run's target. `target` is new
    unlabelled data, and `source` replaces the sample of the source that the run stored.
    `baseline_predictions` are your own model's for `target`.
    """
    from acclimate.pipeline.update import update_run

    given = _label_file(labels), target, source, baseline_predictions
    with silenced(quiet):
        return _saved(out, lambda new: update_run(Run(Path(run)), new, *given))


def monitor(
    run: PathLike,
    batch: Input,
    *,
    name: str | None = None,
    labels: PathLike | pd.DataFrame | None = None,
    tolerance: float = 0.05,
    baseline_predictions: PathLike | pd.DataFrame | ArrayLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Check a batch for shift and harm, and add it to the run's history.

    The result's "status" is "ok", "audit" or "update". Its "sheet" lists items to label, and
    with those `labels`, or the batch's own, its "harm" says whether the accuracy fell by more
    than `tolerance`: "confirmed", "ruled_out" or "unknown". With your own model's
    `baseline_predictions` for the batch, "own_model" compares the two.
    """
    from acclimate.monitoring.monitor import monitor_batch

    given = _label_file(labels)
    with silenced(quiet):
        return monitor_batch(Run(Path(run)), batch, name, given, tolerance, baseline_predictions)


def recipes() -> dict[str, dict[str, Any]]:
    """Return every named recipe but auto as a dict, which you can change and pass as `recipe`."""
    from acclimate.training.recipe import read_draft, recipe_names

    return {name: read_draft(name) for name in recipe_names() if name != "auto"}


@with_reading_keywords
def compare(
    source: Input,
    target: Input,
    test: Input,
    out: PathLike,
    *,
    recipes: str | Sequence[RecipeLike] | Mapping[str, RecipeLike] | None = None,
    seeds: int = 3,
    ablation: bool = False,
    probes: bool = False,
    label_fraction: float = 1,
    learning_rates: Sequence[float] = (),
    weight_decays: Sequence[float] = (),
    recipe: RecipeLike = "stoc",
    views: str = "tuned",
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **reading_options: Unpack[ReadingOptions],
) -> pd.DataFrame:
    """Train recipes on the same data, seeds and steps, and return their accuracy on `test`.

    `recipes` is a list, or a mapping from the names to show. Without it, ERM, ST, CL and STOC are
    cut from `recipe`. Each row is a finished run in `out`, under runs/RECIPE/seed-N.
    """
    from acclimate.pipeline.job import Job
    from acclimate.research.compare import Comparison, run_comparison, view_keys
    from acclimate.research.contenders import by_name
    from acclimate.research.experiment import split_labelled
    from acclimate.training.launch import joined
    from acclimate.training.recipe import from_user

    if recipes and recipe != "stoc":
        raise AcclimateError(
            "Give --recipes, or a --recipe to cut the paper's four from, not both."
        )
    with silenced(quiet), joined(), with_gradients():
        named = by_name(recipes or ())
        reading = Reading.of_options(**reading_options)
        opened, reading = settle_meaning_of_rows(source, reading)
        labelled = read(opened, labelled=True, reading=reading, is_source=True)
        scored = read(test, labelled=True, reading=reading, like=labelled.kind)
        kept = split_labelled(labelled, label_fraction, "labels")[0]
        keys = {**view_keys(views, labelled.kind), **(overrides or {})}
        job = Job(read_dataset(kept, target, reading=reading), *from_user(recipe, keys))
        grid = list(learning_rates), list(weight_decays)
        study = Comparison(job, scored, seeds, ablation, probes, *grid, recipes=named)
        return run_comparison(study, Path(out))
