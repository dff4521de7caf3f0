"""Gathering what can be known of each adapter without target labels. It decides nothing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.reweighting import ClassPriors, explained_by_priors
from acclimate.adapters.scaling import to_source_units
from acclimate.data.domains import FROM_TARGET
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet
from acclimate.models.learners.linear import cross_validated
from acclimate.models.priors import class_overlap, likeliest_priors, priors_differ, resampled
from acclimate.selection.delivery import Validation
from acclimate.selection.verdict import HeldOut

# Simulated shifts, cut from source items that the source-only model has not seen.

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


# Gathering what can be known of each adapter without target labels. It decides nothing.

OVERLAP_SAMPLE = 1500
HANDICAP, MANY_FEATURES = 0.25, 100
"""With many features, a scenario's small target hampers self-training. There, and beyond noise,
a candidate may trail by this share of the source-only model's own errors."""


def first_diagnosis(data: FeatureSet, held_out: HeldOut, on_target: np.ndarray) -> Diagnosis:
    """The part that needs no simulation, which is all that a trained network can be given."""
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=data.shift.significant or priors_differ(held_out.probabilities, on_target),
        overlap=class_overlap(held_out.probabilities, held_out.labels, data.source_priors),
        priors_stated=data.stated_priors is not None,
        outside=data.shift.outside,
    )


def diagnose(fit: CrossFit, scenarios: Scenarios) -> Diagnosis:
    data, on_target = fit.data, fit.head.probabilities(fit.data.target)
    found = first_diagnosis(data, HeldOut(fit.held_out, fit.held_out_labels), on_target)
    if not scenarios:
        return replace(found, can_validate=False)
    if data.groups is not None:  # A held-out group's shift is no overlap of the classes.
        some = data.sampled(OVERLAP_SAMPLE)
        by_row = cross_validated(some.source, some.labels, some.classes)
        overlap = class_overlap(by_row, some.labels, some.source_priors)
        found = replace(found, overlap=min(found.overlap, overlap))
    priors = data.stated_priors
    if priors is None:
        priors = likeliest_priors(on_target, data.source_priors)
    corrected = ClassPriors().preview(data, fit.head)
    plain, moved = (
        np.mean([scenario.score(scenario.before) for scenario in scenarios[kind]])
        for kind in ("plain", "moved")
    )
    return replace(
        found,
        explained_by_priors=explained_by_priors(data, priors),
        changed_by_priors=float(np.mean(corrected.argmax(1) != on_target.argmax(1))),
        trouble=float(max(plain - moved, fit.held_out.max(1).mean() - on_target.max(1).mean())),
    )


def _gain(adapter: Adapter, scenarios: list[Scenario]) -> tuple[float, float]:
    """The adapter's mean gain over the source-only model, and about its standard error."""
    gains, changed, items = [], 0, 0
    for scenario in scenarios:
        after = adapter.preview(scenario.data, scenario.source_only)
        gains.append(scenario.score(after) - scenario.score(scenario.before))
        changed += np.sum(after.argmax(1) != scenario.before.argmax(1))
        items += len(after)
    return float(np.mean(gains)), float(np.sqrt(changed + 1) / items)


def validate(adapter: Adapter, fit: CrossFit, scenarios: Scenarios) -> Validation:
    found = {kind: _gain(adapter, some) for kind, some in scenarios.items()}
    error = 1 - fit.data.score(fit.held_out, fit.held_out_labels)
    is_hampered = fit.data.measured.sum() >= MANY_FEATURES
    allowance = float(is_hampered * HANDICAP * error + 2 * found["plain"][1])
    return Validation({kind: gain for kind, (gain, _) in found.items()}, allowance)
