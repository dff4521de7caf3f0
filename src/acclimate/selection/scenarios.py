"""Simulated shifts, cut from source items that the source-only model has not seen."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acclimate.adapters.domain_scaling import to_source_units
from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.priors import resampled
from acclimate.heads.base import Head
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet

ENOUGH_ITEMS, MOST_ITEMS = 250, 600
ITEMS_PER_CLASS = 20
SKEW = 2.0
"""Classes become up to this many times more or less common."""


@dataclass(frozen=True)
class Scenario:
    data: FeatureSet
    source_only: Head
    truth: np.ndarray
    """The labels of its target."""

    @cached_property
    def before(self) -> np.ndarray:
        return self.data.predict(self.source_only, self.data.target)

    def score(self, predictions: np.ndarray) -> float:
        return self.data.score(predictions, self.truth)


Scenarios = dict[str, list[Scenario]]
"""By kind. It is empty if the source has too few items."""


def simulate_shifts(fit: CrossFit) -> Scenarios:
    """Held-out items as they are, with skewed class priors, and moved as the target has moved."""
    whole, scenarios = fit.data, Scenarios()
    generator = np.random.default_rng(whole.seed)
    scales, offsets = to_source_units(whole)
    # A target is one domain, so of several sources only the largest plays it.
    largest = np.bincount(whole.sample_domain[whole.sample_domain != FROM_TARGET]).argmax()
    for fold, head in zip(fit.folds, fit.fold_heads, strict=True):
        held = generator.permutation(fold[whole.sample_domain[fold] == largest])
        held = held[: max(MOST_ITEMS, min(ITEMS_PER_CLASS * whole.classes, 5 * MOST_ITEMS))]
        rest, rows, truth = whole.without(fold), whole.source[held], whole.labels[held]
        if len(np.unique(truth)) < 2 or not rest.source_priors.all():
            continue
        tilt = SKEW ** generator.permutation(np.linspace(-1, 1, whole.classes))
        skews = [resampled(truth, whole.source_priors * tilt**way, generator) for way in (1, -1)]
        targets = [
            ("plain", rows, truth),
            *(("skewed", rows[skew], truth[skew]) for skew in skews),
            ("moved", ((rows - offsets[-1]) / scales[-1]).astype(np.float32), truth),
        ]
        for kind, target, labels in targets:
            priors = np.bincount(labels, minlength=whole.classes) / len(labels)
            stated = None if whole.stated_priors is None else priors
            data = replace(rest, target=target, stated_priors=stated)
            scenarios.setdefault(kind, []).append(Scenario(data, head, labels))
        if sum(len(scenario.truth) for scenario in scenarios["plain"]) >= ENOUGH_ITEMS:
            break
    return scenarios
