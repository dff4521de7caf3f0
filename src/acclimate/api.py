"""The commands, as functions. Each imports its own machinery, so that `load` starts quickly."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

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
opens_runs = ContextVar("opens_runs", default=True)
"""Whether a function that writes a run then loads its model, and returns that rather than None.

Only the command turns it off, since it has no use for the model and loading one can take seconds.
"""


def load(run: PathLike, model: Which = "delivered") -> Predictor:
    """Load a model from the folder of a finished run.

    By default this is the delivered model, which is the one that the run chose. `model` may also be
    "adapted", or "baseline" for the model that the adapted one was compared with.
    """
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
    if not opens_runs.get():
        return cast(Predictor, None)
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
    """Train a model for the unlabelled `target` from the labelled `source`, and return it.

    Each input is a path, an array, a DataFrame, or a pair (inputs, labels). `source` may also be a
    list of inputs, which are pooled. The run is saved in the folder `out`. Without `out`, it is
    saved in a temporary folder, which is deleted when the returned object is.

    `recipe` says how to train. It is the name of a recipe, a TOML file, a dict with the keys of
    such a file, or a `Method` of your own. `overrides` changes keys of the recipe, as `--set` does.
    If `backbone` names several encoders, as "A,B,C", each is tried on a sample and the best is
    used.

    `groups` gives the site or subject of each source item. It may also be a pair: the source's
    groups, and the target's. `class_descriptions` describes each class of images or texts in words.
    It is a mapping, or a table with the columns label and description.

    The adapted model is compared with a baseline, and you get the baseline if adapting is not
    expected to help. By default the baseline is a model trained on the source alone. There are
    three ways to make your own model the baseline.

    `estimator` is your scikit-learn model, or a skops or joblib file that holds one.

    `baseline_predictions` are your model's predictions for the target, for a model that acclimate
    cannot run. Give a table with the columns id and label, or an array of labels or probabilities
    in the order of the target.

    `network` is your PyTorch classifier of images or texts. It is itself adapted, so `source` may
    be None. `classes` names its outputs, in order. `transform` is the preprocessing or tokenizer
    that you evaluate it with. For images, you can give `image_size` and `normalise` instead. A timm
    or transformers folder already contains all of these settings.
    """
    from acclimate.pipeline.baselines import with_estimator
    from acclimate.pipeline.job import Job
    from acclimate.training.recipe import from_user

    _check_network_options(
        network is not None,
        {"classes": classes, "normalise": normalise, "transform": transform},
        estimator=estimator,
        baseline_predictions=baseline_predictions,
        labelled_target=labelled_target,
        from_scratch=from_scratch or None,
        unknown=unknown or None,
    )
    shares = target_shares and {str(name): share for name, share in target_shares.items()}
    # With a network, the backbone and the image size describe it, and are not keys of the recipe.
    keys = recipe_overrides(
        overrides,
        backbone if network is None else None,
        from_scratch,
        image_size=image_size if network is None else None,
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

            name = None if backbone is None else os.fspath(backbone)
            with with_gradients():
                theirs = read_network(network, name, classes, image_size, normalise, transform)
            dataset = theirs.read(sources, target, reading, groups)
            job = Job(dataset, *settings, start=theirs.model, network=theirs, began=began)
            return _run(job, out, devices)
        inputs = sources, target, labelled_target, reading
        dataset = read_dataset(*inputs, user_predictions=baseline_predictions, groups=groups)
        if estimator is not None:
            dataset, estimator = with_estimator(dataset, estimator)
        job = Job(dataset, *settings, estimator=estimator, began=began)
        return _run(job.with_backbone_run(), out, devices)


def _check_network_options(has_network: bool, its_own: Mapping[str, Any], **others: Any) -> None:
    """Refuse the options that are only for a network, or else those that do not go with one."""
    for name, value in (others if has_network else its_own).items():
        if value is not None:
            flag = f"--{name.replace('_', '-')}"
            if has_network:
                raise AcclimateError(f"{flag} cannot be used with --network. Leave one out.")
            raise AcclimateError(f"{flag} describes a --network. Add that, or leave {flag} out.")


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
    """Train a model for a new task, with the encoder of a finished `run`, and return it.

    `labelled` is the new task's data, which may have other classes than the run. By default only a
    new last layer is trained. With `fine_tune`, the whole network is trained.
    """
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
    """Look for problems in the data, without training a model.

    Returns what `acclimate check --json` prints: the class counts, the role of each column,
    unreadable files, duplicates, data faults, how much the source and the target differ, and what
    `adapt` would do by default.
    """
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
    """Pick target items for you to label, or measure the run's models with those labels.

    Without `labels`, it samples `size` items and writes them to a label file in the run. The first
    sample has 50 items by default. `teach` puts further items in a second label file. With
    `format="label-studio"`, it also writes tasks and a config for Label Studio.

    With `labels`, the filled-in file or a DataFrame, it stores them in the run and returns what
    they measure. The key "gain" is how much better the adapted model is than the baseline, in the
    run's metric. You may enlarge the sample and score it again as often as you like. The run's
    `assumptions` say what the intervals assume.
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
    """Make a new run from `run`, using new labels or new data, and return its model.

    It learns from the labels that `run` has stored, and from any in `labels`. That is a file or a
    DataFrame with the columns id and label, for items of the old run's target. You get the updated
    model, unless the labels favour the earlier one. The old run is not changed.

    `target` is new unlabelled data to adapt to. `source` is labelled data, which replaces the
    sample of the source that the run stored. `baseline_predictions` are your own model's
    predictions for `target`.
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
    """Check whether a new batch of data has shifted, and add the result to the run's history.

    In the result, "status" is "ok", "audit" (label some items to see what the shift costs) or
    "update" (the shift probably lowers the accuracy). "sheet" is the path of a label file with
    items to label, if any are needed.

    Give the filled-in file as `labels`. Labels in the batch itself count too. "harm" then says
    whether the accuracy fell by more than `tolerance`, and is "confirmed", "ruled_out" or
    "unknown". A `tolerance` of 0.05 means 5 percentage points, or for regression 5% more error.

    If you give your own model's predictions for the batch as `baseline_predictions`, "own_model"
    compares that model with the run's.
    """
    from acclimate.monitoring.monitor import monitor_batch

    given = _label_file(labels)
    with silenced(quiet):
        return monitor_batch(Run(Path(run)), batch, name, given, tolerance, baseline_predictions)


def recipes() -> dict[str, dict[str, Any]]:
    """Return all named recipes except auto. Each is a dict to edit and pass as `recipe`."""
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
    """Train several recipes with the same data, seeds and steps, and score each on `test`.

    `recipes` is a list of recipes, or a mapping from the name to show to a recipe. By default, the
    four methods of Garg et al. are compared: training on the source alone (ERM), self-training
    (ST), contrastive learning (CL), and contrastive learning followed by self-training (STOC).
    Their settings all come from `recipe`.

    Returns a row for each recipe and seed, with its accuracy. Each is also saved as a finished run
    in `out`, under runs/RECIPE/seed-N.
    """
    from acclimate.pipeline.job import Job
    from acclimate.research.compare import Comparison, run_comparison, view_keys
    from acclimate.research.contenders import by_name
    from acclimate.research.experiment import split_labelled
    from acclimate.training.launch import joined
    from acclimate.training.recipe import from_user

    if recipes and recipe != "stoc":
        raise AcclimateError("Give --recipes or --recipe, not both. --recipes takes a list: A,B,C.")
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
