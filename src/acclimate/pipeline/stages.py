"""Passing a model through a recipe's stages."""

import copy
import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from acclimate.data.domains import FROM_TARGET, Domains, Labelled, stratified_sample
from acclimate.engine import inference
from acclimate.engine.collapse import Record
from acclimate.engine.hardware import wait_for
from acclimate.engine.loop import CHECKPOINT_REMEDY, train
from acclimate.engine.trainer import Trainer
from acclimate.models.model import Model
from acclimate.recipe.schema import Recipe
from acclimate.runtime import distributed
from acclimate.runtime.progress import duration, say
from acclimate.stages.base import Stage, Training
from acclimate.stages.solved.logistic import LogisticConfig, best_regularisation, fit_logistic
from acclimate.stages.solved.propagate import PropagateConfig, propagate
from acclimate.stages.solved.pseudo_label import PseudoLabelConfig, assign
from acclimate.storage.tensor_files import digest, load_tensors, save_tensors

SOLVER_SOURCE_SAMPLE = 20_000


@dataclass(frozen=True)
class PseudoLabels:
    positions: np.ndarray
    """In `Domains.target`."""
    labels: np.ndarray
    confidence: np.ndarray


@dataclass
class State:
    model: Model
    domains: Domains
    records: list[Record] = field(default_factory=list)
    untaught: Model | None = None
    """The model as it was before it first saw a label: what a fresh student starts from."""
    pseudo_labels: PseudoLabels | None = None
    agreement: float | None = None


def source_sample(source: Labelled, most: int, seed: int) -> Labelled:
    chosen = stratified_sample(source.labels, min(1, most / len(source)), seed, "sample", least=5)
    return source.select(chosen | (source.origins == FROM_TARGET))


@dataclass(frozen=True)
class Runner:
    """Trained stages are filed under all that led to them, so runs can share a `store`."""

    recipe: Recipe
    store: Path | None = None
    on_records: Callable[[list[Record]], None] = lambda _: None

    def run(self, model: Model, stages: tuple[Stage, ...], domains: Domains) -> State:
        state = State(copy.deepcopy(model), domains)
        needs_student = any(isinstance(stage, PseudoLabelConfig) for stage in stages)
        # A teacher that labels nothing and is then replaced need not be trained.
        idle = [
            place
            for place, stage in enumerate(stages)
            if isinstance(stage, PseudoLabelConfig)
            and stage.percent == 0
            and stage.student == "fresh"
        ]
        for place, stage in enumerate(stages):
            if idle and place < idle[0] and stage.fits_classes:
                continue
            if needs_student and stage.fits_classes and state.untaught is None:
                state.untaught = copy.deepcopy(state.model)
            if isinstance(stage, Training):
                self._train(state, stage, place)
            elif isinstance(stage, PseudoLabelConfig):
                self._pseudo_label(state, stage)
            else:
                self._solve(state, stage)
        return state

    def trainer(self, model: Model, stage: Training, domains: Domains, place: int) -> Trainer:
        recipe = self.recipe
        return Trainer(model, stage, domains, recipe.views, (recipe.seed, place), recipe.compile)

    def time_step(self, model: Model, stage: Training, domains: Domains, seconds: float) -> float:
        """The time one step takes, from about `seconds` of real ones on a copy of the model."""
        trial = self.trainer(
            copy.deepcopy(model), stage.model_copy(update={"steps": 10**6}), domains, 0
        )
        timings: list[float] = []
        while distributed.on_writer(lambda: len(timings) < 3 or sum(timings[1:]) < seconds):
            began = time.perf_counter()
            trial.learn(trial.batch(len(timings)), len(timings))
            wait_for(model.device)
            timings.append(time.perf_counter() - began)
        return distributed.on_writer(lambda: float(np.mean(timings[1 + len(timings) // 5 :])))

    def _key(self, state: State, stage: Training, place: int) -> str:
        domains = state.domains
        settings = [
            stage.model_dump(exclude={"name"}),
            self.recipe.views.model_dump(),
            self.recipe.seed,
            place,
        ]
        hashed = hashlib.sha256(digest(state.model.state_dict(), json.dumps(settings)).encode())
        for array in (domains.source.pool.keys, domains.source.labels, domains.target.keys):
            hashed.update(array.tobytes())
        if getattr(stage, "balance", 0):
            hashed.update(domains.expected_shares.tobytes())
        return f"{stage.method}-{hashed.hexdigest()[:16]}"

    def _train(self, state: State, stage: Training, place: int) -> None:
        def labelled(history: list[Record]) -> list[Record]:
            return [{"stage": stage.name, "method": stage.method} | record for record in history]

        result = (
            self.store / f"{self._key(state, stage, place)}.safetensors" if self.store else None
        )
        if result and distributed.on_writer(result.exists):
            weights, notes = load_tensors(result, CHECKPOINT_REMEDY)
            state.model.load_state_dict(weights)
            state.model.encoder_is_pretrained &= stage.freeze_encoder
            history = notes["history"]
            say(f"{stage.name} ({stage.method}): already trained.")
        else:
            began, checkpoint = time.monotonic(), result and result.with_suffix(".resume")
            history = train(
                self.trainer(state.model, stage, state.domains, place),
                f"{stage.name} ({stage.method})",
                checkpoint,
                lambda history: self.on_records(state.records + labelled(history)),
            )
            if result and checkpoint and distributed.is_writer():
                save_tensors(result, state.model.state_dict(), {"history": history})
                checkpoint.unlink(missing_ok=True)
            spent = duration(time.monotonic() - began)
            say(f"{stage.name} ({stage.method}): {history[-1]['step']:,} steps, done in {spent}.")
        state.records += labelled(history)

    def _solve(self, state: State, stage: Stage) -> None:
        model, domains, seed = state.model, state.domains, self.recipe.seed
        source = source_sample(domains.source, SOLVER_SOURCE_SAMPLE, seed)
        features = inference.embed(model, source.pool, "Embedding the source")
        if isinstance(stage, LogisticConfig):
            problem, strength = (features, source.labels, len(model.classes)), stage.regularisation
            if strength == "search":
                strength = best_regularisation(*problem)
            model.head = fit_logistic(*problem, strength)
        else:
            assert isinstance(stage, PropagateConfig)
            sample = domains.target.select(np.arange(min(stage.sample, len(domains.target))))
            target = inference.embed(model, sample, "Embedding the target")
            result = propagate(
                features, source.labels, source.origins, target, domains.target_shares, stage, seed
            )
            model.head, state.agreement = result.head, result.agreement
            state.domains = replace(domains, estimated_shares=result.shares)
        model.head.to(model.device)

    def _pseudo_label(self, state: State, stage: PseudoLabelConfig) -> None:
        domains = state.domains
        count = stage.count(len(domains.source) + len(domains.validation), len(domains.target))
        if count:
            probabilities = inference.probabilities(
                state.model, domains.target, "Labelling the pool"
            )
            shares = (
                domains.source_shares if domains.target_shares is None else domains.target_shares
            )
            positions, labels = assign(probabilities, shares, count)
            state.pseudo_labels = PseudoLabels(positions, labels, probabilities[positions, labels])
            added = Labelled(domains.target.select(positions), labels, np.zeros(count, np.int64))
            state.domains = replace(domains, source=Labelled.join([domains.source, added]))
            say(f"{stage.name}: added {count:,} model-labelled items.")
        if stage.student == "fresh" and state.untaught:
            state.model = copy.deepcopy(state.untaught)
