"""A stage on the training loop: its defaults, its cost, and running it once only."""

import copy
import hashlib
import json
import math
import time
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from acclimate import compute as distributed
from acclimate.compute import ItemCost, Speed
from acclimate.console import duration, say
from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains
from acclimate.models.model import Model
from acclimate.models.networks.embedder import as_model, as_network
from acclimate.models.networks.hardware import wait_for
from acclimate.models.networks.network import Network, digest, load_tensors, save_tensors
from acclimate.settings import filled
from acclimate.store.run import Record
from acclimate.training.loop import CHECKPOINT_REMEDY, Trainer, train
from acclimate.training.method import LoopSettings, Method, PoolName
from acclimate.training.stage import Context, Situation, Stage, State

USEFUL_STEPS = 400
TEACHER_EPOCHS = 200
"""Many, because a student makes its teacher's mistakes too and costs far more."""
ACCELERATOR_EPOCHS = 5
WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 5e-4, "lars": 1e-6}


def pool_size(pool: PoolName, profile: Profile) -> int:
    source, target = profile.source_count, profile.target_count
    return {"source": source, "target": target, "pooled": source + target}[pool]


class Training(LoopSettings, Stage):
    """A method need only write `build`. The rest is stated for plain supervised learning."""

    takes_steps: ClassVar[bool] = True
    usual_batch: ClassVar[int] = 64

    @abstractmethod
    def build(self, model: Network, domains: Domains) -> Method: ...

    @property
    def reads_target(self) -> bool:
        return self.target_norm

    def describe(self) -> str:
        return f"{self.method} for {self.steps:,} steps"

    def with_defaults(self, situation: Situation) -> Self:
        ranks, batch = distributed.world_size(), self.usual_batch
        if situation.device_type == "cuda":
            per_rank = 2 * batch
        else:
            per_rank = max(
                2, math.ceil((batch // 2 if situation.habits.large_items else batch) / ranks)
            )
        stage = filled(self, batch_size=ranks * per_rank)
        rate, decay = stage._usual_rate(situation), WEIGHT_DECAYS[self.optimizer]
        return filled(stage, learning_rate=rate, weight_decay=decay)

    def _usual_rate(self, situation: Situation) -> float:
        gentle = situation.pretrained and not self.freeze_encoder
        if self.optimizer == "lars":
            return 0.6 * self.batch / 256
        if self.optimizer == "sgd":
            return (0.001 if gentle else 0.03) * self.batch / 64
        if self.freeze_encoder:
            return 1e-2
        return situation.habits.tuning_rate if gentle else situation.habits.scratch_rate

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        frozen = self.freeze_encoder and pretrained
        shared = self.model_dump(include={*LoopSettings.model_fields, "view"})
        return shared | {"method": "erm", "target_norm": False, "freeze_encoder": frozen}

    @property
    def is_open(self) -> bool:
        return not (self.steps or self.epochs)

    @property
    def labelled_per_step(self) -> int:
        return self.batch if self.fits_classes else 0

    def epoch_steps(self, profile: Profile) -> float:
        return profile.source_count / self.batch

    def useful_epochs(self, teaches: bool) -> int:
        return TEACHER_EPOCHS if teaches else 40

    def wanted_steps(self, profile: Profile, teaches: bool, accelerated: bool) -> int:
        epoch = self.epoch_steps(profile)
        useful = self.useful_epochs(teaches) * epoch * (ACCELERATOR_EPOCHS if accelerated else 1)
        return self.steps or math.ceil(
            self.epochs * epoch if self.epochs else max(USEFUL_STEPS, useful)
        )

    def with_steps(self, steps: int) -> Self:
        return self.model_copy(update={"steps": steps})

    def passes(self, learning: int) -> float:
        """Forward passes a step is worth for each item of its batch; learning costs `learning`."""
        return learning

    def step_seconds(self, speed: Speed, item: ItemCost) -> float:
        learning = 1 if self.freeze_encoder else 3  # A backward pass counts two.
        return speed.step_seconds(self.batch * self.passes(learning), item)

    def time_step(self, state: State, context: Context, seconds: float) -> float:
        trial = self.with_steps(10**6).trainer(state.model, state.domains, context)
        timings: list[float] = []
        while distributed.on_writer(lambda: len(timings) < 3 or sum(timings[1:]) < seconds):
            began = time.perf_counter()
            trial.learn(trial.batch(len(timings)), len(timings))
            wait_for(trial.device)
            timings.append(time.perf_counter() - began)
        return distributed.on_writer(lambda: float(np.mean(timings[1 + len(timings) // 5 :])))

    def trainer(self, model: Model, domains: Domains, context: Context) -> Trainer:
        """For a copy of `model`."""
        seed = (context.seed, context.place)
        return Trainer(
            copy.deepcopy(as_network(model)),
            self,
            self.build,
            domains,
            context.views,
            seed,
            context.compiled,
            context.bfloat16,
        )

    def depends_on(self, domains: Domains) -> list[np.ndarray]:
        """The data that its result is filed under."""
        weights = [] if domains.source.weights is None else [domains.source.weights]
        return [domains.source.pool.keys, domains.source.labels, domains.target.keys, *weights]

    def _key(self, state: State, context: Context) -> str:
        """Of all that leads to its result, so that runs can share a store."""
        own = self.model_dump(exclude={"name"})
        if context.bfloat16 is not None:
            own["bfloat16"] = context.bfloat16
        settings = json.dumps([own, context.views.model_dump(), context.seed, context.place])
        hashed = hashlib.sha256(digest(as_network(state.model).state_dict(), settings).encode())
        for array in self.depends_on(state.domains):
            hashed.update(array.tobytes())
        return f"{self.method}-{hashed.hexdigest()[:16]}"

    def run(self, state: State, context: Context) -> State:
        def logged(history: list[Record]) -> list[Record]:
            origin = {"stage": self.name, "method": self.method}
            return state.records + [origin | record for record in history]

        def trained(network: Network, history: list[Record]) -> State:
            return replace(
                state, model=as_model(network, state.model.task), records=logged(history)
            )

        title = f"{self.name} ({self.method})"
        result = context.store and context.store / f"{self._key(state, context)}.safetensors"
        if result and distributed.on_writer(result.exists):
            weights, notes = load_tensors(result, CHECKPOINT_REMEDY)
            network = copy.deepcopy(as_network(state.model))
            network.load_state_dict(weights)
            network.encoder_is_pretrained &= self.freeze_encoder
            say(f"{title}: already trained.")
            return trained(network, notes["history"])
        began, checkpoint = time.monotonic(), result and result.with_suffix(".resume")
        trainer = self.trainer(state.model, state.domains, context)
        history = train(
            trainer,
            title,
            checkpoint,
            lambda history: context.on_records(logged(history)),
        )
        if result and checkpoint and distributed.is_writer():
            save_tensors(result, trainer.model.state_dict(), {"history": history})
            checkpoint.unlink(missing_ok=True)
        say(
            f"{title}: {history[-1]['step']:,} steps, done in {duration(time.monotonic() - began)}."
        )
        return trained(trainer.model, history)


class Contrastive(Training):
    """`pool = "source"` is the ablation in which pretraining sees no target images."""

    fits_classes: ClassVar[bool] = False
    usual_batch: ClassVar[int] = 96
    pool: PoolName = "pooled"

    @property
    def reads_target(self) -> bool:
        return self.pool != "source" or self.target_norm

    def epoch_steps(self, profile: Profile) -> float:
        return pool_size(self.pool, profile) / self.batch

    def useful_epochs(self, teaches: bool) -> int:
        return 5

    def passes(self, learning: int) -> float:
        return 2 * learning
