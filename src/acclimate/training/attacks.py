"""Projected gradient descent on inputs that lie in [0, 1], such as pixels."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Norm = Literal["l2", "linf"]
Classify = Callable[[Tensor], Tensor]


def _lengths(vectors: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(
        vectors, dim=tuple(range(1, vectors.ndim)), keepdim=True
    )
    return lengths.clamp_min(1e-30)


def _project(moved: Tensor, images: Tensor, norm: Norm, epsilon: float) -> Tensor:
    change = moved.sub_(images)
    if norm == "linf":
        change.clamp_(-epsilon, epsilon)
    else:
        change.mul_((epsilon / _lengths(change)).clamp_max_(1))
    return change.add_(images).clamp_(0, 1)


def _random_point(images: Tensor, norm: Norm, epsilon: float) -> Tensor:
    if norm == "linf":
        return images + torch.empty_like(images).uniform_(-epsilon, epsilon)
    direction = torch.randn_like(images)
    lengths = _lengths(direction)
    return images + direction * (epsilon * torch.rand_like(lengths) / lengths)


def _ascend(logits: Tensor, labels: Tensor, moved: Tensor, norm: Norm, step_size: float) -> Tensor:
    # The log-odds against the label has the same gradient direction as cross-entropy, which
    # underflows to zero on confident images and would make them look robust.
    logits = logits.float()
    rivals = logits.masked_fill(F.one_hot(labels, logits.shape[1]).bool(), -torch.inf)
    log_odds = rivals.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]
    (gradient,) = torch.autograd.grad(log_odds.sum(), moved)
    direction = gradient.sign() if norm == "linf" else gradient / _lengths(gradient)
    return torch.add(moved.detach(), direction, alpha=step_size)


def pgd(
    classify: Classify,
    images: Tensor,
    labels: Tensor,
    norm: Norm,
    epsilon: float,
    steps: int,
    step_size: float,
    random_start: bool = False,
) -> Tensor:
    """Images within `epsilon` of `images` (N, C, H, W) on which the loss is high.

    `classify` must be in evaluation mode, so that no batch-norm statistic moves.
    """
    if epsilon == 0:
        return images
    start = _random_point(images, norm, epsilon) if random_start else images.clone()
    moved = _project(start, images, norm, epsilon)
    with torch.enable_grad(), torch.autocast(images.device.type, enabled=False):
        for _ in range(steps):
            logits = classify(moved.requires_grad_())
            moved = _project(_ascend(logits, labels, moved, norm, step_size), images, norm, epsilon)
    return moved


def survivors(
    classify: Classify,
    images: Tensor,
    labels: Tensor,
    norm: Norm,
    epsilon: float,
    steps: int,
    restarts: int,
) -> Tensor:
    """Positions of the images classified rightly at every step of every attempt.

    The first attempt starts from the clean image and the restarts from random points. An image
    leaves the batch once it is fooled, so weak models cost little to attack.
    """
    alive = torch.arange(len(images), device=images.device)
    for attempt in range(1 + restarts):
        start = _random_point(images[alive], norm, epsilon) if attempt else images[alive]
        moved = _project(start, images[alive], norm, epsilon)
        for step in range(steps + 1):
            with torch.set_grad_enabled(step < steps):
                logits = classify(moved.requires_grad_())
                if step < steps:
                    # Long steps explore the ball, short ones settle on its edge.
                    step_size = epsilon * (0.5 - 0.45 * step / steps)
                    moved = _ascend(logits, labels[alive], moved, norm, step_size)
            holds = logits.argmax(1) == labels[alive]
            alive = alive[holds]
            if not len(alive):
                return alive
            moved = _project(moved.detach()[holds], images[alive], norm, epsilon)
    return alive
