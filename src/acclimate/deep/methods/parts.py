"""Pieces that several methods are built from."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from acclimate.deep.training.method import Metrics


def projector(*widths: int) -> nn.Sequential:
    """The MLP that contrastive losses look through. It is dropped when the stage ends."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def projector_width(encoder_width: int) -> int:
    """The papers' 2,048 for a ResNet, and less where it would outweigh the encoder."""
    return max(128, min(2048, 4 * encoder_width))


def full_precision(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def spread(features: Tensor) -> Metrics:
    return {"feature_spread": features.detach().float().std(0, correction=0).mean()}


def accuracy(logits: Tensor, labels: Tensor) -> Metrics:
    return {"source_accuracy": (logits.argmax(1) == labels).float().mean()}
