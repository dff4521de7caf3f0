"""Shifts simulated on held-out source items, and an adapter's gains under them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from acclimate.adapters.base import Adapter
from acclimate.adapters.regression.weighting import importance_weights
from acclimate.learners.base import CrossFit
from acclimate.selection.delivery import Validation
from acclimate.selection.scenarios import Scenario, Scenarios
from acclimate.tasks.regression.metrics import losses
from acclimate.tasks.regression.task import as_regression

ENOUGH_ITEMS, MOST_ITEMS = 1000, 3000
SELECTED = 2 / 3
"""Keeping the lower or upper two thirds moves the mean label by about half a deviation."""
CLEAR = 2
"""Standard errors."""

Cut = tuple[str, np.ndarray, np.ndarray]
"""A scenario's kind, the positions of its target in the source, and how far they are moved."""


def _instrument_cuts(fit: CrossFit, held: np.ndarray, moves: np.ndarray) -> Iterator[Cut]:
    ordered, kept = held[np.argsort(fit.data.labels[held])], round(SELECTED * len(held))
    yield "plain", held, 0 * moves[0]
    yield from (("moved", held, move) for move in moves[:2])
    yield "selected", ordered[:kept], moves[2]
    yield "selected", ordered[-kept:], moves[3]


def _population_cuts(fit: CrossFit, held: np.ndarray) -> Iterator[Cut]:
    weights = importance_weights(fit.data, fit.data.source[held])
    drawn = np.random.default_rng(fit.data.seed).choice(held, MOST_ITEMS, p=weights / len(held))
    yield "reweighted", drawn, np.zeros(1)


def simulate_shifts(fit: CrossFit, moves: np.ndarray | None) -> Scenarios:
    """With `moves`: as another instrument would show the items, with or without a true change in
    their labels. Without: drawn in the target's proportions."""
    whole, scenarios, count = fit.data, Scenarios(), 0
    for number, (fold, head) in enumerate(zip(fit.folds, fit.fold_heads, strict=True)):
        held, rest = fold[:MOST_ITEMS], whole.without(fold)
        if moves is None:
            cuts = _population_cuts(fit, held)
        else:
            cuts = _instrument_cuts(fit, held, np.roll(moves, -4 * number, 0))
        for kind, chosen, move in cuts:
            data = replace(rest, target=(whole.source[chosen] + move).astype(np.float32))
            scenarios.setdefault(kind, []).append(Scenario(data, head, whole.labels[chosen]))
        if (count := count + len(held)) >= ENOUGH_ITEMS:
            break
    return scenarios


def _gain(adapter: Adapter, scenario: Scenario) -> tuple[float, float]:
    """In score, and its standard error. An item that was drawn again is no further evidence."""
    task, rows = as_regression(scenario.data.task), scenario.data.target
    after = adapter.preview(scenario.data, scenario.source_only)
    old, new = (
        losses(task.metric, task.numbers(one[:, 0]) - scenario.truth)
        for one in (scenario.before, after)
    )
    repeats = np.unique(rows, axis=0, return_counts=True)[1]
    noise = np.std(old - new) / (old.mean() + 1e-300) * np.linalg.norm(repeats) / len(rows)
    before = scenario.score(scenario.before)
    return scenario.score(after) - before, float(noise * (1 - before))


def validate(adapter: Adapter, scenarios: Scenarios) -> Validation:
    """A model of a number has no check on the target, so a candidate must win here."""
    found = {
        kind: np.array([_gain(adapter, one) for one in some]) for kind, some in scenarios.items()
    }
    noise = np.concatenate(list(found.values()))[:, 1]
    # With no shift, centring costs the error of the mean of so many items.
    fewest = min(len(one.truth) for some in scenarios.values() for one in some)
    return Validation(
        {kind: float(each[:, 0].mean()) for kind, each in found.items()},
        allowance=CLEAR / fewest**0.5,
        margin=float(CLEAR * np.linalg.norm(noise) / len(noise)),
    )
