"""A method with its optimiser, weight average and batches: everything one step changes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from acclimate.data.domains import Domains
from acclimate.deep import hardware
from acclimate.deep.network import Network
from acclimate.deep.training import collectives
from acclimate.deep.training.batches import Batches
from acclimate.deep.training.method import Batch, LoopSettings, Method, Metrics
from acclimate.deep.training.optimizers import build_optimizer, learning_rate
from acclimate.errors import AcclimateError
from acclimate.models.views import Views
from acclimate.runs.array_files import section
from acclimate.runtime import distributed
from acclimate.runtime.torch_seeding import reseed, seeded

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
