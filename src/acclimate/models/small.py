"""Encoders that train from scratch in seconds to minutes."""

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = _convolution(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.body.forward(maps)  # type: ignore[no-any-return]


class _EvenContrast(nn.Module):
    """Removes each image's overall colour and contrast, so that faint marks count in full."""

    def forward(self, images: Tensor) -> Tensor:
        centred = images - images.mean((2, 3), keepdim=True)
        return centred * (centred.square().mean((1, 2, 3), keepdim=True) + 0.01).rsqrt()


def small_cnn(channels: int, size: int, width: int, depth: int, even_contrast: bool = False) -> nn.Module:
    """Halve the picture until it is 4 px or so across, with `depth` residual layers a level.

    It strides from the first layer: on a CPU, full-size feature maps cost more in memory
    traffic than they return in accuracy.
    """
    layers: list[nn.Module] = [_convolution(channels, width, stride=2, kernel=5)]
    side, widest = (size + 1) // 2, 8 * width
    while len(layers) == 1 or side > 5:
        wider = min(2 * width, widest)
        layers += [_convolution(width, wider, stride=2), *(_Residual(wider) for _ in range(depth))]
        side, width = (side + 1) // 2, wider
    first = _EvenContrast() if even_contrast else nn.Identity()
    return nn.Sequential(first, *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def mlp(features: int, width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (features, *[width] * (depth - 1)):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers)
