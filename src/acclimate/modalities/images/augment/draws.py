"""Per-image random parameters.

They are drawn on the CPU: choosing which images an operation applies to then never makes the
host wait for an accelerator.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count).uniform_(low, high)


def chance(count: int, probability: float) -> Tensor:
    return torch.rand(count) < probability


def beside(values: Tensor, images: Tensor) -> Tensor:
    # CUDA stages ordinary memory before it returns. MPS may read it after it has been freed.
    return values.to(images.device, non_blocking=images.device.type == "cuda")


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """(N,) to (N, 1, 1, 1) on the images' device."""
    return beside(values, images).view(-1, 1, 1, 1)


def apply_where(
    images: Tensor, chosen: Tensor, operation: Callable[..., Tensor], *parameters: Tensor
) -> None:
    """Replace the chosen images by `operation(images, *parameters)`, in place."""
    (index,) = chosen.numpy().nonzero()  # NumPy is quicker on tiny arrays.
    if len(index):
        on_device = beside(torch.from_numpy(index), images)
        own = (torch.from_numpy(values.numpy()[index]) for values in parameters)
        images.index_copy_(0, on_device, operation(images.index_select(0, on_device), *own))
