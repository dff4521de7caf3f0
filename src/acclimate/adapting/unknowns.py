"""`--unknown`: adapting without the items of unknown classes, then giving them their own label."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from acclimate.adapting.sampling import Witness
from acclimate.data.domains import Domains
from acclimate.data.sheets import OTHER
from acclimate.deep.inference import embedder as inference
from acclimate.deep.network import Network
from acclimate.geometry.shift import measure_shift
from acclimate.heads.open_set import OpenSet
from acclimate.learners.novelty import FEWEST_TARGET, fit_novelty, is_unknown
from acclimate.runs.summary import Estimate
from acclimate.selection.outputs import HeldOut, ModelOutputs
from acclimate.stages.state import State

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that each class means in the "
    "target what it means in the source. An unknown class that resembles a known one goes unseen, "
    "and a known one that has changed a great deal may be taken for unknown."
)

Seen = TypeVar("Seen", HeldOut, ModelOutputs)


class Screen:
    """What a model's features say about unknown classes."""

    def __init__(self, witness: Witness, model: Network) -> None:
        self.witness, self.model = witness, model
        self.outputs = outputs = witness.look(model)
        self.novelty = fit_novelty(outputs.source, witness.source.labels, outputs.target)
        self.share = float(
            is_unknown(self.novelty, outputs.target).sum() / max(1, len(outputs.target))
        )

    @cached_property
    def known(self) -> np.ndarray:
        """The positions in the target that may be learnt from: all, if hardly any would be left."""
        target, features = self.witness.domains.target, self.outputs.target
        if len(features) < len(target):
            features = inference.embed(self.model, target, "Looking for unknown classes")
        kept = np.flatnonzero(~is_unknown(self.novelty, features))
        return kept if len(kept) >= FEWEST_TARGET else np.arange(len(target))

    def opened(self, model: Network, same_features: bool) -> Network:
        """With (other) among its classes."""
        novelty = (self if same_features else Screen(self.witness, model)).novelty
        model = copy.deepcopy(model)
        model.classes = classes = tuple(dict.fromkeys([*model.classes, OTHER]))
        head = OpenSet([model.head, copy.deepcopy(novelty)], len(classes), classes.index(OTHER))
        model.head = head.to(model.device).eval()
        if weights := model.decision.weights:
            weights += (_usual_weight(weights),) * (len(classes) - len(weights))
            model.decision = model.decision.model_copy(update={"weights": weights})
        return model

    def estimate(self, on_known: Estimate) -> Estimate:
        """As many unknown items may have been missed as found, and half the found may be known."""
        share, (low, high) = self.share, on_known.interval
        low = max(0, 1 - 2 * share) * low + share / 2
        accuracy = (1 - share) * on_known.accuracy + 0.75 * share
        return Estimate(accuracy=accuracy, interval=(low, (1 - share) * high + share))


def _usual_weight(weights: tuple[float, ...]) -> float:
    return float(f"{1 / np.mean(np.reciprocal(weights)):.3g}")


def widened(seen: Seen, classes: int) -> Seen:
    """With no probability for the classes that were added."""
    added = classes - seen.probabilities.shape[1]
    return replace(seen, probabilities=np.pad(seen.probabilities, ((0, 0), (0, added))))


def on_known_items(base: State, domains: Domains, outputs: ModelOutputs) -> State:
    """The reference measured its shift against the whole target, unknown classes and all."""
    if base.reference is None:
        return replace(base, domains=domains)
    problem = replace(base.reference.problem, target=outputs.target)
    shift = measure_shift(problem.source, problem.target, problem.measured)
    reference = replace(base.reference, problem=problem, shift=shift)
    return replace(base, domains=domains, reference=reference)
