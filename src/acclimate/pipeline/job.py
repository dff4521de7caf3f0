"""One run of `adapt` or `transfer`: planning it, loading its data, and starting or resuming it."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from acclimate import compute
from acclimate.console import duration, say, warn
from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.domains import Domains
from acclimate.data.labels import class_texts
from acclimate.data.options import column_key
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.files import digest, section, write_text
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of, reader_of
from acclimate.models.formats import NO_NETWORK, InputFormat
from acclimate.models.heads import all_values
from acclimate.models.learners.base import FeatureSet
from acclimate.models.model import Identity, Model
from acclimate.models.user_estimator.estimator import FittedEstimator
from acclimate.models.view_embedding import view_count
from acclimate.pipeline.baselines import SOURCE_ONLY, Baseline, FileOfPredictions, UserEstimator
from acclimate.pipeline.check import with_warnings
from acclimate.pipeline.fit import fit
from acclimate.pipeline.plan import Plan, make_plan
from acclimate.pipeline.results import write_outcome
from acclimate.pipeline.user_network import UserNetworkBaseline, check_on_source
from acclimate.selection.encoders import TRIAL_ITEMS, best_encoder
from acclimate.store.feed import Feed
from acclimate.store.model_files import load_model
from acclimate.store.run import Record, Run
from acclimate.training import outside
from acclimate.training.recipe import Draft, Recipe, Runner, Watch, build_recipe, methods_in
from acclimate.training.stage import State

if TYPE_CHECKING:
    from acclimate.modalities.user_network import UserNetwork

MEMORY_REMEDY = (
    "Lower --image-size, or lower the batch size with --set batch_size=N. Use a new --out folder."
)
TIMING_SHARE_OF_BUDGET = 0.01
IMPORT_SECONDS = 5
"""The user's clock starts before torch is imported, and ours only after."""


@dataclass(frozen=True)
class Job:
    """The inputs, already read, and what the user asked for."""

    dataset: Dataset
    recipe: str | Draft = "auto"
    overrides: Mapping[str, Any] = field(default_factory=dict)
    minutes: float | None = None
    tensorboard: bool = False
    store: Path | None = None
    """Where trained stages are kept, if they are to be shared with other runs."""
    start: Model | None = None
    """A model to continue from, in place of the recipe's backbone."""
    estimator: FittedEstimator | None = None
    """The user's scikit-learn model. The dataset's sources then hold its held-out scores."""
    network: "UserNetwork | None" = None
    """The user's network, which is the baseline. `start` is then it, or an adaptation of it."""
    began: float = field(default_factory=time.monotonic)

    def with_backbone_run(self) -> "Job":
        """Return the job with a finished run's encoder as its `start`, if the backbone names one.

        Call it once the overrides are final. It is not automatic, because in `compare` each recipe
        may replace the backbone that the others share.
        """
        keys = dict(self.overrides)
        named = keys.get("backbone", isinstance(self.recipe, dict) and self.recipe.get("backbone"))
        if not (isinstance(named, str) and os.path.isfile(Path(named, "run.json"))):
            return self
        if keys.get("pretrained") is False:
            raise AcclimateError("--backbone names a trained run, so leave out --from-scratch.")
        model = load_model(Run(Path(named)).model_folder("delivered"))
        if model.layout.kind != self.dataset.kind:
            theirs, ours = (reader_of(one.kind).called for one in (model.layout, self.dataset))
            raise AcclimateError(f"The run in {named} takes {theirs}, and the inputs hold {ours}.")
        keys["backbone"] = model.encoder.architecture.name
        return replace(self, overrides=keys, start=for_new_task(model, self.dataset, None))

    def outside_code(self) -> dict[str, str]:
        """Import the outside methods that the user named, and return a hash of each one's code."""
        names = filter(outside.is_outside, methods_in(self.recipe, self.overrides))
        return {name: outside.admit_again(name).digest for name in names}

    def plan(self) -> Plan:
        """Return the job's plan, in which the lengths of trained stages are not yet set."""
        overrides, reasons = dict(self.overrides), list[str]()
        # A folder's name may hold commas of its own.
        if isinstance(listed := overrides.get("backbone"), str) and not os.path.isdir(listed):
            overrides["backbone"], reasons = _chosen_backbone(self, listed)
        start = self.start, bool(self.network)
        plan = make_plan(self.recipe, overrides, self.dataset, None, self.minutes, *start)
        return replace(plan, reasons=(*reasons, *plan.reasons))

    def settings(self) -> dict[str, Any]:
        """Return the settings that a run's folder must match for this job to resume it."""
        encoder = None
        if start := self.start:
            encoder = digest(section(start.encoder.weights(), "encoder."), repr(start.layout))
        theirs: dict[str, Any] = {"estimator": self.estimator.identity} if self.estimator else {}
        if code := self.outside_code():
            theirs["the method's code"] = code
        if network := self.network and self.network.model:
            scaling = {name: network.encoder.weights()[name] for name in ("mean", "deviation")}
            theirs["network"] = digest(
                all_values(network.head, "") | scaling, repr(network.classes)
            )
        # A recipe file counts by its content; a named recipe may change between releases.
        return {
            "recipe": self.recipe,
            "options": dict(self.overrides),
            "minutes": self.minutes,
            "encoder": encoder,
            "reading": self.dataset.reading.stated(),
        } | theirs

    def baseline(self, data: Loaded) -> Baseline:
        """Return the model to beat: the user's, if they gave one."""
        if self.network:
            return UserNetworkBaseline(self.network.model, self.dataset)
        if self.estimator:
            return UserEstimator(self.estimator, data.feed.faults if data.feed else ())
        if data.user_predictions and data.target:
            return FileOfPredictions()
        return SOURCE_ONLY


def run_job(job: Job, run: Run, watch: Watch = lambda _: {}) -> None:
    """Take a job through the whole pipeline. A run that was started before is resumed."""
    if job.tensorboard:
        require("tensorboard", "--tensorboard")
    saved = run.record().get("data") if (run / "run.json").exists() else None
    settings, fingerprints = job.settings(), job.dataset.fingerprints(saved)
    with claimed(run, settings, fingerprints) as started, compute.explaining_memory(MEMORY_REMEDY):
        if is_finished(run):
            return

        # Read the items into rows, and build the encoder that turns those into features.
        if started:
            say(f"Resuming the run in {run.folder}.")
            recipe = build_recipe(run.record()["recipe"])
            data, model = load_job_data(job, recipe)
        else:
            recipe, plan, data, model = resolve(job)
            say("\n".join(plan))
            notes = {"recipe": recipe.draft(), "plan": plan} | _how_to_read_again(job.dataset)
            compute.on_writer(lambda: run.begin(settings, fingerprints, **notes))
        compute.on_writer(lambda: write_text(run / "recipe.toml", recipe.to_toml()))
        compute.on_writer(lambda: run.keep_network_files(job.network.files if job.network else {}))
        data, baseline = with_warnings(data, job.dataset), job.baseline(data)

        # Fit the baseline, try the candidates, gather the evidence and deliver.
        with _metrics_log(run, job.tensorboard) as log:
            store = job.store or run / "checkpoints"
            outcome = fit(recipe, model, data.domains, store, log, baseline, watch=watch)
            if compute.is_writer():
                log(outcome.records)

        # Write the run. No rank returns before it is whole.
        compute.release_memory()
        write_outcome(run, outcome, baseline, data, time.monotonic() - job.began)
        compute.on_writer(run.drop_checkpoints)


def _how_to_read_again(dataset: Dataset) -> dict[str, Any]:
    """Return what run.json must record for later commands to read inputs in the same way."""
    found = {"target": dataset.target_location(), "kind": dataset.kind}
    return found | dataset.reading.model_dump(include={"label_column", "names_classes"})


@contextmanager
def _metrics_log(run: Run, tensorboard: bool) -> Iterator[Callable[[list[Record]], None]]:
    """Yield a function that stores the training records so far."""
    if not (tensorboard and compute.is_writer()):
        yield run.write_metrics
        return
    from acclimate.training.loop import TensorBoard

    def log(records: list[Record]) -> None:
        run.write_metrics(records)
        board.add(records)

    with closing(TensorBoard(run / "tensorboard")) as board:
        yield log


@contextmanager
def claimed(run: Run, settings: dict[str, Any], fingerprints: dict[str, str]) -> Iterator[bool]:
    """Lock the folder for this work, and yield whether the work was started there before."""
    with ExitStack() as stack:

        def claim() -> bool:
            # Ask first, so that no lock file lands among other people's files.
            run.holds(settings, fingerprints)
            stack.enter_context(run.locked())
            return run.holds(settings, fingerprints)

        yield compute.on_writer(claim)


def is_finished(run: Run) -> bool:
    """Return whether a claimed run has nothing left to do, and tell the user if so."""
    if finished := compute.on_writer(lambda: run.finished):
        say(f"{run.folder} already holds this run, and it is finished. Nothing was changed.")
    return finished


# Planning.


def plan_only(job: Job) -> Recipe:
    """Return the resolved recipe at the hardware's typical speed, without loading the data."""
    return job.plan().with_lengths(fill=bool(job.minutes)).recipe


def resolve(job: Job) -> tuple[Recipe, list[str], Loaded, Model]:
    """Plan a new run and load its data. Nothing is written, so a mistake leaves no trace."""
    unsized = job.plan()
    plan = unsized.with_lengths()
    data, model = load_job_data(job, unsized.recipe)
    if job.network:
        check_on_source(job.network.model, data.domains)
        # No step can be timed, since the pseudo-labels that it trains on do not exist yet.
        plan = unsized.with_lengths(fill=bool(job.minutes))
    elif job.minutes and unsized.needs_lengths:
        state, runner = State(model, data.domains), Runner(unsized.recipe)
        seconds = min(5, max(0.3, TIMING_SHARE_OF_BUDGET * plan.budget.seconds))
        plan = unsized.with_lengths(
            lambda stage: stage.time_step(state, runner, seconds),
            lambda: compute.on_writer(lambda: time.monotonic() - job.began + IMPORT_SECONDS),
            fill=True,
        )
    if job.minutes and plan.seconds > 1.2 * plan.budget.seconds:
        needed = duration(plan.seconds)
        warn(f"This run needs about {needed}, which is more than --minutes {job.minutes:g} allows.")
    recipe = plan.recipe.model_copy(update={"revision": model.encoder.architecture.revision})
    return recipe, plan.describe(), data, model


def _chosen_backbone(job: Job, listed: str) -> tuple[str, list[str]]:
    """Return the one of "A,B,C" that suits a sample best, and the reason if there was a choice.

    Each is tried at the input size that it would use, and with the classes' names if it reads text.
    """
    names = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    if len(names) < 2:
        return names[0] if names else listed, []
    if job.overrides.get("pretrained") is False:
        raise AcclimateError("Only pretrained backbones can be compared. Give only one --backbone.")
    keys = {k: v for k, v in job.overrides.items() if k in (*Choices.model_fields, "seed")}
    dataset, target = job.dataset, job.dataset.target
    # All are planned first, so that a misspelt name is found before anything is embedded.
    plans = {
        name: make_plan("reference", keys | {"backbone": name}, dataset, minutes=job.minutes)
        for name in names
    }
    sample = target and target.select(np.argsort(target.keys, kind="stable")[:TRIAL_ITEMS])
    trial = Job(replace(dataset, target=sample, user_predictions=None))

    def sample_by(name: str) -> FeatureSet:
        say(f"Trying {name} on a sample.")
        recipe = plans[name].recipe.model_copy(update={"source_limit": TRIAL_ITEMS})
        data, model = load_job_data(trial, recipe)
        return State(model, data.domains).features(recipe.seed)

    name, reason = best_encoder(names, sample_by)
    return name, [reason]


# Loading the data, and the encoder that gives its features.


def load_job_data(job: Job, recipe: Recipe, may_convert: bool = True) -> tuple[Loaded, Model]:
    """Return the job's data in the form that the recipe's model takes, and that model, unfitted.

    `may_convert` allows the encoder to be converted for a faster runtime.
    """
    dataset, modality = job.dataset, modality_of(job.dataset.kind)
    layout = job.start.layout if job.start else modality.planner.layout(recipe, dataset)
    feed = Feed.of(dataset, layout)
    layout = layout.without_columns(feed.left_out) if feed.left_out else layout
    blocks = layout.native_columns.categories if layout.native_columns else None
    sampling = recipe.validation or 0, recipe.seed, recipe.source_limit, recipe.target_shares
    data = dataset.load(lambda items: modality.prepare(items, layout), *sampling, blocks)
    data = replace(data, feed=feed)
    compute.release_memory()
    if job.start:
        return data, job.start
    source, target = dataset.first.content, dataset.target and dataset.target.content
    if isinstance(source, pd.DataFrame) and isinstance(target, pd.DataFrame):
        # Loading has warned of columns that only the target has, and once is enough.
        known = set(map(column_key, source.columns))
        if extra := [name for name in target.columns if column_key(name) not in known]:
            layout = layout.without_columns(extra)
    if modality.planner.architecture(recipe) == NO_NETWORK:
        model = Model.unfitted(Identity(layout), dataset.task)
    else:
        model = _starting_network(recipe, layout, data.domains, dataset, may_convert)
    uses_words = recipe.class_names is not False and model.classes
    if uses_words and (obstacle := _add_class_vectors(model, recipe)) and recipe.class_descriptions:
        warn(f"The class descriptions are not used, since {obstacle}.")
    return data, model


def _starting_network(
    recipe: Recipe, layout: InputFormat, domains: Domains, dataset: Dataset, may_convert: bool
) -> Model:
    """Build or load the recipe's backbone, put it on its device, and choose its runtime."""
    from acclimate.models.networks import embedder, hardware
    from acclimate.models.networks.network import Backbone, new_network

    modality, weights = modality_of(layout.kind), recipe.pretrained and recipe.backbone
    architecture, encoders = modality.planner.architecture(recipe), modality.encoders

    def backbone() -> Backbone:
        if not weights:
            return Backbone(architecture, encoders.build(architecture, layout))
        is_pinned = recipe.revision and not os.path.isdir(weights)
        name = f"{weights}@{recipe.revision}" if is_pinned else weights
        loaded = encoders.load(name, architecture, layout)
        noted = loaded.architecture.model_copy(update={"revision": loaded.revision})
        return replace(loaded, architecture=noted)

    network = new_network(backbone, bool(weights), layout, domains, recipe.seed)
    hardware.place(network, hardware.pick_device())
    if may_convert:  # Without a known cost, the network is never converted.
        network.item_cost = partial(encoders.cost, network.architecture, layout)
    if not recipe.trains:
        # Count the views too, or a small run would change its runtime for them and embed all again.
        count = len(domains.source) + len(domains.target) + view_count(layout, dataset.profile)
        pool = domains.source.pool if len(domains.source) else domains.target
        network.runtime = embedder.for_new_run(network, pool, count)
    return embedder.as_model(network, dataset.task)


def for_new_task(model: Model, dataset: Dataset, shrink: int | None) -> Model:
    """Return a finished run's encoder with an untrained head for the dataset's classes."""
    if model.encoder.architecture == NO_NETWORK:
        raise AcclimateError(
            "This run works on the table's own columns, so it has no encoder to transfer. Train "
            "one with --backbone mlp, or use acclimate adapt on the new task."
        )
    if model.encoder.architecture.has_fixed_head:
        raise AcclimateError("This run's network has no last linear layer to replace.")
    from torch import nn

    from acclimate.models.networks.embedder import as_model, as_network
    from acclimate.models.networks.hardware import seeded

    network = as_network(model)
    if shrink is not None:
        network.layout = network.layout.shrunk(shrink)
    with seeded("transfer"):
        network.head = nn.Linear(network.width, dataset.task.outputs)
    return as_model(network, dataset.task)


def _add_class_vectors(model: Model, recipe: Recipe) -> str | None:
    """Embed the classes' names or descriptions for the encoder, or return why that fails.

    Every rank must call it.
    """
    if recipe.trains:
        return "this recipe trains the encoder. To use them, give --recipe frozen"
    if (texts := class_texts(model.classes, recipe.class_descriptions or {})) is None:
        return "some classes have only a code as their name. Describe every class"
    encoder, encoders = model.encoder, modality_of(model.layout.kind).encoders
    if not encoder.is_pretrained or (vectors := encoders.embed_texts(encoder, texts)) is None:
        return "they need a sentence encoder, or an image-text encoder such as SigLIP"
    encoder.class_vectors = dict(zip(model.classes, vectors, strict=True))
    return None
