"""The training loop: steps, logging, collapse checks, early stopping and checkpoints."""

import importlib.util
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from acclimate import compute as distributed
from acclimate.console import say, track
from acclimate.data.domains import Domains
from acclimate.errors import AcclimateError, CollapseError
from acclimate.files import section
from acclimate.models.formats import Views
from acclimate.models.networks import hardware
from acclimate.models.networks.hardware import reseed, seeded
from acclimate.models.networks.network import Network, load_tensors, save_tensors
from acclimate.store.run import Record
from acclimate.training import method as collectives
from acclimate.training.batches import Batches
from acclimate.training.method import Batch, LoopSettings, Method, Metrics

# Recognising degenerate training from the logged metrics.

SETTLING_STEPS = 150
"""Healthy training can look degenerate for this long."""
RECORDS_IN_A_ROW = 3
LEAST_SPREAD = 1e-5
UNIFORM_TOLERANCE = 0.005
SWALLOWED_SHARE = 0.95


def check_for_collapse(history: list[Record], title: str, largest_expected_share: float) -> None:
    def stop(cause: str, remedy: str) -> CollapseError:
        return CollapseError(
            f"Training collapsed in stage {title!r} at step {history[-1]['step']}: {cause}. "
            f"{remedy}"
        )

    slower = f"Lower the learning rate with --set {title}.learning_rate=VALUE"
    if not math.isfinite(history[-1]["loss"]):
        raise stop("the loss is not finite", f"{slower}.")
    recent = [record for record in history if record["step"] >= SETTLING_STEPS][-RECORDS_IN_A_ROW:]
    if len(recent) < RECORDS_IN_A_ROW:
        return
    if all(record.get("feature_spread", math.inf) < LEAST_SPREAD for record in recent):
        raise stop("all items get the same features", f"{slower}, and check that the items differ.")
    # A slow learner lingers near this loss, and dips below it now and then.
    lately = [record for record in history if record["step"] > history[-1]["step"] - SETTLING_STEPS]
    if all(
        abs(record["loss"] - record.get("uniform_loss", math.inf))
        < UNIFORM_TOLERANCE * record["loss"]
        for record in recent + lately
    ):
        raise stop(
            "the loss is stuck at its value for uniform guesses",
            "An item's views may have too little in common. Try --set local_crops=0, --set "
            f"crop_area=0.6 or a larger batch, with --set {title}.batch_size=N.",
        )
    limit = max(SWALLOWED_SHARE, (1 + largest_expected_share) / 2)
    if all(record.get("largest_share", 0) > limit for record in recent):
        raise stop(
            f"one class took {recent[-1]['largest_share']:.0%} of the pseudo-labels",
            f"Balance them with --set {title}.balance=1, or state --target-shares if the target "
            "really is that one-sided.",
        )


# Optimisers and learning-rate schedules.

LARS_TRUST = 0.001


class LARS(torch.optim.SGD):
    """SGD whose step for each weight matrix is proportional to its norm (You et al. 2017)."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1:
                    update = weight.grad.add_(weight, alpha=group["scaled_decay"])
                    size, change = weight.norm(), update.norm()
                    update.mul_(torch.where(size * change > 0, LARS_TRUST * size / change, 1))
        super().step()


def build_optimizer(module: nn.Module, stage: LoopSettings) -> torch.optim.Optimizer:
    """Biases and normalisation scales are not decayed."""
    assert stage.learning_rate is not None, "the recipe is not resolved"
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    decay_key = "scaled_decay" if stage.optimizer == "lars" else "weight_decay"
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], decay_key: stage.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], decay_key: 0.0},
    ]
    fused = trained[0].device.type != "mps"
    if stage.optimizer == "adamw":
        return torch.optim.AdamW(groups, stage.learning_rate, fused=fused)
    if stage.optimizer == "lars":
        return LARS(groups, stage.learning_rate, stage.momentum, fused=fused)
    nesterov = stage.nesterov and stage.momentum > 0
    return torch.optim.SGD(
        groups, stage.learning_rate, stage.momentum, nesterov=nesterov, fused=fused
    )


def learning_rate(stage: LoopSettings, step: int) -> float:
    assert stage.learning_rate is not None, "the recipe is not resolved"
    progress = step / stage.length
    decay = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "thirds": 0.1 ** int(3 * progress),
        "constant": 1,
    }[stage.schedule]
    return stage.learning_rate * decay * min(1, (step + 1) / (1 + stage.warmup * stage.length))


# A method with its optimiser, weight average and batches: everything one step changes.

NORM_SAMPLE = 2048


def share_batch_norm(module: nn.Module) -> None:
    """Normalise by the statistics of all ranks. The new layers are in training mode."""
    # torch's own converter drops the activation that timm fuses into its norm layers.
    from timm.layers import convert_sync_batchnorm

    convert_sync_batchnorm(module)


class Trainer:
    def __init__(
        self,
        model: Network,
        stage: LoopSettings,
        build: Callable[[Network, Domains], Method],
        domains: Domains,
        views: Views,
        seed: tuple[object, ...],
        compiled: bool = False,
        bfloat16: bool | None = None,
    ) -> None:
        self.model, self.stage, self.seed, self.device = model, stage, seed, model.device
        self.domains = domains
        with seeded(*seed, "method"):
            self.method = build(model, domains)
        for name, parameter in model.encoder.named_parameters():
            # A masked-image token takes no part in classification, and DDP would wait for it.
            parameter.requires_grad_(not stage.freeze_encoder and "mask_token" not in name)
        model.encoder_is_pretrained &= stage.freeze_encoder
        model.head.requires_grad_(stage.fits_classes)
        if not any(parameter.requires_grad for parameter in self.method.parameters()):
            raise AcclimateError(
                f"Stage {stage.name!r} has nothing to train. Unset freeze_encoder."
            )
        if distributed.world_size() > 1 and self.device.type == "cuda":
            share_batch_norm(self.method)
        hardware.place(self.method, self.device)
        self.method.train()
        model.encoder.train(not stage.freeze_encoder)

        self.module: nn.Module = self.method
        if distributed.world_size() > 1:
            # Broadcasting buffers at each step would corrupt the gradients inside an attack.
            self.module = DistributedDataParallel(self.method, broadcast_buffers=False)
        self.compiled, self.bfloat16 = compiled, bfloat16
        self.optimizer = build_optimizer(self.method, stage)
        self.batches = Batches(self.method.streams(), domains, views, model, seed)
        self._averaged = [t for t in model.state_dict().values() if t.is_floating_point()]
        self._average = [tensor.clone() for tensor in self._averaged] if stage.ema else []
        if compiled:
            model.encoder.compile()

    def batch(self, step: int) -> Batch:
        reseed(self.device, *self.seed, step, distributed.rank())
        return self.batches.at(step, step / self.stage.length)

    def learn(self, batch: Batch, step: int) -> Metrics:
        """One update. The metrics stay on the device, so the host never waits here."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.stage, step)
        with hardware.mixed_precision(self.device, self.bfloat16):
            loss, metrics = self.module(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self._average:
            # The decay warms up, or a short run's average would be mostly random weights.
            decay = min(self.stage.ema, (1 + step) / (10 + step))
            torch._foreach_lerp_(self._average, self._averaged, 1 - decay)
        return {"loss": loss.detach(), **metrics}

    def finish(self) -> None:
        if self._average:
            torch._foreach_copy_(self._averaged, self._average)
        if self.compiled:
            self.model.encoder._compiled_call_impl = None
        if (
            self.stage.target_norm
            and not self.stage.freeze_encoder
            and len(self.domains.target) > 1
        ):
            # The pool is in content order, so its start is as good as a random sample.
            size = max(self.stage.batch, self.model.layout.batch_size(self.device))
            sample = np.arange(min(NORM_SAMPLE, len(self.domains.target)))
            parts = np.array_split(sample, max(1, len(sample) // size))
            batches = (self.model.to_inputs(self.domains.target.take(part)) for part in parts)
            update_bn(batches, self.model)
        collectives.copy_from_writer(self.model)
        self.model.zero_grad()
        self.model.eval()

    def state(self) -> dict[str, Tensor]:
        moments = self.optimizer.state_dict()["state"]
        return {
            **{f"method.{name}": tensor for name, tensor in self.method.state_dict().items()},
            **{f"average.{number}": tensor for number, tensor in enumerate(self._average)},
            **{
                f"optimizer.{number}.{name}": tensor
                for number, entries in moments.items()
                for name, tensor in entries.items()
                if tensor is not None
            },
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self.method.load_state_dict(section(state, "method."))
        for number, tensor in enumerate(self._average):
            tensor.copy_(state[f"average.{number}"])
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        moments: dict[int, dict[str, Any]] = {}
        for key, tensor in section(state, "optimizer.").items():
            number, name = int(key.partition(".")[0]), key.partition(".")[2]
            if tensor.shape == weights[number].shape:
                # Fused optimisers need each moment laid out in memory like its weight.
                tensor = torch.empty_like(weights[number]).copy_(tensor)
            moments.setdefault(number, {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


# The training loop: steps, logging, collapse checks, early stopping and checkpoints.

RECORDS_PER_STAGE = 40
FEWEST_STEPS_PER_RECORD, MOST_STEPS_PER_RECORD = 5, 200
SECONDS_BETWEEN_CHECKPOINTS = 10
CHECKPOINT_TIME_SHARE = 0.02
CHECKPOINT_REMEDY = "Delete that file and repeat the command; only its stage is trained again."


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that a step is never saved half done."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if requested.is_set():
        raise KeyboardInterrupt


def _summarise(window: list[Metrics], step: int) -> Record:
    means = {
        name: collectives.mean(torch.stack([metrics[name] for metrics in window]).mean(0))
        for name in window[0]
    }
    if "label_shares" in means:
        means["largest_share"] = means.pop("label_shares").max()
    return {"step": step} | {name: float(value) for name, value in means.items()}


def _stalled(history: list[Record], patience: int) -> bool:
    losses = [record["loss"] for record in history]
    return 0 < patience < len(losses) and min(losses[-patience:]) >= min(losses[:-patience])


def train(
    trainer: Trainer,
    title: str,
    checkpoint: Path | None = None,
    on_checkpoint: Callable[[list[Record]], None] = lambda _: None,
) -> list[Record]:
    """Train to the stage's end, from `checkpoint` if that file exists, and return the log."""
    stage, domains = trainer.stage, trainer.domains
    step, history, window = 0, [], []
    if checkpoint and distributed.on_writer(checkpoint.exists):
        state, notes = load_tensors(checkpoint, CHECKPOINT_REMEDY)
        trainer.restore(state)
        step, history = notes["step"], notes["history"]
        window = [
            {name: torch.tensor(value, device=trainer.device) for name, value in metrics.items()}
            for metrics in notes["window"]
        ]
        say(f"Resuming {title} at step {step} of {stage.length}.")

    per_record = stage.length // RECORDS_PER_STAGE
    per_record = min(MOST_STEPS_PER_RECORD, max(FEWEST_STEPS_PER_RECORD, per_record))
    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    with (
        seeded(device=trainer.device),
        _deferred_interrupts() as interrupted,
        track(title, stage.length, step) as done,
    ):
        while step < stage.length and not (
            interrupted.is_set() or _stalled(history, stage.patience)
        ):
            window.append(trainer.learn(trainer.batch(step), step))
            step += 1
            done(step)
            if step % per_record == 0 or step == stage.length:
                history.append(_summarise(window, step))
                window = []
                check_for_collapse(history, stage.name, domains.expected_priors.max())
            now = time.monotonic()
            if checkpoint and distributed.is_writer() and (now > next_save or interrupted.is_set()):
                pending = [{name: value.tolist() for name, value in m.items()} for m in window]
                notes = {"step": step, "history": history, "window": pending}
                save_tensors(checkpoint, trainer.state(), notes)
                on_checkpoint(history)
                cost = time.monotonic() - now
                next_save = now + max(SECONDS_BETWEEN_CHECKPOINTS, cost / CHECKPOINT_TIME_SHARE)
    trainer.finish()
    return history


# Optional TensorBoard logging of the same records as metrics.jsonl.


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise AcclimateError("--tensorboard needs acclimate's 'tensorboard' extra. Install it.")
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs its whole history again, so earlier events are purged.
        self.writer = SummaryWriter(folder, purge_step=0)
        self.written = 0

    def add(self, records: list[Record]) -> None:
        """`records` is the whole log so far."""
        for record in records[self.written :]:
            for name, value in record.items():
                if isinstance(value, float):
                    self.writer.add_scalar(f"{record['stage']}/{name}", value, record["step"])
        self.written = len(records)

    def close(self) -> None:
        self.writer.close()
