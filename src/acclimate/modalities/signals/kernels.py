"""Random convolutions, after ROCKET (Dempster, Petitjean and Webb 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAPS = 9


class RandomKernels(nn.Module):
    """(N, channels, T) -> (N, count, ceil(T / stride)). They are saved with the model.

    Half the kernels read one channel, and the others up to `mixed`; with None, each reads all.
    """

    weight: Tensor

    def __init__(
        self, channels: int, count: int, dilation: int, stride: int, mixed: int | None
    ) -> None:
        super().__init__()
        self.dilation, self.stride = dilation, stride
        weight = torch.randn(count, channels, TAPS)
        weight -= weight.mean(2, keepdim=True)
        if mixed:
            read = torch.randint(1, mixed + 1, (count, 1)).where(torch.rand(count, 1) < 0.5, 1)
            weight *= (torch.rand(count, channels).argsort(1) < read)[..., None]
        self.register_buffer("weight", F.normalize(weight.flatten(1)).view_as(weight))

    def forward(self, values: Tensor) -> Tensor:
        margin = TAPS // 2 * self.dilation
        return F.conv1d(values, self.weight, None, self.stride, margin, self.dilation)
