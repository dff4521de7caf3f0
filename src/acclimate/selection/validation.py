"""Simulated-shift validation: testing each adapter on held-out source items that play the target.

`assess` gathers this evidence and decides nothing. Classes and numbers differ in which shifts are
simulated, and in how much noise a result is allowed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from acclimate.adapters import scaling
from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.reweighting import ClassPriors, explained_by_priors, importance_weights
from acclimate.data.domains import FROM_TARGET
from acclimate.models.feature_space import FEWEST_TARGET, QUICK_SAMPLE, SAMPLE_ITEMS, SMALL_SAMPLE
from acclimate.models.heads import Head
from acclimate.models.learners.base import CrossFit, FeatureSet, HeldOut
from acclimate.models.learners.linear import cross_validated
from acclimate.models.priors import class_overlap, likeliest_priors, priors_differ, resampled
from acclimate.models.tasks.regression import as_regression, losses
from acclimate.selection import delivery
from acclimate.selection.delivery import Candidate, Validation
from acclimate.selection.regression import misleading, unfamiliar_moves

if TYPE_CHECKING:
    from acclimate.selection.groups import GroupValidation

STANDARD_ERRORS = 2
"""A smaller gain or loss is taken for noise."""


@dataclass(frozen=True)
class Scenario:
    """A target whose labels are known, with a source-only model that has not seen it."""

    data: FeatureSet
    source_only: Head
    truth: np.ndarray
    _previews: dict[Adapter, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, rest: FeatureSet, head: Head, rows: np.ndarray, truth: np.ndarray) -> Self:
        """Make `rows` the target. Its class priors are stated if the real target's were."""
        data = replace(rest, target=rows.astype(np.float32, copy=False))
        if rest.stated_priors is not None:
            data = replace(data, stated_priors=np.bincount(truth, None, rest.classes) / len(truth))
        return cls(data, head, truth)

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

ENOUGH_ITEMS, MOST_ITEMS = 250, 600
"""Of all the folds together, and of one scenario."""
ITEMS_PER_CLASS = 20
SKEW = 2.0
"""Classes become up to this many times more or less common."""
HANDICAP, MANY_FEATURES = 0.25, 100
"""With many features, a scenario's small target hampers self-training. There, and beyond noise,
a candidate may trail by this share of the source-only model's own errors."""


def class_scenarios(fit: CrossFit) -> Scenarios:
    """Return held-out items as they are, with skewed priors, and moved as the target has moved."""
    whole, scenarios = fit.data, Scenarios()
    generator = np.random.default_rng(whole.seed)
    scales, offsets = scaling.to_source_units(whole)
    most = max(MOST_ITEMS, min(ITEMS_PER_CLASS * whole.classes, SAMPLE_ITEMS))
    # A target is one domain, so of several sources only the largest plays it.
    largest = np.bincount(whole.sample_domain[whole.sample_domain != FROM_TARGET]).argmax()
    for fold, head in zip(fit.folds, fit.fold_heads, strict=True):
        held = generator.permutation(fold[whole.sample_domain[fold] == largest])[:most]
        rest, rows, truth = whole.without(fold), whole.source[held], whole.labels[held]
        if len(np.unique(truth)) < 2 or not rest.source_priors.all():
            continue
        tilt = SKEW ** generator.permutation(np.linspace(-1, 1, whole.classes))
        skews = [resampled(truth, whole.source_priors * tilt**way, generator) for way in (1, -1)]
        targets = [("plain", rows, truth), *(("skewed", rows[some], truth[some]) for some in skews)]
        targets.append(("moved", (rows - offsets[-1]) / scales[-1], truth))
        for kind, target, labels in targets:
            scenarios.setdefault(kind, []).append(Scenario.of(rest, head, target, labels))
        if sum(len(scenario.truth) for scenario in scenarios["plain"]) >= ENOUGH_ITEMS:
            break
    return scenarios


def first_diagnosis(data: FeatureSet, held_out: HeldOut, on_target: np.ndarray) -> Diagnosis:
    """Return the diagnosis without simulated shifts, which is all that a trained network gets."""
    return Diagnosis(
        target_items=len(data.target),
        is_shifted=data.shift.significant or priors_differ(held_out.probabilities, on_target),
        overlap=class_overlap(held_out.probabilities, held_out.labels, data.source_priors),
        priors_stated=data.stated_priors is not None,
        outside=data.shift.outside,
    )


def diagnose_classes(fit: CrossFit, scenarios: Scenarios) -> Diagnosis:
    """Return how the target differs from the source, for a classifier."""
    data, on_target = fit.data, fit.head.probabilities(fit.data.target)
    found = first_diagnosis(data, HeldOut(fit.held_out, fit.held_out_labels), on_target)
    if not scenarios:
        return replace(found, can_validate=False)
    if data.groups is not None:  # A held-out group's shift is no overlap of the classes.
        some = data.sampled(QUICK_SAMPLE)
        by_row = cross_validated(some.source, some.labels, some.classes)
        overlap = class_overlap(by_row, some.labels, some.source_priors)
        found = replace(found, overlap=min(found.overlap, overlap))
    priors = data.stated_priors
    if priors is None:
        priors = likeliest_priors(on_target, data.source_priors)
    corrected = ClassPriors().preview(data, fit.head)
    plain, moved = (np.mean([one.score() for one in scenarios[k]]) for k in ("plain", "moved"))
    return replace(
        found,
        explained_by_priors=explained_by_priors(data, priors),
        changed_by_priors=float(np.mean(corrected.argmax(1) != on_target.argmax(1))),
        trouble=float(max(plain - moved, fit.held_out.max(1).mean() - on_target.max(1).mean())),
    )


def _class_allowance(adapter: Adapter, fit: CrossFit, plain: list[Scenario]) -> float:
    """Return how far the adapter may trail with no shift. Each label that it changes adds noise."""
    is_changed = [one.predictions(adapter).argmax(1) != one.before.argmax(1) for one in plain]
    noise = np.sqrt(sum(map(np.sum, is_changed)) + 1) / sum(map(len, is_changed))
    error = 1 - fit.data.score(fit.held_out, fit.held_out_labels)
    is_hampered = fit.data.measured.sum() >= MANY_FEATURES
    return float(is_hampered * HANDICAP * error + STANDARD_ERRORS * noise)


# Numbers.

SELECTED = 2 / 3
"""Keeping the lower or upper two thirds moves the mean label by about half a deviation."""


def number_scenarios(fit: CrossFit, moves: np.ndarray | None) -> Scenarios:
    """Return held-out items under the kind of shift that the target shows.

    With `moves` they are as another instrument would show them, with or without a true change in
    their labels. Without, they are drawn in the target's proportions.
    """
    whole, scenarios, count = fit.data, Scenarios(), 0
    for number, (fold, head) in enumerate(zip(fit.folds, fit.fold_heads, strict=True)):
        held, rest = fold[:SAMPLE_ITEMS], whole.without(fold)
        if moves is None:
            chances = importance_weights(whole, whole.source[held]) / len(held)
            drawn = np.random.default_rng(whole.seed).choice(held, SAMPLE_ITEMS, p=chances)
            targets = [("reweighted", drawn, 0)]
        else:
            turn = np.roll(moves, -4 * number, 0)
            ordered, kept = held[np.argsort(whole.labels[held])], round(SELECTED * len(held))
            targets = [("plain", held, 0), ("moved", held, turn[0]), ("moved", held, turn[1])]
            lower, upper = ordered[:kept], ordered[-kept:]
            targets += [("selected", lower, turn[2]), ("selected", upper, turn[3])]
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
        outside=data.shift.outside,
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


# Both.


def validate(adapter: Adapter, fit: CrossFit, scenarios: Scenarios) -> Validation:
    """Return the adapter's mean gain under each kind of shift, and the margins that go with it."""
    gains = {k: float(np.mean([one.gain(adapter) for one in scenarios[k]])) for k in scenarios}
    if fit.data.task.classes:
        return Validation(gains, _class_allowance(adapter, fit, scenarios["plain"]))
    each = [scenario for some in scenarios.values() for scenario in some]
    # With no shift, centring costs the error of the mean of so many items.
    allowance = STANDARD_ERRORS / min(len(scenario.truth) for scenario in each) ** 0.5
    # A model of a number has no check on the target, so a candidate must win here.
    noise = np.linalg.norm([_number_noise(adapter, scenario) for scenario in each]) / len(each)
    return Validation(gains, allowance, margin=float(STANDARD_ERRORS * noise))


def assess(
    fit: CrossFit, adapters: Mapping[str, Adapter], groups: "GroupValidation | None" = None
) -> list[Candidate]:
    """Test the adapters in turn, up to the first that earns its place.

    Held-out groups are real shifts, so they speak first, and every adapter is tried on them. Where
    they leave it open, the adapters that are worth trying are validated under simulated shifts.
    """
    if fit.data.task.classes:
        scenarios = cache(lambda: class_scenarios(fit))
        diagnosis = diagnose_classes(fit, scenarios())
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
            validation = None if obstacle else validate(adapter, fit, scenarios())
        candidate = Candidate(name, adapter.description, obstacle, validation, gains, adapter)
        candidates.append(candidate)
        if not (groups or delivery.failure(candidate) or delivery.is_doubtful(candidate)):
            break
    return candidates
