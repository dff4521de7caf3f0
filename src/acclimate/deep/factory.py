"""The network that a run starts from."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.deep.backbones import Backbone
from acclimate.deep.network import Network
from acclimate.deep.two_part import TwoPartEncoder
from acclimate.models.formats import InputFormat
from acclimate.runtime.seeding import numpy_generator
from acclimate.runtime.torch_seeding import seeded

STATISTICS_SAMPLE_VALUES = 5_000_000


def _source_statistics(model: Network, domains: Domains, seed: int) -> tuple[Tensor, Tensor] | None:
    count = max(64, STATISTICS_SAMPLE_VALUES // int(np.prod(model.layout.shape)))
    index = numpy_generator(seed, "statistics").permutation(len(domains.source))[:count]
    measured = model.layout.measure_scaling(model.to_inputs(domains.source.pool.take(index)))
    if measured is None:
        return None
    deviation, mean = measured
    deviation = torch.where(deviation > 1e-6 * mean.abs(), deviation, mean.abs().clamp_min(1))
    return mean.view_as(model.mean), deviation.view_as(model.mean)


def new_network(
    make_backbone: Callable[[], Backbone],
    pretrained: bool,
    layout: InputFormat,
    domains: Domains,
    seed: int,
) -> Network:
    """Input scaling comes from the backbone if it states any, and otherwise from the source."""
    with seeded(seed, "model"):
        backbone = make_backbone()
        if isinstance(backbone.encoder, TwoPartEncoder):
            backbone.encoder.fit(domains)
        model = Network(layout, backbone.architecture, backbone.encoder, domains.classes)
    model.encoder_is_pretrained = pretrained
    if statistics := backbone.statistics or _source_statistics(model, domains, seed):
        model.mean.copy_(statistics[0])
        model.deviation.copy_(statistics[1])
    return model.eval()
