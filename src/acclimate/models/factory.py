"""The model that a run starts from."""

import numpy as np
import torch

from acclimate.data.domains import Domains
from acclimate.data.prepare import InputFormat
from acclimate.models import backbones
from acclimate.models.model import Model, to_inputs
from acclimate.runtime.seeding import numpy_generator, seeded

STATISTICS_SAMPLE_VALUES = 5_000_000


def new_model(
    architecture: backbones.Architecture,
    weights: str | None,
    layout: InputFormat,
    domains: Domains,
    seed: int,
) -> Model:
    """`weights` names the pretrained backbone. Without it, input scaling comes from the source."""
    with seeded(seed, "model"):
        if weights:
            backbone = backbones.load_pretrained(weights, architecture, layout.shape)
        else:
            backbone = backbones.Backbone(architecture, backbones.build(architecture, layout.shape))
        model = Model(layout, architecture, backbone.encoder, domains.classes)
    model.encoder_is_pretrained = bool(weights)
    if backbone.statistics:
        mean, deviation = (torch.tensor(values).view(-1, 1, 1) for values in backbone.statistics)
        if layout.shape[-1] == 1:
            mean, deviation = mean.mean(), deviation.mean()
    elif architecture.name == "none":
        return model.eval()  # Heads on raw columns do their own scaling.
    else:
        count = max(64, STATISTICS_SAMPLE_VALUES // int(np.prod(layout.shape)))
        index = numpy_generator(seed, "statistics").permutation(len(domains.source))[:count]
        sample = to_inputs(domains.source.pool.take(index), model.device)
        axes = (0, 2, 3) if model.takes_images else (0,)
        deviation, mean = torch.std_mean(sample, axes, correction=0)
        deviation = torch.where(deviation > 1e-6 * mean.abs(), deviation, mean.abs().clamp_min(1))
        mean, deviation = mean.view_as(model.mean), deviation.view_as(model.mean)
    model.mean.copy_(mean)
    model.deviation.copy_(deviation)
    return model.eval()
