"""A head for each group of the target, and a gate that tells an item's group from its features."""

from dataclasses import dataclass

from acclimate.heads.base import Array, Head, compressed, library, softmax


def gate_inputs(features: Array, centre: Array, scale: Array) -> Array:
    """Absolute values expose groups that differ in spread."""
    deviations = compressed((features - centre) * scale)
    return library(features).concatenate([deviations, abs(deviations)], 1)


@dataclass(eq=False)
class Gated(Head):
    """Its first part is the gate. Going by features, it needs no group's name to predict."""

    kind = "gated"

    centre: Array
    scale: Array

    def scores(self, features: Array) -> Array:
        gate, *heads = self.parts
        shares = softmax(gate.scores(gate_inputs(features, self.centre, self.scale)))
        each = [shares[:, n : n + 1] * head.scores(features) for n, head in enumerate(heads)]
        return library(features).stack(each).sum(0)
