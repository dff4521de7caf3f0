"""Make-believe targets, cut from source items that the reference has not seen."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import nn

from acclimate.adapters.corrections import to_source_units
from acclimate.adapters.registry import Candidate
from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.priors import resampled
from acclimate.learners.feature_set import FeatureSet, probabilities
from acclimate.learners.source_only import SourceOnly, without

ENOUGH_ITEMS, MOST_ITEMS = 250, 600
ITEMS_PER_CLASS = 20
SKEW = 2.0
"""Classes become up to this many times more or less common."""

Kind = Literal["plain", "skewed", "moved"]


@dataclass(frozen=True)
class Scenario:
    kind: Kind
    problem: FeatureSet
    reference: nn.Module
    truth: np.ndarray
    before: np.ndarray
    """The reference's probabilities."""

    def score(self, probabilities: np.ndarray) -> float:
        return self.problem.score(probabilities, self.truth)


def make_scenarios(reference: SourceOnly) -> list[Scenario]:
    """Held-out items as they are, with skewed class shares, and moved as the target has moved."""
    whole, scenarios = reference.problem, list[Scenario]()
    generator = np.random.default_rng(whole.seed)
    scales, offsets = to_source_units(whole)
    # A target is one domain, so of several sources only the largest plays it.
    origin = np.bincount(whole.sample_domain[whole.sample_domain != FROM_TARGET]).argmax()
    for fold in reference.folds:
        held = generator.permutation(fold.held[whole.sample_domain[fold.held] == origin])
        held = held[: max(MOST_ITEMS, min(ITEMS_PER_CLASS * whole.classes, 5 * MOST_ITEMS))]
        rest, rows, truth = without(whole, fold.held), whole.source[held], whole.labels[held]
        if len(np.unique(truth)) < 2 or not rest.source_priors.all():
            continue
        tilt = SKEW ** generator.permutation(np.linspace(-1, 1, whole.classes))
        skews = [resampled(truth, whole.source_priors * tilt**way, generator) for way in (1, -1)]
        targets: list[tuple[Kind, np.ndarray, np.ndarray]] = [
            ("plain", rows, truth),
            ("skewed", rows[skews[0]], truth[skews[0]]),
            ("skewed", rows[skews[1]], truth[skews[1]]),
            ("moved", ((rows - offsets[-1]) / scales[-1]).astype(np.float32), truth),
        ]
        for kind, target, labels in targets:
            priors = np.bincount(labels, minlength=whole.classes) / len(labels)
            stated = None if whole.stated_priors is None else priors
            problem = replace(rest, target=target, stated_priors=stated)
            scenarios.append(
                Scenario(kind, problem, fold.head, labels, probabilities(fold.head, target))
            )
        if (
            sum(len(scenario.truth) for scenario in scenarios if scenario.kind == "plain")
            >= ENOUGH_ITEMS
        ):
            break
    return scenarios


def lead(candidate: Candidate, scenarios: list[Scenario]) -> tuple[float, float]:
    """The candidate's mean lead over the reference, and about its standard error."""
    leads, changed, items = [], 0, 0
    for scenario in scenarios:
        after = candidate.rehearse(scenario.problem, scenario.reference)
        leads.append(scenario.score(after) - scenario.score(scenario.before))
        changed += np.sum(after.argmax(1) != scenario.before.argmax(1))
        items += len(after)
    return float(np.mean(leads)), float(np.sqrt(changed + 1) / items)
