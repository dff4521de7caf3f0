"""The one training loop: a method's batches and steps, its checkpoints, and checks for collapse."""

import copy
import hashlib
import json
import math
import re
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from acclimate.compute import is_writer, numpy_generator, on_writer, rank, world_size
from acclimate.console import duration, say, track
from acclimate.data.domains import FROM_TARGET, Domains
from acclimate.data.items import Pool
from acclimate.errors import AcclimateError, CollapseError
from acclimate.extras import require
from acclimate.files import section
from acclimate.models.model import Model
from acclimate.models.networks import hardware
from acclimate.models.networks.embedder import as_model, as_network
from acclimate.models.networks.network import Network, digest, load_tensors, save_tensors
from acclimate.store.run import Record
from acclimate.training import outside
from acclimate.training.methods import Batch, Method, Metrics, mean_over_ranks
from acclimate.training.recipe import Runner
from acclimate.training.stage import State, Stream, Training, implementation

RECORDS_PER_STAGE, RECORDS_PER_WATCH = 40, 4
FEWEST_STEPS_PER_RECORD, MOST_STEPS_PER_RECORD = 5, 200
SECONDS_BETWEEN_CHECKPOINTS = 10
CHECKPOINT_TIME_SHARE = 0.02
"""Checkpoints that are slow to write are spaced out to take no more of the time than this."""
CHECKPOINT_REMEDY = "Delete that file and repeat the command; only its stage is trained again."


def run_stage(stage: Training, state: State, runner: Runner) -> State:
    """Train a copy of the state's model, unless the runner's store already holds the result."""

    def logged(history: list[Record]) -> list[Record]:
        origin = {"stage": stage.name, "method": stage.method}
        return state.records + [origin | record for record in history]

    title, began = f"{stage.name} ({stage.method})", time.monotonic()
    result = runner.store and runner.store / f"{_key(stage, state, runner)}.safetensors"
    if result and on_writer(result.exists):
        weights, notes = load_tensors(result, CHECKPOINT_REMEDY)
        network, history = _trainable(stage, state), notes["history"]
        network.load_state_dict(weights)
        say(f"{title}: already trained.")
    else:
        trainer = Trainer(stage, state, runner)
        checkpoint = result and result.with_suffix(".resume")
        history = train(trainer, title, checkpoint, lambda new: runner.on_records(logged(new)))
        network, seconds = trainer.model, time.monotonic() - began
        if result and checkpoint and is_writer():
            save_tensors(result, network.state_dict(), {"history": history})
            checkpoint.unlink(missing_ok=True)
        say(f"{title}: {history[-1]['step']:,} steps, done in {duration(seconds)}.")
    return replace(state, model=as_model(network, state.model.task), records=logged(history))


def _trainable(stage: Training, state: State) -> Network:
    """Return a copy of the network that the stage starts from."""
    start = state.untaught if stage.has_teacher else None
    network = copy.deepcopy(as_network(start or state.model))
    network.encoder_is_pretrained &= stage.freeze_encoder
    return network


def _key(stage: Training, state: State, runner: Runner) -> str:
    """Hash all that leads to a stage's result, so that runs can resume and share a store."""
    keys = stage.model_dump(exclude={"name", "most_epochs", "epochs_of"})
    if outside.is_outside(stage.method):
        keys["code"] = outside.admitted(stage.method).digest
    recipe, domains = runner.recipe, state.domains
    if recipe.bfloat16 is not None:
        keys["bfloat16"] = recipe.bfloat16
    settings = json.dumps([keys, recipe.views.model_dump(), recipe.seed, runner.place])
    hashed = hashlib.sha256(digest(as_network(state.model).state_dict(), settings).encode())
    source, priors = domains.source, domains.expected_priors if keys.get("balance") else None
    for array in (source.pool.keys, source.labels, domains.target.keys, source.weights, priors):
        hashed.update(b"" if array is None else array.tobytes())
    return re.sub(r"[^\w-]", "_", f"{stage.method}-{hashed.hexdigest()[:16]}")


def time_step(stage: Training, state: State, runner: Runner, seconds: float) -> float:
    """Measure the time of a step by training for about `seconds`. The first steps do not count."""
    trial = Trainer(stage.model_copy(update={"steps": 10**6}), state, runner)
    timings: list[float] = []
    while on_writer(lambda: len(timings) < 3 or sum(timings[1:]) < seconds):
        began = time.perf_counter()
        trial.learn(trial.batch(len(timings)), len(timings))
        hardware.wait_for(trial.device)
        timings.append(time.perf_counter() - began)
    return on_writer(lambda: float(np.mean(timings[1 + len(timings) // 5 :])))


def train(
    trainer: "Trainer",
    title: str,
    checkpoint: Path | None = None,
    on_checkpoint: Callable[[list[Record]], None] = lambda _: None,
) -> list[Record]:
    """Train to the stage's end, from `checkpoint` if that file exists, and return the log.

    A record of the log averages the metrics of a window of steps.
    """
    stage, on_device = trainer.stage, partial(torch.tensor, device=trainer.device)
    step, history, window = 0, [], []
    if checkpoint and on_writer(checkpoint.exists):
        state, notes = load_tensors(checkpoint, CHECKPOINT_REMEDY)
        trainer.restore(state)
        step, history = notes["step"], notes["history"]
        window = [{name: on_device(one[name]) for name in one} for one in notes["window"]]
        say(f"Resuming {title} at step {step} of {stage.length}.")

    per_record = stage.length // RECORDS_PER_STAGE
    per_record = min(MOST_STEPS_PER_RECORD, max(FEWEST_STEPS_PER_RECORD, per_record))
    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    with (
        hardware.seeded(device=trainer.device),
        _deferred_interrupts() as interrupted,
        track(title, stage.length, step) as done,
    ):
        while step < stage.length and not (interrupted() or _stalled(history, stage.patience)):
            window.append(trainer.learn(trainer.batch(step), step))
            step += 1
            done(step)
            if step % per_record == 0 or step == stage.length:
                history.append(_summarise(window, step))
                if len(history) % RECORDS_PER_WATCH == 0 or step == stage.length:
                    history[-1] |= trainer.watch(trainer.model)
                window = []
                check_for_collapse(history, stage.name, trainer.domains.expected_priors.max())
            now = time.monotonic()
            if checkpoint and is_writer() and (now > next_save or interrupted()):
                pending = [{name: one[name].tolist() for name in one} for one in window]
                notes = {"step": step, "history": history, "window": pending}
                save_tensors(checkpoint, trainer.state(), notes)
                on_checkpoint(history)
                cost = time.monotonic() - now
                next_save = now + max(SECONDS_BETWEEN_CHECKPOINTS, cost / CHECKPOINT_TIME_SHARE)
    trainer.finish()
    return history


@contextmanager
def _deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Hold Ctrl-C and SIGTERM until the block ends, so that a step is never saved half done."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested.is_set
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if requested.is_set():
        raise KeyboardInterrupt


def _summarise(window: list[Metrics], step: int) -> Record:
    """Average the metrics of some steps, over all ranks, into one record of the log."""
    stacked = {name: torch.stack([metrics[name] for metrics in window]) for name in window[0]}
    means = {name: mean_over_ranks(values.mean(0)) for name, values in stacked.items()}
    if "label_shares" in means:
        means["largest_share"] = means.pop("label_shares").max()
    return {"step": step} | {name: float(value.mean()) for name, value in means.items()}


def _stalled(history: list[Record], patience: int) -> bool:
    """Return whether the last `patience` records brought no lower loss. With 0, never."""
    losses = [record["loss"] for record in history]
    return 0 < patience < len(losses) and min(losses[-patience:]) >= min(losses[:-patience])


# One step

NORM_SAMPLE = 2048
"""Target items on which `target_norm` measures the batch-norm statistics."""
LARS_TRUST = 0.001


class Trainer:
    """A method on a copy of the model, with its optimiser, weight average and batches."""

    def __init__(self, stage: Training, state: State, runner: Runner) -> None:
        self.stage, self.domains, self.recipe = stage, state.domains, runner.recipe
        self.model = model = _trainable(stage, state)
        self.seed, self.device = (runner.recipe.seed, runner.place), model.device
        for name, parameter in model.encoder.named_parameters():
            # A masked-image token takes no part in classification, and DDP would wait for it.
            parameter.requires_grad_("mask_token" not in name)
        model.head.requires_grad_(not model.architecture.has_fixed_head)
        self.watch = runner.watch if stage.fits_classes else lambda _: {}
        teachers = [copy.deepcopy(as_network(state.model))] if stage.has_teacher else []
        parts = model, stage, state.domains, *(one.requires_grad_(False) for one in teachers)
        with hardware.seeded(*self.seed, "method"):
            self.method: Method = implementation(stage.method)(*parts)
        if world_size() > 1 and self.device.type == "cuda":
            share_batch_norm(self.method)
        hardware.place(self.method.train(), self.device)
        model.encoder.train(not stage.freeze_encoder)
        self.optimizer = build_optimizer(self.method, stage)
        self.module: nn.Module = self.method
        if world_size() > 1:
            # Broadcasting buffers at each step would corrupt the gradients inside an attack.
            # The argument is deprecated, but older releases of torch lack its successor.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self.module = DistributedDataParallel(self.method, broadcast_buffers=False)
        self.batches = Batches(stage.streams(), state.domains, model, self.seed)
        self._weights = [one for one in model.state_dict().values() if one.is_floating_point()]
        self._average = [tensor.clone() for tensor in self._weights] if stage.ema else []
        is_cpu_bfloat16 = self.recipe.bfloat16 and self.device.type == "cpu"
        self._hooks = [
            part.register_forward_hook(_redo_if_narrow)
            for part in model.modules()
            if is_cpu_bfloat16 and isinstance(part, nn.Conv1d | nn.Conv2d) and part.stride[-1] > 1
        ]
        if self.recipe.compile:
            model.encoder.compile()

    def batch(self, step: int) -> Batch:
        """Seed the step, and return its views."""
        hardware.reseed(self.device, *self.seed, step, rank())
        inputs, labels = self.batches.at(step)
        views = {
            name: self.model.layout.make_views(inputs[name], stream.views, self.recipe.views)
            for name, stream in self.batches.streams.items()
        }
        return Batch(views, labels, step / self.stage.length)

    def learn(self, batch: Batch, step: int) -> Metrics:
        """Make one update. The metrics stay on the device, so the host never waits here."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.stage, step)
        with hardware.mixed_precision(self.device, self.recipe.bfloat16):
            found = self.module(batch)
        if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict)):
            raise AcclimateError(f"{self.stage.method} must return (loss, dict of metrics).")
        loss, metrics = found
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self._average:
            # The decay warms up, or a short run's average would be mostly random weights.
            decay = min(self.stage.ema, (1 + step) / (10 + step))
            torch._foreach_lerp_(self._average, self._weights, 1 - decay)
        logged = ({"loss": loss} | metrics).items()
        return {k: torch.as_tensor(v, device=self.device).detach().float() for k, v in logged}

    def finish(self) -> None:
        """Leave the model ready to predict, and the same on every rank."""
        stage, model, target = self.stage, self.model, self.domains.target
        if self._average:
            torch._foreach_copy_(self._weights, self._average)
        model.encoder._compiled_call_impl = None
        for hook in self._hooks:
            hook.remove()
        if stage.target_norm and not stage.freeze_encoder and len(target) > 1:
            size = max(stage.batch, model.layout.batch_size(self.device))
            use_statistics_of(target, model, NORM_SAMPLE, size)
        if world_size() > 1:  # Unsynchronised batch-norm statistics have drifted apart.
            for buffer in model.buffers():
                torch.distributed.broadcast(buffer, 0)
        model.eval().zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Return everything that a step changes."""
        state: dict[str, Tensor] = self.method.state_dict(prefix="method.")
        state |= {f"average.{number}": tensor for number, tensor in enumerate(self._average)}
        for number, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{number}.{name}": moments[name] for name in moments}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.method.load_state_dict(section(state, "method."))
        for number, tensor in enumerate(self._average):
            tensor.copy_(state[f"average.{number}"])
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        moments: dict[int, dict[str, Tensor]] = {}
        for number, weight in enumerate(weights):
            for name, tensor in section(state, f"optimizer.{number}.").items():
                if tensor.shape == weight.shape:
                    # Fused optimisers need each moment laid out in memory like its weight.
                    tensor = torch.empty_like(weight).copy_(tensor)
                moments.setdefault(number, {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def has_batch_norm(model: Model) -> bool:
    parts = as_network(model).encoder.modules()
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in parts)


def use_statistics_of(pool: Pool, model: Network, count: int, batch_size: int) -> None:
    """Measure the model's batch-norm statistics anew, on `count` items of a pool."""
    sample = np.arange(min(count, len(pool)))  # In content order, that is as good as at random.
    parts = np.array_split(sample, max(1, len(sample) // batch_size))
    update_bn((model.to_inputs(pool.take(part)) for part in parts), model)


def _redo_if_narrow(convolution: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Repeat a convolution in float32 if its input is narrower than its stride. A forward hook.

    For such an input, torch's bfloat16 kernels for CPUs return garbage as the weights' gradient.
    A ResNet meets one in its last stage, on views of 16 px or less.
    """
    if inputs and inputs[0].shape[-1] < convolution.stride[-1]:
        with torch.autocast("cpu", enabled=False):
            output = convolution.forward(inputs[0].float()).to(output.dtype)
    return output


def share_batch_norm(module: nn.Module) -> None:
    """Normalise by the statistics of all ranks. The new layers are in training mode."""
    # torch's own converter drops the activation that timm fuses into its norm layers.
    from timm.layers import convert_sync_batchnorm

    convert_sync_batchnorm(module)


class LARS(torch.optim.SGD):
    """SGD whose step for each weight matrix is proportional to its norm (You et al. 2017)."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        matrices = self.param_groups[0]
        for weight in matrices["params"]:
            if weight.grad is not None:
                update = weight.grad.add_(weight, alpha=matrices["scaled_decay"])
                size, change = weight.norm(), update.norm()
                update.mul_(torch.where(size * change > 0, LARS_TRUST * size / change, 1))
        super().step()


def build_optimizer(module: nn.Module, stage: Training) -> torch.optim.Optimizer:
    """Build the stage's optimiser. It decays matrices, but not biases or normalisation scales."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise AcclimateError(
            f"Stage {stage.name!r} has no weights to train. Turn off freeze_encoder, or use "
            "another method."
        )
    decay_key = "scaled_decay" if stage.optimizer == "lars" else "weight_decay"
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], decay_key: stage.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], decay_key: 0.0},
    ]
    fused = trained[0].device.type != "mps"
    if stage.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=fused)
    if stage.optimizer == "lars":
        return LARS(groups, momentum=stage.momentum, fused=fused)
    nesterov = stage.nesterov and stage.momentum > 0
    return torch.optim.SGD(groups, momentum=stage.momentum, nesterov=nesterov, fused=fused)


def learning_rate(stage: Training, step: int) -> float:
    """Return a step's rate. It depends on nothing else, so no scheduler needs saving."""
    assert stage.learning_rate is not None, "the recipe is not resolved"
    progress = step / stage.length
    cosine, thirds = (1 + math.cos(math.pi * progress)) / 2, 0.1 ** int(3 * progress)
    decay = {"cosine": cosine, "thirds": thirds, "constant": 1}[stage.schedule]
    return stage.learning_rate * decay * min(1, (step + 1) / (1 + stage.warmup * stage.length))


# Batches

LABELLED_TARGET_SHARE = 0.2
"""Labelled target items are repeated until they number about this share of all labelled items."""

Loaded = tuple[dict[str, Tensor], Tensor]
"""Each stream's inputs and the labels, on the device."""


class Batches:
    """The items of any step, as a pure function of the seed and the step's number."""

    def __init__(
        self, streams: dict[str, Stream], domains: Domains, model: Network, seed: tuple[int, int]
    ) -> None:
        self.streams, self.source, self.model, self.seed = streams, domains.source, model, seed
        ranks, device = world_size(), model.device
        for stream in streams.values():
            if stream.size % ranks or stream.size < 2 * ranks:
                raise AcclimateError(
                    f"A batch of {stream.size} cannot be split over {ranks} devices. Set "
                    f"batch_size to a multiple of {ranks}, at least {2 * ranks}."
                )
        pools = {"source": domains.source.pool, "target": domains.target}
        pools["pooled"] = Pool.join(list(pools.values()))
        self.pools = {name: pools[stream.pool] for name, stream in streams.items()}
        self._order = lru_cache(3 * len(streams))(self._shuffle)
        # On a CPU with the data in memory there is nothing for loading to overlap with.
        in_memory = all(isinstance(s, np.ndarray) for p in self.pools.values() for s in p.stores)
        self._loader = None if device.type == "cpu" and in_memory else ThreadPoolExecutor(1)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: dict[int, Future[Callable[[], Loaded]]] = {}

    def at(self, step: int) -> Loaded:
        """Return a step's items, and start to load the next step's."""
        pending = self._ahead.pop(step, None)
        deliver = pending.result() if pending else self._load(step)
        if self._loader:
            self._ahead = {step + 1: self._loader.submit(self._load, step + 1)}
        return deliver()

    def _shuffle(self, name: str, epoch: int) -> np.ndarray:
        """Return the positions of one epoch of a stream. Weighted items are drawn by weight."""
        generator, weights = numpy_generator(*self.seed, name, epoch), self.source.weights
        if name != "labelled":
            return generator.permutation(len(self.pools[name]))
        from_target = self.source.sample_domain == FROM_TARGET
        repeats = int(LABELLED_TARGET_SHARE * len(from_target) / max(1, from_target.sum()))
        items = np.repeat(np.arange(len(from_target)), np.where(from_target, max(1, repeats), 1))
        if weights is None:
            return generator.permutation(items)
        return generator.choice(items, len(items), p=weights[items] / weights[items].sum())

    def _positions(self, name: str, step: int) -> np.ndarray:
        """Return this rank's share of a step's items. Epochs run on into each other."""
        size, length = self.streams[name].size, len(self._order(name, 0))
        places = np.split(np.arange(step * size, (step + 1) * size), world_size())[rank()]
        epochs, offsets = np.divmod(places, length)
        parts = [self._order(name, int(one))[offsets[epochs == one]] for one in np.unique(epochs)]
        return np.concatenate(parts)

    def _load(self, step: int) -> Callable[[], Loaded]:
        """Read a step's items, and return a function that gives them on the device.

        Only CUDA is copied to from the loading thread. MPS crashes if two threads use it at once.
        """
        positions = {name: self._positions(name, step) for name in self.streams}
        rows = {name: self.pools[name].take(index) for name, index in positions.items()}
        labels = torch.from_numpy(self.source.labels[positions.get("labelled", np.arange(0))])

        def on_device() -> Loaded:
            inputs = {name: self.model.to_inputs(part) for name, part in rows.items()}
            return inputs, labels.to(self.model.device)

        if self._copies is None:
            return on_device
        with torch.cuda.stream(self._copies):
            loaded = on_device()
        self._copies.synchronize()  # Only this loading thread waits.
        for tensor in (*loaded[0].values(), loaded[1]):
            tensor.record_stream(torch.cuda.default_stream(self.model.device))
        return lambda: loaded


# Reading the log

SETTLING_STEPS = 150
"""Healthy training can look like a collapse for this many steps."""
RECORDS_IN_A_ROW = 3
LEAST_SPREAD = 1e-5
UNIFORM_TOLERANCE = 0.005
DOMINANT_SHARE = 0.95
"""Training has collapsed if one class gets more of the pseudo-labels than this."""


def check_for_collapse(history: list[Record], title: str, largest_expected_share: float) -> None:
    """Raise a `CollapseError` with a remedy if the logged metrics show degenerate training."""

    def is_uniform(record: Record) -> bool:
        gap = abs(record["loss"] - record.get("uniform_loss", math.inf))
        return bool(gap < UNIFORM_TOLERANCE * record["loss"])

    last = history[-1]
    collapsed = f"Training collapsed in stage {title!r} at step {last['step']}:"
    slower = f"Lower the learning rate with --set {title}.learning_rate=VALUE"
    if not math.isfinite(last["loss"]):
        raise CollapseError(f"{collapsed} the loss is not finite. {slower}.")
    recent = [record for record in history if record["step"] >= SETTLING_STEPS][-RECORDS_IN_A_ROW:]
    if len(recent) < RECORDS_IN_A_ROW:
        return
    if all(record.get("feature_spread", math.inf) < LEAST_SPREAD for record in recent):
        raise CollapseError(
            f"{collapsed} all items get the same features. {slower}, and check that the items "
            "differ."
        )
    # A slow learner lingers near this loss, and dips below it now and then.
    lately = [record for record in history if record["step"] > last["step"] - SETTLING_STEPS]
    if all(map(is_uniform, recent + lately)):
        raise CollapseError(
            f"{collapsed} the loss is still that of uniform random guessing. The views (augmented "
            "copies) of an item may have too little in common. Try --set local_crops=0, --set "
            f"crop_area=0.6 or a larger batch, with --set {title}.batch_size=N."
        )
    limit = max(DOMINANT_SHARE, (1 + largest_expected_share) / 2)
    if all(record.get("largest_share", 0) > limit for record in recent):
        raise CollapseError(
            f"{collapsed} one class took {last['largest_share']:.0%} of the pseudo-labels. Balance "
            f"them with --set {title}.balance=1. If that class really is so common in the target, "
            "give the class shares with --target-shares."
        )


class TensorBoard:
    """Writes the same records as metrics.jsonl for TensorBoard."""

    def __init__(self, folder: Path) -> None:
        require("tensorboard", "--tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs its whole history again, so earlier events are purged.
        self.writer, self.written = SummaryWriter(folder, purge_step=0), 0
        self.close = self.writer.close

    def add(self, records: list[Record]) -> None:
        """Write what is new in `records`, the whole log so far."""
        for record in records[self.written :]:
            for name, value in record.items():
                if isinstance(value, float):
                    self.writer.add_scalar(f"{record['stage']}/{name}", value, record["step"])
        self.written = len(records)
