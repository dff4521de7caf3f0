"""An image encoder that trains from scratch in seconds to minutes."""

import torch.nn.functional as F
from torch import Tensor, nn

WIDEST_GRID = 4


def _halving(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    # Pooling first leaves a quarter of the values to normalise, which is most of a CPU's work.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + F.relu(self.norm(self.convolution(maps)))


class SmallCNN(nn.Module):
    """Halves the picture down to a grid of 4 x 4 or less, then mixes the grid in one layer.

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
        self.even_contrast = even_contrast
        layers: list[nn.Module] = [_halving(channels, width, kernel=5)]
        self.grid, features = size // 2, 8 * width
        while self.grid > WIDEST_GRID:
            wider = min(2 * width, features)
            layers += [_halving(width, wider), *(_Residual(wider) for _ in range(depth - 1))]
            self.grid, width = self.grid // 2, wider
        self.levels = nn.Sequential(*layers)
        self.grid_features = grid_features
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
