"""Projected gradient descent on inputs that lie in [0, 1], such as pixels."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.models.networks.network import evaluating

Norm = Literal["l2", "linf"]


def pgd(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    epsilon: float,
    norm: Norm = "l2",
    steps: int = 3,
    step_size: float | None = None,
    random_start: bool = False,
) -> Tensor:
    """Return slightly changed inputs on which the model's loss is higher.

    Each input moves by at most `epsilon`, measured in the "l2" or "linf" norm. The inputs have
    shape (N, ...) and values in [0, 1], and the result stays in that range. `step_size` is
    2 * epsilon / steps by default. The model is attacked in evaluation mode, and its weights get no
    gradient.
    """
    _check_range(inputs)
    return Attack(model, norm, epsilon).pgd(inputs, labels, steps, step_size, random_start)


def is_robust(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    epsilon: float,
    norm: Norm = "l2",
    steps: int = 20,
    restarts: int = 2,
) -> Tensor:
    """Return an (N,) mask that is true for the inputs that PGD cannot get misclassified.

    The attack runs once from the input itself, and `restarts` more times from random points within
    `epsilon` of it. An input is robust only if the model is correct at every step of every run.
    """
    _check_range(inputs)
    with evaluating(model):
        alive = Attack(model, norm, epsilon).survivors(inputs, labels, steps, restarts)
    return torch.zeros_like(labels, dtype=torch.bool).index_fill_(0, alive, True)


def _check_range(inputs: Tensor) -> None:
    if ((inputs - 0.5).abs() > 0.501).any():
        raise AcclimateError("Attacks take inputs from 0 to 1. Normalise them inside the model.")


def _lengths(vectors: Tensor) -> Tensor:
    """Return each item's Euclidean length, shaped to divide it by."""
    return vectors.norm(2, dim=tuple(range(1, vectors.ndim)), keepdim=True).clamp_min(1e-30)


@dataclass(frozen=True)
class Attack:
    """Looks for images within `epsilon` of given ones (N, C, H, W) that `classify` gets wrong."""

    classify: nn.Module
    """Gives logits. It must run in evaluation mode, so that no batch-norm statistic changes."""
    norm: Norm
    epsilon: float

    def __post_init__(self) -> None:
        if self.norm not in ("l2", "linf"):
            raise AcclimateError(f"Unknown attack {self.norm!r}. Choose l2 or linf.")

    def pgd(
        self,
        images: Tensor,
        labels: Tensor,
        steps: int,
        size: float | None,
        random_start: bool = False,
    ) -> Tensor:
        """Return the images after `steps` steps of `size` that raise the loss."""
        if self.epsilon == 0:
            return images
        moved, size = self._start(images, random_start), size or 2 * self.epsilon / steps
        in_float32 = torch.autocast(images.device.type, enabled=False)
        with evaluating(self.classify), torch.enable_grad(), in_float32:
            for _ in range(steps):
                logits = self.classify(moved.requires_grad_())
                moved = self._project(self._ascend(logits, labels, moved, size), images)
        return moved

    def survivors(self, images: Tensor, labels: Tensor, steps: int, restarts: int) -> Tensor:
        """Return the positions of the images classified correctly at every step of every attempt.

        The first attempt starts from the clean image and the restarts from random points. An image
        leaves the batch once it is fooled, so weak models cost little to attack.
        """
        alive = torch.arange(len(images), device=images.device)
        for attempt in range(1 + restarts):
            moved = self._start(images[alive], at_random=attempt > 0)
            for step in range(steps + 1):
                with torch.set_grad_enabled(step < steps):
                    logits = self.classify(moved.requires_grad_())
                    if step < steps:
                        # Long steps explore the ball, short ones settle on its edge.
                        size = self.epsilon * (0.5 - 0.45 * step / steps)
                        moved = self._ascend(logits, labels[alive], moved, size)
                holds = logits.argmax(1) == labels[alive]
                alive = alive[holds]
                if not len(alive):
                    return alive
                moved = self._project(moved.detach()[holds], images[alive])
        return alive

    def _start(self, images: Tensor, at_random: bool) -> Tensor:
        if not at_random:
            return self._project(images.clone(), images)
        if self.norm == "linf":
            change = torch.empty_like(images).uniform_(-self.epsilon, self.epsilon)
        else:
            direction = torch.randn_like(images)
            lengths = _lengths(direction)
            change = direction * (self.epsilon * torch.rand_like(lengths) / lengths)
        return self._project(images + change, images)

    def _project(self, moved: Tensor, images: Tensor) -> Tensor:
        """Bring `moved` back, in place, into the ball around `images` and into [0, 1]."""
        change = moved.sub_(images)
        if self.norm == "linf":
            change.clamp_(-self.epsilon, self.epsilon)
        else:
            change.mul_((self.epsilon / _lengths(change)).clamp_max_(1))
        return change.add_(images).clamp_(0, 1)

    def _ascend(self, logits: Tensor, labels: Tensor, moved: Tensor, size: float) -> Tensor:
        """Return `moved` after one step up the log-odds against its labels.

        Cross-entropy has a gradient in the same direction, but it underflows to zero on confident
        images, which would then look robust.
        """
        logits = logits.float()
        rivals = logits.masked_fill(F.one_hot(labels, logits.shape[1]).bool(), -torch.inf)
        log_odds = rivals.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]
        (gradient,) = torch.autograd.grad(log_odds.sum(), moved)
        direction = gradient.sign() if self.norm == "linf" else gradient / _lengths(gradient)
        return torch.add(moved.detach(), direction, alpha=size)
