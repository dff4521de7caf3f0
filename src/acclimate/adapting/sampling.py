"""Gathering what the verdict is told about the models."""

import numpy as np

from acclimate.data.domains import Domains
from acclimate.deep.inference import embedder as inference
from acclimate.deep.network import Network
from acclimate.recipe.plan import VERDICT_ITEMS
from acclimate.selection.outputs import HeldOut, ModelOutputs
from acclimate.stages.logistic import cross_validated
from acclimate.stages.state import State, source_sample

FEWEST_HELD_OUT = 10


class Witness:
    """Looks at models through one fixed sample of each domain."""

    def __init__(self, domains: Domains, seed: int) -> None:
        self.domains = domains
        self.source = source_sample(domains.source, VERDICT_ITEMS, seed)
        self.target = domains.target.select(np.arange(min(VERDICT_ITEMS, len(domains.target))))

    def look(self, model: Network) -> ModelOutputs:
        source = inference.embed(model, self.source.pool, "Embedding the source")
        target = inference.embed(model, self.target, "Embedding the target")
        return ModelOutputs(source, target, inference.classify(model, target))

    def held_out(self, start: Network, base: State) -> HeldOut:
        validation = self.domains.validation
        if base.reference:
            return HeldOut(base.reference.held_out, base.reference.held_out_labels)
        if len(validation) >= FEWEST_HELD_OUT:
            return HeldOut(inference.probabilities(base.model, validation.pool), validation.labels)
        # A trained encoder has learnt these very labels, so only the untrained one is a fair test.
        features, labels = inference.embed(start, self.source.pool), self.source.labels
        return HeldOut(cross_validated(features, labels, len(start.classes)), labels)
