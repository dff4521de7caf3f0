"""One run from inputs to results: start it, resume it, or find it already finished."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate import compute as distributed
from acclimate.compute import explaining_memory, release_memory
from acclimate.console import duration, say, warn
from acclimate.data.dataset import Dataset, Loaded
from acclimate.data.domains import Domains
from acclimate.data.options import column_key
from acclimate.errors import AcclimateError
from acclimate.files import digest, section, write_text
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK, InputFormat
from acclimate.models.learners.base import FeatureSet
from acclimate.models.model import Identity, Model
from acclimate.models.tasks.base import Task
from acclimate.models.user_estimator.estimator import OwnEstimator
from acclimate.pipeline.check import group_notices, warn_of_duplicates
from acclimate.pipeline.fit import Runner, class_vectors, fit
from acclimate.pipeline.plan import Plan, make_plan
from acclimate.pipeline.results import write_results
from acclimate.selection.encoders import SAMPLE, best_encoder, listed_backbones
from acclimate.store.feed import Feed
from acclimate.store.run import Record, Run
from acclimate.training.recipe import Recipe, build_recipe, read_draft
from acclimate.training.stage import State

MEMORY_REMEDY = (
    "Lower --image-size, or the batch with --set batch_size=N, and use a new --out folder."
)
TIMING_SHARE_OF_BUDGET = 0.01
IMPORT_SECONDS = 5
"""The user's clock starts before torch is imported, and ours only after."""


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    recipe: str = "auto"
    overrides: Mapping[str, Any] = field(default_factory=dict)
    minutes: float | None = None
    tensorboard: bool = False
    store: Path | None = None
    """Where trained stages are kept, if they are to be shared with other runs."""
    start: Model | None = None
    """A model to go on from, in place of the recipe's backbone."""
    own: OwnEstimator | None = None
    """The user's model. The dataset's sources then carry its scores."""
    began: float = field(default_factory=time.monotonic)

    def plan(self) -> Plan:
        overrides, reasons = self.overrides, list[str]()
        if names := listed_backbones(overrides.get("backbone")):
            name, reasons = _chosen_backbone(self, names)
            overrides = {**overrides, "backbone": name}
        plan = make_plan(self.recipe, overrides, self.dataset, None, self.minutes, self.start)
        return replace(plan, reasons=(*reasons, *plan.reasons))

    def settings(self) -> dict[str, Any]:
        # A recipe file counts by its content; a named recipe may change between releases.
        recipe = read_draft(self.recipe) if os.path.isfile(self.recipe) else self.recipe
        start = None
        if self.start:
            start = digest(
                section(self.start.encoder.weights(), "encoder."), repr(self.start.layout)
            )
        return {
            "recipe": recipe,
            "options": dict(self.overrides),
            "minutes": self.minutes,
            "encoder": start,
            "reading": self.dataset.reading.stated(),
        } | ({"estimator": self.own.identity} if self.own else {})


def _starting_network(recipe: Recipe, layout: InputFormat, domains: Domains, task: Task) -> Model:
    from acclimate.models.networks import embedder as runtime_choice
    from acclimate.models.networks import hardware
    from acclimate.models.networks.backbones import Backbone, new_network
    from acclimate.models.networks.embedder import as_model

    modality = modality_of(layout.kind)
    architecture, weights = modality.architecture(recipe), recipe.pretrained and recipe.backbone

    def backbone() -> Backbone:
        if weights:
            is_pinned = recipe.revision and not os.path.isdir(weights)
            name = f"{weights}@{recipe.revision}" if is_pinned else weights
            loaded = modality.load_encoder(name, architecture, layout)
            noted = loaded.architecture.model_copy(update={"revision": loaded.revision})
            return replace(loaded, architecture=noted)
        return Backbone(architecture, modality.build_encoder(architecture, layout))

    network = new_network(backbone, bool(weights), layout, domains, recipe.seed)
    hardware.place(network, hardware.pick_device())
    network.item_cost = partial(modality.cost, network.architecture, layout)
    if not recipe.trains:
        count = len(domains.source) + len(domains.target)
        network.runtime = runtime_choice.for_new_run(network, domains.source.pool, count)
    return as_model(network, task)


def _only_in_target(dataset: Dataset) -> list[str]:
    source, target = dataset.sources[0].content, dataset.target and dataset.target.content
    if not (isinstance(source, pd.DataFrame) and isinstance(target, pd.DataFrame)):
        return []
    known = set(map(column_key, source.columns))
    return [name for name in target.columns if column_key(name) not in known]


def load_for(job: Job, recipe: Recipe) -> tuple[Loaded, Model]:
    modality = modality_of(job.dataset.kind)
    layout = job.start.layout if job.start else modality.layout(recipe, job.dataset)
    feed = Feed.of(job.dataset, layout)
    layout = layout.without_columns(feed.left_out) if feed.left_out else layout
    data = job.dataset.load(
        lambda items: modality.prepare(items, layout),
        recipe.validation or 0,
        recipe.seed,
        recipe.source_limit,
        recipe.target_shares,
        columns.categories if (columns := layout.native_columns) else None,
    )
    release_memory()
    data, task = replace(data, feed=feed), job.dataset.task
    if extra := _only_in_target(job.dataset):  # Loading has warned of them, and once is enough.
        layout = layout.without_columns(extra)
    if job.start:
        return data, job.start
    if modality.architecture(recipe) == NO_NETWORK:
        model = Model.unfitted(Identity(layout), task)
    else:
        model = _starting_network(recipe, layout, data.domains, task)
    model.encoder.class_vectors = class_vectors(model, recipe)
    return data, model


def _chosen_backbone(job: Job, names: list[str]) -> tuple[str, list[str]]:
    """Each is tried at the size that it would be used at, and with what it knows of the classes."""
    if len(names) == 1:
        return names[0], []
    if job.overrides.get("pretrained") is False:
        raise AcclimateError("Only pretrained backbones can be compared. From scratch, name one.")
    keys = {k: v for k, v in job.overrides.items() if k in (*Choices.model_fields, "seed")}
    dataset, target = job.dataset, job.dataset.target
    # All are planned first, so that a misspelt name is found before anything is embedded.
    plans = {
        name: make_plan("reference", keys | {"backbone": name}, dataset, minutes=job.minutes)
        for name in names
    }
    sample = target and target.select(np.argsort(target.keys, kind="stable")[:SAMPLE])
    trial = Job(replace(dataset, target=sample, own=None))

    def sample_by(name: str) -> FeatureSet:
        say(f"Trying {name} on a sample.")
        recipe = plans[name].recipe.model_copy(update={"source_limit": SAMPLE})
        data, model = load_for(trial, recipe)
        return State(model, data.domains).features(recipe.seed)

    name, reason = best_encoder(names, sample_by)
    return name, [reason]


def plan_only(job: Job) -> Recipe:
    """The resolved recipe at the hardware's typical speed, without loading the data."""
    return job.plan().with_lengths(fill=bool(job.minutes)).recipe


def resolve(job: Job) -> tuple[Recipe, list[str], Loaded, Model]:
    """Plan a new run and load its data. Nothing is written, so a mistake leaves no trace."""
    plan = job.plan()
    typical = plan.with_lengths()
    data, model = load_for(job, plan.recipe)
    if job.minutes and plan.needs_lengths:
        state, context = State(model, data.domains), Runner(plan.recipe).context()
        seconds = min(5, max(0.3, TIMING_SHARE_OF_BUDGET * plan.budget.seconds))
        plan = plan.with_lengths(
            lambda stage: stage.time_step(state, context, seconds),
            lambda: distributed.on_writer(lambda: time.monotonic() - job.began + IMPORT_SECONDS),
            fill=True,
        )
    else:
        plan = typical
    if job.minutes and plan.seconds > 1.2 * plan.budget.seconds:
        warn(
            f"This needs about {duration(plan.seconds)}, more than --minutes {job.minutes:g} "
            "allows."
        )
    recipe = plan.recipe.model_copy(update={"revision": model.encoder.architecture.revision})
    return recipe, plan.describe(), data, model


@contextmanager
def claimed(run: Run, settings: dict[str, Any], fingerprints: dict[str, str]) -> Iterator[bool]:
    """Lock the folder for this work, and yield whether the work was started there before."""
    with ExitStack() as stack:

        def claim() -> bool:
            # Ask first, so that no lock file lands among others' files.
            run.holds(settings, fingerprints)
            stack.enter_context(run.locked())
            return run.holds(settings, fingerprints)

        yield distributed.on_writer(claim)


def run_job(job: Job, run: Run) -> None:
    saved = run.record().get("data") if (run / "run.json").exists() else None
    settings, fingerprints = job.settings(), job.dataset.fingerprints(saved)
    with claimed(run, settings, fingerprints) as started, explaining_memory(MEMORY_REMEDY):
        if distributed.on_writer(lambda: run.finished):
            say(f"{run.folder} already holds this run, finished. Nothing was changed.")
            return
        if started:
            say(f"Resuming the run in {run.folder}.")
            recipe = build_recipe(run.record()["recipe"])
            data, model = load_for(job, recipe)
        else:
            recipe, plan, data, model = resolve(job)
            say("\n".join(plan))
            notes = {
                "recipe": recipe.draft(),
                "plan": plan,
                "target": job.dataset.target_location(),
                "kind": job.dataset.kind,
                "label_column": job.dataset.reading.label_column,
                "names_classes": job.dataset.reading.names_classes,
            }
            distributed.on_writer(lambda: run.begin(settings, fingerprints, **notes))
        distributed.on_writer(lambda: write_text(run / "recipe.toml", recipe.to_toml()))
        feed, board = data.feed, None
        assert feed
        feed.warn()
        warn_of_duplicates(data)
        data = replace(data, notices=(*data.notices, *group_notices(job.dataset)))
        if job.tensorboard and distributed.is_writer():
            from acclimate.training.loop import TensorBoard

            board = TensorBoard(run / "tensorboard")

        def log(records: list[Record]) -> None:
            run.write_metrics(records)
            if board:
                board.add(records)

        store = job.store or run / "checkpoints"
        outcome = fit(recipe, model, data.domains, store, log, job.own, faults=feed.faults)
        release_memory()
        if board:
            board.add(outcome.records)
            board.close()
        write_results(run, outcome, data, feed, time.monotonic() - job.began)
        distributed.on_writer(lambda: None)  # No rank returns before the run is whole.
