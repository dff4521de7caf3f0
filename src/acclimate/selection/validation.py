"""Gathering what can be known of each adapter without target labels. It decides nothing."""

from dataclasses import replace

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.class_priors import ClassPriors, explained_by_priors
from acclimate.geometry.priors import class_overlap, likeliest_priors, priors_differ
from acclimate.learners.base import CrossFit
from acclimate.learners.feature_set import FeatureSet
from acclimate.learners.linear import cross_validated
from acclimate.selection.delivery import Validation
from acclimate.selection.outputs import HeldOut
from acclimate.selection.scenarios import Scenario, Scenarios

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
