"""The candidates for a target, and what is known about each before the target's own checks.

`assess` gathers this evidence and decides nothing. A classifier gets the average, unless the
diagnosis speaks against it. A model of a number has no such average, so its adapters are tested
under simulated shifts, in which held-out source items play the target.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from acclimate.adapters import scaling
from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.reweighting import ClassPriors, explained_by_priors, importance_weights
from acclimate.adapters.space import USUAL_WHITENING, Space, usual_components
from acclimate.models.feature_space import FEWEST_TARGET, SAMPLE_ITEMS, SMALL_SAMPLE
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet, HeldOut
from acclimate.models.priors import class_overlap, likeliest_priors, priors_differ
from acclimate.models.tasks.regression import as_regression, losses
from acclimate.selection import delivery
from acclimate.selection.delivery import STANDARD_ERRORS, Candidate, Validation
from acclimate.selection.regression import misleading, unfamiliar_moves

if TYPE_CHECKING:
    from acclimate.selection.groups import GroupValidation


@dataclass(frozen=True)
class Scenario:
    """A target whose labels are known, with a source-only model that has not seen it."""

    data: FeatureSet
    source_only: Head
    truth: np.ndarray
    _previews: dict[Adapter, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, rest: FeatureSet, head: Head, rows: np.ndarray, truth: np.ndarray) -> Self:
        return cls(replace(rest, target=rows.astype(np.float32, copy=False)), head, truth)

    @cached_property
    def before(self) -> np.ndarray:
        return self.data.predict(self.source_only, self.data.target)

    def predictions(self, adapter: Adapter | None) -> np.ndarray:
        """Return an adapter's predictions, or for None those of the source-only model.

        Nothing can be adapted from source items that lack a class.
        """
        if adapter is None or (self.data.task.classes and not self.data.source_priors.all()):
            return self.before
        if isinstance(adapter, scaling.Halfway):
            return np.asarray(self.before + self.predictions(adapter.whole)) / 2
        if adapter not in self._previews:
            self._previews[adapter] = adapter.preview(self.data, self.source_only)
        return self._previews[adapter]

    def score(self, adapter: Adapter | None = None) -> float:
        return self.data.score(self.predictions(adapter), self.truth)

    def gain(self, adapter: Adapter) -> float:
        return self.score(adapter) - self.score()


Scenarios = dict[str, list[Scenario]]
"""By kind of shift. It is empty if the source has too few items."""


# Classes.


def _linear_overlap(data: FeatureSet) -> float:
    """Return the overlap of the classes, for the ridge classifiers that the average builds on."""
    space = Space.of(data.sampled(SAMPLE_ITEMS), usual_components(data.labels))
    space, even = space.whitened(USUAL_WHITENING), np.ones(data.classes)
    return class_overlap(space.labelled @ space.discriminant, space.labels, even)


def is_shifted(data: FeatureSet, held_out: HeldOut, on_target: np.ndarray) -> bool:
    return data.shift.significant or priors_differ(held_out.probabilities, on_target)


def diagnose_classes(fit: CrossFit) -> Diagnosis:
    """Return how the target differs from the source, for a classifier."""
    data, on_target = fit.data, fit.head.probabilities(fit.data.target)
    held_out, overlap = HeldOut(fit.held_out, fit.held_out_labels), 0.0
    if data.columns is not None:
        overlap = _linear_overlap(data)
        if data.groups is None:  # A held-out group's shift is no overlap of the classes.
            overlap = max(overlap, class_overlap(fit.held_out, held_out.labels, data.source_priors))
    priors = likeliest_priors(on_target, data.source_priors)
    corrected = ClassPriors().preview(data, fit.head)
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=is_shifted(data, held_out, on_target),
        overlap=overlap,
        explained_by_priors=explained_by_priors(data, priors),
        changed_by_priors=float(np.mean(corrected.argmax(1) != on_target.argmax(1))),
    )


# Numbers.


def number_scenarios(fit: CrossFit, moves: np.ndarray | None) -> Scenarios:
    """Return held-out items under the kind of shift that the target shows.

    With `moves` they are as another instrument would show them. Without, they are drawn in the
    target's proportions.
    """
    whole, scenarios, count = fit.data, Scenarios(), 0
    for number, (fold, head) in enumerate(zip(fit.folds, fit.fold_heads, strict=True)):
        held, rest = fold[:SAMPLE_ITEMS], whole.without(fold)
        if moves is None:
            chances = importance_weights(whole, whole.source[held]) / len(held)
            drawn = np.random.default_rng(whole.seed).choice(held, SAMPLE_ITEMS, p=chances)
            targets = [("reweighted", drawn, 0)]
        else:
            turn = np.roll(moves, -4 * number, 0)[:4]
            targets = [("plain", held, 0), *(("moved", held, move) for move in turn)]
        for kind, chosen, move in targets:
            scenario = Scenario.of(rest, head, whole.source[chosen] + move, whole.labels[chosen])
            scenarios.setdefault(kind, []).append(scenario)
        if (count := count + len(held)) >= SMALL_SAMPLE:
            break
    return scenarios


def diagnose_numbers(fit: CrossFit, moves: np.ndarray) -> Diagnosis:
    """Return how the target differs from the source, for a model of a number."""
    data, doubt = fit.data, misleading(fit.data, fit.head, moves)
    rescaled = scaling.RescaledTarget().fit(data, fit.head)
    scaled = rescaled.all_scores(data.target[:SMALL_SAMPLE])
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=data.shift.significant or doubt >= scaling.MOST_DOUBT,
        can_validate=len(fit.held) >= FEWEST_TARGET,
        doubt=doubt,
        scaled_spread=float(scaled.std() / (fit.held_out.std() + 1e-12)),
    )


def _number_noise(adapter: Adapter, scenario: Scenario) -> float:
    """Return the standard error of its gain. An item that was drawn again is no more evidence."""
    task, rows = as_regression(scenario.data.task), scenario.data.target
    errors = (task.labels(scenario.predictions(one)) - scenario.truth for one in (None, adapter))
    old, new = (losses(task.metric, each) for each in errors)
    repeats = np.unique(rows, axis=0, return_counts=True)[1]
    noise = np.std(old - new) / (old.mean() + 1e-300) * np.linalg.norm(repeats) / len(rows)
    return float(noise * (1 - scenario.score()))


def validate(adapter: Adapter, scenarios: Scenarios) -> Validation:
    """Return the adapter's mean gain under each kind of shift, and the margins that go with it."""
    gains = {k: float(np.mean([one.gain(adapter) for one in scenarios[k]])) for k in scenarios}
    each = [scenario for some in scenarios.values() for scenario in some]
    # With no shift, centring costs the error of the mean of so many items.
    allowance = STANDARD_ERRORS / min(len(scenario.truth) for scenario in each) ** 0.5
    noise = np.linalg.norm([_number_noise(adapter, scenario) for scenario in each]) / len(each)
    return Validation(gains, allowance, margin=float(STANDARD_ERRORS * noise))


# Both.


def assess(
    fit: CrossFit,
    adapters: Mapping[str, Adapter],
    groups: "GroupValidation | None" = None,
    priors_stated: bool = False,
) -> list[Candidate]:
    """Test the adapters in turn, up to the first that earns its place.

    Held-out groups are real shifts, so they speak first, and every adapter is tried on them. Where
    they leave it open, the diagnosis says which adapters are worth trying.
    """
    scenarios = None
    if fit.data.task.classes:
        diagnosis = replace(diagnose_classes(fit), priors_stated=priors_stated)
    else:
        moves = unfamiliar_moves(fit.data, fit.head)
        diagnosis = diagnose_numbers(fit, moves)
        is_moved = diagnosis.doubt >= scaling.MOST_DOUBT
        scenarios = cache(lambda: number_scenarios(fit, moves if is_moved else None))
    obstacle_to_all = delivery.nothing_to_adapt(diagnosis)
    if groups and (obstacle_to_all or not groups.can_tell or groups.is_nearer):
        groups = None
    adapters, candidates = groups.source.with_group_adapters(adapters) if groups else adapters, []
    for name, adapter in adapters.items():
        if not adapter.suits(fit.data):
            continue
        gains, obstacle, validation = groups.gains(adapter) if groups else None, None, None
        if not (gains and (gains.wins or gains.loses)):
            obstacle = obstacle_to_all or adapter.obstacle(diagnosis)
            validation = validate(adapter, scenarios()) if scenarios and not obstacle else None
        candidate = Candidate(name, adapter.description, obstacle, validation, gains, adapter)
        candidates.append(candidate)
        if not (groups or delivery.failure(candidate)):
            break
    return candidates
