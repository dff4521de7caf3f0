"""An image encoder that trains from scratch in seconds to minutes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDEST_GRID = 4


class _PixelGradient(torch.autograd.Function):
    """Passes a convolution's output on, and gives its input the gradient by a quicker route.

    A CPU's kernels fill their vector lanes with output channels, and pixels have three at most.
    Solving for each 2 x 2 block of pixels at once makes that twelve.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, images: Tensor, weight: Tensor) -> Tensor:
        return maps.view_as(maps)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        context.save_for_backward(inputs[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        kernel = context.saved_tensors[0].flip(2, 3).transpose(0, 1).to(gradient.dtype)
        corners = [F.pad(kernel, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
        kernels = torch.stack(corners, 1).flatten(0, 1)
        blocks = F.conv2d(gradient, kernels, stride=2, padding=kernel.shape[-1] // 2)
        return gradient, F.pixel_shuffle(blocks, 2), None


class _OnPixels(nn.Conv2d):
    """The first convolution. Attacks need the gradient of its input, which is slow on a CPU."""

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and images.is_cpu) or any(n % 2 for n in images.shape[-2:]):
            return super().forward(images)
        return _PixelGradient.apply(super().forward(images.detach()), images, self.weight)


def _halving(convolution: nn.Conv2d) -> nn.Sequential:
    # Pooling first leaves a quarter of the values to normalise, which is most of a CPU's work.
    norm = nn.BatchNorm2d(convolution.out_channels)
    return nn.Sequential(convolution, nn.MaxPool2d(2), norm, nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + F.relu(self.norm(self.convolution(maps)))


class SmallCNN(nn.Module):
    """Halves the image down to a grid of 4 x 4 or less, then mixes the grid in one layer.

    Each level after the first has `depth` convolutions. With `even_contrast`, each image's
    overall colour and contrast are removed first, so that faint marks count in full. With
    `grid_features` the grid itself is the output: the mixing layer keeps little but the classes
    that it was trained on, so it transfers badly.
    """

    def __init__(
        self,
        channels: int,
        size: int,
        width: int,
        depth: int,
        even_contrast: bool,
        grid_features: bool = False,
    ) -> None:
        super().__init__()
        self.even_contrast, self.grid_features = even_contrast, grid_features
        layers: list[nn.Module] = [_halving(_OnPixels(channels, width, 5, padding=2, bias=False))]
        self.grid, features = size // 2, 8 * width
        while self.grid > WIDEST_GRID:
            wider = min(2 * width, features)
            layers.append(_halving(nn.Conv2d(width, wider, 3, padding=1, bias=False)))
            layers += [_Residual(wider) for _ in range(depth - 1)]
            self.grid, width = self.grid // 2, wider
        self.levels = nn.Sequential(*layers)
        if not grid_features:
            self.mix = nn.Linear(width * self.grid**2, features, bias=False)
            self.norm = nn.BatchNorm1d(features)

    def forward(self, images: Tensor) -> Tensor:
        if self.even_contrast:
            images = images - images.mean((2, 3), keepdim=True)
            images = images * (images.square().mean((1, 2, 3), keepdim=True) + 0.01).rsqrt()
        maps = self.levels(images)
        if maps.shape[-1] != self.grid:  # Multi-crop's small views.
            maps = F.interpolate(maps, (self.grid, self.grid))
        cells = maps.permute(0, 2, 3, 1).flatten(1)
        return cells if self.grid_features else F.relu(self.norm(self.mix(cells)))
