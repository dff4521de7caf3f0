"""`--unknown`: adapting without the items of unknown classes, then giving them their own label."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from acclimate.adapting.outcome import Outcome
from acclimate.adapting.sampling import Samples
from acclimate.data.sheets import OTHER
from acclimate.heads.base import padded
from acclimate.heads.open_set import Novelty, OpenSet
from acclimate.learners.novelty import FEWEST_TARGET, fit_novelty, is_unknown
from acclimate.models.model import Model
from acclimate.runs.summary import Estimate
from acclimate.selection.outputs import HeldOut, ModelOutputs
from acclimate.tasks.classification.task import Classification

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that each class means in the "
    "target what it means in the source. An unknown class that resembles a known one goes unseen, "
    "and a known one that has changed a great deal may be taken for unknown."
)

Seen = TypeVar("Seen", HeldOut, ModelOutputs)


def _widened(seen: Seen, classes: int) -> Seen:
    """With no probability for the classes that were added."""
    return replace(seen, probabilities=padded(seen.probabilities, classes))


@dataclass
class NoveltyScreen:
    """What a model's features say about unknown classes."""

    samples: Samples
    model: Model

    @cached_property
    def outputs(self) -> ModelOutputs:
        return self.samples.outputs(self.model)

    @cached_property
    def novelty(self) -> Novelty:
        return fit_novelty(self.outputs.source, self.samples.source.labels, self.outputs.target)

    @cached_property
    def share(self) -> float:
        features = self.outputs.target
        return float(is_unknown(self.novelty, features).sum() / max(1, len(features)))

    @cached_property
    def known(self) -> np.ndarray:
        """The positions in the target that may be learnt from: all, if hardly any would be left."""
        target, features = self.samples.domains.target, self.outputs.target
        if len(features) < len(target):
            features = self.model.encoder.embed(target, "Looking for unknown classes")
        kept = np.flatnonzero(~is_unknown(self.novelty, features))
        return kept if len(kept) >= FEWEST_TARGET else np.arange(len(target))

    def _with_other(self, model: Model) -> Model:
        screen = self if model.encoder is self.model.encoder else NoveltyScreen(self.samples, model)
        classes, decision = tuple(dict.fromkeys([*model.classes, OTHER])), model.decision
        if weights := decision.weights:
            usual = float(f"{1 / np.mean(np.reciprocal(weights)):.3g}")
            weights += (usual,) * (len(classes) - len(weights))
            decision = decision.model_copy(update={"weights": weights})
        marker = [float(name == OTHER) for name in classes]
        head = OpenSet(marker, parts=(model.head, screen.novelty))
        return Model(model.encoder, head, Classification(classes, decision))

    def _estimate(self, on_known: Estimate) -> Estimate:
        """As many unknown items may have been missed as found, and half the found may be known."""
        share, (low, high) = self.share, on_known.interval
        low = max(0, 1 - 2 * share) * low + share / 2
        accuracy = (1 - share) * on_known.accuracy + 0.75 * share
        return Estimate(accuracy=accuracy, interval=(low, (1 - share) * high + share))

    def opened(self, outcome: Outcome) -> Outcome:
        """From models fitted on the known items to models for the whole target."""
        baseline, adapted = self._with_other(outcome.baseline), outcome.adapted
        if adapted:
            adapted = baseline if adapted is outcome.baseline else self._with_other(adapted)
        estimates = {name: self._estimate(one) for name, one in outcome.verdict.estimates.items()}
        classes, chosen = len(baseline.classes), outcome.pseudo_labels
        held_out, comparison = _widened(outcome.held_out, classes), outcome.comparison
        if comparison:
            old, new = (_widened(one, classes) for one in (comparison.baseline, comparison.adapted))
            comparison = replace(comparison, baseline=old, adapted=new, held_out=held_out)
        return replace(
            outcome,
            baseline=baseline,
            adapted=adapted,
            verdict=replace(outcome.verdict, estimates=estimates, assumptions=None),
            held_out=held_out,
            comparison=comparison,
            learnt_from=self.known,
            pseudo_labels=chosen and replace(chosen, positions=self.known[chosen.positions]),
        )
